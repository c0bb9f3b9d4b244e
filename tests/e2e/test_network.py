"""Every address that any process of a whole run listens on, connects to or sends to."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.engines.harness import needs_sglang
from tests.runs import ROOT, command, environment

pytestmark = pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")
LOOPBACK = {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
# A socket that listens without a `bind`, and so on every interface, has no address in the trace.
LISTENING = re.compile(r"listen\(\d+<TCP(?:v6)?:\[\[?(.*?)(?:\]?:\d+)?\]>")
CONTACTED = re.compile(r'(?:connect|sendto|sendmsg|sendmmsg)\(.*?(?:inet_addr\(|AF_INET6, )"([\w.:]+)"')
# The resolver's UDP sockets send nothing as they connect, so what they send counts. The 40 bytes are torch's store
# asking for the name of 127.0.0.1.
RESOLVER_CONNECTS = re.compile(r"connect\(\d+<UDP.*htons\((?:0|53)\).*")
OTHER_QUERIES = re.compile(r'->\[?([\w.:]+?)\]?:53\]>, (?!""\.\.\., 40,)')


def addresses(trace):
    contacted = CONTACTED.findall(RESOLVER_CONNECTS.sub("", trace)) + OTHER_QUERIES.findall(trace)
    return set(LISTENING.findall(trace)), set(contacted)


def traced(words, folder):
    """(listened on, contacted)."""
    strace = f"strace -f -yy -s 0 --seccomp-bpf -e trace=listen,connect,sendto,sendmsg,sendmmsg -o {folder}/trace"
    variables = environment(RAY_ADDRESS="local", OMP_NUM_THREADS="1")
    done = subprocess.run([*strace.split(), *words], env=variables, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return addresses((folder / "trace").read_text())


def test_the_trace_shows_a_childs_other_address(tmp_path):
    code = "import socket as s; server = s.create_server(('127.0.0.2', 0)); s.create_connection(server.getsockname())"
    assert traced(["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", code], tmp_path) == ({"127.0.0.2"},) * 2


@pytest.mark.parametrize(("size", "contacted"), [(40, set()), (42, {"127.0.0.53"})])
def test_another_query_to_the_resolver_counts(size, contacted):
    assert addresses(f'sendto(5<UDP:[127.0.0.1:4231->127.0.0.53:53]>, ""..., {size}, 0, NULL, 0)')[1] == contacted


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "flags",
    [
        pytest.param("--rollout-num-gpus 2 --rollout-data-transport nixl", id="router, broadcast and NIXL"),
        pytest.param("--colocate --rollout-engine sglang", id="SGLang", marks=needs_sglang),
    ],
)
def test_a_run_on_one_node_stays_on_loopback(flags, job, tmp_path):
    flags = f"{job.replace('--colocate', '')} {flags} --num-rollout 1 --run-dir {tmp_path}/run --save {tmp_path}/save"
    listened, contacted = traced(command("train.py", flags), tmp_path)
    assert set() < listened <= LOOPBACK
    assert set() < contacted <= LOOPBACK
