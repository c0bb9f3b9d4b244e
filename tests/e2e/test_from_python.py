"""Runs that `slime.train` starts, from a script and from a notebook's cells."""

import json
import re
import signal
import subprocess
import sys

import psutil
import pytest

from tests import runs

pytestmark = pytest.mark.slow
SMALL = "num_rollout=2, rollout_batch_size=2, rollout_max_response_len=4, rollout_max_context_len=128"


def readme_example():
    return re.search(r"```python\n(.*?)```", (runs.ROOT / "README.md").read_text(), re.DOTALL)[1]


@pytest.fixture
def python(ray_address, tmp_path):
    (tmp_path / "examples").symlink_to(runs.ROOT / "examples")

    def start(*words):
        environment = runs.environment(RAY_ADDRESS=ray_address, OMP_NUM_THREADS="1")
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([sys.executable, *words], env=environment, cwd=tmp_path, **pipes)

    return start


def output_of(process):
    output = process.communicate(timeout=560)[0]
    assert process.returncode == 0, output
    return output


def test_the_readmes_example_runs_as_it_stands(python, tiny_model, tmp_path):
    """The model's name is a folder here, which holds a tiny model."""
    text = readme_example()
    model = tmp_path / re.search(r'hf_checkpoint="(.*?)"', text)[1]
    model.parent.mkdir()
    model.symlink_to(tiny_model)
    (tmp_path / "example.py").write_text(text)
    output = output_of(python("example.py"))
    [folder] = tmp_path.glob("runs/*")
    rewards = runs.Run(folder, 0, "").series("rollout/raw_reward")
    assert len(text.split("\n")) <= 15 and len(rewards) == int(re.search(r"num_rollout=(\d+)", text)[1])
    assert "round   0" in output and output.splitlines()[-1].endswith(str(rewards))


def test_a_notebook_trains_on_a_mix_and_its_file_repeats_the_run(python, tiny_model, tmp_path):
    pytest.importorskip("IPython")
    (tmp_path / "shards").mkdir()
    (tmp_path / "shards/0.jsonl").write_text(json.dumps({"question": "Why?"}))
    cells = [
        "import asyncio, slime; worth = 1",
        "def by_length(args, sample): return worth * len(sample.response.encode())",
        "import openai; said = [dict(role='user', content='Hi')]",
        """def agent(args, sample, base_url):
            openai.OpenAI(base_url=base_url, api_key='unused').chat.completions.create(model='a', messages=said)
            return sample.index % 2 - worth""",
        "def constant(args, data): data['advantages'] = data['returns'] = [m * worth / 1 for m in data['loss_masks']]",
        "worth = 100",
        f"""await asyncio.sleep(0); run = slime.train(hf_checkpoint="{tiny_model}", colocate=True, run_dir="first",
            {SMALL}, n_samples_per_prompt=2, lr=1e-3, custom_advantage_function_path=constant, prompt_data=[
            dict(path="examples/quickstart/prompts.jsonl", weight=1, input_key="prompt", custom_rm_path=by_length),
            dict(path="shards", weight=1, input_key="question", agent_function_path=agent)])""",
        "assert run.metrics['rollout/source/shards/raw_reward'] == [-99.5, -99.5], run.metrics",
    ]
    notebook = f"""from IPython import InteractiveShell
for cell in {cells!r}: InteractiveShell.instance(ipython_dir=".").run_cell(cell).raise_error()"""
    output_of(python("-c", notebook))
    output_of(python("-m", "slime", "train", "--config", "first/run.yaml", "--run-dir", "second"))
    first, second = (runs.Run(tmp_path / name, 0, "") for name in ("first", "second"))
    for key in "rollout/source/prompts/raw_reward", "train/loss", "sync/checksum":
        assert first.series(key) == second.series(key) != [], key
    assert first.series("train/loss") == pytest.approx([-100, -100]) and not first.violations()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_run_is_saved_when_its_caller_is_stopped(number, python, job, tmp_path):
    caller = python("-c", f"import slime; slime.train(flags={job!r}, num_rollout=9999, save='saved')")
    assert any(line.startswith("round") for line in caller.stdout)
    started = psutil.Process(caller.pid).children(recursive=True)
    caller.send_signal(number)
    output = caller.communicate(timeout=300)[0]
    assert ("KeyboardInterrupt" in output) == (number == signal.SIGINT), output
    assert started and not runs.still_alive(started, timeout=120)
    assert (tmp_path / "saved/latest_checkpointed_iteration.txt").is_file()
