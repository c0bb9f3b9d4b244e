"""Trains a model."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from slime.checkpoint.retention import disk_warnings, missing_export, remove_old_checkpoints
from slime.checkpoint.sources import ModelSources, find_sources, resuming_from_save, source_notices, with_draft_folder
from slime.commands.plan import print_notices, with_best_layout
from slime.config import Config
from slime.config.cadence import Cadence
from slime.config.help import help_text, wants_help
from slime.config.rules import check_trainable
from slime.core.errors import RunError, UsageError
from slime.core.folder_claim import claimed
from slime.core.units import GIB
from slime.core.versions import version_warnings
from slime.engines.external import with_external_engines
from slime.engines.router_options import check_router, check_router_is_installed
from slime.engines.sglang.options import check_option_names
from slime.memory.plan import Plan, make_plan
from slime.memory.plan_text import plan_json, plan_summary, plan_table
from slime.memory.workload import Workload
from slime.models.flags import check_spec_flag
from slime.observability.run_files import PLAN
from slime.observability.run_folder import RunFolder
from slime.observability.sinks import check_sinks
from slime.observability.terminal import Terminal
from slime.ray.preflight import Preflight, configured
from slime.rollout.checks import check_rollout

if TYPE_CHECKING:
    from slime.loop import Loop
    from slime.report.live import LiveReport


def main(argv: list[str], is_async: bool = False) -> int:
    if wants_help(argv):
        command = "train-async" if is_async else "train"
        print(help_text(f"slime {command} FLAGS", __doc__, argv))
        return 0
    with configured(argv, is_async) as config:
        check_spec_flag(config.model)
        check_option_names({name for own in config.for_groups() for name in own.sglang_options})
        check_router(config)
        if config.run.dry_run:
            print_notices(config)
            print(json.dumps(config.shown(), indent=2))
            return 0
        with claimed({"--run-dir": config.run.run_dir, "--save": config.checkpoint.save}), _opened(config) as run:
            run.train()
    return 0


@contextlib.contextmanager
def started(config: Config) -> Iterator["Loop | None"]:
    """Check all that can be checked, then start the actors and yield the loop, or None if no round is left."""
    with _opened(config) as run, run.started() as loop:
        yield loop


@contextlib.contextmanager
def _opened(config: Config) -> Iterator["_Run"]:
    sys.path.insert(0, os.getcwd())  # the actors look for plugins there, and an installed command would not
    check_trainable(config)
    check_rollout(config)
    check_sinks(config.logging)
    if config.cluster.is_external:
        config = with_external_engines(config)
    with Preflight(config) as nodes, _opened_on(nodes, config) as run:
        yield run


@contextlib.contextmanager
def _opened_on(nodes: Preflight, config: Config) -> Iterator["_Run"]:
    if config.memory.auto_layout:
        config = with_best_layout(config, nodes.limits)
        check_router_is_installed(config)
    sources = find_sources(config)  # which may download the model
    nodes.check_files(sources)
    # The prompts are measured later, by an actor. A job that does not fit with the shortest cannot fit at all.
    workload = Workload(
        config, sources.spec, sources.spec.mtp if config.drafts_with_mtp else sources.draft, prompt_tokens=1
    )
    workload = replace(workload, frozen_specs={name: spec for name, (_, spec) in sources.frozen.items()})
    plan = _fitting(make_plan(workload, nodes.limits))

    from slime.ray.cluster import connected_cluster
    from slime.report.live import LiveReport

    with (
        RunFolder(config) as folder,
        LiveReport(folder.path) as report,
        Terminal() as terminal,
        connected_cluster(_store_bytes(plan)),
    ):
        terminal.warnings(version_warnings(uses_sglang=config.engine.rollout_engine == "sglang"))
        terminal.warnings(nodes.warnings)
        terminal.notices([*config.notices, *source_notices(config, sources)])
        terminal.say(f"Metrics, logs and report.html go to {folder.path}")
        yield _Run(config, sources, plan, nodes, folder, report, terminal)


@dataclass
class _Run:
    """What outlives a job's actors. `config` and `sources` are those of the next start."""

    config: Config
    sources: ModelSources
    first_plan: Plan
    nodes: Preflight
    folder: RunFolder
    report: "LiveReport"
    terminal: Terminal
    restarts: int = 0

    def train(self) -> None:
        """Run all rounds. With --use-fault-tolerance, the death of an actor restarts all from the last checkpoint."""
        from slime.ray.watchdog import ActorDied

        while True:
            loop = None
            try:
                with self.started() as loop:
                    if loop:
                        loop.run()
                return
            except UsageError as error:
                if self.restarts:  # the flags have worked before, so a node may be gone
                    raise RunError(f"After a restart: {error}") from None
                raise
            except ActorDied as death:
                if obstacle := self._why_not_restart():
                    raise RunError(f"{death}\n{obstacle}") from None
                self.restarts += 1
                self.terminal.warnings([f"{death}\nRestart {self.restarts} of {self.config.faults.max_restarts}."])
            if loop and loop.has_started:  # before that, the tracker may name a later round than --ckpt-step
                self.config = resuming_from_save(self.config, self.sources)
                self.sources = find_sources(self.config)

    @contextlib.contextmanager
    def started(self) -> Iterator["Loop | None"]:
        from slime.loop import Loop
        from slime.ray.job import Job
        from slime.ray.supervisor import Supervisor

        config, sources, folder, terminal = self.config, self.sources, self.folder, self.terminal
        self._redo_export()
        with_draft = with_draft_folder(sources, config, folder.path / "blank_draft")
        with Job(config, with_draft, folder.logs, self.nodes.hand_over(config)) as job:
            prompts = job.load_prompts()
            cadence = Cadence(config, sources.first_round, prompts.count)
            rounds = cadence.rounds
            terminal.notices(cadence.notices)
            self.report.expect(rounds.stop)
            if sources.first_round and config.rollout.num_rollout != 0:
                left = f"{len(rounds)} rounds are left" if rounds else "none is left. Raise --num-rollout to train on"
                terminal.say(f"The run goes on after round {sources.first_round - 1}; {left}.")
            if not (rounds or cadence.evaluates_first):
                terminal.warnings(remove_old_checkpoints(config, sources))  # if a kill came just before that
                yield None
                return
            workload = replace(
                self.first_plan.workload,
                config=config,
                prompt_tokens=prompts.longest or config.data.rollout_max_prompt_len or 1,  # a replay has no prompts
                eval_sample_tokens=prompts.longest_eval_sample,
                prompt_set_bytes=prompts.nbytes,
            )
            plan = _fitting(make_plan(workload, self.first_plan.limits))
            folder.write(PLAN, plan_json(plan))
            terminal.say(plan_summary(plan))
            terminal.warnings(disk_warnings(cadence, sources))
            terminal.notices(job.start(plan))
            yield Loop(job, Supervisor(job, plan, rounds, folder, terminal, self.restarts), cadence)

    def _redo_export(self) -> None:
        """Export the round that the run resumes after, if a kill came between its save and its export."""
        from slime.ray.cluster import worker_environment

        if not (final := missing_export(self.config, self.sources)):
            return
        self.terminal.say(f"Exporting round {self.sources.resumed_round} to {final}, where it is missing.")
        folders = [f"--input-dir={self.sources.policy}", f"--origin-hf-dir={self.sources.hf_folder}"]
        if self.sources.base:
            folders.append(f"--base-dir={self.sources.base.path}")
        converter = subprocess.run(  # in a process of its own, since it needs torch
            [sys.executable, "-m", "slime", "convert-torch-dist-to-hf", *folders, f"--output-dir={final}", "--force"],
            env=os.environ | worker_environment()["env_vars"],
            capture_output=True,
            text=True,
        )
        if converter.returncode:
            raise RunError(f"The export ended with code {converter.returncode}. {converter.stderr.strip()}")

    def _why_not_restart(self) -> str | None:
        faults = self.config.faults
        if not (faults.use_fault_tolerance and self.config.checkpoint.save):
            return "With --use-fault-tolerance and --save, the run would restart from its last checkpoint."
        if self.restarts >= faults.max_restarts:
            return f"The run has used up --max-restarts {faults.max_restarts}."
        return None


def _fitting(plan: Plan) -> Plan:
    if not plan.fits:
        raise UsageError(f"The job does not fit.\n\n{plan_table(plan)}\n\n{plan_summary(plan)}")
    return plan


def _store_bytes(plan: Plan) -> int:
    """Return the size of Ray's object store, in place of its default of a third of the host's memory.

    Only the pages that a batch touches are ever resident.
    """
    # The images are not measured yet. What does not fit, Ray spills to the disk.
    pixel_bytes = plan.limits.host // 8 if plan.workload.config.reads_images else 0
    return GIB + (32 + plan.workload.routing_token_bytes) * plan.workload.held_sample_tokens + pixel_bytes
