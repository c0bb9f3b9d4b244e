"""The parts of a Llama-like decoder, for the embedded engine and drafts, with Hugging Face's names.

Weights start out unset. Activations are packed, one row for each token. The caller supplies the attention itself.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from slime.config.shape import ModelShape
from slime.layers.kernels.rope import Rotation

# (layer, queries, keys, values) -> what the queries read. Each tensor is [tokens, heads, head width].
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
# For so few tokens, MKL gains nothing from a second thread unless the weight is the left factor.
_FEW_ROWS = range(8, 64)


def _unset(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape), requires_grad=False)


class Matrix(nn.Module):
    def __init__(self, rows: int, columns: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = _unset(rows, columns)
        self.bias = _unset(rows) if bias else None

    def forward(self, inputs: Tensor) -> Tensor:
        if len(inputs) not in _FEW_ROWS:
            return functional.linear(inputs, self.weight, self.bias)
        outputs = (self.weight @ inputs.T).T.contiguous()
        return outputs if self.bias is None else outputs.add_(self.bias)


class Norm(nn.Module):
    def __init__(self, width: int, epsilon: float) -> None:
        super().__init__()
        self.weight, self._epsilon = _unset(width), epsilon

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.rms_norm(inputs, self.weight.shape, self.weight, self._epsilon)


class Mlp(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate_proj = Matrix(inner, width)
        self.up_proj = Matrix(inner, width)
        self.down_proj = Matrix(width, inner)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.down_proj(functional.silu(self.gate_proj(inputs), inplace=True).mul_(self.up_proj(inputs)))


class Experts(nn.Module):
    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self._top_k, self._normalizes = shape.moe_router_topk, shape.normalizes_topk
        self.gate = Matrix(shape.num_experts, shape.hidden_size)
        self.experts = nn.ModuleList(
            Mlp(shape.hidden_size, shape.moe_ffn_hidden_size) for _ in range(shape.num_experts)
        )

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and each token's experts, the likeliest first."""
        shares, chosen = self.gate(inputs).softmax(-1, dtype=torch.float32).topk(self._top_k)
        if self._normalizes:
            shares /= shares.sum(-1, keepdim=True)
        outputs = torch.zeros_like(inputs, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            rows, places = torch.where(chosen == expert)
            outputs.index_add_(0, rows, self.experts[expert](inputs[rows]) * shares[rows, places, None])
        return outputs.to(inputs.dtype), chosen


class Attention(nn.Module):
    def __init__(self, shape: ModelShape, layer: int, input_width: int) -> None:
        super().__init__()
        self._layer, self._head_width = layer, shape.kv_channels
        self.q_proj = Matrix(shape.query_width, input_width, shape.add_qkv_bias)
        self.k_proj = Matrix(shape.kv_width, input_width, shape.add_qkv_bias)
        self.v_proj = Matrix(shape.kv_width, input_width, shape.add_qkv_bias)
        self.o_proj = Matrix(shape.hidden_size, shape.query_width)
        self.q_norm = Norm(shape.kv_channels, shape.norm_epsilon) if shape.qk_layernorm else nn.Identity()
        self.k_norm = Norm(shape.kv_channels, shape.norm_epsilon) if shape.qk_layernorm else nn.Identity()

    def forward(self, inputs: Tensor, rotation: Tensor, attend: Attend) -> Tensor:
        """`rotation` holds each token's row of the `rotary_cache`."""
        queries = _rotate(self.q_norm(self._heads(self.q_proj(inputs))), rotation)
        return self.o_proj(attend(self._layer, queries, *self.keys_and_values(inputs, rotation)).flatten(1))

    def keys_and_values(self, inputs: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor]:
        return _rotate(self.k_norm(self._heads(self.k_proj(inputs))), rotation), self._heads(self.v_proj(inputs))

    def _heads(self, rows: Tensor) -> Tensor:
        return rows.unflatten(1, (-1, self._head_width))


def _rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    return Rotation(rotation[:, :1], rotation[:, 1:]).apply(heads)
