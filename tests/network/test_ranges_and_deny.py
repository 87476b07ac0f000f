"""Ranges of addresses and the deny list. Addresses off loopback only ever go to the test's own proxy."""

import asyncio
import ipaddress
import socket

import pytest

from sandlot import InvalidArgument, Sandbox, Secret, Unsupported
from sandlot.config import BoxFlags
from sandlot.network import loopback, stored
from sandlot.network.access import make_access
from sandlot.network.hosts import Target, split_authority
from sandlot.network.policy import Policy, PolicyViolation
from sandlot.network.proxy import dialer
from support.servers import act_as_proxy


def policy_of(network, deny=None, secrets=()):
    access = asyncio.run(make_access(network, secrets, deny).resolve())
    return Policy(access.rules, access.secrets, access.deny)


@pytest.fixture
def reach(monkeypatch):
    """The addresses that the proxy would connect to, if a name had those that are given."""
    monkeypatch.setattr(dialer, "_is_own", lambda address, _: str(address) == "10.0.0.7")

    def reach(policy, authority, *found):
        async def resolve(target):
            return [(socket.AF_INET, (address, target.port)) for address in found or [target.host]]

        monkeypatch.setattr(dialer, "_resolve", resolve)
        target = Target(*split_authority(authority))
        rule = policy.tunnel_rule(target)
        try:
            return [each[1][0] for each in asyncio.run(dialer._routes(target, rule))] if rule else []
        except PolicyViolation:
            return []

    return reach


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        (" 10.0.0.0/8 ", "10.0.0.0/8"),
        ("10.0.0.0/8:5432", "10.0.0.0/8:5432"),
        ("10.0.0.0/255.255.0.0", "10.0.0.0/16"),
        ("10.1.2.3/32", "10.1.2.3"),
        ("FD00:0::/8", "fd00::/8"),
        ("[fd00::/8]:443", "fd00::/8:443"),
        ("[fd00::]/8:443", "fd00::/8:443"),
        ("::ffff:10.0.0.0/104", "10.0.0.0/8"),
    ],
)
def test_a_range_has_one_spelling(given, shown):
    access = make_access([given, shown], (), [given])
    assert [str(rule) for rule in (*access.rules, *access.deny)] == [shown] * 3


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ({"network": ["10.1.2.3/8"]}, "Write '10.0.0.0/8'"),
        ({"network": ["10.0.0.0/33"]}, "not a range"),
        ({"network": ["example.com/8"]}, "not a range"),
        ({"network": ["10.0.0.0/8:0"]}, "between 1 and 65535"),
        ({"network": ["127.0.0.0/8"]}, "never opens loopback"),
        ({"network": ["169.254.0.0/16"]}, "never opens loopback"),
        ({"deny": ["10.0.0.0/8:ssh"]}, "not a range"),
        ({"deny": ["10.0.0.0/8,192.168.0.0/16"]}, "not a range"),
        ({"deny": ["25"]}, r"write '\*:25'"),
        ({"deny": [25]}, r"write '\*:25'"),
        ({"deny": ["@pip"]}, "is not a host"),
        ({"deny": "public"}, "is not a host"),
        ({"deny": True}, "must be a list"),
    ],
)
def test_mistakes_are_named(arguments, why):
    with pytest.raises(InvalidArgument, match=why):
        Sandbox.create(**arguments)


def test_a_secret_cannot_go_to_a_range():
    with pytest.raises(InvalidArgument, match="only go in network or deny"):
        Secret("KEY", "value", ["10.0.0.0/8"])


def test_a_range_allows_its_addresses_and_no_name(reach):
    policy = policy_of(["10.0.0.0/8:5432", "fd00::/8"])
    assert reach(policy, "10.1.2.3:5432") == reach(policy, "0xa010203:5432") == ["10.1.2.3"]
    assert reach(policy, "[fd12::1]:22")
    assert not reach(policy, "10.1.2.3:22") and not reach(policy, "11.0.0.1:5432")
    assert policy.tunnel_rule(Target("db.test", 5432)) is None
    assert not policy.may_resolve("db.test")


