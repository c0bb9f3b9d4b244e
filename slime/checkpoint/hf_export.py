"""Turns a torch_dist checkpoint into a Hugging Face folder, a few rows at a time."""

import functools
import shutil
from collections import defaultdict
from collections.abc import Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from slime.checkpoint.draft_folder import DRAFT_FOLDER
from slime.checkpoint.export_folder import (
    MARKER,
    copied_files,
    discard_unfinished_export,
    publish_export,
    unfinished_export,
)
from slime.checkpoint.hf_weights import HuggingFaceWeights
from slime.checkpoint.mtp_source import holds_mtp
from slime.checkpoint.safetensors_writer import (
    DTYPES,
    StreamedTensor,
    Tensors,
    split_into_shards,
    write_config,
    write_json,
    write_safetensors,
    write_shard_index,
)
from slime.checkpoint.stop_tokens import add_to_export
from slime.checkpoint.torch_dist_index import TorchDistIndex
from slime.checkpoint.torch_dist_reader import read_slices
from slime.checkpoint.weights import slices_of, split_by_rows
from slime.core.durable_files import durable_file, make_folder, write_durably
from slime.core.errors import UsageError
from slime.layers.fp8 import DTYPE, block_counts, is_quantized, quantization_config, scale_name
from slime.layers.kernels.fp8 import quantize_weight
from slime.layers.weights import HfSlice, Weight, hf_shapes
from slime.models import ModelSpec, load_spec
from slime.models.hf_config import read_hf_config, with_text_keys


def write_config_and_tokenizer(folder: Path, origin: Path, spec: ModelSpec, dtype: str, fp8: bool = False) -> None:
    """Copy the files of the model `origin` that are no weights, with a config that describes `spec` in `dtype`."""
    for name in copied_files(origin):
        make_folder((folder / name).parent)
        write_durably(folder / name, (origin / name).read_bytes())
    config = with_text_keys(read_hf_config(origin), {"vocab_size": spec.vocab_size})
    config.pop("quantization_config", None)
    if fp8:
        config["quantization_config"] = quantization_config()
    if load_spec(origin).head != spec.head:
        config = with_text_keys(config, untie := {"tie_word_embeddings": False}) | untie
    write_config(folder, config, dtype)


def _in_fp8(tensors: Tensors) -> Tensors:
    """Return the tensors with each projection quantized as a sync does it, and followed by its scales."""
    known_scales: dict[str, torch.Tensor] = {}  # they may be in another file, and then have to be computed again

    def values(name: str) -> list[np.ndarray]:
        plain = tensors[name]
        weight = torch.from_numpy(np.concatenate(list(plain.chunks()))).view(getattr(torch, plain.dtype))
        quantized, known_scales[name] = quantize_weight(weight.view(plain.shape))
        return [quantized.contiguous().view(torch.uint8).numpy()]

    def scales(name: str) -> list[np.ndarray]:
        if name not in known_scales:
            values(name)
        return [known_scales[name].numpy()]

    found = {}
    for name, tensor in tensors.items():
        found[name] = tensor
        if is_quantized(name):
            found[name] = StreamedTensor(DTYPE, tensor.shape, functools.partial(values, name))
            found[scale_name(name)] = StreamedTensor(
                "float32", block_counts(tensor.shape), functools.partial(scales, name)
            )
    return found


