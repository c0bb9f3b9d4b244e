import json
import math
import re
import time

import pytest

from slime.commands.report import main
from slime.core.errors import RunError, UsageError
from slime.core.sample import Sample
from slime.memory.snapshot import Violation
from slime.observability.samples import SampleFile, pick_extremes, read_samples
from slime.report.live import LiveReport
from slime.report.page import Page
from tests.observability.folders import HOSTILE, SPELT_OUT, Report, Writer, remade
from tests.runs import run_script

LEAK = Violation("leak", "trainer-0", "train", "trainer-0 grows.")


def test_curves_and_headlines_have_the_logged_values(tmp_path):
    run = Writer(tmp_path)
    run.evaluate(0, 0.2)
    for index in range(10):
        steps = [{"train/draft_loss": index}, {"train/draft_loss": index + 1, "train/draft_accuracy": 0.5}]
        run.round(index, reward=index / 10, steps=steps, score={0: 0.3, 9: 0.8}.get(index))
    report = remade(tmp_path)
    assert report.charts["Reward"]["round 3"] == ["0.300"]
    assert report.charts["Draft loss"]["round 3"] == ["3.50"]
    assert report.charts["Draft accuracy"]["round 3"] == ["0.500"]
    assert report.charts["Evaluation"] == {"the start": ["0.200"], "round 0": ["0.300"], "round 9": ["0.800"]}
    assert "10 of 10 rounds Reward 0.700 from 0.200 Eval: math 0.800 from 0.200" in report.text
    assert "Memory guard Clear in 21 snapshots" in report.text
    assert "The folder has no samples" in report.text


def test_a_rare_phase_is_spread_over_the_rounds_and_async_counts_only_the_wait(tmp_path):
    run = Writer(tmp_path)
    run.round(0, rollout_wait=1, step=8)
    run.round(1, rollout_wait=1, save_model=2, step=12)
    report = remade(tmp_path)
    assert "wait for rollout 1.00 s 10% train 6.00 s 60% switch 1.00 s 10% save 1.00 s 10% other 1.00" in report.text
    assert report.charts["Seconds"]["round 0"] == ["1.00 s", "6.00 s", "1.00 s", "0 s"]


def test_the_fullest_of_many_gpus_stands_against_plan_and_limit(tmp_path):
    run = Writer(tmp_path, nodes=2, gpus=4)
    for index, gib in enumerate([65, 81, 66]):
        run.round(index, gpu_gib=gib)
        run.judge(index, LEAK)
    report = remade(tmp_path)
    assert "generate 55.00 60.00 train 81.00 71.00" in report.text
    assert '<dd class="value bad">81.0 GiB</dd><dd>plan 71.0, limit 79.0' in report.html
    assert "Each of 8 GPUs node-1 GPU 3 81.00 GiB node-1 GPU 2 80.00 GiB" in report.text
    assert "Each of 2 hosts" in report.text
    assert report.charts["GPU memory"]["round 2"] == ["55.00 GiB", "66.00 GiB"]
    assert "leak trainer-0 grows. trainer-0 · train · rounds 0 to 2 · 3 times" in report.text


def test_a_run_that_was_killed_in_a_line_and_resumed_shows_its_later_attempt(tmp_path, capsys):
    killed = Writer(tmp_path)
    for index in range(5):
        killed.round(index, reward=0.1, score=0.1, gpu_gib=78)
        killed.keep_samples(index)
    killed.judge(4, LEAK)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"rollout/raw_rew')
    assert "The last line of metrics.jsonl is unfinished" in remade(tmp_path).text
    assert "warning: The last line" in capsys.readouterr().out

    resumed = Writer(tmp_path)
    resumed.round(2, reward=0.9)
    resumed.keep_samples(2)
    report = remade(tmp_path)
    assert report.charts["Reward"] == {"round 0": ["0.100"], "round 1": ["0.100"], "round 2": ["0.900"]}
    assert list(report.charts["Evaluation"]) == ["round 0", "round 1"]
    assert [train for _, train in report.charts["GPU memory"].values()] == ["78.00 GiB", "78.00 GiB", "65.00 GiB"]
    for words in (
        "3 of 10 rounds",
        "went back from round 4 to round 2",
        "Line 21 of metrics.jsonl is damaged",
        "GPU peak 65.0 GiB",
        "Memory guard Clear",
        "round 4 · before the run was started again",
        "Round 2, the latest",
        "Round 0, the first",
    ):
        assert words in report.text


@pytest.mark.filterwarnings("error")
def test_what_is_not_finite_is_named_and_never_drawn(tmp_path):
    run = Writer(tmp_path)
    for index, reward in enumerate([0.5, math.nan, math.inf, -1e308, 10**200, 0.5]):
        run.round(index, reward, steps=[{"train/grad_norm": math.nan, "train/loss": 5e-324 * index}])
    report = remade(tmp_path)
    assert "rollout/raw_reward was not finite in 4 rounds, first in round 1." in report.text
    assert report.charts["Reward"]["round 2"] == report.charts["Gradient norm"]["round 0"] == ["not finite"]
    assert not re.search(r"\b(nan|inf)\b", report.html, re.IGNORECASE)


