import contextlib
import http.client
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import HumanMessage, ToolMessage

from sandlot_testing import Reply, ScriptedModel, ToolCall

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "Hello"}]
BODY = {"model": "any", "max_tokens": 100, "messages": HELLO}
TEXT = "Längre än ett enda delta,\n\ndata: och med 🙂 i."
INPUT = {"path": "a.py", "lines": ['print("é")\n'] * 5, "nested": {"on": True}}


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture(params=["json", "sse"])
def streaming(request):
    return request.param == "sse"


@pytest.fixture
def ask(streaming):
    def ask(client, messages=HELLO):
        if not streaming:
            return client.messages.create(**BODY | {"messages": messages})
        with client.messages.stream(**BODY | {"messages": messages}) as stream:
            return stream.get_final_message()

    return ask


@contextlib.contextmanager
def serving(script, **credentials):
    with ScriptedModel(script) as model:
        credentials = credentials or {"api_key": model.api_key}
        with anthropic.Anthropic(base_url=model.url, timeout=20, **credentials) as client:
            yield model, client


def connect(model):
    return contextlib.closing(http.client.HTTPConnection(model.url.removeprefix("http://"), timeout=20))


def after(turns):
    return HELLO + [{"role": "assistant", "content": "Yes?"}, *HELLO] * turns


def test_text_ends_the_turn(ask):
    with serving([TEXT]) as (_, client):
        message = ask(client)
    assert ([block.text for block in message.content], message.stop_reason) == ([TEXT], "end_turn")
    assert message.usage.input_tokens > 0 < message.usage.output_tokens


def test_a_reply_holds_text_and_several_calls(ask):
    with serving([Reply(TEXT, [ToolCall("write", INPUT), ToolCall("look")])]) as (_, client):
        message = ask(client)
    text, *calls = message.content
    assert (text.text, message.stop_reason) == (TEXT, "tool_use")
    assert [(call.name, call.input) for call in calls] == [("write", INPUT), ("look", {})]
    assert calls[0].id != calls[1].id


def test_a_turn_is_built_from_results_in_the_order_of_the_calls(ask):
    script = [Reply("", [ToolCall("a"), ToolCall("b")]), lambda request: "+".join(request.tool_results)]
    with serving(script) as (model, client):
        a, b = ask(client).content
        results = [
            {"type": "tool_result", "tool_use_id": b.id, "content": [{"type": "text", "text": "two"}]},
            {"type": "tool_result", "tool_use_id": a.id, "content": "one"},
            {"type": "text", "text": "a reminder"},
        ]
        history = [*HELLO, {"role": "assistant", "content": [a, b]}, {"role": "user", "content": results}]
        assert ask(client, history).content[0].text == "one+two"
    assert model.requests[0].tool_results == []


def test_the_conversation_picks_the_turn(ask):
    with serving(["0", "1", "2"]) as (_, client):
        assert [ask(client, after(n)).content[0].text for n in (2, 0, 0, 1)] == ["2", "0", "0", "1"]
        said = {"role": "assistant", "content": "Well"}
        assert ask(client, [*HELLO, said, said, *HELLO]).content[0].text == "1"
        assert ask(client, [*HELLO, said]).content[0].text == "0"


def test_a_blocked_turn_holds_up_no_other(ask):
    everyone = threading.Barrier(4, timeout=20)
    with serving([lambda _: str(everyone.wait())]) as (_, client), ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: ask(client).content[0].text, range(4))) == ["0", "1", "2", "3"]


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ([], "ran out.*needs turn 1"),
        ([lambda request: request.tool_results[0]], "Turn 1 .* raised IndexError"),
        ([lambda _: pytest.fail("not this")], "not this"),
        ([lambda _: None], "must be a str"),
        ([ToolCall("a", {"set": {1}})], "must be a JSON object"),
    ],
)
def test_a_failing_script_is_an_error_that_is_not_retried(ask, script, words):
    with serving(script) as (model, client), pytest.raises(anthropic.BadRequestError, match=words):
        ask(client)
    assert len(model.requests) == 1


@pytest.mark.parametrize("script", ["text", ToolCall("a"), [3], [Reply("a", ToolCall("b"))]])
def test_a_wrong_script_is_refused_at_once(script):
    with pytest.raises(TypeError, match=r"script.* must be"):
        ScriptedModel(script)


