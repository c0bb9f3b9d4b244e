"""Real SGLang is killed and replaced, and then the run is preempted while it generates, and resumed."""

import os

from tests.e2e.preempted_run import assert_survives_a_dead_engine_and_sigterm


def test_a_killed_engine_is_replaced_and_sigterm_leaves_a_checkpoint_that_resumes(tmp_path):
    assert_survives_a_dead_engine_and_sigterm(tmp_path, os.environ.get("SLIME_TEST_FLAGS", ""))
