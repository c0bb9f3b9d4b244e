"""Each reader gets a file whose pickle would make a marker, if it were loaded as pickles usually are."""

import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
import zipfile
from dataclasses import replace

import pytest
import torch

from slime.checkpoint.draft_check import check_draft
from slime.checkpoint.torch_dist import TensorSlice, write_index, write_slices
from slime.checkpoint.torch_dist_index import TorchDistIndex
from slime.checkpoint.torch_dist_reader import read_slices
from slime.commands import convert_hf_to_torch_dist, convert_torch_dist_to_hf
from slime.config import parse_config
from slime.config.sections import DataConfig
from slime.core.errors import UsageError
from slime.data.cursor import PromptCursor
from slime.engines.sglang.options import sglang_environment, sglang_options
from slime.engines.spec import EngineSpec, Speculation
from slime.models import load_spec
from slime.rollout.dumps import load_dump
from slime.rollout.runner import RolloutRunner
from slime.speculative.eagle3 import Eagle3Draft
from tests.engines.harness import needs_sglang
from tests.runs import TASK, environment


@pytest.fixture
def trap(tmp_path):
    marker = tmp_path / "marker"

    class MakesMarker:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    pickle.loads(pickle.dumps(MakesMarker()))
    marker.rmdir()  # so the trap works
    yield MakesMarker()
    assert not marker.exists()


def test_the_index_of_a_checkpoint(trap, tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(trap))
    with pytest.raises(UsageError, match="Cannot read"):
        TorchDistIndex(tmp_path)


def test_a_tensor_of_a_checkpoint(trap, tmp_path):
    item, path = TensorSlice("weight", (4,), (0,), torch.zeros(4)), tmp_path / "__0_0.distcp"
    [record] = write_slices(path, [item])
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(trap))
    write_index(tmp_path, [replace(record, place=replace(record.place, length=path.stat().st_size))])
    with pytest.raises(UsageError, match=f"Cannot read {path}"):
        read_slices(TorchDistIndex(tmp_path), [item])


def test_the_other_pickles_of_a_checkpoint(trap, tiny_model, tmp_path):
    root, output = tmp_path / "dist", tmp_path / "out"
    convert_hf_to_torch_dist.main(f"--hf-checkpoint {tiny_model} --save {root}".split())
    for name in "common.pt", "__0_objects.distcp":
        assert (root / "release" / name).is_file()
        torch.save(trap, root / "release" / name)
    convert_torch_dist_to_hf.main(f"--input-dir {root} --output-dir {output} --origin-hf-dir {tiny_model}".split())
    assert list(output.glob("*.safetensors"))


def test_a_model_without_safetensors(trap, tiny_model, tmp_path):
    shutil.copy(tiny_model / "config.json", tmp_path)
    torch.save(trap, tmp_path / "pytorch_model.bin")
    with pytest.raises(UsageError, match="save them as safetensors"):
        convert_hf_to_torch_dist.main(f"--hf-checkpoint {tmp_path} --save {tmp_path / 'dist'}".split())


def test_a_draft(trap, tiny_model, tiny_draft, tmp_path):
    shutil.copy(tiny_draft / "config.json", tmp_path)
    torch.save({"fc.weight": trap}, tmp_path / "pytorch_model.bin")
    spec = load_spec(tiny_model)
    with pytest.raises(UsageError, match=r"Cannot read .*pytorch_model\.bin"):
        check_draft(tmp_path, spec)
    with pytest.raises((UsageError, pickle.UnpicklingError)):
        Eagle3Draft(tmp_path, spec, torch.float32, 16)


@pytest.mark.slow
@needs_sglang
def test_a_stray_file_that_sglang_would_take_for_part_of_a_draft(trap, tiny_model, tmp_path):
    with tarfile.open(path := tmp_path / "extra.bin", "w", format=tarfile.PAX_FORMAT) as archive:
        member = tarfile.TarInfo("storages")
        member.size = len(content := pickle.dumps(trap))
        archive.addfile(member, io.BytesIO(content))
    code = f"""from slime.engines.sglang.server import apply_workarounds
apply_workarounds()
from sglang.srt.model_loader.weight_utils import pt_weights_iterator
list(pt_weights_iterator([{str(path)!r}]))"""
    variables = sglang_environment(EngineSpec("sglang", tiny_model, speculation=Speculation(tmp_path)), "127.0.0.1")
    done = subprocess.run([sys.executable, "-c", code], env=environment(**variables), capture_output=True, text=True)
    assert "legacy .tar format" in done.stderr.splitlines()[-1]


def test_a_models_own_code_runs_only_with_the_flag(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    shutil.copy(tiny_model / "tokenizer.json", tmp_path)
    (tmp_path / "own.py").write_text(
        f"open({str(tmp_path / 'marker')!r}, 'w').close()\n"
        "from transformers import PreTrainedTokenizerFast\nclass Own(PreTrainedTokenizerFast): pass\n"
    )
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    flags = f"{TASK} --colocate --rollout-batch-size 1 --num-rollout 1".split()
    with pytest.raises(UsageError, match="add --trust-remote-code"):
        RolloutRunner(parse_config(flags, 0), tmp_path, 512)
    assert not (tmp_path / "marker").exists()
    RolloutRunner(parse_config([*flags, "--trust-remote-code"], 0), tmp_path, 512).close()
    assert (tmp_path / "marker").exists()
    assert "trust_remote_code" not in sglang_options(EngineSpec("sglang", tmp_path))
    assert "trust_remote_code" in sglang_options(EngineSpec("sglang", tmp_path, trusts_remote_code=True))


def test_a_cursor(trap, tmp_path):
    cursor = PromptCursor([], DataConfig())
    cursor.save(str(tmp_path), 0, cursor.position, {})
    [path] = tmp_path.glob("rollout/*.pt")
    torch.save(torch.load(path, weights_only=True) | {"metadata": trap}, path)
    with pytest.raises(UsageError, match="would run code"):
        cursor.load(str(tmp_path), 0)


def test_a_dump(trap, tmp_path):
    torch.save({"samples": [trap]}, tmp_path / "0.pt")
    with pytest.raises(UsageError, match="would run code"):
        load_dump(tmp_path / "0.pt")
