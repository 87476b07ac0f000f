"""Real clients in a real box, against servers on loopback."""

import json
import logging
import os
import random
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sandlot import Sandbox, Secret, Unsupported
from sandlot.network.proxy import pool
from sandlot_testing.conformance._base import eventually, host_command_lines
from support.servers import act_as_proxy

VALUE = "real-s3cr3t-0123456789"
AUTH = '-H "Authorization: Bearer $KEY"'
PROXY = "/dev/tcp/127.0.0.1/${http_proxy##*:}"
NOISE = random.Random(0).randbytes(6_000_000)


def curl(box, arguments, **more):
    return box.run(f"curl -sS {arguments}", timeout=60, **more)


def key(*hosts, **more):
    return Secret("KEY", VALUE, hosts, **more)


@pytest.fixture
def plain(serve):
    return serve()


@pytest.fixture
def secure(serve):
    server = serve(name="api.test")
    server.url = f"https://api.test:{server.port}"
    return server


class TestPolicy:
    def test_by_default_a_refusal_names_the_host_and_the_remedy(self, box, serve):
        for scheme in ("http", "https"):
            result = curl(box, f"-f {scheme}://Wanted.Test/")
            (refusal,) = result.refusals
            assert "--allow wanted.test" in refusal and "network=['wanted.test']" in refusal
            assert not result.ok
        assert refusal in curl(box, "http://wanted.test/").stdout
        assert (
            refusal
            in box.run("""python -c 'import urllib.request as u; u.urlopen("https://wanted.test")'""").stderr
        )
        assert box.run("true").refusals == ()

    def test_only_the_listed_port_is_open(self, sandlot_create, serve):
        listed, other = serve(), serve()
        box = sandlot_create(network=[listed.host])
        assert json.loads(curl(box, f"{listed.url}/a?b").stdout)["path"] == "/a?b"
        assert f"network=['{other.host}']" in curl(box, other.url).stdout
        assert not curl(box, f"--proxytunnel {other.url}").ok
        assert (other.connections, box.info.network) == (0, (listed.host,))

    def test_a_program_that_ignores_the_proxy_has_the_same_policy(self, sandlot_create, serve):
        listed, other = serve(), serve()
        box = sandlot_create(network=[listed.host, "public"])
        assert curl(box, f"--noproxy '*' {listed.url}").ok
        assert curl(box, f"--noproxy '*' {other.url}").exit_code == 7
        assert other.connections == 0

    @pytest.mark.parametrize("network", ["public", ["*.app.test"]])
    def test_a_wildcard_never_reaches_a_private_address(self, sandlot_create, plain, network):
        box = sandlot_create(network=network)
        for way in ("", "--proxytunnel"):
            result = curl(box, f"-f {way} http://inner.app.test:{plain.port}/")
            assert "private address" in result.refusals[0]
            for host in ("127.0.0.1", "localhost"):
                assert not curl(box, f"-f {way} --noproxy '' http://{host}:{plain.port}/").ok
        assert plain.connections == 0
        with box.grant(network=["inner.app.test"]):
            assert curl(box, f"-f http://inner.app.test:{plain.port}/").ok

    @pytest.mark.parametrize("network", [None, ["127.0.0.1:1", "localhost:1"]])
    def test_the_boxs_own_servers_are_still_reached(self, sandlot_create, network):
        box = sandlot_create(network=network)
        box.files.write("a", NOISE)
        next(iter(box.spawn("python -m http.server -b 127.0.0.1 3000")))
        for way in ("127.0.0.1", "localhost", "--proxytunnel 127.0.0.1"):
            assert curl(box, f"{way}:3000/a | cmp - a").check().refusals == ()

    def test_a_tunnel_is_not_opened_and_the_hosts_certificates_are_trusted(self, sandlot_create, secure):
        box = sandlot_create(network=["API.test."], secrets=[key("other.test")])
        assert "issuer: CN=sandlot of the tests" in curl(box, f"-v {secure.url}").check().stderr

    def test_a_tunnel_cannot_ask_for_another_name(self, sandlot_create, secure):
        box = sandlot_create(network=["api.test"])
        result = curl(box, f"-k --connect-to ::api.test: https://evil.test:{secure.port}/")
        assert ("evil.test" in result.refusals[0], secure.seen) == (True, [])

    def test_a_grant_that_brings_a_secret_reaches_a_running_client(self, sandlot_create, secure):
        client = f"""
import http.client, os, sys
proxy = os.environ["https_proxy"].removeprefix("http://")
(connection := http.client.HTTPSConnection(proxy)).set_tunnel("api.test", {secure.port})
for line in sys.stdin:
    for attempt in (1, 2):
        try:
            connection.request("GET", "/", headers={{"A": line.strip()}})
            print(len(connection.getresponse().read()) > 0)
            break
        except OSError:
            connection.close()
"""
        box = sandlot_create(network=["api.test"])
        answers = iter(process := box.spawn(["python", "-c", client]))
        process.write("first\n")
        next(answers)
        with box.grant(secrets=[key("api.test")]) as env:
            process.write(env["KEY"] + "\n")
            process.close_stdin()
            process.wait(60).check()
        assert secure.header("A") == VALUE

    def test_a_host_that_is_down_says_so(self, sandlot_create, serve):
        box = sandlot_create(network=["127.0.0.1:1", "nowhere.invalid"])
        assert "can't reach 127.0.0.1:1: Connection refused" in curl(box, "127.0.0.1:1").stdout
        assert "could not be looked up" in curl(box, "https://nowhere.invalid").refusals[0]

    @pytest.mark.parametrize(
        "arguments", [{"network": "none"}, {"network": "public"}, {"secrets": [key("a.test")]}]
    )
    def test_a_provider_without_walls_refuses(self, arguments, boxes):
        with pytest.raises(Unsupported, match="network policy"):
            Sandbox.create("subprocess", **arguments)
        assert list(boxes.glob("*")) == []


