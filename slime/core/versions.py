"""The releases of the main libraries that the tests have passed on. Imports none of them."""

from importlib import metadata

# docs/versions.md says in which combinations, and on which hardware.
TESTED = {
    "sglang": ("0.5.17", "1.0.1"),
    "megatron-core": ("0.16.1", "0.21.0"),
    "torch": ("2.11.0", "2.13.0"),
    "ray": ("2.61.0",),
    "transformers": ("5.12.1", "5.19.0"),
}


def installed_version(package: str) -> str | None:
    """Return a package's version without its build suffix (+cpu), or None if it is not installed."""
    try:
        return metadata.version(package).partition("+")[0]
    except metadata.PackageNotFoundError:
        return None


def untested_versions(uses_sglang: bool = True) -> dict[str, str]:
    """Return the installed versions that are not tested, by package."""
    found = {package: installed_version(package) for package in TESTED if uses_sglang or package != "sglang"}
    return {package: version for package, version in found.items() if version and version not in TESTED[package]}


def version_warnings(uses_sglang: bool = True) -> list[str]:
    """Return one warning that lists all untested versions, or none."""
    parts = [
        f"{package} {version} (tested: {', '.join(TESTED[package])})"
        for package, version in untested_versions(uses_sglang).items()
    ]
    return [f"Not tested with {'; '.join(parts)}. If the run fails, install a tested version."] if parts else []
