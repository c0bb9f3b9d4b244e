"""Fills a run's adapters, and exports them: merged into their base, and as a PEFT adapter."""

import functools
import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open

from slime.checkpoint.export_folder import ADAPTER_FOLDER
from slime.checkpoint.folder import torch_dist_folder
from slime.checkpoint.hf_export import HuggingFaceExport
from slime.checkpoint.hf_weights import HuggingFaceWeights
from slime.checkpoint.lora_source import PEFT_CONFIG, PEFT_PREFIX, PEFT_WEIGHTS, PeftAdapter
from slime.checkpoint.safetensors_writer import StreamedTensor, write_json, write_safetensors
from slime.checkpoint.torch_dist_index import TorchDistIndex, is_of_tower
from slime.checkpoint.torch_dist_reader import read_slices
from slime.checkpoint.weights import slices_of
from slime.core.durable_files import make_folder
from slime.core.errors import UsageError
from slime.layers.kernels.lora import merge_into
from slime.layers.lora import module_of
from slime.layers.weights import HfSlice, Weight
from slime.models import ModelSpec, load_spec


def initialize_adapters(tensors: Mapping[Weight, torch.Tensor], seed: int) -> None:
    """Draw each A as PEFT does, the same in any layout. B stays zero, so training starts at the base."""
    for weight, tensor in tensors.items():
        if weight.key.endswith("lora_A.weight"):
            for hf, view in weight.hf_views(tensor).items():
                generator = np.random.default_rng((seed, zlib.crc32(hf.name.encode())))
                whole = (2 * generator.random(hf.whole_shape, np.float32) - 1) / math.sqrt(hf.whole_shape[1])
                view.copy_(torch.from_numpy(whole[hf.slices]))


def load_peft_adapter(folder: Path, spec: ModelSpec, tensors: Mapping[Weight, torch.Tensor]) -> None:
    adapter = PeftAdapter(folder, spec)
    with safe_open(adapter.file, "pt") as file:
        for weight, tensor in tensors.items():
            for hf, view in weight.hf_views(tensor).items():
                view.copy_(file.get_slice(adapter.keys[hf.name])[hf.slices])
            if not tensor.isfinite().all():
                raise UsageError(f"{adapter.file} has values in {weight.key} that are not finite. Name another.")


def load_saved_adapters(folder: Path, tensors: Mapping[Weight, torch.Tensor]) -> None:
    """Fill `tensors` from a checkpoint of adapters, which also holds a critic's head or a trained MTP layer."""
    slices = (item for weight, tensor in tensors.items() for item in slices_of(weight, tensor.view(-1)))
    read_slices(TorchDistIndex(folder), slices)


class MergedExport(HuggingFaceExport):
    """An export of a checkpoint of adapters. It has the matrices that the engines had, and the adapters beside them."""

    def __init__(
        self, index: TorchDistIndex, spec: ModelSpec, origin: Path, final: Path, base: Path, fp8: bool = False
    ) -> None:
        assert spec.lora
        self._lora, self._base_path = spec.lora, base
        self._base: TorchDistIndex | HuggingFaceWeights
        if folder := torch_dist_folder(base):
            self._base = TorchDistIndex(folder)
        else:
            self._base = HuggingFaceWeights(base, spec.with_vocab_size(load_spec(origin).vocab_size))
        self._tower = self._base  # a converted base has none, and the run then took the original's
        if spec.tower and isinstance(self._base, TorchDistIndex) and not self._base.has_tower:
            self._tower = HuggingFaceWeights(origin, spec.with_vocab_size(load_spec(origin).vocab_size))
        # By its Hugging Face name, each factor as a weight of its own.
        self._factors: dict[str, Weight] = {}
        for weight in spec.adapter_weights():
            for item in weight.slices:
                [hf] = item.hf_slices
                whole = replace(item, shape=hf.whole_shape, stored_offset=(*item.stored_offset[:-2], 0, 0))
                whole = replace(whole, hf_slices=(HfSlice(hf.name, hf.whole_shape, (0, 0), hf.whole_shape),))
                self._factors[hf.name] = replace(weight, shape=hf.whole_shape, slices=(whole,))
        super().__init__(index, spec, origin, final, fp8)

    def finish(self, force: bool = False) -> None:
        make_folder(folder := self._unfinished / ADAPTER_FOLDER)
        tensors = {
            PEFT_PREFIX + name: StreamedTensor(self.dtype, weight.shape, functools.partial(self._factor_bytes, name))
            for name, weight in self._factors.items()
        }
        write_safetensors(folder / PEFT_WEIGHTS, tensors)
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": str(self._base_path),
            "r": self._lora.rank,
            "lora_alpha": int(self._lora.alpha) if self._lora.alpha % 1 == 0 else self._lora.alpha,
            "target_modules": self._target_modules(),
        }
        write_json(folder / PEFT_CONFIG, config)
        super().finish(force)

    def _target_modules(self) -> list[str]:
        """Name the adapted modules for PEFT: by their last part if all such have an adapter, and else in full."""
        names = [name for name in self._spec.hf_shapes() | self._spec.frozen_shapes() if name.endswith(".weight")]
        mixed = {module_of(name).rpartition(".")[2] for name in names if not self._lora.adapts(name)}
        parts = (name.removesuffix(".weight").rpartition(".") for name in names if self._lora.adapts(name))
        return sorted({f"{parent}.{leaf}" if leaf in mixed else leaf for parent, _, leaf in parts})

    def _as_stored(self, weight: Weight) -> Weight:
        return self._base.as_stored(weight) if isinstance(self._base, TorchDistIndex) else weight

    def _read(self, rows: Weight, hf_slice: HfSlice, index: TorchDistIndex) -> torch.Tensor:
        if rows.key.startswith("mtp."):  # it is trained whole
            return super()._read(rows, hf_slice, index)
        base = self._tower if is_of_tower(rows.key) else self._base
        if isinstance(base, TorchDistIndex):
            values = super()._read(rows, hf_slice, base)
        else:
            values = base.read(hf_slice).to(getattr(torch, self._dtype_of(rows)), copy=True).contiguous()
        if self._lora.adapts(hf_slice.name):
            parts = self._lora.b_slice(hf_slice), self._lora.a_slice(hf_slice)
            b, a = (self._factor(part.name)[part.slices] for part in parts)
            merge_into(values.view(hf_slice.shape), b, a, self._lora.scale)
        return values

    def _factor(self, name: str) -> torch.Tensor:
        weight = self._factors[name]
        return super()._read(weight, weight.slices[0].hf_slices[0], self._index)

    def _factor_bytes(self, name: str) -> Iterator[np.ndarray]:
        yield self._factor(name).view(-1).view(torch.uint8).numpy()
