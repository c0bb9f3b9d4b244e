import ast
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGE_OF_MODULE = {
    "fla": "fla-core",
    "megatron": "megatron-core",
    "pynvml": "nvidia-ml-py",
    "yaml": "pyyaml",
    "PIL": "pillow",
}


def package_name(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    return {package_name(requirement) for group in groups for requirement in group}


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_every_imported_package_is_declared():
    known = declared() | {"slime"}
    undeclared = {
        module: str(path.relative_to(ROOT))
        for path in ROOT.glob("slime/**/*.py")
        for module in imported_modules(path)
        if module not in sys.stdlib_module_names and package_name(PACKAGE_OF_MODULE.get(module, module)) not in known
    }
    assert undeclared == {}


def test_every_declared_package_is_pinned():
    text = "\n".join(path.read_text() for path in ROOT.glob("requirements/*.lock"))
    assert declared() - set(map(package_name, re.findall(r"^\S+==", text, re.MULTILINE))) == set()
