"""The attention kernels inside torch 2.11 to 2.13, below its public functions."""

import torch


def causal_mask(query: torch.Tensor, key: torch.Tensor, window: int | None) -> torch.Tensor | None:
    """Return which keys each query sees, with the last query at the last key. None stands for SDPA's `is_causal`."""
    context, is_sliding = len(key) - len(query), window is not None and len(key) > window
    if not (context or is_sliding):
        return None
    mask = query.new_ones(len(query), len(key), dtype=torch.bool).tril_(context)
    return mask if window is None else mask.triu_(context - window + 1)


def flash_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    longest_query: int,
    longest_key: int,
    window: int | None = None,
) -> torch.Tensor:
    """Return causal attention over packed segments, with each one's last query at its last key.

    This is the kernel under `torch.nn.attention.varlen`, whose arguments change with each release of torch.
    """
    sliding = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    return torch.ops.aten._flash_attention_forward(
        query, key, value, cu_seqlens_q, cu_seqlens_k, longest_query, longest_key, 0.0, True, False, **sliding
    )[0]


def has_fast_dense_attention(device: torch.device, key_heads: int, head_width: int) -> bool:
    """Return whether cuDNN beats the varlen kernel: only on Hopper. Later GPUs and a lone key head are untested."""
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
    return is_hopper and key_heads > 1 and head_width <= 128 and head_width % 8 == 0


def dense_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, is_causal: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return one sequence's attention as [tokens, heads, head dim], and the logsumexp, which torch's API hides."""
    inputs, aten = map(_by_head, (query, key, value)), torch.ops.aten
    if query.is_cuda:
        result, logsumexp, *_ = aten._scaled_dot_product_cudnn_attention(*inputs, None, True, 0.0, is_causal)
    else:
        result, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(*inputs, 0.0, is_causal)
    return result[0].transpose(0, 1), logsumexp.reshape(-1, len(query)).T


def dense_attention_gradients(
    gradient: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    result: torch.Tensor,
    logsumexp: torch.Tensor,
    is_causal: bool,
) -> list[torch.Tensor]:
    """Return the gradients of query, key and value. `result` and `logsumexp` may be of attention to more keys."""
    inputs, aten = map(_by_head, (gradient, query, key, value, result)), torch.ops.aten
    logsumexp = logsumexp.T.contiguous()[None]
    if query.is_cuda:
        no_seed = query.new_empty((), dtype=torch.int64)
        options = no_seed, no_seed, None, None, None, len(query), len(key), 0.0, is_causal
        found = aten._scaled_dot_product_cudnn_attention_backward(*inputs, logsumexp[..., None], *options)
    else:
        found = aten._scaled_dot_product_flash_attention_for_cpu_backward(*inputs, logsumexp, 0.0, is_causal)
    return [tensor[0].transpose(0, 1) for tensor in found]


def _by_head(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[None].transpose(1, 2)
