"""usage: python two_nodes.py FLAGS      Runs train.py on a cluster of two Ray nodes, both on this machine."""

import contextlib
import os
import subprocess
import sys

from slime.ray.cluster import loopback_environment, scratch_home
from tests.runs import command

if __name__ == "__main__":
    with loopback_environment() as folder, contextlib.ExitStack() as stack:
        os.environ["RAY_TMPDIR"] = folder  # else the cluster leaves its address where other jobs look for one
        from ray.cluster_utils import Cluster

        with scratch_home(folder):
            cluster = Cluster()
            stack.callback(cluster.shutdown)
            for _ in range(2):
                cluster.add_node(node_ip_address="127.0.0.1", num_cpus=1, include_dashboard=False)
        variables = os.environ | {"RAY_ADDRESS": cluster.address}
        code = subprocess.run(command("train.py", " ".join(sys.argv[1:])), env=variables, timeout=500).returncode
    sys.exit(code)
