"""Workarounds for SGLang's block-wise FP8, written against 0.5.17."""

import json
from types import SimpleNamespace
from typing import Any

import torch

from slime.core.errors import RunError
from slime.layers.kernels.fp8 import dequantize_blocks, round_rows


def quantize_only_what_is_synced() -> None:
    """Keep the policy's `quantization_config` from its draft, and from its attention layers.

    Those would get scales for the KV cache, which no sync brings: random at the start, and lost in each release.
    """
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.layers.quantization.fp8 import Fp8Config
    from sglang.srt.layers.radix_attention import RadixAttention

    def initialized(config: Any, *arguments: Any, **options: Any) -> None:
        if options.get("is_draft_model"):
            overrides = json.loads(options.get("model_override_args", "{}")) | {"quantization_config": None}
            options |= {"model_override_args": json.dumps(overrides), "quantization": None}
        initialize(config, *arguments, **options)

    def method_of(config: Any, layer: torch.nn.Module, prefix: str) -> Any:
        if torch.cuda.is_available() and torch.cuda.get_device_capability()[0] != 9:
            raise RunError("FP8 engines need Hopper GPUs: on others, SGLang may repack weights. Add --no-rollout-fp8.")
        return None if isinstance(layer, RadixAttention) else stock_method(config, layer, prefix)

    initialize, ModelConfig.__init__ = ModelConfig.__init__, initialized
    stock_method, Fp8Config.get_quant_method = Fp8Config.get_quant_method, method_of


def allow_fp8_on_cpu() -> None:
    """Emulate the FP8 GEMMs, for which SGLang needs AMX. The weights keep the layout that they have on a GPU."""
    from sglang.srt.layers.moe import fused_moe_native
    from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
    from sglang.srt.layers.quantization.fp8 import Fp8Config, Fp8LinearMethod, Fp8MoEMethod

    def linear(_method: Any, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        outputs = (round_rows(x.flatten(0, -2)) @ dequantize_blocks(layer.weight, layer.weight_scale_inv).T).to(x.dtype)
        return (outputs if bias is None else outputs + bias).unflatten(0, x.shape[:-1])

    def experts(method: Any, layer: Any, dispatch_output: Any) -> Any:
        hidden = dispatch_output.hidden_states
        plain = SimpleNamespace(num_experts=layer.num_experts, moe_ep_size=layer.moe_ep_size)
        for name in "w13_weight", "w2_weight":
            matrices = map(dequantize_blocks, getattr(layer, name), getattr(layer, f"{name}_scale_inv"))
            setattr(plain, name, [matrix.to(hidden.dtype) for matrix in matrices])
        routing, config = dispatch_output.topk_output, method.moe_runner_config
        return StandardCombineInput(fused_moe_native.moe_forward_native(plain, hidden, routing, config))

    Fp8Config.get_supported_act_dtypes = classmethod(lambda _: [torch.bfloat16, torch.float32])
    Fp8LinearMethod.apply, Fp8MoEMethod.apply = linear, experts
    for method in Fp8LinearMethod, Fp8MoEMethod:
        method.process_weights_after_loading_block_quant = lambda *_: None
