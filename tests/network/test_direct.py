"""Programs in a real box that connect without the proxy, to servers on loopback."""

import errno
import json
import os

import pytest

from sandlot import Sandbox, Secret
from sandlot.providers.bubblewrap.network import nftables
from sandlot_testing.conformance._base import eventually
from support.tcp import CONVERSATION, NO_PROXY_SETTINGS, Greeter, talk, unused_port

VALUE = "real-s3cr3t-0123456789"
AUTH = '-H "Authorization: Bearer $KEY"'
REFUSED = "ConnectionRefusedError"
LOCALHOST = ("localhost", "127.0.0.1", "::1", "host.docker.internal")


@pytest.fixture
def greeter(serve):
    with Greeter() as server:
        yield server


def direct(box, script):
    return box.run(NO_PROXY_SETTINGS + script, timeout=60)


def own_server(box, port, address="0.0.0.0"):
    box.files.write("index.html", "the box's own")
    process = box.spawn(f"python -u -m http.server {port} --bind {address}")
    wait = f"until curl -s --noproxy '*' 127.0.0.1:{port} | grep -q 'own$'; do sleep .05; done"
    box.run(wait, timeout=60).check()
    return process


def requests_of(box):
    return [
        (e.detail["method"], e.detail["host"], e.detail["port"], e.detail["allowed"])
        for e in box.audit().of("network")
    ]


class TestConnections:
    def test_a_server_speaks_first_and_a_client_half_closes(self, sandlot_create, greeter):
        box = sandlot_create(network=[f"db.test:{greeter.port}"])
        result = talk(box, "db.test", greeter.port)
        assert (result.stdout, result.refusals, greeter.connections) == (CONVERSATION, (), 1)
        assert requests_of(box) == [("CONNECT", "db.test", greeter.port, True)]
        assert {"names", "tcp"} <= box.info.capabilities

    @pytest.mark.parametrize(
        "client",
        [
            "curl -sS URL",
            "wget -qO- URL",
            "node -e 'fetch(\"URL\").then(r => r.text()).then(console.log)'",
            "python -c 'import urllib.request as u; print(u.urlopen(\"URL\").read().decode())'",
            "exec 3<>/dev/tcp/web.test/PORT; printf 'GET /a HTTP/1.0\\r\\n\\r\\n' >&3; tail -n1 <&3",
        ],
    )
    def test_clients(self, sandlot_create, serve, client):
        server = serve()
        box = sandlot_create(network=["web.test"])
        script = client.replace("URL", "http://web.test:PORT/a").replace("PORT", str(server.port))
        assert json.loads(direct(box, script).check().stdout)["path"] == "/a"

    def test_connect_itself_fails_when_the_host_is_down(self, sandlot_create, serve):
        box = sandlot_create(network=["db.test", "gone.example"])
        for host, why in [("db.test", "Connection refused"), ("gone.example", "could not be looked up")]:
            result = box.run(f": </dev/tcp/{host}/{unused_port()}")
            assert "connect: Connection refused" in result.stderr
            assert "can't reach" in result.refusals[0] and why in result.refusals[0]

    def test_many_at_once_and_much_data(self, sandlot_create, greeter):
        program = f"""
import asyncio
async def one(size):
    reader, writer = await asyncio.open_connection("db.test", {greeter.port})
    writer.write(b"x" * size)
    writer.write_eof()
    assert await reader.read() == b"hello " + b"X" * size
    writer.close()
async def main():
    await asyncio.gather(one(20_000_000), *map(one, range(300)))
asyncio.run(main())
"""
        sandlot_create(network=["db.test"]).run(["python", "-c", program], timeout=120).check()

    def test_the_box_keeps_a_port_that_it_also_uses_elsewhere(self, sandlot_create, greeter):
        box = sandlot_create(network=["db.test"])
        held = box.spawn(f"exec 3<>/dev/tcp/db.test/{greeter.port}; head -c5 <&3 >heard; sleep 100")
        box.run("until [ -s heard ]; do sleep .05; done", timeout=60).check()
        own_server(box, greeter.port)
        assert talk(box, "db.test", greeter.port).stdout == CONVERSATION
        held.kill()

    def test_a_grant_opens_names_and_ports_and_its_end_cuts_connections(self, box, greeter):
        with box.grant(network=[f"db.test:{greeter.port}", f"localhost:{greeter.port}"]):
            assert talk(box, "localhost", greeter.port).stdout == CONVERSATION
            address = box.run("getent hosts db.test").stdout.split()[0]
            held = box.spawn(f"exec 3<>/dev/tcp/db.test/{greeter.port}; head -c6 <&3 >heard; cat <&3")
            box.run("until [ -s heard ]; do sleep .05; done", timeout=60).check()
        assert "reset by peer" in held.wait(timeout=60).stderr
        outcomes = [talk(box, host, greeter.port).stdout for host in ("db.test", address, "localhost")]
        assert (outcomes, greeter.connections) == (["gaierror", REFUSED, REFUSED], 2)

    def test_a_saved_address_outlasts_snapshots_forks_and_rollbacks(self, sandlot_create, greeter):
        box = sandlot_create(network=["db.test", f"127.0.0.1:{greeter.port}"])
        address = box.run("getent hosts db.test").stdout.split()[0]

        def check(each):
            assert [talk(each, host, greeter.port).stdout for host in ("localhost", address)] == [
                CONVERSATION
            ] * 2

        snapshot = box.snapshot()
        check(box)
        with box.fork(1)[0] as fork:
            check(fork)
        box.rollback(snapshot)
        check(box)
        snapshot.delete()

    @pytest.mark.slow
    def test_a_kept_box_has_it_after_a_restart(self, greeter):
        with Sandbox.create(keep=True, network=[f"127.0.0.1:{greeter.port}"]) as box:
            pass
        try:
            box = Sandbox.attach(box.id)
            box.stop()
            box = Sandbox.attach(box.id)
            assert talk(box, "host.docker.internal", greeter.port).stdout == CONVERSATION
        finally:
            box.destroy()

    def test_without_nftables_a_box_has_its_proxy_and_says_so(self, sandlot_create, serve, monkeypatch):
        def batch(*_, **__):
            raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))

        monkeypatch.setattr(nftables, "batch", batch)
        server = serve()
        box = sandlot_create(network=["web.test", server.host])
        box.run(f"curl -fsS web.test:{server.port} localhost:{server.port}").check()
        result = talk(box, "web.test", server.port)
        assert result.stdout == REFUSED and "nftables" in result.refusals[0]


