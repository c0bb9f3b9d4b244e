"""The embedded engine's models and their memory. Only the model thread calls them."""

import functools
import hashlib
from argparse import Namespace
from collections.abc import Collection, Sequence
from pathlib import Path

import torch

from slime.engines.embedded.batcher import Batcher
from slime.engines.embedded.generation import Generation
from slime.engines.embedded.images import RequestImages
from slime.engines.embedded.messages import Refusal
from slime.engines.embedded.ngrams import NgramTable
from slime.engines.embedded.policy import Policy
from slime.engines.embedded.speculator import Speculator
from slime.engines.embedded.tokenizer import Tokenizer
from slime.memory.heap import trim_heap
from slime.speculative.eagle3 import Eagle3Draft
from slime.speculative.mtp import MTPDraft
from slime.weight_sync.worker import serve_session


class Engine:
    def __init__(self, options: Namespace) -> None:
        capacity, self.rank = options.max_total_tokens, options.node_rank
        self.tokenizer = Tokenizer(options.model_path)
        dtype = getattr(torch, options.dtype)
        self.policy = policy = Policy(
            options.model_path,
            dtype,
            capacity,
            options.keep_head_tied,
            options.enable_multimodal,
            fp8=options.quantization == "fp8",
        )
        self.draft: torch.nn.Module | None = None
        speculator = None
        if folder := options.speculative_draft_model_path:
            speculator = Speculator(self._load_draft(folder, options), options.speculative_num_steps, capacity)
        ngrams = (
            NgramTable(options.speculative_num_steps, capacity) if options.speculative_algorithm == "NGRAM" else None
        )
        self.batcher = Batcher(
            policy,
            speculator,
            capacity,
            options.max_running_requests,
            options.random_seed + (self.rank << 32),
            ngrams,
            options.speculative_max_batch_size,
        )
        self._cache_regions = [self.batcher.cache.region, self.batcher.states.region]
        if speculator:
            self._cache_regions.append(speculator.cache.region)
        tower = policy.spec.vision if options.enable_multimodal else None
        self.images = tower and RequestImages(options.model_path, tower.tokens, self.batcher.longest)
        self.weight_version = "default"
        self._released: set[str] = set()
        self._needs_sync = False
        self._backup: Path | None = options.model_path if options.enable_weights_cpu_backup else None
        trim_heap()

    def step(self, generations: Sequence[Generation], admit: bool) -> None:
        """Advance the unfinished `generations` by one step. Without `admit`, advance only those that already run."""
        for generation in generations:
            generation.weight_version = self.weight_version
            if generation.abort_wanted and not generation.done:
                generation.finish_reason = {"type": "abort", "message": "Aborted"}
        waiting = [each for each in generations if admit and not each.done and each not in self.batcher.running]
        if obstacle := self._obstacle():
            for generation in waiting:
                generation.refusal = obstacle
        else:
            self.batcher.step(waiting)

    def release(self, tags: Collection[str]) -> None:
        if "weights" in tags:
            self.release_weights()
            self._needs_sync = not self._backup
        if "kv_cache" in tags:
            self.release_kv_cache()
        self._released.update(tags)
        trim_heap()

    def resume(self, tags: Collection[str]) -> None:
        """Allocate again what was released under these tags."""
        released = self._released.intersection(tags)
        if "weights" in released:
            self.resume_weights()
        if "kv_cache" in released:
            self.resume_kv_cache()
        self._released -= released

    def release_weights(self) -> None:
        """Free the policy's weights, with no backup. The draft's stay, since nothing could bring them back."""
        self.policy.region.release()

    def resume_weights(self) -> None:
        self.policy.region.resume()
        if self._backup:
            self.policy.load(self._backup)

    def release_kv_cache(self) -> None:
        for region in self._cache_regions:
            region.release()

    def resume_kv_cache(self) -> None:
        for region in self._cache_regions:
            region.resume()

    def serve_rpc(self, role: str, contact: str = "") -> None:
        serve = functools.partial(serve_session, rank=self.rank, contact=contact)
        if role == "target":
            serve(self.policy, "target", released="weights" in self._released)
        elif self.draft:
            serve(self.draft, "draft", {"embed_tokens.weight": self.policy.decoder.embed_tokens.weight})

    def finish_sync(self, weight_version: str) -> None:
        """Take on the new weight version, which the sender sets once it has verified the checksums."""
        self._refuse_if_released()
        self.policy.dequantize()
        self.weight_version, self._needs_sync = weight_version, False

    def checksums(self) -> dict[str, str]:
        self._refuse_if_released()
        weights = dict(self.policy.named_parameters())
        if self.draft:
            weights.update(self.draft.named_parameters("draft"))
        return {
            name: hashlib.sha256(weight.view(torch.uint8).numpy().data).hexdigest()[:16]
            for name, weight in weights.items()
        }

    def _load_draft(self, folder: Path, options: Namespace) -> Eagle3Draft | MTPDraft:
        policy, decoder = self.policy, self.policy.decoder
        arguments = folder, policy.spec, policy.lm_head.weight.dtype, options.max_total_tokens
        if options.speculative_algorithm == "EAGLE":
            mtp = MTPDraft(*arguments)
            mtp.borrow(decoder.embed_tokens, policy.lm_head, decoder.norm)
            self.draft = mtp.model
            return mtp
        self.draft = eagle3 = Eagle3Draft(*arguments)
        eagle3.borrow(decoder.embed_tokens, policy.lm_head)
        return eagle3

    def _refuse_if_released(self) -> None:
        if "weights" in self._released:
            raise Refusal("The weights are released. Resume them first.")

    def _obstacle(self) -> str | None:
        if missing := sorted(self._released - {"cuda_graph"}):
            return f"The engine has released its {' and '.join(missing)}. Call /resume_memory_occupation first."
        if self._needs_sync:
            return "The weights were released, and no sync has replaced them yet."
        return None