class TestGrant:
    def test_it_lasts_for_the_block(self, box, plain):
        with box.grant(secrets=[key(plain.host)]) as env:
            curl(box, f"-f {AUTH} {plain.url}", env=env).check()
            assert (box.info.network, box.info.secrets) == ((plain.host,), {"KEY": "host"})
        assert plain.header("Authorization") == f"Bearer {VALUE}"
        assert curl(box, f"-f {AUTH} {plain.url}", env=env).refusals
        with box.grant(network=[plain.host]):
            curl(box, f"-f {AUTH} {plain.url}", env=env).check()
        assert plain.header("Authorization") == f"Bearer {env['KEY']}"
        assert (box.info.network, box.info.secrets, box.run("echo $KEY").stdout) == ("none", {}, "\n")

    async def test_two_may_overlap_and_an_error_ends_one(self, box, plain):
        async with box.aio.grant(network=[plain.host]):
            with pytest.raises(KeyError), box.grant(network=[plain.host, "other.test"]):
                raise KeyError
            assert box.info.network == (plain.host,)
            assert curl(box, f"-f {plain.url}").ok

    @pytest.mark.parametrize("way", ["", "--proxytunnel"])
    def test_its_end_cuts_its_connections_and_no_others(self, sandlot_create, serve, way):
        go = threading.Event()
        kept, cut = (
            serve(lambda r: r.stream(go.wait(60) and b"b" if n else b"a" for n in range(2))) for _ in "12"
        )
        box = sandlot_create(network=[kept.host])
        with box.grant(network=[cut.host]):
            readers = [box.spawn(f"curl -sSN {way} {server.url}") for server in (kept, cut)]
            assert [next(iter(reader)).data for reader in readers] == [b"a", b"a"]
        assert not readers[1].wait(30).ok
        go.set()
        assert [reader.wait(30).stdout for reader in readers] == ["ab", "a"]


