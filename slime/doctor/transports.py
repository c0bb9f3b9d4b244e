"""Probes that send a batch between the actors of a private Ray cluster."""

import contextlib

from slime.core.errors import UsageError
from slime.core.units import MIB, format_bytes
from slime.doctor.probe import Finding
from slime.ray.cluster import private_cluster
from slime.transport import check_transport

_STORE_BYTES = 128 * MIB


def object_store() -> Finding:
    return _round_trip("object-store")


def nixl() -> Finding:
    try:
        check_transport("nixl")
    except UsageError as error:
        return Finding("skip", str(error))
    return _round_trip("nixl")


def _round_trip(name: str) -> Finding:
    from slime.transport.contract.rig import Recipe, Rig

    recipe = Recipe(seed=0, samples=64, longest=4096)
    with private_cluster(_STORE_BYTES), contextlib.closing(Rig(name)) as rig, rig.sent(recipe) as [ticket]:
        rig.verify(ticket, recipe)
    return Finding("ok", f"A batch of {format_bytes(ticket.nbytes)} went from one actor to two others, bit for bit.")
