"""Receives the buckets of a sync in one rank of an engine, and picks the loader that they go to."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from slime.core.errors import RunError
from slime.memory.process import settled_allocator_bytes
from slime.weight_sync.broadcast import BroadcastGroup
from slime.weight_sync.checksum import Arrived
from slime.weight_sync.control import Loader, Receipt, Status
from slime.weight_sync.direct_loader import Destination, DirectLoader, StagedShard, Unmappable, find_destinations
from slime.weight_sync.files import file_reader
from slime.weight_sync.general_loader import GeneralLoader, LoadWeights
from slime.weight_sync.schedule import Rounds, Transfer, Wants, wanted_slice
from slime.weight_sync.staging import Staging, create_staging, open_staging


class WeightReceiver:
    """Updates one model. Without `load_weights`, the engine's own loader, it can only write directly.

    With it, the first sync sends the weights twice: to the direct loader, and then to the general one. The direct
    loader serves the later syncs only if the second load changed no tensor of the model.
    """

    def __init__(
        self, model: torch.nn.Module, load_weights: LoadWeights | None = None, is_draft: bool = False, rank: int = 0
    ) -> None:
        self._model, self._load_weights, self._is_draft, self._rank = model, load_weights, is_draft, rank
        self._status = Status(sender_id=None, loader=None, fallback=None, reads=None)
        self._shapes: dict[str, list[int]] = {}
        self._compared_shapes: dict[str, list[int]] = {}  # those for which the status names a loader
        self._staging: Staging | None = None
        self._group: BroadcastGroup | None = None
        self._destinations: dict[str, list[Destination]] | None = None
        self._direct: DirectLoader | None = None
        self._general: GeneralLoader | None = None
        self._wanted: dict[Loader, Wants] = {}
        self._schedules: dict[Loader, Rounds] = {}  # of the loaders that get slices, where the others get whole buckets
        self._arrivals: dict[Loader, list[list[StagedShard]]] = {}  # what is in the staging buffer at each step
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
        Without the handle of the sender's `staging` buffer, buckets come into a buffer of the engine's.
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
        self._open(staging, max(nbytes for _, nbytes, _ in buckets["direct"]))
        self._shapes, self._types, self._shards, self._buckets = shapes, types, shards, buckets
        self._destinations, self._wanted, status["reads"] = destinations, {}, None
        if shapes != self._compared_shapes:
            self._compared_shapes, self._mapping_is_right = shapes, False
            status["loader"], status["fallback"] = None if self._load_weights else "direct", None
        self.follow({})
        if unmappable and self._general:
            self._compared_shapes, self._mapping_is_right = {}, False
            try:
                reads = self._general.dry_run(borrows_vocabulary=self._is_draft)
            except RunError as error:
                raise RunError(f"{error} The direct loader does not apply either: {unmappable}") from None
            status["reads"] = {name: own for name, own in reads.items() if own[1] or not self._rank}
            status["loader"], status["fallback"] = "general", unmappable
        status["sender_id"] = sender_id if staging else None
        return status

    def wants(self) -> dict[Loader, Wants]:
        """Return the slices that each loader needs on this rank, unless those are the whole model."""
        if self._destinations is not None:
            spans = {name: [one.span for one in own if one.view.numel()] for name, own in self._destinations.items()}
            self._wanted["direct"] = {name: own for name, own in spans.items() if own}
        if self._general and "general" not in self._wanted:
            has_all = self._wanted.get("direct", {}).keys() == self._shapes.keys()
            # It is the check of the direct loader, so it must not take that one's word for what is not needed.
            names = self._shapes if has_all else self._general.names_read()
            self._wanted["general"] = {name: [(0, 0, self._shapes[name][0])] for name in names}
        return {loader: wanted for loader, wanted in self._wanted.items() if not self._is_everything(wanted)}

    def follow(self, schedules: dict[Loader, Rounds]) -> None:
        """Plan the copies for an exchange that brings `wants` in these rounds. Other loaders get whole buckets."""
        self._schedules, self._direct, self._after_direct = schedules, None, {}
        self._arrivals = {}
        if self._destinations is not None:
            self._direct = DirectLoader(self._model, self._destinations, self._plan_arrivals("direct"))
        if self._load_weights:
            arrivals = self._plan_arrivals("general")
            self._general = GeneralLoader(self._model, self._load_weights, self._shapes, self._types, arrivals)

    def join(self, **rendezvous: Any) -> None:
        assert self._staging, "prepare comes first"
        if self._group:
            self._group.close()
        self._group = BroadcastGroup(self._staging.bytes, **rendezvous)

    def receive_broadcast(self, loader: Loader) -> Receipt:
        """Load what the trainers send through the group: whole buckets, or this rank's slices in an exchange."""
        group = self._group
        assert group, "join comes first"

        def fetch(index: int) -> None:
            if loader in self._schedules:
                group.receive({sender: nbytes for sender, _, _, nbytes in self._schedules[loader][index]})
            else:
                group.broadcast(*self._buckets[loader][index][:2])

        try:
            return self._receive(loader, fetch, lambda: None)
        except Exception:
            group.close()  # or the trainers would wait for this rank until their deadline
            raise

    def receive_staged(self, loader: Loader, wait_for_sender: Callable[[], None]) -> Receipt:
        """Load what a colocated trainer puts into its staging buffer during each `wait_for_sender`."""
        return self._receive(loader, lambda _index: wait_for_sender(), wait_for_sender)

    def receive_files(self, loader: Loader, folder: str) -> Receipt:
        """Load this rank's slices from the files that the trainers wrote, a bucket at a time."""
        if not self._schedules:
            self.wants()
            self.follow({own: [[Transfer(0, 0, n, 0)] for n in range(len(self._buckets[own]))] for own in self._wanted})
        with file_reader(Path(folder)) as fill:
            return self._receive(loader, lambda index: fill(self._arrivals[loader][index]), lambda: None)

    def _is_everything(self, wanted: Wants) -> bool:
        return all(
            name in wanted and sum(stop - start for _, start, stop in set(wanted[name])) >= shape[wanted[name][0][0]]
            for name, shape in self._shapes.items()
        )

    def _plan_arrivals(self, loader: Loader) -> list[list[StagedShard]]:
        """Return the shards, or slices of shards, that are in the staging buffer at each step of a sync."""
        assert self._staging
        buckets = [numbers for _, _, numbers in self._buckets[loader]]
        if loader in self._schedules:
            buckets = [[n for _, _, index, _ in own for n in buckets[index]] for own in self._schedules[loader]]
        self._arrivals[loader] = []
        for numbers in buckets:
            slices = []
            for number in numbers:
                name, offset, shape = self._shards[number]
                if loader not in self._schedules:
                    slices.append((number, name, offset, shape))
                elif found := wanted_slice(offset, shape, self._wanted[loader].get(name, ())):
                    slices.append((number, name, *found))
            views = self._staging.views((self._types[name], shape) for _, name, _, shape in slices)
            self._arrivals[loader].append(
                [StagedShard(*own[:3], view) for own, view in zip(slices, views, strict=True)]
            )
        return self._arrivals[loader]

    def _receive(self, loader: Loader, fetch: Callable[[int], None], finish: Callable[[], None]) -> Receipt:
        def arrivals() -> Iterator[int]:
            assert self._staging, "prepare comes first"
            for index in range(len(self._arrivals[loader])):
                fetch(index)
                yield index
                self._staging.synchronize()
            finish()

        self._status["reads"] = None  # the sender has accepted it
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

    def _open(self, handle: dict[str, Any] | None, nbytes: int) -> None:
        """Take the sender's staging buffer, or else one of this rank's own. Keep the present one if it fits."""
        buffer = self._staging
        if handle and (buffer is None or buffer.handle != handle):
            buffer = open_staging(handle)
        elif buffer is None or len(buffer.bytes) != nbytes or not (handle or buffer.is_own):
            buffer = create_staging(nbytes, on_gpu=next(self._model.parameters()).is_cuda)
        self._staging = buffer


def _check_complete(shapes: dict[str, list[int]], shards: list[list[Any]]) -> None:
    sent: Counter[str] = Counter()
    for name, _, shape in shards:
        sent[name] += math.prod(shape)
    for name, shape in shapes.items():
        if sent[name] != math.prod(shape):
            raise RunError(f"The shards of {name} have {sent[name]} elements, but its shape is {shape}.")
