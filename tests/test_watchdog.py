"""The driver's waits for actors, which here stand in for ranks."""

import os
import signal
import threading
import time

import pytest

from slime.config import parse_config
from slime.core import heartbeat, preemption
from slime.core.errors import RunError
from slime.ray.calls import gather
from slime.ray.placement_group import Nodes
from slime.ray.watchdog import ActorDied

pytestmark = pytest.mark.slow


@pytest.fixture
def ranks(ray_address, tmp_path):
    class Rank:
        def __init__(self, context):
            context.enter()

        def work_and_then_hang(self):
            for _ in range(15):
                heartbeat.beat()
                time.sleep(0.1)
            threading.Event().wait()

        def fail(self, aborts=False, has_waited=True):
            time.sleep(2)
            if not has_waited:
                heartbeat.beat()
            if aborts:
                os._exit(1)
            raise TimeoutError("planted")

    nodes = Nodes(parse_config("--colocate --actor-num-gpus-per-node 1 --rollout-batch-size 1".split(), 0), tmp_path)
    actors = [nodes.start(Rank, f"trainer-{rank}", 0) for rank in range(2)]
    gather({f"trainer-{rank}": actor.__ray_ready__.remote() for rank, actor in enumerate(actors)}, nodes.watchdog)
    yield *actors, nodes.watchdog
    nodes.close()


@pytest.mark.parametrize("aborts", [False, True], ids=["gloo", "nccl"])
def test_a_collective_that_times_out_is_blamed_on_the_rank_that_has_not_come(aborts, ranks):
    first, second, watchdog = ranks
    watchdog.collective_seconds = 2
    with pytest.raises(ActorDied, match=r"(?s)^trainer-1 had not returned when trainer-0 gave up.*work_and_then_hang"):
        gather({"trainer-0": first.fail.remote(aborts), "trainer-1": second.work_and_then_hang.remote()}, watchdog)


def test_an_error_late_in_a_long_call_is_blamed_on_nobody_else(ranks):
    first, second, watchdog = ranks
    watchdog.collective_seconds = 60
    with pytest.raises(RunError, match=r"^trainer-0 failed"):
        gather({"trainer-0": first.fail.remote(has_waited=False)}, watchdog)
    waiting = {"trainer-1": second.work_and_then_hang.remote()}
    assert watchdog.blame_for_timeout("trainer-0", waiting, seconds=1000) is None


def test_a_signal_ends_a_preemptible_wait_but_no_other(ranks):
    first, second, watchdog = ranks
    with preemption.grace_period(60):
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(preemption.Preempted), watchdog.preemptible():
            gather({"trainer-1": second.work_and_then_hang.remote()}, watchdog)
        with pytest.raises(RunError, match="planted"):
            gather({"trainer-0": first.fail.remote()}, watchdog)
