"""What direct connections must not open. Other hosts are played by a network that the test makes."""

import json

import pytest

from support.offline import run_offline
from support.paths import ROOT
from support.tcp import CONVERSATION, Greeter, talk

TAMPERING = """
import errno, socket, struct
from socket import AF_INET, AF_NETLINK, AF_PACKET, SOCK_DGRAM, SOCK_RAW, SOL_SOCKET

def change_routes(kind):
    with socket.socket(AF_NETLINK, SOCK_RAW) as sock:
        sock.send(struct.pack("=IHHII8BI", 28, kind, 5, 0, 0, AF_INET, 0, 0, 0, 100, 0, 0, 1, 0))
        raise OSError(-struct.unpack_from("=i", sock.recv(1000), 16)[0], "")

for attempt in (
    *(lambda kind=kind: change_routes(kind) for kind in (24, 25, 32, 33)),
    lambda: socket.socket(AF_NETLINK, SOCK_RAW, 12),
    lambda: socket.socket(AF_INET, SOCK_RAW, 6),
    lambda: socket.socket(AF_PACKET, SOCK_RAW),
    lambda: socket.socket().setsockopt(SOL_SOCKET, socket.SO_MARK, 1),
    lambda: socket.socket().setsockopt(socket.SOL_IP, 19, 1),
    lambda: open("/proc/sys/net/ipv4/ip_forward", "w"),
):
    try:
        attempt()
        print("done")
    except OSError as error:
        print(errno.errorcode.get(error.errno, "done"))
"""

# It runs in a network namespace of its own, where it gives loopback some addresses and watches for UDP.
OTHER_HOSTS = """
import fcntl, json, socket, struct, threading
from sandlot import Sandbox
from support.tcp import Greeter, talk

assert [name for _, name in socket.if_nameindex()] == ["lo"]
with socket.socket() as control:
    for label, address in [(b"lo:1", "10.9.0.1"), (b"lo:2", "10.9.0.2")]:
        request = struct.pack("16sH2x4s16x", label, socket.AF_INET, socket.inet_aton(address))
        fcntl.ioctl(control, 0x8916, request)
with socket.socket(socket.AF_INET6) as control:
    fcntl.ioctl(control, 0x8916, socket.inet_pton(socket.AF_INET6, "fd09::1") + struct.pack("Ii", 128, 1))

name_server = socket.socket(type=socket.SOCK_DGRAM)
name_server.bind(("0.0.0.0", 53))
name_server.setblocking(False)

def queries():
    try:
        return [name_server.recv(512).hex(), *queries()]
    except BlockingIOError:
        return []

class Everywhere(Greeter):
    address_family = socket.AF_INET6
    def server_bind(self):
        self.server_address = ("::", 0)
        super().server_bind()

ASK = '''
import socket
for name in ("listed.test", "data.wild.test", "other.test"):
    for kind in (socket.AF_INET, socket.AF_INET6):
        try: print(socket.getaddrinfo(name, 80, kind)[0][4][0][:2])
        except OSError: pass
query = bytes.fromhex("000701000001000000000000") + b"\\\\4data\\\\4wild\\\\4test\\\\0\\\\0\\\\x10\\\\0\\\\1"
for server in ("127.0.0.11", "127.0.0.1", "127.0.0.53", "10.9.0.1", "listed.test"):
    try: socket.socket(type=socket.SOCK_DGRAM).sendto(query, (server, 53))
    except OSError: pass
socket.gethostbyname("listed.test")
'''
allowed = ["10.9.0.1", "[fd09::1]", "listed.test", "*.wild.test"]
with Everywhere() as server, Sandbox.create(network=allowed) as box:
    seen = {host: talk(box, host, server.port).stdout for host in ("10.9.0.1", "fd09::1", "10.9.0.2")}
    seen["connections"] = server.connections
    seen["answers"] = box.run(["python", "-c", ASK]).check().stdout.split()
seen["from the box"] = queries()
socket.socket(type=socket.SOCK_DGRAM).sendto(b"\\7", ("10.9.0.1", 53))
print(json.dumps(seen | {"from the host": queries()}))
"""


def test_a_box_cannot_change_its_routes_or_rules(sandlot_create, serve):
    with Greeter() as server:
        box = sandlot_create(network=["db.test"])
        outcomes = box.run(["python", "-c", TAMPERING]).check().stdout.split()
        assert len(outcomes) == 10 and set(outcomes) <= {"EPERM", "EACCES", "EROFS", "EAFNOSUPPORT"}
        assert talk(box, "db.test", server.port).stdout == CONVERSATION


def test_nothing_in_a_box_holds_the_keepers_sockets(sandlot_create):
    box = sandlot_create(network=["db.test"])
    listed = box.run("cat /proc/net/raw /proc/net/raw6 /proc/net/udp").stdout.splitlines()
    inodes = [line.split()[9] for line in listed if "inode" not in line]
    assert len(inodes) == 3
    held = box.run("ls -l /proc/self/fd/").stdout
    assert not [inode for inode in inodes if f"[{inode}]" in held]


@pytest.mark.slow
def test_only_listed_addresses_are_reached_and_no_query_leaves(tmp_path):
    output = run_offline(OTHER_HOSTS, cwd=tmp_path, home=tmp_path, env={"PYTHONPATH": str(ROOT / "tests")})
    assert json.loads(output) == {
        "10.9.0.1": CONVERSATION,
        "fd09::1": CONVERSATION,
        "10.9.0.2": "ConnectionRefusedError",
        "connections": 2,
        "answers": ["24", "24"],
        "from the box": [],
        "from the host": ["07"],
    }
