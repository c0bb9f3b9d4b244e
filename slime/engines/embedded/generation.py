"""One request: its tokens so far, when it ends, and its reply."""

import base64
import math
import uuid
from collections import Counter
from typing import Any

from slime.core.image_tokens import ImageTokens
from slime.data.image_batches import Image
from slime.engines.embedded.messages import Generate, Refusal
from slime.engines.embedded.tokenizer import Tokenizer


class Generation:
    """The state of one request. Prompt and response together get at most `longest` tokens."""

    def __init__(
        self,
        request: Generate,
        tokenizer: Tokenizer,
        vocab_size: int,
        longest: int,
        images: tuple[Image, ...] = (),
        image_ids: ImageTokens | None = None,
    ) -> None:
        if (request.input_ids is None) == (request.text is None):
            raise Refusal("Give either input_ids or text.")
        self.prompt = tuple(request.input_ids or () if request.text is None else tokenizer.encode(request.text))
        self.images = images
        if image_ids:
            try:
                self.prompt = tuple(image_ids.expanded(self.prompt, [image.grid for image in images]))
            except ValueError as error:
                raise Refusal(f"image_data does not match the prompt: {error}.") from None
        if not 0 < len(self.prompt) < longest:
            raise Refusal(
                f"The prompt has {len(self.prompt)} tokens; the model's context and --max-total-tokens allow 1 to "
                f"{longest - 1}."
            )
        if not 0 <= min(self.prompt) <= max(self.prompt) < vocab_size:
            raise Refusal(f"input_ids must lie between 0 and {vocab_size - 1}.")
        self.rid, self.params = request.rid or uuid.uuid4().hex, request.sampling_params
        self._tokenizer, self._return_logprob = tokenizer, request.return_logprob
        wanted = self.params.max_new_tokens
        self.budget = min(longest if wanted is None else wanted, longest - len(self.prompt))
        self.output: list[int] = []
        self._log_probs: list[float] = []
        self._scored_from = request.logprob_start_len
        self.wants_prompt_scored = request.return_logprob and 0 <= self._scored_from < len(self.prompt)
        self.prompt_log_probs: list[float] = []  # of each token but the first
        self.wants_experts = request.return_routed_experts
        self.experts: bytes | None = None  # int32 [each token but the last, layer, top-k], once it has run and ended
        self.cached_tokens = 0
        self.weight_version = ""
        self.speculation: Counter[str] = Counter()
        self.abort_wanted = False  # the only field that the event loop writes
        self.finish_reason: dict[str, Any] | None = None
        self.refusal: str | None = None

    @property
    def done(self) -> bool:
        return self.finish_reason is not None or self.refusal is not None

    def append(self, token: int, log_prob: float) -> None:
        """Add a token, and check for the end in SGLang's order: length, stop string, stop token."""
        if not math.isfinite(log_prob):
            self.refusal = "The model's logits are not finite. Its weights have diverged; lower the learning rate."
            return
        if self.budget:  # without one, the prompt is still read
            self.output.append(token)
            self._log_probs.append(log_prob)
        if len(self.output) == self.budget:
            self.finish_reason = {"type": "length", "length": self.budget}
        elif (text := self._stop_string()) is not None:
            self.finish_reason = {"type": "stop", "matched": text}
        elif not self.params.ignore_eos and token in (*self._tokenizer.end_ids, *(self.params.stop_token_ids or ())):
            self.finish_reason = {"type": "stop", "matched": token}

    def reply(self) -> dict[str, Any]:
        if self.refusal:
            raise Refusal(self.refusal)
        meta_info: dict[str, Any] = {
            "id": self.rid,
            "finish_reason": self.finish_reason,
            "prompt_tokens": len(self.prompt),
            "completion_tokens": len(self.output),
            "cached_tokens": self.cached_tokens,
            "weight_version": self.weight_version,
            **self.speculation,
        }
        if self._return_logprob:
            pairs = zip(self._log_probs, self.output, strict=True)
            meta_info["output_token_logprobs"] = [[log_prob, token, None] for log_prob, token in pairs]
        if self.prompt_log_probs or (self.wants_prompt_scored and len(self.prompt) == 1):
            start = self._scored_from  # as in SGLang, the first row has no log-prob
            scored = zip([None, *self.prompt_log_probs[start:]], self.prompt[start:], strict=True)
            meta_info["input_token_logprobs"] = [[log_prob, token, None] for log_prob, token in scored]
        if self.experts is not None:
            meta_info["routed_experts"] = base64.b64encode(self.experts).decode()
        return {"text": self._text(), "output_ids": list(self.output), "meta_info": meta_info}

    def _stop_string(self) -> str | None:
        if not self.params.stop:
            return None
        reach = max(len(text.encode()) for text in self.params.stop) + 1  # a token is at least one byte
        tail = self._tokenizer.decode(self.output[-reach:])
        return next((text for text in self.params.stop if text in tail), None)

    def _text(self) -> str:
        matched, keep = (self.finish_reason or {}).get("matched"), self.params.no_stop_trim
        shown = self.output[:-1] if isinstance(matched, int) and not keep else self.output
        text = self._tokenizer.decode(shown, self.params.skip_special_tokens)
        if matched and isinstance(matched, str):
            before, found, _ = text.partition(matched)
            return before + found if keep else before
        return text
