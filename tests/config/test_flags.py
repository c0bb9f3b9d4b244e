import subprocess
import sys

import pytest

from slime.config import parse_config
from slime.config.layout import EnginePlace, engine_places
from slime.core.errors import UsageError

EAGLE3 = "--sglang-speculative-algorithm EAGLE3 --sglang-speculative-draft-model-path draft"


def parse(flags, gpu_count=8):
    return parse_config(f"--rollout-batch-size 8 --n-samples-per-prompt 4 {flags}".split(), gpu_count)


@pytest.mark.parametrize(
    ("flags", "gpus", "expected"),
    [
        ("--colocate", 8, {"rollout_num_gpus": 8, "offload_train": True, "bf16": True, "rollout_engine": "sglang"}),
        ("", 0, {"rollout_num_gpus": 1, "offload_train": False, "fp32": True, "rollout_engine": "embedded"}),
        ("--colocate --no-offload-train", 4, {"offload_train": False, "offload_rollout": True}),
        ("--offload", 0, {"offload_train": True, "offload_rollout": True}),
        (f"{EAGLE3} --sglang-speculative-num-steps 5", 0, {"sglang_speculative_num_draft_tokens": 6}),
        ("--num-steps-per-rollout 4", 0, {"global_batch_size": 8}),
        ("--global-batch-size 10", 0, {"num_steps_per_rollout": 3}),
        ("--eps-clip 0.1 --lr 1 --lr=2", 0, {"eps_clip_high": 0.1, "lr": 2}),
        ("--n-samples-per-prompt 1", 0, {"grpo_std_normalization": False}),
        ("--rollout-max-context-len 100", 0, {"rollout_max_prompt_len": 99}),
        ("--colocate --sglang-cuda-graph-bs 1 2 --sglang-enable-metrics", 1, {"sglang_cuda_graph_bs": [1, 2]}),
    ],
)
def test_derived_values(flags, gpus, expected):
    args = vars(parse(flags, gpus).flat())
    assert {name: args[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--colocat", "Did you mean --colocate"),
        ("--colocate true", "takes no value"),
        ("--colocate --lr fast", "--lr fast"),
        ("--colocate --rollout-temperature 0", "greater than 0"),
        ("--colocate --keep-old-actor", "not built"),
        ("--colocate --moe-layer-freq [1,0]", "not supported"),
        ("--colocate --tensor-model-parallel-size 3", "does not divide the 8 rank"),
        ("--colocate --expert-model-parallel-size 8 --tensor-model-parallel-size 2", "expert x pipeline make 16"),
        ("--colocate --decoder-last-pipeline-num-layers 3", "Only a pipeline"),
        ("--colocate --rollout-num-gpus-per-engine 3", "does not divide the engines"),
        ("--colocate --actor-num-nodes 2 --rollout-num-gpus 12 --rollout-num-gpus-per-engine 12", "cannot span nodes"),
        ("--colocate --kl-loss-coef 0.1", "needs --use-kl-loss"),
        ("--colocate --global-batch-size 16 --num-steps-per-rollout 4", "disagrees"),
        ("--colocate --sglang-enable-weights-cpu-backup", "set by the library"),
        ("--colocate --sglang-trust-remote-code", "use --trust-remote-code"),
        ("--colocate --sglang-tokenizer-worker-num 2", "--sglang-tokenizer-worker-num"),
        ("--colocate --advantage-estimator reinforce_plus_plus", "Add --normalize-advantages"),
        ("--colocate --kl-coef 1 --use-kl-loss --kl-loss-coef 1", "exclude each other"),
        ("--colocate --loss-type custom_loss", "go together"),
        ("--colocate --disable-compute-advantages-and-returns", "use --loss-type sft_loss"),
        ("--colocate --loss-type sft_loss --use-tis", "no use for --use-tis"),
        (f"--colocate {EAGLE3} --sglang-speculative-num-draft-tokens 9", "num-steps \\+ 1 = 4"),
        (f"--colocate {EAGLE3} --sglang-speculative-eagle-topk 2 --rollout-engine embedded", "not a tree"),
        ("--colocate --lr 0.1 --min-lr 0.2", "--min-lr"),
        ("", "The engines have no GPUs"),
    ],
)
def test_refusals(flags, cause):
    with pytest.raises(UsageError, match=cause):
        parse(flags)


def test_the_embedded_engine_obeys_a_context_length():
    [notice] = parse("--colocate --sglang-context-length 64 --sglang-page-size 2", gpu_count=0).notices
    assert notice.endswith("in this run: --sglang-page-size.")


