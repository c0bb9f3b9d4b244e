import itertools
import json
import shutil

import pytest

from slime.commands import plan as plan_command
from slime.config import parse_config
from slime.core.errors import UsageError
from slime.core.units import GIB
from slime.memory.plan import Limits, least_shortfall, make_plan
from slime.memory.round_time import H100, generation_parts, round_time
from slime.memory.search import LayoutSearch
from slime.memory.sizes import Placement
from slime.memory.workload import Workload
from slime.models.flags import spec_from_flags
from tests.memory.test_plan import QWEN3_8B

DENSE = f"{QWEN3_8B} --num-layers 10 --num-query-groups 4"
EXPERTS = f"{DENSE} --num-layers 6 --num-experts 16 --moe-router-topk 2 --moe-ffn-hidden-size 2048"
ROUND = "--rollout-batch-size 4 --n-samples-per-prompt 2 --rollout-max-response-len 7680 --rollout-max-prompt-len 512"
FOUR = f"{ROUND} --actor-num-gpus-per-node 4"


def workload_of(flags, prompt_tokens=512):
    config = parse_config(flags.split(), gpu_count=8)
    return Workload(config, spec_from_flags(config.model), None, prompt_tokens)


def seconds_of(plan):
    return round_time(plan.workload, plan.placement, plan.kv_tokens).seconds


@pytest.fixture
def command(capsys):
    def run(flags):
        code = plan_command.main([*flags.split(), "--json"])
        result = json.loads(capsys.readouterr().out)
        assert code == (0 if result["fits"] else 1)
        return result

    return run


def exhaustive(flags, limits):
    """Plan every command line of a job on four GPUs, and return the least time of each TP, PP, CP and EP that fits."""
    spec = workload_of(flags).spec
    ends = {4: {10: (2, 2), 6: (1, 1)}[spec.num_layers]}
    best = {}
    for tp, pp, cp, ep, engine, samples, offload in itertools.product(
        *[(1, 2, 4)] * 3, (1, 2, 4) if spec.num_experts else [1], (1, 2, 4), (1, 2, 4, 8, 16), (False, True)
    ):
        tokens = samples * 8192 // cp
        if tp * pp * cp > 4 or pp * ep > 4 or tokens > 32768 or samples > 2 * tp * pp * cp:
            continue
        own = f"""--tensor-model-parallel-size {tp} --pipeline-model-parallel-size {pp} --context-parallel-size {cp}
            --expert-model-parallel-size {ep} --expert-tensor-parallel-size 1 --sequence-parallel
            --rollout-num-gpus-per-engine {engine} --use-dynamic-batch-size --max-tokens-per-gpu {tokens}"""
        if pp in ends:
            own += " --decoder-first-pipeline-num-layers {} --decoder-last-pipeline-num-layers {}".format(*ends[pp])
        if offload:
            own += " --optimizer-cpu-offload"
        plan = make_plan(Workload(parse_config(f"{flags} {own}".split(), gpu_count=8), spec, None, 512), limits)
        if plan.fits:
            best[tp, pp, cp, ep] = min(best.get((tp, pp, cp, ep), float("inf")), seconds_of(plan))
    return best


@pytest.mark.parametrize(
    ("flags", "gpu_gib", "host_gib"),
    [
        (f"{DENSE} {FOUR} --colocate", 18, 200),
        (f"{EXPERTS} {FOUR} --rollout-num-gpus 4", 30, 30),
        pytest.param(f"{DENSE} {FOUR} --colocate --use-kl-loss", 79, 200, marks=pytest.mark.slow),
        pytest.param(f"{DENSE} {FOUR} --rollout-num-gpus 4 --max-staleness 2", 24, 200, marks=pytest.mark.slow),
        pytest.param(f"{EXPERTS} {FOUR} --colocate --advantage-estimator ppo", 32, 200, marks=pytest.mark.slow),
    ],
)
def test_the_ranking_is_that_of_an_exhaustive_search(flags, gpu_gib, host_gib):
    limits = Limits(gpu_gib * GIB, host_gib * GIB)
    expected = exhaustive(flags, limits)
    found = {}
    for layout in LayoutSearch(workload_of(f"{flags} --auto-layout"), limits).ranked():
        parallel = layout.plan.workload.config.parallel
        kinds = "tensor_model", "pipeline_model", "context", "expert_model"
        found[tuple(getattr(parallel, f"{kind}_parallel_size") for kind in kinds)] = layout.time.seconds
    assert len(found) > 2
    assert found == pytest.approx(expected)
    assert list(found.values()) == sorted(found.values())


def test_qwen3_235b_gets_flags_with_which_it_fits_64_gpus(command, shared, tmp_path):
    shutil.copy(shared / "data/configs/Qwen3-235B-A22B.json", tmp_path / "config.json")
    job = f"""--hf-checkpoint {tmp_path} --colocate --actor-num-nodes 8 --actor-num-gpus-per-node 8 --use-kl-loss
        --max-gpu-memory-gib 79 --rollout-batch-size 8 --n-samples-per-prompt 8 --rollout-max-response-len 32768"""
    layouts = command(f"{job} --search")["layouts"]
    assert len(layouts) == 5
    for layout in layouts:
        plain = command(f"{job} {' '.join(layout['flags'])}")
        assert plain["fits"]
        assert (plain["phases"], plain["placement"]) == (layout["phases"], layout["placement"])
    measured = {part["name"]: part["measured"] for part in layouts[0]["round_parts"]}
    assert measured["decoding"]
    assert not measured["trainer collectives"]