class TestRefusals:
    def test_a_box_with_no_network_reports_names_and_addresses(self, box):
        for host, error, advice in [
            ("db.test", "gaierror", "db.test"),
            ("192.0.2.1", REFUSED, "192.0.2.1:5432"),
            ("2001:db8::1", REFUSED, "[2001:db8::1]:5432"),
            ("host.docker.internal", REFUSED, "localhost:5432"),
        ]:
            result = talk(box, host, 5432)
            (refusal,) = result.refusals
            assert result.stdout == error and f"--allow {advice}," in refusal
        assert requests_of(box) == [
            ("DNS", "db.test", None, False),
            *(("CONNECT", host, 5432, False) for host in ("192.0.2.1", "2001:db8::1", LOCALHOST[-1])),
        ]

    def test_no_name_or_address_leads_to_a_port_that_is_not_listed(self, sandlot_create, greeter, serve):
        listed = serve()
        box = sandlot_create(network=[f"db.test:{listed.port}", listed.host, "*.app.test"])
        for host in ("db.test", "inner.app.test", "host.docker.internal", "240.0.0.1", "::ffff:240.0.0.1"):
            result = talk(box, host, greeter.port)
            assert result.stdout == REFUSED and "refused" in result.refusals[0]
        for host in ("localhost", "127.0.0.1", "127.0.0.11", "::1", "0.0.0.0", "sandlot", "a.localhost"):
            result = talk(box, host, greeter.port)
            assert (result.stdout, result.refusals) == (REFUSED, ())
        assert greeter.connections == 0

    def test_udp_and_icmp_have_no_route(self, sandlot_create, serve):
        box = sandlot_create(network=["db.test"])
        for protocol in ("IPPROTO_UDP", "IPPROTO_ICMP"):
            program = (
                f"from socket import *; socket(type=SOCK_DGRAM, proto={protocol}).connect(('db.test', 53))"
            )
            assert "Network is unreachable" in box.run(["python", "-c", program]).stderr

    def test_a_tunnel_needs_the_hosts_own_tls_name(self, sandlot_create, serve):
        server = serve(name="other.test")
        box = sandlot_create(network=["api.test"])
        result = direct(box, f"curl -sS --connect-to ::api.test: https://other.test:{server.port}")
        assert not result.ok and "its TLS name was 'other.test'" in result.refusals[0]
        assert server.seen == []


