import contextlib

import pytest

from slime.transport.contract.rig import Rig


@pytest.fixture(scope="package", params=["object-store", "nixl"])
def rig(request, ray_address):
    with contextlib.closing(Rig(request.param)) as rig:
        yield rig
