"""The speedups on SGLang's own classes, as a script, under Triton's interpreter."""

from types import SimpleNamespace
from unittest import mock

import torch

from slime.engines.sglang import compat, speedups


def check_which_batches_keep_sglangs_sampler():
    from sglang.srt.layers.sampler import Sampler

    Sampler.forward = lambda *_: "stock"
    speedups.sample_in_one_pass()
    sampler, logits = Sampler.__new__(Sampler), torch.randn(2, 50)
    sampler.enable_deterministic = False
    switches = "is_all_greedy need_top_p_sampling need_top_k_sampling need_min_p_sampling".split()
    others = "sampling_seed return_sampling_masks has_custom_logit_processor grammars".split()

    def run(tops=(0, 0), ids=(None, None), **changes):
        info = SimpleNamespace(**dict.fromkeys(switches + others) | changes, temperatures=torch.full((2, 1), 0.7))
        output = SimpleNamespace(next_token_logits=logits)
        return sampler.forward(output, info, True, tops, ids, None), output

    tokens, output = run()
    assert torch.allclose(output.next_token_logprobs, (logits / 0.7).log_softmax(1)[[0, 1], tokens], atol=1e-5)
    cases = [{"tops": (0, 3)}, {"ids": (None, [1])}, {"sampling_seed": 0}, {"return_sampling_masks": [False, True]}]
    for case in cases + [{name: True} for name in switches]:
        assert run(**case)[0] == "stock", case


def check_which_cache_writes_stay_with_sglang():
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool

    def stays(dtype=torch.float8_e4m3fn, capability=(9, 0), **options):
        pool, own = MHATokenToKVPool(4, 1, dtype, 2, 16, 1, "cpu", False, enable_alt_stream=False), torch.ones(1, 2, 16)
        stock.reset_mock()
        speedups._triton_has_e4m3.cache_clear()
        with mock.patch("torch.cuda.get_device_capability", lambda: capability):
            pool.set_kv_buffer(SimpleNamespace(layer_id=0), torch.tensor([3]), own, 2 * own, **options)
        assert stock.called or pool.get_value_buffer(0).float().sum((1, 2)).tolist() == [0, 0, 0, 64, 0]
        return stock.called

    MHATokenToKVPool.set_kv_buffer = stock = mock.Mock()
    speedups.fuse_fp8_cache_writes()
    assert not stays()
    assert stays(torch.bfloat16) and stays(torch.float8_e5m2) and stays(capability=(8, 0)) and stays(k_scale=2.0)


def check_which_ropes_stay_with_sglang():
    from sglang.srt.layers.rotary_embedding import RotaryEmbedding
    from sglang.srt.models.qwen3 import Qwen3Attention

    def stays(kind=RotaryEmbedding, **changes):
        rope, norm = kind.__new__(kind), SimpleNamespace(weight=torch.ones(16), variance_epsilon=0.1)
        vars(rope).update({"is_neox_style": True, "rotary_dim": 16, "cos_sin_cache": torch.ones(1, 16)} | changes)
        layer = SimpleNamespace(rotary_emb=rope, head_dim=16, num_kv_heads=1, q_norm=norm, k_norm=norm)
        layer.qkv_proj = lambda hidden: (hidden, None)
        return Qwen3Attention.forward_prepare_native(layer, torch.tensor([0]), torch.ones(1, 64)) == "stock"

    Qwen3Attention.forward_prepare_native = lambda *_: "stock"
    speedups.fuse_qwen3_norm_and_rope()
    with mock.patch.object(speedups, "_is_deterministic", lambda: False):
        assert not stays()
        assert stays(is_neox_style=False) and stays(rotary_dim=8) and stays(type("Scaled", (RotaryEmbedding,), {}))


def check_when_a_prefill_starts():
    from sglang.srt.managers.scheduler import Scheduler

    def take_all(scheduler, _, running):
        taken, scheduler.waiting_queue = len(scheduler.waiting_queue), []
        return taken, running

    for running, arrivals, expected in (
        (["request"], [1, 7, 0, 0], [0, 0, 8, 0]),
        (["request"], [1, 1, 1, 1, 1], [0, 0, 0, 4, 0]),  # a stream of requests does not starve
        ([], [1, 7], [1, 7]),
    ):
        with mock.patch.object(Scheduler, "_get_new_batch_prefill_raw", take_all):
            speedups.prefill_arrivals_together()
            scheduler, found = Scheduler.__new__(Scheduler), []
            scheduler.waiting_queue, scheduler.chunked_req, scheduler.prefill_delayer = [], None, None
            for count in arrivals:
                scheduler.waiting_queue += ["request"] * count
                found.append(scheduler.get_new_batch_prefill(SimpleNamespace(reqs=running)).batch_to_run or 0)
        assert found == expected


if __name__ == "__main__":
    compat.hide_megatron()
    compat.allow_running_on_cpu()
    check_which_batches_keep_sglangs_sampler()
    check_which_cache_writes_stay_with_sglang()
    check_which_ropes_stay_with_sglang()
    check_when_a_prefill_starts()
