"""usage: python two_nodes.py FLAGS      Runs train.py on a cluster of two Ray nodes, both on this machine."""

import os
import subprocess
import sys

from tests.clusters import local_cluster
from tests.runs import command

if __name__ == "__main__":
    with local_cluster({"num_cpus": 1}, {"num_cpus": 1}) as cluster:
        variables = os.environ | {"RAY_ADDRESS": cluster.address}
        code = subprocess.run(command("train.py", " ".join(sys.argv[1:])), env=variables, timeout=500).returncode
    sys.exit(code)
