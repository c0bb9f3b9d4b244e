import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from slime.checkpoint.draft_check import check_draft
from slime.core.errors import UsageError
from slime.layers import LMHead
from slime.layers.inference import Linear
from slime.models import load_spec
from slime.models.presets import PRESETS
from slime.models.registry import spec_of
from slime.speculative.eagle3 import Eagle3Draft


@pytest.fixture
def target(tiny_model):
    return load_spec(tiny_model)


@pytest.fixture
def edited(tiny_draft, tmp_path):
    def edit(tensors=None, file="model.safetensors", **config):
        stored = load_file(tiny_draft / "model.safetensors") | (tensors or {})
        save = save_file if file.endswith("safetensors") else torch.save
        save({name: tensor for name, tensor in stored.items() if tensor is not None}, tmp_path / file)
        (tmp_path / "config.json").write_text(json.dumps(json.loads((tiny_draft / "config.json").read_text()) | config))
        return tmp_path

    return edit


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_a_good_draft(edited, tiny_draft, target, file):
    own = sum(each.numel() for each in load_file(tiny_draft / "model.safetensors").values() if each.is_floating_point())
    draft = check_draft(edited(file=file), target)
    assert (draft.parameter_count, draft.cache_size(1)) == (own, 2 * 64)
    assert (draft.draft_vocab_size, draft.borrowed_embeddings) == (250, 1)


def test_a_draft_that_borrows_the_head(edited, target):
    folder = edited({"lm_head.weight": None, "d2t": None}, draft_vocab_size=None)
    assert check_draft(folder, target).draft_vocab_size == 500
    head = Linear(500, 64)
    draft = Eagle3Draft(folder, target, torch.float32, 16)
    draft.borrow(Linear(500, 64), head)
    assert draft.lm_head is head
    assert draft.hot_token_id.tolist() == list(range(500))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": 128}, "hidden_size 64, the model 128"),
        ({"vocab_size": 600}, "vocab_size 500, the model 600"),
        ({"num_hidden_layers": 6}, r"layers \[2, 3, 3\]"),
    ],
)
def test_a_draft_for_another_model(tiny_draft, target, change, message):
    with pytest.raises(UsageError, match=message):
        check_draft(tiny_draft, spec_of(PRESETS["tiny"] | change, "config.json"))


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"d2t": None}, "has no d2t"),
        ({"d2t": torch.full((250,), 251)}, "token 249 to 500"),
        ({"d2t": torch.full((250,), -1)}, "token 0 to -1"),
        ({"d2t": torch.zeros(9, dtype=torch.int64)}, "not 250 integers"),
        ({"d2t": torch.zeros(250)}, "not 250 integers"),
        ({"d2t": -torch.arange(250)}, "several draft tokens"),
        ({"midlayer.hidden_norm.weight": None}, "lacks the weight layers.0.hidden_norm"),
        ({"fc.weight": torch.zeros(64, 128)}, r"fc.weight is \[64, 128\]"),
    ],
)
def test_bad_tensors(edited, target, tensors, message, file):
    with pytest.raises(UsageError, match=message):
        check_draft(edited(tensors, file), target)


def test_a_tied_head_with_a_vocabulary_of_its_own(edited, target):
    with pytest.raises(UsageError, match="tie_word_embeddings"):
        check_draft(edited(tie_word_embeddings=True), target)


def test_missing_and_damaged_files(tiny_model, tiny_draft, target, tmp_path):
    with pytest.raises(UsageError, match="is no Eagle3 draft"):
        check_draft(tiny_model, target)
    with pytest.raises(UsageError, match=r"has no config\.json"):
        check_draft(tmp_path, target)
    shutil.copy(tiny_draft / "config.json", tmp_path)
    with pytest.raises(UsageError, match=r"has no model\.safetensors"):
        check_draft(tmp_path, target)
    for name in "pytorch_model.bin", "model.safetensors":
        (tmp_path / name).write_bytes((tiny_draft / "model.safetensors").read_bytes()[:5000])
        with pytest.raises(UsageError, match=f"Cannot read .*{name}"):
            check_draft(tmp_path, target)


def test_the_embedded_engine_refuses_a_variant(edited, target):
    with pytest.raises(UsageError, match="fc_norm"):
        Eagle3Draft(edited(fc_norm=True), target, torch.float32, 16)


def test_a_tied_head_is_refused_where_the_targets_is_not(edited, target):
    folder = edited({"lm_head.weight": None, "d2t": None}, draft_vocab_size=None, tie_word_embeddings=True)
    with pytest.raises(UsageError, match="the embedding as its head"):
        Eagle3Draft(folder, replace(target, head=LMHead(is_tied=False)), torch.float32, 16)


def test_a_draft_has_the_same_layer_whatever_its_model_type(edited, target):
    draft = Eagle3Draft(edited(model_type="qwen3"), target, torch.float32, 16)
    assert dict(draft.named_parameters()).keys() == draft.weights.keys()


def test_the_check_does_not_import_torch(tiny_model, tiny_draft):
    code = f"""
import sys
from pathlib import Path
from slime.models import load_spec
from slime.checkpoint.draft_check import check_draft
check_draft(Path("{tiny_draft}"), load_spec(Path("{tiny_model}")))
print("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60) == "False\n"
