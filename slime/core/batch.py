"""The columns of a training batch. Conversion, the split among ranks, and packing all follow from this table."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

Batch = dict[str, Any]
IMAGES = "multimodal_train_inputs"  # the column that has them


class Layout(Enum):
    RAGGED = auto()  # one tensor per local sample
    STACKED = auto()  # one tensor, with an element per local sample
    VALUES = auto()  # a list, with a Python value per local sample
    WHOLE_ROUND = auto()  # a list over all samples, the same on each rank
    SCHEDULE = auto()  # made by the split


@dataclass(frozen=True)
class Column:
    layout: Layout
    dtype: str | None = None  # on the training rank; without one, each array arrives with its own
    wire: str | None = None  # in transit, if that is narrower
    ndim: int = 1

    def to_array(self, value: Any) -> np.ndarray:
        """Convert a list, array or tensor to its wire format. Raise ValueError if that loses data."""
        dtype = self.wire or self.dtype
        is_array = type(value) is np.ndarray and value.ndim == self.ndim
        if is_array and (value.dtype == dtype if dtype else value.dtype.metadata):
            return value
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            value = (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy()
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            raise ValueError("it holds something other than numbers")
        if array.ndim != self.ndim:
            raise ValueError(f"it has {array.ndim} dimensions, not {self.ndim}")
        dtype = dtype or (array.dtype.name if isinstance(value, np.ndarray) else "int32")
        with np.errstate(invalid="ignore"):
            converted = array.astype(dtype, copy=False)
        if converted is not array and converted.dtype.kind != "f" and not np.array_equal(converted, array):
            raise ValueError(f"it holds {array[converted != array][0]}, which is not a whole number that fits {dtype}")
        return converted if self.dtype else _narrowed(converted)


def arrival_dtype(array: np.ndarray) -> str:
    metadata = array.dtype.metadata
    return metadata.get("arrives_as", array.dtype.name) if metadata else array.dtype.name


def _narrowed(array: np.ndarray) -> np.ndarray:
    """Store integers, such as expert ids, in the narrowest dtype that fits. Its metadata keeps the original dtype."""
    if array.dtype.kind in "iu" and array.size:
        low, high = array.min(), array.max()
        for narrow in np.iinfo(np.uint8), np.iinfo(np.int16):
            if narrow.dtype.itemsize < array.itemsize and narrow.min <= low and high <= narrow.max:
                return array.astype(np.dtype(narrow.dtype, metadata={"arrives_as": array.dtype.name}))
    return array


COLUMNS = {
    "tokens": Column(Layout.RAGGED, "int64", wire="int32"),
    "loss_masks": Column(Layout.RAGGED, "int32", wire="uint8"),
    "rollout_log_probs": Column(Layout.RAGGED, "float32"),
    "teacher_log_probs": Column(Layout.RAGGED, "float32"),
    "rollout_top_p_token_ids": Column(Layout.RAGGED, "int32"),
    "rollout_top_p_token_offsets": Column(Layout.RAGGED, "int32"),
    "rollout_routed_experts": Column(Layout.RAGGED, ndim=3),
    "rollout_mask_sums": Column(Layout.STACKED, "float32"),
    "response_lengths": Column(Layout.VALUES),
    "truncated": Column(Layout.VALUES),
    "sample_indices": Column(Layout.VALUES),
    "group_indices": Column(Layout.VALUES),
    "rollout_ids": Column(Layout.VALUES),
    "rewards": Column(Layout.VALUES),
    "source_names": Column(Layout.VALUES),
    "round_number": Column(Layout.VALUES),
    "multimodal_train_inputs": Column(Layout.VALUES),
    "train_metadata": Column(Layout.VALUES),
    "raw_reward": Column(Layout.WHOLE_ROUND),
    "total_lengths": Column(Layout.WHOLE_ROUND),
    "partition": Column(Layout.SCHEDULE),
    "micro_batch_indices": Column(Layout.SCHEDULE),
    "num_microbatches": Column(Layout.SCHEDULE),
    "global_batch_sizes": Column(Layout.SCHEDULE),
    "step_token_counts": Column(Layout.SCHEDULE),
}
