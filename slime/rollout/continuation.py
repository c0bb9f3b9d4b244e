"""Continues a /generate request that a weight update interrupted, and joins its replies into one. No I/O."""

import base64
import bisect
from collections.abc import Collection
from typing import Any

_DEFAULT_BUDGET = 128  # SGLang's max_new_tokens
# With any other option, such as a grammar or a penalty, tokens so far cannot simply become the prompt.
_REQUEST_KEYS = frozenset(
    """input_ids text sampling_params return_logprob logprob_start_len top_logprobs_num token_ids_logprob
    return_text_in_logprobs return_routed_experts stream rid extra_key priority model lora_path""".split()
)
_SAMPLING_KEYS = frozenset(
    """temperature top_p top_k min_p sampling_seed logit_bias max_new_tokens min_new_tokens stop stop_token_ids
    ignore_eos no_stop_trim skip_special_tokens spaces_between_special_tokens""".split()
)
_NEUTRAL = {"n": 1, "repetition_penalty": 1}
_PER_TOKEN = ("output_token_logprobs", "output_top_logprobs", "output_token_ids_logprobs")
_SUMMED = (
    "spec_num_correct_drafts",
    "spec_num_proposed_drafts",
    "spec_accept_token_num",
    "spec_draft_token_num",
    "spec_verify_ct",
    "e2e_latency",
)
_OF_THE_PROMPT = ("prompt_tokens", "cached_tokens")


def can_continue(body: Any) -> bool:
    """Return whether a request asks for one response that may be stopped after any token, and continued."""
    if not isinstance(body, dict) or not isinstance(params := body.get("sampling_params") or {}, dict):
        return False
    ids = body.get("input_ids")
    is_single = isinstance(body.get("text"), str) or (isinstance(ids, list) and ids and isinstance(ids[0], int))
    others = [name for name, value in body.items() if value and name not in _REQUEST_KEYS]
    if isinstance(body.get("image_data"), list) and "image_data" in others:  # each segment is sent the images
        others.remove("image_data")
    others += [name for name, value in params.items() if value and name not in _SAMPLING_KEYS]
    others = [name for name in others if name not in _NEUTRAL or params.get(name) != _NEUTRAL[name]]
    # The last chunk of an aborted stream may have all ids only among its log-probs.
    return bool(is_single) and not others and bool(body.get("return_logprob") or not body.get("stream"))


