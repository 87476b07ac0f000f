"""More connections than the proxy serves at once."""

import threading

import pytest

from sandlot.boxes import sockets
from sandlot.network.proxy import pool

# Each client keeps its connection open until all of them have their answers.
DOWNLOADS = """
import http.client, os, sys, threading, urllib.parse
host, count, way = sys.argv[1], int(sys.argv[2]), sys.argv[3]
proxy = urllib.parse.urlsplit(os.environ["http_proxy"]).netloc
everyone, statuses = threading.Barrier(count), []
def download():
    connection = http.client.HTTPConnection(host if way == "direct" else proxy)
    if way == "tunnel":
        connection.set_tunnel(host)
    connection.request("GET", f"http://{host}/" if way == "plain" else "/")
    response = connection.getresponse()
    response.read()
    statuses.append(response.status)
    everyone.wait(40)
threads = [threading.Thread(target=download) for _ in range(count)]
for thread in threads: thread.start()
for thread in threads: thread.join()
print(statuses.count(200), statuses.count(503))
"""


def download(box, server, count, way="plain"):
    return box.run(["python", "-c", DOWNLOADS, server.host, str(count), way], timeout=90)


def test_200_downloads_run_at_once(sandlot_create, serve):
    everyone = threading.Barrier(200)
    server = serve(lambda request: (everyone.wait(60), request.answer(b"x" * 50_000)))
    result = download(sandlot_create(network=[server.host]), server, 200)
    assert (result.stdout, result.refusals) == ("200 0\n", ())


@pytest.mark.parametrize("way", ["plain", "tunnel", "direct"])
def test_further_ones_wait_and_idle_connections_make_room(sandlot_create, serve, monkeypatch, way):
    monkeypatch.setattr(pool, "MAX_OPEN", 4)
    monkeypatch.setattr(pool, "TUNNEL_IDLE_TIME", pool.IDLE_TIME)
    server = serve()
    result = download(sandlot_create(network=[server.host]), server, 7, way)
    assert (result.stdout, result.refusals) == ("7 0\n", ())


@pytest.mark.parametrize("way", ["plain", "direct"])
def test_those_that_take_no_descriptor_yet_wait_in_any_number(sandlot_create, serve, monkeypatch, way):
    monkeypatch.setattr(pool, "MAX_OPEN", 2)
    monkeypatch.setattr(pool, "MAX_WAITING", 2)
    monkeypatch.setattr(sockets, "MAX_ACCEPTED", 3)
    server = serve(lambda request: request.answer(b"x", Connection="close"))
    result = download(sandlot_create(network=[server.host]), server, 40, way)
    assert (result.stdout, result.refusals) == ("40 0\n", ())


@pytest.mark.parametrize(("limit", "value"), [("STALL_TIME", 1.5), ("MAX_WAITING", 1)])
def test_waiting_is_bounded_and_never_cuts_a_request(sandlot_create, serve, monkeypatch, limit, value):
    monkeypatch.setattr(pool, "MAX_OPEN", 2)
    monkeypatch.setattr(pool, limit, value)
    go, arrived = threading.Event(), threading.Semaphore(0)
    server = serve(lambda request: (arrived.release(), go.wait(60), request.answer(b"late")))
    box = sandlot_create(network=[server.host])
    slow = [box.spawn(f"curl -sS {way} {server.url}") for way in ("", "--proxytunnel")]
    assert arrived.acquire(timeout=30) and arrived.acquire(timeout=30)
    refused = box.run(f"curl -s {server.url} & curl -s {server.url} & wait -n", timeout=60)
    go.set()
    assert "a box may have 2 open at once" in refused.stdout
    assert refused.refusals
    assert [each.wait(30).stdout for each in slow] == ["late", "late"]
