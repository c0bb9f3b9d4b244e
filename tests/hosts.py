"""Several hosts on this machine, each with its own network, mount, process and host-name namespace.

They are joined by a bridge inside the head's namespace, and have no route out. Each has its own /tmp, /dev/shm and home
folder. Like real hosts, each resolves its own name to loopback, and has a Docker bridge that leads nowhere.
"""

import contextlib
import json
import os
import secrets
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from slime.core.network import url_host
from tests.runs import ROOT, environment

NAMES = ("head", "alpha", "beta")
ALWAYS_KEPT = (ROOT, Path(os.path.realpath(sys.prefix)))
_UNSHARE = "unshare --net --mount --uts --pid --fork --kill-child --mount-proc".split()
_TRIAL = "mount -t sysfs sysfs /sys && ip link add v0 type veth peer name v1 && ip link add br0 type bridge"
# With these and a cluster file in its home, Ray reports nothing and asks no cloud's metadata address.
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "AWS_EC2_METADATA_DISABLED": "true", "HF_HUB_OFFLINE": "1"}
# Else Ray's drivers and agents look up the route to a public address to learn their own, even on a node that has one.
_QUIET["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
_AUTHENTICATION = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
# As `ray.cluster_utils` starts a node. With that last variable, `ray start` would start only a head.
_START_NODE = """import json, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
options = json.loads(sys.argv[1])
Node(RayParams(**options), head="gcs_address" not in options, shutdown_at_exit=False, spawn_reaper=False)"""
_NOT_INHERITED = ("RAY_", "GLOO_", "NCCL_", "UCX_", "CUDA_", "TMPDIR")


def obstacle(has_ipv6=False):
    """Why this machine cannot make hosts, or None."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip", "mount", "hostname") if not shutil.which(tool)]:
        return f"{missing[0]} is not installed"
    trial = f"{_TRIAL} && ip address add fd00::1/64 dev br0" if has_ipv6 else _TRIAL
    done = subprocess.run([*_UNSHARE, "sh", "-c", trial], capture_output=True, text=True)
    return f"namespaces are not allowed here: {done.stderr.strip()}" if done.returncode else None


class Host:
    def __init__(self, name, address, own, kept):
        """`own` becomes the host's /tmp. Of the real /tmp, it sees only the folders in `kept`."""
        self.name, self.address = name, address
        (own / "home").mkdir(parents=True)
        (own / "home/ray_bootstrap_config.yaml").write_text("{}\n")
        (own / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n")
        (own / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        steps = [["mount", "--bind", own / file, f"/etc/{file}"] for file in ("hosts", "resolv.conf")]
        for folder in (folder for folder in kept if folder.is_relative_to("/tmp")):
            (place := own / folder.relative_to("/tmp")).mkdir(parents=True, exist_ok=True)
            steps.append(["mount", "--bind", folder, place])
        steps += [["mount", "--rbind", own, "/tmp"], ["hostname", name]]
        script = [shlex.join(map(str, step)) for step in steps]
        script += ["mount -t tmpfs shm /dev/shm", "mount -t sysfs sysfs /sys", "ip link set lo up"]
        script += ["ip link add docker0 type bridge", "ip address add 172.17.0.1/16 dev docker0"]
        script += ["ip link set docker0 up", "echo up", "read _"]
        # The host's first process. When its input closes, it ends, and the kernel kills all the others.
        self._init = subprocess.Popen(
            [*_UNSHARE, "bash", "-c", " && ".join(script)], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.pid = self._init.pid
        assert self._init.stdout.readline() == b"up\n"

    def ip(self, *commands):
        for words in commands:
            subprocess.run(["nsenter", f"--target={self.pid}", "--net", "ip", *words.split()], check=True)

    def start(self, *words, folder=ROOT, **variables):
        enter = f"nsenter --target={self.pid} --net --mount --uts --pid=/proc/{self.pid}/ns/pid_for_children".split()
        inherited = {name: value for name, value in environment().items() if not name.startswith(_NOT_INHERITED)}
        own = {"HOME": "/tmp/home", "RAY_worker_niceness": "0"}
        variables = inherited | _QUIET | _AUTHENTICATION | own | variables
        words = [*enter, "env", f"--chdir={folder}", *map(str, words)]
        return subprocess.Popen(words, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def run(self, *words, **options):
        """The exit code and the output."""
        with self.start(*words, **options) as process:
            output = process.stdout.read()
        print(output)
        return process.returncode, output

    def start_ray(self, options, **variables):
        options |= {"node_ip_address": self.address, "object_store_memory": 256 << 20, "include_dashboard": False}
        words = [sys.executable, "-c", _START_NODE, json.dumps(options)]
        code, output = self.run("sh", "-c", '"$@" >/tmp/ray.log 2>&1 || ! cat /tmp/ray.log', "sh", *words, **variables)
        assert code == 0, output

    def unroutable_attempts(self):
        """How often the kernel has found no route: for a connection, a packet, or a mere lookup."""
        names, counts, *_ = Path(f"/proc/{self.pid}/net/snmp").read_text().splitlines()
        counters = dict(zip(names.split(), counts.split(), strict=True))
        if (of_ipv6 := Path(f"/proc/{self.pid}/net/snmp6")).exists():
            counters |= dict(map(str.split, of_ipv6.read_text().splitlines()))
        return int(counters["OutNoRoutes"]) + int(counters.get("Ip6OutNoRoutes", 0))

    def close(self):
        self._init.communicate(timeout=60)


class Cluster:
    """A head that Ray has no CPU or GPU on, and two hosts that have yet to `join`."""

    def __init__(self, hosts, shared):
        self.head, self.alpha, self.beta = hosts
        self.shared, self.address = shared, f"{url_host(self.head.address)}:6379"
        self.head.start_ray({"gcs_server_port": 6379, "num_cpus": 0, "num_gpus": 0})

    def join(self, host, gpus=0, **variables):
        host.start_ray({"gcs_address": self.address, "num_cpus": 1, "num_gpus": gpus}, **variables)

    def start(self, command, flags, **options):
        """Starts a command of slime's on the head."""
        options = {"RAY_ADDRESS": self.address, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""} | options
        given = {name: value for name, value in options.items() if value is not None}
        return self.head.start(sys.executable, "-m", "slime", command, *flags.split(), **given)

    def slime(self, command, flags, **options):
        with self.start(command, flags, **options) as process:
            output = process.stdout.read()
        print(output)
        return process.returncode, output


@contextlib.contextmanager
def cluster(folder, has_ipv6=False):
    """`folder` holds the hosts' own disks, and `shared`, which they all mount."""
    (shared := folder / "shared").mkdir()
    kept = [shared, *ALWAYS_KEPT]
    prefix, mask = ("fd77::", "64 nodad") if has_ipv6 else ("10.77.0.", "24")
    with contextlib.ExitStack() as stack:
        hosts = [
            stack.enter_context(contextlib.closing(Host(name, f"{prefix}{number}", folder / name, kept)))
            for number, name in enumerate(NAMES, 1)
        ]
        head, *others = hosts
        head.ip("link add eth0 type bridge")
        for host in others:
            head.ip(f"link add to-{host.name} type veth peer name eth0 netns {host.pid}")
            head.ip(f"link set to-{host.name} master eth0 up")
        for host in hosts:
            host.ip(f"address add {host.address}/{mask} dev eth0", "link set eth0 up")
        yield Cluster(hosts, shared)
        attempts = {host.name: host.unroutable_attempts() for host in hosts}
        assert not any(attempts.values()), f"Something tried to reach an address outside the cluster: {attempts}"
