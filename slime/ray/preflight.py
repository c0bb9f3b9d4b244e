"""What a run finds out about its nodes before it loads a model. The driver's own machine may be none of them."""

import contextlib
import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slime import __version__
from slime.checkpoint.export_folder import export_path
from slime.checkpoint.hub import TEMPLATE_FOLDER, copy_snapshot, snapshot_repo
from slime.checkpoint.sources import ModelSources
from slime.config import Config, parse_config
from slime.config.config_file import expanded
from slime.config.derive import validate_sections
from slime.config.flags import parse_flags
from slime.config.hardware import gpu_sizes
from slime.core.durable_files import check_writable
from slime.core.errors import RunError, UsageError
from slime.core.plugins import check_importable
from slime.core.versions import TESTED, installed_version
from slime.engines.router_options import check_router_is_installed
from slime.engines.sglang.options import check_sglang
from slime.memory.limits import check_allocator_settings, find_limits
from slime.memory.plan import Limits
from slime.ray.cluster import gpus_per_node, joined_cluster, worker_environment

if TYPE_CHECKING:
    from ray.util.placement_group import PlacementGroup

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".distcp", ".pt")
_SETTING_SUFFIXES = (".json", ".jinja", ".model", ".tiktoken", ".py", ".txt")
_APPEARS_WITHIN_SECONDS = 5  # a network file system may show a new file late
_RAY_WORKING_DIR = "runtime_resources/working_dir_files"
_SHARED_FIX = "Name a folder on a file system that the driver and the nodes all mount at that path."


@contextlib.contextmanager
def configured(argv: Sequence[str], is_async: bool = False) -> Iterator[Config]:
    """Parse a run's flags for the GPUs of the cluster that it joins, or else for this machine's. Stay connected."""
    argv = expanded(argv)
    values = parse_flags(argv).values
    with contextlib.nullcontext(False) if values.get("dry_run") else joined_cluster() as is_joined:
        if is_joined and not gpus_per_node():  # the nodes that are still to come may have GPUs
            from slime.ray.placement_group import wait_for_nodes

            cluster = validate_sections(values)["cluster"]
            wait_for_nodes([0] * cluster.actor_num_nodes, cluster.distributed_timeout_minutes)
        yield parse_config(argv, gpus_per_node() if is_joined else None, is_async)


@dataclass(frozen=True)
class NodeReport:
    name: str
    limits: Limits
    versions: dict[str, str | None]