def test_damage_is_named_and_the_rest_is_shown(tmp_path):
    run = Writer(tmp_path)
    run.round(0)
    lines = [b"[]", b"\xff\0", b'{"rollout/step": "x"}', b'{"rollout/step": 1e99}', b"[" * 100_000, b""]
    for name in "metrics.jsonl", "memory.jsonl":
        with (tmp_path / name).open("ab") as file:
            file.write(b"\n".join(lines))
    for name in "plan.json", "samples.json", "status.json":
        run.folder.write(name, {"phases": 1})
    run.round(1)
    report = remade(tmp_path)
    assert list(report.charts["Reward"]) == ["round 0", "round 1"]
    assert report.text.count("is damaged and left out, and so are 4 more") == 2
    assert report.text.count(".json is damaged") == 3


@pytest.mark.parametrize(
    ("flags", "rounds", "steps", "charts", "words"),
    [
        ("", 0, [], [], "0 of 10 rounds"),
        ("", 1, [{}], ["Reward", "Loss"], "Reward 0.500 at round 0"),
        ("--debug-rollout-only", 2, [], ["Reward"], "rollout only"),
        ("--debug-train-only --loss-type sft_loss", 2, [{}], ["Loss"], "Loss 0.100 from 0.100"),
    ],
)
def test_each_kind_of_run_has_its_own_curves(flags, rounds, steps, charts, words, tmp_path):
    run = Writer(tmp_path, flags, gpus=0)
    for index in range(rounds):
        run.round(index, steps=steps)
    report = remade(tmp_path)
    assert list(report.charts) == charts + (["Seconds", "host memory"] if rounds else [])
    assert words in report.text


def test_thousands_of_rounds_keep_their_spike_in_a_small_page_and_are_read_only_once(tmp_path):
    run = Writer(tmp_path)
    for index in range(2000):
        run.round(index, reward=100 if index == 1234 else index % 7)
    page = Page(tmp_path)
    began = time.thread_time()
    page.run.read_on()
    first = time.thread_time() - began
    run.round(2000)
    began = time.thread_time()
    assert page.run.read_on()
    assert time.thread_time() - began < first / 10
    (tmp_path / "report.html").write_text(page.render())
    report = Report(tmp_path)
    assert len(report.html) < 150_000
    assert report.charts["Reward"]["rounds 1,232 to 1,245"] == ["10.0 (0 to 100)"]
    assert list(report.charts["Reward"])[-1].endswith("2,000")


def test_a_folder_that_is_no_run_is_refused_with_the_fix(tmp_path):
    done = run_script("slime/__main__.py", f"report {tmp_path}/absent", PYTHONSAFEPATH="1")
    assert done.returncode == 2
    assert "there is no such folder. Name the --run-dir" in done.stderr
    Writer(tmp_path / "one").round(0)
    with pytest.raises(UsageError, match=f"it has no config.json. Name one of those in it, such as {tmp_path}/one"):
        main([str(tmp_path)])
    (tmp_path / "config.json").write_text('{"model_type": "qwen3"}')
    with pytest.raises(UsageError, match="not a run's"):
        main([str(tmp_path)])
    assert not (tmp_path / "report.html").exists()


def test_the_page_can_go_elsewhere_but_not_over_a_file_of_the_run(tmp_path):
    Writer(tmp_path / "run")
    main([f"{tmp_path}/run", "--output", f"{tmp_path}/report.html"])
    assert "No round has been logged" in Report(tmp_path).text
    for output, fix in ("run/config.json", "ends in .html"), ("absent/page.html", "Name another file"):
        with pytest.raises(UsageError, match=fix):
            main([f"{tmp_path}/run", "--output", f"{tmp_path}/{output}"])


@pytest.mark.parametrize("name", ["config.json", "plan.json", "memory.jsonl", "samples.json", "status.json"])
def test_a_newer_format_is_refused(name, tmp_path):
    Writer(tmp_path)
    (tmp_path / name).write_text('{"format_version": 2}\n')
    with pytest.raises(UsageError, match=f"{name} has format 2.*Upgrade slime"):
        main([str(tmp_path)])


def test_a_run_does_not_append_to_a_newer_format(tmp_path):
    Writer(tmp_path)
    (tmp_path / "config.json").write_text('{"format_version": 2}')
    with pytest.raises(UsageError, match="Upgrade slime"):
        Writer(tmp_path)


