"""`box.expose`, from programs and from a real browser."""

import contextlib
import json
import random
import socket
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlencode, urljoin, urlsplit

import httpx
import pytest
from websockets.sync.client import connect

from sandlot import InvalidArgument, Sandbox, SandboxGone, Unsupported
from sandlot.network.ports import forwarder
from support.browser import chromium

SITE = (Path(__file__).parent / "site_in_a_box.py").read_text()


def start(box, address="127.0.0.1", port=3000):
    process = box.spawn(["python", "-c", SITE, address, str(port)])
    return box.expose(int(next(iter(process)).text))


def address_of(url):
    return "127.0.0.1", urlsplit(url).port


@pytest.fixture(scope="module")
def site():
    with Sandbox.create("bubblewrap") as box:
        start(box)
        yield box


@pytest.fixture
def url(site):
    site.files.write("requests.log", "")
    return site.expose(3000)


@pytest.fixture
def client():
    with httpx.Client(follow_redirects=True, trust_env=False, timeout=60) as client:
        yield client


class TestPrograms:
    @pytest.mark.parametrize(
        ("added", "path"), [("", "/"), ("a/b?c=%20", "/a/b?c=%20"), ("/a/", "/a/"), ("?q", "/?q")]
    )
    def test_the_url_works_as_it_is_and_with_a_path(self, url, client, added, path):
        assert client.get(url + added).json()["path"] == path
        assert client.get(url.rstrip("/") + path).json()["path"] == path
        with urllib.request.urlopen(url + added) as response:
            assert json.load(response)["path"] == path
        assert json.loads(subprocess.check_output(["curl", "-sf", url + added]))["path"] == path

    def test_websockets(self, url):
        with connect(url.replace("http", "ws", 1) + "socket") as websocket:
            websocket.send("hello")
            assert websocket.recv() == "hello"

    def test_events_come_as_they_are_sent(self, site, url, client):
        with client.stream("GET", url + "events") as response:
            lines = response.iter_lines()
            assert next(lines) == "data: 1"
            site.files.write("go", "")
            assert list(lines) == ["", "data: 2", ""]

    def test_large_bodies_are_exact(self, url, client):
        body = random.Random(0).randbytes(30 << 20)
        assert client.post(url + "mirror", content=body).content == body

    def test_many_at_once(self, url, client):
        with ThreadPoolExecutor(20) as threads:
            paths = list(threads.map(lambda n: client.get(f"{url}{n}").json()["path"], range(100)))
        assert paths == [f"/{n}" for n in range(100)]

    @pytest.mark.parametrize("to", ["/there", "there", "http://localhost:3000/there", "http://{host}/there"])
    def test_redirects_keep_the_secret(self, url, client, to):
        query = {"Location": to.format(host=urlsplit(url).netloc)}
        assert client.get(url + "headers", params=query).json()["path"] == "/there"

    @pytest.mark.parametrize("to", ["//other.test/", "http://localhost:30001/"])
    def test_a_redirect_elsewhere_does_not_get_it(self, url, client, to):
        response = client.get(url + "headers", params={"Location": to}, follow_redirects=False)
        assert response.headers["Location"] == to

    def test_a_request_without_the_secret_is_refused(self, site, url, client):
        for guess in (urljoin(url, "/"), url[:-2], url[:-2] + "g/", urljoin(url, "/" + "0" * 32)):
            for headers in ({}, {"Sec-Fetch-Mode": "navigate"}, {"Host": "a.localhost"}, {"Referer": url}):
                assert client.get(guess, headers=headers).status_code == 403
        with socket.create_connection(address_of(url)) as raw:
            secret = urlsplit(url).path
            raw.sendall(
                f"GET {secret}a HTTP/1.1\r\nHost: a\r\n\r\nGET /b HTTP/1.1\r\nHost: a\r\n\r\n".encode()
            )
            with raw.makefile() as answers:
                assert "HTTP/1.1 403" in answers.read()
        assert site.files.read_text("requests.log") == "/a None\n"

    def test_only_the_servers_own_cookies_go_in(self, url, client):
        client.get(url + "headers", params={"Set-Cookie": "session=own; Path=/"})
        client.get(url + "headers", params={"Set-Cookie": "deep=1; Path=/deep"})
        assert client.get(url).json()["cookie"] == "session=own"
        assert "deep=1" in client.get(url + "deep/er").json()["cookie"]
        mixed = {"Cookie": "session=jupyters; other=1; session=own"}
        assert client.get(url, headers=mixed).json()["cookie"] == "session=own"
        assert client.get(url, headers={"Cookie": "other=1"}).json()["cookie"] is None

    def test_its_cookies_reach_no_other_service(self, url, client, serve):
        cookies = ["a=1", "b=1; path=/; PATH=/", "c=1; Domain=127.0.0.1; Path=/"]
        client.get(url + "headers", params=[("Set-Cookie", cookie) for cookie in cookies])
        assert len(client.cookies) == 3
        assert "cookie" not in client.get(serve().url).json()

    def test_failures_are_clear(self, site, url, client):
        nobody = client.post(site.expose(3999), content=bytes(1 << 20))
        assert (nobody.status_code, "Nothing in the box listens on port 3999" in nobody.text) == (502, True)
        assert client.get(url + "nonsense").status_code == 502
        with pytest.raises(httpx.TransportError):
            client.get(url + "cut")
        with socket.create_connection(address_of(url)) as raw:
            raw.sendall(b"\x16\x03\x01 not HTTP\r\n\r\n")
            assert raw.recv(12) == b"HTTP/1.1 400"

    def test_silent_connections_keep_nobody_out(self, url, client, monkeypatch):
        monkeypatch.setattr(forwarder, "MAX_CONNECTIONS", 4)
        with contextlib.ExitStack() as silent:
            for _ in range(10):
                silent.enter_context(socket.create_connection(address_of(url)))
            assert client.get(url).is_success


