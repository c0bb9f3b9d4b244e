import json
import os
import subprocess
import sys

import pytest

from slime.commands import plan as plan_command
from slime.config import parse_config
from slime.core.errors import UsageError
from slime.core.units import GIB
from slime.memory.limits import check_allocator_settings
from tests.runs import ROOT

QWEN3_8B = """--num-layers 36 --hidden-size 4096 --ffn-hidden-size 12288 --num-attention-heads 32 --vocab-size 151936
    --group-query-attention --num-query-groups 8 --kv-channels 128 --qk-layernorm
    --untie-embeddings-and-output-weights"""
SHORT = f"""{QWEN3_8B} --colocate --actor-num-gpus-per-node 1 --use-kl-loss --rollout-batch-size 4
    --n-samples-per-prompt 4 --rollout-max-prompt-len 256 --rollout-max-response-len 256 --max-host-memory-gib 125"""
LONG = f"""{SHORT} --rollout-max-prompt-len 5500 --rollout-max-response-len 4096 --max-gpu-memory-gib 76
    --use-dynamic-batch-size --max-tokens-per-gpu 9596"""


@pytest.fixture
def plan(capsys):
    def run(flags):
        code = plan_command.main([*flags.split(), "--json"])
        result = json.loads(capsys.readouterr().out)
        assert code == (0 if result["fits"] else 1)
        return result

    return run


def test_the_long_context_example_fits_four_gpus_and_140_gib():
    script = ROOT / "examples/long_context/run-qwen3-8b-4x80gb.sh"
    output = subprocess.check_output(["bash", script, "plan", "--json"], env=os.environ | {"PYTHON": sys.executable})
    result = json.loads(output)
    assert result["fits"]
    assert result["sample_tokens"] == 9596
    assert result["host_peak_gib"] < 140
    assert result["phases"][0]["owners"]["host"]["trainer: reference"] == pytest.approx(15.26, abs=0.01)


def test_the_cache_holds_what_the_rollout_function_asks_for(plan):
    def cache(flags):
        return plan(f"{SHORT} --max-gpu-memory-gib 79 {flags}")["kv_cache_tokens"]

    fully_async = "--rollout-function-path slime.rollout.fully_async_rollout.generate_rollout_fully_async"
    assert cache(fully_async) == cache("--over-sampling-batch-size 8") > cache("")
    assert cache(f"{fully_async} --over-sampling-batch-size 5") == cache("--over-sampling-batch-size 5")
    assert cache(f"{fully_async} --over-sampling-batch-size 4") == cache("")
    assert cache("--rollout-function-path post_sft_rollout.generate_rollout") == cache("")


def test_logits_are_kept_and_counted_only_where_there_is_room(plan):
    def placed(gib):
        result = plan(f"{LONG} --max-gpu-memory-gib {gib} --recompute-granularity full --defer-optimizer-step off")
        [train] = [phase["owners"]["card"] for phase in result["phases"] if phase["name"] == "train"]
        return result["placement"]["keeps_logits"], train["trainer: activations"]

    (tight, less), (roomy, more) = placed(57), placed(76)
    assert (tight, roomy) == (False, True)
    assert 1 < (more - less) * GIB / ((9596 - 4096) * 151936 * 2) < 1.2


def test_an_fp8_cache_holds_twice_the_tokens_in_the_same_room(plan):
    flags = f"{LONG} --rollout-batch-size 64"
    plain, narrow = (plan(f"{flags} {own}")["kv_cache_tokens"] for own in ("", "--sglang-kv-cache-dtype fp8_e4m3"))
    assert narrow // 2 == plain


def test_layers_that_are_not_fused_are_planned_larger(plan):
    def activations(flags):
        phases = plan(f"{LONG} --recompute-granularity full --recompute-method block {flags}")["phases"]
        return next(phase for phase in phases if phase["name"] == "train")["owners"]["card"]["trainer: activations"]

    plain = activations("--no-fused-kernels")
    assert activations("") < 0.9 * plain
    assert activations("--custom-model-provider-path own.provider") == pytest.approx(plain, rel=0.01)


