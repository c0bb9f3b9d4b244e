"""The general loader: assembles whole Hugging Face tensors, and hands them to SGLang's own `load_weights`."""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from slime.core.errors import RunError
from slime.layers.fp8 import is_scale
from slime.memory.fingerprint import ordered_fingerprints, word_sums
from slime.weight_sync.checksum import Arrived
from slime.weight_sync.direct_loader import EMBEDDING, LM_HEAD, StagedShard, has_untied_copy, unpadded_parameters
from slime.weight_sync.lazy_view import summable

NamedTensors = Iterable[tuple[str, torch.Tensor]]
LoadWeights = Callable[[torch.nn.Module, NamedTensors], None]  # the engine's own loader, with its post-load step


class GeneralLoader:
    def __init__(
        self,
        model: torch.nn.Module,
        load_weights: LoadWeights,
        shapes: Mapping[str, list[int]],
        dtypes: Mapping[str, torch.dtype],
        buckets: Sequence[Sequence[StagedShard]],
    ) -> None:
        self._model, self._load_weights, self._buckets = model, load_weights, buckets
        self._shapes, self._dtypes, self._device = shapes, dtypes, next(model.parameters()).device
        self._names_read: list[str] | None = None

    def load(self, arrivals: Iterable[int]) -> Arrived:
        """Load the buckets that `arrivals` yields. Return each shard's word sum, read from the assembled tensors."""
        sums: list[tuple[int, int, int]] = []
        tensors = self._assemble(arrivals, sums)
        load_in_place(self._model, self._load_weights, tensors)
        if left := next(tensors, None):
            raise RunError(f"SGLang's load_weights returned before it had read {left[0]}.")
        return sums

    def poison(self) -> list[str]:
        """Load NaN, so that no derived tensor is right by chance. Return the names of all tensors that a load can set.

        Those are the parameters, the buffers, and the plain attributes that this load wrote or created. Other
        attributes must not even be read: a KV cache or a CUDA graph's memory may be released.
        """
        before = _tensors_of(self._model)
        nans = (
            (name, torch.full(shape, torch.nan, dtype=self._dtypes[name], device=self._device))
            for name, shape in self._shapes.items()
        )
        with _WriteLog() as log:
            load_in_place(self._model, self._load_weights, nans)
        registered = dict(self._model.named_parameters()) | dict(self._model.named_buffers())
        return [
            name
            for name, tensor in _tensors_of(self._model).items()
            if tensor.numel() and (name in registered or name not in before or _storage(tensor) in log.storages)
        ]

    def fingerprints(self, names: Iterable[str]) -> dict[str, int]:
        """Return an order-sensitive fingerprint of each of the named tensors of the model."""
        tensors, found = _tensors_of(self._model), {}
        for name in names:
            tensor = tensors[name].detach()
            if not tensor.is_contiguous() or tensor.storage_offset():
                tensor = tensor.clone(memory_format=torch.contiguous_format)
            [found[name]] = ordered_fingerprints([tensor])
        return found

    def dry_run(self, borrows_vocabulary: bool = False) -> dict[str, tuple[int, list[tuple[int, int]]]]:
        """Run `load_weights` on meta tensors, and write nothing. Raise if it fails or leaves a parameter unfilled.

        Return the reads of each tensor. Only all ranks together can tell whether a tensor is read completely. An MTP
        draft `borrows_vocabulary`: its embedding and its head are the target's, and stay unfilled.
        """
        model: Any = self._model
        if (sent := next(iter(self._dtypes.values()))) != (own := next(model.parameters()).dtype):
            raise RunError(f"The weights are sent in {sent}, but the engine's are in {own}.")
        is_sent = any(map(is_scale, self._shapes))
        if is_sent != any(is_scale(name) for name, _ in model.named_parameters()):
            whose = "The sent weights are" if is_sent else "The engine's weights are"
            raise RunError(f"{whose} in block-wise FP8, but not those of the other side. See --rollout-fp8.")
        trace = self._trace()
        needed: Counter[int] = Counter()
        for name, weight in unpadded_parameters(model).items():
            if borrows_vocabulary and name.endswith(("embed_tokens.weight", LM_HEAD, "shared_head.head.weight")):
                continue
            needed[_storage(weight)] += weight.numel()
            filled = sum(trace.writes[_storage(weight)].values())
            if filled < needed[_storage(weight)]:
                raise RunError(f"The sent tensors would fill {filled} of the {weight.numel()} elements of {name}.")
        return {name: (math.prod(shape), sorted(trace.reads[name])) for name, shape in self._shapes.items()}

    def names_read(self) -> list[str]:
        """Return the tensors that `load_weights` reads on this rank, which leaves out the experts of other ranks."""
        if self._names_read is None:
            self._trace()
        return self._names_read or []

    def _trace(self) -> "_DryRun":
        model: Any = self._model
        trace = _DryRun()
        with _attributes_restored(model), trace:
            try:
                model.load_weights(_with_tied_head(model, trace.inputs(self._shapes, self._dtypes)))
            except Exception as error:
                raise RunError(f"SGLang's load_weights fails on {trace.latest}: {error!r}.") from None
        self._names_read = [name for name in self._shapes if trace.reads[name]]
        return trace

    def _assemble(
        self, arrivals: Iterable[int], sums: list[tuple[int, int, int]]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield each tensor once its last shard has come. Each is a new allocation, since a loader may keep it."""
        missing = Counter(shard.name for shards in self._buckets for shard in shards)
        tensors: dict[str, torch.Tensor] = {}
        for index in arrivals:
            sums += self._unpack(self._buckets[index], tensors)
            for shard in self._buckets[index]:
                missing[shard.name] -= 1
                if not missing[shard.name]:
                    yield shard.name, tensors.pop(shard.name)

    def _unpack(self, shards: Sequence[StagedShard], tensors: dict[str, torch.Tensor]) -> list[tuple[int, int, int]]:
        views = []
        for shard in shards:
            if shard.name not in tensors:
                tensors[shard.name] = shard.data.new_empty(self._shapes[shard.name], device=self._device)
            slices = (slice(start, start + size) for start, size in zip(shard.offset, shard.data.shape, strict=True))
            view = tensors[shard.name][tuple(slices)].copy_(shard.data, non_blocking=True)
            views.append(summable(shard.name, view))
        return [(shard.number, 0, total) for shard, total in zip(shards, word_sums(views), strict=True)]


def load_in_place(model: torch.nn.Module, load_weights: LoadWeights, tensors: NamedTensors) -> None:
    """Run the engine's loader, and move what it rebinds back to the old address, which CUDA graphs hold."""
    before = [(name, table, key, tensor, tensor.detach()) for name, table, key, tensor in _slots(model)]
    try:
        load_weights(model, _with_tied_head(model, tensors))
    finally:
        for name, table, key, tensor, memory in before:
            now = table.get(key)
            if not isinstance(now, torch.Tensor) or now.data_ptr() == memory.data_ptr():
                continue
            if (now.shape, now.dtype) != (memory.shape, memory.dtype):
                raise RunError(
                    f"SGLang's loader replaces {name} by a tensor of another shape or dtype, which CUDA graphs would "
                    "not see. This model cannot be updated with these --sglang-* options."
                )
            tensor.data = memory.copy_(now)
            table[key] = tensor


def _with_tied_head(model: torch.nn.Module, tensors: NamedTensors) -> NamedTensors:
    needs_head = has_untied_copy(model)
    for name, tensor in tensors:
        yield name, tensor
        if needs_head and name == EMBEDDING:
            yield LM_HEAD, tensor


def _tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    return [module._parameters, module._buffers, vars(module)]


def _slots(model: torch.nn.Module) -> Iterator[tuple[str, dict[str, Any], str, torch.Tensor]]:
    """Yield each parameter, buffer and plain tensor attribute: its name, the dict and key that hold it, and itself."""
    for path, module in model.named_modules():
        for table in _tables(module):
            for key, value in table.items():
                if isinstance(value, torch.Tensor):
                    yield f"{path}.{key}".removeprefix("."), table, key, value


def _tensors_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: tensor for name, _, _, tensor in _slots(model)}


