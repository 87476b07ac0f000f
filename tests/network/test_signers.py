"""`Secret.from_signer`, and the patterns in a secret's paths."""

import hashlib
import json
import os
import sys

import pytest

from sandlot import AuthFailed, InvalidArgument, Sandbox, Secret
from sandlot.network.policy import BoxSecret
from sandlot.network.proxy import signed_request, signing
from sandlot_testing.conformance._base import eventually
from support.kept import kill_keeper

SIGNER = """
import json, os, sys, time
print("{}", flush=True)
for line in sys.stdin:
    request = json.loads(line)
    ask = request["url"].rpartition("/")[2]
    if ask == "hang":
        time.sleep(60)
    key = os.environ["KEY"]
    added = {"X-Pid": str(os.getpid()), "X-Hash": request["body_sha256"]}
    added |= {"X-Key": key, "X-Length": str(len(key))}
    answer = {"headers": [*request["headers"], *added.items(), ["Host", "another.test"]], "secrets": [key]}
    others = {
        "error": {"error": "See /home/me/key."},
        "refuse": {"refused": "it is not wanted"},
        "shape": {"headers": 1},
        "split": {"headers": [["A", "b\\r\\nC: d"]]},
        "secrets": {"headers": [], "secrets": [1]},
        "list": [],
    }
    print(json.dumps(others.get(ask, answer)), flush=True)
"""


def secret_for(server, key="the-first-key", program=SIGNER):
    return Secret.from_signer("TOKEN", [sys.executable, "-c", program], [server.host], env={"KEY": key})


def send(box, server, path="/", more="-d abc"):
    return box.run(f'curl -s -H "Authorization: Bearer $TOKEN" {more} {server.url}{path}').stdout


def is_running(pid):
    return os.path.exists(f"/proc/{pid}")


def test_it_signs_while_it_is_granted(box, serve):
    server = serve()
    with box.grant(secrets=[secret_for(server)]):
        seen = json.loads(send(box, server))
        assert (seen["x-hash"], seen["size"]) == (hashlib.sha256(b"abc").hexdigest(), 3)
        assert (seen["x-key"], server.header("x-key")) == ("*" * 13, "the-first-key")
        assert (seen["host"], "authorization" in seen) == (server.host, False)
        assert json.loads(send(box, server, more=""))["x-pid"] == seen["x-pid"]
        assert "only credential must be TOKEN" in box.run(["curl", "-s", server.url]).stdout
    assert eventually(lambda: not is_running(seen["x-pid"]))


def test_a_fork_has_a_signer_of_its_own_and_each_ends_with_its_box(sandlot_create, serve):
    server = serve()
    box = sandlot_create(secrets=[secret_for(server)])
    with box.fork(1) as forks:
        pids = {json.loads(send(each, server))["x-pid"] for each in (box, forks[0])}
    box.close()
    assert len(pids) == 2
    assert not any(map(is_running, pids))


@pytest.mark.parametrize("ask", ["error", "shape", "split", "secrets", "list", "hang"])
def test_a_failure_sends_nothing_and_tells_the_box_nothing(box, serve, monkeypatch, caplog, ask):
    server = serve()
    monkeypatch.setattr(signing, "_RETRY_PAUSE", 0)
    monkeypatch.setattr(signing, "_EXIT_TIME", 0.1)
    with box.grant(secrets=[secret_for(server)]):
        with monkeypatch.context() as patch:
            patch.setattr(signing, "_ANSWER_TIME", 0.2 if ask == "hang" else 60)
            answer = send(box, server, f"/{ask}")
        assert answer.startswith("sandlot has no credential for TOKEN")
        assert ("/home/me" in answer, "/home/me" in caplog.text) == (False, ask == "error")
        assert server.seen == []
        assert json.loads(send(box, server))["path"] == "/"


