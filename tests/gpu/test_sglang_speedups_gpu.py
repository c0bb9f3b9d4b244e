"""SGLang with slime's kernels, beside transformers."""

import os
import random
from statistics import fmean

import pytest

from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.config.flags import parse_flags
from slime.engines.spec import EngineSpec, Speculation
from tests.engines.harness import load_model, log_prob_gap, started
from tests.fp8.reference import GPU_SIZED

pytestmark = pytest.mark.timeout(900)


@pytest.mark.parametrize(("cache_dtype", "drafts", "bound"), [("fp8_e4m3", False, 0.15), ("auto", True, 0.05)])
def test_sampled_tokens_have_the_log_probs_of_transformers(cache_dtype, drafts, bound, tmp_path, compiled_kernels):
    sizes = GPU_SIZED["tiny"] | {"num_hidden_layers": 7}
    make_random_checkpoint("tiny", folder := tmp_path / "model", eagle3_draft=tmp_path / "draft", **sizes)
    options = parse_flags(os.environ.get("SLIME_TEST_FLAGS", "").split()).sglang_options
    options |= {"attention_backend": ["triton"], "load_format": ["auto"], "kv_cache_dtype": [cache_dtype]}
    speculation = Speculation(tmp_path / "draft") if drafts else None
    spec = EngineSpec("sglang", folder, "cuda", "bfloat16", 0, 8192, 8, speculation=speculation, sglang_options=options)
    shared, *ends = (random.Random(length).choices(range(256), k=length) for length in (200, 1, 3, 40, 300, 150))
    prompts = [shared + end for end in ends]
    with started(spec, tmp_path) as server:
        server.generate(shared)  # the others find this in the cache
        replies = server.generate_all(prompts, temperature=0.7, max_new_tokens=20)
    model = load_model(folder)
    gaps = [log_prob_gap(model, reply, prompt, 0.7) for reply, prompt in zip(replies, prompts, strict=True)]
    print("largest log-prob gaps", gaps)
    assert fmean(gaps) < bound
    assert compiled_kernels() >= {"_prefill", "_partial", "_norm_and_rotate"} | (
        set() if drafts else {"_draw", "_store"}
    )
