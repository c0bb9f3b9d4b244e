"""A save that is killed, or that finds the disk full, leaves a whole checkpoint in force."""

import gc
import itertools
import os
import random
import resource
import shutil
import signal
import sys
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from slime.checkpoint.folder import latest_iteration
from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.checkpoint.sources import find_sources
from slime.checkpoint.weights import load_weights
from slime.core import durable_files
from slime.core.errors import RunError
from tests.models.test_conversion import tensors_in
from tests.training.harness import make_samples, make_trainer, shard_of
from tests.training.ranks import on_trainers
from tests.training.test_checkpoints import EXACT, state_of, trained

CHANGES = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.link", "ctypes.dlsym")  # dlsym: a swap


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one-layer")
    make_random_checkpoint("tiny", folder, num_hidden_layers=1)
    return folder


def kill_at(step, changes=CHANGES):
    """Just before that change to the file system."""
    steps = itertools.count()

    def audit(event, arguments):
        if event in changes and (event != "open" or arguments[2] & os.O_WRONLY) and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def resume(trainer, config):
    """As a new rank would, without the cost of making one."""
    sources, adam = find_sources(config), trainer.actor.optimizer.adam
    tensors = {weight: parameter.data for weight, parameter in trainer.actor.model.weights.items()}
    for tensor in *tensors.values(), *adam.adam_state.flat.values():
        tensor.zero_()
    load_weights(sources.policy, sources.spec, tensors)
    trainer.actor.checkpoints._sources = sources
    trainer.actor.checkpoints.restore()


def killed_saves(model, folder, can_swap):
    """The folder holds rounds 0 and 1. A run that went back to round 0 saves and exports another round 1."""
    root, template = folder / "root", folder / "template"
    flags = f"--load {root} --save {root} --save-hf {root}/hf"
    trainer, config = trained(model, flags)
    trainer.save(0)
    states = [state_of(trainer)]
    trainer.train(1, shard_of(make_samples(1), config))
    trainer.save(1)
    (root / "hf" / "notes.md").write_text("mine")
    trainer, config = make_trainer(model, f"{flags} --ckpt-step 0")
    shutil.copytree(root, template)
    trainer.train(1, shard_of(make_samples(2), config))
    states.append(state_of(trainer))
    resumed, config = make_trainer(model, flags)
    outcomes = set()
    if not can_swap:
        durable_files._swap = lambda *_: False  # as on NFS

    def save_in_a_child(step=None, seconds=None):
        shutil.rmtree(root)
        shutil.copytree(template, root)
        if not (child := os.fork()):
            try:
                torch.set_num_threads(1)  # remakes torch's pool, for which two writers would race
                # Gloo's threads do not survive a fork. One rank has nobody to gather from.
                gc.disable()
                dist.all_gather_object = lambda outcomes, own, group: outcomes.__setitem__(0, own)
                kill_at(step, CHANGES if can_swap else ["os.rename"])  # the other steps are the same
                trainer.save(1)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        if seconds is not None:
            time.sleep(seconds)
            os.kill(child, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (0, -signal.SIGKILL), code
        return code == 0

    def check():
        latest = latest_iteration(root)
        export = contents(root / "hf") if (root / "hf").exists() else None
        assert export in exports or (export is None and not can_swap)
        resume(resumed, config)
        torch.testing.assert_close(state_of(resumed), states[latest], **EXACT)
        assert contents(root / "hf") in exports
        assert not list(root.glob("*unfinished"))
        outcomes.add((latest, export == exports[1]))

    began = time.perf_counter()
    assert save_in_a_child()
    seconds, exports = time.perf_counter() - began, [contents(template / "hf"), contents(root / "hf")]
    torch.testing.assert_close(tensors_in(root / "hf"), states[1][0], **EXACT)
    assert exports[1]["notes.md"] == b"mine"
    for _ in itertools.takewhile(lambda step: not save_in_a_child(step), itertools.count()):
        check()
    for _ in range(4):
        save_in_a_child(seconds=random.uniform(0, seconds))
        check()
    return outcomes


@pytest.mark.parametrize("can_swap", [pytest.param(True, marks=pytest.mark.slow), False])
def test_a_kill_at_any_moment_leaves_a_whole_checkpoint_and_export(can_swap, model, tmp_path):
    assert on_trainers(1, killed_saves, model, tmp_path, can_swap) >= {(0, False), (1, False), *[(1, True)] * can_swap}


def second_trainer_dies(model, root):
    trainer, config = trained(model, f"--save {root}")
    trainer.save(0)
    torch.save(state_of(trainer)[0], root / f"expected-{dist.get_rank()}")
    trainer.train(1, shard_of(make_samples(1), config))
    if dist.get_rank():
        kill_at(1)
    trainer.save(1)


def test_nothing_is_published_without_a_dead_ranks_shard(model, tmp_path):
    with pytest.raises((torch.multiprocessing.ProcessExitedException, torch.multiprocessing.ProcessRaisedException)):
        on_trainers(2, second_trainer_dies, model, tmp_path)
    assert (tmp_path / "iter_0000001.unfinished").is_dir()
    found = state_of(make_trainer(model, f"--load {tmp_path}")[0])[0]
    torch.testing.assert_close(found, torch.load(tmp_path / "expected-0"), **EXACT)


def saves_without_room(model, root):
    flags = f"--load {root} --save {root}"
    trainer, config = trained(model, flags)
    trainer.save(0)
    expected, before = state_of(trainer), sorted(os.listdir(root))
    trainer.train(1, shard_of(make_samples(1), config))
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    for rank, room in itertools.product(range(dist.get_world_size()), [0, 40_000]):  # the latter ends in a tensor
        if rank == dist.get_rank():
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, usual[1]))
        try:
            with pytest.raises(RunError, match=f"round 1 in {root}: rank {rank}: .*File too large. Make room"):
                trainer.save(1)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        assert sorted(os.listdir(root)) == before
        dist.barrier()  # else rank 0 begins the next save while another still looks
    torch.testing.assert_close(state_of(make_trainer(model, flags)[0]), expected, **EXACT)
    trainer.save(1)
    assert latest_iteration(root) == 1


@pytest.mark.parametrize("count", [1, 2])
def test_a_write_that_finds_no_room_fails_on_all_ranks_and_leaves_nothing(count, model, tmp_path):
    on_trainers(count, saves_without_room, model, tmp_path)


def test_all_is_on_the_disk_before_the_tracker_names_it(model, tmp_path, monkeypatch):
    """What a loss of power would test."""
    root, synced, fsync = tmp_path / "saved", [], os.fsync
    trainer, _ = make_trainer(model, f"--save {root}")

    def recording(descriptor):
        name = Path(os.readlink(f"/proc/self/fd/{descriptor}")).name
        synced.append((name, (root / "iter_0000000").exists(), latest_iteration(root)))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", recording)
    trainer.save(0)
    assert {(name, False, None) for name in [*os.listdir(root / "iter_0000000"), tmp_path.name]} <= set(synced)
    assert synced[-4:] == [
        ("iter_0000000.unfinished", False, None),
        ("saved", True, None),
        (".latest_checkpointed_iteration.txt.partial", True, None),
        ("saved", True, 0),
    ]
