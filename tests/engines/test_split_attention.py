import pytest
import torch

from tests.runs import run_script

pytest.importorskip("triton")


def test_the_interpreted_kernels_give_the_formula():
    done = run_script("tests/engines/paged.py", "", TRITON_INTERPRET="1")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "change", [{}, {"logit_cap": 30.0}, {"sinks": torch.zeros(4)}, {"has_mla": True}, {"q": torch.zeros(1, 4, 64)}]
)
def test_sglang_keeps_the_calls_that_the_kernels_do_not_know(change, monkeypatch):
    from slime.engines.sglang import split_attention

    def stock(q, k_buffer, v_buffer, o, kv_indptr, kv_indices, sm_scale, k_scale, v_scale, logit_cap=0.0, sinks=None,
              has_mla=False):  # fmt: skip
        ran.append("stock")

    ran, heads = [], torch.zeros(1, 4, 64, dtype=torch.bfloat16)
    monkeypatch.setattr(split_attention, "attend", lambda *_: ran.append("split"))
    given = dict.fromkeys("q k_buffer v_buffer o kv_indptr kv_indices sm_scale k_scale v_scale".split(), heads)
    split_attention.with_split_decoding(stock)(**given | {"logit_cap": 0.0, "sinks": None} | change)
    assert ran == ["stock" if change else "split"]
