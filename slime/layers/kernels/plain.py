"""The memory-bound steps of a pass, in plain torch. `fused` has them as Triton kernels."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad, rms_norm, silu

from slime.layers.gated_delta_net import CHUNK_SIZE, GatedDeltaNet
from slime.layers.kernels import delta_rule
from slime.layers.kernels.lora import merge_into, multiply
from slime.layers.kernels.rope import Rotation
from slime.layers.kernels.routing import Permute, inverse, top_k

# Elements of a large temporary that exist at once. A CPU's stay in its cache, and need no fresh pages.
_CPU_BLOCK, _GPU_BLOCK = 1 << 20, 1 << 25


class SoftmaxRows(NamedTuple):
    """What the backward pass knows of each token. All are [tokens, 1]."""

    columns: Tensor
    logsumexp: Tensor
    entropy: Tensor
    by_log_prob: Tensor
    by_target: Tensor  # the same, but 0 if another process has the target's logit
    by_entropy: Tensor | None


class Lengths(NamedTuple):
    """The lengths of packed sequences, and what the kernels need of them."""

    lengths: list[int]
    cu_seqlens: Tensor
    cu_seqlens_cpu: Tensor
    positions: Tensor  # of each token in its sequence
    chunks: Tensor  # each chunk's sequence and index in it. fla would wait for the GPU to copy its own there

    @classmethod
    def of(cls, lengths: list[int], device: torch.device) -> "Lengths":
        on_host = torch.tensor([0, *itertools.accumulate(lengths)])
        positions = torch.cat([torch.arange(length, dtype=torch.int32) for length in lengths])
        chunks = [(number, index) for number, size in enumerate(lengths) for index in range(-(-size // CHUNK_SIZE))]
        starts, *others = (item.to(device, non_blocking=True) for item in (on_host, positions, torch.tensor(chunks)))
        return cls(lengths, starts, on_host, *others)


def zero_centered_norm(inputs: Tensor, weight: Tensor, eps: float | None) -> Tensor:
    """Return the RMS norm scaled by 1 + `weight`. That sum is never formed, as bfloat16 would round updates away."""
    normed = rms_norm(inputs, weight.shape, None, eps)
    return torch.addcmul(normed, normed, weight)


class Kernels:
    def add_norm(self, hidden: Tensor, branch: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """Return the residual stream with a `branch` added, and its RMS norm."""
        hidden = hidden if branch is None else hidden + branch
        return hidden, rms_norm(hidden, weight.shape, weight, eps)

    def swiglu(self, both: Tensor) -> Tensor:
        gate, up = both.chunk(2, -1)
        return silu(gate) * up

    def heads(
        self, mixed: Tensor, query_norm: Tensor | None, key_norm: Tensor | None, epsilon: float, rotation: Rotation
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return normed and rotated queries and keys, and values. `mixed` is [tokens, groups, queries + 2, width]."""
        query, key, value = (part.flatten(1, 2) for part in mixed.split([mixed.shape[2] - 2, 1, 1], 2))
        if query_norm is not None:
            width = mixed.shape[-1:]
            query, key = rms_norm(query, width, query_norm, epsilon), rms_norm(key, width, key_norm, epsilon)
        return rotation.apply(query), rotation.apply(key), value

    def convolved_heads(
        self, block: GatedDeltaNet, qkv: Tensor, weight: Tensor, sequences: Lengths
    ) -> Sequence[Tensor]:
        """Convolve each sequence, and return unit queries and keys, and values. `weight` is [channels, width]."""
        padded = (pad(own, (0, 0, weight.shape[1] - 1, 0)) for own in qkv.split(sequences.lengths))
        convolved = torch.cat([delta_rule.convolve(own, weight) for own in padded])
        return delta_rule.split_heads(block, convolved, sum(block.qkv_sizes) // len(weight))

    def delta_rule(
        self, inputs: Sequence[Tensor], sequences: Lengths, states: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Run the gated delta rule on each sequence, from `states` or from 0. Return the outputs and last states.

        `inputs` are the queries, keys, values, log decays and write strengths.
        """
        if states is None:
            key, value = inputs[1:3]
            size = len(sequences.lengths), value.shape[1], key.shape[2], value.shape[2]
            states = value.new_zeros(size, dtype=torch.float32)
        each = zip(*(tensor.split(sequences.lengths) for tensor in inputs), states, strict=True)
        outputs, last_states = zip(*itertools.starmap(delta_rule.delta_rule, each), strict=True)
        return torch.cat(outputs), torch.stack(last_states)

    def gated_norm(self, inputs: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        return delta_rule.gated_norm(inputs, gate, weight, eps)

    def softmax(self, hidden: Tensor, columns: Tensor, weight: Tensor, temperature: float) -> tuple[Tensor, ...]:
        """Return for each token the log-prob in its column, the entropy, the logsumexp, and the logits."""
        logits = _logits(hidden, weight, temperature)
        count = _block_rows(logits)
        blocks = map(_softmax, logits.split(count), columns.split(count))
        return *map(torch.cat, zip(*blocks, strict=True)), logits

    def softmax_gradient(
        self, hidden: Tensor, rows: SoftmaxRows, weight: Tensor, temperature: float, logits: Tensor | None = None
    ) -> Tensor:
        """Return the gradient of the logits, in the weight's dtype. It overwrites any `logits` kept from `softmax`."""
        grad = (_logits(hidden, weight, temperature) if logits is None else logits).sub_(rows.logsumexp)
        if rows.by_entropy is None:
            grad.exp_().mul_(-rows.by_log_prob)
        else:  # the entropy changes with a logit by -p (log p + H)
            probabilities = grad.exp()
            grad.add_(rows.entropy).mul_(-rows.by_entropy).sub_(rows.by_log_prob).mul_(probabilities)
            del probabilities
        return grad.scatter_(1, rows.columns, grad.gather(1, rows.columns) + rows.by_target).to(weight.dtype)

    def softmax_with_gradient(
        self, hidden: Tensor, columns: Tensor, weight: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return for each token the log-prob in its column, the entropy, and the first's gradient by the logits."""
        log_probs = _logits(hidden, weight, temperature).log_softmax(1)
        own, grad = log_probs.gather(1, columns), log_probs.exp().neg_()
        entropy = log_probs.mul_(grad).sum(1)
        del log_probs
        return own.squeeze(1), entropy, grad.scatter_(1, columns, -own.expm1()).to(weight.dtype)

    def router_logits(self, tokens: Tensor, weight: Tensor) -> Tensor:
        return linear(tokens.float(), weight.float())

    def top_k(self, scores: Tensor, count: int) -> Tensor:
        """Return the columns of each row's best scores, the best first."""
        return top_k(scores, count)

    def dispatch(self, tokens: Tensor, places: Tensor) -> Tensor:
        """Return the rows for the experts. `places` is [tokens, copies], and has the row of each copy of a token."""
        return Permute.apply(tokens.repeat_interleave(places.shape[1], 0), inverse(places.flatten()))

    def combine(self, rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
        """Return for each token the weighted sum of its rows."""
        copies = Permute.apply(rows, places.flatten()).unflatten(0, places.shape)
        return (weights[:, None].to(rows.dtype) @ copies).squeeze(1)

    def accumulate_experts(self, totals: Tensor, gradient: Tensor, inputs: Tensor, ends: Tensor) -> None:
        """Add `gradient.T @ inputs` over each expert's run of tokens to its matrix in `totals`, which is float32."""
        totals.add_(multiply(gradient.T, inputs, ends))

    def merged(self, weight: Tensor, b: Tensor, a: Tensor, scale: float) -> Tensor:
        """Return `weight + scale * b @ a`, rounded once."""
        return merge_into(weight.clone(), b, a, scale)

    def accumulate_gemm(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        """Add `left @ right` to `total`, which is float32."""
        if left.dtype == total.dtype:
            total.addmm_(left, right)
            return
        count = _block_rows(total)
        for rows, own in zip(total.split(count), left.split(count), strict=True):
            rows.add_(own @ right)


def _block_rows(matrix: Tensor) -> int:
    return max(1, (_CPU_BLOCK if matrix.is_cpu else _GPU_BLOCK) // matrix.shape[1])


def _softmax(logits: Tensor, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    log_probs = logits.log_softmax(1)
    entropy = -log_probs.exp().mul_(log_probs).sum(1)
    return log_probs.gather(1, columns).squeeze(1), entropy, logits[:, 0] - log_probs[:, 0]


def _logits(hidden: Tensor, weight: Tensor, temperature: float) -> Tensor:
    logits = (hidden @ weight.T).float()
    return logits if temperature == 1 else logits.div_(temperature)
