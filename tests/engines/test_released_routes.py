"""Each route that a release documented is still served, with the same access."""

import pytest
import requests

from tests.stored.interface import releases


@pytest.mark.parametrize("release", releases())
def test_routes_keep_their_paths_and_their_access(engine, release):
    address, routes = engine.process.address, releases()[release]["routes"]

    def status(route, key=None):
        """The body is no JSON, so that no route changes the engine's state."""
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        with requests.Session() as session:
            session.trust_env = False
            return session.post(address.url + route, data="{", headers=headers, timeout=60).status_code

    assert status("/no_such_route", address.admin_key) == 404
    for route in routes["open"]:
        assert status(route) not in (401, 404), route
    for route in routes["admin"]:
        assert status(route) == 401, route
        assert status(route, address.admin_key) not in (401, 404), route
