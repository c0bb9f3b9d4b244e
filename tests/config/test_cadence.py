import pytest

from slime.config import parse_config
from slime.config.cadence import Cadence

EVAL = "--eval-prompt-data file --eval-interval 4"


def cadence(flags, first_round=0, is_async=False):
    config = parse_config(f"--rollout-batch-size 2 --save out {flags}".split(), 0, is_async)
    return Cadence(config, first_round, prompt_count=7)


@pytest.mark.parametrize(
    ("flags", "saves", "evaluations"),
    [
        (f"--num-rollout 9 --save-interval 2 {EVAL}", [1, 3, 5, 7, 8], [3, 7, 8]),
        (f"--num-epoch 3 --save-interval 5 {EVAL}", [3, 4, 6, 9, 10], [3, 6, 7, 10]),
        ("--num-epoch 3", [10], []),
        (f"--num-rollout 9 {EVAL} --debug-train-only", [8], []),
        (f"--num-rollout 9 {EVAL} --debug-rollout-only", [], [3, 7, 8]),
    ],
)
def test_when_a_run_saves_and_evaluates(flags, saves, evaluations):
    found = cadence(flags)
    assert list(filter(found.saves_after, found.rounds)) == saves
    assert list(filter(found.evaluates_after, found.rounds)) == evaluations


def test_only_a_fresh_run_or_a_pure_evaluation_evaluates_first():
    flags = f"{EVAL} --num-rollout 9"
    assert cadence(flags).evaluates_first
    assert cadence(f"{flags} --num-rollout 0", first_round=5).evaluates_first
    assert not cadence(flags, first_round=5).evaluates_first
    assert not cadence(flags, is_async=True).evaluates_first
    assert not cadence(f"{flags} --skip-eval-before-train").evaluates_first


@pytest.mark.parametrize("prompts", [1, 3, 4, 7, 8, 9])
@pytest.mark.parametrize("epochs", [1, 2, 3, 4])
def test_epochs_take_each_prompt_that_often_and_say_what_is_over(prompts, epochs):
    found = Cadence(parse_config(f"--rollout-batch-size 4 --num-epoch {epochs}".split(), 0), 0, prompts)
    extra = 4 * len(found.rounds) - epochs * prompts
    assert 0 <= extra < 4
    assert [f"with {extra} prompts" in notice for notice in found.notices] == ([True] if extra else [])


def test_over_sampling_makes_more_passes_and_says_so():
    [notice] = cadence("--num-epoch 2 --over-sampling-batch-size 4").notices
    assert "more passes" in notice
    assert not cadence("--num-rollout 2 --over-sampling-batch-size 4").notices
