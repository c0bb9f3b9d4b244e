"""What is particular to models with Gated DeltaNet. Each of them also runs the tests of all families."""

import copy
import json
import shutil
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.checkpoint.sources import find_sources
from slime.commands import plan as plan_command
from slime.config import parse_config
from slime.core.errors import UsageError
from slime.core.sample import Sample
from slime.core.units import GIB
from slime.data.packing import Sequences, pack
from slime.engines.embedded.recurrent_states import RecurrentStates
from slime.engines.embedded.tokenizer import Tokenizer
from slime.engines.sglang.options import sglang_options
from slime.engines.spec import EngineSpec, Speculation
from slime.layers.kernels.delta_rule import delta_rule
from slime.layers.kernels.plain import zero_centered_norm
from slime.layers.megatron.gated_delta_net import RecurrentOrder
from slime.memory.limits import find_limits
from slime.memory.plan import make_plan
from slime.memory.suggestions import suggestions
from slime.memory.workload import Workload
from slime.models import load_spec
from slime.models.hf_config import with_text_keys
from slime.models.presets import presets
from slime.models.registry import spec_of
from slime.ray.engine_group import _spec as engine_spec
from slime.speculative.eagle3 import Eagle3Draft
from slime.speculative.warm_up import Passage, WarmUp
from slime.weight_sync.equality_check import poison, unrestored
from tests.engines.drafts import PlainDraft
from tests.engines.harness import PROMPT, is_greedy, load_model, log_prob_gap, started
from tests.models.test_conversion import tensors_in, to_hf, to_torch_dist
from tests.training.harness import PlainTrainer, make_samples, make_trainer, shard_of, train_both, weights_of
from tests.training.ranks import CP2, EP2, PP2, TP2, on_trainers

ROUND = "--colocate --rollout-batch-size 8 --n-samples-per-prompt 8 --rollout-max-response-len 64"


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """A Qwen3.5 of seven layers, the last of them recurrent. Its Eagle3 draft is beside it."""
    folder = tmp_path_factory.mktemp("hybrid")
    make_random_checkpoint("tiny-qwen3_5", folder / "model", eagle3_draft=folder / "draft")
    return folder / "model"


@pytest.mark.parametrize("decay_scale", [0.05, 30.0], ids=["long memory", "decays that underflow"])
def test_the_chunked_delta_rule_is_the_recurrence(decay_scale):
    def token_by_token(query, key, value, decay, strength, state):
        query, key = (heads.repeat_interleave(2, 1) for heads in (query, key))
        outputs = []
        for q, k, v, g, b in zip(query, key, value, decay, strength, strict=True):
            state = g.exp()[:, None, None] * state
            state = state + torch.einsum("h,hk,hv->hkv", b, k, v - torch.einsum("hk,hkv->hv", k, state))
            outputs.append(torch.einsum("hk,hkv->hv", q, state) / 8**0.5)
        return torch.stack(outputs), state

    torch.manual_seed(0)
    units = torch.nn.functional.normalize(torch.randn(2, 150, 2, 8), dim=-1)
    inputs = [*units, torch.randn(150, 4, 6), -decay_scale * torch.rand(150, 4)]
    inputs = [tensor.requires_grad_() for tensor in (*inputs, torch.rand(150, 4), torch.randn(4, 8, 6))]
    pulls = torch.randn(150, 4, 6), torch.randn(4, 8, 6)
    results = [rule(*inputs) for rule in (delta_rule, token_by_token)]
    found, expected = ([*own, *torch.autograd.grad(own, inputs, pulls)] for own in results)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_zero_centred_norm_in_bfloat16_feels_a_weight_that_one_plus_it_would_lose():
    inputs, weight = torch.randn(4096, 8, generator=torch.Generator().manual_seed(0)).bfloat16(), torch.full((8,), 3e-3)
    assert (1 + weight.bfloat16() == 1).all()
    scaled, plain = (zero_centered_norm(inputs, own.bfloat16(), 1e-6).float().norm() for own in (weight, 0 * weight))
    assert scaled / plain > 1.001


