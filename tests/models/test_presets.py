import json
import subprocess
from pathlib import Path

import pytest

from slime.config import parse_config
from slime.core.errors import UsageError
from slime.models.flags import checked_spec, spec_from_flags
from slime.models.presets import PRESETS
from slime.models.registry import spec_of
from tools.write_model_scripts import script

SCRIPTS = Path(__file__).parents[2] / "scripts" / "models"
NAMES = sorted(path.stem for path in SCRIPTS.glob("*.sh"))
OTHER_FILE_NAMES = {
    "deepseek-v3": "deepseek-r1",
    "glm4.7-30B-A3B": "glm-4.7-flash",
    "kimi-k2": "kimi-k2-instruct",
    "mimo-7B-rl": "mimo-7b-base",
    "moonlight": "moonlight-16b-a3b",
}


def flags_of(name):
    command = ["bash", "-euc", 'source "$0"; printf "%s\\n" "${MODEL_ARGS[@]}"', SCRIPTS / f"{name}.sh"]
    words = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.splitlines()
    return parse_config([*words, "--rollout-batch-size", "1"], gpu_count=0).model


def folder_of(name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PRESETS[name]))
    return tmp_path


def test_each_real_preset_has_a_script():
    assert sorted(name for name in PRESETS if not name.startswith("tiny")) == NAMES


@pytest.mark.parametrize("name", NAMES)
def test_a_script_describes_its_preset(name, tmp_path):
    flags = flags_of(name)
    spec = checked_spec(flags, folder_of(name, tmp_path))
    assert (SCRIPTS / f"{name}.sh").read_text() == script(name), "Run tools/write_model_scripts.py."
    if spec.is_recurrent:
        with pytest.raises(UsageError, match="Give --hf-checkpoint"):
            spec_from_flags(flags)
    elif spec.vision:  # no flag describes the tower
        assert spec_from_flags(flags).parameter_count == spec.parameter_count
    elif name in ("kimi-k2", "minimax-m2", "glm4-9B", "glm4-32B"):  # no flag gives their YaRN betas, norms or files
        assert spec_from_flags(flags).parameter_count == pytest.approx(spec.parameter_count, rel=1e-5)
    else:
        assert spec_from_flags(flags) == spec


def test_presets_are_the_published_models(shared):
    published = {path.stem.lower(): path for path in (shared / "data/configs").glob("*.json")}
    for name, file in OTHER_FILE_NAMES.items():
        published[name.lower()] = published[file]
    names = [name for name in NAMES if name.lower() in published]
    assert names
    for name in names:
        assert spec_of(PRESETS[name], name) == spec_of(json.loads(published[name.lower()].read_text()), name)


def test_another_models_script_is_refused(tmp_path):
    with pytest.raises(UsageError, match="--hidden-size"):
        checked_spec(flags_of("qwen3-1.7B"), folder_of("qwen3-0.6B", tmp_path))
