"""Keys that published and hand-edited `config.json` files have beyond those that transformers writes."""

import json

import pytest

from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.checkpoint.sources import find_sources, source_notices
from slime.core.errors import UsageError
from slime.models.eagle3 import plain_draft_layer
from slime.models.layout import check_layout
from slime.models.presets import presets
from slime.models.registry import spec_of
from tests.config.test_flags import parse

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


def tiny(family, **keys):
    return spec_of(presets()[f"tiny-{family}"] | keys, "config.json")


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3_moe", {"qkv_bias": False, "use_qk_norm": True, "shared_expert_intermediate_size": 0}),
        ("llama", {"max_sequence_length": 2048, "bias": False, "resid_pdrop": 0.0, "tokenizer_padding_side": "right"}),
        ("qwen2", {"seq_length": 8192, "keys_to_ignore_at_inference": ["past_key_values"], "hidden_dropout": 0.1}),
    ],
)
def test_keys_that_change_nothing_are_accepted(family, keys):
    assert tiny(family, **keys) == tiny(family)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("qwen3_moe", "qkv_bias", True),
        ("qwen3_moe", "use_qk_norm", False),
        ("qwen3_moe", "shared_expert_intermediate_size", 32),
        ("llama", "bias", True),
    ],
)
def test_other_values_of_those_keys_are_refused(family, key, value):
    with pytest.raises(UsageError, match=key):
        tiny(family, **{key: value})


def test_a_rope_scaling_added_beside_rope_parameters_is_not_dropped():
    with pytest.raises(UsageError, match="Move its keys into rope_parameters"):
        tiny("qwen3", rope_parameters={"rope_type": "default", "rope_theta": 1e6}, rope_scaling=YARN)
    repeated = {"type": "yarn", "factor": 4.0}
    assert tiny("qwen3", rope_parameters=YARN, rope_scaling=repeated) == tiny("qwen3", rope_scaling=YARN)


def test_sglang_may_not_generate_beyond_mistrals_window():
    for flags in "", "--rollout-max-context-len 9":
        with pytest.raises(UsageError, match=r"sliding window.*--rollout-max-context-len 8"):
            check_layout(parse(f"--colocate {flags}", 1), tiny("mistral"))
    check_layout(parse("--colocate --rollout-max-context-len 8", 1), tiny("mistral"))
    check_layout(parse("--colocate --rollout-engine embedded", 0), tiny("mistral"))
    check_layout(parse("--colocate", 1), tiny("mistral", sliding_window=None))


def test_experts_that_are_too_narrow_for_a_grouped_gemm_are_refused():
    flags, spec = "--colocate --actor-num-gpus-per-node 2 --bf16", tiny("qwen3_moe", moe_intermediate_size=8)
    check_layout(parse(flags, 2), spec)
    with pytest.raises(UsageError, match=r"width of 8 over 2 rank.*Lower --expert-tensor-parallel-size"):
        check_layout(parse(f"{flags} --tensor-model-parallel-size 2", 2), spec)
    with pytest.raises(UsageError, match="width of 4 over 1 rank"):
        check_layout(parse(flags, 2), tiny("qwen3_moe", moe_intermediate_size=4))


def test_a_context_beyond_the_models_positions_is_not_cut_in_silence(tiny_model):
    for flags, count in ("--rollout-max-context-len 100", 0), ("--rollout-max-context-len 131072", 1):
        config = parse(f"--colocate --hf-checkpoint {tiny_model} {flags}", 0)
        assert " ".join(source_notices(config, find_sources(config))).count("raise that key too") == count


def test_a_random_draft_follows_a_config_with_rope_parameters_and_no_dense_width(tmp_path):
    config = presets()["tiny-qwen3_5_moe"]
    text = {key: value for key, value in config["text_config"].items() if not key.startswith(("rope", "intermediate"))}
    text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}, "num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(config | {"text_config": text}))
    make_random_checkpoint(tmp_path / "config.json", tmp_path / "model", tmp_path / "draft")
    layer = plain_draft_layer(tmp_path / "draft")
    assert (layer.attention.rope.base, layer.mlp.ffn_size) == (5e5, 2 * 32 + 48)
