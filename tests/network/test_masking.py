"""A secret's host gives the value back, in each form that the proxy passes."""

import base64
import gzip
import hashlib
import html
import json
import random
import re
import threading
import zlib
from pathlib import Path
from urllib.parse import quote, quote_plus

import pytest
import websockets
from hypothesis import given, settings
from hypothesis import strategies as st
from websockets.sync.server import serve as serve_websockets

from sandlot import Sandbox, Secret, run_sync
from sandlot.network.proxy import connection as _proxy
from sandlot.network.proxy.masking import Masker, spellings
from sandlot.tools import TOOLS
from sandlot.tools.shell import Shell
from support.servers import Server

VALUE = b"real-s3cr3t-0123456789"
STARS = b"*" * len(VALUE)
PAGE = b"a" * 100 + VALUE + b"z" * 100
NOISE = random.Random(0).randbytes(3_000_000)
MASKED = "replaced the value of KEY with asterisks"


@pytest.fixture(scope="module")
def box():
    secret = Secret("KEY", VALUE.decode(), ["127.0.0.1"])
    with Sandbox.create(
        secrets=[secret], mounts={"/client/websockets": Path(websockets.__file__).parent}
    ) as box:
        yield box


@pytest.fixture
def server():
    with Server() as server:
        yield server


def fetch(box, server, answer, flags=""):
    server.otherwise = answer
    return box.run(f'curl -sS -H "Authorization: Bearer $KEY" {flags} {server.url}', timeout=60)


def raw(*parts):
    def answer(request):
        request.wfile.write(b"".join(parts))
        request.close_connection = True

    return answer


