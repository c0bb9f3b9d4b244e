"""Block-wise FP8 as Hugging Face folders and SGLang have it: which tensors are quantized, and their scales."""

import re
from collections.abc import Iterable
from typing import Any

from slime.core.units import round_up
from slime.layers.weights import HfSlice, Size, Weight

BLOCK = 128  # a weight has a scale for each square of this side, and an activation for each run of this length
DTYPE = "float8_e4m3fn"
CUBLAS_DEPTH = 4 * BLOCK  # a GEMM's sum is padded to this, since cuBLAS wants the scales of a row in 16-byte units
QUANTIZED_AT_ONCE = 1 << 24  # elements of a weight, in a sync
_SCALE_SUFFIX = "_scale_inv"
_PROJECTION = re.compile(
    r"(?!.*\bvisual\.).*\.((q|k|v|o|q_a|q_b|kv_b|gate|up|gate_up|down|out)_proj|kv_a_proj_with_mqa"
    r"|in_proj_(qkv|z|qkvz)|w[123])\.weight"
)
# The other modules that a reader would take for linear layers.
_UNQUANTIZED = "lm_head gate shared_expert_gate in_proj_a in_proj_b in_proj_ba eh_proj input_proj mtp.fc model.visual"


def is_quantized(hf_name: str) -> bool:
    """Return whether a tensor is a projection of an attention, an MLP or an expert."""
    return bool(_PROJECTION.fullmatch(hf_name))


def quantized_slices(weights: Iterable[Weight]) -> list[HfSlice]:
    return [hf for weight in weights for item in weight.slices for hf in item.hf_slices if is_quantized(hf.name)]


def quantization_config() -> dict[str, Any]:
    """Return the entry of `config.json` that describes this format."""
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "modules_to_not_convert": _UNQUANTIZED.split(),
    }


def scale_name(hf_name: str) -> str:
    return hf_name + _SCALE_SUFFIX


def is_scale(name: str) -> bool:
    return name.endswith(_SCALE_SUFFIX)


def block_counts(shape: Iterable[int]) -> Size:
    return tuple(-(-length // BLOCK) for length in shape)


def scale_slice(hf: HfSlice) -> HfSlice:
    """Return the scales of the blocks that begin within a slice. So each belongs to one slice of the tensor."""
    first, stop = block_counts(hf.offset), block_counts(own.stop for own in hf.slices)
    shape = tuple(end - start for start, end in zip(first, stop, strict=True))
    return HfSlice(scale_name(hf.name), block_counts(hf.whole_shape), first, shape)


def block_rows(weight: Weight) -> tuple[int, list[range]]:
    """Lay out a fused weight with each Hugging Face slice in whole blocks of its own, and return the number of rows.

    Also return where each run of the weight's rows goes, or nothing if its blocks are those already.
    """
    runs, height = [], 0
    for item in weight.slices[: len(weight.slices) // (weight.shape[0] if weight.is_expert else 1)]:
        places = []
        for hf in item.hf_slices:
            places.append((height, hf.shape[0] // item.groups))
            height += round_up(hf.shape[0], BLOCK)
        runs += [
            range(at + group * rows, at + (group + 1) * rows) for group in range(item.groups) for at, rows in places
        ]
    return height, runs if any(len(run) % BLOCK for run in runs[:-1]) else []


def splits_blocks(hf: HfSlice) -> bool:
    """Return whether a slice begins or ends within a block of its tensor."""
    ends = zip(hf.slices, hf.whole_shape, strict=True)
    return any(own.start % BLOCK or (own.stop % BLOCK and own.stop < length) for own, length in ends)