def test_a_hint_gets_one_notice():
    [notice] = parse(
        "--colocate --attention-backend flash --rollout-health-check-timeout 5 --loss-mask-type qwen3"
    ).notices
    assert "--attention-backend, --loss-mask-type, --rollout-health-check-timeout" in notice


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--disable-wandb-random-suffix", "in this run: --disable-wandb-random-suffix."),
        ("--eval-top-p 0.5 --eval-function-path a.b", "--eval-top-p, --eval-function-path: no effect without"),
        ("--eval-interval 1 --eval-config a --debug-train-only", "Nothing is evaluated"),
        ("--eval-interval 1 --eval-config a --eval-prompt-data b", "--eval-config replaces"),
        ("--n-samples-per-prompt 1", "every advantage is zero"),
    ],
)
def test_notices(flags, expected):
    [notice] = parse(f"--colocate {flags}").notices
    assert expected in notice


def test_sft_is_not_told_to_sample_more_responses():
    assert not parse("--debug-train-only --loss-type sft_loss --n-samples-per-prompt 1").notices


def test_the_driver_never_imports_torch():
    code = "import sys, slime.commands.train, slime.commands.plan, slime.loop; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_yaml_file_lies_over_the_flags_and_a_hook_flag_adds_up(tmp_path):
    (tmp_path / "own.yaml").write_text("lr: 1e-3\nmax_turns: 4")
    hooks = "--rollout-sample-hook-path a.b --rollout-sample-hook-path c.d"
    args = parse(f"--colocate --lr 1 --custom-config-path {tmp_path}/own.yaml {hooks}").flat()
    assert (args.lr, args.max_turns, args.rollout_sample_hook_path) == (1e-3, 4, ["a.b", "c.d"])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("megatron: [", "Cannot read"),
        ("megatron: [{role: judge}]", "role: critic"),
        ("megatron: [{role: critic, overrides: {lrr: 1}}]", "Did you mean lr"),
        ("megatron: [{role: critic, overrides: {lr: fast}}]", "--lr fast"),
        ("megatron: [{role: critic, overrides: {context_parallel_size: 2}}]", "Give it as --context-parallel-size"),
    ],
)
def test_mistakes_in_the_roles(content, cause, tmp_path):
    (tmp_path / "roles.yaml").write_text(content)
    with pytest.raises(UsageError, match=cause):
        parse(f"--colocate --advantage-estimator ppo --megatron-config-path {tmp_path}/roles.yaml")


def test_keys_are_not_shown():
    secrets = """--wandb-key hunter2 --sglang-ssl-keyfile-password hunter2
        --rm-url http://me:hunter2@localhost/?key=hunter2
        --train-env-vars {"HF_TOKEN":"hunter2","OPENAI_KEY":"hunter2"}"""
    config = parse(f"--colocate --input-key prompt {secrets}")
    assert "hunter2" not in str(config.shown())
    assert (config.shown()["input_key"], config.flat().wandb_key) == ("prompt", "hunter2")


def test_a_yaml_file_is_held_to_the_rules_of_flags(tmp_path):
    path = tmp_path / "own.yaml"
    path.write_text(
        "sglang_attention_backend: triton\nkeep_old_actor: false\ncutoff: 2025-01-01\nh: {Authorization: x}"
    )
    config = parse(f"--colocate --custom-config-path {path}")
    assert config.sglang_options == {"attention_backend": ["triton"]}
    assert (config.shown()["cutoff"], config.shown()["h"]) == ("2025-01-01", {"Authorization": "***"})
    for line in "keep_old_actor: true", "attention_dropout: 0.1":
        path.write_text(line)
        with pytest.raises(UsageError, match=r"not built|not supported"):
            parse(f"--colocate --custom-config-path {path}")


def test_a_zero_in_a_yaml_file_reaches_sglang(tmp_path):
    (tmp_path / "own.yaml").write_text("sglang_cpu_offload_gb: 0\nsglang_enable_metrics: false\nmtp_num_layers: 0")
    assert parse(f"--colocate --custom-config-path {tmp_path}/own.yaml").sglang_options == {"cpu_offload_gb": ["0"]}


def test_a_yaml_file_cannot_ask_for_a_critic_by_the_attribute(tmp_path):
    (tmp_path / "own.yaml").write_text("use_critic: true")
    with pytest.raises(UsageError, match="--advantage-estimator ppo"):
        parse(f"--colocate --custom-config-path {tmp_path}/own.yaml")


def test_a_run_without_training_ranks_reserves_nothing_for_them():
    config = parse("--debug-rollout-only --rollout-num-gpus 1 --load saved", gpu_count=1)
    assert (config.cluster.trainer_count, config.checkpoint.load) == (1, None)
    assert engine_places(config.cluster) == [EnginePlace(0, range(1))]


def test_a_file_turns_off_a_switch_of_sglang(tmp_path):
    (tmp_path / "own.yaml").write_text("sglang_disable_radix_cache: false")
    config = parse(f"--colocate --sglang-disable-radix-cache --custom-config-path {tmp_path}/own.yaml")
    assert config.sglang_options == {}
