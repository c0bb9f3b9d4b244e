"""FP8 training on a CPU, beside the same rounding written plainly around transformers."""

from unittest import mock

import pytest
import torch

from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.checkpoint.sources import find_sources, source_notices
from slime.config import parse_config
from slime.core.errors import UsageError
from slime.layers.kernels.fp8 import dequantize_blocks
from slime.layers.kernels.fp8_gemms import Fp8Kernels
from slime.layers.megatron.fp8 import Fp8Weight
from slime.models.fp8 import quantized_copy_bytes
from slime.models.hf_config import text_config
from slime.models.presets import presets
from tests.fp8.reference import RAGGED, ROUND, WHOLE_BLOCKS, WITH_EXPERTS, emulate_in, rounded, rounded_rows, tensors_in
from tests.runs import run_script
from tests.training.harness import PlainTrainer, gradients_of, join_alone, make_samples, make_trainer, shard_of
from tests.training.ranks import CP2, EP2, PP2, TP2, on_trainers

FP8 = "--fp8-format e4m3"


@pytest.fixture(scope="module")
def ragged(tmp_path_factory):
    make_random_checkpoint("tiny", folder := tmp_path_factory.mktemp("fp8") / "ragged", model_type="qwen2", **RAGGED)
    join_alone("cpu")
    return folder


def make_with_every_expert_chosen(preset, folder, **changes):
    """Rounding would else send a few tokens to other experts, whose gradients could then not be compared."""
    config = text_config(presets()[preset]) | changes
    if experts := config.get("n_routed_experts") or config.get("num_experts") or config.get("num_local_experts"):
        changes |= {"num_experts_per_tok": experts} | ({"topk_group": config["n_group"]} if "n_group" in config else {})
    make_random_checkpoint(preset, folder, **changes)


def first_gradients(model, flags, device="cpu"):
    trainer, config = make_trainer(model, f"{flags} --no-offload-train --clip-grad 0", device=device)
    trainer.train(0, shard_of(make_samples(0), config, device))
    for flat in trainer.actor.policy.flats:  # a rank has the sum only for its own share
        group = flat.data_parallel_group
        shares = flat.grad_data.chunk(group.size())
        torch.distributed.all_gather(list(shares), shares[group.rank()].clone(), group)
    return gradients_of(trainer)


def cosines(found, expected):
    assert found.keys() == expected.keys()
    return {
        name: float(torch.cosine_similarity(found[name].flatten(), own.flatten(), 0))
        for name, own in expected.items()
        if own.any()
    }


