import asyncio
import json
import subprocess
import sys
import time
from argparse import Namespace

import psutil
import pytest

from slime.rollout import rm_hub
from slime.rollout.rm_hub import math_grader
from slime.utils.types import Sample

OWNER = """
from slime.rollout.rm_hub.math_grader import MathGrader

grader = MathGrader(deadline=600)
[future.result() for future in grader.warm()]
print(flush=True)
grader.compare("9^{9^{9^{9}}}", "1").result()
"""
MATH = Namespace(rm_type="math", custom_rm_path=None)


@pytest.fixture(scope="module", autouse=True)
def graders():
    asyncio.run(rm_hub.warm_graders(MATH))
    yield
    rm_hub.close_graders()
    assert workers() == []


@pytest.fixture
def grade():
    yield rm_hub.grade_answer_verl
    assert rm_hub.take_grader_failures() == []


def workers(parent=None):
    children = psutil.Process(parent).children()
    return [child for child in children if child.status() != "zombie" and "math_worker" in child.cmdline()[-1]]


@pytest.mark.parametrize(
    "label, right, wrong",
    [
        (18, "18.0", "19"),
        (18.0, r"\$18", "-18"),
        ("18.0", "x = 18", "180"),
        ("18", r"18 \text{ dollars}", r"17 \text{ dollars}"),
        ("$18", r"\text{18}", ""),
        ("1,000", "1000", "1"),
        (1000, "1{,}000", "1,001"),
        (1000000, r"1,\!000,\!000", "10^5"),
        ("1e3", "10^3", "3e"),
        (1e-4, r"10^{-4}", "0.001"),
        (10**20, "100000000000000000000", "100000000000000000001"),
        (-3, "\N{MINUS SIGN}3", "3"),
        (0, "0", "1"),
        (1e-7, "0.0000001", "0.0000002"),
        (0.1 + 0.2, "0.3", "0.31"),
        (["18"], r"\mathbf{18}", r"\mathbf{19}"),
        (0.5, r"\dfrac12", r"\frac{1}{3}"),
        (r"\frac{1}{2}", "0.5", "0.51"),
        (r"$\frac{1}{2}$", "1/2", "2"),
        (r"So it is $\boxed{2\sqrt{2}}$.", r"\sqrt{8}", r"\sqrt{2}"),
        ("Add 9 and 9 for <<9+9=18>>18.\n#### 18\n", r"\frac{36}{2}", "9"),
        ("#### Solution\nIt is \\boxed{x^2-1}", "(x-1)(x+1)", "(x-1)^2"),
        (r"\{1, 2\}", r"\{2, 1\}", r"\{1, 3\}"),
    ],
)
def test_labels_as_users_have_them(grade, label, right, wrong):
    assert grade(rf"Not \boxed{{{wrong}}} but $\boxed{{{right}}}$.<|im_end|>", label) is True
    assert grade(rf"Not \boxed{{{right}}} but $\boxed{{{wrong}}}$.<|im_end|>", label) is False


@pytest.mark.parametrize("response", ["18", r"\boxed{18", r"\boxed{18} or \boxed{1", r"\boxed{)(}", r"\boxed{17, 18}"])
def test_only_one_closed_box_is_an_answer(grade, response):
    assert grade(response, 18) is False


def test_gsm8k_answers_are_accepted_and_their_neighbours_are_not(grade, shared):
    plain = ["{}", " {} ", "{:,}", "{}.", "{}.00", r"\${:,}", r"\${:,.2f}", r"\text{{{:,}}}", r"\mathbf{{{}}}"]
    by_algebra = [r"{} \text{{ apples}}", r"{:,} \text{{ dollars}}", "x = {:,}", r"\frac{{{}}}{{1}}", r"{}\%"]
    lines = [line for path in (shared / "data/gsm8k").glob("*.jsonl") for line in path.read_text().splitlines()]
    assert len(lines) > 1000
    for number, line in enumerate(lines):
        label = json.loads(line)["answer"]
        value = int(label.split()[-1].replace(",", ""))
        for form in plain + by_algebra * (number % 60 == 0):
            verdicts = [grade(rf"\boxed{{{form.format(value + error)}}}", label) for error in (0, 1, -1)]
            assert verdicts == [True, False, False], (form, value)


def test_an_endless_answer_costs_one_deadline_and_blocks_nothing(monkeypatch):
    monkeypatch.setattr(math_grader.shared_grader(), "_deadline", 2)

    def reward(answer):
        return rm_hub.async_rm(MATH, Sample(response=rf"\boxed{{{answer}}}", label=1))

    async def main():
        endless = asyncio.create_task(reward("9^{9^{9^{9}}}"))
        await asyncio.sleep(0.05)
        assert await reward("1") == 1 and not endless.done()
        return await asyncio.gather(endless, reward("2/2"), reward("4/2"))

    before = set(workers())
    assert asyncio.run(main()) == [0, 1, 0]
    (failure,) = rm_hub.take_grader_failures()
    assert "no verdict within 2 s" in failure and "9^{9" in failure
    after = set(workers())
    assert len(before - after) == len(after - before) == 1


def test_a_tower_without_braces_is_wrong_or_costs_one_deadline(monkeypatch):
    monkeypatch.setattr(math_grader.shared_grader(), "_deadline", 2)
    assert not rm_hub.grade_answer_verl(r"\boxed{9^9^9^9}", 1)
    assert len(rm_hub.take_grader_failures()) <= 1
    assert rm_hub.grade_answer_verl(r"\boxed{2/2}", 1)


def test_a_grader_that_died_while_idle_costs_no_answer(grade):
    victim = workers()[0]
    victim.kill()
    while is_alive(victim):
        time.sleep(0.01)
    assert all(grade(r"\boxed{2/2}", 1) for _ in range(4))


def test_a_grader_that_is_killed_at_work_costs_no_answer(grade):
    assert grade(r"\boxed{2/2}", 1)
    victims = workers()
    for victim in victims:
        victim.suspend()
    verdict = math_grader.shared_grader().compare("2/2", "1")
    time.sleep(0.2)
    for victim in victims:
        victim.kill()
    assert verdict.result()


def test_a_label_without_an_answer_is_an_error():
    assert not rm_hub.grade_answer_verl(r"\boxed{1}", "Some work.\n####")
    (failure,) = rm_hub.take_grader_failures()
    assert "it is empty" in failure


def test_a_busy_grader_ends_with_its_owner():
    with subprocess.Popen([sys.executable, "-c", OWNER], stdout=subprocess.PIPE) as owner:
        try:
            owner.stdout.readline()
            graders = workers(owner.pid)
            time.sleep(0.5)
        finally:
            owner.kill()
    assert graders
    deadline = time.monotonic() + 20
    while (alive := [grader for grader in graders if is_alive(grader)]) and time.monotonic() < deadline:
        time.sleep(0.05)
    for grader in alive:
        grader.kill()
    assert not alive


def is_alive(process):
    try:
        return process.status() != "zombie"
    except psutil.NoSuchProcess:
        return False