class Preflight(contextlib.AbstractContextManager["Preflight"]):
    """Reserves the job's nodes and checks them. `limits` are then those of the smallest, and `warnings` are set.

    Without a running cluster, the one node is this machine.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._actors: dict[int, Any] = {}  # by node; none if the job's one node is this machine
        self._group: PlacementGroup | None = None

    def __enter__(self) -> "Preflight":
        config = self._config
        with contextlib.ExitStack() as stack:
            if stack.enter_context(joined_cluster()):
                self._start_actors(stack)
            self.warnings = _temporary_folder_warnings(config)
            reports: list[NodeReport] = self._on_nodes(_describe, lambda node: (config, node))
            self.limits = Limits(min(each.limits.gpu for each in reports), min(each.limits.host for each in reports))
            self.warnings += version_differences({report.name: report.versions for report in reports})
            for flag, folder in _written_folders(config).items():
                self.check_shared(flag, folder, range(config.cluster.actor_num_nodes))
            if config.cluster.syncs_through_files:
                flag, folder = "--update-weight-disk-dir", _absolute(str(config.cluster.update_weight_disk_dir))
                check_writable(folder, flag)
                if not config.cluster.custom_update_weight_post_write_path:  # which may carry the files across
                    self.check_shared(flag, folder)
            self._release = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._release.close()

    def hand_over(self, config: Config) -> "PlacementGroup | None":
        """Give up the checked nodes, once, to the job. Reserved anew, they might be others, or go to another job."""
        import ray

        from slime.ray.placement_group import gpus_by_node

        while self._actors:
            ray.kill(self._actors.popitem()[1])
        if gpus_by_node(config) != gpus_by_node(self._config):  # --auto-layout has moved the engines
            self._free_nodes()
        group, self._group = self._group, None
        return group

    def _free_nodes(self) -> None:
        from ray.util.placement_group import remove_placement_group

        if self._group:
            remove_placement_group(self._group)  # which also ends its actors
        self._group = None

    def check_shared(self, flag: str, folder: Path, nodes: Sequence[int] | None = None) -> None:
        """Raise unless these nodes, or all, see the very folder that the driver sees, and may write in it."""
        if not self._actors:
            return
        with marked(folder, flag) as mark:
            self._on_nodes(_check_sharing, lambda _: (f"{flag} {folder}", mark), nodes)

    def check_files(self, sources: ModelSources) -> None:
        """Raise unless each node has the model files that it will read. It downloads those that came from the hub."""
        if not self._actors:
            return
        config = self._config
        if sources.draft and not sources.draft_folder:  # the driver writes a new draft there
            self.check_shared("--run-dir", _absolute(config.run.run_dir or "runs"))
        trains = {node: node < config.cluster.actor_num_nodes for node in self._actors}
        wanted = {role: _files_to_read(config, sources, role) for role in set(trains.values())}
        named = {value for value in vars(config.flat()).values() if isinstance(value, str)}
        named |= {group.frozen_path for group in config.cluster.groups if group.frozen_path}
        self._on_nodes(_find_files, lambda node: (wanted[trains[node]], named), has_deadline=False)

    def _start_actors(self, stack: contextlib.ExitStack) -> None:
        import ray
        from ray.util.placement_group import placement_group_table
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        from slime.ray.placement_group import gpus_by_node, reserve, slots_by_node

        gpus = gpus_by_node(self._config)
        group = self._group = reserve(self._config)
        stack.callback(self._free_nodes)
        node_ids = list(placement_group_table(group)["bundles_to_node_id"].values())
        if node_ids == [ray.get_runtime_context().get_node_id()] and len(gpu_sizes()) >= gpus[0]:
            return
        for node, (count, slots) in enumerate(zip(gpus, slots_by_node(self._config.cluster), strict=True)):
            if not slots:  # it has only placeholders
                continue
            place = PlacementGroupSchedulingStrategy(group, node)
            remote = ray.remote(num_cpus=0, num_gpus=count, scheduling_strategy=place, runtime_env=worker_environment())
            self._actors[node] = remote(_NodeChecker).remote(Path.cwd(), node)

    def _on_nodes(
        self,
        check: Callable[..., Any],
        arguments: Callable[[int], tuple[Any, ...]],
        nodes: Sequence[int] | None = None,
        has_deadline: bool = True,
    ) -> list[Any]:
        """Call `check(*arguments(node))` on these nodes, or on all, at once."""
        if not self._actors:
            return [check(*arguments(0))]
        import ray
        from ray.exceptions import RayError

        nodes = list(self._actors) if nodes is None else nodes
        calls = [self._actors[node].run.remote(check, *arguments(node)) for node in nodes]
        seconds = 60 * max(self._config.cluster.distributed_timeout_minutes, 1) if has_deadline else None
        results = []
        for node, call in zip(nodes, calls, strict=True):
            try:
                results.append(ray.get(call, timeout=seconds))
            except RayError as error:
                if isinstance(cause := getattr(error, "cause", None), UsageError):
                    raise cause from None
                raise RunError(f"node-{node} could not be checked. Try `slime doctor --cluster`.\n{error}") from None
        return results


class _NodeChecker:
    """An actor that runs checks where the job's actors will run: on their node, in the driver's folder."""

    def __init__(self, folder: Path, node: int) -> None:
        self._node = node
        if folder.is_dir():
            os.chdir(folder)

    def run(self, check: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return check(*arguments)
        except UsageError as error:
            raise UsageError(f"On {_node_name(self._node)}: {error}") from None


def _node_name(node: int) -> str:
    return f"node-{node} ({socket.gethostname()})"


def check_installation(config: Config, node: int = 0) -> None:
    """Raise unless this machine has the packages and plugins that this node of the job needs."""
    from slime.transport import check_transport

    if node == 0:
        for own in config.for_groups():
            check_router_is_installed(own)
    if node < config.cluster.actor_num_nodes:
        check_transport(config.cluster.rollout_data_transport)
        for path in filter(None, config.trainer_plugins.model_dump().values()):
            check_importable(path)
        if config.cluster.syncs_through_files and (hook := config.cluster.custom_update_weight_post_write_path):
            check_importable(str(hook))
    if config.engine.rollout_engine == "sglang" and config.cluster.rollout_num_gpus and not config.cluster.is_external:
        check_sglang((), needs_memory_saver=config.device == "cuda" and config.cluster.offload_rollout)
        check_allocator_settings(config)


def _describe(config: Config, node: int) -> NodeReport:
    if config.device == "cuda" and not gpu_sizes():
        raise UsageError("Ray has GPUs here, and torch sees none. `slime doctor gpus` on this node says why.")
    check_installation(config, node)
    return NodeReport(_node_name(node), find_limits(config, for_this_machine=True), installed_versions())


def installed_versions() -> dict[str, str | None]:
    return {"slime": __version__} | {package: installed_version(package) for package in TESTED}


def version_differences(by_node: Mapping[str, Mapping[str, str | None]]) -> list[str]:
    """Return a warning for each package of which the nodes have several versions."""
    warnings = []
    for package in next(iter(by_node.values())):
        holders: dict[str, str] = {}  # the first node with each version
        for name, versions in by_node.items():
            if version := versions[package]:
                holders.setdefault(version, name)
        if len(holders) > 1:
            found = ", ".join(f"{version} on {name}" for version, name in holders.items())
            warnings.append(f"The nodes differ in {package}: {found}. Install the same environment on all.")
    return warnings


@contextlib.contextmanager
def marked(folder: Path, flag: str) -> Iterator[Path]:
    """Yield a new file in `folder`, or in the nearest folder above it that exists, for other nodes to look for."""
    existing = next(each for each in (folder, *folder.parents) if each.is_dir())
    try:
        descriptor, name = tempfile.mkstemp(prefix=".slime-shared-", dir=existing)
    except OSError as error:
        raise UsageError(f"Cannot use {folder} as {flag}: {error.strerror}. Name another folder.") from None
    os.close(descriptor)
    try:
        yield Path(name)
    finally:
        os.unlink(name)


def sharing_problem(mark: Path) -> str | None:
    """Return what is wrong, on this node, with the folder of a file from `marked`."""
    deadline = time.monotonic() + _APPEARS_WITHIN_SECONDS
    while not os.path.exists(mark):
        if not os.path.isdir(mark.parent):
            return "does not exist"
        if time.monotonic() > deadline:
            return "is another folder than the driver's"
        time.sleep(0.1)
    return None if os.access(mark.parent, os.W_OK) else "cannot be written"


def _check_sharing(subject: str, mark: Path) -> None:
    if problem := sharing_problem(mark):
        raise UsageError(f"{subject} {problem}. {_SHARED_FIX}")


def _absolute(name: str) -> Path:
    return Path(name).expanduser().absolute()


def _written_folders(config: Config) -> dict[str, Path]:
    """Return the folders that the trainers write, by flag."""
    flags = config.checkpoint
    names = {"--save": flags.save, "--save-hf": flags.save_hf and str(export_path(flags.save_hf, 0).parent)}
    if config.algorithm.has_critic:
        names["The critic's save"] = config.for_critic().checkpoint.save
    return {flag: _absolute(name) for flag, name in names.items() if name}


def _temporary_folder_warnings(config: Config) -> list[str]:
    """Refuse checkpoints, and warn of the run's folder, in the copy that `ray job submit --working-dir` makes."""
    fate = "in Ray's copy of --working-dir, which each node has for itself and Ray may delete when the job ends."
    for flag, folder in _written_folders(config).items():
        if _RAY_WORKING_DIR in str(folder):
            raise UsageError(f"{flag} {folder} is {fate} Give an absolute path.")
    if _RAY_WORKING_DIR in str(_absolute(config.run.run_dir or "runs")):
        return [f"The run's folder is {fate} To keep it, give --run-dir an absolute path."]
    return []