def test_interpreted_kernels_give_the_emulations_result():
    pytest.importorskip("triton")
    done = run_script("tests/fp8/kernels.py", "", TRITON_INTERPRET="1")
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_layers_three_gemms_are_those_of_rounded_operands(ragged):
    model = make_trainer(ragged, f"{FP8} --no-offload-train")[0].actor.model
    [weight] = [own for own in model.weights if own.name == "decoder.layers.1.self_attention.linear_qkv.weight"]
    parameter, layer = model.weights[weight], model.get_submodule(weight.name.removesuffix(".weight")).fp8
    generator = torch.Generator().manual_seed(0)
    inputs, gradient = (torch.randn(200, width, generator=generator) for width in weight.shape[::-1])
    parameter.main_grad.fill_(1)
    outputs = layer.linear(inputs.requires_grad_())
    outputs.backward(gradient)
    by_inputs, places = 0, torch.arange(float(len(parameter)))[:, None].expand(weight.shape).contiguous()
    for hf, rows in weight.hf_views(places).items():  # queries, keys and values have blocks of their own
        rows, own = rows[..., 0].flatten().long(), rounded(tensors_in(ragged)[hf.name])
        torch.testing.assert_close(outputs[:, rows], rounded_rows(inputs) @ own.T)
        by_inputs += rounded_rows(gradient[:, rows]) @ own
        expected = 1 + rounded(gradient[:, rows].T) @ rounded(inputs.detach().T).T
        torch.testing.assert_close(parameter.main_grad[rows], expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(inputs.grad, by_inputs)


def test_a_step_rounds_as_an_engine_and_each_weight_once(ragged):
    flags = f"{FP8} --use-kl-loss --recompute-granularity full"
    config = make_trainer(ragged, flags)[1]
    samples, plain, held = make_samples(0), PlainTrainer(ragged, config), []
    gaps = {}
    for name, model in ("emulated", emulate_in(plain.reference)), ("plain", plain.model):
        for sample in samples:
            sample.rollout_log_probs = plain.log_probs(sample, model)[0].tolist()
        trainer, _ = make_trainer(ragged, flags)

        def quantize_weight(kernels, weight, transpose, stock=Fp8Kernels.quantize_weight):
            held.append(stock(kernels, weight, transpose))
            return held[-1]

        held.clear()
        with mock.patch.object(Fp8Kernels, "quantize_weight", quantize_weight):
            metrics = trainer.train(0, shard_of(samples, config))[0]
        gaps[name] = metrics["train/train_rollout_logprob_abs_diff"]
        assert metrics["train/kl_loss"] == pytest.approx(0, abs=1e-6)  # the reference is rounded too
    assert gaps["emulated"] < 0.1 * gaps["plain"]
    assert [transposed is None for _, transposed in held] == [True] * 8 + [False] * 8
    nbytes = tuple(sum(own.values.nbytes + own.scales.nbytes for own in side) for side in zip(*held[8:], strict=True))
    assert quantized_copy_bytes(find_sources(config).spec, trainer.actor.shard, False) == nbytes


def test_without_fp8_in_the_forward_pass_only_the_gradient_is_rounded(ragged):
    gradients, log_probs = [], []
    for flags in "", f"{FP8} --no-fp8-forward", FP8:
        trainer, config = make_trainer(ragged, f"{flags} --no-offload-train --clip-grad 0 --use-kl-loss")
        log_probs.append(trainer.train(0, shard_of(make_samples(0), config))[-1]["rollout/ref_log_probs"])
        gradients.append(gradients_of(trainer))
    assert log_probs[1] == pytest.approx(log_probs[0], abs=1e-6) != log_probs[2]
    backward, both = (min(cosines(own, gradients[0]).values()) for own in gradients[1:])
    assert max(both, 0.98) < backward < 0.9999


def test_the_next_step_has_the_new_weights(ragged):
    trainer, config = make_trainer(ragged, FP8)
    module = trainer.actor.model.get_submodule("decoder.layers.0.self_attention.linear_proj")
    used, forward = [], Fp8Weight.forward

    def watched(layer, *arguments):
        if layer is module.fp8:
            used.append(torch.equal(dequantize_blocks(*layer._quantized()[0])[:144, :192], rounded(module.weight.data)))
        return forward(layer, *arguments)

    with mock.patch.object(Fp8Weight, "forward", watched):
        for number in range(2):
            trainer.train(number, shard_of(make_samples(number), config))
    assert len(used) > 2
    assert all(used)


@pytest.mark.parametrize(
    ("preset", "flags"),
    [
        pytest.param("tiny-qwen2", "", marks=pytest.mark.slow),
        pytest.param("tiny-qwen3_5_moe", "--no-fp8-forward", marks=pytest.mark.slow),
        ("tiny-deepseek_v3", "--freeze-params-name-list linear_fc2"),
        *(
            pytest.param(f"tiny-{name}", "", marks=pytest.mark.slow)
            for name in ("qwen3_moe", "qwen3_5_moe", "glm4", "minimax_m2")
        ),
    ],
)
def test_each_gradient_is_near_the_plain_one(preset, flags, tmp_path):
    join_alone("cpu")
    make_with_every_expert_chosen(preset, model := tmp_path / "model", num_hidden_layers=4, initializer_range=0.02)
    found = cosines(first_gradients(model, f"{FP8} {flags}"), first_gradients(model, flags))
    for name, cosine in found.items():  # a key bias's gradient nearly cancels
        assert cosine > (0.93 if preset == "tiny-glm4" and name.endswith("k_proj.bias") else 0.95), name
    assert 0.98 < sorted(found.values())[len(found) // 2] < 0.99999


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "count", "flags"),
    [
        ("tiny", 2, TP2),
        ("tiny", 4, f"{TP2} {PP2} --sequence-parallel"),
        ("tiny", 2, CP2),
        ("tiny-moe", 4, f"{TP2} {EP2}"),
    ],
)
def test_layouts_give_the_gradient_of_one_rank(preset, count, flags, tmp_path):
    join_alone("cpu")
    changes = WHOLE_BLOCKS if preset == "tiny" else WITH_EXPERTS
    make_with_every_expert_chosen(preset, model := tmp_path / "model", initializer_range=0.02, **changes)
    found, expected = on_trainers(count, first_gradients, model, f"{FP8} {flags}"), first_gradients(model, FP8)
    assert min(cosines(found, expected).values()) > 0.98  # other tokens share a scale
    assert all(abs(found[name].norm() - own.norm()) <= 0.05 * own.norm() for name, own in expected.items())


def test_notices_say_what_a_flag_selects_and_where_the_rounding_differs(ragged):
    def notices(flags):
        config = parse_config(f"{ROUND} --hf-checkpoint {ragged} --use-tis {flags}".split(), gpu_count=0)
        return " ".join([*config.notices, *source_notices(config, find_sources(config))])

    assert "fp8" not in notices(f"{FP8} --fp8-recipe blockwise --rollout-fp8").lower()
    assert "delayed selects blockwise" in notices(f"{FP8} --fp8-recipe delayed")
    assert "hybrid selects e4m3" in notices("--fp8-format hybrid")
    assert "no effect in this run: --fp8-recipe" in notices("--fp8-recipe blockwise")
    assert "q_proj.weight ends within a block" in notices(f"{FP8} --rollout-fp8 {TP2} --actor-num-gpus-per-node 2")


@pytest.mark.parametrize(("flags", "message"), [("--lora-rank 4", "does not go with LoRA"), ("--fp32", "needs --bf16")])
def test_what_fp8_training_cannot_do_is_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        parse_config(f"{FP8} {ROUND} {flags}".split(), gpu_count=1)
