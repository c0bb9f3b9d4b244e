"""Seeded batches that are hard to carry, each with what must arrive. Nothing here uses the packing code."""

import random
from typing import Any

import numpy as np
import torch

from slime.core.batch import Batch

Pair = tuple[Any, Any]  # what is sent, and what must arrive

_NUMPY_TOO = (
    *(torch.bool, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.int64),
    *(torch.float16, torch.float32, torch.float64, torch.complex64),
)
_DTYPES = (*_NUMPY_TOO, torch.bfloat16, torch.float8_e4m3fn)
_PLAIN = (None, True, -7, 1 << 80, 0.1, "", "naïve 文", b"\x00\xff", frozenset({1, 2}), np.float32(1.5))


def odd_batch(seed: int, samples: int, longest: int) -> tuple[Batch, Batch]:
    """Return a batch of `samples` samples with columns of up to `longest` entries, and what must arrive of it."""
    maker = _Maker(seed)
    makers = {
        "tokens": lambda: maker.disguise(maker.integers((maker.length(longest),), 1 << 31, torch.int64), lists=True),
        "loss_masks": lambda: maker.disguise(maker.integers((maker.length(longest),), 2, torch.int32), lists=True),
        "rollout_log_probs": lambda: maker.disguise(maker.bits((maker.length(longest),), torch.float32)),
        "teacher_log_probs": lambda: maker.disguise(torch.empty(0), lists=True),
        "rollout_routed_experts": lambda: maker.disguise(
            maker.integers(
                (maker.length(longest // 4), 3, 2),
                maker.choice((256, 300, 1 << 20)),
                maker.choice((torch.uint8, torch.int16, torch.int32, torch.int64)),
            )
        ),
        "multimodal_train_inputs": lambda: maker.dictionary(2) if maker.random() < 0.5 else (None, None),
        "train_metadata": lambda: maker.dictionary(1),
        "from_a_plugin": lambda: maker.anything(2),
    }
    columns = {name: _unzip([make() for _ in range(samples)]) for name, make in makers.items()}
    columns["rollout_mask_sums"] = maker.disguise(maker.integers((samples,), 999, torch.float32), lists=True)
    return {name: pair[0] for name, pair in columns.items()}, {name: pair[1] for name, pair in columns.items()}


def assert_identical(arrived: Any, expected: Any, device: str, where: str = "batch") -> None:
    """Assert that two values have the same types, shapes and bits."""
    assert type(arrived) is type(expected), f"{where} is a {type(arrived)}, not a {type(expected)}"
    if isinstance(expected, torch.Tensor):
        found, wanted = (
            (arrived.device.type, arrived.dtype, arrived.shape, arrived.requires_grad),
            (torch.device(device).type, expected.dtype, expected.shape, False),
        )
        assert found == wanted, f"{where} has the device, type, shape and need of gradients {found}, not {wanted}"
        assert _bytes(arrived) == _bytes(expected), f"{where} has other bits than were sent"
    elif isinstance(expected, dict):
        assert list(arrived) == list(expected), f"{where} has the keys {list(arrived)}, not {list(expected)}"
        for key, value in expected.items():
            assert_identical(arrived[key], value, device, f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(arrived) == len(expected), f"{where} has {len(arrived)} entries, not {len(expected)}"
        for index, value in enumerate(expected):
            assert_identical(arrived[index], value, device, f"{where}[{index}]")
    else:
        assert arrived == expected, f"{where} is {arrived!r}, not {expected!r}"


class _Maker(random.Random):
    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._numbers = np.random.default_rng(seed)

    def length(self, longest: int) -> int:
        return self.choice((0, 1, self.randint(0, longest), longest))

    def integers(self, shape: tuple[int, ...], end: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.tensor(self._numbers.integers(end, size=shape)).to(dtype)

    def bits(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Return a tensor of random bits, so that NaNs with payloads, infinities and subnormals occur."""
        count = int(np.prod(shape))
        data = self.integers(((count + 1) * dtype.itemsize,), 2 if dtype is torch.bool else 256, torch.uint8)
        return data.view(dtype)[:count].view(shape)

    def disguise(self, tensor: torch.Tensor, lists: bool = False) -> Pair:
        sent = tensor.clone()
        if tensor.ndim and self.random() < 0.4:
            sent = torch.empty((*tensor.shape, 2), dtype=tensor.dtype)[..., 1].copy_(tensor)
        form = self.choice(("tensor", "gradients", "array", "read-only", "big-endian", "list" if lists else "array"))
        if form == "gradients" and tensor.is_floating_point():
            return sent.requires_grad_(), tensor
        if form in ("tensor", "gradients") or tensor.dtype not in _NUMPY_TOO:
            return sent, tensor
        array = sent.numpy()
        if form == "big-endian":
            array = array.astype(array.dtype.newbyteorder(">"))
        if form == "read-only":
            array.flags.writeable = False
        return array.tolist() if form == "list" else array, tensor

    def dictionary(self, depth: int) -> Pair:
        keys = self.sample(("pixels", "grid", 3, ("a", 1)), self.randint(0, 3))
        sent, expected = _unzip([self.anything(depth) for _ in keys])
        return dict(zip(keys, sent, strict=True)), dict(zip(keys, expected, strict=True))

    def anything(self, depth: int) -> Pair:
        kind = self.choice(("plain", "array", "array", *(("dict", list, tuple) if depth else ())))
        if kind == "plain":
            return (self.choice(_PLAIN),) * 2
        if kind == "array":
            shape = tuple(self.randint(0, 5) for _ in range(self.randint(0, 3)))
            return self.disguise(self.bits(shape, self.choice(_DTYPES)))
        if isinstance(kind, type):
            sent, expected = _unzip([self.anything(depth - 1) for _ in range(self.randint(0, 3))])
            return kind(sent), kind(expected)
        return self.dictionary(depth - 1)


def _unzip(pairs: list[Pair]) -> Pair:
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def _bytes(tensor: torch.Tensor) -> bytes:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor)
    return flat.view(torch.uint8).numpy().tobytes()
