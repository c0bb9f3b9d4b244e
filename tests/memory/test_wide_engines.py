"""Where wide engines run, which layouts are refused, and what the plan counts for one of their ranks."""

import pytest

from slime.config import parse_config
from slime.config.layout import EnginePlace, engine_places
from slime.core.errors import UsageError
from slime.core.units import GIB
from slime.engines.sglang.options import sglang_options
from slime.engines.spec import EngineSpec
from slime.memory.plan import Limits, make_plan
from slime.memory.round_time import generation_parts
from slime.memory.search import LayoutSearch
from slime.memory.workload import Workload
from slime.models.flags import spec_from_flags
from slime.ray.placement_group import slots_by_node

SHAPE = """--num-layers 2 --hidden-size 1024 --ffn-hidden-size 4096 --num-attention-heads 32 --num-query-groups 4
    --group-query-attention --kv-channels 128 --vocab-size 32768 --rollout-max-response-len 1000"""
QWEN3 = f"{SHAPE} --qk-layernorm --untie-embeddings-and-output-weights"
MOE = f"{QWEN3} --num-experts 64 --moe-router-topk 4 --moe-ffn-hidden-size 96"
WIDE = "--colocate --actor-num-nodes 4 --rollout-num-gpus-per-engine 32"
DP4 = "--sglang-enable-dp-attention --sglang-dp-size 4"


def parse(flags):
    return parse_config(f"--rollout-batch-size 64 --n-samples-per-prompt 2 {flags}".split(), gpu_count=8)


def plan_of(flags):
    config = parse(flags)
    return make_plan(Workload(config, spec_from_flags(config.model), None, 100), Limits(80 * GIB, 1000 * GIB))


def test_a_wide_engine_takes_whole_nodes():
    colocated = parse("--colocate --actor-num-nodes 4 --rollout-num-gpus-per-engine 16").cluster
    assert engine_places(colocated) == [EnginePlace(0, range(8), 2), EnginePlace(2, range(8), 2)]
    separate = parse("--actor-num-gpus-per-node 4 --rollout-num-gpus 16 --rollout-num-gpus-per-engine 16").cluster
    assert engine_places(separate) == [EnginePlace(1, range(8), 2)]
    assert slots_by_node(separate) == [4, 8, 8]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"{MOE} --rollout-num-gpus 12 --rollout-num-gpus-per-engine 12", "a divisor or a multiple of 8"),
        (f"{MOE} {WIDE} --sglang-enable-dp-attention --sglang-dp-size 3", "--sglang-dp-size 3 does not divide"),
        (f"{MOE} {WIDE} --sglang-ep 5", "--sglang-ep-size 5 does not divide"),
        (f"{MOE} {WIDE} --sglang-enable-dp-lm-head", "needs --sglang-enable-dp-attention"),
        (f"{MOE} {WIDE} --sglang-moe-dense-tp-size 2", "1 or 32"),
        (f"{MOE} {WIDE} {DP4} --sglang-max-running-requests 3", "at least --sglang-dp-size"),
        (f"{MOE} {WIDE}", "32 does not divide the model's MLP width"),
        (f"{MOE} {WIDE} --sglang-ep-size 2", "which --sglang-ep-size makes 16, does not divide"),
        (f"{MOE} {WIDE} --sglang-ep-size 32 --num-experts 48", "cannot share the model's 48 experts"),
        (f"{QWEN3} {WIDE} --sglang-ep-size 2", "for a mixture of experts"),
        (f"{QWEN3} {WIDE} --sglang-moe-dense-tp-size 1", "for a mixture of experts"),
        (f"{SHAPE} {WIDE} {DP4} --sglang-enable-dp-lm-head", "no DP attention for this model"),
        (f"{SHAPE} --qk-layernorm {WIDE} {DP4}", "Add --sglang-enable-dp-lm-head"),
        (f"{MOE} {WIDE} --prefill-num-servers 1", "prefill and decode disaggregation is not built"),
        (f"{MOE} {WIDE} --sglang-disaggregation-mode prefill", "prefill and decode disaggregation is not built"),
        (f"{MOE} {WIDE} --sglang-dist-init-addr a:1", "is set by the library"),
    ],
)
def test_a_layout_that_sglang_cannot_run_is_refused(flags, cause):
    with pytest.raises(UsageError, match=cause):
        plan_of(flags)


@pytest.mark.parametrize(("flags", "head_ranks"), [("", 32), ("--sglang-enable-dp-lm-head", 8)])
def test_the_plan_counts_what_dp_attention_copies(flags, head_ranks):
    plan = plan_of(f"{MOE} {WIDE} {DP4} --sglang-ep-size 32 {flags}")
    attention = 1024 * 128 * (4 + 1 + 1 + 4) + 2 * 128  # 4 query heads, and a copy of one KV head
    layer = attention + 2 * 1024 + 64 * 1024 + 2 * 3 * 96 * 1024
    ends = 32768 * 1024 // 8 + 32768 * 1024 // head_ranks + 1024
    assert plan.workload.engine_weight_bytes == 2 * (2 * layer + ends)
    assert plan.workload.kv_token_bytes == 2 * 2 * 2 * 128
    assert plan.kv_tokens == 128 // 4 * 1108  # each group has a quarter of the requests
    processes = {item.owner: item.nbytes for item in plan.allocations if item.name == "process"}
    assert processes["engine"] == 8 * 3.5 * GIB  # only the ranks of one node


def test_the_search_sizes_engines_for_the_given_groups_and_counts_each_groups_cache():
    config = parse(f"{MOE} --colocate --auto-layout {DP4} --sglang-ep-size 2")
    workload = Workload(config, spec_from_flags(config.model), None, 100)
    best = next(LayoutSearch(workload, Limits(80 * GIB, 1000 * GIB)).ranked())
    assert best.options["rollout_num_gpus_per_engine"] in (4, 8)

    def decoding(flags):  # with room for one request in each cache
        workload = plan_of(f"{MOE} {WIDE} --sglang-ep-size 32 {flags}").workload
        return next(part.seconds for part in generation_parts(workload, 1100) if part.name == "decoding")

    assert decoding("") / decoding(DP4) == pytest.approx(4, rel=0.1)


@pytest.mark.parametrize("flags", ["--debug-train-only", "--rollout-external-engine-addrs 127.0.0.1:1"])
def test_the_flags_of_engines_cost_nothing_where_a_run_starts_none(flags):
    assert plan_of(f"{MOE} {flags} {DP4}").allocations == plan_of(f"{MOE} {flags}").allocations


def test_deepep_gets_the_runner_that_it_needs(tmp_path):
    spec = EngineSpec("sglang", tmp_path, "cuda", tp_size=8, dp_size=4, sglang_options={"moe_a2a_backend": ["deepep"]})
    options = sglang_options(spec)
    assert (options["moe_runner_backend"], options["cuda_graph_max_bs_decode"]) == (["deep_gemm"], ["16"])
    assert "sleep_on_idle" not in options