def wait_for(words, folder):
    deadline = time.monotonic() + 60
    while not ((folder / "report.html").exists() and words in Report(folder).text):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_the_page_follows_the_run_and_is_replaced_whole(tmp_path):
    run = Writer(tmp_path)
    with LiveReport(tmp_path) as live:
        wait_for("Running", tmp_path)
        with (tmp_path / "report.html").open() as reader:
            live.expect(4)
            run.round(0)
            wait_for("about 30.0 s left", tmp_path)
            assert "No round has been logged" in reader.read()
    assert "Finished" in Report(tmp_path).text
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (KeyboardInterrupt(), "Interrupted"),
        (RunError("POST http://127.0.0.1/?key=secret failed"), "Failed .* POST http://127.0.0.1/.key=[*]{3} failed"),
        (KeyError("bug"), "Failed .* KeyError: 'bug'"),
    ],
)
def test_the_page_says_how_the_run_ended(error, words, tmp_path):
    run = Writer(tmp_path)
    with pytest.raises(type(error)), LiveReport(tmp_path):
        run.round(0)
        raise error
    for report in Report(tmp_path), remade(tmp_path):
        assert re.search(words, report.text)
        assert "1 of 10 rounds" in report.text


def test_a_killed_run_is_not_shown_as_running(tmp_path):
    Writer(tmp_path).folder.write("status.json", {"started": 0, "updated": time.time() - 3600})
    assert "No sign of life" in remade(tmp_path).text


def test_a_page_that_cannot_be_written_costs_one_warning(tmp_path, caplog):
    Writer(tmp_path)
    (tmp_path / "report.html").mkdir()
    with LiveReport(tmp_path):
        while not caplog.records:
            time.sleep(0.01)
    assert caplog.text.count("report.html is not current") == 1
    assert json.loads((tmp_path / "status.json").read_text())["state"] == "finished"


def episode(text, turns=1, sample=0, forks=0):
    call = {"function": {"name": "search", "arguments": {"for": "cats"}}}
    reply = {"role": "assistant", "content": "", "reasoning_content": text, "tool_calls": [call], "step_loss_mask": 1}
    earlier = {"role": "assistant", "content": "of a fork", "step_loss_mask": 0}
    made = Sample(prompt="the row", metadata={"source_name": "web"})
    made.agent_messages = [
        {"role": "user", "content": text},
        earlier,
        *[reply, {"role": "tool", "content": text}] * turns,
    ]
    made.agent_episode = {"sample": sample, "forks": forks}
    return made


def test_a_conversation_shows_its_turns_and_what_was_trained(tmp_path):
    run = Writer(tmp_path)
    run.round(0)
    masked = Sample(prompt="asked", tokens=list(b"?saidTOOLmore"), response_length=12)
    masked.loss_mask = [1] * 4 + [0] * 4 + [1] * 4
    samples = [episode("first", forks=1), episode("hm", sample=1, forks=1), masked, episode(HOSTILE)]
    run.folder.samples.add(pick_extremes(0, samples, [1, 1, 0, 0], lambda tokens: bytes(tokens).decode()))
    report = remade(tmp_path)
    shown = 'user masked hm assistant masked of a fork assistant trained hm search({"for": "cats"}) tool masked hm'
    assert f"from web after 1 fork {shown}" in report.text
    assert "asked trained said masked TOOL trained more" in report.text
    assert "masked first" not in report.text
    assert report.text.count(" ".join(SPELT_OUT.split())) == 3
    assert "<img src=missing" not in report.html


def test_a_long_conversation_loses_its_middle(tmp_path):
    SampleFile(tmp_path).add(pick_extremes(0, [episode("x" * 10_000, turns=500)], [1]))
    [excerpt] = read_samples(tmp_path / "samples.json").latest.best
    assert [turn.text for turn in excerpt.turns if turn.role == "..."] == ["978 more are left out"]
    assert (tmp_path / "samples.json").stat().st_size < 50_000


def test_each_source_has_a_line_of_rewards(tmp_path):
    run = Writer(tmp_path)
    for index, rewards in (0, {"math": 0.1, "web": 0.9}), (1, {"web": 0.5}), (1, {"math": 0.3}):  # 1 is repeated
        by_source = {f"rollout/source/{name}/raw_reward": reward for name, reward in rewards.items()}
        run.folder.log_metrics({"rollout/raw_reward": 0.5, "rollout/step": index} | by_source)
    chart = remade(tmp_path).charts["Reward by source"]
    assert chart["round 0"] == ["0.100", "0.900"]
    assert chart["round 1"][0] == "0.300"
    assert not re.search(r"\d", chart["round 1"][1] or "")


def test_samples_are_the_extremes_of_different_prompts_and_have_a_bound(tmp_path):
    text = f"begin{'.' * 100_000}end"
    chat = [{"role": "user", "content": text}]
    samples = [Sample(group_index=index // 4, prompt=chat, response=f"{index} {text}") for index in range(12)]
    rewards = [1, 1, 1, 0, 1, 0, 0, -1, 2, 0, 0, 0]
    SampleFile(tmp_path).add(pick_extremes(7, samples, rewards))
    kept = read_samples(tmp_path / "samples.json").latest
    assert [int(item.response.split()[0]) for item in kept.best + kept.worst] == [8, 0, 4, 7, 3, 5]
    assert re.fullmatch(r"user: begin.*99,014 characters left out.*end", kept.best[0].prompt)
    assert (tmp_path / "samples.json").stat().st_size < 50_000
    assert not pick_extremes(7, samples, [0.1] * 12).worst
