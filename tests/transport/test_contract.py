import pytest

from slime.transport import contract


@pytest.mark.parametrize("check", contract.CHECKS, ids=lambda check: check.__name__)
def test_built_in_transports_keep_the_contract(rig, check):
    check(rig)
