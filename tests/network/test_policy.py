"""The egress policy and the HTTP handling, as pure functions. Nothing here opens a connection."""

import asyncio
import base64
import ipaddress
import logging
import socket

import h11
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandlot import InvalidArgument, Sandbox, Secret, TooLarge
from sandlot.boxes.interface import Connection
from sandlot.network.access import make_access
from sandlot.network.hosts import PUBLIC, Target, is_public, parse_rule, split_authority
from sandlot.network.policy import BoxSecret, Policy, PolicyViolation
from sandlot.network.proxy import connection, dialer, http
from sandlot.network.proxy.context import ProxyContext
from sandlot.network.proxy.masking import Masker, spellings

VALUE = "s3cr3t/value+0123456789"


def allows(entry, authority):
    return parse_rule("network", entry).matches(Target(*split_authority(authority)))


@pytest.mark.parametrize(
    ("entry", "allowed", "refused"),
    [
        (
            " API.Example.COM. ",
            "api.example.com:443 API.example.com.:8443",
            "example.com:443 xapi.example.com:443",
        ),
        ("https://u:p@example.com/a?b=c@d#e", "example.com:443 example.com:80", "example.com:22 d:443"),
        ("example.com/v1/", "example.com:443", "v1:443"),
        ("example.com:8000", "example.com:8000", "example.com:443"),
        (
            "*.example.com",
            "a.example.com:1 a.b.example.com:1",
            "example.com:1 badexample.com:1 a.example.com.x:1",
        ),
        ("127.0.0.1:8000", "127.1:8000 0x7f000001:8000 [::ffff:127.0.0.1]:8000", "localhost:8000"),
        ("::1", "[0:0::1]:80", "127.0.0.1:80"),
        ("b\u00fccher.example", "xn--bcher-kva.example:443", "bucher.example:443"),
    ],
)
def test_hosts_as_people_type_them(entry, allowed, refused):
    assert all(allows(entry, authority) for authority in allowed.split())
    assert not any(allows(entry, authority) for authority in refused.split())


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (["a b"], "'a b' is not a host"),
        (["a.com,b.com"], "'a.com,b.com' is not a host"),
        (["a*.com"], r"such as '\*' here"),
        (["a.com:0"], "between 1 and 65535"),
        (["10.0.0.1/8"], "start of its range"),
        (["https://user:hunter2@a..com/hunter2"], "'a..com' is not a host"),
        ([""], "is not a host"),
        ([80], "must hold strings"),
        ("*", "Use .*public"),
        (True, "network must be"),
        ("pip", "The preset is '@pip'"),
        (["@pypi"], "preset.*'@pypi'"),
        (["none", "a.com"], "can't go with"),
    ],
)
def test_a_wrong_network_is_named(network, message):
    with pytest.raises(InvalidArgument, match=message) as caught:
        Sandbox.create(network=network)
    assert "hunter2" not in str(caught.value)


PRIVATE = """
0.0.0.0 127.0.0.1 127.8.9.1 10.0.0.1 172.16.0.1 192.168.1.1 169.254.169.254 100.100.100.200
168.63.129.16 192.0.0.192 198.18.0.1 224.0.0.1 255.255.255.255 :: ::1 fe80::1 fc00::1 fd00:ec2::254
fec0::1 ff02::1 ::7f00:1 ::ffff:10.0.0.1 64:ff9b::a00:1 64:ff9b:1::1 2002:7f00:1:: 2001::1"""


@pytest.mark.parametrize("address", PRIVATE.split())
def test_private_addresses(address):
    assert not is_public(ipaddress.ip_address(address))


@pytest.mark.parametrize(
    "address", ["1.1.1.1", "172.32.0.1", "2606:4700::1", "::ffff:8.8.8.8", "64:ff9b::808:808"]
)
def test_public_addresses(address):
    assert is_public(ipaddress.ip_address(address))


@given(st.ip_addresses(v=4))
def test_an_address_is_no_more_public_inside_ipv6(address):
    for prefix in ("::ffff:0:0", "64:ff9b::"):
        assert is_public(ipaddress.IPv6Address(prefix) + int(address)) == is_public(address)