class TestBoxes:
    def test_ten_boxes_each_use_port_3000(self, sandlot_create, client):
        urls = [start(sandlot_create("bubblewrap", env={"NAME": str(n)})) for n in range(10)]
        assert [client.get(url).json()["name"] for url in urls] == list("0123456789")
        assert client.get(urljoin(urls[0], urlsplit(urls[1]).path)).status_code == 403

    def test_a_server_on_ipv6_and_one_without_walls(self, box, sandlot_create, client):
        assert client.get(start(box, "::1")).is_success
        assert client.get(start(sandlot_create("subprocess"), port=0)).is_success

    def test_the_url_lasts_through_a_rollback_and_ends_with_the_box(self, own_state, box, client):
        url = box.expose(3000)
        snapshot = box.snapshot()
        assert start(box) == url
        with client.stream("GET", url + "events") as response:
            box.rollback(snapshot)
            with pytest.raises(httpx.TransportError):
                response.read()
        assert client.get(url).status_code == 502
        assert (start(box), client.get(url).is_success) == (url, True)
        box.close()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address_of(url))
        with pytest.raises(SandboxGone):
            box.expose(3000)

    def test_bad_arguments(self, site):
        for port in (0, 65536, "80", True):
            with pytest.raises(InvalidArgument, match="port"):
                site.expose(port)
        with pytest.raises(Unsupported):
            site.expose(3000, public=True)


@pytest.mark.slow
class TestBrowser:
    TALK = """url => new Promise(done => {
        const socket = new WebSocket(url)
        socket.onopen = () => socket.send("hello")
        socket.onmessage = event => done(event.data)
        socket.onerror = () => done("refused")
    })"""

    @pytest.fixture(scope="class")
    @classmethod
    def browser(cls):
        with chromium() as browser:
            yield browser

    @pytest.fixture
    def page(self, browser):
        with browser.new_context() as context:
            yield context.new_page()

    @pytest.fixture
    def other(self, serve):
        """Another local service, which sets cookies as widely as it can."""

        def page(request):
            name = request.path.strip("/") or "plain"
            domain = "; Domain=localhost" * (name == "wide")
            request.answer(
                b"<title>other</title>", Content_Type="text/html", Set_Cookie=f"{name}=theirs{domain}"
            )

        return serve(page)

    def test_absolute_paths_redirects_cookies_and_websockets(self, url, page):
        query = urlencode({"Set-Cookie": "server=1; HttpOnly; Path=/", "Location": "/page?a=b"})
        page.goto(f"{url}headers?{query}#part")
        assert page.title() == "loaded"
        assert page.evaluate("location.pathname + location.search + location.hash") == "/page?a=b#part"
        page.evaluate("document.cookie = 'script=2'")
        assert page.evaluate("fetch('/api').then(r => r.json())")["cookie"] == "server=1; script=2"
        assert page.evaluate(self.TALK, f"ws://{urlsplit(page.url).netloc}/socket") == "hello"
        assert page.reload().ok

    def test_no_cookie_crosses_between_it_and_other_services(self, site, url, page, other):
        others = [other.url, f"http://localhost:{other.port}/", f"http://localhost:{other.port}/wide"]
        for address in others:
            page.goto(address)
        page.goto(url + "page")
        page.evaluate("document.cookie = 'script=boxs; Domain=localhost'; document.cookie = 'own=boxs'")
        page.evaluate("url => fetch(url)", "/headers?Set-Cookie=server=boxs;Domain=localhost")
        assert "theirs" not in page.evaluate("document.cookie")
        for address in others:
            page.goto(address)
            assert ("theirs" in other.header("Cookie"), "boxs" in other.header("Cookie")) == (True, False)
            page.evaluate("url => fetch(url, {mode: 'no-cors', credentials: 'include'}).then(() => 0)", url)
        assert "theirs" not in site.files.read_text("requests.log")

    def test_a_link_or_a_frame_with_the_url_works(self, url, page, other):
        page.goto(other.url)
        page.set_content(f"<a href='{url}page#part'>open</a><iframe src='{url}page'></iframe>")
        page.frames[1].wait_for_function("document.title == 'loaded'")
        page.click("a")
        page.wait_for_url("**.localhost:*/page#part")
        assert page.title() == "loaded"

    def test_another_page_cannot_use_it_even_if_it_learns_the_name(self, site, url, page, other):
        page.goto(url + "page")
        name = urlsplit(page.url).netloc
        page.goto(f"http://localhost:{other.port}/")
        page.evaluate(
            "url => fetch(url, {mode: 'no-cors', method: 'POST'}).catch(() => 0).then(() => 0)",
            f"http://{name}/evil",
        )
        assert page.evaluate(self.TALK, f"ws://{name}/evil") == "refused"
        with page.expect_response(f"http://{name}/evil") as navigation:
            page.evaluate("url => { location = url }", f"http://{name}/evil")
        assert navigation.value.status == 403
        assert "evil" not in site.files.read_text("requests.log")
