"""What trainers do in the tests of the weight sync. The first one also takes the steps of the engines' node."""

import functools
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch.distributed as dist

from slime.core.collectives import from_all_ranks
from slime.engines.client import EngineClient
from slime.trainer.process_group import open_store
from slime.weight_sync import control
from slime.weight_sync.broadcast import Broadcaster
from slime.weight_sync.checksum import verify
from slime.weight_sync.colocated import WeightSender
from slime.weight_sync.files import FileWriter
from slime.weight_sync.rpc import attempt, results_or_raise


def on_engines(engines, work, *arguments, meanwhile=lambda: None):
    """Returns the results by engine, and those of `meanwhile` by trainer."""
    with ThreadPoolExecutor() as pool:
        clients = [EngineClient(engine, 60) for engine in engines if dist.get_rank() == 0]
        futures = [pool.submit(attempt, work, client, *arguments) for client in clients]
        own = attempt(meanwhile)
    by_engine = from_all_ranks([future.result() for future in futures])[0]
    results = results_or_raise([*by_engine, *from_all_ranks(own)])
    return {engine.name: result for engine, result in zip(engines, results, strict=False)}, results[len(engines) :]


def colocated(source, engines, seconds=60):
    """Returns a function that syncs a version."""
    ranks = [(EngineClient(engine, seconds), rank) for engine in engines for rank in range(engine.tp_size)]
    engine, rank = [*ranks, *[(None, 0)] * dist.get_world_size()][dist.get_rank()]
    return lambda version: WeightSender(source).send(engine, version, rank)


def separate(source, engines, seconds=60, role="target"):
    is_wide = all(engine.tp_size > 1 for engine in engines)
    broadcaster, store = Broadcaster(source, is_wide), open_store("127.0.0.1", 1, timedelta(seconds=60))
    (manifest, size), first_ranks = from_all_ranks(broadcaster.offer())[0], {}
    for engine in engines:
        first_ranks[engine.name], size = size, size + engine.tp_size
    rendezvous = {"host": "127.0.0.1", "port": from_all_ranks(store.port)[0], "size": size, "seconds": seconds}
    on_engines(engines, control.prepare, manifest, role)
    if is_wide:
        wants, _ = on_engines(engines, control.wants, role)
        by_rank = {first_ranks[name] + rank: own for name in wants for rank, own in enumerate(wants[name])}
        on_engines(engines, control.follow, broadcaster.plan(by_rank), first_ranks, role)
    on_engines(engines, control.join, rendezvous, first_ranks, role, meanwhile=lambda: broadcaster.join(rendezvous))

    def send(version):
        statuses, _ = on_engines(engines, control.get_ready, role)
        for loader in control.choose_loaders(status for ranks in statuses.values() for status in ranks):
            sending = functools.partial(broadcaster.send, loader)
            receipts, sent = on_engines(engines, control.receive_broadcast, loader, role, meanwhile=sending)
            checksum = verify(version, sent, {name: [each["sums"] for each in own] for name, own in receipts.items()})
        on_engines(engines, EngineClient.name_version, version)
        return checksum

    return send


def through_files(source, engines, folder, after_writing=lambda: None):
    writer = FileWriter(source)
    statuses, _ = on_engines(engines, control.prepare, source.manifest())

    def send(version):
        sent = from_all_ranks(writer.write(folder))
        after_writing()
        for loader in control.choose_loaders(status for ranks in statuses.values() for status in ranks):
            receipts, _ = on_engines(engines, control.receive_files, loader, str(folder))
            checksum = verify(version, sent, {name: [each["sums"] for each in own] for name, own in receipts.items()})
        on_engines(engines, EngineClient.name_version, version)
        return checksum

    return send
