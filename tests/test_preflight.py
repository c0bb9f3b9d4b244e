"""The checks of a cluster's nodes that need no second host. tests/e2e/test_hosts.py has the others."""

import shutil

import pytest

from slime.checkpoint.sources import find_sources
from slime.config import parse_config
from slime.core.errors import UsageError
from slime.ray import preflight
from tests.mock_hub import mock_hub


def config_of(flags, gpu_count=0):
    return parse_config(f"--rollout-batch-size 8 --colocate {flags}".split(), gpu_count)


def names_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("trains", [True, False])
def test_a_node_downloads_what_it_reads_of_the_drivers_commit(trains, tiny_model, tmp_path, monkeypatch):
    repo = shutil.copytree(tiny_model, tmp_path / "repo")
    (repo / "additional_chat_templates").mkdir()
    (repo / "additional_chat_templates/tool_use.jinja").write_text("tools")
    config = config_of("--hf-checkpoint owner/model", gpu_count=8)
    with mock_hub(repo, tmp_path / "cache", monkeypatch) as hub:
        sources = find_sources(config)
        wanted, on_driver = preflight._files_to_read(config, sources, trains), names_in(sources.hf_folder)
        shutil.rmtree(tmp_path / "cache")  # from here on, this machine is the node
        hub.failures["*"] = 403
        with pytest.raises(UsageError, match=r"(?s)the hub does not give it.*HF_HOME"):
            preflight._find_files(wanted, {"owner/model"})
        hub.failures.clear()
        preflight._find_files(wanted, {"owner/model"})
    weights = {path.name for path in repo.glob("*.safetensors")}
    assert on_driver > {*weights, "additional_chat_templates/tool_use.jinja"}
    assert names_in(sources.hf_folder) == (on_driver if trains else on_driver - weights)


def test_a_copy_of_the_model_that_was_cut_short_is_refused(tiny_model, tmp_path):
    config = config_of(f"--hf-checkpoint {shutil.copytree(tiny_model, tmp_path / 'model')}")
    wanted = preflight._files_to_read(config, find_sources(config), trains=True)
    preflight._find_files(wanted, set())
    next(tmp_path.glob("model/*.safetensors")).write_bytes(b"half")
    with pytest.raises(UsageError, match=r"\.safetensors has 4 bytes, and the driver's has"):
        preflight._find_files(wanted, set())


@pytest.mark.parametrize("flag", ["--save", "--save-hf"])
def test_checkpoints_do_not_go_into_rays_copy_of_the_working_folder(flag, ray_address, tmp_path, monkeypatch):
    (folder := tmp_path / "runtime_resources/working_dir_files/_ray_pkg_0").mkdir(parents=True)
    monkeypatch.chdir(folder)
    with (
        pytest.raises(UsageError, match=f"{flag} .* is in Ray's copy of --working-dir.*absolute path"),
        preflight.Preflight(config_of(f"--save {tmp_path}/whole {flag} saved")),
    ):
        pass
    with preflight.Preflight(config_of(f"--save {tmp_path}/whole")) as nodes:
        assert "give --run-dir an absolute path" in nodes.warnings[0]


def test_the_job_gets_the_very_nodes_that_were_checked(ray_address):
    from ray.util.placement_group import placement_group_table, remove_placement_group

    def reserved():
        return {name for name, group in placement_group_table().items() if group["state"] == "CREATED"}

    config, before = config_of(""), reserved()
    with preflight.Preflight(config) as nodes:
        checked = reserved() - before
        group = nodes.hand_over(config)
        assert {group.id.hex()} == checked == reserved() - before
        assert nodes.hand_over(config) is None  # a restart reserves for itself
        remove_placement_group(group)
    with preflight.Preflight(config):
        pass
    assert reserved() == before


def test_nodes_that_differ_in_a_version_are_named():
    versions = {"a": {"torch": "2.9", "nixl": "1.5"}, "b": {"torch": "2.9", "nixl": None}}
    assert preflight.version_differences(versions) == []
    [warning] = preflight.version_differences(versions | {"c": {"torch": "2.8", "nixl": "1.5"}})
    assert "torch" in warning and "2.9 on a" in warning and "2.8 on c" in warning