class TestSecrets:
    @pytest.mark.parametrize(
        "client",
        [
            f"curl -sSf {AUTH} $URL",
            """python -c 'import os, urllib.request as u; e = os.environ
u.urlopen(u.Request(e["URL"], headers={"Authorization": "Bearer " + e["KEY"]}))'""",
            """python -c 'import os; from pip._vendor import requests; e = os.environ
requests.get(e["URL"], headers={"Authorization": "Bearer " + e["KEY"]}).raise_for_status()'""",
            pytest.param(
                'wget -q --header "Authorization: Bearer $KEY" $URL',
                marks=pytest.mark.needs("wget"),
            ),
        ],
        ids=["curl", "urllib", "requests", "wget"],
    )
    def test_the_host_gets_the_value_over_tls(self, sandlot_create, secure, client):
        sandlot_create(secrets=[key("api.test")]).run(client, env={"URL": secure.url}).check()
        assert secure.header("Authorization") == f"Bearer {VALUE}"

    @pytest.mark.parametrize("exclusive", [False, True])
    def test_git_clones_with_basic_auth(self, sandlot_create, secure, tmp_path, exclusive):
        make = "git init -q . && git -c user.name=a -c user.email=a@b commit -q --allow-empty -m 42"
        subprocess.run(f"{make} && git update-server-info", shell=True, cwd=tmp_path, check=True)

        def repository(request):
            file = tmp_path / ".git" / request.path.partition("?")[0][1:]
            if request.login != f"x:{VALUE}":
                request.answer(status=401, WWW_Authenticate="Basic")
            else:
                request.answer(file.read_bytes()) if file.is_file() else request.answer(status=404)

        secure.otherwise = repository
        clone = f"git clone -q https://x:$KEY@api.test:{secure.port}/ r && git -C r log --format=%s"
        assert (
            sandlot_create(secrets=[key("api.test", exclusive=exclusive)]).run(clone).check().stdout == "42\n"
        )

    def test_another_allowed_host_gets_the_placeholder(self, sandlot_create, plain):
        box = sandlot_create(network=[plain.host], secrets=[key("api.test")])
        curl(box, f"{AUTH} {plain.url}").check()
        assert plain.header("Authorization") == box.run("printf 'Bearer %s' $KEY").stdout

    def test_only_headers_get_it(self, sandlot_create, plain):
        plain.otherwise = lambda request: request.answer(
            b"%d" % (VALUE in request.path + request.body.decode())
        )
        assert curl(sandlot_create(secrets=[key(plain.host)]), f"-d $KEY {plain.url}/$KEY").stdout == "0"

    @pytest.mark.parametrize(
        "trick",
        [
            "-H 'Host: evil.test:{port}' https://api.test:{port}",
            "-H 'Host: api.test:{port}' -k --connect-to ::api.test: https://evil.test:{port}",
            "--request-target https://evil.test:{port}/ https://api.test:{port}",
            "http://api.test:{port}",
            "--proxytunnel http://api.test:{port}",
        ],
        ids=["host header", "tls name", "absolute url", "plain", "plain in a tunnel"],
    )
    def test_the_names_must_agree_and_tls_be_used(self, sandlot_create, secure, trick):
        box = sandlot_create(network=["evil.test"], secrets=[key("api.test")])
        assert curl(box, f"{AUTH} {trick.format(port=secure.port)}").refusals
        assert secure.connections == 0

    def test_the_upstream_certificate_is_verified(self, sandlot_create, serve):
        impostor = serve(name="other.test")
        box = sandlot_create(secrets=[key("api.test")])
        assert "not trusted" in curl(box, f"-k {AUTH} https://api.test:{impostor.port}").stdout
        assert impostor.seen == []

    def test_each_box_has_its_own_authority_and_placeholder(self, sandlot_create, secure):
        one, other = (sandlot_create(secrets=[key("api.test")]) for _ in "12")
        other.files.write("theirs.pem", one.run("cat $SSL_CERT_FILE").stdout)
        assert curl(other, f"--cacert theirs.pem --capath /none {secure.url}").exit_code == 60
        curl(other, f"{AUTH} {secure.url}", env={"KEY": one.run("printf $KEY").stdout}).check()
        assert VALUE not in secure.header("Authorization")

    def test_an_echo_is_masked(self, sandlot_create, secure):
        box = sandlot_create(secrets=[key("api.test")])
        assert curl(box, f"-i --compressed {AUTH} {secure.url}").stdout.count("*" * len(VALUE)) == 2
        assert secure.header("Accept-Encoding") == "identity"
        echoed = curl(box, f"-i -u x:$KEY {secure.url}").stdout
        assert secure.header("Authorization").split()[1][:8] not in echoed
        secure.otherwise = lambda request: request.stream(bytes([byte]) for byte in f"<{VALUE}>r".encode())
        assert curl(box, secure.url).stdout == f"<{'*' * len(VALUE)}>r"

    def test_the_value_is_nowhere(self, sandlot_create, secure, caplog):
        with caplog.at_level(logging.DEBUG):
            box = sandlot_create(secrets=[key("api.test")])
            curl(box, f"-v {AUTH} {secure.url} > out 2>&1").check()
        inside = box.run("env; cat /proc/*/environ /proc/*/cmdline out /opt/sandlot/shared/*").output
        assert VALUE not in inside + caplog.text + repr(box.info)
        assert "PRIVATE KEY" not in inside
        assert not any(VALUE.encode() in line for line in host_command_lines())
        stored = (
            path for path in Path(os.environ["SANDLOT_HOME"], "boxes").rglob("*") if os.path.isfile(path)
        )
        assert not any(VALUE.encode() in path.read_bytes() for path in stored)


