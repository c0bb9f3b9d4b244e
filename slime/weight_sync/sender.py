"""Sends a trainer's weights to the engines of its node, and proves that they arrived."""

import hashlib
import uuid
from collections.abc import Mapping, Sequence

import torch

from slime.backends.door.outside import Conversation
from slime.backends.engine_client import EngineClient
from slime.core.errors import RunError
from slime.memory.fingerprint import word_sums
from slime.memory.staging import create_staging, staged_views
from slime.weight_sync.buckets import cut_into_buckets


class WeightSender:
    """`views` are live views of the weights, by Hugging Face name. Read in order, each gives a tensor of `shapes`."""

    def __init__(
        self,
        views: Mapping[str, torch.Tensor],
        shapes: Mapping[str, Sequence[int]],
        buffer_bytes: int,
        same_card: bool,
    ) -> None:
        buckets = cut_into_buckets(views, buffer_bytes)
        self._pieces = [piece for bucket in buckets for piece in bucket]
        first = self._pieces[0].view
        self._on_gpu = first.is_cuda
        size = max(sum(piece.staged_bytes for piece in bucket) for bucket in buckets)
        self.staging = create_staging(size, on_card=first.is_cuda and same_card, pin=first.is_cuda)
        sources = [[piece.view for piece in bucket] for bucket in buckets]
        self._copies = [
            list(zip(staged_views(self.staging, first.dtype, [view.shape for view in bucket]), bucket, strict=True))
            for bucket in sources
        ]
        self._id = uuid.uuid4().hex
        self._manifest = {
            "sender_id": self._id,
            "staging": self.staging.handle,
            "dtype": str(first.dtype).removeprefix("torch."),
            "shapes": {name: list(shape) for name, shape in shapes.items()},
            "buckets": [[(piece.name, piece.start, list(piece.view.shape)) for piece in bucket] for bucket in buckets],
        }

    @torch.no_grad()
    def send(self, engine: EngineClient, version: int) -> str:
        """The engine's weights must be resumed, and no request may come meanwhile. Returns a checksum of them."""
        engine.flush_cache()  # SGLang would go on using prefixes that the old weights computed
        with engine.visits(draft=False, weight_version=str(version)) as conversations:
            target = next(conversation for conversation in conversations if conversation.role == "target")
            if target.ask("prepared_for") != self._id:
                target.ask("prepare", **self._manifest)
            self._copy(target)
            target.begin("fingerprints")
            sent = word_sums([piece.view for piece in self._pieces])
            arrived = target.result()
            if wrong := [piece.name for piece, a, b in zip(self._pieces, sent, arrived, strict=True) if a != b]:
                raise RunError(
                    f"Sync {version} did not arrive: in {engine.address.name}, {wrong[0]} and {len(wrong) - 1} "
                    "other pieces differ from the trainer's."
                )
        return hashlib.blake2b(str(arrived).encode(), digest_size=8).hexdigest()

    def _copy(self, target: Conversation) -> None:
        for index, copies in enumerate(self._copies):
            for staged, source in copies:
                staged.copy_(source, non_blocking=True)
            if self._on_gpu:
                torch.cuda.synchronize()
            target.ask("copy_bucket", index=index)
