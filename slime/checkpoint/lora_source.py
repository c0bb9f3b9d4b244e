"""Where a run's adapters come from: a PEFT folder, or a checkpoint that names its base. Needs no torch."""

import hashlib
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from slime.checkpoint.folder import damaged, torch_dist_folder
from slime.checkpoint.hf_weights import weight_files
from slime.checkpoint.torch_dist_index import TorchDistIndex
from slime.config.sections import TuningConfig
from slime.core.durable_files import write_durably
from slime.core.errors import UsageError
from slime.layers.lora import LoRA, module_of
from slime.layers.weights import Size, hf_shapes
from slime.models import ModelSpec
from slime.models.hf_config import read_config_file
from slime.models.tuning import adaptable_modules, chosen_modules, tuned, with_lora

FORMAT_VERSION = 1
PEFT_CONFIG, PEFT_WEIGHTS, PEFT_PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
_RECORD = "lora.json"
_SAMPLED_BYTES = 4096  # of each end of a tensor
# With any of these set, an adapter is more than one rank and one scale on an unchanged base.
_VARIANTS = """use_dora use_qalora use_bdlora lora_bias rank_pattern alpha_pattern layer_replication arrow_config
    alora_invocation_tokens""".split()
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_FLOATS = ("F32", "BF16", "F16")


@dataclass(frozen=True)
class Base:
    """The weights that adapters are trained on."""

    path: Path
    fingerprint: str

    @classmethod
    def at(cls, path: Path) -> "Base":
        """Fingerprint a model's files from both ends of each tensor, which any training changes. They may move."""
        digest = hashlib.blake2b(digest_size=16)
        for name, file, start, length in sorted(_stored_ranges(path)):
            with file.open("rb", buffering=0) as stored:
                for offset in 0, max(0, length - _SAMPLED_BYTES):
                    stored.seek(start + offset)
                    digest.update(name.encode() + stored.read(min(length, _SAMPLED_BYTES)))
        return cls(path.absolute(), digest.hexdigest())


def tuned_spec(spec: ModelSpec, options: TuningConfig) -> ModelSpec:
    """Return the model as the run trains it. A PEFT adapter to start from stands for LoRA's other flags."""
    if not options.lora_adapter_path:
        return tuned(spec, options)
    adapter = PeftAdapter(Path(options.lora_adapter_path).expanduser(), spec)
    lora, names_modules = adapter.lora, options.target_modules or options.exclude_modules
    modules = chosen_modules(spec, options) if names_modules else lora.modules
    asked = LoRA(options.lora_rank or lora.rank, options.lora_alpha or lora.alpha, modules)
    _check_same(lora, asked, f"--lora-adapter-path {options.lora_adapter_path}", "Leave that flag out.")
    return adapter.spec


class PeftAdapter:
    """A folder that PEFT has saved. The constructor checks it against `spec`, from the header alone."""

    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self.file = folder / PEFT_WEIGHTS
        rank, alpha = _rank_and_alpha(folder)
        stored = self._header()
        # An adapter of a vision-language model may have been trained on its language model alone.
        is_whole = spec.hf_prefix == "model" or any(f".{spec.hf_prefix}." in key or ".visual." in key for key in stored)
        names = (key.removeprefix(PEFT_PREFIX) for key in stored)
        renamed = (name if is_whole else name.replace("model.", f"{spec.hf_prefix}.", 1) for name in names)
        self.keys = dict(zip(renamed, stored, strict=True))  # in the file, by our name
        modules = {module_of(name.partition(".lora_")[0]) for name in self.keys} & adaptable_modules(spec).keys()
        self.lora = LoRA(rank, alpha, frozenset(modules))
        self.spec = with_lora(spec, self.lora)
        needed = hf_shapes(self.spec.adapter_weights())
        if extra := sorted(self.keys.keys() - needed.keys()):
            raise UsageError(
                f"{self.file} holds {self.keys[extra[0]]}, which is no LoRA factor of one of this model's linear "
                "layers. Merge the adapter with PEFT, and name the result as --hf-checkpoint."
            )
        for name, shape in needed.items():
            if (found := stored.get(self.keys.get(name, ""))) != shape:
                has = f"has it as {list(found)}" if found else "lacks it"
                raise UsageError(
                    f"The model needs {name} as {list(shape)}, but {self.file} {has}. Name an adapter of this model."
                )

    def _header(self) -> dict[str, Size]:
        try:
            with safe_open(self.file, "numpy") as file:
                headers = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (it is no mapping)
                if not headers or any(header.get_dtype() not in _FLOATS for header in headers.values()):
                    raise UsageError(f"{self.file} is empty or quantized. Save the adapter in floating point.")
                return {key: tuple(header.get_shape()) for key, header in headers.items()}
        except (OSError, SafetensorError) as error:
            raise UsageError(f"Cannot read {self.file}: {error}. Save the adapter as safetensors.") from None


