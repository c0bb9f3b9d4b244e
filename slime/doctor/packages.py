"""Probes of the installed packages."""

import importlib
import platform

from slime import __version__
from slime.config.hardware import gpu_sizes
from slime.core.errors import UsageError
from slime.core.installation import install_command
from slime.core.plugins import load_function
from slime.core.versions import TESTED, installed_version, untested_versions
from slime.doctor.probe import Finding

_TRAINING_MODULES = ("slime.ray.job", "slime.rollout.runner", "slime.trainer.trainer")


def versions() -> Finding:
    """Compare the installed versions with those that were tested."""
    uses_sglang = bool(gpu_sizes())
    found = {package: installed_version(package) for package in TESTED}
    installed = (f"{package} {version}" for package, version in found.items() if version)
    text = ", ".join([f"slime {__version__}", f"Python {platform.python_version()}", *installed]) + "."
    if missing := [
        package for package, version in found.items() if not version and (uses_sglang or package != "sglang")
    ]:
        fix = f"Run: {install_command('gpu' if uses_sglang else '')}"
        return Finding("fail", f"{text}\nNot installed: {', '.join(missing)}.", fix)
    if untested := untested_versions(uses_sglang):
        tested = "; ".join(f"{package} {' or '.join(TESTED[package])}" for package in untested)
        return Finding("warn", f"{text}\nNot tested: this {', '.join(untested)}.", f"If a run fails, install {tested}.")
    return Finding("ok", text)


def trainer() -> Finding:
    """Import the trainer and the rollout. A package that was built for another torch installs, but does not load."""
    for module in _TRAINING_MODULES:
        importlib.import_module(module)
    return Finding("ok", "The trainer and the rollout load.")


def plugin(path: str) -> Finding:
    try:
        load_function(path)
    except UsageError as error:
        return Finding("fail", str(error))
    return Finding("ok", f"{path} loads.")


def engine() -> Finding:
    """Import the engine. This is a probe of its own, because an engine must not import Megatron."""
    if not gpu_sizes():
        importlib.import_module("slime.engines.embedded.engine")
        return Finding("ok", "The embedded engine loads.")
    from slime.engines.sglang.server import apply_workarounds

    apply_workarounds()
    importlib.import_module("sglang.srt.entrypoints.http_server")
    return Finding("ok", "SGLang's server loads.")
