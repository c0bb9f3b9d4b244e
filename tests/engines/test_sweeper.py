import os
import subprocess
import sys
from pathlib import Path

import psutil

from slime.engines.sweeper import Sweeper
from tests.runs import still_alive

# Maps the files of its arguments, and has a child in another session.
MAPPER = """
import mmap, subprocess, sys
files = [open(name, "r+b") for name in sys.argv[1:]]
mappings = [mmap.mmap(file.fileno(), 0) for file in files]
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
print(child.pid, flush=True)
child.wait()
"""


def test_a_sweep_takes_a_familys_processes_and_files_and_no_others(tmp_path, request):
    own, borrowed, foreign = (Path(f"/dev/shm/{name}_{os.getpid()}") for name in ("sgl_own", "lent", "sgl_foreign"))
    for path in own, borrowed, foreign:
        path.write_bytes(b"x")
        request.addfinalizer(lambda path=path: path.unlink(missing_ok=True))
    mapper = psutil.Popen([sys.executable, "-c", MAPPER, own, borrowed], stdout=subprocess.PIPE)
    child = psutil.Process(int(mapper.stdout.readline()))
    Sweeper(str(tmp_path), [mapper.pid]).sweep()
    assert not still_alive([mapper, child], timeout=0)
    assert [path.exists() for path in (own, borrowed, foreign, tmp_path)] == [False, True, True, False]


def test_of_files_named_after_a_process_a_sweep_takes_only_the_familys(tmp_path, request):
    waiting = "import sys; sys.argv[1:] = input().split()\n"
    mapper = psutil.Popen([sys.executable, "-c", waiting + MAPPER], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    names = "torch_{}_77_0", "cuda.shm.0.{:x}.1", "sem.loky-{}-c04u"
    paths = [Path("/dev/shm", name.format(pid)) for pid in (mapper.pid, os.getpid()) for name in names]
    for path in paths:
        path.write_bytes(b"x")
        request.addfinalizer(lambda path=path: path.unlink(missing_ok=True))
    mapper.stdin.write(f"{' '.join(map(str, paths))}\n".encode())
    mapper.stdin.close()
    mapper.stdout.readline()
    Sweeper(str(tmp_path), [mapper.pid]).sweep()
    assert [path.exists() for path in paths] == [False] * 3 + [True] * 3
