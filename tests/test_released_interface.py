"""A program written for a release keeps working: each tests/stored/interface-*.json holds for this code.

A later release may add names, flags and optional parameters. It may not remove, rename or reorder any.
"""

import json
import pkgutil

import pytest

from slime.core.errors import UsageError
from tests.runs import ROOT
from tests.stored import interface

RELEASES = interface.releases()
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


@pytest.fixture(params=RELEASES)
def released(request):
    return RELEASES[request.param]


@pytest.fixture
def workspace():
    with interface.workspace() as folder:
        yield folder


@pytest.fixture
def on_the_cpu():
    if interface.args_of(interface.BASE)["rollout_engine"] != "embedded":
        pytest.skip("is for the CPU; run it with CUDA_VISIBLE_DEVICES=''")


def signature_breaks(old, new):
    """The ways in which a call that fitted the old parameters can fail with the new ones, or mean something else."""
    by_name = {name: (kind, default) for kind, name, *default in new}
    positional = [name for kind, name, *_ in new if kind in POSITIONAL]
    for index, (kind, name, *default) in enumerate(old):
        if kind in VARIADIC:
            if kind not in [item[0] for item in new]:
                yield f"no longer takes *{name}"
        elif name not in by_name:
            yield f"lost the parameter {name}"
        elif kind in POSITIONAL and positional[index : index + 1] != [name]:
            yield f"moved the parameter {name}"
        elif by_name[name][0] not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"no longer takes {name} by keyword"
        elif default and by_name[name][1] != default:
            yield f"changed the default of {name} from {default} to {by_name[name][1]}"
    for name, (kind, default) in by_name.items():
        if kind not in VARIADIC and not default and name not in [item[1] for item in old]:
            yield f"requires the new parameter {name}"


def breaks(path, old, new):
    if new is None:
        yield f"{path} is gone"
    elif old["kind"] == "value":
        return
    elif old["kind"] != new["kind"] or old.get("value") != new.get("value"):
        yield f"{path} was {old}, and is {new}"
    elif "keys" in old:
        yield from (f"{key} is gone" for key in lost(old["keys"], new["keys"], path))
    elif "takes" in old:
        yield from (f"{path} {problem}" for problem in signature_breaks(old["takes"], new["takes"]))
    elif old["kind"] == "class":
        yield from (f"{path} makes subclasses define {name}" for name in {*new["abstract"]} - {*old["abstract"]})
        yield from (f"{path} is no {name}" for name in {*old["builtin_bases"]} - {*new["builtin_bases"]})
        for name, member in old["members"].items():
            yield from breaks(f"{path}.{name}", member, new["members"].get(name))


def lost(old, new, path=""):
    """What `old` has and `new` lacks. Lists count as sets."""
    if isinstance(old, dict):
        return [item for key in old for item in lost(old[key], (new or {}).get(key), f"{path}/{key}")]
    if isinstance(old, list):
        return [f"{path}/{item}" for item in old if item not in (new or [])]
    return [] if old == new else [f"{path}: {old!r} became {new!r}"]


def changed(old, new):
    return {name: (value, new.get(name, "<gone>")) for name, value in old.items() if new.get(name, ...) != value}


def test_names_keep_their_import_paths_and_signatures(released):
    problems = []
    for path, old in released["names"].items():
        try:
            value = pkgutil.resolve_name(path)
        except (ImportError, AttributeError) as error:
            problems.append(f"{path} is gone: {error}")
        else:
            problems += breaks(path, old, interface.describe(value, list(old.get("members", ()))))
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize(
    ("later", "fits"),
    [
        (lambda a, b=1, d=3, *, c=2, e=4, **rest: None, True),
        (lambda a=0, b=1, c=2, **others: None, True),
        (lambda a, *, c=2, **rest: None, False),
        (lambda x, b=1, *, c=2, **rest: None, False),
        (lambda a, d=3, b=1, *, c=2, **rest: None, False),
        (lambda a, b=5, *, c=2, **rest: None, False),
        (lambda a, b, *, c=2, **rest: None, False),
        (lambda a, /, b=1, *, c=2, **rest: None, False),
        (lambda a, b=1, *, c=2, d, **rest: None, False),
        (lambda a, b=1, *, c=2: None, False),
    ],
)
def test_a_signature_may_only_grow(later, fits):
    earlier = interface.describe(lambda a, b=1, *, c=2, **rest: None)
    assert (not list(breaks("function", earlier, interface.describe(later)))) == fits


def test_args_keep_their_attributes_and_defaults(released, on_the_cpu):
    line = released["lines"]["base"]
    assert not changed(released["args"], interface.args_of(line))
    assert not changed(released["args"] | released["args_on_gpus"], interface.args_on_gpus(line))


def test_each_flag_and_choice_is_accepted_and_sets_the_same_args(released, workspace, on_the_cpu):
    problems = {}
    for line, changes in released["flags"].items():
        try:
            problems[line] = changed(
                released["args"] | changes, interface.args_of(f"{released['lines']['base']} {line}")
            )
        except UsageError as error:
            problems[line] = str(error)
    assert not {line: problem for line, problem in problems.items() if problem}


def test_commands_and_tools_keep_their_options(released):
    for command, old in released["commands"].items():
        new = interface.options_of(*command.split())
        assert not lost(old | {"required": []}, new, command)
        assert set(new["required"]) <= set(old["required"]), command
    assert not [name for name in released["files"]["scripts"] if not (ROOT / name).is_file()]


@pytest.mark.parametrize("command", ["train", "train-async"])
def test_a_dry_run_prints_the_same_keys(released, command):
    line = released["lines"]["base"].replace("--colocate", "--rollout-num-gpus 1")
    code, output = interface.call("slime", f"{command} {line} --dry-run")
    assert code == 0
    assert not lost(list(released["args"]), json.loads(output))


def test_the_plan_keeps_its_keys(released, workspace, on_the_cpu):
    assert not lost(released["plan"], {line: interface.plan_keys(line) for line in released["plan"]})


def test_a_run_logs_the_same_metrics_and_hands_plugins_the_same_objects(released, workspace, on_the_cpu, ray_address):
    found = interface.probed_run(workspace, released["lines"]["run"], RAY_ADDRESS=ray_address)
    assert not lost({"metrics": released["metrics"]["names"], "handed": released["handed"]}, found)
