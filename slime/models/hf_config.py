"""Reads a Hugging Face `config.json` into blocks, and refuses a key that nothing has read."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from slime.core.errors import UsageError
from slime.layers import MLP, Attention, DecoderLayer, Embedding, Llama3Scaling, LMHead, RMSNorm, RoPE, YaRN
from slime.models.spec import ModelSpec

# Keys that change no model's forward pass: provenance, tokens, initialisation, dropout (always off), defaults of
# generation, and what fine-tuning tools leave behind.
_IRRELEVANT = re.compile(
    r"""_.* | .*_token_ids? | .*_version | unsloth_.* | transformers\.js_config | is_llama_config | model_name
    | architectures | model_type | auto_map | (torch_)?dtype | tokenizer_class | torchscript | use_bfloat16
    | use_cache | cache_implementation | return_dict(_in_generate)? | output_(attentions|hidden_states|scores)
    | attn_implementation | use_flash_attn | gradient_checkpointing | chunk_size_feed_forward | pretraining_tp
    | initializer_range | id2label | label2id | num_labels | problem_type | finetuning_task
    | task_specific_params | prefix | is_decoder | tie_encoder_decoder | (max|min)_(length|new_tokens) | do_sample
    | temperature | top_[kp] | typical_p | num_(beams|beam_groups|return_sequences) | early_stopping
    | (diversity|repetition|length)_penalty | (encoder_)?no_repeat_ngram_size | bad_words_ids | remove_invalid_values
    | (begin_)?suppress_tokens | tf_legacy_loss | name_or_path | keys_to_ignore_at_inference
    | max_sequence_length | max_seq_len(gth)? | seq_length | (tokenizer_)?(model_max_length|padding_side)
    | (bos|eos|pad|unk)_token | .*_dropout(_prob)? | .*_pdrop | use_flash_attention(_2)? | bf16 | fp16""",
    re.VERBOSE,
)
_REQUIRED: Any = object()


def read_hf_config(folder: Path) -> dict[str, Any]:
    return read_config_file(folder / "config.json", f"{folder} has no config.json. Name a Hugging Face model folder.")


def read_config_file(path: Path, if_absent: str) -> dict[str, Any]:
    try:
        config = json.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise UsageError(if_absent) from None
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path}: {error}. Download the model again.") from None
    if not isinstance(config, dict):
        raise UsageError(f"{path} does not hold a JSON object. Download the model again.")
    return config


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the keys of the language model, which a vision-language model nests."""
    return config.get("text_config") or config