def test_packed_samples_do_not_leak_and_a_shared_prompt_hands_on_its_state(dense, monkeypatch):
    """The prompts are shorter than the convolution, and longer than a chunk."""
    torch.manual_seed(0)
    prompts = [torch.randint(500, (length,)).tolist() for length in (2, 3, 70)]
    samples = [
        Sample(tokens=prompt + torch.randint(500, (length,)).tolist(), response_length=length)
        for prompt in prompts
        for length in (1, 66)
    ]
    trainer, config = make_trainer(dense, "--no-offload-train")

    @torch.no_grad()
    def error(groups):
        tokens = [torch.tensor(sample.tokens) for sample in samples]
        packed = pack(Sequences(tokens, [torch.ones(sample.response_length) for sample in samples], groups), range(6))
        return (trainer.actor.model(packed)[0] - expected).abs().max()

    with torch.no_grad():
        plain = PlainTrainer(dense, config)
        expected = torch.cat([plain.log_probs(sample)[0] for sample in samples])
    shared, apart = [0, 0, 1, 1, 2, 2], range(6)
    assert max(error(shared), error(apart)) < 1e-4
    order_of = RecurrentOrder.of
    monkeypatch.setattr(RecurrentOrder, "of", lambda packed, ranks, lead: order_of(packed, ranks, lead - 1))
    assert error(shared) > 0.01


def published(family, folder):
    """Saves a model that transformers made, as Qwen publishes it: with stacked experts, and an MTP layer."""
    torch.manual_seed(0)
    values = with_text_keys(presets()[f"tiny-{family}"], {"num_hidden_layers": 2, "tie_word_embeddings": False})
    auto = transformers.AutoModelForImageTextToText if "vision_config" in values else transformers.AutoModelForCausalLM
    model = auto.from_config(transformers.AutoConfig.for_model(**copy.deepcopy(values)), dtype=torch.float32)
    for weight in model.requires_grad_(False).parameters():
        if weight.dim() == 1:
            weight += 0.3 * torch.randn(weight.shape)
    model.save_pretrained(folder, save_original_format=family == "qwen3_next")
    path = folder / "model.safetensors"
    save_file(load_file(path) | {"mtp.fc.weight": torch.randn(64, 128)}, path, {"format": "pt"})
    return auto


@pytest.mark.parametrize(
    "family", ["qwen3_5_moe", *(pytest.param(name, marks=pytest.mark.slow) for name in ("qwen3_5", "qwen3_next"))]
)
def test_a_published_checkpoint_trains_and_its_export_keeps_what_is_not_trained(family, tmp_path):
    auto = published(family, model := tmp_path / "model")
    trainer, config = make_trainer(model, f"--save {tmp_path}/saved")
    train_both(trainer, plain := PlainTrainer(model, config), range(2), tolerance=1e-4)
    trainer.save(1)
    output = to_hf(tmp_path / "saved", tmp_path / "out", model)

    before, after = tensors_in(model), tensors_in(output)
    untrained = [name for name in before if name.startswith(("model.visual.", "mtp."))]
    assert untrained
    assert all(torch.equal(before[name], after[name]) for name in untrained)
    exported, report = auto.from_pretrained(output, output_loading_info=True)
    assert not any(report.values())
    tokens = torch.tensor([PROMPT])
    torch.testing.assert_close(exported(tokens).logits, plain.model(tokens).logits, atol=1e-3, rtol=0)


def test_a_missing_vision_tower_is_named_before_the_launch_and_the_export(dense, tmp_path):
    root = to_torch_dist(dense, tmp_path / "dist")
    (lacking := tmp_path / "lacking").mkdir()
    shutil.copy(dense / "config.json", lacking)
    save_file(
        {name: item for name, item in tensors_in(dense).items() if "merger" not in name}, lacking / "model.safetensors"
    )
    with pytest.raises(UsageError, match=r"needs model\.visual\.merger"):
        find_sources(parse_config(f"{ROUND} --hf-checkpoint {lacking} --ref-load {root} --no-fused-kernels".split(), 1))
    with pytest.raises(UsageError, match=r"needs model\.visual\.merger"):
        to_hf(root, tmp_path / "out", lacking)