async def test_only_the_public_answers_of_a_look_up_are_dialled(monkeypatch):
    async def resolve(_):
        return [(socket.AF_INET, (address, 443)) for address in ("10.0.0.1", "1.1.1.1", "127.0.0.1")]

    monkeypatch.setattr(dialer, "_resolve", resolve)
    monkeypatch.setattr(dialer, "_is_own", lambda *_: False)
    target = Target("a.example.com", 443)
    for rule in (PUBLIC, parse_rule("", "*.example.com")):
        assert await dialer._routes(target, rule) == [(socket.AF_INET, ("1.1.1.1", 443))]
    assert len(await dialer._routes(target, parse_rule("", "a.example.com"))) == 3
    monkeypatch.setattr(dialer, "_is_own", lambda *_: True)
    with pytest.raises(PolicyViolation, match="private address"):
        await dialer._routes(target, PUBLIC)


def test_the_hosts_own_address_is_known():
    assert dialer._is_own(ipaddress.ip_address("127.0.0.1"), socket.AF_INET)


class TestSecret:
    def test_no_error_or_repr_shows_the_value(self):
        assert repr(Secret("KEY", VALUE, "A.com.")) == "Secret('KEY', <hidden>, hosts=['a.com'])"
        for make in (
            lambda: Secret(VALUE, "KEY", ["a.com"]),
            lambda: Secret("KEY", f"{VALUE}\nmore", ["a.com"]),
            lambda: Secret("KEY", VALUE.encode(), ["a.com"]),
            lambda: Secret("KEY", VALUE, []),
            lambda: Secret("KEY", VALUE, ["public"]),
            lambda: Secret("KEY", VALUE, ["a.com"], paths=["v1"]),
            lambda: make_access(None, {"KEY": VALUE}),
            lambda: make_access(None, VALUE),
            lambda: Secret.from_env(VALUE, ["a.com"]),
            lambda: make_access("none", [Secret("KEY", VALUE, ["a.com"])]),
            lambda: make_access(None, [Secret("KEY", VALUE, ["a.com"])] * 2),
            lambda: Sandbox.create(env={"KEY": VALUE}, secrets=[Secret("KEY", VALUE, ["a.com"])]),
        ):
            with pytest.raises(InvalidArgument) as caught:
                make()
            assert VALUE not in str(caught.value)

    def test_from_a_variable(self, monkeypatch):
        monkeypatch.setenv("SOME_KEY", f"{VALUE}\n")
        assert Secret.from_env("SOME_KEY", hosts=["a.com"])._value == VALUE.encode()
        with pytest.raises(InvalidArgument, match="OTHER_KEY is missing"):
            Secret.from_env("OTHER_KEY", hosts=["a.com"])

    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
    @pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
    @pytest.mark.parametrize(
        "line",
        ["KEY=a#$b", "export KEY='a#$b'", ' KEY = "a#$b" # caf\u00e9', "KEY=old\nbroken line\nKEY=a#$b  "],
    )
    def test_from_a_dotenv_file(self, tmp_path, encoding, ending, line, caplog):
        (tmp_path / ".env").write_bytes(f"{line}\n\nOTHER=1\n".replace("\n", ending).encode(encoding))
        with caplog.at_level(logging.DEBUG):
            assert Secret.from_env("KEY", ["a.com"], file=tmp_path / ".env")._value == b"a#$b"
        assert caplog.text == ""

    @pytest.mark.parametrize(
        ("content", "message"),
        [
            ("A=1\n\nKEY='hunter2", "Line 3 .*Check its quotes"),
            ("KEY=${OTHER}", "refers to another variable"),
            ("KEY=$(pass show a)", "or a command"),
            ("KEY=\u201chunter2\u201d", "curly quote"),
            ("KEY=\n", "missing from .*env, or empty"),
            ("key=hunter2\n", "has 'key'"),
            ("#" * (2 << 20), "over 1 MiB"),
            (None, "can't be read"),
        ],
        ids=range(8),
    )
    def test_a_bad_dotenv_file(self, tmp_path, content, message):
        if content is not None:
            (tmp_path / ".env").write_text(content)
        with pytest.raises((InvalidArgument, TooLarge), match=message) as caught:
            Secret.from_env("KEY", ["a.com"], file=tmp_path / ".env")
        assert "hunter2" not in str(caught.value)