class Continuation:
    """One request, with what it has generated under earlier weights. Each time that it is sent makes a segment."""

    def __init__(self, body: dict[str, Any], tokenizer: Any, end_ids: Collection[int]) -> None:
        self._body, self._tokenizer = body, tokenizer
        self._params = params = body.get("sampling_params") or {}
        self._budget = params.get("max_new_tokens", _DEFAULT_BUDGET)
        self._stops = [params["stop"]] if isinstance(params.get("stop"), str) else params.get("stop") or []
        self._end_ids = set() if params.get("ignore_eos") else {*end_ids, *(params.get("stop_token_ids") or ())}
        self.ids: list[int] = []
        self._sends = 0
        self._meta: dict[str, Any] = {}  # of the segments so far, joined

    def request(self) -> dict[str, Any]:
        """Return the request for the rest of the response."""
        body, params = dict(self._body), dict(self._params)
        if body.get("rid") and self._sends:  # 2 s after the end of a stream, SGLang aborts whatever has its id
            body["rid"] = f"{self._sends}-{body['rid']}"
        self._sends += 1
        if not self.ids:
            return body
        text = body.pop("text", None)
        body.pop("logprob_start_len", None)  # the first segment has scored the prompt
        if self._budget is not None:
            params["max_new_tokens"] = self._budget - len(self.ids)
        if params.get("min_new_tokens"):
            params["min_new_tokens"] = max(params["min_new_tokens"] - len(self.ids), 0)
        prompt = body.get("input_ids") or self._tokenizer.encode(text)
        return body | {"input_ids": prompt + self.ids, "sampling_params": params}

    def add(self, reply: dict[str, Any], is_interrupted: bool) -> dict[str, Any] | None:
        """Return the whole response up to this reply of the current segment, or None if a new segment must follow."""
        meta, reason = reply["meta_info"], reply["meta_info"].get("finish_reason")
        rows = meta.get("output_token_logprobs")
        new = reply.get("output_ids", []) if rows is None else [row[1] for row in rows]
        lacks_experts = self._body.get("return_routed_experts") and not meta.get("routed_experts")
        if is_interrupted and (not new or lacks_experts):  # it was waiting in the engine's queue
            return None
        ids, meta = self.ids + new, self._joined(meta, len(new))
        if not self.ids and not is_interrupted:
            return reply | {"meta_info": meta}
        length, end = self._find_end(ids)
        if end and (is_interrupted or not reason or length < len(ids)):
            ids, meta, reason = ids[:length], _cut(meta, length, len(ids)), end
        elif is_interrupted:
            self.ids, self._meta = ids, meta
            return None
        elif reason and reason["type"] == "length":
            reason = reason | {"length": len(ids)}
        meta |= {"finish_reason": reason, "completion_tokens": len(ids)}
        return reply | {"text": self._text(ids, reason), "output_ids": ids, "meta_info": meta}

    def _joined(self, meta: dict[str, Any], count: int) -> dict[str, Any]:
        before, start = self._meta, len(self.ids)
        span = [[meta["weight_version"], start, start + count]] if count and "weight_version" in meta else []
        joined = meta | {"weight_version_spans": before.get("weight_version_spans", []) + span}
        if self._body.get("rid"):
            joined["id"] = self._body["rid"]
        joined |= {name: value for name, value in before.items() if name in _OF_THE_PROMPT or name.startswith("input_")}
        joined |= {name: before[name] + (meta.get(name) or []) for name in _PER_TOKEN if before.get(name)}
        joined |= {name: before[name] + meta.get(name, 0) for name in _SUMMED if name in before}
        if before.get("routed_experts") and meta.get("routed_experts"):
            # A reply has them for its prompt too, but earlier tokens keep those of the weights that sampled them.
            old, new = base64.b64decode(before["routed_experts"]), base64.b64decode(meta["routed_experts"])
            joined["routed_experts"] = base64.b64encode(old + new[len(old) :]).decode()
        return joined

    def _find_end(self, ids: list[int]) -> tuple[int, dict[str, Any] | None]:
        """Return the length at which an uninterrupted request would have ended, and its finish reason.

        The engine cannot see a stop string that spans two segments. And SGLang 0.5.17 runs one more step after an
        abort, whose tokens it does not check.
        """
        ends: list[tuple[int, dict[str, Any]]] = []
        if self._budget is not None and len(ids) >= self._budget:
            ends.append((self._budget, {"type": "length", "length": self._budget}))
        if self._stops and self._stop_in(ids):
            length = bisect.bisect_left(range(len(ids)), True, key=lambda count: bool(self._stop_in(ids[:count])))
            ends.append((length, {"type": "stop", "matched": self._stop_in(ids[:length])}))
        if found := [index for index in range(len(self.ids), len(ids)) if ids[index] in self._end_ids]:
            ends.append((found[0] + 1, {"type": "stop", "matched": ids[found[0]]}))
        return min(ends, key=lambda end: end[0]) if ends else (len(ids), None)

    def _stop_in(self, ids: list[int]) -> str | None:
        text = self._tokenizer.decode(ids)
        return next((stop for stop in self._stops if stop in text), None)

    def _text(self, ids: list[int], reason: dict[str, Any] | None) -> str:
        """Decode all tokens anew, since a character may span two segments."""
        matched, keeps_stop = (reason or {}).get("matched"), self._params.get("no_stop_trim")
        shown = ids[:-1] if isinstance(matched, int) and not keeps_stop else ids
        text = self._tokenizer.decode(shown, skip_special_tokens=self._params.get("skip_special_tokens", True))
        if matched and isinstance(matched, str):
            before, stop, _ = text.partition(matched)
            return before + stop if keeps_stop else before
        return text


def _cut(meta: dict[str, Any], length: int, total: int) -> dict[str, Any]:
    """Shorten the per-token fields of a response from `total` tokens to `length`."""
    meta = meta | {name: meta[name][:length] for name in _PER_TOKEN if meta.get(name)}
    spans = meta["weight_version_spans"]
    meta["weight_version_spans"] = [
        [version, start, min(end, length)] for version, start, end in spans if start < length
    ]
    if meta.get("routed_experts"):
        experts, rows = base64.b64decode(meta["routed_experts"]), meta["prompt_tokens"] - 1
        meta["routed_experts"] = base64.b64encode(experts[: len(experts) // (rows + total) * (rows + length)]).decode()
    return meta
