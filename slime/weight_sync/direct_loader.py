"""The fast loader: copies each shard straight into its slices of the engine's parameters.

SGLang's layers tell by their attributes how they are sharded. Any other parameter is taken to be the whole Hugging Face
tensor of its name.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from slime.core.errors import RunError
from slime.layers.fp8 import BLOCK, is_scale, scale_name
from slime.memory.fingerprint import word_sums
from slime.models.eagle3 import draft_weight_name
from slime.weight_sync.checksum import Arrived
from slime.weight_sync.lazy_view import summable

EMBEDDING, LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"
_OF_EXPERTS = ("w13_weight", "w2_weight")
_KV_SCALES = (".k_scale", ".v_scale")  # an FP8 model's, which belong to its cache and which no sync brings


class Unmappable(RunError):
    """The sent tensors are not those that the direct loader finds in the model."""


@dataclass(frozen=True)
class StagedShard:
    """A shard of the Hugging Face tensor `name`. `data` is valid while the shard's bucket is in the staging buffer."""

    number: int
    name: str
    offset: Sequence[int]
    data: torch.Tensor


@dataclass(frozen=True)
class Destination:
    """A view of a parameter that holds the tensor `name` from `start` on along `axis`, whose full size is `length`."""

    name: str
    view: torch.Tensor
    length: int
    start: int = 0
    axis: int = 0

    @property
    def whole_shape(self) -> list[int]:
        return [self.length if axis == self.axis else size for axis, size in enumerate(self.view.shape)]

    @property
    def span(self) -> tuple[int, int, int]:
        return self.axis, self.start, self.start + self.view.shape[self.axis]

    def overlap(self, shard: StagedShard) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the elements in common with `shard`, as a view of the parameter and as a view of the shard."""
        view, data = self.view, shard.data
        for axis, first in enumerate(shard.offset):
            own = self.start if axis == self.axis else 0
            low = max(first, own)
            size = min(first + data.shape[axis], own + view.shape[axis]) - low
            if size <= 0:
                return view[:0], data[:0]
            view, data = view.narrow(axis, low - own, size), data.narrow(axis, low - first, size)
        return view, data


class DirectLoader:
    """Plans every copy once, so that a sync only launches them."""

    def __init__(
        self,
        model: torch.nn.Module,
        destinations: Mapping[str, Sequence[Destination]],
        buckets: Sequence[Sequence[StagedShard]],
    ) -> None:
        self._model = model
        self._addresses = {name: weight.data_ptr() for name, weight in model.named_parameters()}
        self._copies: list[list[tuple[torch.Tensor, torch.Tensor]]] = [[] for _ in buckets]
        self._labels: list[tuple[int, int]] = []
        self._summed: list[torch.Tensor] = []
        for copies, shards in zip(self._copies, buckets, strict=True):
            for shard in shards:
                for destination in destinations[shard.name]:
                    view, data = destination.overlap(shard)
                    if view.numel():
                        copies.append((view, data))
                        self._labels.append((shard.number, destination.start))
                        self._summed.append(summable(shard.name, view))

    def load(self, arrivals: Iterable[int]) -> None:
        """Copy the buckets. `arrivals` yields the index of each while it is in the staging buffer."""
        for index in arrivals:
            for view, data in self._copies[index]:
                view.copy_(data, non_blocking=True)

    def sums(self) -> Arrived:
        """Read the word sum of each copy back from the parameters."""
        for name, weight in self._model.named_parameters():
            if weight.data_ptr() != self._addresses.get(name):
                raise RunError(f"{name} has moved since the first sync, so this one did not reach it.")
        sums = word_sums(self._summed)
        return [(*label, total) for label, total in zip(self._labels, sums, strict=True)]


def find_destinations(
    model: torch.nn.Module, shapes: Mapping[str, list[int]], dtypes: Mapping[str, torch.dtype], is_draft: bool = False
) -> dict[str, list[Destination]]:
    """Map each sent tensor to slices of parameters. Raise `Unmappable` unless `shapes` are exactly the model's."""
    found: dict[str, list[Destination]] = {}
    for name, weight in _synced_parameters(model):
        path, _, kind = name.rpartition(".")
        for each in _destinations_in(model.get_submodule(path), path, kind, weight.data, is_fused=name in shapes):
            found.setdefault(draft_weight_name(each.name) if is_draft else each.name, []).append(each)
    if is_draft:  # what it borrows from its target is not its own
        del found["embed_tokens.weight"]
        if model.load_lm_head_from_target:
            found.pop(LM_HEAD, None)  # a tied one is not listed twice
    elif has_untied_copy(model):
        found[EMBEDDING] += found.pop(LM_HEAD)
    for name, shape in shapes.items():
        if name not in found:
            raise Unmappable(f"The model has no tensor named {name}.")
        own, dtype = found[name][0], dtypes[name]
        if (own.whole_shape, own.view.dtype) != (shape, dtype):
            raise Unmappable(
                f"{name} is sent as {shape} in {dtype}, but the engine's is {own.whole_shape} in {own.view.dtype}."
            )
    for name, (own, *_) in found.items():
        if name not in shapes:
            raise Unmappable(f"The sync brings 0 rows for {name}, which has {own.length}.")
    return found


