"""usage: python submitted_job.py FLAGS      Hands train.py to a one-node cluster with `ray job submit`."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.clusters import local_cluster
from tests.runs import command

# Without a port, Ray takes the first that is free.
DASHBOARD = {"dashboard_host": "127.0.0.1", "dashboard_port": None, "dashboard_agent_listen_port": 0}

if __name__ == "__main__":
    # As in THUDM/slime's scripts, only the job's own variables say where its plugins are.
    runtime_env = {"env_vars": {"PYTHONPATH": os.environ.pop("PYTHONPATH"), "FROM_THE_JOB": "0.25"}}
    with local_cluster({"num_cpus": 1, "include_dashboard": True} | DASHBOARD) as cluster:
        submit = [Path(sys.executable).with_name("ray"), "job", "submit", f"--address=http://{cluster.webui_url}"]
        job = [f"--runtime-env-json={json.dumps(runtime_env)}", "--", *command("train.py", " ".join(sys.argv[1:]))]
        code = subprocess.run([*submit, *job], timeout=500).returncode
    sys.exit(code)
