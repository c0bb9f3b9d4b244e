import os
import shlex
import subprocess

import pytest

from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.config.hardware import gpu_sizes
from tests.runs import ROOT, run_script
from tests.training.harness import join_alone


@pytest.fixture(scope="session", autouse=True)
def needs_a_gpu():
    if not gpu_sizes():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def process_group():
    join_alone("cuda:0")


@pytest.fixture
def compiled_kernels(tmp_path, monkeypatch):
    """A function that names the Triton kernels that this test's processes have launched."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    return lambda: {path.stem for path in tmp_path.glob("triton/*/*.cubin")}


@pytest.fixture(scope="session")
def qwen3(tmp_path_factory):
    """A random Qwen3-0.6B in hf/, converted in torch_dist/, with its draft in draft/. `flags` name the first two."""
    folder = tmp_path_factory.mktemp("qwen3")
    make_random_checkpoint("qwen3-0.6B", folder / "hf", eagle3_draft=folder / "draft")
    script = f'source {shlex.quote(str(ROOT))}/scripts/models/qwen3-0.6B.sh; echo "${{MODEL_ARGS[@]}}"'
    shape = f"{subprocess.check_output(['bash', '-c', script], text=True)} --hf-checkpoint {folder}/hf"
    converted = run_script("tools/convert_hf_to_torch_dist.py", f"{shape} --save {folder}/torch_dist")
    assert converted.returncode == 0, converted.stderr
    # For an installation of SGLang that lacks some kernels, such as "--sglang-attention-backend triton".
    extra = os.environ.get("SLIME_TEST_FLAGS", "")
    return folder, f"{shape} --ref-load {folder}/torch_dist --colocate --actor-num-gpus-per-node 1 {extra}"
