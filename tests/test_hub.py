import json

import pytest
from huggingface_hub import constants

from slime.checkpoint.draft_source import named_draft_folder
from slime.checkpoint.hub import BESIDE_WEIGHTS, model_folder
from slime.core.errors import UsageError
from tests.mock_hub import mock_hub

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
FILES = {
    "config.json": json.dumps({"auto_map": {"AutoConfig": "other/model--configuration.Config"}}),
    "tokenizer_config.json": json.dumps({"auto_map": {"AutoTokenizer": ["tokenization_own.Tokenizer", None]}}),
    "tokenization_own.py": "from .splitting import split\nfrom . import tables\nFILES = {'vocab': 'words.tiktoken'}",
    "splitting.py": "from .tokenization_own import FILES",
    "tables.py": "TABLES = {}",
    "words.tiktoken": "words",
    "tokenizer.json": "{}",
    "chat_template.jinja": "chat",
    "additional_chat_templates/tool_use.jinja": "tools",
    "model.safetensors.index.json": json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}),
} | {name: name for name in SHARDS}


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def fetch(*patterns):
    return files_in(model_folder("owner/model", "--hf-checkpoint", *patterns))


@pytest.fixture(params=["mirror", "hub"])
def hub(request, tmp_path, monkeypatch):
    for name, text in (FILES | {"README.md": "unused", "onnx/config.json": "unused"}).items():
        (tmp_path / "repo" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "repo" / name).write_text(text)
    with mock_hub(tmp_path / "repo", tmp_path / "cache", monkeypatch, is_mirror=request.param == "mirror") as hub:
        yield hub


def test_only_the_files_that_are_asked_for_arrive(hub, capsys):
    assert fetch(("config.json",)).keys() == {"config.json"}
    assert fetch(BESIDE_WEIGHTS).keys() == FILES.keys() - SHARDS
    assert fetch() == FILES
    assert fetch() == FILES
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("weights", ["model.safetensors", "pytorch_model.bin"])
def test_a_draft_arrives(hub, weights):
    for name in FILES.keys() - {"config.json"}:
        (hub.folder / name).unlink()
    (hub.folder / weights).write_text("draft")
    assert files_in(named_draft_folder("owner/model", "--draft")).keys() == {"config.json", weights}


@pytest.mark.parametrize("failure", [403, 503, "hang up"])
def test_a_failed_request_is_not_an_absent_file(hub, failure, monkeypatch):
    hub.failures["chat_template.jinja"] = failure
    with pytest.raises(UsageError, match=r"does not give it: chat_template\.jinja"):
        fetch()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UsageError, match="the cache lacks weights"):  # what is there does not pass for the model
        fetch()


def test_an_absent_shard_is_named(hub):
    (hub.folder / SHARDS[1]).unlink()
    with pytest.raises(UsageError, match=f"{SHARDS[1]}.*404"):
        fetch()
    hub.failures["*"] = 503
    with pytest.raises(UsageError, match=r"the cache lacks weights.*503"):
        fetch()


def test_the_cache_serves_without_the_hub(hub, monkeypatch, capsys):
    fetch()
    hub.failures["*"] = 503
    assert fetch() == FILES
    hub.shutdown()
    hub.server_close()
    assert fetch() == FILES
    assert capsys.readouterr().err.count("warning: Using the cached files of owner/model") == 2
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch() == FILES
    assert "warning" not in capsys.readouterr().err


def test_an_unknown_model_is_refused(hub):
    with pytest.raises(UsageError, match=r"--ref-load owner/other is not a folder.*404"):
        model_folder("owner/other", "--ref-load")