class TestWebSockets:
    def talk(self, box, handler, script):
        with serve_websockets(handler, "127.0.0.1", 0) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            client = (
                "import hashlib, os; from websockets.sync.client import connect\n"
                "headers = {'Authorization': os.environ['KEY']}\n"
                f"url = 'ws://127.0.0.1:{server.socket.getsockname()[1]}'\n"
                f"with connect(url, additional_headers=headers, max_size=None) as ws:\n    {script}"
            )
            return box.run(["python", "-c", client], env={"PYTHONPATH": "/client"}, timeout=60)

    def test_an_echo_is_masked_with_the_librarys_defaults(self, box):
        result = self.talk(box, lambda ws: ws.send(ws.request.headers["Authorization"]), "print(ws.recv())")
        assert result.check().stdout_bytes == STARS + b"\n"
        assert MASKED in result.refusals[0]

    def test_a_value_that_is_split_across_frames(self, box):
        def handler(ws):
            for cut in range(1, len(VALUE)):
                ws.send(["é" + VALUE[:cut].decode(), "", VALUE[cut:].decode() + "é"])
            ws.send([bytes([byte]) for byte in VALUE])

        result = self.talk(box, handler, "print(*{*ws}, sep='\\n')").check()
        assert set(result.stdout.split()) == {f"é{STARS.decode()}é", repr(STARS)}

    def test_a_message_that_ends_as_the_value_begins_is_not_held_up(self, box):
        def handler(ws):
            ws.send("real-")
            ws.send(ws.recv())

        assert self.talk(box, handler, "ws.send(ws.recv() + '!'); print(ws.recv())").stdout == "real-!\n"

    def test_large_messages_and_the_reason_for_closing(self, box):
        def message(middle):
            return NOISE[: (1 << 20) - 5] + middle + NOISE

        def handler(ws):
            ws.send(message(VALUE))
            ws.send(NOISE[:70_000])
            ws.close(1008, VALUE.decode())

        script = "print(hashlib.md5(ws.recv() + ws.recv()).hexdigest()); ws.recv()"
        result = self.talk(box, handler, script)
        assert result.stdout.strip() == hashlib.md5(message(STARS) + NOISE[:70_000]).hexdigest()
        assert STARS in result.stderr_bytes and VALUE not in result.stderr_bytes

    @pytest.mark.parametrize(
        "rest",
        [b"Sec-WebSocket-Extensions: permessage-deflate\r\n\r\n\x81\x06hidden", b"\r\n\xc1\x06hidden"],
        ids=["extension", "frame"],
    )
    def test_compression_that_was_not_offered_is_cut_off(self, box, server, rest):
        answer = raw(b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: upgrade\r\n", rest)
        result = fetch(box, server, answer, "-H 'Upgrade: websocket' -H 'Connection: upgrade'")
        assert "hidden" not in result.stdout and "can't mask" in result.refusals[0]


class TestOtherProtocols:
    def test_an_offer_of_http2_is_dropped_and_another_upgrade_refused(self, box, server):
        result = fetch(box, server, lambda request: request.answer(VALUE), "-H 'Upgrade: h2c' -H 'TE: gzip'")
        assert (result.stdout_bytes, server.header("Upgrade"), server.header("TE")) == (STARS, None, None)
        assert "'spdy/3.1'" in fetch(box, server, None, "-H 'Upgrade: SPDY/3.1'").refusals[0]
        assert len(server.seen) == 1

    def tunnel(self, box, server, script):
        client = f"""
import http.client, os, ssl, time
connection = http.client.HTTPConnection(os.environ["http_proxy"].removeprefix("http://"))
connection.set_tunnel("127.0.0.1", {server.port})
connection.connect()
tunnel = connection.sock
{script}"""
        return box.run(["python", "-c", client], timeout=60)

    def test_a_tunnel_that_is_not_taken_for_http(self, box, server):
        def greet(connection, *_):
            connection.recv(9)
            connection.sendall(VALUE + b" real")
            connection.recv(9)

        server.RequestHandlerClass = greet
        result = self.tunnel(box, server, "tunnel.send(b'hello'); print(tunnel.makefile().read(27))")
        assert result.stdout_bytes == STARS + b" real\n"

    def test_tls_that_begins_late_does_not_pass_unread(self, box, server, monkeypatch):
        monkeypatch.setattr(_proxy, "_SNIFF_TIME", 0)
        script = (
            "time.sleep(0.3); ssl.create_default_context().wrap_socket(tunnel, server_hostname='127.0.0.1')"
        )
        assert "TLS must begin" in self.tunnel(box, server, script).refusals[0]


class TestEncodings:
    @pytest.mark.parametrize(
        ("coding", "body"),
        [
            ("gzip", gzip.compress(PAGE)),
            ("GZip", gzip.compress(PAGE[:110]) + gzip.compress(PAGE[110:])),
            ("deflate", zlib.compress(PAGE)),
        ],
        ids=["gzip", "two members", "deflate"],
    )
    def test_compression_that_was_not_asked_for(self, box, server, coding, body):
        def answer(request):
            request.answer(body, Content_Encoding=coding)

        assert fetch(box, server, answer, "--compressed").check().stdout_bytes == PAGE.replace(VALUE, STARS)
        undecoded = fetch(box, server, answer)
        assert (undecoded.ok, undecoded.stdout_bytes) == (False, b"")
        assert "holds a secret's value" in undecoded.refusals[0]

    def test_a_clean_archive_arrives_exactly(self, box, server):
        content = NOISE + bytes(5_000_000) + b"real-"
        archive = gzip.compress(content, 1)
        for flags, expected in (("", archive), ("--compressed", content)):
            result = fetch(
                box, server, lambda r: r.answer(archive, Content_Encoding="gzip"), f"{flags} -o got"
            )
            assert (result.check().refusals, box.files.read("got") == expected) == ((), True)

    @pytest.mark.parametrize(
        "header",
        [b"Content-Encoding: br", b"Content-Encoding: gzip, gzip", b"Transfer-Encoding: gzip, chunked"],
    )
    def test_what_cannot_be_read_is_not_passed(self, box, server, header):
        result = fetch(
            box, server, raw(b"HTTP/1.1 200 OK\r\n", header, b"\r\n\r\n6\r\nhidden\r\n0\r\n\r\n"), "-i"
        )
        assert " 502 " in result.stdout and "hidden" not in result.stdout and result.refusals

    def test_a_compressed_body_that_is_cut_short_is_an_error(self, box, server):
        half = gzip.compress(NOISE[:9000])[:5000]
        assert not fetch(box, server, lambda r: r.answer(half, Content_Encoding="gzip"), "--compressed").ok

    def test_interim_answers_headers_chunk_extensions_and_trailers(self, box, server):
        answer = (
            b"HTTP/1.1 103 @\r\nLink: @\r\n\r\nHTTP/1.1 200 @\r\n@: @\r\nTransfer-Encoding: chunked\r\n\r\n"
            b"2;a=@\r\nok\r\n0\r\nTrailer: @\r\n\r\n"
        )
        result = fetch(box, server, raw(answer.replace(b"@", VALUE)), "-i --raw").check()
        assert (result.stdout_bytes.count(STARS), VALUE in result.stdout_bytes) == (5, False)

    def test_a_stream_without_line_ends_is_not_held_up(self, box, server):
        go = threading.Event()
        server.otherwise = lambda request: request.stream(b"50%" for n in range(2) if not n or go.wait(60))
        with box.spawn(f"curl -sSN {server.url}") as client:
            assert next(iter(client)).data == b"50%"
            go.set()


def ranges(request, most=1000):
    """Serve PAGE, or at most `most` bytes of a range of it."""
    if not (asked := re.fullmatch(r"bytes=(\d*)-(\d*)", request.headers["Range"] or "")):
        return request.answer(PAGE)
    first = int(asked[1]) if asked[1] else max(0, len(PAGE) - int(asked[2]))
    part = PAGE[first : int(asked[2]) + 1 if asked[1] and asked[2] else None][:most]
    return request.answer(part, 206, Content_Range=f"bytes {first}-{first + len(part) - 1}/{len(PAGE)}")


class TestRanges:
    def test_a_value_cannot_be_fetched_in_pieces(self, box, server):
        server.otherwise = ranges
        pieces = " --next ".join(f"-fsS -r {at}-{at + 4} {server.url}" for at in range(0, len(PAGE), 5))
        assert box.run(f"curl {pieces}").check().stdout_bytes == PAGE.replace(VALUE, STARS)

    @pytest.mark.parametrize(
        ("asked", "status", "stated", "part"),
        [
            ("110-", 206, "110-221/222", slice(110, None)),
            ("-105", 206, "117-221/222", slice(117, None)),
            ("-999", 206, "0-221/222", slice(None)),
            ("222-", 416, "*/222", slice(0)),
            ("100-104,105-109", 200, "", slice(None)),
        ],
    )
    def test_each_form(self, box, server, asked, status, stated, part):
        result = fetch(
            box, server, ranges, f"-r {asked} -w '%{{stderr}}%{{http_code}} %header{{content-range}}'"
        )
        assert result.check().stdout_bytes == PAGE.replace(VALUE, STARS)[part]
        assert result.stderr.replace("bytes ", "") == f"{status} {stated}"

    def test_a_server_that_gives_less_or_another_part(self, box, server):
        assert set(fetch(box, server, lambda request: ranges(request, 110), "-r 0-").check().stdout) == {"a"}
        result = fetch(box, server, lambda r: r.answer(VALUE[:5], 206, Content_Range="bytes 100-104/222"))
        assert "real-" not in result.stdout and "another part" in result.refusals[0]


class TestTheResultSaysSo:
    def test_a_plain_word_in_a_download(self, sandlot_create, server):
        server.routes["/compose.yml"] = lambda request: request.answer(b"image: postgres\n")
        box = sandlot_create(secrets=[Secret("KEY", "postgres", [server.host])])
        download = f"curl -sO {server.url}/compose.yml"
        refused = "; ".join(f"curl -s http://127.0.0.1:{port}" for port in range(1, 8))
        assert MASKED in box.run(f"{download}; {refused}").refusals[-1]
        assert box.files.read("compose.yml") == b"image: ********\n"
        assert MASKED in repr(box.run(download))
        assert MASKED in box.python(f"import os; os.system({download!r})").refusals[0]
        run = next(tool for tool in TOOLS if tool.name == "run")
        assert MASKED in run_sync(run.call(box, {"command": download})).text
        assert MASKED in run_sync(Shell(box).call({"command": download})).text
        assert box.run(f"curl -s {server.url}/other").refusals == ()


class TestMasker:
    @settings(derandomize=True)
    @given(st.lists(st.sampled_from([b"secret", b"-value", b"-more", b"sec", b"\n", b"x"])), st.data())
    def test_overlapping_values_are_masked_however_the_stream_is_cut(self, parts, data):
        needles, whole = [b"secret", b"secret-value", b"value-more"], b"".join(parts)
        expected = bytearray(whole)
        for needle in needles:
            for match in re.finditer(needle, whole):
                expected[match.start() : match.end()] = b"*" * len(needle)
        cuts = sorted(data.draw(st.lists(st.integers(0, len(whole)))))
        masker, out = Masker(needles), b""
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            out += masker.feed(whole[start:end]) + (masker.pause() if data.draw(st.booleans()) else b"")
        assert out + masker.finish() == expected

    def test_where_a_stream_is_cut_does_not_confirm_a_guess(self):
        right, wrong = (Masker([VALUE]).feed(b"." * 50 + guess) for guess in (b"real", b"fake"))
        assert right == wrong

    def test_spellings(self):
        text = 'a/b c&d<???>~~~"e'
        forms = [quote(text), quote_plus(text), html.escape(text), json.dumps(text)]
        encoded = [text.encode("utf-16-be"), text.encode("utf-16"), base64.urlsafe_b64encode(text.encode())]
        for form in [*map(str.encode, forms), *encoded]:
            assert Masker(spellings(text.encode())).mask(form).count(b"*") >= len(form) - 4
