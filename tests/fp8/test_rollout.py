"""FP8 engines and exports, beside a plain quantization."""

import json

import pytest
import torch

from slime.checkpoint.hf_weights import HuggingFaceWeights
from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.checkpoint.sources import find_sources, source_notices
from slime.commands import convert_hf_to_torch_dist, convert_torch_dist_to_hf
from slime.commands import plan as plan_command
from slime.config import parse_config
from slime.core.errors import RunError, UsageError
from slime.engines.client import EngineClient
from slime.engines.embedded.policy import Policy
from slime.engines.spec import EngineSpec, Speculation
from slime.layers.fp8 import is_quantized
from slime.layers.weights import hf_shapes
from slime.memory.workload import Workload
from slime.models import load_spec, model_families
from slime.models.fp8 import serves_fp8
from slime.models.presets import presets as all_presets
from slime.models.registry import spec_of
from slime.weight_sync import control
from slime.weight_sync.colocated import WeightSender
from slime.weight_sync.quantization import QuantizedView
from slime.weight_sync.source import WeightSource
from tests.engines.drafts import sglang_without_kernels
from tests.engines.harness import PROMPT, expected_log_probs, load_model, needs_sglang, perturbed, started
from tests.fp8.reference import (
    RAGGED,
    ROUND,
    WHOLE_BLOCKS,
    WITH_EXPERTS,
    digests,
    emulate_in,
    fp8_source,
    is_projection,
    quantized,
    rounded,
    tensors_in,
)
from tests.memory.test_plan import LONG
from tests.runs import TASK, train
from tests.training.harness import make_trainer, weights_of
from tests.training.ranks import EP2, TP2, on_trainers
from tests.training.syncing import colocated, separate, through_files


def model_in(folder, preset="tiny", **changes):
    make_random_checkpoint(preset, folder / "model", **changes)
    return folder / "model"


def config_of(flags):
    return parse_config(f"{ROUND} {flags}".split(), gpu_count=0)


def mean_gap(model, reply):
    output = reply["output_ids"]
    expected = expected_log_probs(model, PROMPT, output)[range(len(output)), output]
    return (torch.tensor([own[0] for own in reply["meta_info"]["output_token_logprobs"]]) - expected).abs().mean()


def export_in_fp8(model, folder):
    convert_hf_to_torch_dist.main(f"--hf-checkpoint {model} --save {folder}/dist".split())
    words = f"--input-dir {folder}/dist --origin-hf-dir {model} --output-dir {folder}/fp8 --fp8"
    convert_torch_dist_to_hf.main(words.split())
    return folder / "fp8"


@pytest.fixture(scope="module")
def ragged(tmp_path_factory):
    return model_in(tmp_path_factory.mktemp("ragged"), **RAGGED)


@pytest.fixture(scope="module")
def engine(ragged):
    with started(EngineSpec("embedded", ragged, fp8=True), ragged.parent) as server:
        yield server


@pytest.mark.parametrize("family", model_families())
def test_every_linear_layer_is_quantized_but_the_gates_of_linear_attention(family):
    spec = spec_of(all_presets()[f"tiny-{family}"], family)
    for weight in spec.weights() + spec.mtp_weights():
        for name in hf_shapes([weight]):
            is_gate = name.endswith(("in_proj_a.weight", "in_proj_b.weight", "in_proj_ba.weight"))
            assert is_quantized(name) == (weight.is_linear and not is_gate and "visual" not in name), name
    assert not any(map(is_quantized, spec.frozen_shapes()))


def sync_by_each_route(model, address, folder, flags):
    trainer, _ = make_trainer(model, flags)
    source, found = WeightSource(trainer.weight_shards(), 40_000, fp8=True), []
    routes = colocated, separate, lambda *arguments: through_files(*arguments, folder / "sent")
    for version, route in enumerate(routes, 1):
        for weight, parameter in trainer.actor.model.weights.items():
            parameter.data.add_(0.01 if "lora" in weight.name else 0).mul_(0.9)  # so the scales must fall
        route(source, [address])(version)
        held = EngineClient(address, 60).post("weights_checker", action="checksum")["ranks"][0]["checksums"]
        found.append((held, digests(quantized(weights_of(trainer)))))
    return found


@pytest.mark.parametrize("flags", [TP2, pytest.param(f"{TP2} --lora-rank 4", marks=pytest.mark.slow)])
def test_each_route_brings_a_plain_quantization_of_blocks_that_ranks_share(flags, ragged, engine, tmp_path):
    found = on_trainers(2, sync_by_each_route, ragged, engine.process.address, tmp_path, flags)
    assert all(held == expected for held, expected in found)
    assert found[0][0] != found[1][0] != found[2][0]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "qwen3_5_moe", "qwen3_next", "glm4", "minimax_m2"])
