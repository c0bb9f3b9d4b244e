"""Builds SGLang's class for each model folder, and saves what it has made of the config. No kernel has to run."""

import sys
import traceback
from pathlib import Path
from unittest import mock

import torch

from slime.engines.sglang.server import apply_workarounds
from slime.layers.weights import hf_shapes
from slime.models import load_spec
from slime.weight_sync.general_loader import GeneralLoader


def described(model):
    from sglang.srt.layers.moe.topk import TopK
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.layers.rotary_embedding import RotaryEmbedding

    modules = [module for name, module in model.named_modules() if "visual" not in name]
    [rope] = [module for module in modules if isinstance(module, RotaryEmbedding)]
    return {
        "cos_sin": rope.cos_sin_cache[:64].float().clone(),
        "interleaved": not rope.is_neox_style,
        "softmax_scales": [module.scaling for module in modules if isinstance(module, RadixAttention)],
        "routed_layers": [module.layer_id for module in modules if isinstance(module, TopK)],
    }


def left_unread(model, shapes, is_draft=False):
    """Raises unless a sync of these tensors would fill every parameter."""
    loader = GeneralLoader(model, None, shapes, dict.fromkeys(shapes, torch.float32), [])
    reads = loader.dry_run(borrows_vocabulary=is_draft)
    return [name for name, (numel, runs) in reads.items() if sum(count for _, count in runs) < numel]


def main(folders):
    apply_workarounds()
    from sglang.srt import distributed
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.layers.dp_attention import initialize_dp_attention
    from sglang.srt.model_loader import loader
    from sglang.srt.server_args import ServerArgs, set_global_server_args_for_scheduler

    # The hybrid models would ask for CPU kernels that SGLang's wheel lacks.
    with mock.patch("torch.ops.sgl_kernel", create=True):
        from sglang.srt.models import qwen3_5, qwen3_next
    qwen3_5._is_cpu = qwen3_next._is_cpu = False

    options = {"device": "cpu", "dtype": "float32", "attention_backend": "torch_native", "mm_attention_backend": "sdpa"}
    set_global_server_args_for_scheduler(arguments := ServerArgs(str(folders[0]), **options))
    distributed.init_distributed_environment(1, 0, f"file://{folders[0]}/rendezvous", 0, "gloo")
    distributed.initialize_model_parallel(backend="gloo")
    initialize_dp_attention(arguments, ModelConfig.from_server_args(arguments))

    def built(folder, **options):
        return loader._initialize_model(ModelConfig(str(folder), dtype="float32", **options), LoadConfig())

    for folder in folders:
        try:
            spec, model = load_spec(folder), built(folder)
            found = described(model) | {"unread": left_unread(model, spec.hf_shapes() | spec.frozen_shapes())}
            if spec.mtp:
                draft = built(folder, is_draft_model=True)
                found["unread"] += left_unread(draft, hf_shapes(spec.mtp_weights()), is_draft=True)
        except Exception:
            found = traceback.format_exc()
        torch.save(found, folder / "sglang.pt")


if __name__ == "__main__":
    main(list(map(Path, sys.argv[1:])))
