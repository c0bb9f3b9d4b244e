"""Pins the public interface, for later releases to keep: python -m tests.stored.interface COMMIT

Run it at a release, after adding that release's new names to PUBLIC. A file that is committed never changes.
It uses only the public interface, so `tests/test_released_interface.py` describes later code with the same functions.
"""

import argparse
import contextlib
import dataclasses
import enum
import importlib
import inspect
import io
import json
import os
import pkgutil
import re
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

import slime.utils
from slime.config import parse_config
from slime.core.errors import UsageError
from slime.utils.arguments import parse_args
from tests import runs

FOLDER = Path(__file__).parent
# Besides all of slime.utils. "*" is a module's `__all__`. "Class:a,b" pins only these members, "Class:" only the path.
PUBLIC = {
    "slime": "__version__",
    "slime.cli": "main",
    "slime.config": "parse_config Config:flat",
    "slime.config.families": "Family",
    "slime.core.batch": "Batch",
    "slime.core.errors": "RunError UsageError",
    "slime.core.sample": "PrefixCacheInfo Sample SpecInfo",
    "slime.ray.cluster": "private_cluster",
    "slime.backends.engine_client": "EngineClient:__init__,is_up,post,flush_cache,release,resume,name_version",
    "slime.backends.megatron_utils.attention": "PackedAttention:forward RowLayout:",
    "slime.backends.megatron_utils.cp_utils": "all_gather_with_cp slice_log_prob_with_cp",
    "slime.backends.megatron_utils.data_parallel": "DataParallelPolicy:",
    "slime.backends.megatron_utils.loss": "*",
    "slime.backends.megatron_utils.model": "PolicyModel:",
    "slime.backends.megatron_utils.optimizer": "PiecewiseAdamW: PolicyOptimizer:",
    "slime.rollout.base_types": "RolloutFnEvalOutput RolloutFnTrainOutput call_rollout_fn",
    "slime.rollout.data_source": "DataSource RolloutDataSource RolloutDataSourceWithBuffer",
    "slime.rollout.filter_hub.base_types": "DynamicFilterOutput",
    "slime.rollout.filter_hub.dynamic_sampling_filters": """check_reward_nonzero_std
        check_reward_nonzero_std_with_fallback""",
    "slime.rollout.fully_async_rollout": "generate_rollout_fully_async",
    "slime.rollout.on_policy_distillation": "post_process_rewards reward_func",
    "slime.rollout.rm_hub": "*",
    "slime.rollout.rm_hub.math_dapo_utils": "compute_score",
    "slime.rollout.rm_hub.math_utils": "extract_answer grade_answer_verl",
    "slime.rollout.sft_rollout": "generate_rollout",
    "slime.rollout.sglang_rollout": """GenerateState:__init__,tokenizer,processor generate generate_and_rm
        generate_and_rm_group generate_rollout get_model_url""",
    "slime.transport": "*",
    "slime.transport.contract": "check_contract",
}
SPECIAL_METHODS = ("__init__", "__call__", "__len__", "__getitem__", "__iter__")