def test_state_has_the_size_that_arithmetic_gives(plan):
    phases = plan(f"{SHORT} --max-gpu-memory-gib 300")["phases"]
    owners = next(phase for phase in phases if phase["name"] == "train")["owners"]["card"]
    for name, item_bytes in ("weights", 2), ("gradients", 4), ("optimizer", 10), ("reference", 2):
        assert owners[f"trainer: {name}"] == pytest.approx(8_190_735_360 * item_bytes / GIB, abs=0.01)


@pytest.mark.parametrize(
    ("flags", "moved"),
    [
        ("--max-gpu-memory-gib 300", []),
        ("--max-gpu-memory-gib 300 --optimizer-cpu-offload", ["optimizer_on_host"]),
        ("--max-gpu-memory-gib 79", ["optimizer_on_host"]),
        ("--max-gpu-memory-gib 60", ["optimizer_on_host", "reference_on_host"]),
        ("--max-gpu-memory-gib 79 --actor-num-gpus-per-node 8 --max-host-memory-gib 500", []),
    ],
)
def test_what_may_stay_on_the_gpu_is_not_offloaded(flags, moved, plan):
    result = plan(f"{SHORT} {flags}")
    assert result["fits"]
    assert [name for name, on_host in result["placement"].items() if on_host and "on_host" in name] == moved


def test_the_kv_cache_takes_what_a_round_can_use_and_no_more_than_is_left(plan):
    assert 16 * 512 <= plan(f"{SHORT} --max-gpu-memory-gib 79")["kv_cache_tokens"] < 17 * 512
    result = plan(f"{LONG} --recompute-granularity full --rollout-batch-size 64")
    assert 70 < result["phases"][0]["gpu_gib"] < 76
    assert plan(f"{SHORT} --max-gpu-memory-gib 79 --sglang-max-total-tokens 999")["kv_cache_tokens"] == 999


def test_flags_size_the_kv_cache_and_the_staging_area(plan):
    flags = f"{SHORT} --max-gpu-memory-gib 80"
    assert 2 * 512 <= plan(f"{flags} --sglang-max-running-requests 2")["kv_cache_tokens"] < 3 * 512
    left, token_bytes = 40 * GIB - 2 * 8_190_735_360, 36 * 2 * 1024 * 2
    assert plan(f"{flags} --sglang-mem-fraction-static 0.5")["kv_cache_tokens"] == left // token_bytes
    phases = plan(f"{flags} --update-weight-buffer-size {2 * GIB}")["phases"]
    assert {phase["owners"]["card"].get("trainer: sync staging") for phase in phases} - {None} == {2}


def test_a_job_that_does_not_fit_gets_flags_with_which_it_does(plan, capsys):
    flags = f"{LONG} --recompute-granularity full --recompute-method block"
    result = plan(flags)
    assert [(item["phase"], item["place"]) for item in result["shortfalls"]] == [("train", "card")]
    assert result["remedies"][0].startswith("--recompute-granularity full")
    for suggestion in result["remedies"]:
        assert plan(f"{flags} {suggestion.removesuffix(', if the hardware has that much').replace(',', '')}")["fits"]
    plan_command.main(flags.split())
    assert "In the train phase, the GPU is short of" in capsys.readouterr().out


def test_only_as_many_layers_are_recomputed_as_memory_requires(plan):
    counts = [plan(f"{LONG} --max-gpu-memory-gib {gib}")["placement"]["recomputed_layers"] for gib in (64, 76, 140)]
    assert 36 > counts[0] > counts[1] > counts[2] == 0
    named = f"{LONG} --recompute-granularity full --recompute-method block --recompute-num-layers"
    assert plan(f"{named} {counts[1]}")["gpu_peak_gib"] == plan(LONG)["gpu_peak_gib"] <= 0.96 * 76
    assert plan(f"{named} {counts[1] - 1}")["gpu_peak_gib"] > 0.96 * 76


