"""The modules that the blocks build for the embedded engine and for drafts, with Hugging Face's names.

Weights start out unset. Activations are packed, one row for each token. The caller supplies the attention kernel.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from slime import layers
from slime.layers.fp8 import block_counts
from slime.layers.kernels import delta_rule
from slime.layers.kernels.fp8 import round_rows
from slime.layers.kernels.plain import zero_centered_norm
from slime.layers.kernels.rope import Rotation
from slime.layers.kernels.routing import choose_experts, expert_weights
from slime.layers.latent_attention import LATENT_NORM_EPS

# (queries, keys, values) -> the attention's output. Each tensor is [tokens, heads, head dim].
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
# (inputs [sequences, tokens, width], the sequences' states) -> the outputs and the new states.
Advance = Callable[[Tensor, list[Tensor]], tuple[Tensor, list[Tensor]]]
# (a layer's step, packed inputs) -> the packed outputs. The caller keeps the states.
Recur = Callable[[Advance, Tensor], Tensor]

# For so few tokens, MKL gains nothing from a second thread unless the weight is the left factor. In
# bfloat16 the GEMM is oneDNN's, which that would slow.
_FEW_ROWS = range(8, 64)


def _unset(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape), requires_grad=False)


class Linear(nn.Module):
    def __init__(self, rows: int, columns: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = _unset(rows, columns)
        self.bias = _unset(rows) if bias else None

    @property
    def matrix(self) -> Tensor:
        return self.weight

    def forward(self, inputs: Tensor) -> Tensor:
        if len(inputs) not in _FEW_ROWS or inputs.dtype != torch.float32:
            return functional.linear(inputs, self.matrix, self.bias)
        outputs = (self.matrix @ inputs.T).T.contiguous()
        return outputs if self.bias is None else outputs.add_(self.bias)


class Fp8Linear(Linear):
    """Holds a weight as an FP8 engine does, and emulates its GEMM: with rounded inputs, and a dequantized copy."""

    def __init__(self, plain: Linear) -> None:
        rows, columns = plain.weight.shape
        super().__init__(rows, columns, plain.bias is not None)
        self.weight_scale_inv = _unset(*block_counts((rows, columns)))
        self.dequantized = torch.empty(rows, columns)

    @property
    def matrix(self) -> Tensor:
        return self.dequantized

    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(round_rows(inputs).to(inputs.dtype))


class Norm(nn.Module):
    def __init__(self, size: int, eps: float, zero_centered: bool = False) -> None:
        super().__init__()
        self.weight, self._eps, self._zero_centered = _unset(size), eps, zero_centered

    def forward(self, inputs: Tensor) -> Tensor:
        if self._zero_centered:
            return zero_centered_norm(inputs, self.weight, self._eps)
        return functional.rms_norm(inputs, self.weight.shape, self.weight, self._eps)


class MLP(nn.Module):
    def __init__(self, block: layers.MLP) -> None:
        super().__init__()
        self._is_fused, self._names = block.hf_fused, block.hf_names
        gate, up, down = block.hf_names
        if block.hf_fused:
            self.gate_up_proj = Linear(2 * block.ffn_size, block.hidden_size)
        else:
            self.add_module(gate, Linear(block.ffn_size, block.hidden_size))
            self.add_module(up, Linear(block.ffn_size, block.hidden_size))
        self.add_module(down, Linear(block.hidden_size, block.ffn_size))

    def forward(self, inputs: Tensor) -> Tensor:
        if self._is_fused:
            gate, up = self.gate_up_proj(inputs).chunk(2, -1)
        else:
            gate, up = (getattr(self, name)(inputs) for name in self._names[:2])
        return getattr(self, self._names[2])(functional.silu(gate, inplace=True).mul_(up))


class MoE(nn.Module):
    def __init__(self, block: layers.MoE) -> None:
        super().__init__()
        self._block = block
        self.gate = Linear(block.num_experts, block.expert.hidden_size)
        self.experts = nn.ModuleList(MLP(block.expert) for _ in range(block.num_experts))
        if router := block.sigmoid_router:
            owner, _, name = router.hf_bias_name.rpartition(".")
            self.get_submodule(owner).register_parameter(name, _unset(block.num_experts))
        if shared := block.shared:
            self.add_module(shared.hf_name, MLP(shared.mlp))
            self.shared_expert_gate = Linear(1, shared.mlp.hidden_size) if shared.is_gated else None

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs, and each token's experts, the likeliest first."""
        logits, router = functional.linear(inputs.float(), self.gate.weight.float()), self._block.sigmoid_router
        chosen = choose_experts(self._block, logits, self.get_parameter(router.hf_bias_name) if router else None)
        weights = expert_weights(self._block, logits, chosen)
        outputs = torch.zeros_like(inputs, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            rows, places = torch.where(chosen == expert)
            outputs.index_add_(0, rows, self.experts[expert](inputs[rows]) * weights[rows, places, None])
        if shared := self._block.shared:
            scale = 1 if self.shared_expert_gate is None else self.shared_expert_gate(inputs).sigmoid()
            outputs += scale * self.get_submodule(shared.hf_name)(inputs)
        return outputs.to(inputs.dtype), chosen


class Attention(nn.Module):
    def __init__(self, block: layers.Attention) -> None:
        super().__init__()
        self._block, eps = block, block.qk_norm_eps
        self.q_proj = Linear(block.q_proj_size, block.input_size, block.qkv_bias)
        self.k_proj = Linear(block.kv_size, block.input_size, block.qkv_bias)
        self.v_proj = Linear(block.kv_size, block.input_size, block.qkv_bias)
        self.o_proj = Linear(block.hidden_size, block.q_size)
        self.q_norm = nn.Identity() if eps is None else Norm(block.head_dim, eps, block.qk_norm_zero_centered)
        self.k_norm = nn.Identity() if eps is None else Norm(block.head_dim, eps, block.qk_norm_zero_centered)

    def forward(self, inputs: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        queries, gate = self._heads(self.q_proj(inputs)), None
        if self._block.has_output_gate:
            queries, gate = queries.unflatten(1, (-1, 2)).unbind(2)
        outputs = attend(rotation.apply(self.q_norm(queries)), *self.keys_and_values(inputs, rotation))
        return self.o_proj((outputs if gate is None else outputs * gate.sigmoid()).flatten(1))

    def keys_and_values(self, inputs: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        return rotation.apply(self.k_norm(self._heads(self.k_proj(inputs)))), self._heads(self.v_proj(inputs))

    def copy_keys_to_queries(self) -> None:
        """Give each query head the weights of its key head, so that a token attends mostly to itself."""
        keys = self.k_proj.weight.view(self._block.num_kv_heads, 1, -1)
        self.q_proj.weight.view(len(keys), -1, keys.shape[2]).copy_(keys)

    def _heads(self, rows: Tensor) -> Tensor:
        return rows.unflatten(1, (-1, self._block.head_dim))


class _WideNorm(Norm):
    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs.flatten(1)).view_as(inputs)


class WideNormAttention(Attention):
    def __init__(self, block: layers.WideNormAttention) -> None:
        super().__init__(block)
        self.q_norm, self.k_norm = (_WideNorm(size, block.qk_norm_eps or 0.0) for size in (block.q_size, block.kv_size))


class LatentAttention(nn.Module):
    """MLA in its absorbed form: the heads attend to the latents themselves, which the cache holds as key and value."""

    def __init__(self, block: layers.LatentAttention) -> None:
        super().__init__()
        self._block, hidden, heads = block, block.hidden_size, block.num_heads
        if block.q_rank:
            self.q_a_proj = Linear(block.q_rank, hidden)
            self.q_a_layernorm = Norm(block.q_rank, LATENT_NORM_EPS)
            self.q_b_proj = Linear(heads * block.qk_dim, block.q_rank)
        else:
            self.q_proj = Linear(heads * block.qk_dim, hidden)
        self.kv_a_proj_with_mqa = Linear(block.kv_rank + block.rope.dim, hidden)
        self.kv_a_layernorm = Norm(block.kv_rank, LATENT_NORM_EPS)
        self.kv_b_proj = Linear(heads * (block.nope_dim + block.value_dim), block.kv_rank)
        self.o_proj = Linear(hidden, heads * block.value_dim)

    def forward(self, inputs: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        block = self._block
        queries = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(inputs))) if block.q_rank else self.q_proj(inputs)
        plain, rotary = queries.unflatten(1, (block.num_heads, -1)).split([block.nope_dim, block.rope.dim], 2)
        by_head = self.kv_b_proj.matrix.unflatten(0, (block.num_heads, -1))
        to_keys, to_values = by_head.split([block.nope_dim, block.value_dim], 1)
        queries = torch.cat([torch.einsum("thn,hnl->thl", plain, to_keys), rotation.apply(rotary)], 2)
        latent, rotary_key = self.kv_a_proj_with_mqa(inputs)[:, None].split([block.kv_rank, block.rope.dim], 2)
        entries = torch.cat([self.kv_a_layernorm(latent), rotation.apply(rotary_key)], 2)
        read = attend(queries * (block.softmax_scale * entries.shape[2] ** 0.5), entries, entries)
        return self.o_proj(torch.einsum("thl,hvl->thv", read[..., : block.kv_rank], to_values).flatten(1))


class GatedDeltaNet(nn.Module):
    def __init__(self, block: layers.GatedDeltaNet) -> None:
        super().__init__()
        self._block = block
        for name, rows in block.hf_projections.items():
            self.add_module(name, Linear(sum(rows), block.hidden_size))
        self.conv1d = nn.ParameterDict({"weight": _unset(sum(block.qkv_sizes), 1, block.conv_size)})
        self.A_log, self.dt_bias = _unset(block.num_value_heads), _unset(block.num_value_heads)
        self.norm = nn.ParameterDict({"weight": _unset(block.value_dim)})
        self.out_proj = Linear(block.hidden_size, block.value_size)

    def forward(self, inputs: Tensor, recur: Recur) -> Tensor:
        mixed = torch.cat([self.get_submodule(name)(inputs) for name in self._block.hf_projections], 1)
        return self.out_proj(recur(self._advance, mixed))

    def _advance(self, mixed: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        block, (history, state) = self._block, states
        qkv, gate, strength, steps = delta_rule.split_projections(block, mixed)
        qkv = torch.cat([history.to(qkv.dtype), qkv], 1)
        heads = delta_rule.split_heads(block, delta_rule.convolve(qkv, self.conv1d["weight"][:, 0]))
        decay = delta_rule.log_decay(steps, self.A_log, self.dt_bias)
        outputs, state = delta_rule.delta_rule(*heads, decay, strength.sigmoid(), state)
        outputs = delta_rule.gated_norm(outputs, gate.reshape(outputs.shape), self.norm["weight"], block.eps)
        return outputs.flatten(2), [qkv[:, mixed.shape[1] :].float(), state]


class DecoderLayer(nn.Module):
    input_layernorm: Norm
    post_attention_layernorm: Norm

    def __init__(self, block: layers.DecoderLayer) -> None:
        super().__init__()
        self._attention_name, self._mlp_name = block.attention.hf_name, block.mlp.hf_name
        self.post_self_attn_layernorm, self.post_mlp_layernorm = nn.Identity(), nn.Identity()
        for child in block.children():
            self.add_module(child.hf_name, child.block.build_inference())

    def forward(self, hidden: Tensor, *context: Rotation | Attend | Recur) -> tuple[Tensor, Tensor | None]:
        """Return the new hidden states, and each token's experts if any. `context` goes to the attention."""
        attended = self.get_submodule(self._attention_name)(self.input_layernorm(hidden), *context)
        hidden = hidden + self.post_self_attn_layernorm(attended)
        inputs, mlp = self.post_attention_layernorm(hidden), self.get_submodule(self._mlp_name)
        outputs, experts = mlp(inputs) if isinstance(mlp, MoE) else (mlp(inputs), None)
        return hidden + self.post_mlp_layernorm(outputs), experts


class MTP(nn.Module):
    """An MTP layer, whose parameters have their full Hugging Face names."""

    def __init__(self, block: layers.MTP) -> None:
        super().__init__()
        self._block, names = block, block.hf_names
        place(self, names.layer, block.layer.build_inference())  # first, since some families put the rest inside it
        place(self, names.projection, Linear(block.hidden_size, 2 * block.hidden_size))
        for name in names.embedding_norm, names.hidden_norm, names.final_norm:
            place(self, name, block.layer.norm.build_inference())

    def forward(self, hidden: Tensor, embeddings: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        embedding_norm, hidden_norm, projection, layer, final_norm = map(self.get_submodule, self._block.hf_names)
        both = [embedding_norm(embeddings), hidden_norm(hidden)]
        inputs = projection(torch.cat(both[::-1] if self._block.hidden_first else both, 1))
        return final_norm(layer(inputs, rotation, attend)[0])


def place(parent: nn.Module, name: str, item: nn.Module | nn.Parameter) -> None:
    """Register `item` under a dotted name, with empty modules on the way to it."""
    *path, last = name.split(".")
    for key in path:
        if not hasattr(parent, key):
            parent.add_module(key, nn.Module())
        parent = getattr(parent, key)
    setattr(parent, last, item)