JOB = f"{DENSE} {FOUR} --colocate --max-gpu-memory-gib 40 --max-host-memory-gib 200"


@pytest.mark.parametrize(
    "given",
    [
        "--tensor-model-parallel-size 1 --rollout-num-gpus-per-engine 1",  # though these are the defaults
        "--context-parallel-size 2 --micro-batch-size 1 --optimizer-cpu-offload",
        "--decoder-last-pipeline-num-layers 1 --use-dynamic-batch-size",
        "--max-tokens-per-gpu 9000 --use-dynamic-batch-size --recompute-granularity full",
    ],
)
def test_given_flags_stay(given, command):
    result = command(f"{JOB} {given} --search")
    assert result["layouts"]
    for layout in result["layouts"]:
        assert not {word for word in given.split() if word.startswith("--")} & set(layout["flags"])
        assert command(f"{JOB} {given} {' '.join(layout['flags'])}")["phases"] == layout["phases"]
    assert given.split()[0] in result["notes"][0]


def test_dp_attention_gets_an_engine_across_nodes_and_the_plan_agrees(command):
    job = f"""{EXPERTS} {ROUND} --colocate --actor-num-nodes 2 --actor-num-gpus-per-node 2 --max-gpu-memory-gib 40
        --max-host-memory-gib 200 --sglang-enable-dp-attention --sglang-dp-size 4 --sglang-ep-size 2"""
    layout = command(f"{job} --search")["layouts"][0]
    assert "--rollout-num-gpus-per-engine 4" in " ".join(layout["flags"])
    assert command(f"{job} {' '.join(layout['flags'])}")["phases"] == layout["phases"]


def test_the_groups_of_dp_attention_generate_as_engines_of_their_own_do():
    """With dense layers, the only difference is that they share the MLPs' weights."""

    def decoding(flags):
        workload = workload_of(f"{DENSE} {FOUR} --colocate --n-samples-per-prompt 16 {flags}")
        return next(part.seconds for part in generation_parts(workload, 4 * 8192) if part.name == "decoding")

    wide = "--rollout-num-gpus-per-engine 4 --sglang-enable-dp-attention --sglang-dp-size 4 --sglang-enable-dp-lm-head"
    apart, spec = decoding(""), workload_of(f"{DENSE} {FOUR} --colocate").spec
    saved_bytes = 0.75 * 2 * spec.num_layers * 3 * spec.hidden_size * spec.layers[0].mlp.ffn_size
    steps = 7680 * 16 / 4
    assert decoding(wide) == pytest.approx(apart - steps * saved_bytes / H100.memory_bytes, rel=1e-3)


def test_a_step_too_small_for_the_default_layout_gets_one_that_it_feeds(command):
    flags = f"{JOB} --global-batch-size 2"
    with pytest.raises(UsageError, match="cannot feed 4"):
        command(flags)
    chosen = command(f"{flags} --auto-layout")
    assert chosen["fits"]
    assert chosen["notes"][-1] == f"--auto-layout chose {' '.join(command(f'{flags} --search')['flags'])}."


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tensor-model-parallel-size 3", "does not divide the 4 rank"),
        ("--expert-model-parallel-size 2", "is for a mixture of experts"),
        ("--rollout-num-gpus-per-engine 3", "does not divide the engines"),
        ("--sglang-max-total-tokens 100", "leaves a KV cache of 100 tokens"),
        ("--debug-rollout-only", "exclude each other"),
    ],
)
def test_flags_that_no_layout_goes_with_are_named(flags, cause, command):
    with pytest.raises(UsageError, match=cause):
        command(f"{JOB} {flags} --search")


def test_a_job_that_does_not_fit_points_to_the_search_and_that_to_the_shortfall(capsys):
    flags = f"{JOB} --max-gpu-memory-gib 6".split()
    assert plan_command.main(flags) == 1
    assert "slime plan --search" in capsys.readouterr().out
    assert plan_command.main([*flags, "--search", "--context-parallel-size", "1"]) == 1
    output = capsys.readouterr().out
    assert "No layout fits" in output
    assert "the GPU is short of" in output
    assert "not searched: --context-parallel-size" in output
    assert "slime plan --search" not in output


def test_the_quick_test_of_a_fit_agrees_with_the_plan():
    workload = workload_of(f"{DENSE} {FOUR} --colocate --use-kl-loss")
    outcomes = []
    for gpu, host in itertools.product((20, 26, 30, 34, 60), (20, 30, 60)):
        limits = Limits(gpu * GIB, host * GIB)
        outcomes.append(make_plan(workload, limits).fits)
        assert (least_shortfall(workload, limits) == 0) == outcomes[-1]
    assert set(outcomes) == {True, False}


def test_the_estimate_is_near_a_measured_round_that_it_was_not_fitted_to():
    """The generation benchmark of docs/performance.md, with Qwen3-1.7B: 11.4 s of generation and 6.0 s of training."""
    workload = workload_of(
        """--num-layers 28 --hidden-size 2048 --ffn-hidden-size 6144 --num-attention-heads 16 --vocab-size 151936
        --group-query-attention --num-query-groups 8 --kv-channels 128 --qk-layernorm --colocate
        --actor-num-gpus-per-node 1 --rollout-batch-size 32 --n-samples-per-prompt 8 --rollout-max-response-len 1024
        --use-dynamic-batch-size --max-tokens-per-gpu 16384""",
        prompt_tokens=30,
    )
    time = round_time(workload, Placement(), kv_tokens=256 * 1100)
    assert time.of("generate") == pytest.approx(11.4, rel=0.2)
    assert time.of("train") == pytest.approx(6.0, rel=0.2)
