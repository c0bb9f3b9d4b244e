"""A run on a private cluster, and all that it could leave behind."""

import contextlib
import os
import re
import subprocess
import time
from pathlib import Path

import psutil

from tests.runs import ROOT, command, environment, still_alive

_SECONDS_TO_START = 300


class WatchedRun(contextlib.AbstractContextManager):
    """Saves after each round, in `folder`/saved."""

    def __init__(self, folder, flags, **variables):
        folder.mkdir(exist_ok=True)
        self.folder, self._log = folder, folder / "terminal"
        self.flags = f"--save {folder}/saved --load {folder}/saved --save-interval 1 --num-rollout 10000 {flags}"
        self.processes, self._files = set(), set()
        with self._log.open("w") as log:
            self.driver = psutil.Popen(
                command("train.py", f"--run-dir {folder} {self.flags}"),
                env=environment(RAY_ADDRESS="local", OMP_NUM_THREADS="1", **variables),
                cwd=ROOT,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def __exit__(self, *_):
        for process in still_alive([self.driver, *self.processes], timeout=0):
            process.kill()
        print(self.output)

    @property
    def output(self):
        return self._log.read_text()

    def wait_until(self, condition):
        deadline = time.monotonic() + _SECONDS_TO_START
        while not condition():
            assert self.driver.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)
        self.look()

    def wait_for_round(self, number):
        self.wait_until(lambda: re.search(rf"^round +{number} ", self.output, re.MULTILINE))

    def process(self, part_of_command):
        [found] = [each for each in still_alive(self.processes, 0) if part_of_command in " ".join(each.cmdline())]
        return found

    def assert_ends_cleanly(self, code, last_words, within=60):
        assert self.driver.wait(within) == code
        assert last_words in self.output
        assert "Traceback" not in self.output
        self.assert_leaves_nothing()

    def assert_leaves_nothing(self):
        assert self.processes and self._files
        strays = still_alive(self.processes)
        assert not strays, strays
        deadline = time.monotonic() + 10
        while (left := [path for path in self._files if path.exists()]) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert not left, left

    def look(self):
        """Notes its processes, the scratch folders that they name, and the shared-memory files that they map."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self.processes.update(self.driver.children(recursive=True))
        names, inodes = [], set()
        for process in still_alive(self.processes, 0):
            with contextlib.suppress(OSError, psutil.Error):
                names += [*process.cmdline(), process.environ().get("SLIME_WORKER_RPC", "")]
                mappings = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
                inodes |= {int(line.split()[4]) for line in mappings if " /dev/shm/" in line}
        self._files |= set(map(Path, re.findall(r"/tmp/slime-\w+", " ".join(names))))
        self._files |= {Path(entry) for entry in os.scandir("/dev/shm") if entry.inode() in inodes}
