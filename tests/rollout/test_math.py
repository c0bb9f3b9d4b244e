import asyncio
import json
import subprocess
import sys
import time

import psutil
import pytest

from slime.rollout.event_loop import EventLoopThread
from slime.rollout.rm_hub.math_grader import GraderError, MathGrader

TOWER = r"\boxed{9^{9^{9^{9}}}}"
OWNER = f"""
import asyncio
from slime.rollout.rm_hub.math_grader import MathGrader

async def main():
    grader = MathGrader(deadline=600)
    await grader.start()
    print(flush=True)
    await grader.grade({TOWER!r}, 1)

asyncio.run(main())
"""


@pytest.fixture(scope="module")
def grading():
    loop, grader = EventLoopThread(), MathGrader(deadline=5)
    loop.submit(grader.start()).result(300)
    yield loop, grader
    loop.submit(grader.close()).result(30)
    loop.close(30)


@pytest.fixture
def grade(grading):
    loop, grader = grading
    return lambda response, label: loop.submit(grader.grade(response, label)).result(300)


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
    for number, line in enumerate((shared / "data/gsm8k/train.jsonl").read_text().splitlines()):
        label = json.loads(line)["answer"]
        value = int(label.split()[-1].replace(",", ""))
        forms = ["{}", "{:,}", "{}.00", r"\${:,}"] + [r"{} \text{{ apples}}"] * (number % 20 == 0)
        for form in forms:
            assert [grade(rf"\boxed{{{form.format(answer)}}}", label) for answer in (value, value + 1)] == [True, False]


def test_an_endless_answer_is_an_error_and_blocks_nothing(grading, grade):
    loop, grader = grading
    before = set(workers())
    endless = loop.submit(grader.grade(TOWER, 1))
    loop.submit(asyncio.sleep(0.05)).result(300)
    assert grade(r"\boxed{1}", 1) and not endless.done()
    with pytest.raises(GraderError, match="no verdict within 5 s"):
        endless.result(300)
    after = set(workers())
    assert len(before - after) == len(after - before) == 1
    assert grade(r"\boxed{2/2}", 1)


def test_a_label_without_an_answer_is_an_error(grade):
    with pytest.raises(GraderError, match="it is empty"):
        grade(r"\boxed{1}", "Some work.\n####")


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