def test_a_name_that_a_wildcard_allows_may_lead_into_a_range(reach):
    policy = policy_of(["*.corp.test", "10.0.0.0/8:5432"])
    assert reach(policy, "db.corp.test:5432", "192.168.0.1", "10.0.0.7", "10.1.2.3") == ["10.1.2.3"]
    assert not reach(policy, "db.corp.test:22", "10.1.2.3")
    target = Target("db.corp.test", 5432)
    assert not policy_of(["*.corp.test"]).tunnel_rule(target).allows_as_much_as(policy.tunnel_rule(target))


@pytest.mark.parametrize(
    "address",
    """127.0.0.1 127.9.9.9 0.0.0.0 ::1 :: 10.0.0.7 ::ffff:10.0.0.7 169.254.169.254 ::ffff:169.254.169.254
    64:ff9b::a9fe:a9fe 2002:7f00:1:: fe80::1 fd00:ec2::254 100.100.100.200 168.63.129.16 224.0.0.1""".split(),  # noqa: SIM905
)
def test_the_widest_range_leaves_the_host_and_metadata_closed(reach, address):
    policy = policy_of(["0.0.0.0/0", "::/0", "*.a.test"])
    assert reach(policy, "192.168.0.1:80") and reach(policy, "[fd00::1]:80")
    assert not reach(policy, f"[{address}]:80" if ":" in address else f"{address}:80")
    assert not reach(policy, "x.a.test:80", address)


def test_a_second_address_of_an_interface_is_the_hosts_own():
    assert dialer._is_own(ipaddress.ip_address("127.0.0.2"), socket.AF_INET)


@pytest.mark.parametrize("network", ["public", ["*.a.test"], ["x.a.test"]])
@pytest.mark.parametrize("deny", ["X.A.Test.", "*.a.test", "*.test", "https://x.a.test/page", "*:22", ":22"])
def test_a_denied_name_wins(network, deny):
    policy = policy_of(network, [deny], [Secret("KEY", "value", ["x.a.test"])])
    target = Target("x.a.test", 22)
    assert (policy.tunnel_rule(target), policy.secrets_for(target)) == (None, [])
    assert policy.may_resolve("x.a.test") == deny.endswith("22")
    with pytest.raises(PolicyViolation, match="deny list"):
        policy.decide(target, "GET", "/", [], tls=True)


@pytest.mark.parametrize(
    "spelling",
    """8.8.4.4 134743044 0x8080404 010.010.4.4 8.8.1028 [::ffff:8.8.4.4] [::ffff:808:404] [64:ff9b::808:404]
    [2002:808:404::] [::8.8.4.4]""".split(),  # noqa: SIM905
)
def test_a_denied_range_wins_in_every_spelling(reach, spelling):
    policy = policy_of(["public", "::/0", "a.test", spelling], ["8.8.0.0/16"])
    assert policy.denies(Target(*split_authority(f"{spelling}:443")))
    found = spelling.strip("[]") if ":" in spelling else "8.8.4.4"
    assert reach(policy, "a.test:443", found, "1.1.1.1") == reach(policy, "b.test:443", found, "1.1.1.1")
    assert reach(policy, "a.test:443", found, "1.1.1.1") == ["1.1.1.1"]


@pytest.mark.parametrize("deny", ["localhost", "127.0.0.1", "::1", "127.0.0.0/8"])
def test_the_loopback_names_are_denied_together(reach, deny):
    names = ["localhost:80", "127.0.0.1:80", "[::1]:80", "a.localhost:80", "0.0.0.0:80", "a.test:80"]
    policy = policy_of(names, [deny])
    assert not any(reach(policy, name, "127.0.0.1", "::1", "0.0.0.0") for name in names)


def test_a_fork_may_narrow_a_range_and_gains_nothing_by_it(reach):
    parent = asyncio.run(make_access(["10.0.0.0/8"], (), ["10.1.9.0/24"]).resolve())
    child = asyncio.run(parent.narrowed(make_access(["10.1.0.0/16", "10.2.0.1:22", "10.0.0.7"], ())))
    policy = Policy(child.rules, (), child.deny)
    assert reach(policy, "10.1.0.1:80") and reach(policy, "10.2.0.1:22")
    assert not any(reach(policy, f"{host}:80") for host in ("10.3.0.1", "10.1.9.1", "10.0.0.7"))
    for wider in ("10.0.0.0/7", "public", "a.test", "localhost", "fd00::/8"):
        with pytest.raises(InvalidArgument, match="not widen"):
            asyncio.run(parent.narrowed(make_access([wider], ())))


