"""A box's name server, without a box."""

import ipaddress
import random
import socket
import struct

import pytest

from sandlot.network import dns, name_table
from sandlot.network.hosts import PUBLIC, parse_rule
from sandlot.network.policy import Policy
from sandlot.network.proxy.context import ProxyContext
from sandlot.network.resolver import Resolver

MX, TXT, HTTPS, PTR = 15, 16, 65, 12
EDNS = b"\0" + struct.pack("!HHIH", 41, 4096, 0, 0)


def query(name, kind=dns.A, *, flags=0x100, extra=b""):
    labels = b"".join(bytes([len(label)]) + label for label in name.encode().split(b"."))
    return (
        struct.pack("!6H", 7, flags, 1, 0, 0, bool(extra)) + labels + struct.pack("!BHH", 0, kind, 1) + extra
    )


class Box:
    def __init__(self, *hosts, deny=()):
        self.events = []
        self.context = ProxyContext(None, lambda kind, **detail: self.events.append(detail))
        self.context.hostname = "sandlot"
        rules = [PUBLIC if host == "public" else parse_rule("network", host) for host in hosts]
        self.context.policy = Policy(rules, deny=[parse_rule("deny", host) for host in deny])
        self.resolver = Resolver(self.context, name_table.RESERVED)

    def ask(self, *arguments, **more):
        """The response's code, and its address if it has one."""
        packet = self.resolver.answer(query(*arguments, **more)).packet
        number, flags, _, answers = struct.unpack_from("!4H", packet)
        assert number == 7 and flags & 0x8000
        return flags & 0xF, socket.inet_ntoa(packet[-4:]) if answers else None

    @property
    def refusals(self):
        return self.context.refusals_since(0)


@pytest.mark.parametrize("allowed", ["db.a.test", "db.a.test:5432", "*.a.test", "public"])
def test_an_allowed_name_gets_an_address_that_stands_for_it(allowed):
    box = Box(allowed)
    code, address = box.ask("db.a.test")
    assert code == dns.NO_ERROR and ipaddress.ip_address(address) in name_table.RESERVED
    assert box.ask("DB.a.Test", extra=EDNS) == (code, address)
    assert box.resolver.host_at(address) == "db.a.test"
    assert [box.ask("db.a.test", kind) for kind in (dns.AAAA, MX, TXT, HTTPS)] == [(dns.NO_ERROR, None)] * 4
    assert box.refusals == ()


def test_one_look_up_is_one_refusal_whatever_its_queries():
    box = Box("a.test")
    for name in ("b.test", "b.test.corp.example"):
        assert box.ask(name) == box.ask(name, dns.AAAA) == (dns.NO_SUCH_NAME, None)
    (refusal,) = box.refusals
    assert "refused to look up b.test:" in refusal and "--allow b.test" in refusal
    assert [(event["host"], event["method"], event["allowed"]) for event in box.events] == [
        ("b.test", "DNS", False)
    ]


def test_a_denied_name_is_unknown_and_the_refusal_says_why():
    box = Box("public", deny=["b.test"])
    assert box.ask("b.test") == (dns.NO_SUCH_NAME, None)
    assert "deny list" in box.refusals[0]


def test_what_programs_ask_by_themselves_is_not_reported():
    box = Box()
    for name, kind in [("1.0.0.10.in-addr.arpa", PTR), ("a.test", HTTPS), ("wpad", dns.A), ("a b", dns.A)]:
        assert box.ask(name, kind) == (dns.NO_SUCH_NAME, None)
    assert box.refusals == ()


def test_look_ups_do_not_crowd_out_a_refused_connection():
    box = Box()
    box.context.note_refusal("a connection")
    for number in range(200):
        box.ask(f"host{number}.test")
    assert len(box.refusals) == 4 and "a connection" in box.refusals


@pytest.mark.parametrize("name", ["localhost", "app.localhost", "sandlot"])
def test_the_boxs_own_names_are_its_loopback(name):
    assert Box("public", "localhost:5432").ask(name) == (dns.NO_ERROR, "127.0.0.1")


def test_an_address_means_the_same_host_in_another_box_or_none():
    first, second = Box("a.test", "*.b.test"), Box("*.b.test", "a.test")
    listed, below = (first.ask(name)[1] for name in ("a.test", "x.b.test"))
    for number in range(50):
        second.ask(f"{number}.b.test")
    assert (second.resolver.host_at(listed), second.resolver.host_at(below)) == ("a.test", None)
    assert second.ask("x.b.test")[1] == below


def test_the_table_is_bounded_and_a_forgotten_address_is_not_reused():
    table = name_table.NameTable(name_table.RESERVED)
    addresses = [table.address_for(f"{number}.test") for number in range(name_table.MAX_NAMES + 100)]
    known = [table.name_at(address, []) for address in addresses]
    assert known == [None] * 100 + [f"{number}.test" for number in range(100, len(addresses))]


def test_names_whose_hashes_collide_get_different_addresses():
    table = name_table.NameTable(ipaddress.IPv4Network("240.0.0.0/28"))
    names = [f"{number}.test" for number in range(12)]
    assert [table.name_at(address, []) for address in map(table.address_for, names)] == names


def test_a_malformed_query_gets_an_error_and_a_response_gets_nothing():
    answer, good = Box("public").resolver.answer, query("a.test")
    pointer = good[:12] + b"\xc0\x0c" + good[-4:]
    for bad in (good[:-1], good[:12], pointer, query(".".join(["a" * 63] * 4))):
        assert answer(bad).packet[3] & 0xF == dns.FORMAT_ERROR
    assert answer(query("a.test", flags=0x2800)).packet[3] & 0xF == dns.NOT_IMPLEMENTED
    assert answer(b"") is None and answer(answer(good).packet) is None


def test_any_packet_gets_a_small_response_or_none():
    chance, box, codes = random.Random(14), Box("*.test"), set()
    seeds = [
        query("a.test"),
        query("b.example", dns.AAAA, extra=EDNS),
        query(".".join(["a" * 61] * 4) + ".test"),
    ]
    for _ in range(10_000):
        packet = bytearray(chance.choice(seeds))
        for _ in range(chance.randrange(4)):
            at = chance.randrange(len(packet) + 1)
            packet[at : at + chance.choice([0, 1, 1, 1, 300])] = chance.randbytes(chance.choice([0, 1, 1, 9]))
        if reply := box.resolver.answer(bytes(packet)):
            assert reply.packet[:2] == packet[:2] and len(reply.packet) <= 512
            assert reply.address is None or box.resolver.host_at(reply.address).endswith(".test")
            codes.add(reply.packet[3] & 0xF)
    assert codes == {dns.NO_ERROR, dns.FORMAT_ERROR, dns.NO_SUCH_NAME, dns.NOT_IMPLEMENTED}
    assert all(event["error"].isascii() and event["error"].isprintable() for event in box.events)