def _rank_and_alpha(folder: Path) -> tuple[int, float]:
    path = folder / PEFT_CONFIG
    config = read_config_file(path, f"--lora-adapter-path {folder} has no {PEFT_CONFIG}. Name a PEFT adapter's folder.")
    refused = [name for name in _VARIANTS if config.get(name)]
    if config.get("peft_type") != "LORA":
        refused.append("peft_type")
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:  # the others take a part out of the base
        refused.append("init_lora_weights")
    if refused:
        raise UsageError(
            f"{path} has {refused[0]} {json.dumps(config.get(refused[0]))}, and slime trains only plain LoRA. "
            "Merge the adapter with PEFT, and name the result as --hf-checkpoint."
        )
    rank: Any = config.get("r")
    alpha: Any = config.get("lora_alpha")
    if not (type(rank) is int and type(alpha) in (int, float) and rank > 0 and 0 < alpha < math.inf):
        raise UsageError(f"{path} needs r and lora_alpha as positive numbers. Save the adapter again.")
    return rank, alpha * math.sqrt(rank) if config.get("use_rslora") else alpha


def holds_adapters(folder: Path) -> bool:
    return (folder / _RECORD).is_file()


def write_record(folder: Path, lora: LoRA, base: Base) -> None:
    record = {
        "format_version": FORMAT_VERSION,
        "base": str(base.path),
        "base_fingerprint": base.fingerprint,
        "rank": lora.rank,
        "alpha": lora.alpha,
        "modules": sorted(lora.modules),
    }
    write_durably(folder / _RECORD, json.dumps(record, indent=1).encode())


def read_record(folder: Path) -> tuple[LoRA, Base]:
    """Return the adapters that a checkpoint holds, and their base."""
    path = folder / _RECORD
    try:
        record = json.loads(path.read_bytes())
        if record["format_version"] > FORMAT_VERSION:
            raise UsageError(f"{path} has format {record['format_version']}, from a later slime. Upgrade slime.")
        lora = LoRA(int(record["rank"]), float(record["alpha"]), frozenset(record["modules"]))
        return lora, Base(Path(record["base"]), record["base_fingerprint"])
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(path, f"it is damaged ({error!r})") from None


def check_adapters(folder: Path, spec: ModelSpec, base: Base, base_flag: str = "--ref-load") -> None:
    """Check that a checkpoint holds all that `spec` trains, and that it was trained on `base`."""
    assert spec.lora
    lora, named = read_record(folder)
    if named.fingerprint != base.fingerprint:
        raise UsageError(
            f"The adapters in {folder} were trained on {named.path}, and {base.path} holds other weights. "
            f"Name that model, or a copy of its files, with {base_flag}."
        )
    _check_same(lora, spec.lora, str(folder), "Give the flags that it was trained with.")
    index = TorchDistIndex(folder)
    index.check_files([index.tensor(weight.key) for weight in spec.trained_weights()])


def _check_same(found: LoRA, asked: LoRA, source: str, fix: str) -> None:
    if found.rank != asked.rank:
        raise UsageError(f"{source} has rank {found.rank}, and this run --lora-rank {asked.rank}. {fix}")
    if found.alpha != asked.alpha:
        raise UsageError(f"{source} has alpha {found.alpha:g}, and this run --lora-alpha {asked.alpha:g}. {fix}")
    if different := found.modules ^ asked.modules:
        has = "has an adapter" if min(different) in found.modules else "has no adapter"
        raise UsageError(f"{source} {has} for {min(different)}, unlike this run's --target-modules. {fix}")


def _stored_ranges(path: Path) -> Iterator[tuple[str, Path, int, int]]:
    """Yield the name, file, start and length of each stored piece of a model's weights."""
    if folder := torch_dist_folder(path):
        for key, tensor in TorchDistIndex(folder).tensors.items():
            if not key.startswith("optimizer."):
                yield from ((f"{key}{at.offset}", folder / at.file, at.start, at.length) for at in tensor.chunks)
        return
    for file in weight_files(path):
        with file.open("rb") as stored:
            header = json.loads(stored.read(int.from_bytes(stored.read(8), "little")))
            header.pop("__metadata__", None)
            for name, entry in header.items():
                start, end = entry["data_offsets"]
                yield name, file, stored.tell() + start, end - start