class TestHttp:
    @pytest.fixture(autouse=True, params=["handed over", "relayed"])
    def _way_out(self, request, monkeypatch):
        """bubblewrap's guest hands its proxy port to the host. Other providers' guests must relay."""
        if request.param == "relayed":
            monkeypatch.setattr("sandlot.providers.bubblewrap.box.LISTENER_FD", None)

    @pytest.fixture(params=["plain", "opened", "tunnel"])
    def route(self, request, sandlot_create, plain, secure):
        if request.param == "plain":
            return sandlot_create(network=[plain.host]), plain
        arguments = {"secrets": [key("api.test")]} if request.param == "opened" else {"network": ["api.test"]}
        return sandlot_create(**arguments), secure

    @pytest.mark.slow
    def test_megabytes_go_both_ways_exactly(self, route):
        box, server = route
        server.otherwise = lambda request: request.answer(request.body)
        box.files.write("a", NOISE)
        for framing in ("", "-H 'Transfer-Encoding: chunked'"):
            curl(box, f"{framing} --data-binary @a {server.url} | cmp - a").check()

    def test_an_answer_streams(self, route):
        box, server = route
        go = threading.Event()
        server.otherwise = lambda request: request.stream(
            b"data\n\n" for n in range(2) if not n or go.wait(60)
        )
        chunks = iter(box.spawn(f"curl -sSN {server.url}"))
        assert next(chunks).data == b"data\n\n"
        go.set()
        assert next(chunks).data == b"data\n\n"

    def test_connections_are_reused(self, route):
        box, server = route
        curl(box, f"-f {server.url}/a {server.url}/b --next -I {server.url}/c").check()
        assert (len(server.seen), server.connections) == (3, 1)

    def test_an_answer_that_is_cut_short_is_an_error(self, route):
        box, server = route

        def give_up(request):
            request.answer(b"half", **{"Content-Length": 8})
            request.close_connection = True

        server.otherwise = give_up
        assert not curl(box, server.url).ok

    def test_a_client_that_dies_frees_its_server(self, route):
        box, server = route
        freed = threading.Event()
        server.otherwise = lambda request: request.connection.recv(1) or freed.set()
        client = box.spawn(f"curl {server.url}")
        assert eventually(lambda: server.seen)
        client.kill()
        assert freed.wait(20)

    def test_an_upgrade_is_carried(self, sandlot_create, plain):
        def shout(request):
            request.wfile.write(b"HTTP/1.1 101 OK\r\nUpgrade: shout\r\nConnection: upgrade\r\n\r\n")
            request.wfile.write(request.rfile.readline().upper())
            request.close_connection = True

        plain.otherwise = shout
        head = f"GET {plain.url}/ HTTP/1.1\\r\\nHost: {plain.host}\\r\\nUpgrade: shout\\r\\n\\r\\n"
        talk = f"exec 3<>{PROXY}; printf '{head}hello\\n' >&3; tail -1 <&3"
        assert sandlot_create(network=[plain.host]).run(talk, timeout=60).stdout == "HELLO\n"

    def test_a_stalled_download_holds_up_nothing_else(self, sandlot_create, plain):
        plain.routes["/endless"] = lambda request: request.stream(NOISE for _ in range(100))
        box = sandlot_create(network=[plain.host])
        box.spawn(f"curl -s {plain.url}/endless | sleep 50")
        with ThreadPoolExecutor(8) as pool:
            assert all(pool.map(lambda _: curl(box, f"-f {plain.url}").ok, range(40)))

    def test_dead_clients_give_up_their_places(self, sandlot_create, plain, monkeypatch):
        monkeypatch.setattr(pool, "MAX_OPEN", 3)
        over = threading.Event()
        plain.routes["/silent"] = lambda _: over.wait(60)
        box = sandlot_create(network=[plain.host])
        box.run(f"for way in '' '' -p; do curl $way -m 0.2 {plain.url}/silent; done")
        assert curl(box, f"-f {plain.url}").ok
        over.set()

    def test_a_refused_upload_gets_its_reason(self, box):
        upload = "import urllib.request as u; u.urlopen('http://wanted.test', bytes(30_000_000))"
        assert "403: sandlot refused" in box.run(["python", "-c", upload]).stderr

    def test_a_server_that_closes_an_idle_connection_lets_the_client_retry(self, sandlot_create, plain):
        def once_a_connection(request):
            request.close_connection = hasattr(request, "used")
            request.used = request.close_connection or request.answer(b"ok")

        plain.otherwise = once_a_connection
        assert curl(sandlot_create(network=[plain.host]), f"{plain.url} {plain.url}").stdout == "okok"

    def test_closing_the_box_closes_its_connections(self, sandlot_create, plain):
        freed = threading.Event()
        plain.otherwise = lambda request: request.connection.recv(1) or freed.set()
        box = sandlot_create(network=[plain.host])
        box.spawn(f"curl {plain.url}")
        assert eventually(lambda: plain.seen)
        box.close()
        assert freed.wait(20)


