import pytest

from tests.observability.folders import Report
from tests.runs import DUMPS, ROOT

AGENT = f"--agent-function-path tests.e2e.agent.agent --rollout-max-context-len 256 {DUMPS}"
GAP = "train/train_rollout_logprob_abs_diff"


def test_an_agent_is_trained_on_the_ids_that_it_sampled(train, job, tmp_path):
    evaluation = f"--eval-interval 3 --eval-prompt-data few {ROOT}/examples/quickstart/prompts.jsonl@[:2]"
    run = train(tmp_path, f"{job} {AGENT} {evaluation} --num-rollout 3 --rollout-temperature 0.8")
    assert len(run.series(GAP)) == 3
    assert max(run.series(GAP)) < 1e-3
    assert min(run.series("train/grad_norm")) > 0
    assert run.series("rollout/agent/turns") == [2.5] * 3
    assert run.series("eval/few/agent/turns") == [2.5] * 2
    assert min(run.series("rollout/agent/forks")) >= 0.5
    assert any(0 in sample["loss_mask"] for sample in run.samples(0))
    assert "user masked Go on. assistant trained" in Report(tmp_path).text
    assert not run.violations()


@pytest.mark.slow
def test_an_agent_is_trained_continuously(train, job, tmp_path):
    run = train(tmp_path, f"{job} {AGENT} --num-rollout 5 --max-staleness 2 --use-tis --over-sampling-batch-size 4")
    assert run.series(GAP)[0] < 1e-3
    assert 1 <= max(run.series("rollout/staleness/max")) <= 2
    for sample in run.samples(4):
        assert sum(end - start for _, start, end in sample["weight_version_spans"]) == sum(sample["loss_mask"])
    assert not run.violations()
