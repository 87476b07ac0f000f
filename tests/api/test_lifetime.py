"""`stop`, `extend` and `idle_timeout`."""

import contextlib
import json
import time
import urllib.request
from pathlib import Path

import pytest

from sandlot import Conflict, InvalidArgument, Sandbox, SandboxGone, Secret
from sandlot_testing import ScriptedModel
from sandlot_testing.conformance._base import Sleep, eventually
from support.kept import keeper_of


@pytest.fixture(autouse=True)
def home(own_state):
    yield own_state
    for record in Sandbox.list():
        Sandbox.remove(record.id)


def states():
    return [record.state for record in Sandbox.list()]


def test_stop_ends_processes_and_keeps_files():
    box, slow = Sandbox.create(keep=True), Sleep()
    box.files.write("a", "kept")
    box.spawn(str(slow))
    other = Sandbox.attach(box.id)
    with pytest.raises(Conflict, match="in use"):
        box.stop(if_unused=True)
    box.stop()
    assert (states(), slow.count_on_host()) == (["stopped"], 0)
    for handle in (box, other):
        with pytest.raises(SandboxGone, match="has stopped"):
            handle.run("true")
    assert Sandbox.attach(box.id).files.read("a") == b"kept"


def test_a_secret_keeps_its_restrictions_when_it_is_given_without(serve):
    server = serve()
    box = Sandbox.create(keep=True, secrets=[Secret("KEY", "a-value", [server.host], paths=["/a"])])
    box.stop()
    box = Sandbox.attach(box.id, secrets=[Secret("KEY", "a-value", [server.host])])
    assert [box.run(f"curl -f {server.url}/{path}").ok for path in "ab"] == [True, False]


@pytest.mark.parametrize("keep", [False, True])
def test_extend_moves_the_end_either_way(keep):
    box = Sandbox.create(keep=keep, ttl=2)
    box.extend(3600)
    assert box.run("sleep 2.1").ok
    assert Sandbox.list()[0].expires.timestamp() == pytest.approx(time.time() + 3600, abs=60)
    box.extend(None)
    assert Sandbox.list()[0].expires is None
    box.extend(0.1)
    assert eventually(lambda: box.closed and not states())


@pytest.mark.slow
def test_a_sliding_ttl_outlasts_a_stop():
    box = Sandbox.create(keep=True)
    box.extend(2, sliding=True)
    box.stop()
    with Sandbox.attach(box.id) as again:
        assert again.run("sleep 2.3").ok
    assert eventually(lambda: not states())


@pytest.mark.slow
def test_an_open_handle_and_work_in_the_background_put_off_the_idle_stop():
    with Sandbox.create(keep=True, idle_timeout=2) as box:
        time.sleep(2.2)
        box.run("(timeout 3 yes > /dev/null; touch done; sleep 600) > /dev/null 2>&1 &")
    assert eventually(lambda: states() == ["stopped"])
    assert Sandbox.attach(box.id).files.exists("done")


def test_requests_to_an_exposed_port_put_off_the_idle_stop():
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with Sandbox.create(keep=True, idle_timeout=1) as box:
        next(iter(box.spawn("python -m http.server -b 127.0.0.1 3000")))
        url = box.expose(3000)
    for _ in range(8):
        direct.open(url).close()
        time.sleep(0.2)
    assert eventually(lambda: states() == ["stopped"])


@pytest.mark.slow
def test_a_request_that_waits_for_its_answer_puts_off_the_idle_stop():
    def think(_):
        time.sleep(3)
        return "The answer."

    with ScriptedModel([think]) as model:
        with Sandbox.create(keep=True, idle_timeout=1, network=[model.url]) as box:
            body = json.dumps({"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": "?"}]})
            key = f"x-api-key: {model.api_key}"
            proxy = box.run("echo -n $http_proxy").stdout
            box.spawn(
                [
                    "curl",
                    "--noproxy",
                    "",
                    "-x",
                    proxy,
                    "-H",
                    key,
                    "-d",
                    body,
                    "-o",
                    "reply",
                    f"{model.url}/v1/messages",
                ]
            )
        assert eventually(lambda: states() == ["stopped"], 30)
    assert "The answer." in Sandbox.attach(box.id).files.read_text("reply")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "pty"),
    [
        ("sleep 3; touch done", False),
        ("for _ in {1..12}; do echo; read -t 0.25; done; touch done; read", True),
    ],
)
def test_a_process_that_holds_a_grant_is_at_work_unless_its_terminal_is_silent(command, pty):
    with Sandbox.create(keep=True, idle_timeout=1.5) as box, (granted := box.grant(network="example.test")):
        box.spawn(command, grant=granted, pty=pty)
    assert eventually(lambda: states() == ["stopped"], 30)
    assert Sandbox.attach(box.id).files.exists("done")


def test_an_idle_box_leaves_no_process_on_the_host_and_wakes_on_use():
    def alive():
        found = []
        for pid in tree:
            with contextlib.suppress(OSError):
                found += [pid] if Path(f"/proc/{pid}/cmdline").read_bytes() else []
        return found

    with Sandbox.create(keep=True, idle_timeout=0.5) as box:
        box.run("echo kept > note; sleep 600 &")
        tree = [keeper_of(box)]
        for pid in tree:
            for children in Path(f"/proc/{pid}/task").glob("*/children"):
                tree += map(int, children.read_text().split())
        # The keeper, its launcher, the guest and the sleep.
        assert len(alive()) >= 4
    assert eventually(lambda: not alive(), 30) and states() == ["stopped"]
    assert Sandbox.attach(box.id).run("cat note").stdout == "kept\n"


def test_mistakes(box):
    for call in (box.stop, lambda: box.extend(9, sliding=True), lambda: Sandbox.create(idle_timeout=9)):
        with pytest.raises(InvalidArgument, match="keep=True"):
            call()
    with pytest.raises(InvalidArgument, match="ttl"):
        box.extend(-1)
    assert box.run("true").ok
