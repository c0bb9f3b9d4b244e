"""--keep-checkpoints on what real trainers have saved, and the estimate of its size."""

import shutil

import pytest
import torch

from slime.checkpoint import retention
from slime.checkpoint.folder import set_latest_iteration
from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.checkpoint.sources import find_sources
from slime.config import parse_config
from slime.config.cadence import Cadence
from slime.data.versioned_files import save_versioned
from tests.training.harness import FLAGS, make_trainer
from tests.training.ranks import on_trainers

PPO = "--advantage-estimator ppo"


def folders(root):
    return f"--load {root}/saved --save {root}/saved --save-hf {root}/hf/{{rollout_id}} {PPO}"


def save_five_rounds(root):
    trainer, _ = make_trainer(root / "model", folders(root))
    for number in range(5):
        save_versioned(root / f"saved/rollout/global_dataset_state_dict_{number}.pt", {})
        trainer.save(number)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    root = tmp_path_factory.mktemp("retention")
    make_random_checkpoint("tiny", root / "model", num_hidden_layers=1)
    on_trainers(1, save_five_rounds, root)
    return root


@pytest.fixture
def root(template, tmp_path):
    return shutil.copytree(template, tmp_path / "copy")


def resumed(root, flags=""):
    config = parse_config(f"{FLAGS} --hf-checkpoint {root}/model {folders(root)} {flags}".split(), gpu_count=0)
    return config, find_sources(config)


def rounds_in(root):
    """Of the checkpoints, the critics, the cursors and the exports."""
    patterns = "saved/iter_*", "saved/critic/iter_*", "saved/rollout/*", "hf/*"
    return ["".join(sorted(path.stem[-1] for path in root.glob(pattern))) for pattern in patterns]


def test_old_rounds_go_with_all_that_belongs_to_them_but_only_when_asked(root):
    retention.remove_old_checkpoints(*resumed(root))
    assert rounds_in(root) == ["01234"] * 4
    assert not retention.remove_old_checkpoints(*resumed(root, "--keep-checkpoints 2"))
    assert rounds_in(root) == ["34"] * 4


def test_what_others_wrote_and_what_the_run_reads_stays(root):
    (root / "saved/iter_0000000/slime.json").unlink()
    (root / "hf/2/notes.md").write_text("mine")
    torch.save({"sample_offset": 1}, root / "saved/rollout/global_dataset_state_dict_2.pt")
    reference = f"--kl-coef 0.1 --ref-load {root}/saved --ref-ckpt-step 1"
    retention.remove_old_checkpoints(*resumed(root, f"--keep-checkpoints 1 {reference}"))
    assert rounds_in(root) == ["014", "014", "0124", "0124"]
    assert [path.name for path in (root / "hf/2").iterdir()] == ["notes.md"]


def test_nothing_goes_until_the_newest_is_exported_and_later_rounds_do_not_count(root):
    shutil.rmtree(root / "hf/4")
    config, sources = resumed(root, "--keep-checkpoints 1")
    assert retention.missing_export(config, sources) == root / "hf/4"
    retention.remove_old_checkpoints(config, sources)
    assert rounds_in(root) == [*["01234"] * 3, "0123"]
    set_latest_iteration(root / "saved", 2)
    assert retention.missing_export(*resumed(root)) is None
    retention.remove_old_checkpoints(config, sources)
    assert rounds_in(root) == [*["234"] * 3, "23"]


def test_a_removal_that_fails_midway_warns_and_is_finished_by_the_next(root, monkeypatch):
    def refuse(folder):
        raise PermissionError("planted")

    config, sources = resumed(root, "--keep-checkpoints 1")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", refuse)
        assert "planted" in retention.remove_old_checkpoints(config, sources)[0]
    retention.remove_old_checkpoints(config, sources)
    assert rounds_in(root) == ["4"] * 4


def test_the_warning_comes_when_the_disk_is_smaller_than_what_the_saves_really_take(root, monkeypatch):
    files = [*root.glob("saved/**/iter_0000004/*"), *root.glob("hf/4/*")]
    one_save, usage = sum(path.stat().st_size for path in files), shutil.disk_usage(root)
    config, sources = resumed(root, "--num-rollout 25 --save-interval 2")  # 11 more saves

    def warns(config, saves):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=saves * one_save))
        return bool(retention.disk_warnings(Cadence(config, 5, 100), sources))

    assert warns(config, 9) and not warns(config, 12)
    assert not warns(config.updated(keep_checkpoints=5), 1.2)