def test_other_families_arrive_and_generate(family, tmp_path):
    model = model_in(tmp_path, f"tiny-{family}")
    flags = f"{TP2} {EP2} --expert-tensor-parallel-size 1" if load_spec(model).num_experts else TP2
    with started(EngineSpec("embedded", model, fp8=True), tmp_path) as server:
        reply = server.generate()
        plain_gap, gap = mean_gap(load_model(model), reply), mean_gap(emulate_in(load_model(model)), reply)
        assert 0 < plain_gap < (0.6 if family == "qwen3_5_moe" else 0.3)  # the emulation is as far off there
        assert gap < (0.3 if family == "deepseek_v3" else 0.1 * plain_gap)  # absorbed MLA rounds in other places
        found = on_trainers(2, sync_by_each_route, model, server.process.address, tmp_path, flags)
    assert all(held == expected for held, expected in found)


def test_the_embedded_engine_rounds_weights_and_activations(ragged, engine):
    model = perturbed(ragged, 1)
    weights = {name: weight.data.clone() for name, weight in model.named_parameters()}
    WeightSender(fp8_source(weights)).send(engine.client, 7)
    reply = engine.generate(max_new_tokens=30)
    plain_gap = mean_gap(model, reply)
    assert mean_gap(emulate_in(model), reply) < 0.1 * plain_gap  # a few activations round the other way


@pytest.mark.parametrize("fault", ["values", "scales", "dtype"])
def test_a_sync_that_does_not_arrive_is_an_error(fault, ragged, engine, monkeypatch):
    weights = {name: tensor.float() for name, tensor in tensors_in(ragged).items()}
    if fault == "dtype":
        with pytest.raises(RunError, match=r"the engine.s is .* in torch.float8_e4m3fn"):
            engine.sync(weights, 1)
        return
    source = fp8_source(weights)
    name = "model.layers.1.mlp.down_proj.weight" + "_scale_inv" * (fault == "scales")

    def pack_wrongly(loader, index):
        pack(loader, index)
        shards = [source.shards[number] for number in source.buckets[loader][index].shards]
        staged = source.staging.views((getattr(torch, own.dtype), own.hf_slice.shape) for own in shards)
        for shard, view in zip(shards, staged, strict=True):
            if shard.hf_slice.name == name:
                view.view(torch.uint8)[0, 0] ^= 1

    pack = source.pack
    monkeypatch.setattr(source, "pack", pack_wrongly)
    with pytest.raises(RunError, match=f"{name} and 0 other"):
        WeightSender(source).send(engine.client, 1)


def test_the_check_for_unwritten_weights_sees_fp8(ragged, engine):
    expected = {engine.client.name: control.poison(engine.client, None)}
    with pytest.raises(RunError, match=f"and {len(engine.checksums()) - 1} other"):
        control.check_restored(engine.client, expected)
    WeightSender(fp8_source({name: own.float() for name, own in tensors_in(ragged).items()})).send(engine.client, 1)
    control.check_restored(engine.client, expected)


def test_a_large_matrix_is_quantized_in_bounded_pieces(monkeypatch):
    monkeypatch.setattr("slime.weight_sync.source.QUANTIZED_AT_ONCE", 300 * 128)
    source = fp8_source({"model.layers.0.mlp.up_proj.weight": torch.randn(1000, 128)})
    assert [view.shape[0] for view in source._views.values() if isinstance(view, QuantizedView)] == [256] * 3 + [232]


@pytest.mark.parametrize(
    ("preset", "changes"), [("tiny", RAGGED), ("tiny-deepseek_v3", {"num_nextn_predict_layers": 1})], ids=["", "MTP"]
)
def test_an_export_is_a_plain_quantization_and_turns_fp8_engines_on(preset, changes, tmp_path):
    output = export_in_fp8(model := model_in(tmp_path, preset, **changes), tmp_path)
    assert digests(tensors_in(output)) == digests(quantized(tensors_in(model)))
    read = HuggingFaceWeights(output, spec := load_spec(output))
    for name, tensor in tensors_in(model).items():
        assert torch.equal(read.read_whole(name), rounded(tensor) if is_projection(name, tensor) else tensor)
    assert [serves_fp8(config_of(flags), spec) for flags in ("", "--no-rollout-fp8")] == [True, False]


def test_the_plan_counts_the_embedded_engines_bytes(ragged):
    workload = Workload(config_of("--rollout-fp8"), load_spec(ragged), None, 8)
    held = sum(tensor.nbytes for tensor in Policy(ragged, torch.float32, 8, fp8=True).region.tensors)
    padding = 4 * 144 * (load_spec(ragged).embedding.padded_vocab_size() - 500)
    assert workload.engine_weight_bytes - padding == pytest.approx(held, rel=1e-3)


def test_what_the_weights_save_goes_to_the_cache(capsys):
    tokens = []
    for flag in "", "--rollout-fp8":
        plan_command.main(f"{LONG} --rollout-batch-size 64 --max-host-memory-gib 200 --json {flag}".split())
        tokens.append(json.loads(capsys.readouterr().out)["kv_cache_tokens"])
    projections, token_bytes = 36 * 4096 * (3 * 12288 + 2 * 4096 + 2 * 1024), 36 * 2 * 1024 * 2
    assert tokens[1] - tokens[0] == pytest.approx(projections / token_bytes, rel=0.01)


