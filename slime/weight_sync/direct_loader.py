"""Where one rank of an engine keeps each Hugging Face tensor. SGLang's layers tell their cuts by their attributes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from slime.core.errors import RunError
from slime.models.eagle3 import draft_weight_name


@dataclass(frozen=True)
class Home:
    """`view` holds the tensor `name` from `start` on along `axis`, where the tensor has `length`."""

    name: str
    view: torch.Tensor
    length: int
    start: int = 0
    axis: int = 0

    @property
    def whole_shape(self) -> list[int]:
        return [self.length if axis == self.axis else size for axis, size in enumerate(self.view.shape)]

    def overlap(self, offset: Sequence[int], box: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """What this shares with a box of the tensor: as a view of the engine's weights, and as one of `box`."""
        view = self.view
        for axis, first in enumerate(offset):
            own = self.start * (axis == self.axis)
            low = max(first, own)
            size = min(first + box.shape[axis], own + view.shape[axis]) - low
            if size <= 0:
                return view[:0], box[:0]
            view, box = view.narrow(axis, low - own, size), box.narrow(axis, low - first, size)
        return view, box


def find_homes(
    model: torch.nn.Module, shapes: Mapping[str, list[int]], dtype: torch.dtype, is_draft: bool = False
) -> Mapping[str, Sequence[Home]]:
    """Raises unless `shapes` are exactly the model's tensors. What a draft borrows from its target is not its own."""
    homes: dict[str, list[Home]] = {}
    for name, weight in model.named_parameters():
        path, _, kind = name.rpartition(".")
        for home in _homes_in(model.get_submodule(path), path, kind, weight.data):
            homes.setdefault(draft_weight_name(home.name) if is_draft else home.name, []).append(home)
    if is_draft:
        del homes["embed_tokens.weight"]
        if model.load_lm_head_from_target:
            homes.pop("lm_head.weight", None)  # a tied one is not listed twice
    elif has_untied_copy(model):
        homes["model.embed_tokens.weight"] += homes.pop("lm_head.weight")
    for name, shape in shapes.items():
        if name not in homes:
            raise RunError(f"The model has no tensor named {name}.")
        home = homes[name][0]
        if (home.whole_shape, home.view.dtype) != (shape, dtype):
            raise RunError(
                f"{name} is sent as {shape} in {dtype}, but the engine's is {home.whole_shape} in {home.view.dtype}."
            )
    for name, (home, *_) in homes.items():
        if name not in shapes:
            raise RunError(f"The sync brings 0 rows for {name}, which has {home.whole_shape[0]}.")
    return homes


def has_untied_copy(model: Any) -> bool:
    """SGLang's Qwen3-MoE makes a head of its own even if the embedding is tied."""
    is_tied = getattr(getattr(model, "config", None), "tie_word_embeddings", False)
    return is_tied and model.lm_head.weight is not model.model.embed_tokens.weight


def _homes_in(layer: Any, path: str, kind: str, weight: torch.Tensor) -> Iterator[Home]:
    name, (parent, _, role) = f"{path}.{kind}", path.rpartition(".")
    if kind in ("w13_weight", "w2_weight"):
        yield from _experts(layer, path, kind, weight)
    elif role == "qkv_proj":
        rows, copies = [layer.q_proj_shard_size, *[layer.kv_proj_shard_size] * 2], layer.num_kv_head_replicas
        rank, ranks = _place(layer)
        for part, view, each in zip("qkv", weight.split(rows), (1, copies, copies), strict=True):
            yield _cut(f"{parent}.{part}_proj.{kind}", view, rank // each, ranks // each)
    elif role == "gate_up_proj" and hasattr(layer, "output_sizes"):
        for part, view in zip(("gate", "up"), weight.chunk(2), strict=True):
            yield _cut(f"{parent}.{part}_proj.{kind}", view, *_place(layer))
    elif hasattr(layer, "shard_indices"):  # the embedding and the head, whose last rows are padding
        view = weight[: layer.num_org_embeddings_per_partition]
        yield Home(name, view, layer.org_vocab_size, layer.shard_indices.org_vocab_start_index)
    elif hasattr(layer, "input_size_per_partition") and kind == "weight":
        yield _cut(name, weight, *_place(layer), axis=1)
    else:
        yield Home(name, weight, len(weight))


def _experts(layer: Any, path: str, kind: str, weight: torch.Tensor) -> Iterator[Home]:
    is_transposed = getattr(layer, "use_triton_kernels", False)  # a back end that SGLang 1.0.1 lacks
    if is_transposed or layer.use_flashinfer_trtllm_moe or layer.enable_flashinfer_cutlass_moe:
        raise RunError("This MoE back end rearranges the experts' weights. Leave out --sglang-moe-runner-backend.")
    parts, axis = (("gate", "up"), 0) if kind == "w13_weight" else (("down",), 1)
    for expert in range(layer.num_experts):
        holder, index = divmod(expert, len(weight))
        for part, view in zip(parts, weight[index].chunk(len(parts)), strict=True):
            home = _cut(f"{path}.{expert}.{part}_proj.weight", view, layer.moe_tp_rank, layer.moe_tp_size, axis)
            yield (
                home if holder == layer.moe_ep_rank else Home(home.name, view.narrow(axis, 0, 0), home.length, 0, axis)
            )


def _place(layer: Any) -> tuple[int, int]:
    """(rank, ranks) of a linear layer. SGLang 0.5.17 keeps the numbers, and 1.0.1 the group."""
    if hasattr(layer, "tp_rank"):
        return layer.tp_rank, layer.tp_size
    return (layer.tp_group.rank_in_group, layer.tp_group.world_size) if layer.tp_group else (0, 1)


def _cut(name: str, view: torch.Tensor, index: int, count: int, axis: int = 0) -> Home:
    return Home(name, view, count * view.shape[axis], index * view.shape[axis], axis)