def with_text_keys(config: Mapping[str, Any], keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return `config` with these keys of its language model replaced, also where they are repeated outside it."""
    if not config.get("text_config"):
        return {**config, **keys}
    repeated = {key: value for key, value in keys.items() if key in config}
    return {**config, **repeated, "text_config": {**config["text_config"], **keys}}


class HfConfig:
    """The keys of a `config.json`, with a record of which have been read. A null counts as absent."""

    def __init__(
        self, values: Mapping[str, Any], source: object, if_lacking: str = "Download the model again."
    ) -> None:
        self._values, self.source, self._if_lacking = values, source, if_lacking
        self._read: set[str] = set()
        self._sections: dict[tuple[str, ...], HfConfig] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        self._read.add(key)
        if (value := self._values.get(key)) is not None:
            return value
        if default is _REQUIRED:
            raise UsageError(f"{self.source} lacks '{key}'. {self._if_lacking}")
        return default

    def size(self, key: str, default: Any = _REQUIRED) -> int:
        value = self.get(key, default)
        if not isinstance(value, int) or isinstance(value, bool) or value < 1:
            raise UsageError(f"{self.source} sets {key} to {value!r}. Make it a whole number of 1 or more.")
        return value

    def section(self, *keys: str) -> "HfConfig":
        """Return the first of these nested objects that is set, or an empty one."""
        values: Mapping[str, Any] = next(filter(None, [self.get(key, None) for key in keys]), {})
        return self._sections.setdefault(keys, HfConfig(values, self.source, self._if_lacking))

    def expect(self, **supported: Any) -> None:
        """Refuse the model if one of these keys is set to another value than the one that is supported."""
        for key, only in supported.items():
            if (value := self.get(key, only)) != only:
                raise UsageError(
                    f"{self.source} sets {key} to {json.dumps(value)[:80]}, which the trainer does not support. "
                    "Use a model without it."
                )

    def ignore(self, *keys: str) -> None:
        """Declare that these keys do not change the forward pass."""
        self._read.update(keys)

    def unread(self) -> Iterable[str]:
        for key, value in self._values.items():
            if key not in self._read and value is not None and not _IRRELEVANT.fullmatch(key):
                yield key
        for section in self._sections.values():
            yield from section.unread()

    def is_fp8(self) -> bool:
        """Return whether the files hold FP8 weights, which load by dequantizing. Refuse any other quantization."""
        if not (quantization := self.get("quantization_config", None)):
            return False
        method = quantization.get("quant_method") if isinstance(quantization, dict) else quantization
        if method != "fp8":
            raise UsageError(
                f"{self.source} has a quantization_config for '{method}', and slime can dequantize only 'fp8'. "
                "Use the model's bfloat16 or FP8 release."
            )
        return True

    def norm(self, default_eps: float = 1e-6) -> RMSNorm:
        return RMSNorm(self.size("hidden_size"), self.get("rms_norm_eps", default_eps))

    def head_dim(self, default: int | None = None) -> int:
        return self.size("head_dim", default or self.size("hidden_size") // self.size("num_attention_heads"))

    def rope(self, head_dim: int, default_share: float | None = None) -> RoPE:
        """Return the rotary embedding. Only a family that gives a `default_share` may rotate a part of each head."""
        rope = self.section("rope_parameters", "rope_scaling")
        self.expect(rope_interleaved=False)
        new, old = self.get("rope_parameters", {}), self.get("rope_scaling", {})
        if new and any(new.get(key, new.get(f"rope_{key}")) != value for key, value in old.items()):
            raise UsageError(
                f"{self.source} has rope_scaling {json.dumps(old)} beside rope_parameters {json.dumps(new)}, and "
                "transformers would read only the former. Move its keys into rope_parameters."
            )
        if default_share is None:
            self.expect(partial_rotary_factor=1.0)
            rope.expect(partial_rotary_factor=1.0)
        dim = int(head_dim * rope.get("partial_rotary_factor", self.get("partial_rotary_factor", default_share or 1)))
        base = float(rope.get("rope_theta", self.get("rope_theta", 10000)))
        kind = rope.get("rope_type", rope.get("type", "default"))
        if kind == "default":
            return RoPE(dim, base)
        if kind == "yarn":
            rope.expect(truncate=True)
            original = rope.size("original_max_position_embeddings", self.size("max_position_embeddings"))
            optional = (float(rope.get(item.name, item.default)) for item in fields(YaRN)[2:])
            return RoPE(dim, base, YaRN(float(rope.get("factor")), original, *optional))
        if kind != "llama3":
            raise UsageError(f"{self.source} asks for '{kind}' rotary scaling; the trainer supports llama3 and yarn.")
        return RoPE(dim, base, Llama3Scaling(*(rope.get(item.name) for item in fields(Llama3Scaling))))

    def attention(self, head_dim: int, rope: RoPE | None = None, **options: Any) -> Attention:
        hidden, heads = self.size("hidden_size"), self.size("num_attention_heads")
        kv_heads = self.size("num_key_value_heads", heads)
        return Attention(hidden, hidden, heads, kv_heads, head_dim, rope or self.rope(head_dim), **options)

    def mlp(self, key: str = "intermediate_size", **options: Any) -> MLP:
        self.expect(hidden_act="silu", mlp_bias=False)
        return MLP(self.size("hidden_size"), self.size(key), **options)

    def model(self, layers: DecoderLayer | Sequence[DecoderLayer], **family_flags: Any) -> ModelSpec:
        """Return the model around `layers`. A single layer stands for all."""
        count = self.size("num_hidden_layers")
        layers = (layers,) * count if isinstance(layers, DecoderLayer) else tuple(layers)
        self.expect(is_encoder_decoder=False, add_cross_attention=False, pruned_heads={})
        return ModelSpec(
            Embedding(self.size("vocab_size"), self.size("hidden_size")),
            layers,
            layers[-1].norm,
            LMHead(is_tied=bool(self.get("tie_word_embeddings", False))),
            self.size("max_position_embeddings"),
            family_flags,
        )

    def expect_full_attention(self) -> None:
        """Refuse a model that turns on the optional sliding window of Qwen's configs."""
        self.expect(use_sliding_window=False)
        self.ignore("sliding_window", "max_window_layers")
        if set(self.get("layer_types", ())) - {"full_attention"}:
            self.expect(layer_types=None)
