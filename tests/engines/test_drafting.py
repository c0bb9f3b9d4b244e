"""Speculation with n-grams, and drafting that follows the batch size."""

from pathlib import Path

import pytest

from slime.config import parse_config
from slime.core.errors import UsageError
from slime.core.sample import Sample, SpecInfo
from slime.engines.sglang.options import adaptive_options, sglang_options
from slime.engines.spec import EngineSpec, Speculation
from slime.memory.draft_watch import DraftWatch, accept_length_of
from slime.rollout.metrics import drafting_metrics, sample_metrics
from tests.engines.harness import PROMPT, log_prob_gap, started

LENGTH = 40


def answer(server, prompt, **params):
    return server.generate(prompt, max_new_tokens=LENGTH, **params)


@pytest.mark.parametrize("has_draft", [False, True])
def test_guesses_change_no_token_and_stop_in_a_large_batch(
    embedded, reference, tiny_model, tiny_draft, tmp_path, has_draft
):
    plain = answer(embedded, PROMPT)
    repeating = PROMPT + plain["output_ids"] + PROMPT
    speculation = Speculation(tiny_draft if has_draft else None, max_batch_size=1)
    with started(EngineSpec("embedded", tiny_model, speculation=speculation), tmp_path) as server:
        alone = answer(server, repeating)
        sampled = answer(server, repeating, temperature=1.0, sampling_seed=1)
        with server.busy():
            crowded = answer(server, repeating)
    expected = answer(embedded, repeating)
    assert alone["output_ids"] == crowded["output_ids"] == expected["output_ids"]
    assert sampled["output_ids"] == answer(embedded, repeating, temperature=1.0, sampling_seed=1)["output_ids"]
    assert log_prob_gap(reference, sampled, repeating) < 1e-4
    assert crowded["meta_info"]["spec_verify_ct"] == LENGTH - 1
    if not has_draft:  # a random one guesses nothing
        assert alone["meta_info"]["spec_verify_ct"] < LENGTH - 10


def test_sglang_reads_the_table_as_a_limit_on_the_batch(tmp_path):
    adaptive = pytest.importorskip("sglang.srt.speculative.adaptive_spec_params")
    spec = EngineSpec("sglang", Path("model"), "cuda", speculation=Speculation(Path("draft"), 4, max_batch_size=16))
    [path] = adaptive_options(spec, tmp_path)["speculative_adaptive_config"]
    params = adaptive.AdaptiveSpeculativeParams(4, path)
    for _ in range(50):  # whatever is accepted
        params.on_verify_complete([0], 1)
        params.on_verify_complete([4] * 17, 17)
    assert [params.get_steps_for_batch(size) for size in (1, 16, 17, 256)] == [4, 4, 0, 0]


def test_sglang_gets_no_option_of_a_draft_for_ngrams():
    options = sglang_options(EngineSpec("sglang", Path("model"), "cuda", speculation=Speculation(None)))
    assert {name: value for name, value in options.items() if name.startswith("speculative")} == {
        "speculative_algorithm": ["NGRAM"],
        "speculative_ngram_max_bfs_breadth": ["1"],
        "speculative_num_draft_tokens": ["4"],
    }


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("--sglang-speculative-algorithm NGRAM --train-draft", "uses no draft"),
        ("--sglang-speculative-algorithm NGRAM --speculative-max-batch-size 8", "can pause only an EAGLE3 draft"),
        ("--train-draft --speculative-max-batch-size 8 --sglang-speculative-adaptive", "Keep one"),
        ("--speculative-max-batch-size 8", "needs --sglang-speculative-algorithm"),
    ],
)
def test_flags_that_cannot_work_together_are_refused(flags, error):
    with pytest.raises(UsageError, match=error):
        parse_config(f"--colocate --rollout-batch-size 1 {flags}".split(), gpu_count=1)


@pytest.mark.parametrize(("share", "accepted", "warns"), [(0, 0, False), (0.02, 300, False), (0.02, 0, True)])
def test_the_guard_tells_a_paused_draft_from_a_broken_one(share, accepted, warns):
    samples = [Sample(0, 0, spec_info=SpecInfo(accepted, 30_000, 10_000, 10_000 + accepted))]
    plain = {f"rollout/{name}": value for name, value in sample_metrics(samples, [0]).items()}
    assert DraftWatch().check_acceptance(accept_length_of(plain))
    length = accept_length_of(plain | drafting_metrics(samples, share))
    assert bool(length and DraftWatch().check_acceptance(length)) == warns
