"""Every address that any process of a whole run listens on, connects to or sends to."""

import re
import shutil
import socket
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
# The resolver's UDP sockets send nothing as they connect, so what they send counts.
RESOLVER_CONNECTS = re.compile(r"connect\(\d+<UDP.*htons\((?:0|53)\).*")
# All but one question: torch's store asks for the name of 127.0.0.1. It follows a header of 12 bytes.
NAME_OF_LOOPBACK = b"\x011\x010\x010\x03127\x07in-addr\x04arpa\0\0\x0c\0\x01"
EXEMPT = r'"(?:\\x..){12}' + "".join(rf"\\x{byte:02x}" for byte in NAME_OF_LOOPBACK) + '", 40,'
OTHER_QUERIES = re.compile(rf"->\[?([\w.:]+?)\]?:53\]>, (?!{EXEMPT})")


def addresses(trace):
    """(listened on, contacted)."""
    contacted = CONTACTED.findall(RESOLVER_CONNECTS.sub("", trace)) + OTHER_QUERIES.findall(trace)
    return set(LISTENING.findall(trace)), set(contacted)


def traced(words, folder):
    strace = f"strace -f -yy -x -s 40 --seccomp-bpf -e trace=listen,connect,sendto,sendmsg,sendmmsg -o {folder}/trace"
    variables = environment(RAY_ADDRESS="local", OMP_NUM_THREADS="1")
    done = subprocess.run([*strace.split(), *words], env=variables, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return (folder / "trace").read_text()


def test_the_trace_shows_a_childs_other_address(tmp_path):
    code = "import socket as s; server = s.create_server(('127.0.0.2', 0)); s.create_connection(server.getsockname())"
    trace = traced(["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", code], tmp_path)
    assert addresses(trace) == ({"127.0.0.2"},) * 2


@pytest.mark.parametrize(
    ("question", "contacted"),
    [
        (NAME_OF_LOOPBACK, set()),
        (NAME_OF_LOOPBACK.replace(b"127", b"192"), {"127.0.0.2"}),
        (NAME_OF_LOOPBACK + b"more", {"127.0.0.2"}),
    ],
    ids=["the name of 127.0.0.1", "another of its size", "a longer one"],
)
def test_another_query_to_the_resolver_counts(question, contacted, tmp_path):
    """A socket of the test stands in for the resolver, and gets its port in the trace."""
    with socket.socket(type=socket.SOCK_DGRAM) as resolver:
        resolver.bind(("127.0.0.2", 0))
        address = resolver.getsockname()
        query = b"id\1\0\0\1" + bytes(6) + question
        code = f"import socket as s; own = s.socket(type=s.SOCK_DGRAM); own.connect({address}); own.send({query!r})"
        trace = traced([sys.executable, "-c", code], tmp_path)
    assert addresses(re.sub(rf"(?<=[:(]){address[1]}\b", "53", trace))[1] == contacted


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
    listened, contacted = addresses(traced(command("train.py", flags), tmp_path))
    assert set() < listened <= LOOPBACK
    assert set() < contacted <= LOOPBACK
