"""A sync of the draft reaches all of it, and nothing of the target."""

import pytest
import torch

from slime.checkpoint.draft_folder import common_tokens, write_blank_draft
from slime.core.errors import RunError
from slime.engines.client import CACHES, WEIGHTS
from slime.engines.spec import EngineSpec, Speculation
from slime.models import load_spec
from slime.models.eagle3 import aux_layers, new_draft_config
from slime.speculative.eagle3 import Eagle3Draft
from slime.weight_sync import control
from slime.weight_sync.colocated import WeightSender
from tests.engines.drafts import sglang_without_kernels
from tests.engines.harness import load_model, needs_sglang, source_of, started
from tests.training.harness import join_alone
from tests.training.syncing import separate

ON_SGLANG = [pytest.mark.slow, needs_sglang]


def make_drafts(model, size, folder):
    """Writes a blank one and a random one. Returns the weights of the second."""
    spec, target = load_spec(model), load_model(model)
    write_blank_draft(folder / "blank", new_draft_config(spec, size), common_tokens(model, size) if size else None)
    draft = Eagle3Draft(folder / "blank", spec, torch.float32, 8)
    draft.initialize(target.model.norm.weight, target.lm_head.weight, seed=0)
    draft.save(folder / "random")
    return {name: weight.data for name, weight in draft.weights.items()}


@pytest.mark.parametrize(
    ("kind", "preset", "size"),
    [
        ("embedded", "tiny-moe", None),
        pytest.param("embedded", "tiny", 300, marks=pytest.mark.slow),
        pytest.param("sglang", "tiny", 300, marks=ON_SGLANG),
        pytest.param("sglang", "tiny-moe", None, marks=ON_SGLANG),
    ],
)
def test_a_sent_draft_equals_a_loaded_one_and_the_target_stays(kind, preset, size, presets, tmp_path):
    model, variables = presets[preset], sglang_without_kernels(tmp_path) if kind == "sglang" else {}
    weights = make_drafts(model, size, tmp_path)
    with started(EngineSpec(kind, model, speculation=Speculation(tmp_path / "random")), tmp_path, variables) as server:
        loaded = server.client.audit_draft()
    with started(EngineSpec(kind, model, speculation=Speculation(tmp_path / "blank")), tmp_path, variables) as server:
        client, before = server.client, server.checksums()
        assert client.audit_draft() != loaded
        shapes = {
            "embed_tokens.weight": (500, 64),
            "layers.1.mlp.up_proj.weight": (96, 64),
            "lm_head.weight": (500, 64),
        }
        for name, shape in shapes.items():
            with pytest.raises(RunError, match=f"no tensor named {name}|{name} is sent as"):
                WeightSender(source_of(weights | {name: torch.ones(shape)}), "draft").send(client, 1)
        WeightSender(source_of(weights, 1 << 14), "draft").send(client, 1)
        assert control.get_ready(client, "draft")[0]["loader"] == "direct"
        changed = {name for name, value in server.checksums().items() if value != before[name]}
        assert all(name.startswith("draft.") and "embed" not in name for name in changed)
        assert any("lm_head" in name for name in changed) == bool(size)
        assert client.audit_draft() == loaded
        client.release()
        client.resume(WEIGHTS)
        client.resume(CACHES)
        assert client.audit_draft() == loaded
    if kind == "sglang":
        assert (tmp_path / "aux_layers").read_text() == str(aux_layers({}, load_spec(model).num_layers))


@pytest.mark.slow
@needs_sglang
def test_a_broadcast_reaches_each_rank_of_sglangs_draft(tiny_model, tmp_path):
    join_alone("cpu")
    weights, variables = make_drafts(tiny_model, 300, tmp_path), sglang_without_kernels(tmp_path)
    spec = EngineSpec("sglang", tiny_model, speculation=Speculation(tmp_path / "blank"), tp_size=2)
    with started(spec, tmp_path, variables) as server:
        before = server.client.audit_draft()["fingerprints"]
        separate(source_of(weights), [server.process.address], role="draft")(1)  # which verifies each shard
        changed = {name for name, value in server.client.audit_draft()["fingerprints"].items() if value != before[name]}
        assert changed == {name for name in before if ".weight" in name}
