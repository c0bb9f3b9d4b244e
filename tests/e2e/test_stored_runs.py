"""What a release stored opens whole: each archive of tests/stored goes on as the run that wrote it did."""

import tarfile

import pytest
import torch

from slime.config import parse_config
from slime.rollout.data_source import RolloutDataSourceWithBuffer
from slime.rollout.state import GenerateState
from tests.models.test_conversion import tensors_in
from tests.observability.folders import remade
from tests.runs import ROOT, Run


@pytest.fixture(params=sorted((ROOT / "tests/stored").glob("*.tar.xz")), ids=lambda path: path.name)
def stored(request, tmp_path):
    """Three rounds, with a checkpoint after the second and an export after the third."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def resuming(stored):
    paths = f"--hf-checkpoint {stored}/model --prompt-data {stored}/prompts.jsonl --load {stored}/saved"
    return f"{(stored / 'flags.txt').read_text()} {paths}"


def test_the_checkpoint_and_a_dump_give_the_same_next_weights(stored, train):
    replay = f"--load-debug-rollout-data {stored}/{{rollout_id}}.pt --save {stored}/saved --save-hf {stored}/again"
    run = train(stored / "resumed", f"{resuming(stored)} {replay}")
    for key in "train/step", "train/kl_loss", "train/grad_norm", "train/draft_loss":
        assert run.series(key) == pytest.approx(Run(stored / "run", 0, "").series(key)[2:], rel=1e-3)
    for part in ".", "draft":
        found, expected = (tensors_in(stored / export / part) for export in ("again", "exported"))
        assert expected
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_the_cursor_gives_the_same_next_prompts(stored, monkeypatch):
    monkeypatch.setattr(type(GenerateState), "_instances", {})
    source = RolloutDataSourceWithBuffer(parse_config(resuming(stored).split(), gpu_count=0).flat())
    source.load(1)
    found = [(sample.index, sample.prompt) for group in source.get_samples(2) for sample in group]
    assert found == [(sample["index"], sample["prompt"]) for sample in Run(stored, 0, "").samples(2)]
    assert not source.remarks


def test_the_run_folder_gives_its_report(stored, capsys):
    report, run = remade(stored / "run"), Run(stored / "run", 0, "")
    assert "warning" not in capsys.readouterr().out
    shown = [float(value) for [value] in report.charts["Reward"].values()]
    assert shown == pytest.approx(run.series("rollout/raw_reward"), abs=1e-3)
    assert len(report.charts["host memory"]) == 3
    for words in "Finished", "3 of 3 rounds", "Round 2, the latest":
        assert words in report.text