@pytest.mark.parametrize("kind", ["api_key", "auth_token"])
def test_only_its_own_key_is_accepted(ask, kind):
    with serving(["in"], **{kind: "other"}) as (model, client):
        with pytest.raises(anthropic.AuthenticationError) as refused:
            ask(client)
        assert refused.value.body["error"]["type"] == "authentication_error"
        assert len(model.requests) == 1
        assert "other" not in repr(model.requests)
    with (
        ScriptedModel(["in"], api_key="other") as model,
        anthropic.Anthropic(base_url=model.url, **{kind: "other"}) as client,
    ):
        assert ask(client).content[0].text == "in"


def test_text_and_input_arrive_in_pieces():
    with serving([Reply(TEXT, [ToolCall("write", INPUT)])]) as (_, client):
        events = list(client.messages.create(**BODY, stream=True))
    kinds = [event.delta.type for event in events if event.type == "content_block_delta"]
    assert kinds.count("text_delta") > 1 < kinds.count("input_json_delta")
    assert (events[0].type, events[-1].type) == ("message_start", "message_stop")


def test_beta_requests_and_token_counts_are_served_and_recorded():
    with serving(["hi"]) as (model, client):
        assert client.beta.messages.create(**BODY).content[0].text == "hi"
        assert client.beta.messages.count_tokens(model="any", messages=after(5)).input_tokens > 0
    assert [request.path for request in model.requests] == ["/v1/messages", "/v1/messages/count_tokens"]
    assert (model.requests[0].body, model.requests[0].headers["content-type"]) == (BODY, "application/json")


def test_one_connection_carries_errors_streams_and_chunked_bodies():
    body = json.dumps(BODY).encode()
    with ScriptedModel(["hi"]) as model, connect(model) as connection:
        key = {"X-Api-Key": model.api_key}
        connection.connect()
        first = connection.sock
        for method, path, data, headers, status, words in [
            ("HEAD", "/", None, {}, 404, b""),
            ("POST", "/v1/other", body, key, 404, b"not_found_error"),
            ("POST", "/v1/messages", body, {}, 401, b"header is required"),
            ("POST", "/v1/messages", body, key | {"Authorization": "Bearer other"}, 401, b"bearer"),
            ("POST", "/v1/messages", body, {"X-Api-Key": "other"}, 401, b"invalid x-api-key"),
            ("POST", "/v1/messages", b"{", key, 400, b"must be JSON"),
            ("POST", "/v1/messages", json.dumps(BODY | {"stream": True}), key, 200, b"event: message_stop"),
            ("POST", "/v1/messages?beta=true", iter([body[:20], body[20:]]), key, 200, b'"hi"'),
            ("POST", "/v1/messages", body, key, 200, b'"hi"'),
        ]:
            connection.request(method, path, data, headers)
            response = connection.getresponse()
            assert (response.status, words in response.read()) == (status, True)
        assert connection.sock is first


def test_stopping_hangs_up_on_a_blocked_turn():
    reached, release = threading.Event(), threading.Event()

    def block(_):
        reached.set()
        release.wait(60)
        return "late"

    with contextlib.ExitStack() as stack:
        stack.callback(release.set)
        with ScriptedModel([block]) as model:
            connection = stack.enter_context(connect(model))
            connection.request("POST", "/v1/messages", json.dumps(BODY), {"x-api-key": model.api_key})
            assert reached.wait(20)
        with pytest.raises(ConnectionError):
            connection.getresponse()
    with pytest.raises(RuntimeError, match="not running"):
        _ = model.url


def test_chat_anthropic_calls_a_tool_and_reads_its_result(streaming):
    script = [Reply(TEXT, [ToolCall("write", INPUT)]), lambda request: f"Got {request.tool_results[0]}"]
    with ScriptedModel(script) as model, anthropic.DefaultHttpxClient() as http_client:
        chat = ChatAnthropic(
            model="any",
            base_url=model.url,
            api_key=model.api_key,
            streaming=streaming,
            http_client=http_client,
        )
        chat = chat.bind_tools(
            [{"name": "write", "description": "Write.", "input_schema": {"type": "object"}}]
        )
        first = chat.invoke("Hello")
        (call,) = first.tool_calls
        second = chat.invoke([HumanMessage("Hello"), first, ToolMessage("42", tool_call_id=call["id"])])
    assert (first.text, call["name"], call["args"], second.text) == (TEXT, "write", INPUT, "Got 42")
    assert [bool(request.body.get("stream")) for request in model.requests] == [streaming] * 2


def test_it_imports_no_framework():
    code = "import sys; from sandlot_testing import ScriptedModel; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"pytest", "anthropic", "httpx", "httpx2", "langchain_core", "pydantic"} & set(loaded.split())