def test_what_is_refused(box, serve, monkeypatch):
    server = serve()
    monkeypatch.setattr(signed_request, "MAX_BODY", 2)
    with box.grant(secrets=[secret_for(server)]):
        assert "uses TOKEN: it is not wanted." in send(box, server, "/refuse", "")
        for more in ("", "-H 'Transfer-Encoding: chunked'"):
            assert "must be signed, and is over" in send(box, server, more=f"-d abc {more}")
        monkeypatch.setattr(signed_request, "_MAX_BUFFERED", 1)
        assert "too many large requests" in send(box, server, more="-d ab")
        assert server.seen == []
        assert [json.loads(send(box, server, more="-d a"))["size"] for _ in range(2)] == [1, 1]


def test_a_credential_that_is_rejected_twice_is_not_sent_again(box, serve):
    server = serve()
    server.otherwise = lambda request: request.answer(status=401)
    with box.grant(secrets=[secret_for(server)]):
        assert "won't send it again" in [send(box, server) for _ in range(3)][-1]
    assert len({headers["X-Pid"] for *_, headers in server.seen}) == len(server.seen) == 2


@pytest.mark.parametrize(
    ("program", "message"),
    [('print(\'{"error": "Log in.\\\\u001b"}\')', r"TOKEN\. Log in\.[^\x1b]*$"), ("", "ended")],
)
def test_no_box_starts_without_a_credential(boxes, serve, program, message):
    before = set(boxes.glob("*"))
    with pytest.raises(AuthFailed, match=message):
        Sandbox.create(secrets=[secret_for(serve(), program=program)])
    assert set(boxes.glob("*")) == before


@pytest.mark.slow
def test_a_kept_box_takes_a_new_signer_and_stores_none(kept_state, serve):
    server = serve()
    box = Sandbox.create(keep=True, secrets=[secret_for(server, "a-key-of-16-long")])
    first = json.loads(send(box, server))
    with Sandbox.attach(box.id, secrets=[secret_for(server, "short-key")]) as again:
        second = json.loads(send(again, server))
    assert (first["x-length"], second["x-length"]) == ("16", "9")
    kill_keeper(box)
    assert eventually(lambda: not is_running(first["x-pid"]) and not is_running(second["x-pid"]))
    stored = b"".join(path.read_bytes() for path in kept_state.rglob("*.json*"))
    assert (b"TOKEN" in stored, b"a-key-of" in stored or b"short-key" in stored) == (True, False)
    with Sandbox.attach(box.id, secrets=[secret_for(server)]) as again:
        assert json.loads(send(again, server))["x-length"] == "13"


def test_a_key_that_replaces_a_signer_is_masked(sandlot_create, serve):
    server, key = serve(), "a-fixed-key-0123456789"
    server.otherwise = lambda request: request.answer(key.encode())
    box = sandlot_create(secrets=[secret := secret_for(server)])
    Sandbox.attach(box.id, secrets=[Secret(secret.name, key, secret.hosts)]).close()
    assert box.run(f'curl -s -H "X-Key: ${secret.name}" {server.url}').stdout == "*" * len(key)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"command": "sh -c true"}, "command of KEY must be a list"),
        ({"command": ["no-such-program"]}, "no program 'no-such-program'"),
        ({"env": {"A": 1}}, "env of KEY"),
        ({"env": {"A": "\0"}}, "NUL"),
        ({"paths": ["/*/*"]}, "one '\\*'"),
        ({"paths": ["get /"]}, "'GET /'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InvalidArgument, match=message):
        Secret.from_signer(**{"name": "KEY", "command": ["sh"], "hosts": "a.test", **arguments})


@pytest.mark.parametrize(
    ("request_line", "covered"),
    [
        *((f"POST /m/{name}/run", True) for name in ("a", "us.a-b_c:0", "a%3A0", "a@1")),
        *(
            (f"POST /m/{name}/run", False)
            for name in ("", "..", "a/b", "a%2Fb", "a%3Fb", "a#", "a;b", "a\\b")
        ),
        ("POST /m/run", False),
        ("POST /m/a/run/more", False),
        ("GET /list", True),
        ("POST /list", False),
    ],
)
def test_a_name_or_a_method_in_a_path(request_line, covered):
    held = BoxSecret(Secret("KEY", "value", "a.test", paths=["/m/*/run", "GET /list"]))
    assert held.covers(*request_line.split()) is covered
