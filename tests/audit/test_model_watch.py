"""Tool calls as the proxy sees them. A real box sends the requests, and a server stands in for the model."""

import base64
import contextlib
import gzip
import json
import struct
import threading
import zlib

import pytest

from sandlot import Secret, state_folder
from sandlot.audit import model_stream, model_watch
from sandlot.audit.model_stream import AnswerReader
from sandlot_testing.conformance._base import eventually

KEY = "dummy-0123456789-abcdefghij"
ARGUMENTS = {"command": f"echo é {KEY}", "edits": [{"old_string": "CONTENT"}], "prompt": "PROMPT"}
STORED = {
    "command": "echo é [secret KEY]",
    "edits": [{"old_string": "[7 characters]"}],
    "prompt": "[6 characters]",
}


def use(id, name="Bash", type="tool_use", **arguments):
    return {"type": type, "id": id, "name": name, "input": arguments}


def result(id, error=None):
    return {"type": "tool_result", "tool_use_id": id, "content": error or "OUTPUT", "is_error": bool(error)}


def events(*blocks):
    yield {"type": "message_start", "message": {"content": []}}
    for index, block in enumerate([{"type": "text", "text": "PROSE"}, *blocks]):
        text = json.dumps(block["input"], ensure_ascii=False) if "input" in block else ""
        empty = block | {"input": {}} if text else block
        yield {"type": "content_block_start", "index": index, "content_block": empty}
        for start in range(0, len(text), 7):
            delta = {"type": "input_json_delta", "partial_json": text[start : start + 7]}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}


def as_json(*blocks):
    return "application/json", json.dumps({"content": [{"type": "text", "text": "PROSE"}, *blocks]}).encode()


def as_events(*blocks):
    lines = (f"event: x\r\ndata: {json.dumps(each, ensure_ascii=False)}\r\n\r\n" for each in events(*blocks))
    return "text/event-stream; charset=utf-8", "".join([*lines, "data: [DONE]\n\n"]).encode()


def as_frames(*blocks):
    def frame(event):
        payload = json.dumps({"bytes": base64.b64encode(json.dumps(event).encode()).decode()}).encode()
        headers = b"\x0b:event-type\x07\x00\x05chunk"
        prelude = struct.pack("!II", 16 + len(headers) + len(payload), len(headers))
        body = prelude + struct.pack("!I", zlib.crc32(prelude)) + headers + payload
        return body + struct.pack("!I", zlib.crc32(body))

    return "application/vnd.amazon.eventstream", b"".join(map(frame, events(*blocks)))


class Agent:
    def __init__(self, box, server):
        self.box, self.server = box, server
        self.url = f"https://model.test:{server.port}"

    def ask(self, answer, *blocks, path="/v1/messages", body=None, flags='-H "X-Key: $KEY"', status=200):
        """Send `blocks` from the box, and check that they and `answer` arrive."""
        body = body or json.dumps({"messages": [{"content": "PROMPT"}, {"content": blocks}]}).encode()
        received = []

        def respond(request):
            received.append(request.body)
            request.answer(answer[1], status, Content_Type=answer[0])

        self.server.otherwise = respond
        done = self.box.run(f"curl -s {flags} --data-binary @- '{self.url}{path}'", stdin=body)
        assert received == [body]
        assert len(done.stdout_bytes) == len(answer[1])

    def calls(self, *keys):
        return [tuple(event.detail.get(key) for key in keys) for event in self.box.audit().of("tool")]

    def gaps(self):
        return [event.detail["why"] for event in self.box.audit().of("gap")]


@pytest.fixture
def agent(sandlot_create, serve):
    server = serve(name="model.test")
    return Agent(sandlot_create(secrets=[Secret("KEY", KEY, hosts=[f"model.test:{server.port}"])]), server)


@pytest.mark.parametrize(
    ("path", "encode"),
    [
        ("/v1/messages?beta=true", as_events),
        ("/anthropic/v1/messages", as_json),
        ("/model/us.anthropic.claude-v1%3A0/invoke", as_json),
        ("/model/us.anthropic.claude-v1%3A0/invoke-with-response-stream", as_frames),
        ("/v1/projects/p/locations/l/publishers/anthropic/models/claude@1:rawPredict", as_json),
        ("/v1/projects/p/locations/l/publishers/anthropic/models/claude@1:streamRawPredict", as_events),
    ],
)
def test_each_call_is_logged_once_with_its_result(agent, path, encode):
    resumed = [use("old"), result("old")]
    agent.ask(encode(use("a", **ARGUMENTS), use("b", "mcp__docs__find")), *resumed, path=path)
    assert agent.calls("name", "ok") == [("Bash", None), ("mcp__docs__find", None)]
    history = [*resumed, use("a"), result("a"), result("b", "<tool_use_error>No such page.\nOUTPUT")]
    agent.ask(encode(use("c", "Read")), *history, path=path)
    agent.ask(encode(), *history, result("a", "A second word."), path=path)
    agent.box.close()

    assert agent.calls("id", "ok", "error", "reason", "result_source") == [
        ("a", True, None, "finished", "box"),
        ("b", False, "No such page.", "finished", "box"),
        ("c", None, None, "unfinished", None),
    ]
    first, _, last = agent.box.audit().of("tool")
    assert (first.source, first.detail["model_host"]) == ("host", "model.test")
    # The proxy masks a key that it can see whole, before the box or the audit gets it.
    assert first.detail["arguments"] in (STORED, STORED | {"command": "echo é " + "*" * len(KEY)})
    assert str(last).endswith("tool Read (no result)")
    stored = "".join(each.read_text() for each in (state_folder("audit") / agent.box.id).glob("tools-*"))
    assert not [word for word in (KEY, "CONTENT", "PROMPT", "PROSE", "OUTPUT") if word in stored]
    assert agent.gaps() == []


