"""What trainers do in the tests of the weight sync. The first one also takes the steps of the engines' node."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch.distributed as dist

from slime.core.collectives import from_all_trainers
from slime.engines.client import EngineClient
from slime.trainer.process_group import open_store
from slime.weight_sync import engine_side
from slime.weight_sync.broadcaster import Broadcaster
from slime.weight_sync.checksum import prove
from slime.weight_sync.outcomes import attempt, settled
from slime.weight_sync.sender import WeightSender


def on_engines(engines, work, *arguments, meanwhile=lambda: None):
    """Returns the results by engine, and those of `meanwhile` by trainer."""
    with ThreadPoolExecutor() as pool:
        clients = [EngineClient(engine, 60) for engine in engines if dist.get_rank() == 0]
        futures = [pool.submit(attempt, work, client, *arguments) for client in clients]
        own = attempt(meanwhile)
    by_engine = from_all_trainers([future.result() for future in futures])[0]
    results = settled([*by_engine, *from_all_trainers(own)])
    return {engine.name: result for engine, result in zip(engines, results, strict=False)}, results[len(engines) :]


def colocated(source, engines, seconds=60):
    """Returns a function that syncs a version."""
    doors = [(EngineClient(engine, seconds), rank) for engine in engines for rank in range(engine.tp_size)]
    engine, rank = [*doors, *[(None, 0)] * dist.get_world_size()][dist.get_rank()]
    return lambda version: WeightSender(source).send(engine, version, rank)


def separate(source, engines, seconds=60, role="target"):
    broadcaster, store = Broadcaster(source), open_store("127.0.0.1", 1, timedelta(seconds=60))
    (manifest, size), first_ranks = from_all_trainers(broadcaster.offer())[0], {}
    for engine in engines:
        first_ranks[engine.name], size = size, size + engine.tp_size
    meeting = {"host": "127.0.0.1", "port": from_all_trainers(store.port)[0], "size": size, "seconds": seconds}
    on_engines(engines, engine_side.prepare, manifest, role)
    on_engines(engines, engine_side.join, meeting, first_ranks, role, meanwhile=lambda: broadcaster.join(meeting))

    def send(version):
        on_engines(engines, engine_side.get_ready)
        arrived, sent = on_engines(engines, engine_side.receive, role, meanwhile=broadcaster.send)
        checksum = prove(version, sent, arrived)
        on_engines(engines, EngineClient.name_version, version)
        return checksum

    return send