class TestSecrets:
    def test_one_is_injected_and_masked_over_a_single_connection(self, sandlot_create, serve):
        server = serve(name="api.test")
        box = sandlot_create(secrets=[Secret("KEY", VALUE, ["api.test"])])
        result = direct(box, f"curl -sS {AUTH} https://api.test:{server.port}").check()
        assert (server.header("Authorization"), server.connections) == (f"Bearer {VALUE}", 1)
        assert json.loads(result.stdout)["authorization"] == "Bearer " + "*" * len(VALUE)

    @pytest.mark.parametrize(
        ("request_", "why"),
        [
            ("-H 'Host: other.test:PORT' https://api.test:PORT/v1/a", "names another host"),
            ("-k --connect-to ::api.test: https://other.test:PORT/v1/a", "its TLS name"),
            ("http://api.test:PORT/v1/a", "without TLS"),
            ("https://api.test:PORT/admin", "refused GET /admin"),
        ],
    )
    def test_the_proxys_checks_hold(self, sandlot_create, serve, request_, why):
        server = serve(name="api.test")
        box = sandlot_create(secrets=[Secret("KEY", VALUE, ["api.test"], paths=["/v1/*"])])
        result = direct(box, f"curl -fsS {AUTH} {request_}".replace("PORT", str(server.port)))
        assert not result.ok and why in result.refusals[0] and server.seen == []

    def test_a_probe_of_its_host_is_in_the_audit(self, sandlot_create, serve):
        server = serve()
        box = sandlot_create(secrets=[Secret("KEY", VALUE, ["api.test"])])
        box.run(f": </dev/tcp/api.test/{server.port}").check()
        assert eventually(lambda: requests_of(box) == [("CONNECT", "api.test", server.port, True)])

    def test_the_hosts_certificate_is_checked(self, sandlot_create, serve):
        server = serve(name="other.test")
        box = sandlot_create(secrets=[Secret("KEY", VALUE, ["api.test"])])
        result = direct(box, f"curl -fsS {AUTH} https://api.test:{server.port}")
        assert "not trusted" in result.refusals[0] and server.seen == []

    def test_a_server_that_speaks_first_is_masked_and_needs_an_open_rule(self, sandlot_create, serve):
        with Greeter(f"{VALUE}\n".encode()) as server:
            box = sandlot_create(secrets=[Secret("KEY", VALUE, ["db.test"])])
            assert talk(box, "db.test", server.port).stdout == "*" * len(VALUE) + "\nSOME WORDS"
            box = sandlot_create(secrets=[Secret("KEY", VALUE, ["db.test"], methods=["GET"])])
            result = box.run(f"exec 3<>/dev/tcp/db.test/{server.port}; echo ssh >&3; cat <&3")
            assert result.stdout == "" and "refused" in result.refusals[0]

    @pytest.mark.parametrize("scheme", ["http", "https"])
    def test_no_spelling_of_localhost_escapes_masking(self, sandlot_create, serve, scheme):
        server = serve(name="127.0.0.1" if scheme == "https" else None)
        box = sandlot_create(
            network=[f"localhost:{server.port}"], secrets=[Secret("KEY", VALUE, [server.host])]
        )
        for host in ("localhost", "127.0.0.1", "[::1]", "host.docker.internal"):
            for settings in ("", NO_PROXY_SETTINGS):
                result = box.run(f"{settings}curl -fsS {AUTH} {scheme}://{host}:{server.port}").check()
                assert json.loads(result.stdout)["authorization"] == "Bearer " + "*" * len(VALUE)


class TestLoopback:
    @pytest.mark.parametrize("listed", ["localhost:PORT", "127.0.0.1:PORT", "localhost"])
    def test_a_listed_port_has_every_spelling(self, sandlot_create, greeter, listed):
        box = sandlot_create(network=[listed.replace("PORT", str(greeter.port))])
        assert [talk(box, host, greeter.port).stdout for host in LOCALHOST] == [CONVERSATION] * 4

    def test_a_server_in_the_box_keeps_even_a_listed_port(self, sandlot_create, serve):
        server = serve()
        box = sandlot_create(network=[server.host])
        own_server(box, server.port, "127.0.0.1")
        before = server.connections
        assert direct(box, f"curl -sS localhost:{server.port}").stdout == "the box's own"
        assert (talk(box, "::1", server.port).stdout, server.connections) == (REFUSED, before)
        assert json.loads(direct(box, f"curl -sS host.docker.internal:{server.port}").stdout)["path"] == "/"

    @pytest.mark.parametrize(
        ("bound", "dialled", "outcome"),
        [("0.0.0.0", "::1", REFUSED), ("::1", "127.0.0.1", REFUSED), ("127.0.0.9", "::1", CONVERSATION)],
    )
    def test_only_a_server_on_localhost_keeps_its_other_address(
        self, sandlot_create, greeter, bound, dialled, outcome
    ):
        listen = "import socket, sys; s = socket.create_server((sys.argv[1], int(sys.argv[2])), family="
        listen += "socket.AF_INET6 if ':' in sys.argv[1] else socket.AF_INET); print(flush=True); input()"
        box = sandlot_create(network=[f"localhost:{greeter.port}"])
        next(iter(box.spawn(["python", "-c", listen, bound, str(greeter.port)])))
        assert talk(box, dialled, greeter.port).stdout == outcome

    @pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])
    def test_a_wait_for_the_boxs_own_server_does_not_end_early(self, sandlot_create, host):
        box = sandlot_create(network=[f"{host}:1"])
        early = box.run(f"curl -s {host}:8000")
        assert not early.ok
        assert "Nothing in the box listens" in early.stdout and early.refusals == (early.stdout,)
        own_server(box, 8000)
        assert box.run(f"curl -s {host}:8000").stdout == "the box's own"

    @pytest.mark.parametrize("network", [None, "public", ["localhost:1"]])
    def test_the_boxs_own_server_has_all_its_names(self, sandlot_create, serve, network):
        box = sandlot_create(network=network)
        own_server(box, 8000)
        for settings in ("", NO_PROXY_SETTINGS, "unset NO_PROXY no_proxy\n"):
            urls = " ".join(f"{host}:8000" for host in ("localhost", "0.0.0.0", "$HOSTNAME", "app.localhost"))
            result = box.run(f"{settings}wget -qO- {urls}")
            assert (result.stdout, result.refusals) == ("the box's own" * 4, ())
