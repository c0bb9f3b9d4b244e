"""A model loads as transformers loads it, and its export behaves as the trained model does."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.checkpoint.sources import find_sources, source_notices
from slime.checkpoint.stop_tokens import special_tokens
from slime.config import parse_config
from slime.core.errors import UsageError
from slime.engines.spec import EngineSpec
from tests.engines.harness import load_model, log_prob_gap, started
from tests.engines.harness import weights_of as served_weights_of
from tests.models.test_conversion import tensors_in, to_hf, to_torch_dist
from tests.training.harness import PlainTrainer, make_samples, make_trainer, shard_of, train_both

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


@pytest.fixture
def model(tmp_path):
    make_random_checkpoint("tiny", tmp_path / "model", num_hidden_layers=1)
    return tmp_path / "model"


def edit(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def store(folder, change):
    """Write changed weights as one file. The earlier shards and their index stay, as stale files."""
    tensors = {name: tensor.clone() for name, tensor in tensors_in(folder).items()}
    change(tensors)
    (folder / "model.safetensors").unlink(missing_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def own_head(tensors):
    tensors[HEAD] = 3 * tensors[EMBEDDING].flip(0)


def last_value_differs(tensors):
    tensors[HEAD] = tensors[EMBEDDING].clone()
    tensors[HEAD][-1, -1] += 1


def notices_of(flags):
    config = parse_config(f"--rollout-batch-size 1 {flags}".split(), gpu_count=0)
    return " ".join(source_notices(config, find_sources(config)))


@pytest.mark.parametrize(
    ("change", "is_tied"),
    [
        (own_head, False),
        (last_value_differs, False),
        (lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].double()}), True),
        (lambda tensors: tensors.update({HEAD: 2 * tensors.pop(EMBEDDING)}), True),
    ],
)
def test_a_tied_config_trains_and_exports_as_in_transformers(change, is_tied, model, tmp_path):
    store(model, change)
    assert ("the head is untied" not in notices_of(f"--hf-checkpoint {model}")) == is_tied
    trainer, config = make_trainer(model, f"--save {tmp_path}/saved --save-hf {tmp_path}/export")
    train_both(trainer, plain := PlainTrainer(model, config), rounds=[0])
    trainer.save(0)
    for export in tmp_path / "export", to_hf(tmp_path / "saved", tmp_path / "converted", model):
        found = AutoModelForCausalLM.from_pretrained(export)
        assert found.config.tie_word_embeddings == is_tied
        torch.testing.assert_close(found.state_dict(), plain.model.state_dict(), atol=1e-5, rtol=0)


def test_a_conversion_keeps_the_head_and_a_tied_checkpoint_goes_on_tied(model, tmp_path):
    tied, plain = to_torch_dist(model, tmp_path / "tied"), shutil.copytree(model, tmp_path / "plain")
    store(model, own_head)
    back = to_hf(to_torch_dist(model, tmp_path / "own"), tmp_path / "back", model)
    assert torch.equal(tensors_in(back)[HEAD], load_model(model).lm_head.weight.bfloat16())
    assert "this run stays tied" in notices_of(f"--hf-checkpoint {model} --load {tied} --use-kl-loss")
    with pytest.raises(UsageError, match="untie_embeddings_and_output_weights True"):
        notices_of(f"--hf-checkpoint {plain} --ref-load {model}")


@pytest.mark.parametrize(
    ("kind", "ties_head"),
    [("embedded", False), ("embedded", True), pytest.param("sglang", False, marks=pytest.mark.slow)],
)
def test_an_engine_has_the_trainers_head(kind, ties_head, model, tmp_path):
    tied = load_model(shutil.copytree(model, tmp_path / "plain"))
    store(model, own_head)
    reference = tied if ties_head else load_model(model)
    with started(EngineSpec(kind, model, ties_head=ties_head), tmp_path) as server:
        server.sync(served_weights_of(reference), 1)
        assert log_prob_gap(reference, server.generate(temperature=1)) < 1e-4


def test_an_export_has_all_chat_templates_and_no_adapter(model, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = templates = {"default": "plain", "tool_use": "{{ tools }}", "rag": "documents"}
    tokenizer.save_pretrained(model)
    (model / "adapter_config.json").write_text("{}")
    assert "neither applied nor exported" in notices_of(f"--hf-checkpoint {model}")
    export = to_hf(to_torch_dist(model, tmp_path / "saved"), tmp_path / "export", model)
    assert AutoTokenizer.from_pretrained(export).chat_template == templates
    assert not (export / "adapter_config.json").exists()


def end_tokens(folder):
    return AutoModelForCausalLM.from_pretrained(folder).generation_config.eos_token_id


@pytest.fixture
def base_ids(model):
    """Make the model a base model, which stops only at <|endoftext|>. Return that token and the end of a turn."""
    text_end, turn_end = (special_tokens(model)[text] for text in ("<|endoftext|>", "<|im_end|>"))
    edit(model / "tokenizer_config.json", eos_token="<|endoftext|>")
    for name in "config.json", "generation_config.json":
        edit(model / name, eos_token_id=text_end)
    return text_end, turn_end


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_an_export_stops_at_the_end_of_turn_that_sft_taught(has_generation_config, base_ids, model, tmp_path):
    if not has_generation_config:
        (model / "generation_config.json").unlink()
    samples = make_samples(0)
    for sample in samples:  # two turns, and between them a special token that is not trained
        sample.tokens = [1, 2, base_ids[1], special_tokens(model)["<|im_start|>"], 3, 4]
        sample.response_length, sample.loss_mask = 5, [1, 1, 0, 1, 1]
    trainer, config = make_trainer(model, f"--loss-type sft_loss --save {tmp_path}/sft --save-hf {tmp_path}/export")
    trainer.train(0, shard_of(samples, config))
    trainer.save(0)
    assert end_tokens(tmp_path / "export") == [*base_ids]

    flags = f"--hf-checkpoint {model} --ref-load {tmp_path}/sft"
    assert f"Add --rollout-stop-token-ids {base_ids[1]}." in notices_of(flags)
    assert not notices_of(f"{flags} --rollout-stop-token-ids {base_ids[1]}")
    make_trainer(model, f"{flags} --save {tmp_path}/rl")[0].save(0)
    assert end_tokens(to_hf(tmp_path / "rl", tmp_path / "converted", model)) == [*base_ids]


@pytest.mark.parametrize(
    ("flags", "stops"), [("--rollout-stop <|im_end|>", True), ("--rollout-stop-token-ids 5", False)]
)
def test_an_export_stops_at_the_special_tokens_that_ended_its_rollouts(flags, stops, base_ids, model, tmp_path):
    make_trainer(model, f"{flags} --save {tmp_path}/saved --save-hf {tmp_path}/export")[0].save(0)
    assert end_tokens(tmp_path / "export") == ([*base_ids] if stops else base_ids[0])
