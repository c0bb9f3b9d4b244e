"""Transforms of a `ModelSpec` that train less than the whole model: LoRA, and frozen parameters."""

import re
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from slime.config.sections import TuningConfig
from slime.core.errors import UsageError
from slime.layers.lora import LoRA
from slime.models.spec import ModelSpec

_DEFAULT_ALPHA = 16
_ALL_LINEAR = ("all-linear", "all")


def tuned(spec: ModelSpec, options: TuningConfig) -> ModelSpec:
    """Return the model with the adapters and the frozen parameters that the flags ask for."""
    if options.lora_rank:
        alpha = options.lora_alpha or _DEFAULT_ALPHA
        return with_lora(spec, LoRA(options.lora_rank, alpha, chosen_modules(spec, options)))
    if patterns := options.freeze_params_name_list:
        return with_frozen(spec, _found(spec, patterns, "--freeze-params-name-list"))
    if patterns := options.only_train_params_name_list:
        return with_frozen(spec, _parameters(spec) - _found(spec, patterns, "--only-train-params-name-list"))
    return spec


def with_frozen(spec: ModelSpec, names: frozenset[str]) -> ModelSpec:
    """Return the model with these parameters frozen too. They are named as on a single rank."""
    return replace(spec, frozen_names=spec.frozen_names | names)


def with_lora(spec: ModelSpec, lora: LoRA) -> ModelSpec:
    return replace(with_frozen(spec, _parameters(spec)), lora=lora)


def adaptable_modules(spec: ModelSpec) -> dict[str, str]:
    """Return the Megatron module of each Hugging Face linear layer that can have an adapter."""
    return {module: item.name.removesuffix(".weight") for item in spec.inventory() for module in item.linear_widths}


def chosen_modules(spec: ModelSpec, options: TuningConfig) -> frozenset[str]:
    modules = adaptable_modules(spec)
    chosen = _named(modules, options.target_modules or _ALL_LINEAR, "--target-modules")
    if not (chosen := chosen - _named(modules, options.exclude_modules or (), "--exclude-modules")):
        raise UsageError("--exclude-modules leaves no layer with an adapter. Exclude fewer.")
    return chosen


def _named(modules: dict[str, str], words: Sequence[str], flag: str) -> frozenset[str]:
    """Return the modules in one of whose two dotted names a given name appears as whole parts."""
    found: set[str] = set()
    for name in filter(None, ",".join(words).replace(" ", "").split(",")):
        pattern = "*" if name in _ALL_LINEAR else f"*.{name}.*"
        own = {pair[0] for pair in modules.items() if any(fnmatchcase(f".{path}.", pattern) for path in pair)}
        if not own:
            leaves = dict.fromkeys(path.rpartition(".")[2] for path in (*modules, *modules.values()))
            raise UsageError(f"{flag} {name} matches no linear layer of this model. Choose from {', '.join(leaves)}.")
        found |= own
    return frozenset(found)


def _parameters(spec: ModelSpec) -> frozenset[str]:
    return frozenset(item.name for item in spec.inventory())


def _found(spec: ModelSpec, patterns: Sequence[str], flag: str) -> frozenset[str]:
    names, found = _parameters(spec), set[str]()
    for pattern in patterns:
        try:
            own = set(filter(re.compile(pattern).search, names))
        except re.error as error:
            raise UsageError(f"{flag} '{pattern}' is no regular expression: {error}. Correct it.") from None
        if not own:
            kinds = sorted({re.sub(r"\.\d+\.", ".N.", name) for name in names})
            raise UsageError(f"{flag} '{pattern}' matches no parameter. This model has: {', '.join(kinds)}.")
        found |= own
    return frozenset(found)