ROOMY = f"{LONG} --recompute-granularity full --adam-beta2 0.98 --max-host-memory-gib 160"


def test_a_deferred_step_takes_the_memory_that_is_left(plan):
    whole, half, off = (
        plan(f"{ROOMY} {own}") for own in ("", "--max-host-memory-gib 104", "--defer-optimizer-step off")
    )
    assert [own["placement"]["deferred_share"] for own in (whole, half, off)] == pytest.approx([1, 0.5, 0], abs=0.1)
    assert 0.95 * 104 < half["host_peak_gib"] <= 0.96 * 104
    gradient = 4 * 8_190_735_360 / GIB
    assert gradient < whole["host_peak_gib"] - off["host_peak_gib"] < 1.2 * gradient
    trained, plain = (next(phase for phase in own["phases"] if phase["name"] == "train") for own in (whole, off))
    # Either may keep logits in the room that it has left.
    more, less = (own["gpu_gib"] - own["owners"]["card"]["trainer: activations"] for own in (trained, plain))
    assert 0 < whole["placement"]["selection_gpu_bytes"] / GIB < more - less
    assert trained["gpu_gib"] <= 0.96 * 76
    assert whole["kv_cache_tokens"] == off["kv_cache_tokens"]
    forced = plan(f"{ROOMY} --max-host-memory-gib 104 --defer-optimizer-step on")
    assert forced["remedies"][0] == "--defer-optimizer-step auto"


@pytest.mark.parametrize(
    "flags",
    [
        "--lr 1e-5",
        "--rollout-max-prompt-len 64 --rollout-max-response-len 64",
        "--save saved --save-interval 1",
        "--custom-megatron-before-log-prob-hook-path own.hook",
    ],
)
def test_a_step_is_not_deferred_where_that_does_not_pay_or_is_not_exact(flags, plan):
    placement = plan(f"{ROOMY} {flags}")["placement"]
    assert placement["optimizer_on_host"]
    assert not placement["deferred_share"]


def test_the_host_has_a_budget_too(plan):
    result = plan(f"{SHORT} --max-gpu-memory-gib 79 --max-host-memory-gib 70")
    assert [item["place"] for item in result["shortfalls"]] == ["host"]
    assert any("--exp-avg-dtype bf16" in suggestion for suggestion in result["remedies"])


