"""The steps of Gated DeltaNet in plain torch, for the trainer and the embedded engine. They compute in float32."""

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu, softplus

from slime.layers.gated_delta_net import CHUNK_SIZE, GatedDeltaNet

L2_EPS = 1e-6  # as in fla and SGLang


def split_projections(block: GatedDeltaNet, mixed: Tensor, ranks: int = 1) -> tuple[Tensor, ...]:
    """Split one of `ranks` shards of the input projection into QKV, output gate, write strengths and time steps."""
    sizes = [size // ranks for size in block.projection_sizes]
    if not block.hf_grouped:
        return tuple(mixed.split([sum(sizes[:3]), *sizes[3:]], -1))
    groups, parts = block.num_key_heads // ranks, list[Tensor]()
    for rows, own in zip(mixed.split([sum(sizes[:4]), sum(sizes[4:])], -1), (sizes[:4], sizes[4:]), strict=True):
        parts += [part.flatten(-2) for part in rows.unflatten(-1, (groups, -1)).split([n // groups for n in own], -1)]
    return torch.cat(parts[:3], -1), *parts[3:]


def split_heads(block: GatedDeltaNet, qkv: Tensor, ranks: int = 1) -> tuple[Tensor, Tensor, Tensor]:
    """Return the queries and keys, as unit vectors in float32, and the values."""
    query, key, value = qkv.split([size // ranks for size in block.qkv_sizes], -1)
    query, key = (_unit(heads.float().unflatten(-1, (-1, block.key_dim))) for heads in (query, key))
    return query, key, value.unflatten(-1, (-1, block.value_dim))


def log_decay(time_steps: Tensor, log_rates: Tensor, bias: Tensor) -> Tensor:
    """Return the log of the share of each head's state that outlasts a token."""
    return -log_rates.float().exp() * softplus(time_steps.float() + bias)


def convolve(inputs: Tensor, weight: Tensor) -> Tensor:
    """Return the SiLU of a depthwise convolution over [..., tokens, channels], with width - 1 fewer tokens."""
    return silu((inputs.float().unfold(-2, weight.shape[-1], 1) * weight.float()).sum(-1)).to(inputs.dtype)


def gated_norm(inputs: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    return (rms_norm(inputs.float(), weight.shape, weight.float(), eps) * silu(gate.float())).to(inputs.dtype)


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, strength: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Run the gated delta rule from `state`, and return the outputs and the last state.

    Inputs are [..., tokens, heads, width], or [..., tokens, heads] for the log `decay` and the `strength`. A state is
    [..., heads, key width, value width]. For each token, with unit queries and keys:

        state = exp(decay) * state;  state += strength * outer(key, value - key @ state);  output = query @ state
    """
    dtype, repeats = value.dtype, value.shape[-2] // key.shape[-2]
    query, key = (heads.float().repeat_interleave(repeats, -2) for heads in (query, key))
    inputs = query * key.shape[-1] ** -0.5, key, value, decay[..., None], strength[..., None]
    outputs = []
    for chunk in zip(*(tensor.float().transpose(-2, -3).split(CHUNK_SIZE, -2) for tensor in inputs), strict=True):
        output, state = _chunk(*chunk, state=state)
        outputs.append(output)
    return torch.cat(outputs, -2).transpose(-2, -3).to(dtype), state


def _chunk(*inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Advance by several tokens. What each writes depends on the earlier writes, which makes a triangular system."""
    query, key, value, decay, strength = inputs
    total = decay.cumsum(-2)
    since_start, between = total.exp(), (total - total.mT).tril().exp().tril()
    missing = strength * (value - since_start * key @ state)
    overlaps = strength * (key @ key.mT) * between
    writes = torch.linalg.solve_triangular(overlaps, missing, upper=False, unitriangular=True)
    outputs = since_start * query @ state + (query @ key.mT * between) @ writes
    return outputs, since_start[..., -1:, :] * state + (key.mT * between[..., -1:, :]) @ writes


def _unit(heads: Tensor) -> Tensor:
    return heads * (heads.square().sum(-1, keepdim=True) + L2_EPS).rsqrt()