class HuggingFaceExport:
    """An export in the checkpoint's dtype or FP8. One writer calls `begin`, each its `write`, then one `finish`."""

    def __init__(self, index: TorchDistIndex, spec: ModelSpec, origin: Path, final: Path, fp8: bool = False) -> None:
        self._fp8 = fp8
        self._index, self._spec, self._origin, self._final = index, spec, origin, final
        self._unfinished, weights = unfinished_export(final), spec.weights()
        if holds_mtp(index, spec):
            weights += spec.mtp_weights()
        self.dtype = index.tensor((spec.adapter_weights() or weights)[0].key).dtype
        if self.dtype not in DTYPES or self.dtype == DTYPE:
            raise UsageError(f"{index.folder} holds {self.dtype}. Name a checkpoint in bfloat16, float16 or float32.")
        slices: dict[str, list[tuple[Weight, HfSlice]]] = defaultdict(list)
        for rows in (rows for weight in weights for rows in split_by_rows(self._as_stored(weight))):
            for hf_slice in rows.slices[0].hf_slices:
                if hf_slice.shape[0]:  # else it is all padding
                    slices[hf_slice.name].append((rows, hf_slice))
        if spec.mtp and holds_mtp(index, spec):  # it has learnt with the policy's, not with the original's copies
            embedding, layer = f"{spec.hf_prefix}.embed_tokens.weight", spec.mtp.hf_names.layer
            head = embedding if spec.head.is_tied else "lm_head.weight"
            copies = {f"{layer}.embed_tokens.weight": embedding, f"{layer}.shared_head.head.weight": head}
            slices |= {name: slices[copies[name]] for name in self._untrained(()) if name in copies}
        tensors = {
            name: StreamedTensor(self._dtype_of(own[0][0]), own[0][1].whole_shape, functools.partial(self._chunks, own))
            for name, own in slices.items()
        } | self._untrained(slices.keys())
        self._shards = split_into_shards(_in_fp8(tensors) if fp8 else tensors)

    def begin(self) -> None:
        discard_unfinished_export(self._final)
        make_folder(self._unfinished)

    def write(self, threads: int, writer: int = 0, writers: int = 1) -> None:
        names = list(self._shards)[writer::writers]
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda name: write_safetensors(self._unfinished / name, self._shards[name]), names))

    def finish(self, force: bool = False) -> None:
        write_config_and_tokenizer(self._unfinished, self._origin, self._spec, self.dtype, self._fp8)
        if (eagle3 := self._index.folder / DRAFT_FOLDER).is_dir():
            make_folder(self._unfinished / DRAFT_FOLDER)
            for path in eagle3.iterdir():
                with path.open("rb") as source, durable_file(self._unfinished / DRAFT_FOLDER / path.name) as copy:
                    shutil.copyfileobj(source, copy)
        add_to_export(self._index.folder, self._unfinished)
        adapter = {"has_adapter": True} if self._spec.lora else {}
        write_json(self._unfinished / MARKER, {"checkpoint": self._index.folder.name} | adapter)
        write_shard_index(self._unfinished, self._shards)
        publish_export(self._final, force)

    def _untrained(self, trained: Container[str]) -> Tensors:
        """Return the original's tensors that no checkpoint holds, such as a vision tower's, in the export's dtype."""
        frozen, prefixes = self._spec.frozen_shapes(), self._spec.untrained_prefixes
        if not frozen and not prefixes:
            return {}
        source = HuggingFaceWeights(self._origin, self._spec.with_vocab_size(load_spec(self._origin).vocab_size))

        in_fp32 = hf_shapes(weight for weight in self._spec.mtp_weights() if weight.is_buffer)

        def dtype_of(name: str) -> str:
            return "float32" if name in in_fp32 else self.dtype

        def chunks(name: str) -> list[np.ndarray]:
            return [source.read_whole(name).to(getattr(torch, dtype_of(name))).reshape(-1).view(torch.uint8).numpy()]

        return {
            name: StreamedTensor(dtype_of(name), shape, functools.partial(chunks, name))
            for name, shape in source.shapes.items()
            if name in frozen or (name.startswith(prefixes) and name not in trained)
        }

    def _dtype_of(self, weight: Weight) -> str:
        return "float32" if weight.is_buffer else self.dtype

    def _chunks(self, slices: list[tuple[Weight, HfSlice]]) -> Iterator[np.ndarray]:
        for rows, hf_slice in slices:
            yield self._read(rows, hf_slice, self._index).view(-1).view(torch.uint8).numpy()

    def _as_stored(self, weight: Weight) -> Weight:
        return self._index.as_stored(weight)

    def _read(self, rows: Weight, hf_slice: HfSlice, index: TorchDistIndex) -> torch.Tensor:
        dtype = self._dtype_of(rows)
        buffer = np.empty(rows.numel * DTYPES[dtype][1], np.uint8)  # NumPy's, as in the reader
        tensor = torch.from_numpy(buffer).view(getattr(torch, dtype)).view(rows.shape)
        read_slices(index, slices_of(rows, tensor.view(-1), padded=False), in_threads=False)
        return rows.hf_views(tensor)[hf_slice].contiguous()
