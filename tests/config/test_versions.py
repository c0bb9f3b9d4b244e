import re
from pathlib import Path

import pytest

from slime.core.versions import TESTED, version_warnings

ROOT = Path(__file__).parents[2]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a package's metadata in front of the installed one. At first, all versions are tested ones."""

    def write(package, version):
        (folder := tmp_path / f"{package.replace('-', '_')}-0.dist-info").mkdir(exist_ok=True)
        (folder / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")

    for package, versions in TESTED.items():
        write(package, f"{versions[0]}+cu130")
    monkeypatch.syspath_prepend(tmp_path)
    return write


def test_untested_versions_share_one_warning(install):
    assert version_warnings() == []
    install("sglang", "0.4.0")
    assert version_warnings(uses_sglang=False) == []
    install("ray", "9.1")
    (warning,) = version_warnings()
    assert re.search(r"sglang 0\.4\.0 \(tested: 0\.5\.17.*; ray 9\.1 \(tested: ", warning)


def test_the_locked_versions_count_as_tested():
    text = "".join(path.read_text() for path in ROOT.glob("requirements/*.lock"))
    for package, versions in TESTED.items():
        assert set() < set(re.findall(rf"^{package}==(\S+)", text, re.MULTILINE)) <= set(versions)