class TestUpstreamProxy:
    @pytest.fixture
    def proxy(self, serve, monkeypatch):
        proxy = serve(act_as_proxy)
        for name in ("HTTPS_PROXY", "http_proxy"):
            monkeypatch.setenv(name, f"http://me:p%40ss@{proxy.host}")
        return proxy

    @pytest.mark.parametrize("arguments", [{"network": ["api.test"]}, {"secrets": [key("api.test")]}])
    def test_tls_goes_through_it(self, sandlot_create, secure, proxy, arguments):
        box = sandlot_create(**arguments)
        curl(box, f"-f {secure.url}").check()
        assert proxy.seen[0][:2] == ("CONNECT", f"api.test:{secure.port}")
        assert proxy.header("Proxy-Authorization") == "Basic bWU6cEBzcw=="
        assert secure.header("Proxy-Authorization") is None
        assert proxy.host not in box.run("env").stdout

    def test_plain_http_goes_through_it_unless_excepted(self, sandlot_create, plain, proxy, monkeypatch):
        box = sandlot_create(network=["a.test"])
        assert curl(box, f"a.test:{plain.port}").stdout == "from the proxy"
        monkeypatch.setenv("NO_PROXY", "example.com, *.test")
        assert curl(box, f"a.test:{plain.port}").stdout.startswith("{")

    def test_it_is_no_way_round_the_rule_on_private_addresses(self, sandlot_create, plain, proxy):
        box = sandlot_create(network="public")
        assert all(curl(box, f"{way} a.test:{plain.port}").refusals for way in ("", "--proxytunnel"))
        assert proxy.seen == []


class TestShare:
    def test_it_is_read_only_and_not_copied(self, box, tmp_path):
        (tmp_path / "tool").write_text("#!/bin/sh\necho 42")
        (tmp_path / "tool").chmod(0o755)
        path = box.share(tmp_path / "tool")
        assert box.run([path]).stdout == "42\n"
        assert "Read-only" in box.run(f"echo > {path}").stderr
        assert (tmp_path / "tool").stat().st_nlink == 2
        assert box.share(tmp_path / "tool") == path

    def test_a_private_folder_without_its_links(self, sandlot_create, box, tmp_path):
        (folder := tmp_path / "folder").mkdir(0o700)
        shutil.copy(__file__, folder / "own").chmod(0o600)
        (folder / "link").symlink_to(tmp_path)
        path = box.share(folder)
        assert box.run(f"cd {path} && ls && head -c3 own").stdout == 'own\n"""'
        assert not sandlot_create().files.exists(path)


def test_a_client_that_stops_reading_is_no_fault_of_the_servers(sandlot_create, serve):
    ended = threading.Event()

    def endless(request):
        try:
            request.stream(iter(lambda: b"x" * 65536, None))
        finally:
            ended.set()

    url = f"http://api.test:{serve(endless).port}"
    process = sandlot_create(network=[url]).spawn(f"curl -s {url} | head -c 1; read -r line")
    assert ended.wait(30)
    process.write("\n")
    result = process.wait()
    assert (result.stdout, result.refusals) == ("x", ())
