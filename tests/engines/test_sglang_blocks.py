"""SGLang reads `config.json` with code of its own for each family, and has to arrive at the trainer's model."""

import itertools
import json
import subprocess
import sys

import pytest
import torch

from slime.layers import LatentAttention, MoE
from slime.layers.kernels.rope import inverse_frequencies
from slime.models import load_spec, model_families
from slime.models.hf_config import read_hf_config, text_config, with_text_keys
from slime.models.presets import presets
from slime.models.registry import transformers_config
from tests.engines.harness import needs_sglang
from tests.runs import ROOT, environment

pytestmark = [pytest.mark.slow, needs_sglang]
SCALINGS = {"plain": {}, "yarn": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}}
CASES = list(itertools.product(model_families(), SCALINGS, ["rope_scaling", "resaved"]))


def write_config(folder, family, scaling, form):
    tiny = {"architectures": [model_families()[family].architecture]} | presets()[f"tiny-{family}"]
    own = text_config(tiny).get("rope_scaling") or {}
    rope = (own if "mrope_section" in own else {}) | SCALINGS[scaling]
    config = with_text_keys(tiny, {"rope_scaling": rope or None, "rope_theta": 5e5, "num_hidden_layers": 2})
    folder.mkdir()
    if form == "resaved":  # as by a fine-tuning tool, with the key that slime asks to put back
        transformers_config(config).save_pretrained(folder)
        kept = {key: value for key, value in text_config(config).items() if key == "full_attention_interval"}
        config = with_text_keys(read_hf_config(folder) | {"model_type": family}, kept)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("configs")
    made = {case: write_config(root / "-".join(case), *case) for case in CASES}
    variables = environment(SGLANG_USE_CPU_ENGINE="1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    subprocess.run(
        [sys.executable, "-m", "tests.engines.sglang_blocks", *made.values()], cwd=ROOT, env=variables, check=True
    )
    return made


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_it_builds_the_trainers_model_and_takes_all_of_its_tensors(case, folders):
    spec, found = load_spec(folders[case]), torch.load(folders[case] / "sglang.pt")
    assert isinstance(found, dict), found
    assert not spec.sglang_obstacle
    assert not found["unread"]
    attention = spec.last_attention_layer.attention
    angles = torch.arange(64)[:, None] * inverse_frequencies(rope := attention.rope)
    expected = torch.cat([angles.cos(), angles.sin()], 1) * rope.amplitude
    torch.testing.assert_close(found["cos_sin"], expected, atol=1e-4, rtol=0)
    assert found["interleaved"] == rope.interleaved
    scale = attention.softmax_scale if isinstance(attention, LatentAttention) else attention.head_dim**-0.5
    assert found["softmax_scales"] == pytest.approx([scale] * max(len(found["softmax_scales"]), 1))
    # A router records its experts under this number, and without one in every layer.
    assert found["routed_layers"] == [number for number, layer in enumerate(spec.layers) if isinstance(layer.mlp, MoE)]