def test_notices_name_a_missing_correction_and_a_layer_that_was_not_fp8(ragged, tmp_path):
    def notices(model, flags):
        config = config_of(f"--hf-checkpoint {model} {flags}")
        return " ".join(source_notices(config, find_sources(config)))

    assert "--use-tis" in notices(ragged, "--rollout-fp8")
    assert not notices(ragged, "--rollout-fp8 --use-tis") + notices(ragged, "")
    output = export_in_fp8(ragged, tmp_path)
    assert not notices(output, "--use-tis")
    config = json.loads((output / "config.json").read_text())
    config["quantization_config"]["modules_to_not_convert"].append("model.layers.1.mlp")
    (output / "config.json").write_text(json.dumps(config))
    assert "keeps model.layers.1.mlp.gate_proj out of FP8" in notices(output, "--use-tis")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ffn-hidden-size 12352", "gate_proj.weight would have 12352 by 4096. Use --no-rollout-fp8"),
        ("--ffn-hidden-size 9728 --rollout-num-gpus-per-engine 8", "1216 by 4096. Change --rollout-num-gpus-per"),
        ("--kv-channels 64 --rollout-num-gpus-per-engine 8", "k_proj.weight would have 64 by 4096"),
        ("--fp32", "need --bf16"),
        ("--debug-rollout-only", "as it is stored"),
    ],
)
def test_what_sglang_cannot_serve_in_fp8_is_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        plan_command.main(f"{LONG} --actor-num-gpus-per-node 8 --rollout-fp8 {flags}".split())


@pytest.mark.slow
@needs_sglang
@pytest.mark.parametrize(
    ("preset", "changes", "width", "options"),
    [
        ("tiny", WHOLE_BLOCKS, 1, {}),
        ("tiny-moe", WITH_EXPERTS, 2, {}),
        ("tiny", WHOLE_BLOCKS | {"model_type": "qwen2", "num_key_value_heads": 1}, 2, {}),
    ],
    ids=["dense", "experts on two ranks", "one KV head on two ranks"],
)
def test_sglang_gets_from_direct_writes_what_its_own_loader_makes(preset, changes, width, options, tmp_path):
    model = model_in(tmp_path, preset, **changes)
    with started(EngineSpec("sglang", model, fp8=True, tp_size=width, sglang_options=options), tmp_path) as server:
        loaders = on_trainers(2, sync_to_sglang, model, server.process.address)
        reply = server.generate(max_new_tokens=30)
    assert loaders == ["direct"] * width
    assert 0 < mean_gap(load_model(model), reply) < 0.2
    if preset == "tiny":
        assert mean_gap(emulate_in(load_model(model)), reply) < 0.5 * mean_gap(load_model(model), reply)


def sync_to_sglang(model, address):
    trainer, _ = make_trainer(model)
    send = separate(WeightSource(trainer.weight_shards(), 100_000, fp8=True), [address])
    assert send(1) == send(2)
    if torch.distributed.get_rank() == 0:
        return [status["loader"] for status in control.get_ready(EngineClient(address, 60))]
    return None


@pytest.mark.slow
@needs_sglang
def test_sglangs_draft_is_not_quantized(tmp_path):
    make_random_checkpoint(
        "tiny", model := tmp_path / "model", eagle3_draft=tmp_path / "draft", **WHOLE_BLOCKS | {"num_hidden_layers": 7}
    )
    spec = EngineSpec("sglang", model, fp8=True, speculation=Speculation(tmp_path / "draft"))
    with started(spec, tmp_path, sglang_without_kernels(tmp_path)) as server:
        [audit] = server.client.ask_ranks("audit", role="draft", borrowed=[])
    assert not [name for name in audit["fingerprints"] if "scale" in name]


@pytest.mark.slow
def test_a_run_keeps_its_guard_and_exports_what_the_engine_had(ragged, tmp_path):
    run = train(
        tmp_path / "run",
        f"""{TASK} --hf-checkpoint {ragged} --colocate --rollout-fp8 --use-tis --num-rollout 4 --rollout-batch-size 4
        --n-samples-per-prompt 4 --rollout-max-response-len 8 --lr 1e-3 --check-weight-update-equal
        --save {tmp_path}/saved --save-hf {tmp_path}/hf""",
    )
    assert not run.violations()
    assert all(1e-3 < gap < 0.3 for gap in run.series("train/train_rollout_logprob_abs_diff"))
    words = f"--input-dir {tmp_path}/saved --origin-hf-dir {ragged} --output-dir {tmp_path}/plain"
    convert_torch_dist_to_hf.main(words.split())
    assert digests(tensors_in(tmp_path / "hf")) == digests(quantized(tensors_in(tmp_path / "plain")))
