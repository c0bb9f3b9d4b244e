"""usage: python submitted_job.py FLAGS      Hands train.py to a one-node cluster with `ray job submit`."""

import json
import os
import subprocess
import sys
from pathlib import Path

from slime.ray.cluster import loopback_environment, scratch_home
from tests.runs import command

if __name__ == "__main__":
    with loopback_environment() as folder, scratch_home(folder):
        os.environ["RAY_TMPDIR"] = folder  # else the cluster leaves its address where other jobs look for one
        from ray.cluster_utils import Cluster

        # As in THUDM/slime's scripts, only the job's own variables say where its plugins are.
        runtime_env = {"env_vars": {"PYTHONPATH": os.environ.pop("PYTHONPATH"), "FROM_THE_JOB": "0.25"}}
        cluster = Cluster()
        try:
            # Without a port, Ray takes the first that is free.
            dashboard = {"dashboard_host": "127.0.0.1", "dashboard_port": None, "dashboard_agent_listen_port": 0}
            cluster.add_node(node_ip_address="127.0.0.1", num_cpus=1, include_dashboard=True, **dashboard)
            submit = [Path(sys.executable).with_name("ray"), "job", "submit", f"--address=http://{cluster.webui_url}"]
            job = [f"--runtime-env-json={json.dumps(runtime_env)}", "--", *command("train.py", " ".join(sys.argv[1:]))]
            code = subprocess.run([*submit, *job], timeout=500).returncode
        finally:
            cluster.shutdown()
    sys.exit(code)