@contextlib.contextmanager
def _attributes_restored(model: torch.nn.Module) -> Iterator[None]:
    saved = [(table, dict(table)) for module in model.modules() for table in _tables(module)]
    try:
        yield
    finally:
        for table, contents in saved:
            table.clear()
            table.update(contents)


def _storage(tensor: torch.Tensor) -> int:
    """Identify the storage that a tensor shares with its views. Meta tensors have no address."""
    return tensor.untyped_storage()._cdata


def _written_arguments(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    arguments = operator._schema.arguments
    values = dict(zip((argument.name for argument in arguments), args, strict=False)) | dict(kwargs)
    written = [values.get(each.name) for each in arguments if each.alias_info and each.alias_info.is_write]
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, torch.Tensor)]


class _WriteLog(TorchDispatchMode):
    """Records the storages that operators write in place."""

    def __init__(self) -> None:
        super().__init__()
        self.storages: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.storages.update(map(_storage, _written_arguments(func, args, kwargs or {})))
        return func(*args, **(kwargs or {}))


class _DryRun(TorchDispatchMode):
    """Follows the elements of meta tensors through a loader. It records each write to real memory, and skips it."""

    def __init__(self) -> None:
        super().__init__()
        self.latest = "its start"
        self.reads: defaultdict[str, set[tuple[int, int]]] = defaultdict(set)  # by name: (offset, elements)
        self.writes: defaultdict[int, dict[int, int]] = defaultdict(dict)  # by storage and offset: sent elements
        self._names: dict[int, str] = {}  # by storage
        self._sent_elements: Counter[int] = Counter()  # by storage; padding does not count
        self._alive: list[torch.Tensor] = []  # so that no storage's identity is reused

    def inputs(self, shapes: Mapping[str, list[int]], dtypes: Mapping[str, torch.dtype]) -> NamedTensors:
        for name, shape in shapes.items():
            tensor = torch.empty(shape, dtype=dtypes[name], device="meta")
            self._names[_storage(tensor)], self.latest = name, f"{name}, sent as {shape}"
            self._carry(tensor, tensor.numel())
            yield name, tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        written = _written_arguments(func, args, kwargs)
        metas = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.is_meta]
        if func.is_view or not (written or metas):
            return func(*args, **kwargs)
        elements = 0
        for tensor in metas:
            elements += min(tensor.numel(), self._sent_elements[_storage(tensor)])
            if name := self._names.get(_storage(tensor)):
                self.reads[name].add((int(tensor.storage_offset()), tensor.numel()))
        if "device" in kwargs:
            kwargs = kwargs | {"device": torch.device("meta")}
        meta_args, meta_kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
        result = func(*meta_args, **meta_kwargs)  # raises if the shapes do not agree
        for tensor in written or [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]:
            if tensor.is_meta:
                self._carry(tensor, elements)
            elif elements:
                self.writes[_storage(tensor)][int(tensor.storage_offset())] = min(elements, tensor.numel())
        return written[0] if written and isinstance(result, torch.Tensor) else result

    def _carry(self, tensor: torch.Tensor, elements: int) -> None:
        self._sent_elements[_storage(tensor)] += elements
        self._alive.append(tensor)
