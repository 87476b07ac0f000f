"""The proxy beside a network that the provider enforces."""

import asyncio
from types import SimpleNamespace

from sandlot import Unsupported
from sandlot.network import provider_egress
from sandlot.network.access import make_access
from sandlot.network.hosts import Target


def during_a_grant(network, listed=("text for people",)):
    """The controller of a box that was created with `network`, while it is also granted later.test."""

    async def put(name, content):
        return name

    async def start(command, confirm):
        raise Unsupported("This box runs nothing.")

    async def run():
        _, for_proxy = provider_egress.split(await make_access(network, ()).resolve())
        info = SimpleNamespace(network=listed, secrets={}, deny=())
        box = SimpleNamespace(
            id="box", info=info, put=put, start=start, relay=lambda accept: "http://127.0.0.1:1"
        )
        controller = provider_egress.controller_for(box, lambda *_, **__: None)
        await controller.grant(for_proxy)
        assert "HTTP_PROXY" not in controller.env
        await controller.grant(await make_access(["later.test"], ()).resolve())
        return controller

    return asyncio.run(run())


def test_the_proxy_allows_the_providers_routes_and_no_other_ports():
    controller = during_a_grant(["https://a.test/page", "b.test:8000"])
    allowed = controller.policy.tunnel_rule
    assert all(allowed(Target(*each)) for each in [("a.test", 443), ("b.test", 8000), ("later.test", 22)])
    assert not any(allowed(Target(*each)) for each in [("a.test", 22), ("b.test", 443)])
    assert controller.env["NO_PROXY"].endswith(",a.test,b.test")


def test_a_providers_route_does_not_open_the_hosts_private_network():
    assert not during_a_grant(["a.test"]).policy.tunnel_rule(Target("a.test", 443)).exact


def test_a_box_from_another_machine_keeps_the_hosts_that_its_provider_lists():
    controller = during_a_grant(None, listed=("a.test", "*.b.test", "c.test:8000", "[2001:db8::1]"))
    allowed = controller.policy.tunnel_rule
    for each in [("a.test", 443), ("x.b.test", 80), ("c.test", 8000), ("2001:db8::1", 443)]:
        assert not allowed(Target(*each)).exact
    assert not any(allowed(Target(*each)) for each in [("a.test", 22), ("c.test", 443), ("d.test", 443)])
    assert ",a.test,.b.test,c.test" in controller.env["NO_PROXY"]


def test_from_another_machine_public_stays_public_and_unknown_opens_nothing():
    assert not during_a_grant(None, listed="public").policy.tunnel_rule(Target("a.test", 22)).exact
    assert [rule.host for rule in during_a_grant(None, listed="unknown").policy.rules] == ["later.test"]
