"""A Ray cluster of several nodes on this machine, for test programs that need one of their own."""

import contextlib
import os

from slime.ray.cluster import loopback_environment, scratch_home


@contextlib.contextmanager
def local_cluster(*nodes):
    """Each node is a dict of options for `Cluster.add_node`. The first is the head."""
    with loopback_environment() as folder, contextlib.ExitStack() as stack:
        os.environ["RAY_TMPDIR"] = folder  # else the cluster leaves its address where other jobs look for one
        from ray.cluster_utils import Cluster

        with scratch_home(folder):
            cluster = Cluster()
            stack.callback(cluster.shutdown)
            for options in nodes:
                cluster.add_node(**{"node_ip_address": "127.0.0.1", "include_dashboard": False} | options)
        yield cluster
