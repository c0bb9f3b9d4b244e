"""Megatron's TransformerLayer, filled with the modules that a layer's blocks build."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

from slime.config.layout import ModelShard
from slime.layers.block import Block
from slime.layers.decoder import DecoderLayer
from slime.layers.kernels.lora import multiply
from slime.layers.kernels.plain import Kernels, zero_centered_norm

# The flags of a block that Megatron's modules read from a TransformerConfig.
_CONFIG_FLAGS = (
    "ffn_hidden_size",
    "num_attention_heads",
    "num_query_groups",
    "kv_channels",
    "add_qkv_bias",
    "qk_layernorm",
    "attention_output_gate",
)


@dataclass(frozen=True)
class BuildContext:
    """What a block needs to build its module on one rank."""

    config: TransformerConfig
    shard: ModelShard
    kernels: Kernels
    device: torch.device
    may_use_cudnn: bool
    layer_number: int = 1  # within the pipeline stage, from 1

    def config_for(self, block: Block) -> TransformerConfig:
        """Return the model's config with this block's sizes, which need not be those of other layers."""
        config = copy.copy(self.config)
        vars(config).update(config_options(block.flags()))
        return config


def config_options(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of a TransformerConfig that these flags give."""
    return {name: flags[name] for name in _CONFIG_FLAGS if name in flags}


def layer_spec(layer: DecoderLayer, context: BuildContext) -> ModuleSpec:
    """Return the ModuleSpec from which Megatron's TransformerBlock builds `layer`."""

    def build(layer_number: int, **_: Any) -> torch.nn.Module:
        return layer.build(replace(context, layer_number=layer_number))

    return ModuleSpec(_Built, params={"build": build})


class LocalLinear(torch.nn.Module):
    """A linear layer that does no communication. With `ends`, it has a matrix for each expert's run of tokens."""

    weight: torch.nn.Parameter

    def forward(self, inputs: torch.Tensor, ends: torch.Tensor | None = None) -> torch.Tensor:
        return multiply(inputs, self.weight.mT, ends)


def unallocated(*size: int, module: LocalLinear | None = None, **attributes: bool) -> Any:
    """Return a module with one weight, which takes no memory yet."""
    module = module or LocalLinear()
    module.weight = torch.nn.Parameter(torch.empty(()).expand(size))
    vars(module.weight).update(attributes)
    return module


def column_linear(config: TransformerConfig, inputs: int, outputs: int) -> ColumnParallelLinear:
    return ColumnParallelLinear(inputs, outputs, config=config, init_method=config.init_method, bias=False)


def row_linear(config: TransformerConfig, inputs: int, outputs: int) -> RowParallelLinear:
    options = {"bias": False, "input_is_parallel": True, "skip_bias_add": True}
    return RowParallelLinear(inputs, outputs, config=config, init_method=config.init_method, **options)


class _Built:
    """Lets a function stand where Megatron wants a class to call."""

    def __new__(cls, build: Any, **options: Any) -> Any:
        return build(**options)


class RMSNormModule(torch.nn.RMSNorm):
    """Torch's RMS norm. Megatron's wrapper refuses sequence parallelism, and prefers Transformer Engine or Apex."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps)
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel


class ZeroCenteredNormModule(RMSNormModule):
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return zero_centered_norm(inputs, self.weight, self.eps)


def norm_module(zero_centered: bool) -> type[RMSNormModule]:
    return ZeroCenteredNormModule if zero_centered else RMSNormModule


class DecoderLayerModule(TransformerLayer):
    """Megatron's layer, with a forward that has sandwich norms, and adds to the residual stream within a norm."""

    def __init__(self, block: DecoderLayer, context: BuildContext) -> None:
        children = list(block.children())
        keys = {f"{child.name}.": f"{child.fused_into}.layer_norm_" for child in children if child.fused_into}
        super().__init__(
            context.config, TransformerLayerSubmodules(sharded_state_dict_keys_map=keys), context.layer_number
        )
        for child in children:  # in place of Megatron's identities
            setattr(self, child.name, child.block.build(context))
        self._block, self._kernels = block, context.kernels

    def forward(self, hidden_states: torch.Tensor, *, packed_seq_params: Any, **_: Any) -> tuple[torch.Tensor, None]:
        hidden, normed = self._add_norm(hidden_states, None, self.input_layernorm)
        branch = self.self_attention(normed, packed_seq_params=packed_seq_params)[0]
        if self._block.has_post_attention_norm:
            branch = self.post_self_attn_layernorm(branch)
        hidden, normed = self._add_norm(hidden, branch, self.pre_mlp_layernorm)
        branch = self.mlp(normed)[0]
        if self._block.has_post_mlp_norm:
            branch = self.post_mlp_layernorm(branch)
        return hidden + branch, None

    def _add_norm(self, hidden: torch.Tensor, branch: torch.Tensor | None, norm: Any) -> tuple[torch.Tensor, ...]:
        if type(norm) is RMSNormModule and not (norm._forward_hooks or norm._forward_pre_hooks):  # a plugin's
            return self._kernels.add_norm(hidden, branch, norm.weight, self._block.norm.eps)
        hidden = hidden if branch is None else hidden + branch
        return hidden, norm(hidden)
