"""Each declared option is read from its section, or from `args`, by code that acts on it."""

import ast
import functools
import re

import pytest

from slime.config.sections import SECTION_OF, SECTIONS
from tests.runs import ROOT

# They name an option to check it or to remark on it, which is no effect.
ONLY_JUDGING = re.compile(r"config/(notices|rules|support|help)|rollout/(notices|checks)")
SECTION_OF_CLASS = {section.__name__: name for name, section in SECTIONS.items()}
# Options that are read under a computed name, with the file and the text that do it.
COMPUTED = {
    ("models/flags.py", "flags.model_dump(exclude_unset=True)"): SECTIONS["model"].model_fields,
    ("rollout/eval_sets.py", 'f"eval_{'): """eval_temperature eval_top_p eval_top_k eval_max_response_len
        eval_input_key eval_label_key eval_tool_key eval_reward_key""".split(),
    ("data/prompt_rows.py", "getattr(data, name)"): ["metadata_key", "tool_key"],
    ("config/overlays.py", "_read(parsed, "): ["custom_config_path", "megatron_config_path"],
}
# It only permits --exp-avg-dtype and --exp-avg-sq-dtype, as in Megatron. Without them it gets a notice.
PERMISSIONS = {"use_precision_aware_optimizer"}
# There is one recipe, and a notice says that each other value selects it.
SINGLE_CHOICES = {"fp8_recipe"}


def last_name(node):
    return getattr(node, "attr", getattr(node, "id", "")).lstrip("_")


def bindings(tree):
    """Yield each name that is assigned or annotated, with the expression or the annotation."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            for target in node.targets:
                is_paired = isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple)
                pairs = zip(target.elts, node.value.elts, strict=False) if is_paired else [(target, node.value)]
                yield from ((last_name(name), value) for name, value in pairs)
        elif isinstance(node, ast.NamedExpr):
            yield last_name(node.target), node.value
        elif isinstance(node, ast.AnnAssign):
            yield last_name(node.target), node.annotation
        elif isinstance(node, ast.arg) and node.annotation:
            yield node.arg, node.annotation


def acting_nodes(node):
    """Walk a tree, except where it only words an error, or decides on nothing but an error."""
    if isinstance(node, ast.If) and not node.orelse and isinstance(node.body[0], ast.Raise):
        return
    if not isinstance(node, ast.Raise | ast.Assert):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from acting_nodes(child)


@functools.cache
def reads_in(source):
    """Return the (section, option) pairs that a module reads. The section of a read from `args` is "args"."""
    tree = ast.parse(source)
    sections = {name: {name} for name in (*SECTIONS, "args")}
    sections |= {name: {section} for name, section in SECTION_OF_CLASS.items()} | {"Namespace": {"args"}}
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef) and node.name in SECTION_OF_CLASS:
            sections.setdefault("self", set()).add(SECTION_OF_CLASS[node.name])
    for name, value in 2 * list(bindings(tree)):  # twice, for an alias of an alias
        sections.setdefault(name, set()).update(sections.get(last_name(value), ()) if last_name(value) else ())
    reads = set()
    for node in acting_nodes(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            reads |= {(section, node.attr) for section in sections.get(last_name(node.value), ())}
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("Hook.of", "getattr"):
            reads |= {("args", word.value) for word in node.args[1:2] if isinstance(word, ast.Constant)}
    return reads


def unread(options, sources):
    reads = {read for name, text in sources.items() if not ONLY_JUDGING.match(name) for read in reads_in(text)}
    computed = {option for (name, text), own in COMPUTED.items() if text in sources[name] for option in own}
    found = {name for name, section in options.items() if not {(section, name), ("args", name)} & reads}
    return found - computed - PERMISSIONS - SINGLE_CHOICES


@pytest.fixture(scope="module")
def sources():
    package = ROOT / "slime"
    return {str(path.relative_to(package)): path.read_text() for path in package.rglob("*.py")}


def test_every_option_is_read(sources):
    assert not unread(SECTION_OF, sources), "Give these an effect, or move them to HINTS in slime/config/support.py."


@pytest.mark.parametrize(
    ("code", "is_read"),
    [
        ("", False),
        ('NEEDS = {"shape": "save"}', False),
        ("size = tensor.shape", False),
        ("size = config.rollout.shape", False),
        ("if config.optimizer.shape:\n    raise ValueError(config.optimizer.shape)", False),
        ("size = config.optimizer.shape", True),
        ("own, other = config.optimizer, 1\nsize = own.shape", True),
    ],
)
def test_a_planted_option_that_does_nothing_is_found(code, is_read, sources):
    """The option has a name that the package is full of, as an attribute and as a string."""
    planted = sources | {"planted.py": code, "config/notices.py": "config.optimizer.shape"}
    assert unread({"shape": "optimizer"}, planted) == (set() if is_read else {"shape"})