def has_untied_copy(model: torch.nn.Module) -> bool:
    """Say whether a model with tied embeddings has a separate LM head all the same, as SGLang's Qwen3-MoE does."""
    is_tied = getattr(getattr(model, "config", None), "tie_word_embeddings", False)
    return bool(is_tied) and {EMBEDDING, LM_HEAD} <= dict(model.named_parameters()).keys()


def unpadded_parameters(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the parameters without the rows that pad the vocabulary, which no sync writes."""
    weights = {}
    for name, weight in _synced_parameters(model):
        rows = getattr(model.get_submodule(name.rpartition(".")[0]), "num_org_embeddings_per_partition", None)
        if (view := weight.data if rows is None else weight.data[:rows]).numel():
            weights[name] = view
    return weights


def _synced_parameters(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Parameter]]:
    return ((name, weight) for name, weight in model.named_parameters() if not name.endswith(_KV_SCALES))


def _destinations_in(layer: Any, path: str, kind: str, weight: torch.Tensor, is_fused: bool) -> Iterator[Destination]:
    """Yield the slices of one parameter. `is_fused` says that a tensor of the parameter's own name is sent."""
    name, (parent, _, role) = f"{path}.{kind}", path.rpartition(".")
    if kind.startswith(_OF_EXPERTS) and (kind in _OF_EXPERTS or is_scale(kind)):
        yield from _experts(layer, path, kind, weight)
    elif kind not in ("weight", "bias", scale_name("weight")):
        yield Destination(name, weight, len(weight) if weight.dim() else 1)
    elif role == "qkv_proj" and hasattr(layer, "q_proj_shard_size"):
        rows, copies = [layer.q_proj_shard_size, *[layer.kv_proj_shard_size] * 2], layer.num_kv_head_replicas
        if is_scale(kind):
            rows = [count // BLOCK for count in rows]
        if sum(rows) != len(weight):
            raise Unmappable(f"The rows of {name} are not those of its queries, keys and values.")
        rank, ranks = _tp_position(layer)
        for part, view, each in zip("qkv", weight.split(rows), (1, copies, copies), strict=True):
            yield _slice(f"{parent}.{part}_proj.{kind}", view, rank // each, ranks // each)
    elif role == "gate_up_proj" and hasattr(layer, "output_sizes"):
        rank, ranks = _tp_position(layer)
        gate, up = weight.chunk(2)
        if is_fused:  # the checkpoint has all gate rows, then all up rows
            yield from (_slice(name, gate, rank, 2 * ranks), _slice(name, up, ranks + rank, 2 * ranks))
        else:
            yield _slice(f"{parent}.gate_proj.{kind}", gate, rank, ranks)
            yield _slice(f"{parent}.up_proj.{kind}", up, rank, ranks)
    elif hasattr(layer, "shard_indices"):  # the embedding and the LM head, whose last rows are padding
        view = weight[: layer.num_org_embeddings_per_partition]
        yield Destination(name, view, layer.org_vocab_size, layer.shard_indices.org_vocab_start_index)
    elif hasattr(layer, "input_is_parallel") and kind != "bias":
        yield _slice(name, weight, *_tp_position(layer), axis=1)
    else:
        yield Destination(name, weight, len(weight))


def _experts(layer: Any, path: str, kind: str, weight: torch.Tensor) -> Iterator[Destination]:
    is_transposed = getattr(layer, "use_triton_kernels", False)  # a back end that SGLang 1.0.1 lacks
    if is_transposed or layer.use_flashinfer_trtllm_moe or layer.enable_flashinfer_cutlass_moe:
        raise RunError("This MoE back end rearranges the experts' weights. Leave out --sglang-moe-runner-backend.")
    parts, axis = (("gate", "up"), 0) if kind.startswith("w13") else (("down",), 1)
    leaf = kind.partition("_")[2]  # the weights, or their scales
    for expert in range(layer.num_experts):
        owner, index = divmod(expert, len(weight))
        for part, view in zip(parts, weight[index].chunk(len(parts)), strict=True):
            own = _slice(f"{path}.{expert}.{part}_proj.{leaf}", view, layer.moe_tp_rank, layer.moe_tp_size, axis)
            yield own if owner == layer.moe_ep_rank else replace(own, view=view.narrow(axis, 0, 0), start=0)


def _tp_position(layer: Any) -> tuple[int, int]:
    """Return a linear layer's TP rank and size. SGLang 0.5.17 keeps the numbers, and 1.0.1 the group."""
    if hasattr(layer, "tp_rank"):
        return layer.tp_rank, layer.tp_size
    return (layer.tp_group.rank_in_group, layer.tp_group.world_size) if layer.tp_group else (0, 1)


def _slice(name: str, view: torch.Tensor, index: int, count: int, axis: int = 0) -> Destination:
    """Return `view` as one of `count` equal slices of the tensor `name`."""
    return Destination(name, view, count * view.shape[axis], index * view.shape[axis], axis)
