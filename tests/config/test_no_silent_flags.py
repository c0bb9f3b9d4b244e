"""A flag does what it says, or the user is told."""

import json
import re
import tracemalloc

import pytest

from slime.commands import plan, train
from slime.config import support
from slime.config.flags import FLAGS, parse_flags
from slime.config.refusals import REFUSAL_OF
from slime.core.errors import UsageError
from slime.data.prompt_rows import read_prompt_rows
from slime.data.prompt_size import prompt_set_bytes
from tests.config.test_flags import parse
from tests.memory.test_plan import SHORT

ON_A_GPU = f"{SHORT} --max-gpu-memory-gib 80 --max-position-embeddings 262144"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--sglang-tensor-parallel-size 2", "use --rollout-num-gpus-per-engine"),
        ("--sglang-model other --hf-checkpoint model", "use --hf-checkpoint"),
        ("--sglang-data-parallel-size 2", "--sglang-dp-size 2 is not supported"),
        ("--sglang-pipeline-parallel-size 2", "--sglang-pp-size 2 is not supported"),
        ("--sglang-dp_size 2", "--sglang-dp-size 2 is not supported"),
        ("--sglang-speculative-draft-model draft", "needs --sglang-speculative-algorithm"),
        ("--sglang-context-length 128K", "such as 8192, 128k or 128Ki"),
    ],
)
def test_another_spelling_obeys_the_same_rules(flags, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        parse(f"--colocate {flags}")
    flag, value, *others = flags.split()
    (tmp_path / "own.yaml").write_text(f"{flag[2:].replace('-', '_')}: {value}")
    with pytest.raises(UsageError, match=cause):
        parse(f"--colocate --custom-config-path {tmp_path}/own.yaml {' '.join(others)}")


def test_an_alias_that_agrees_is_accepted():
    flags = "--rollout-num-gpus-per-engine 2 --sglang-tensor-parallel-size 2 --sglang-data-parallel-size 1"
    assert parse(f"--colocate {flags}").flat().sglang_tensor_parallel_size == 2


@pytest.mark.parametrize(
    ("flags", "content", "expected", "said"),
    [
        ("", "no_fused_kernels: true", {"fused_kernels": False, "no_fused_kernels": True}, None),
        ("--no-fused-kernels", "no_fused_kernels: false", {"fused_kernels": True}, None),
        ("", "disable_rewards_normalization: true", {"rewards_normalization": False}, None),
        ("", "no_offload_train: true", {"offload_train": False}, None),
        ("", "weight-decay: 0.5\n--lr: 0.25", {"weight_decay": 0.5, "lr": 0.25}, None),
        ("", "sglang_context_length: 2Ki", {"sglang_context_length": 2048}, None),
        ("", "entropy_coeff: 0.5", {"entropy_coef": 0, "entropy_coeff": 0.5}, "Did you mean entropy_coef?"),
        ("", "rollout_task_type: math", {"rollout_task_type": "math"}, "only plugins: rollout_task_type."),
        ("", "attention_backend: flash", {}, "no effect in this run: --attention-backend."),
    ],
)
def test_a_key_of_the_yaml_file_acts_or_is_named(flags, content, expected, said, tmp_path):
    (tmp_path / "own.yaml").write_text(content)
    config = parse(f"--colocate {flags} --custom-config-path {tmp_path}/own.yaml")
    assert vars(config.flat()).items() >= expected.items()
    assert [said in notice for notice in config.notices] == ([True] if said else [])


# The flags, what their notice says, and flags with which there is nothing to say.
@pytest.mark.parametrize(
    ("flags", "said", "cure"),
    [
        ("--num-steps-per-rollout 12 --actor-num-gpus-per-node 1", "has 16 steps of 2", "--num-steps-per-rollout 8"),
        ("--offload-train", "only with --colocate", "--colocate"),
        ("--min-lr 1e-7 --lr-decay-style constant", "--min-lr", "--lr-decay-style cosine"),
        ("--lr-decay-iters 9 --lr-decay-style constant", "--lr-decay-iters", "--lr-warmup-fraction 0.1"),
        ("--eps-clip-high 0.28", "--eps-clip-high", "--num-steps-per-rollout 2"),
        ("--kl-loss-type k3", "--kl-loss-type", "--kl-coef 0.1"),
        ("--use-kl-loss --kl-loss-coef 0.1", "--kl-loss-type k1", "--kl-loss-type low_var_kl"),
        ("--use-kl-loss --kl-loss-type k2", "only to log", "--kl-loss-coef 0.1"),
        ("--use-precision-aware-optimizer", "--use-precision-aware-optimizer", "--exp-avg-dtype bf16"),
        ("--fp32 --dither-master-weights", "--dither-master-weights", None),
        ("--sequence-parallel", "--sequence-parallel", "--tensor-model-parallel-size 2"),
        ("--rollout-seed 1", "--rollout-seed", "--rollout-shuffle"),
        ("--ckpt-step 0", "--ckpt-step", "--load saved"),
        ("--rm-type math --rm-url url", "--rm-url", "--rm-type remote_rm"),
        ("--disable-rewards-normalization --advantage-estimator ppo", "normalization", "--advantage-estimator grpo"),
        ("--loss-type sft_loss --rollout-temperature 0.5", "at temperature 1", "--loss-type policy_loss"),
        ("--loss-type sft_loss --ci-test", "only that the loss is finite", "--loss-type policy_loss"),
        ("--sglang-tokenizer-path other", "--sglang-tokenizer-path", None),
        ("--sglang-cpu-offload-gb 4", "not counted in the memory plan", None),
        ("--debug-train-only --sglang-page-size 2", "--sglang-page-size", None),
        ("--debug-rollout-only --lr 0.1", "--lr", None),
        ("--loss-type custom_loss --custom-loss-function-path a.b --entropy-coef 1", "--entropy-coef", None),
    ],
)
def test_a_flag_without_its_effect_gets_a_notice(flags, said, cure):
    [notice] = parse(f"--rollout-num-gpus 1 {flags}").notices
    assert said in notice
    if cure:
        assert not parse(f"--rollout-num-gpus 1 {flags} {cure}").notices


@pytest.mark.parametrize(("command", "last"), [(train, "--dry-run"), (plan, "--json")])
def test_a_dry_run_and_a_plan_print_the_notices(command, last, capsys):
    command.main(f"{SHORT} --attention-backend flash --partial-rollout {last}".split())
    printed = capsys.readouterr()
    assert json.loads(printed.out)
    assert "no effect in this run: --attention-backend" in printed.err
    assert "--partial-rollout has nothing to interrupt" in printed.err


def test_each_flag_of_thudm_slime_is_known(shared):
    flags = re.findall(r"^--[\w-]+", (shared / "launch-lines/upstream-flags.txt").read_text(), re.MULTILINE)
    with pytest.raises(UsageError) as refusals:
        parse_flags([*flags, "--pigeon"])
    assert re.findall(r"Unknown flag ([\w-]+)", str(refusals.value)) == ["--pigeon"]


def test_a_refusal_names_an_alternative_that_exists():
    assert not REFUSAL_OF.keys() & {*FLAGS, *support.HINTS, *support.FIXED}, "It is built. Take it out of refusals.py."
    for flag, refusal in REFUSAL_OF.items():
        with pytest.raises(UsageError, match=re.escape(f"{refusal.feature} is not built. {refusal.instead}")):
            parse_flags([flag])
        named = re.findall(r"--[\w-]+", refusal.instead)
        assert {name for name in named if not name.startswith("--sglang-")} <= FLAGS.keys(), flag


@pytest.fixture
def planned(capsys):
    def run(flags):
        plan.main(f"{ON_A_GPU} {flags} --json".split())
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(("written", "tokens"), [("128k", 128_000), ("32Ki", 32_768), ("25.6k", 25_600)])
def test_the_plan_reads_a_context_length_with_a_suffix(written, tokens, planned):
    assert (
        planned(f"--rollout-max-response-len 200000 --sglang-context-length {written}")["sample_tokens"] == tokens - 8
    )


def test_the_plan_counts_the_prefill_chunk(planned):
    def activations(chunk):
        result = planned(f"--rollout-max-prompt-len 50000 --sglang-chunked-prefill-size {chunk}")
        return result["phases"][0]["owners"]["card"]["engine: activations"]

    assert activations("2k") < activations(8192) < activations("32Ki") < activations(-1) == activations(50000)


def test_the_plan_sizes_a_sample_of_several_turns_by_the_context(planned):
    turns, context = "--custom-generate-function-path own.agent", "--rollout-max-context-len 9000"
    assert planned(f"{turns} {context}")["sample_tokens"] == 9000
    assert planned(context)["sample_tokens"] == 512
    assert "For several turns, set --rollout-max-context-len." in planned(turns)["notes"][-1]


def test_the_plan_counts_the_prompts_that_are_kept(planned, tmp_path):
    rows = (
        {"input": f"{n} " + "word " * 2000, "metadata": {"tests": [f"case {n}"] * 9}, "unused": "x" * 9000}
        for n in range(2000)
    )
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    config = parse(f"--colocate --prompt-data {tmp_path}/rows.jsonl")
    tracemalloc.start()
    kept = list(read_prompt_rows(config.data))
    measured = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(kept) == 2000
    assert prompt_set_bytes(config) == pytest.approx(measured, rel=0.1)
    owners = planned(f"--prompt-data {tmp_path}/rows.jsonl")["phases"][0]["owners"]["host"]
    assert owners["rollout manager: prompts"] == pytest.approx(measured / 2**30, abs=0.01)
    assert "prompts is not counted" in planned(f"--prompt-data {tmp_path}/absent.jsonl")["notes"][-1]