@pytest.mark.parametrize("encode", [as_json, as_events, as_frames])
def test_an_answer_may_be_split_anywhere(encode):
    blocks = [use("a", **ARGUMENTS), use("b")]
    content_type, body = encode(*blocks)
    reader = AnswerReader(content_type.encode())
    assert [*(block for byte in body for block in reader.feed(bytes([byte]))), *reader.finish()] == blocks


def test_the_apis_own_tools_end_as_the_model_says(agent):
    failure = {"type": "web_search_tool_result", "tool_use_id": "s", "content": {"error_code": "unavailable"}}
    agent.ask(as_events(use("s", "web_search", "server_tool_use", query="q"), failure))
    assert agent.calls("name", "error", "result_source") == [("web_search", "unavailable", "host")]


def test_only_a_models_answer_at_a_secrets_host_counts(agent, serve):
    other = Agent(agent.box, serve(name="model.test"))
    with agent.box.grant(network=[f"model.test:{other.server.port}"]):
        other.ask(as_json(use("other")), flags="")
    # A gateway may need no credential.
    agent.ask(as_json(use("a")), flags="")
    agent.ask(as_json(use("b")), path="/v1/messages/count_tokens")
    agent.ask(as_json(use("c")), status=500)
    assert (agent.calls("id"), agent.gaps()) == ([("a",)], [])


def test_a_compressed_request_is_read(agent):
    agent.ask(as_json(use("a")))
    body = gzip.compress(json.dumps({"messages": [{"content": [result("a")]}]}).encode())
    agent.ask(as_json(), body=body, flags='-H "X-Key: $KEY" -H "Content-Encoding: gzip"')
    assert agent.calls("ok") == [(True,)]


def test_a_call_is_logged_and_passed_on_while_the_answer_is_still_coming(agent):
    content_type, body = as_events(use("a"))
    released = threading.Event()

    def respond(request):
        request.answer(body, Content_Type=content_type, **{"Content-Length": len(body) + 1})
        released.wait(60)

    agent.server.otherwise = respond
    try:
        agent.box.spawn(f'curl -sN -H "X-Key: $KEY" -d {{}} {agent.url}/v1/messages > answer')
        assert eventually(lambda: agent.box.run("grep -q DONE answer").ok)
        assert agent.calls("id") == [("a",)]
    finally:
        released.set()


def test_what_cannot_be_read_still_passes_and_leaves_a_gap(agent, monkeypatch):
    monkeypatch.setattr(model_stream, "MAX_HELD", 10_000)
    monkeypatch.setattr(model_watch, "_MAX_REQUEST", 1 << 20)
    agent.ask(as_json(use("a")))
    for body in (b"PROMPT", b"[" * 100_000, b'{"messages": [1]}', b"[]," * 300_000, bytes(2 << 20)):
        agent.ask(as_json(), body=body)
    agent.ask(("text/event-stream", b"data: {PROSE\n"))
    agent.ask(("application/vnd.amazon.eventstream", bytes(100)))
    agent.ask(as_json(use("large", content="x" * 20_000)))
    assert agent.gaps() == [
        f"{what} could not be read: it is {why}."
        for what in (
            "Results of tool calls may be missing, since a request to the model",
            "Tool calls may be missing, since an answer of the model",
        )
        for why in ("malformed", "too large")
    ]
    agent.ask(as_json(), result("a"))
    assert agent.calls("id", "ok") == [("a", True)]


def test_reading_requests_stops_when_it_has_had_its_share_of_time(agent, monkeypatch):
    monkeypatch.setattr(model_watch, "_REST_FACTOR", 1e12)
    monkeypatch.setattr(model_watch, "_BURST", 0)
    agent.ask(as_json(use("a"), use("b")))
    agent.ask(as_json(), result("a"))
    agent.ask(as_json(), result("b"))
    assert agent.calls("ok") == [(True,), (None,)]
    assert "too many large ones" in agent.gaps()[0]


def test_a_call_without_a_result_ends_with_the_grant_of_its_agent(box, serve):
    agent = Agent(box, server := serve(name="model.test"))

    @contextlib.contextmanager
    def session():
        with box.grant(secrets=[Secret("KEY", KEY, hosts=[f"model.test:{server.port}"])]) as env:
            yield f'-H "X-Key: {env["KEY"]}"'

    with session() as one:
        agent.ask(as_json(use("a")), flags=one)
        with session() as two:
            agent.ask(as_json(use("b")), flags=two)
        assert agent.calls("id", "reason") == [("a", "running"), ("b", "unfinished")]
        # An agent may have a grant for each request.
        agent.ask(as_json(), result("b"), flags=one)
    assert agent.calls("id", "reason") == [("a", "unfinished"), ("b", "finished")]
