"""LoRA and frozen parameters, as the flags choose them and the plan counts them."""

import json

import pytest

from slime.commands import plan
from slime.config import parse_config
from slime.core.errors import UsageError
from slime.memory.allocations import GPU
from slime.memory.plan import Limits, make_plan
from slime.memory.workload import Workload
from slime.models.presets import presets
from slime.models.registry import spec_of
from slime.models.tuning import tuned

JOB = """--colocate --actor-num-gpus-per-node 1 --rollout-batch-size 8 --n-samples-per-prompt 8 --lr 1e-5
    --rollout-max-response-len 2048 --use-dynamic-batch-size --max-tokens-per-gpu 2560 --use-kl-loss"""
SMALL = "--max-gpu-memory-gib 23 --max-host-memory-gib 32"


@pytest.fixture
def planned(tmp_path, capsys):
    def run(preset, flags):
        (tmp_path / "config.json").write_text(json.dumps(presets()[preset]))
        plan.main(f"{JOB} --hf-checkpoint {tmp_path} {flags} --json".split())
        return json.loads(capsys.readouterr().out)

    return run


def owners(result, phase, place):
    return next(item for item in result["phases"] if item["name"] == phase)["owners"][place]


def test_8b_fits_a_small_gpu_with_one_base_and_no_reference(planned):
    result = planned("qwen3-8B", f"{SMALL} --lora-rank 32")
    assert result["fits"]
    adapters = 36 * 32 * (2 * (4096 + 4096) + 2 * (4096 + 1024) + 3 * (4096 + 12288)) / 2**30
    training, host = owners(result, "train", "card"), owners(result, "train", "host")
    assert training["trainer: gradients"] == pytest.approx(4 * adapters, abs=0.001)
    assert (training | host)["trainer: optimizer"] == pytest.approx(10 * adapters, abs=0.001)
    assert (
        training["trainer: frozen weights"] == host["trainer: frozen weights asleep"] == pytest.approx(15.26, abs=0.01)
    )
    assert "trainer: reference" not in owners(result, "reference", "card") | host
    assert "trainer: frozen weights" not in owners(result, "sync", "card")
    assert owners(result, "sync", "card")["trainer: sync merge"] == pytest.approx(64 / 1024, abs=0.001)


def test_torchs_cache_cannot_take_the_whole_of_a_small_gpu():
    config = parse_config(f"{JOB} {SMALL} --lora-rank 32".split(), gpu_count=1)
    spec = tuned(spec_of(presets()["qwen3-8B"], "config.json"), config.tuning)
    result = make_plan(Workload(config, spec, None, 512), Limits(23 << 30, 32 << 30))
    outside = (0.75 + 0.5 + 1.1) * 2**30  # two CUDA contexts and the staging buffer
    assert result.total(GPU, "train") + 2**28 < result.allocator_limit + outside < result.limits.gpu - 2**28


def test_32b_fits_one_large_gpu(planned):
    assert planned("qwen3-32B", "--max-gpu-memory-gib 79 --max-host-memory-gib 80 --lora-rank 32")["fits"]


def test_lora_is_suggested_only_where_it_would_fit(planned):
    assert "--lora-rank 32" in planned("qwen3-8B", SMALL)["remedies"]
    assert not any("lora" in text for text in planned("qwen3-32B", SMALL)["remedies"])


def test_frozen_parameters_have_no_gradients(planned):
    flags = "--max-gpu-memory-gib 79 --max-host-memory-gib 200 --only-train-params-name-list output_layer"
    training = owners(planned("qwen3-8B", flags), "train", "card")
    assert training["trainer: gradients"] == pytest.approx(4 * 151936 * 4096 / 2**30, abs=0.001)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--target-modules q_proj,v_proj", {"self_attn.q_proj", "self_attn.v_proj"}),
        ("--target-modules linear_qkv --exclude-modules k_proj q_*", {"self_attn.v_proj"}),
        ("--target-modules all-linear --exclude-modules self_attn,linear_fc1", {"mlp.experts.down_proj"}),
    ],
)
def test_modules_are_named_as_in_hugging_face_or_megatron(flags, expected):
    config = parse_config(f"{JOB} --lora-rank 2 {flags}".split(), gpu_count=0)
    spec = tuned(spec_of(presets()["tiny-moe"], "config.json"), config.tuning)
    assert spec.lora.modules == {f"model.layers.{n}.{name}" for n in range(spec.num_layers) for name in expected}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--lora-rank 2 --target-modules q_proj proj", "--target-modules proj matches no linear layer.*q_proj"),
        ("--lora-rank 2 --target-modules lm_head", "lm_head matches no linear layer"),
        ("--lora-rank 2 --exclude-modules experts", "--exclude-modules experts matches no"),
        ("--lora-rank 2 --exclude-modules layers", "leaves no layer"),
        ("--target-modules q_proj", "needs --lora-rank"),
        ("--lora-rank 2 --lora-dropout 0.1", "Use --lora-dropout 0"),
        ("--lora-rank 2 --freeze-params-name-list mlp", "LoRA freezes the whole model"),
        ("--lora-rank 2 --moe-router-enable-expert-bias", "--moe-router-bias-update-rate 0"),
        ("--freeze-params-name-list mlp q_proj", "'q_proj' matches no parameter.*linear_qkv"),
        ("--freeze-params-name-list (", "no regular expression"),
        ("--freeze-params-name-list .", "nothing to train"),
        ("--freeze-params-name-list mlp --only-train-params-name-list mlp", "exclude each other"),
        (
            "--lora-rank 2 --target-modules layers.35 --actor-num-gpus-per-node 2 --pipeline-model-parallel-size 2",
            "stage of layers 0 to 17 has nothing to train",
        ),
    ],
)
def test_a_choice_that_cannot_work_is_refused(flags, cause, planned):
    with pytest.raises(UsageError, match=cause):
        planned("qwen3-8B", f"{SMALL} {flags}")