def test_expandable_segments_are_refused():
    config = parse_config(["--colocate", "--rollout-batch-size", "1"], gpu_count=1)
    check_allocator_settings(config, {"PYTORCH_ALLOC_CONF": "expandable_segments:False"})
    with pytest.raises(UsageError, match="Unset it"):
        check_allocator_settings(config, {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64, expandable_segments:True"})


EIGHT = f"{LONG} --actor-num-gpus-per-node 8 --max-gpu-memory-gib 900 --max-host-memory-gib 900"
EXPERTS = """--num-layers 48 --hidden-size 2048 --num-query-groups 4 --num-experts 128 --moe-router-topk 8
    --moe-ffn-hidden-size 768 --recompute-granularity full"""


def in_training(result):
    return next(phase for phase in result["phases"] if phase["name"] == "train")["owners"]["card"]


@pytest.mark.parametrize(
    ("layout", "weights", "activations"),
    [
        ("--tensor-model-parallel-size 4 --sequence-parallel", 1 / 4, 1 / 4),
        ("--pipeline-model-parallel-size 2", 1 / 2, 1),  # the first stage holds two micro-batches
        ("--context-parallel-size 2 --max-tokens-per-gpu 4798", 1, 1 / 2),
    ],
)
def test_a_layout_divides_what_it_should(layout, weights, activations, plan):
    whole, sharded = in_training(plan(EIGHT)), in_training(plan(f"{EIGHT} {layout}"))
    assert sharded["trainer: weights"] == pytest.approx(weights * whole["trainer: weights"], rel=0.01)
    assert sharded["trainer: optimizer"] == pytest.approx(whole["trainer: optimizer"], rel=0.01)
    assert sharded["trainer: activations"] == pytest.approx(activations * whole["trainer: activations"], rel=0.1)


def test_a_mixture_that_does_not_fit_is_given_a_layout(plan):
    flags = f"{EIGHT} {EXPERTS} --max-gpu-memory-gib 79"
    suggestion = next(
        suggestion for suggestion in plan(flags)["remedies"] if "--expert-model-parallel-size" in suggestion
    )
    assert plan(f"{flags} {suggestion.replace(',', '')}")["fits"]
    experts = 48 * 128 * 3 * 2048 * 768
    weights = in_training(plan(f"{flags} --expert-model-parallel-size 8"))["trainer: weights"]
    assert weights == pytest.approx(2 * (30_532_122_624 - experts * 7 / 8) / GIB, abs=0.01)


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ("--pipeline-model-parallel-size 8", "36 are left for 8 pipeline stages"),
        ("--pipeline-model-parallel-size 2 --decoder-last-pipeline-num-layers 36", "0 are left for 1"),
        ("--tensor-model-parallel-size 8 --num-query-groups 4", "key and value heads"),
        ("--expert-model-parallel-size 2", "this is none"),
        ("--use-rollout-routing-replay", "this is none"),
        (f"{EXPERTS} --num-experts 12 --expert-model-parallel-size 8", "experts evenly"),
    ],
)
def test_a_layout_that_the_model_does_not_allow(layout, cause, plan):
    with pytest.raises(UsageError, match=cause):
        plan(f"{EIGHT} {layout}")


def test_a_conversation_of_sft_is_planned_at_its_own_length(plan):
    sft = "--debug-train-only --rollout-function-path slime.rollout.sft_rollout.generate_rollout"
    assert plan(f"{SHORT} {sft} --max-gpu-memory-gib 79")["sample_tokens"] == 256


def test_a_draft_that_learns_is_counted(plan):
    phases = plan(f"{LONG} --train-draft")["phases"]
    owners = {phase["name"]: phase["owners"]["card"] | phase["owners"]["host"] for phase in phases}
    weights, embedding = 4096 * (3 * 4096 + 2 * 6144 + 4096 + 3 * 12288), 151936 * 4096
    assert owners["train"]["trainer: draft"] == pytest.approx(2 * weights / GIB, abs=0.01)
    assert owners["train"]["trainer: draft's optimizer"] == pytest.approx(10 * weights / GIB, abs=0.01)
    assert owners["train"]["trainer: draft's lessons"] == pytest.approx(4 * 9596 * 5 * 4096 * 2 / GIB, abs=0.01)
    assert owners["generate"]["engine: draft"] == pytest.approx(2 * (weights + 2 * embedding) / GIB, abs=0.01)


def test_a_long_context_costs_attention_tables_only_if_a_sample_may_use_it(plan):
    flags = f"""{SHORT} --max-gpu-memory-gib 79 --max-position-embeddings 262144 --rollout-batch-size 64
        --sglang-speculative-algorithm NGRAM"""

    def tables(more):
        return plan(f"{flags} {more}")["phases"][-1]["owners"]["card"].get("engine: attention tables", 0)

    plugin = "--custom-generate-function-path own.generate"
    assert tables("") == tables(f"{plugin} --rollout-max-context-len 16384") == 0
    assert 4 < tables(plugin) == tables("--sglang-context-length 262144") < 5


def test_nccl_gets_what_ranks_were_seen_to_take_at_tp2_pp2_dp2(plan):
    flags = "--actor-num-gpus-per-node 8 --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2"
    owners = plan(f"{SHORT} --max-gpu-memory-gib 79 {flags}")["phases"][0]["owners"]["card"]
    assert 7e9 < owners["trainer: CUDA context"] * GIB < 9.5e9
