"""Receives the buckets of a sync in one rank of an engine, and picks the loader that they go to."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from slime.core.errors import RunError
from slime.memory.process import settled_allocator_bytes
from slime.weight_sync.broadcast import BroadcastGroup
from slime.weight_sync.checksum import Arrived
from slime.weight_sync.control import Loader, Receipt, Status
from slime.weight_sync.direct_loader import DirectLoader, StagedShard, Unmappable, find_destinations
from slime.weight_sync.general_loader import GeneralLoader, LoadWeights
from slime.weight_sync.staging import Staging, create_staging, open_staging


class WeightReceiver:
    """Updates one model. Without `load_weights`, the engine's own loader, it can only write directly.

    With it, the first sync sends the weights twice: to the direct loader, and then to the general one. The direct
    loader serves the later syncs only if the second load changed no tensor of the model.
    """

    def __init__(self, model: torch.nn.Module, load_weights: LoadWeights | None = None, is_draft: bool = False) -> None:
        self._model, self._load_weights, self._is_draft = model, load_weights, is_draft
        self._status = Status(sender_id=None, loader=None, fallback=None, partly_read=None)
        self._shapes: dict[str, list[int]] = {}
        self._staging: Staging | None = None
        self._group: BroadcastGroup | None = None
        self._direct: DirectLoader | None = None
        self._general: GeneralLoader | None = None
        self._after_direct: dict[str, int] = {}  # fingerprints, between the two loads of the first sync
        self._mapping_is_right = False  # the direct loader knows where the general one puts each shard

    def status(self) -> Status:
        return self._status

    def prepare(
        self,
        sender_id: str,
        dtypes: dict[str, str],
        shapes: dict[str, list[int]],
        shards: list[list[Any]],
        buckets: dict[Loader, list[list[Any]]],
        staging: dict[str, Any] | None = None,
    ) -> Status:
        """Check that a sender's tensors are the model's, and plan their way. Nothing is written yet.

        A shard is (Hugging Face name, offset, shape), and a bucket is (broadcast root, bytes, numbers of shards).
        Without the handle of the sender's `staging` buffer, buckets come by broadcast into a buffer of the engine's.
        """
        model, status = self._model, self._status
        types = {name: getattr(torch, dtype) for name, dtype in dtypes.items()}
        status["sender_id"] = None
        _check_complete(shapes, shards)
        destinations, unmappable = None, None
        is_eagle3 = self._is_draft and hasattr(model, "load_lm_head_from_target")
        try:
            destinations = find_destinations(model, shapes, types, is_eagle3)
        except Unmappable as error:
            if self._load_weights is None or is_eagle3:  # its loader could write its target's embedding
                raise
            unmappable = str(error)
        buffer = self._open(staging, max(nbytes for _, nbytes, _ in buckets["direct"]))

        def staged(numbers: list[int]) -> list[StagedShard]:
            views = buffer.views((types[shards[number][0]], shards[number][2]) for number in numbers)
            return [StagedShard(n, shards[n][0], shards[n][1], view) for n, view in zip(numbers, views, strict=True)]

        self._buckets, self._direct, self._after_direct, status["partly_read"] = buckets, None, {}, None
        if shapes != self._shapes:
            self._shapes, self._mapping_is_right = shapes, False
            status["loader"], status["fallback"] = None if self._load_weights else "direct", None
        if destinations is not None:
            self._direct = DirectLoader(model, destinations, [staged(each) for _, _, each in buckets["direct"]])
        if self._load_weights:
            by_tensor = [staged(each) for _, _, each in buckets["general"]]
            self._general = GeneralLoader(model, self._load_weights, shapes, types, by_tensor)
        if unmappable and self._general:
            self._shapes, self._mapping_is_right = {}, False
            try:
                status["partly_read"] = self._general.dry_run(borrows_vocabulary=self._is_draft)
            except RunError as error:
                raise RunError(f"{error} The direct loader does not apply either: {unmappable}") from None
            status["loader"], status["fallback"] = "general", unmappable
        status["sender_id"] = sender_id if staging else None
        return status

    def join(self, **rendezvous: Any) -> None:
        assert self._staging, "prepare comes first"
        if self._group:
            self._group.close()
        self._group = BroadcastGroup(self._staging.bytes, **rendezvous)

    def receive_broadcast(self, loader: Loader) -> Receipt:
        """Load buckets that the trainers broadcast."""
        assert self._group, "join comes first"
        try:
            return self._receive(loader, self._group.broadcast, lambda: None)
        except Exception:
            self._group.close()  # or the trainers would wait for this rank until their deadline
            raise

    def receive_staged(self, loader: Loader, wait_for_sender: Callable[[], None]) -> Receipt:
        """Load buckets that a colocated trainer puts into its staging buffer during each `wait_for_sender`."""
        return self._receive(loader, lambda _root, _nbytes: wait_for_sender(), wait_for_sender)

    def _receive(self, loader: Loader, fetch: Callable[[int, int], None], finish: Callable[[], None]) -> Receipt:
        def arrivals() -> Iterator[int]:
            assert self._staging, "prepare comes first"
            for index, (root, nbytes, _) in enumerate(self._buckets[loader]):
                fetch(root, nbytes)
                yield index
                self._staging.synchronize()
            finish()

        self._status["partly_read"] = None  # the sender has accepted it
        sums = self._load_directly(arrivals()) if loader == "direct" else self._load_generally(arrivals())
        return Receipt(sums=sums, fallback=self._status["fallback"])

    def _load_directly(self, arrivals: Iterator[int]) -> Arrived:
        assert self._direct
        if self._general and self._status["loader"] is None:
            names = self._general.poison()
            self._direct.load(arrivals)
            self._after_direct = self._general.fingerprints(names)
        else:
            self._direct.load(arrivals)
        return self._direct.sums()

    def _load_generally(self, arrivals: Iterator[int]) -> Arrived:
        assert self._general
        after_direct, self._after_direct = self._after_direct, {}
        sums = self._general.load(arrivals)
        if after_direct:
            now = self._general.fingerprints(after_direct)
            changed = [name for name in now if now[name] != after_direct[name]]
            self._mapping_is_right = dict(self._model.named_parameters()).keys().isdisjoint(changed)
            self._status["loader"] = "general" if changed else "direct"
            if changed:
                self._status["fallback"] = (
                    f"Direct writes leave {changed[0]} and {len(changed) - 1} other tensors different from "
                    "what load_weights gives."
                )
        settled_allocator_bytes()  # gives the memory of the assembled tensors back
        return self._direct.sums() if self._direct and self._mapping_is_right else sums

    def _open(self, handle: dict[str, Any] | None, nbytes: int) -> Staging:
        """Return the sender's staging buffer, or else one of this rank's own. Keep the present one if it fits."""
        buffer = self._staging
        if handle and (buffer is None or buffer.handle != handle):
            buffer = open_staging(handle)
        elif buffer is None or len(buffer.bytes) != nbytes or not (handle or buffer.is_own):
            buffer = create_staging(nbytes, on_gpu=next(self._model.parameters()).is_cuda)
        self._staging = buffer
        return buffer


def _check_complete(shapes: dict[str, list[int]], shards: list[list[Any]]) -> None:
    sent: Counter[str] = Counter()
    for name, _, shape in shards:
        sent[name] += math.prod(shape)
    for name, shape in shapes.items():
        if sent[name] != math.prod(shape):
            raise RunError(f"The shards of {name} have {sent[name]} elements, but its shape is {shape}.")