class TestDecisions:
    def decide(
        self, secret, path="/", *, host="a.com", method="GET", tls=True, network=(), header="Bearer {}"
    ):
        held = BoxSecret(secret)
        headers = [(b"Authorization", header.format(held.placeholder).encode())]
        policy = Policy(make_access(list(network), ()).rules, [held])
        return (
            policy.decide(Target(host, 443 if tls else 80), method, path, headers, tls=tls)
            .headers[0][1]
            .decode()
        )

    def test_plain_http_carries_a_secret_only_where_that_was_written(self):
        with pytest.raises(PolicyViolation, match="without TLS"):
            self.decide(Secret("KEY", VALUE, ["a.com"]), tls=False)
        assert self.decide(Secret("KEY", VALUE, ["a.com"]), tls=False, header="none") == "none"
        assert VALUE in self.decide(Secret("KEY", VALUE, ["http://a.com"]), tls=False)
        assert VALUE in self.decide(Secret("KEY", VALUE, ["localhost"]), tls=False, host="localhost")

    @pytest.mark.parametrize(
        "path", ["/v2", "/v1", "/v1/../x", "/v1/%2E%2e/x", "/v1/..;/x", "/v1/a%2f", "/ok/", "//ok"]
    )
    def test_other_paths_are_closed_or_get_no_secret(self, path):
        secret = Secret("KEY", VALUE, ["a.com"], paths=["/v1/*", "/ok"])
        assert VALUE in self.decide(secret, "/v1/a.b") and VALUE in self.decide(secret, "/ok")
        with pytest.raises(PolicyViolation, match=r"GET|dot segments"):
            self.decide(secret, path)
        assert "placeholder" in self.decide(secret, path, network=["public"])

    @pytest.mark.parametrize("header", ["Bearer theirs", "", "Bearer theirs, {}", "Basic dGhlaXJz"])
    def test_an_exclusive_secret_refuses_any_other(self, header):
        with pytest.raises(PolicyViolation, match="only credential must be KEY"):
            self.decide(Secret("KEY", VALUE, ["a.com"], exclusive=True), header=header, network=["public"])


@given(
    st.lists(st.sampled_from([b"s", b"3", b"secret", b"-", b"secret-value", b"\n"]), max_size=12), st.data()
)
def test_a_stream_is_masked_however_it_is_cut(parts, data):
    whole, masker = b"".join(parts), Masker([b"secret-value"])
    cuts = sorted(data.draw(st.lists(st.integers(0, len(whole)), max_size=6)))
    pieces = [whole[start:end] for start, end in zip([0, *cuts], [*cuts, len(whole)], strict=True)]
    assert b"".join(map(masker.feed, pieces)) + masker.finish() == whole.replace(b"secret-value", b"*" * 12)
    assert Masker([b"secret-value"]).feed(whole + b"\n\n").endswith(b"\n\n")


@given(st.binary(max_size=5), st.binary(max_size=5))
def test_a_value_inside_base64_is_masked(before, after):
    encoded = base64.b64encode(before + VALUE.encode() + after)
    assert Masker(spellings(VALUE.encode())).mask(encoded).count(b"*") >= len(VALUE)


class Wire(Connection):
    def __init__(self, *pieces):
        self.pieces, self.written, self.closed = list(filter(None, pieces)), b"", False

    async def read(self):
        return self.pieces.pop(0) if self.pieces else b""

    async def write(self, data):
        self.written += data

    async def end(self):
        pass

    def close(self):
        self.closed = True


class Answering(Wire):
    """A server that parses what it gets, and echoes each request's credential."""

    def __init__(self):
        super().__init__()
        self.http, self.requests, self.bodies, self.answers = (
            h11.Connection(h11.SERVER),
            [],
            [],
            asyncio.Queue(),
        )

    async def read(self):
        return await self.answers.get()

    async def write(self, data):
        self.http.receive_data(data)
        while (event := self.http.next_event()) not in (h11.NEED_DATA, h11.PAUSED):
            if isinstance(event, h11.Request):
                self.requests.append(event)
                self.bodies.append(b"")
            elif isinstance(event, h11.Data):
                self.bodies[-1] += event.data
            else:
                said = dict(self.requests[-1].headers).get(b"authorization", b"")
                self.answers.put_nowait(
                    b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(said), said)
                )
                self.http = h11.Connection(h11.SERVER)


def through_the_proxy(held, *pieces):
    dialled = []

    context = ProxyContext(None, lambda *_, **__: None)
    context.policy = Policy(make_access(["b.com"], ()).rules, [held])

    class Session(connection.ProxyConnection):
        async def _dial(self, target, *_, **__):
            dialled.append((target, Answering()))
            return dialled[-1][1]

    async def run():
        await asyncio.wait_for(Session(context, client).run(), 10)

    client = Wire(*pieces)
    asyncio.run(run())
    assert client.closed
    return client.written, dialled


