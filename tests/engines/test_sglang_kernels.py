import subprocess
import sys

import pytest
import torch

from tests.engines.harness import needs_sglang
from tests.runs import environment, run_script

pytest.importorskip("triton")


@pytest.mark.parametrize("script", ["paged", "decoding"])
def test_the_interpreted_kernels_give_the_formula(script):
    done = run_script(f"tests/engines/{script}.py", "", TRITON_INTERPRET="1")
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@needs_sglang
def test_the_speedups_take_only_their_cases_from_sglang():
    done = run_script("tests/engines/sped_up.py", "", TRITON_INTERPRET="1", SGLANG_USE_CPU_ENGINE="1")
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@needs_sglang
def test_triton_accepts_the_kernels_after_sglang_has_patched_it():
    script = """
from slime.engines.sglang import compat
compat.hide_megatron()
compat.allow_running_on_cpu()
import triton, sglang.srt.utils.common
from slime.engines.sglang import attention_inputs, fp8_linear, prefill_attention, sampling, split_attention
modules = attention_inputs, fp8_linear, prefill_attention, sampling, split_attention
assert [item.cache_key for module in modules for item in vars(module).values() if isinstance(item, triton.JITFunction)]
"""
    subprocess.run([sys.executable, "-c", script], env=environment(SGLANG_USE_CPU_ENGINE="1"), check=True)


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"logit_cap": 30.0},
        {"sinks": torch.zeros(4)},
        {"has_mla": True},
        {"q": torch.zeros(1, 4, 64)},
        {"q": torch.zeros(2, 4, 64, dtype=torch.bfloat16)},
    ],
)
def test_sglang_keeps_the_calls_that_the_kernels_do_not_know(change, monkeypatch):
    from slime.engines.sglang import split_attention

    def stock(q, k_buffer, v_buffer, o, kv_indptr, kv_indices, sm_scale, k_scale, v_scale, logit_cap=0.0, sinks=None,
              has_mla=False):  # fmt: skip
        ran.append("stock")

    ran, heads = [], torch.zeros(1, 4, 64, dtype=torch.bfloat16)
    monkeypatch.setattr(split_attention, "attend", lambda *_: ran.append("split"))
    given = dict.fromkeys("q k_buffer v_buffer o kv_indptr kv_indices sm_scale k_scale v_scale".split(), heads)
    split_attention.with_split_decoding(stock)(
        **given | {"kv_indptr": [0, 1], "logit_cap": 0.0, "sinks": None} | change
    )
    assert ran == ["stock" if change else "split"]