def test_the_equality_check_allows_for_a_float32_tensor_that_the_trainer_rounds(tmp_path):
    """As with `A_log` in published files and in SGLang."""
    stored = {"weight": torch.ones(4, dtype=torch.bfloat16), "A_log": torch.linspace(0.1, 2.7, 4)}
    save_file(stored, tmp_path / "model.safetensors")
    model = torch.nn.ParameterDict([(name, item.clone()) for name, item in stored.items()]).requires_grad_(False)
    expected = poison(model, None, str(tmp_path))
    model.load_state_dict({name: item.bfloat16() for name, item in stored.items()})
    assert not unrestored(model, expected)
    model["A_log"][0] += 0.01
    assert unrestored(model, expected) == ["A_log"]


def save_first_round(model, flags):
    trainer, config = make_trainer(model, flags)
    trainer.train(0, shard_of(make_samples(0), config))
    trainer.save(0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen3_next", f"{TP2} {CP2} {EP2} --expert-tensor-parallel-size 1"),
        ("qwen3_5", f"{TP2} {CP2} --sequence-parallel"),
        ("qwen3_5_moe", f"{PP2} {EP2} --recompute-granularity full"),
    ],
)
def test_one_rank_resumes_from_four_as_if_it_had_trained_alone(family, flags, tmp_path):
    def train(number, flags):
        trainer, config = make_trainer(model, flags)
        for each in range(number, 2):
            trainer.train(each, shard_of(make_samples(each), config))
        return weights_of(trainer)

    make_random_checkpoint(f"tiny-{family}", model := tmp_path / "model", num_hidden_layers=2)
    on_trainers(4, save_first_round, model, f"{flags} --save {tmp_path}/saved")
    torch.testing.assert_close(train(1, f"--load {tmp_path}/saved"), train(0, ""), atol=1e-5, rtol=0)


def test_the_engine_goes_back_to_the_state_of_the_last_right_guess(dense, tmp_path):
    """Six requests take turns in three slots, where a full batch does not draft. Then two run alone."""
    reference, prompts, draft_folder = load_model(dense), [PROMPT, [9]], dense.with_name("draft")
    greedy = [
        reference.generate(torch.tensor([prompt]), max_length=32, min_length=32, do_sample=False) for prompt in prompts
    ]
    torch.manual_seed(0)
    draft = PlainDraft(draft_folder, reference)
    draft.memorise(torch.cat(greedy), steps=10)
    shutil.copy(draft_folder / "config.json", tmp_path)
    torch.save(draft.state_dict(), tmp_path / "pytorch_model.bin")
    spec = EngineSpec("embedded", dense, max_running_requests=3, speculation=Speculation(tmp_path, max_batch_size=2))
    with started(spec, tmp_path) as server:
        replies = server.generate_all(prompts * 3, max_new_tokens=24) + server.generate_all(prompts, max_new_tokens=24)
    for prompt, reply in zip(prompts * 4, replies, strict=True):
        assert log_prob_gap(reference, reply, prompt) < 1e-4
        assert is_greedy(reference, reply, prompt)
    for reply in replies[-2:]:
        assert 0 < reply["meta_info"]["spec_num_correct_drafts"] < reply["meta_info"]["spec_num_proposed_drafts"]


def test_the_engine_stops_at_the_end_token_of_the_nested_config(dense, tmp_path):
    shutil.copy(dense / "tokenizer.json", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"eos_token_id": 7}}))
    assert Tokenizer(tmp_path).end_ids == {7}


def test_a_drafts_warm_up_keeps_passages_apart(dense):
    draft = Eagle3Draft(dense.with_name("draft"), load_spec(dense), torch.float32, 64)
    warm_up, passages = WarmUp(dense, draft, False, 0), [Passage(PROMPT[n:], [True] * (7 - n)) for n in (0, 3)]
    together, alone = (warm_up._draft_batch(own).aux_hidden for own in (passages, passages[1:]))
    torch.testing.assert_close(together[7:], alone)


def plan_of(values, flags, gpu_count):
    config = parse_config(f"{ROUND} --actor-num-gpus-per-node 1 {flags}".split(), gpu_count=gpu_count)
    return make_plan(Workload(config, spec_of(values, "config.json"), None, 32), find_limits(config, False))