def _files_to_read(config: Config, sources: ModelSources, trains: bool) -> dict[Path, dict[str, int]]:
    """Return the size of each model file that a node reads, by folder."""
    whole = [sources.draft_folder, *(folder for folder, _ in sources.frozen.values())]
    if trains:
        whole += [sources.reference, sources.teacher, sources.mtp]
        for model in filter(None, [sources, sources.critic]):
            whole += [model.policy, model.base.path if model.base else None]
    # Else engines on GPUs get all their weights from a sync, and no tensor of the trainers is untrained.
    has_untrained = trains and (sources.spec.vision or sources.spec.untrained_prefixes)
    if config.device == "cpu" or config.rollout.debug_rollout_only or config.drafts_with_mtp or has_untrained:
        whole.append(sources.hf_folder)
    wanted = {}
    for folder in filter(None, [sources.hf_folder, *whole]):
        suffixes = _SETTING_SUFFIXES + _WEIGHT_SUFFIXES if folder in whole else _SETTING_SUFFIXES
        paths = [*folder.iterdir(), *folder.glob(f"{TEMPLATE_FOLDER}/*")]
        files = (path for path in paths if path.suffix in suffixes and path.is_file())
        wanted[folder] = {str(path.relative_to(folder)): path.stat().st_size for path in files}
    return wanted


def _find_files(wanted: dict[Path, dict[str, int]], named: set[str]) -> None:
    """Raise unless this node has these files. Download those of a model that a flag in `named` has by its hub name."""
    for folder, sizes in wanted.items():
        if snapshot_repo(folder) in named:
            copy_snapshot(folder, {name for name in sizes if not (folder / name).is_file()})
        for name, size in sorted(sizes.items()):
            path = folder / name
            if not path.is_file():
                raise UsageError(f"There is no {path}, which the driver has. Mount or copy that folder on each node.")
            if (found := path.stat().st_size) != size:
                raise UsageError(f"{path} has {found:,} bytes, and the driver's has {size:,}. Copy the model again.")
