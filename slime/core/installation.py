"""Builds the pip command that reinstalls this copy of slime, which is not on PyPI, for use in error messages."""

import json
import shlex
from importlib import metadata
from pathlib import Path


def install_command(extra: str = "") -> str:
    """Return the command that installs this copy again, with that extra."""
    extras = f"[{extra}]" if extra else ""
    root = Path(__file__).parents[2]
    if (root / "pyproject.toml").is_file():
        return f"pip install --editable {shlex.quote(f'{root}{extras}')}"
    return f"pip install {shlex.quote(f'slime{extras} @ {_origin()}')}"


def _origin() -> str:
    try:
        record = json.loads(metadata.distribution("slime").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        record = {}
    if repository := record.get("vcs_info"):
        url = record["url"].replace("file:///", "file://localhost/")  # after a name, pip 23 wants a host
        return f"{repository['vcs']}+{url}@{repository['commit_id']}"
    return record.get("url", "URL_OF_THE_WHEEL_OR_REPOSITORY")