BASE = "--hf-checkpoint model --prompt-data prompts.jsonl --num-rollout 4 --rollout-batch-size 8 --colocate"
FILES = {"custom.yaml": "own_option: 3", "roles.yaml": "megatron: [{name: default, role: critic, overrides: {lr: 1}}]"}
# A flag is pinned with the first of these values and the first of these companions with which it is accepted.
VALUES = {
    "N": ["2", "4", "16", "1", "8192"],
    "X": ["0.5", "1.5", "1e-9"],
    "JSON": ['{"name":"value"}'],
    "WORD...": ["1 2"],
    "TEXT": ["text", "{rollout_id}.pt", "custom.yaml", "roles.yaml"],
}
COMPANIONS = [
    "",
    "--save saved",
    "--load saved",
    "--ref-load reference",
    "--actor-num-gpus-per-node 2",
    "--actor-num-gpus-per-node 2 --pipeline-model-parallel-size 2",
    "--apply-chat-template",
    "--partial-rollout",
    "--custom-rm-path text",
    "--eval-prompt-data name eval.jsonl",
    "--custom-loss-function-path text",
    "--loss-type custom_loss",
    "--loss-type sft_loss",
    "--normalize-advantages",
    "--advantage-estimator ppo",
    "--use-kl-loss",
    "--use-tis",
    "--use-opd",
    "--opd-type sglang",
    "--use-opd --opd-type sglang",
    "--use-opd --opd-type megatron",
    "--use-opd --opd-teacher-load teacher",
    "--use-precision-aware-optimizer",
    "--use-dynamic-batch-size",
    "--max-tokens-per-gpu 512",
    "--recompute-granularity full",
    "--train-draft",
    "--sglang-router-port 3000",
]
# What the table of flags does not list.
OTHER_LINES = [
    "--lr=0.5",
    "--lr 0.5 --lr 0.25",
    "--rollout-sample-hook-path a.b --rollout-sample-hook-path c.d",
    "--sglang-attention-backend triton",
    "--router-policy random",
    "--attention-backend flash",
    "--moe-layer-freq [1,1]",
    *(f"--rollout-data-transport {name}" for name in ("object-store", "nixl")),
]
PLAN_LINES = ["", "--async --rollout-num-gpus 1 --max-gpu-memory-gib 80", "--colocate --max-gpu-memory-gib 0.01"]
# One round with every group of metrics, and with plugins that record what they are handed.
RUN = """--prompt-data prompts.jsonl --input-key prompt --colocate --num-rollout 1 --rollout-batch-size 2
    --n-samples-per-prompt 2 --rollout-max-response-len 8 --advantage-estimator ppo --kl-coef 0.01 --train-draft
    --use-opd --opd-type megatron --opd-teacher-load model --use-fault-tolerance --log-passrate --log-multi-turn
    --eval-interval 1 --eval-prompt-data held_out prompts.jsonl --skip-eval-before-train --save saved
    --custom-rm-path tests.stored.probes.reward --rollout-function-path tests.stored.probes.rollout
    --rollout-data-postprocess-path tests.stored.probes.postprocess
    --custom-megatron-before-train-step-hook-path tests.stored.probes.before_step
    --loss-type custom_loss --custom-loss-function-path tests.stored.probes.loss"""


def releases():
    return {path.stem: json.loads(path.read_text()) for path in sorted(FOLDER.glob("interface-*.json"))}


def parameters_of(function):
    """Each parameter as [kind, name], and its default's repr if it has one."""
    found = []
    for item in inspect.signature(function).parameters.values():
        found.append([item.kind.name, item.name, *([] if item.default is item.empty else [repr(item.default)])])
    return found