def test_the_setup_cache_tells_deny_lists_apart():
    keys = [stored.fingerprint(make_access("public", (), deny)) for deny in (None, "a.test", "b.test")]
    assert len(set(map(repr, keys))) == 3


def test_the_flag_adds_to_the_file(tmp_path):
    (tmp_path / "sandlot.toml").write_text('deny = ["10.0.0.0/8"]')
    flags = BoxFlags(config=str(tmp_path / "sandlot.toml"), deny=["*:25"])
    assert flags.create_arguments()["deny"] == ["10.0.0.0/8", "*:25"]


def test_a_provider_with_no_policy_refuses_it():
    with pytest.raises(Unsupported, match="can't enforce a network policy"):
        Sandbox.create("subprocess", deny=["a.test"])


class TestInABox:
    def test_deny_outlasts_grants_forks_and_restarts(self, sandlot_create, serve):
        server = serve()
        denied, allowed = f"no.localhost:{server.port}", f"yes.localhost:{server.port}"

        def check(box):
            with box.grant(network=[denied], secrets=[Secret("KEY", "value", [denied])]):
                for way in ("", "--proxytunnel"):
                    (refusal,) = box.run(f"curl -s {way} {denied}").refusals
                    assert "'no.localhost' is on the box's deny list" in refusal
            box.run(f"curl -sf {allowed}").check()
            assert box.info.deny == ("no.localhost",)

        box = sandlot_create(network=[allowed, denied], deny=["no.localhost"], keep=True)
        try:
            check(box)
            for network in (None, [allowed]):
                with box.fork(1, network=network) as (fork,):
                    check(fork)
            box.stop()
            with Sandbox.attach(box.id) as again:
                check(again)
                assert again.audit().of("grant")[0].detail["deny"] == ["no.localhost"]
        finally:
            Sandbox.attach(box.id).destroy()
        assert {seen[2]["Host"] for seen in server.seen} == {allowed}

    def test_a_denied_range_is_checked_after_the_lookup(self, sandlot_create, serve):
        server = serve()
        box = sandlot_create(network=["a.test"], deny=["127.0.0.0/8"])
        for way in ("", "--proxytunnel"):
            assert "'127.0.0.0/8' is on" in box.run(f"curl -s {way} a.test:{server.port}").refusals[0]
        assert server.connections == 0

    def test_an_upstream_proxy_is_given_the_checked_address(self, sandlot_create, serve, monkeypatch):
        server, proxy = serve(), serve(act_as_proxy)
        for name in ("https_proxy", "http_proxy"):
            monkeypatch.setenv(name, proxy.url)
        look_up = dialer._resolve

        async def resolve(target):
            return [(socket.AF_INET, target)] if target.host.startswith("198.") else await look_up(target)

        monkeypatch.setattr(dialer, "_resolve", resolve)
        box = sandlot_create(network=["a.test", "198.51.100.0/24"], deny=["198.51.100.9", "127.0.0.1:9"])
        for way in ("", "--proxytunnel"):
            box.run(f"curl -sf {way} 198.51.100.8:{server.port}").check()
            box.run(f"curl -sf {way} a.test:{server.port}").check()
            assert box.run(f"curl -sf {way} 198.51.100.9:{server.port}").refusals
            assert box.run(f"curl -sf {way} a.test:9").refusals
        asked = {seen[:2] for seen in proxy.seen}
        assert asked == {("CONNECT", f"{host}:{server.port}") for host in ("198.51.100.8", "127.0.0.1")}

    def test_a_denied_name_cannot_be_reached_under_another(self, sandlot_create, serve, monkeypatch):
        monkeypatch.setattr(dialer, "_is_open", lambda address, _: address.is_loopback)
        server = serve(name="no.test")
        box = sandlot_create(network="public", deny=["no.test"])
        result = box.run(f"curl -s --connect-to ::yes.test: https://no.test:{server.port}")
        assert "deny list" in result.refusals[0]
        assert server.seen == []


@pytest.mark.parametrize("denied", loopback.SPELLINGS)
@pytest.mark.parametrize("dialled", loopback.SPELLINGS)
def test_denying_one_name_of_the_hosts_loopback_denies_them_all(denied, dialled):
    policy = policy_of(["localhost:5432"], [denied])
    assert policy.tunnel_rule(loopback.as_listed(policy, Target(dialled, 5432))) is None