def planned_states(plan):
    return next(item.nbytes for item in plan.allocations if item.name == "recurrent states")


def test_the_plan_counts_the_states_that_the_engines_are_given(dense):
    plan = plan_of(presets()["tiny-qwen3_5"], "", gpu_count=0)
    states = RecurrentStates(plan.workload.spec.layers, plan.workload.running_requests, ring_size=1)
    assert planned_states(plan) == sum(tensor.nbytes for tensor in states.region.tensors)

    sources = find_sources(parse_config(f"{ROUND} --hf-checkpoint {dense}".split(), gpu_count=0))
    one_state = 18 * 4 * (16 * 128 * 128 + 3 * 3 * 16 * 128)
    for flags, slots in ("", 320), ("--sglang-disable-radix-cache", 64), ("--sglang-max-mamba-cache-size 100", 100):
        plan = plan_of(presets()["qwen3.5-0.8B"], f"--max-gpu-memory-gib 79 {flags}", gpu_count=1)
        assert sglang_options(engine_spec(plan, sources))["max_mamba_cache_size"] == [str(slots)]
        assert planned_states(plan) == (slots + 1) * one_state


def test_states_that_would_crowd_the_gpu_limit_the_running_requests():
    flags = "--max-gpu-memory-gib 40 --max-host-memory-gib 100 --rollout-batch-size 64"
    plan = plan_of(presets()["qwen3.5-0.8B"], flags, gpu_count=1)
    assert plan.fits
    assert planned_states(plan) == pytest.approx(12 * GIB, rel=0.02)
    asked = plan_of(presets()["qwen3.5-0.8B"], f"{flags} --sglang-max-running-requests 512", gpu_count=1)
    assert asked.workload.running_requests == 512
    assert not asked.fits
    assert "no --sglang-max-running-requests" in suggestions(asked)


@pytest.mark.parametrize(
    ("change", "flags", "gpu_count", "message"),
    [
        ({}, f"--actor-num-gpus-per-node 8 {TP2} --context-parallel-size 4", 0, "linear-attention key heads of one"),
        ({}, "--rollout-engine sglang", 0, "Use --rollout-engine embedded"),
        ({}, "--custom-model-provider-path a.b", 0, "cannot replace"),
        ({"layer_types": ["full_attention"] * 7}, "--max-gpu-memory-gib 79", 1, "full_attention_interval"),
        ({"layer_types": ["sliding_attention"] * 7}, "", 0, "layer_types"),
        ({"linear_num_value_heads": 6}, "", 0, "must divide"),
    ],
)
def test_what_cannot_run_is_refused_before_the_launch(change, flags, gpu_count, message):
    with pytest.raises(UsageError, match=message):
        plan_of(with_text_keys(presets()["tiny-qwen3_5"], change), flags, gpu_count)


def test_a_gpu_without_fla_is_told_what_to_install(dense, monkeypatch):
    monkeypatch.setitem(sys.modules, "fla", None)
    with pytest.raises(UsageError, match="needs fla-core"):
        find_sources(parse_config(f"{ROUND} --hf-checkpoint {dense}".split(), gpu_count=1))


@pytest.mark.parametrize(
    ("name", "line", "billions"),
    [
        ("Qwen3.5-0.8B", "qwen3.5-0.8B-gsm8k", 0.75),
        ("Qwen3.5-27B", "qwen3.5-27B", 26.9),
        ("Qwen3-Next-80B-A3B", "qwen3-next-80B-A3B", 79.67),
    ],
)
def test_a_published_config_is_planned_with_the_shape_and_layout_of_its_launch_line(
    name, line, billions, shared, tmp_path, capsys
):
    shutil.copy(shared / "data/configs" / f"{name}.json", tmp_path / "config.json")
    assert load_spec(tmp_path).parameter_count / 1e9 == pytest.approx(billions, abs=0.01)
    flags = (shared / "launch-lines" / f"{line}.args").read_text()
    flags += f" --hf-checkpoint {tmp_path} --max-gpu-memory-gib 140 --max-host-memory-gib 2000 --json"
    assert plan_command.main(flags.split()) == 0
    assert json.loads(capsys.readouterr().out)["fits"]
