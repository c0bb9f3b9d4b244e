"""Carries batches from one Ray node to another, both on this machine. A program, for it needs a cluster of its own."""

import contextlib
import os

from slime.ray.cluster import worker_environment
from tests.clusters import local_cluster


def carry_batches(name):
    import ray

    from slime.transport import contract
    from slime.transport.contract.rig import Recipe, Rig, wait

    def node_id(peer):
        return ray.get_runtime_context().get_node_id()

    with contextlib.closing(Rig(name, placement=[{"resources": {role: 1}} for role in ("producer", "reader")])) as rig:
        here, *there = wait([peer.__ray_call__.remote(node_id) for peer in (rig.producer, *rig.readers)])
        assert here not in there
        for seed in range(0, 10, 2):
            rig.round(Recipe(seed), Recipe(seed + 1, longest=50_000))  # too large to travel inside Ray's messages
        contract.empty_columns_and_shards_arrive(rig)
        contract.later_rounds_leave_a_prefetched_one_alone(rig)
        contract.batches_may_grow_and_shrink(rig)
    print(f"ok: {name}")


def main():
    os.environ["UCX_TLS"] = "tcp"  # two hosts cannot read each other's memory
    nodes = [{"num_cpus": 0, "resources": {role: 9}} for role in ("producer", "reader")]
    with local_cluster(*nodes) as cluster, contextlib.ExitStack() as stack:
        import ray

        stack.callback(ray.shutdown)
        ray.init(cluster.address, _node_ip_address="127.0.0.1", runtime_env=worker_environment())
        for name in "object-store", "nixl":
            carry_batches(name)


if __name__ == "__main__":
    main()