HOSTS = st.sampled_from(
    ["a.com", "A.COM.", "a.com:80", "a.com:81", "b.com", "c.com", "a.com@b.com", "b.com#@a.com", ""]
)
LINES = st.one_of(
    HOSTS.map("Host: {}".format),
    st.sampled_from(
        ["Content-Length: 3", "Content-Length: -1", "Transfer-Encoding: chunked", "Connection: host"]
    ),
    st.sampled_from(
        [" folded", "Expect: 100-continue", "Upgrade: h2c", "X: a\nHost: b.com", "Proxy-Connection: a"]
    ),
)
REQUESTS = st.builds(
    lambda start, host, version, lines, body: "\r\n".join(
        [f"{start.format(host)} HTTP/{version}", "Authorization: PLACEHOLDER", *lines, "", body]
    ),
    st.sampled_from(["GET http://{}/", "POST http://{}?q", "GET /", "CONNECT {}", "GET ftp://{}/"]),
    HOSTS,
    st.sampled_from(["1.1", "1.0"]),
    st.lists(LINES, max_size=3),
    st.sampled_from(["", "abc", "3\r\nabc\r\n0\r\n\r\n", "0\r\nX: PLACEHOLDER\r\n\r\n"]),
)


@given(st.lists(REQUESTS, min_size=1, max_size=3), st.integers(1, 400))
def test_whatever_is_sent_only_the_secrets_host_gets_it_and_the_box_never(requests, step):
    held = BoxSecret(Secret("KEY", VALUE, ["http://a.com"]))
    sent = "".join(requests).replace("PLACEHOLDER", held.placeholder).encode()
    answer, dialled = through_the_proxy(held, *(sent[at : at + step] for at in range(0, len(sent), step)))
    assert VALUE.encode() not in answer
    for target, server in dialled:
        assert target.host in ("a.com", "b.com")
        for headers in (dict(request.headers) for request in server.requests):
            assert (headers[b"authorization"] == VALUE.encode()) == (target == ("a.com", 80))
            assert http.parse_target(headers[b"host"], 80) == target
            assert not {b"content-length", b"transfer-encoding"} <= headers.keys()


@given(st.lists(st.binary(min_size=1, max_size=40), max_size=4), st.booleans(), st.integers(1, 90))
def test_bodies_arrive_exact_on_one_connection(parts, chunked, step):
    body = b"".join(parts)
    framed = b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in parts) + b"0\r\n\r\n"
    framing = (
        b"Transfer-Encoding: chunked\r\n\r\n" + framed
        if chunked
        else b"Content-Length: %d\r\n\r\n%s" % (len(body), body)
    )
    sent = (b"POST http://b.com/ HTTP/1.1\r\nHost: b.com\r\n" + framing) * 2
    held = BoxSecret(Secret("KEY", VALUE, ["a.com"]))
    answer, ((_, server),) = through_the_proxy(
        held, *(sent[at : at + step] for at in range(0, len(sent), step))
    )
    assert (server.bodies, answer.count(b" 200 ")) == ([body, body], 2)


@given(
    st.binary(max_size=60),
    st.sampled_from([b"", b"GET http://", b"CONNECT ", b"GET http://a.com/ HTTP/1.1\r\n"]),
)
def test_noise_gets_an_error_in_plain_text(noise, start):
    answer, dialled = through_the_proxy(
        BoxSecret(Secret("KEY", VALUE, ["z.com"])), start + noise + b"\r\n\r\n"
    )
    assert (dialled, answer[:10], answer.isascii()) == ([], b"HTTP/1.1 4", True)
    assert answer.count(b"\n") == 7


@pytest.mark.parametrize("step", [1000, 10**6])
def test_headers_past_the_limit_are_refused(step):
    sent = b"GET http://b.com/ HTTP/1.1\r\nHost: b.com\r\nX: " + b"x" * 70_000 + b"\r\n\r\n"
    pieces = (sent[at : at + step] for at in range(0, len(sent), step))
    answer, dialled = through_the_proxy(BoxSecret(Secret("KEY", VALUE, ["a.com"])), *pieces)
    assert (answer[9:12], b"64 KiB" in answer, dialled) == (b"431", True, [])
