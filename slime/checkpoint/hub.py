"""Finds the folder of a model that is named by its path or by its name on the Hugging Face hub."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

from slime.core.errors import UsageError

# Settings, and the tokenizer with its template and its code. Only a flag runs that code.
BESIDE_WEIGHTS = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py")
_EVERYTHING = (*BESIDE_WEIGHTS, "*.safetensors")
_WEIGHTS = ("*.safetensors", "*.bin")
TEMPLATE_FOLDER = "additional_chat_templates"
# The names that transformers tries. They, and the files that they name, stand in for a mirror's missing listing.
_STANDARD_NAMES = f"""
    config.json generation_config.json tokenizer_config.json tokenizer.json special_tokens_map.json added_tokens.json
    vocab.json vocab.txt merges.txt tokenizer.model tiktoken.model spiece.model sentencepiece.bpe.model tekken.json
    chat_template.jinja chat_template.json {TEMPLATE_FOLDER}/tool_use.jinja
    processor_config.json preprocessor_config.json video_preprocessor_config.json
    model.safetensors.index.json model.safetensors pytorch_model.bin
""".split()


def model_folder(name: str, flag: str, patterns: tuple[str, ...] = _EVERYTHING) -> Path:
    """Return the model's local folder. If `name` is on the hub, first download the files that match `patterns`."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path.absolute()
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) or path.parent.is_dir():
        raise UsageError(f"{flag} {name} is not a folder. Name a model's folder, or owner/model on the hub.")
    try:
        return _download(name, patterns)
    except Exception as error:  # the hub's errors have no common base
        raise UsageError(
            f"{flag} {name} is not a folder, and the hub does not give it: {_cause(error)}\n"
            "Check the name and the connection, log in with `hf auth login`, or name a local folder."
        ) from None


def snapshot_repo(folder: Path) -> str | None:
    """Return the hub name of the model whose download `folder` is, or None for any other folder."""
    match = re.fullmatch(r"models--(.+?)--(.+)", folder.parent.parent.name)
    return "/".join(match.groups()) if match and folder.parent.name == "snapshots" else None


def copy_snapshot(folder: Path, names: set[str]) -> None:
    """Download files of a model that another machine has in `folder`: of the same commit, and to the same path."""
    from huggingface_hub import hf_hub_download

    repo = str(snapshot_repo(folder))

    def fetch(name: str, _required: bool) -> None:
        hf_hub_download(repo, name, revision=folder.name, cache_dir=folder.parents[2])

    try:
        _in_parallel(fetch, names, required=True)
    except Exception as error:  # the hub's errors have no common base
        raise UsageError(
            f"{repo} is not in {folder.parents[2]}, and the hub does not give it: {_cause(error)}\n"
            "Set HF_HOME to a folder that all nodes share."
        ) from None


def _download(repo: str, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import HfApi, hf_hub_download
    from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
    from huggingface_hub.utils.tqdm import disable_progress_bars

    only_config = patterns == ("config.json",)
    if only_config:
        disable_progress_bars()
    folder = Path(hf_hub_download(repo, "config.json")).parent  # from the cache, if the hub does not answer
    if only_config:
        return folder
    if error := _hub_error(repo):
        _check_cached_weights(folder, patterns, error)
        if not isinstance(error, OfflineModeIsEnabled):
            print(f"warning: Using the cached files of {repo}, unchecked: {_cause(error)}", file=sys.stderr)
        return folder
    try:
        names, is_listed = HfApi().list_repo_files(repo), True
    except HfHubHTTPError:  # many mirrors serve only files
        names, is_listed = _STANDARD_NAMES, False

    def fetch(name: str, required: bool) -> None:
        try:
            path = hf_hub_download(repo, name)
        except Exception as error:
            if required or not _is_not_found(error):
                raise OSError(f"{name}: {_cause(error)}") from error
        else:
            if Path(path) != folder / name:
                raise OSError("the model was updated during the download.")

    wanted = _matching(names, patterns)
    weights = _matching(wanted, _WEIGHTS)
    pending, tried = wanted - weights, set()
    while pending:
        _in_parallel(fetch, pending, required=is_listed)
        tried |= pending
        if is_listed:
            break
        pending = _matching((name for each in pending for name in _files_named_in(folder / each)), patterns) - tried
    # The weights come last, so that a cache which has them also has the tokenizer.
    _in_parallel(fetch, weights - tried, required=is_listed)
    _in_parallel(fetch, _matching(_shards(folder), patterns) - weights, required=True)
    return folder


def _hub_error(repo: str) -> Exception | None:
    """Return why the hub does not serve the model now, or None if it does."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(repo, "config.json"), timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:
        return error
    return None


def _check_cached_weights(folder: Path, patterns: tuple[str, ...], hub_error: Exception) -> None:
    if "*.safetensors" not in patterns:
        return
    cached = _matching((path.name for path in folder.iterdir()), _WEIGHTS)
    if not cached or not cached >= _shards(folder):
        raise OSError(f"the cache lacks weights, and: {_cause(hub_error)}")


def _files_named_in(path: Path) -> Iterator[str]:
    """Yield the files that a config or a module may need: custom code, its imports, and its vocabulary."""
    if not path.is_file():
        return
    if path.name.endswith("config.json"):
        config = json.loads(path.read_bytes())
        yield from config.get("fast_tokenizer_files", [])
        # An entry is "module.Class", alone or in a list. "owner/model--module.Class" is code in another repository.
        yield from (f"{module}.py" for module in re.findall(r'"([\w-]+)\.\w+"', json.dumps(config.get("auto_map"))))
    elif path.suffix == ".py":
        code = path.read_text(errors="replace")
        for module, members in re.findall(r"^\s*from\s+\.(\w*)\s+import\s+(\([^)]*|.*)", code, re.MULTILINE):
            yield from (f"{name}.py" for name in re.findall(r"\w+", module or members))
        yield from _matching(re.findall(r"""["'](\w[\w.-]*\.\w+)["']""", code), BESIDE_WEIGHTS)


def _shards(folder: Path) -> set[str]:
    index = folder / "model.safetensors.index.json"
    return set(json.loads(index.read_bytes())["weight_map"].values()) if index.is_file() else set()


def _matching(names: Iterable[str], patterns: tuple[str, ...]) -> set[str]:
    """Return the names that match a pattern. Of the subfolders, only that of the chat templates counts."""
    return {
        name
        for name in names
        if name.rpartition("/")[0] in ("", TEMPLATE_FOLDER) and any(fnmatch(name, pattern) for pattern in patterns)
    }


def _in_parallel(fetch: Callable[[str, bool], None], names: set[str], required: bool) -> None:
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: fetch(name, required), sorted(names)))


def _is_not_found(error: Exception) -> bool:
    """Tell a 404 from a failure. Without the hub's own headers, a mirror's 404 comes wrapped as a cache miss."""
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    return response is not None and response.status_code == 404


def _cause(error: BaseException) -> str:
    from huggingface_hub.errors import LocalEntryNotFoundError

    if isinstance(error, LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__  # its own text blames the connection, whatever happened
    return str(error).strip().partition("\n")[0] or type(error).__name__
