"""What a release stored opens whole: each archive of tests/stored goes on as the run that wrote it did."""

import json
import tarfile

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed import checkpoint

from slime.config import parse_config
from slime.rollout.data_source import RolloutDataSourceWithBuffer
from slime.rollout.sglang_rollout import GenerateState
from tests.observability.folders import Report
from tests.runs import ROOT, Run
from tests.stored.interface import call


@pytest.fixture(params=sorted((ROOT / "tests/stored").glob("*.tar.xz")), ids=lambda path: path.name)
def stored(request, tmp_path):
    """Three rounds, with a checkpoint after the second and an export after the third."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def resuming(stored):
    flags = (stored / "flags.txt").read_text().replace("prompts.jsonl", f"{stored}/prompts.jsonl")
    return f"{flags} --hf-checkpoint {stored}/model --load {stored}/saved"


def tensors_in(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def converted(saved, origin, output):
    flags = f"--input-dir {saved} --origin-hf-dir {origin} --output-dir {output}"
    if any(saved.glob("*/lora.json")):
        flags += f" --base-dir {origin}"
    assert call("slime", f"convert-torch-dist-to-hf {flags}")[0] == 0
    return tensors_in(output)


def distance(first, second):
    assert first.keys() == second.keys()
    return torch.cat([(first[name].float() - second[name].float()).flatten() for name in first]).norm()


def second_moments(folder):
    entries = checkpoint.FileSystemReader(folder).read_metadata().state_dict_metadata
    names = [name for name in entries if name.startswith("optimizer.state.exp_avg_sq.") and ".draft." not in name]
    moments = {name: torch.empty(entries[name].size) for name in names}
    checkpoint.load(moments, checkpoint_id=folder, no_dist=True)
    return moments


def assert_the_optimizer_went_on(saved, beta2):
    """Adam's second moment shrinks by at most beta2 a step, however the gradients were rounded."""
    folders = saved / "iter_0000001", saved / "iter_0000002"
    old_steps, new_steps = (json.loads((each / "slime.json").read_text())["optimizer_steps"] for each in folders)
    assert new_steps == old_steps * 3 // 2
    old, new = map(second_moments, folders)
    assert old
    for name in old:
        assert (new[name] >= 0.999 * beta2 ** (new_steps - old_steps) * old[name]).all(), name


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_checkpoint_and_a_dump_give_the_same_next_weights(stored, train, request):
    if {"--prompt-weights", "--lora-rank"} & set(resuming(stored).split()) and not request.config.getoption("--slow"):
        pytest.skip("needs --slow")
    flags, original = resuming(stored), Run(stored / "run", 0, "")
    before = {
        ".": converted(stored / "saved", stored / "model", stored / "before"),
        "draft": tensors_in(stored / "saved/iter_0000001/draft"),
    }
    replay = f"--load-debug-rollout-data {stored}/{{rollout_id}}.pt --save {stored}/saved --save-hf {stored}/again"
    run = train(stored / "resumed", f"{flags} {replay}")
    # bfloat16 rounds differently on another CPU or with another kernel.
    is_bf16, keys = "--bf16" in flags, ["train/kl_loss", "train/grad_norm", "train/draft_loss"]
    if (stored / "saved/critic").exists():
        keys += ["train/critic-value_loss", "train/critic-grad_norm", "rollout/values"]
    for key in "train/step", *keys:
        series = original.series(key)
        assert series
        rel = 0.03 if is_bf16 and key != "train/step" else 1e-3
        assert run.series(key) == pytest.approx(series[len(series) * 2 // 3 :], rel=rel), key
    for part in ".", "draft":
        found, expected = (tensors_in(stored / export / part) for export in ("again", "exported"))
        assert expected
        assert distance(found, expected) < 0.1 * distance(before[part], expected)
        torch.testing.assert_close(found, expected, atol=0.05 if is_bf16 else 1e-4, rtol=0)
    beta2 = json.loads((stored / "run/config.json").read_text())["adam_beta2"]
    for tracker in stored.glob("saved/**/latest_checkpointed_iteration.txt"):  # the actor's and the critic's
        assert_the_optimizer_went_on(tracker.parent, beta2)
    logged = [{name for record in each.records("metrics.jsonl") for name in record} for each in (original, run)]
    assert {name for name in logged[0] if name.startswith("train/")} <= logged[1]


def test_the_export_is_a_model_that_converts_there_and_back(stored):
    exported, expected = stored / "exported", tensors_in(stored / "exported")
    dtype = "--bf16" if "--bf16" in resuming(stored) else "--fp32"
    assert call("slime", f"convert-hf-to-torch-dist --hf-checkpoint {exported} --save {stored}/dist {dtype}")[0] == 0
    assert expected
    torch.testing.assert_close(converted(stored / "dist", exported, stored / "back"), expected, atol=0, rtol=0)


def test_the_cursor_gives_the_same_next_prompts(stored, monkeypatch):
    monkeypatch.setattr(type(GenerateState), "_instances", {})
    source = RolloutDataSourceWithBuffer(parse_config(resuming(stored).split(), gpu_count=0).flat())
    source.remarks.clear()  # such as the shares of a mix
    source.load(1)
    found = [(sample.index, sample.prompt) for group in source.get_samples(2) for sample in group]
    assert found == [(sample["index"], sample["prompt"]) for sample in Run(stored, 0, "").samples(2)]
    assert not source.remarks


def test_the_run_folder_gives_its_flags(stored):
    if not (stored / "run/run.yaml").exists():
        pytest.skip("is older than run.yaml")
    found = parse_config(["--config", f"{stored}/run/run.yaml", "--run-dir", "run"], gpu_count=0).shown()
    then = json.loads((stored / "run/config.json").read_text())
    names = then.keys() & found.keys()
    assert "prompt_data" in names and not [name for name in names if found[name] != then[name]]


def test_the_run_folder_gives_its_report(stored):
    code, output = call("slime", f"report {stored}/run")
    assert code == 0
    assert "warning" not in output
    report, run = Report(stored / "run"), Run(stored / "run", 0, "")
    shown = [float(value) for [value] in report.charts["Reward"].values()]
    assert shown == pytest.approx(run.series("rollout/raw_reward"), abs=1e-3)
    assert len(report.charts["host memory"]) == 3
    for words in "Finished", "3 of 3 rounds", "Round 2, the latest":
        assert words in report.text