def describe(value, members=None):
    """Describes a function, a class with these `members` (default: its public ones), or any other value."""
    if inspect.isroutine(value) and callable(value):  # a cached_property is a routine too
        return {"kind": "async" if inspect.iscoroutinefunction(value) else "function", "takes": parameters_of(value)}
    if isinstance(value, enum.Enum):
        return {"kind": "enum", "value": value.value}
    if isinstance(value, dict):
        return {"kind": "dict", "keys": sorted(value)}
    if not inspect.isclass(value):
        return {"kind": "value"}
    fields = [item.name for item in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    if members is None:
        own = [kind for kind in value.__mro__ if kind.__module__.startswith("slime")]
        names = {name for kind in own for name in vars(kind) if name[0] != "_" or name in SPECIAL_METHODS}
        members = list(value.__members__) if issubclass(value, enum.Enum) else sorted(names | set(fields))
    return {
        "kind": "class",
        "abstract": sorted(getattr(value, "__abstractmethods__", ())),
        "builtin_bases": [kind.__name__ for kind in value.__mro__[:-1] if kind.__module__ == "builtins"],
        "members": {
            name: {"kind": "value"} if name in fields else describe(getattr(value, name))
            for name in members
            if name in fields or hasattr(value, name)
        },
    }


def _names():
    utils = {f"slime.utils.{module.name}": "*" for module in pkgutil.iter_modules(slime.utils.__path__)}
    found = {}
    for path, listed in (utils | PUBLIC).items():
        module = importlib.import_module(path)
        for entry in module.__all__ if listed == "*" else listed.split():
            name, is_limited, members = entry.partition(":")
            found[f"{path}:{name}"] = describe(
                getattr(module, name), re.findall(r"\w+", members) if is_limited else None
            )
    return found


@contextlib.contextmanager
def workspace():
    """Changes to a folder with the files that the pinned command lines name."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name, text in FILES.items():
            Path(name).write_text(text)
        Path("prompts.jsonl").write_text('{"prompt": "1 + 1 ="}\n{"prompt": "2 + 1 ="}\n')
        assert call("slime", "make-random-checkpoint --preset tiny --save model")[0] == 0
        yield Path(folder)


def call(script, line):
    """Runs `slime` or a script in this process, which saves importing torch again. Returns the exit code and output."""
    with (
        mock.patch.object(sys, "argv", [script, *line.split()]),
        mock.patch.object(sys, "path", list(sys.path)),
        mock.patch("signal.signal"),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        try:
            if script == "slime":
                runpy.run_module("slime", run_name="__main__")
            else:
                runpy.run_path(str(runs.ROOT / script), run_name="__main__")
        except SystemExit as stop:
            return stop.code or 0, output.getvalue()
    return 0, output.getvalue()


def _plain(args):
    return json.loads(json.dumps(vars(args), default=str))


def args_of(line):
    with mock.patch.object(sys, "argv", ["train.py", *line.split()]):
        return _plain(parse_args())


def args_on_gpus(line):
    return _plain(parse_config(line.split(), gpu_count=8).flat())


def _flags():
    """For each flag and each of its choices, a command line and the attributes of `args` that it changes."""
    table, _, inert = (runs.ROOT / "docs/flags.md").read_text().rpartition("\n## ")
    alternatives = [[usage] for usage in (*re.findall(r"`(--[^`]+)`", inert), *OTHER_LINES)]
    for spellings, kind in re.findall(r"^\| `((?:--[\w-]+(?:, )?)+) ?([^`]*)` \|", table, re.MULTILINE):
        for flag in spellings.split(", "):
            if kind.startswith("{"):
                alternatives += [[f"{flag} {choice}"] for choice in kind[1:-1].split(",")]
            else:
                alternatives.append([f"{flag} {value}" for value in VALUES[kind]] if kind else [flag])
    defaults, found = args_of(BASE), {}
    for usages in alternatives:
        for line in (f"{usage} {companions}".strip() for usage in usages for companions in COMPANIONS):
            with contextlib.suppress(UsageError):
                args = args_of(f"{BASE} {line}")
                found[line] = {name: value for name, value in args.items() if defaults.get(name, ...) != value}
                break
        else:
            sys.exit(f"No command line with {usages[0]} is accepted. Add to VALUES or COMPANIONS.")
    return found


def options_of(script, command=""):
    """The options of a command that argparse reads, or else the flags that its help names."""
    parsers = []

    def capture(parser, *_, **__):
        parsers.append(parser)
        sys.exit(0)

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", capture):
        code, output = call(script, f"{command} --help")
    assert code == 0, f"{script} {command} --help fails"
    if not parsers:
        usage = "\n".join(re.findall(r"^usage: .*|^  --[\w-]+(?:, --[\w-]+)?", output, re.MULTILINE))
        return {"required": [], "options": {}, "listed": sorted(set(re.findall(r"--\w[\w-]*", usage)))}
    options, required, listed = {}, [], []
    for position, action in enumerate(parsers[0]._actions):
        names = action.option_strings or [f"positional {position}"]
        default = None if action.default is argparse.SUPPRESS else action.default
        options |= {name: {"nargs": action.nargs, "default": repr(default)} for name in names}
        required += names[:1] if action.required else []
        # The presets and the doctor's probes are choices that only the help lists.
        choices = re.search(r"(?:One|Some) of (.*?)\.(?: |$)", action.help or "")
        listed += [*(action.choices or ()), *(choices[1].split(", ") if choices else ())]
    return {"required": required, "options": options, "listed": sorted(listed)}


def _commands():
    names = re.findall(r"^  ([a-z][\w-]+) ", call("slime", "--help")[1], re.MULTILINE)
    tools = [f"tools/{name.replace('-', '_')}.py" for name in names]
    scripts = ["train.py", "train_async.py", *(tool for tool in tools if (runs.ROOT / tool).exists())]
    found = {f"slime {name}": options_of("slime", name) for name in names}
    return found | {script: options_of(script) for script in scripts}


def _keys(value, prefix=""):
    if isinstance(value, list):
        return {key for item in value for key in _keys(item, prefix)}
    if not isinstance(value, dict) or prefix.count(".") == 3:  # below that, the keys are labels for people
        return set()
    return {key for name, item in value.items() for key in (prefix + name, *_keys(item, f"{prefix}{name}."))}


def plan_keys(line):
    plan = json.loads(call("slime", f"plan {BASE.replace('--colocate', '')} {line} --json")[1])
    return sorted(_keys(plan) | {f"phases.name={phase['name']}" for phase in plan["phases"]})


def _routes():
    page = (runs.ROOT / "docs/engines.md").read_text()
    rows = {"open": r"^\| Open \|.*", "admin": r"^\| Admin key.*"}
    return {access: re.findall(r"`(/\w+)`", re.search(row, page, re.MULTILINE)[0]) for access, row in rows.items()}


def probed_run(folder, line, **variables):
    """Trains in a `workspace`. Returns the names of the metrics, and what the plugins were handed."""
    line = " ".join(
        str(folder / word) if word in ("model", "saved", "prompts.jsonl") else word for word in line.split()
    )
    run = runs.train(Path(tempfile.mkdtemp(dir=folder)), line, OMP_NUM_THREADS="1", **variables)
    return {
        "metrics": sorted({name for record in run.records("metrics.jsonl") for name in record}),
        "handed": {path.stem: json.loads(path.read_text()) for path in sorted(run.folder.glob("handed/*.json"))},
    }


def _as_text(interface):
    """One entry a line, so that the file is short and can be searched."""
    sections = []
    for title, entries in interface.items():
        lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
        sections.append(f" {json.dumps(title)}: {{\n{lines}\n }}")
    return "{\n" + ",\n".join(sections) + "\n}\n"


def main(commit):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    line = " ".join(f"--hf-checkpoint model {RUN}".split())
    with workspace() as folder:
        interface = {
            "lines": {"base": BASE, "run": line},
            "names": _names(),
            "args": args_of(BASE),
            "args_on_gpus": dict(item for item in args_on_gpus(BASE).items() if item not in args_of(BASE).items()),
            "flags": _flags(),
            "commands": _commands(),
            "files": {"scripts": sorted(str(path.relative_to(runs.ROOT)) for path in _scripts())},
            "plan": {flags: plan_keys(flags) for flags in PLAN_LINES},
            "routes": _routes(),
        }
        found = probed_run(folder, line)
    with open(FOLDER / f"interface-{commit}.json", "x") as file:
        file.write(_as_text(interface | {"metrics": {"names": found["metrics"]}, "handed": found["handed"]}))


def _scripts():
    return [path for pattern in ("tools/*.py", "scripts/models/*.sh") for path in runs.ROOT.glob(pattern)]


if __name__ == "__main__":
    main(*sys.argv[1:])
