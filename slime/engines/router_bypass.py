"""Sends a request past the router if that would drop a field of it, as sglang-router 0.3.2 does to all it lacks."""

import itertools
import zlib
from typing import Any

FORWARDED_FIELDS = frozenset(
    """text input_ids image_data video_data audio_data sampling_params return_logprob logprob_start_len top_logprobs_num
    token_ids_logprob return_text_in_logprobs return_hidden_states stream rid lora_path custom_logit_processor
    priority extra_key""".split()
)
FORWARDED_SAMPLING_PARAMS = frozenset(
    """temperature top_p top_k min_p max_new_tokens min_new_tokens n frequency_penalty presence_penalty
    repetition_penalty stop stop_token_ids ignore_eos no_stop_trim skip_special_tokens json_schema regex ebnf
    sampling_seed""".split()
)
_ENGINE_DEFAULT = ("spaces_between_special_tokens", False)  # every SGLang engine is started with it

_engines_behind: dict[str, list[str]] = {}  # the URLs of /generate: the router's, and its engines'
_turns = itertools.count()


def note_engines(router: str, engines: list[str]) -> None:
    """Record, for this process, the URLs of the engines behind a router."""
    _engines_behind[f"{router}/generate"] = [f"{engine}/generate" for engine in engines]


def lossless_url(url: str, body: Any, routing_key: str | None) -> str:
    """Return `url`, or an engine's if it is a router's that would drop a field. A key always gets the same engine."""
    if not (engines := _engines_behind.get(url)) or not _loses_fields(body):
        return url
    if routing_key is None:
        turn = next(_turns)
    else:  # the numbers of groups come in a row, and so share the engines evenly
        turn = int(routing_key) if routing_key.isdecimal() else zlib.crc32(routing_key.encode())
    return engines[turn % len(engines)]


def _loses_fields(body: Any) -> bool:
    if not isinstance(body, dict):
        return False
    params = body.get("sampling_params") or {}
    if not isinstance(params, dict):  # a batch, with a set for each prompt
        return True
    fields = {name for name, value in body.items() if value is not None}
    sampling = {name for name, value in params.items() if value is not None and (name, value) != _ENGINE_DEFAULT}
    return not (fields <= FORWARDED_FIELDS and sampling <= FORWARDED_SAMPLING_PARAMS)
