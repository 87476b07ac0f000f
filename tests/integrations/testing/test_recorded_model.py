import base64
import codecs
import contextlib
import json
import sys
import threading

import httpx
import pytest
import vcr
import yaml

from sandlot import InvalidArgument
from sandlot_testing import CassetteError, RecordedModel, Reply, ScriptedModel, ToolCall
from sandlot_testing._loopback import LoopbackServer, Response
from support.paths import TESTS

KEY = "upstream-dummy-0123456789"
FORMAT_1 = TESTS / "contracts" / "cassettes" / "format-1.yaml"
STOP = b'event: message_stop\ndata: {"type": "message_stop"}\n\n'
PING = b'event: ping\ndata: {"type": "ping"}\n\n'
SSE = {"content-type": "text/event-stream"}


@pytest.fixture
def cassette(tmp_path):
    return tmp_path / "new folder" / "run.yaml"


@pytest.fixture
def old(cassette):
    cassette.parent.mkdir()
    cassette.write_bytes(FORMAT_1.read_bytes())
    return cassette


@contextlib.contextmanager
def recording(cassette, api, **arguments):
    """`api` is a script, or a function that makes each raw response."""
    with contextlib.ExitStack() as stack:
        if callable(api):
            server = LoopbackServer(api)
            stack.callback(server.stop)
        else:
            server = stack.enter_context(ScriptedModel(api, api_key=KEY))
        arguments = {"api_key": KEY, "base_url": server.url} | arguments
        yield stack.enter_context(RecordedModel(cassette, mode="record", **arguments))


def post(model, *contents, path="/v1/messages", headers=None, **body):
    messages = [{"role": ("user", "assistant")[n % 2], "content": each} for n, each in enumerate(contents)]
    headers = {"x-api-key": model.api_key} | (headers or {})
    body = json.dumps({"model": "any", "messages": messages} | body)
    arguments = {"content": body, "headers": headers, "trust_env": False, "verify": False, "timeout": 20}
    return httpx.stream("POST", model.url + path, **arguments)


def ask(model, *contents, **arguments):
    with post(model, *contents, **arguments) as response:
        response.read()
    return response


def said(body):
    """The text and the tools' input, from either form of answer."""
    if not body.startswith("event:"):
        return "".join(b.get("text") or json.dumps(b["input"]) for b in json.loads(body)["content"])
    deltas = [json.loads(line[5:]).get("delta", {}) for line in body.split("\n") if line.startswith("data:")]
    return "".join(delta.get("text", "") + delta.get("partial_json", "") for delta in deltas)


def echo(request):
    return f"Re: {request.body['messages'][-1]['content']}"


@pytest.mark.parametrize("stream", [False, True])
def test_answers_come_back_as_they_were_in_any_order(cassette, stream):
    prompts = ["one", "två 🙂 \u2028 \r\n\ndata: \x1b \ud800"]
    with recording(cassette, [echo]) as model:
        recorded = [ask(model, prompt, stream=stream).text for prompt in prompts]
        tokens = ask(model, "one", path="/v1/messages/count_tokens?beta=true").json()
    with RecordedModel(cassette) as model:
        assert ask(model, "one", path="/v1/messages/count_tokens").json() == tokens
        assert [ask(model, prompt, stream=stream).text for prompt in prompts[::-1]] == recorded[::-1]
    assert [said(body) for body in recorded] == [f"Re: {prompt}" for prompt in prompts]


def test_a_recording_streams_as_it_comes(cassette):
    seen = threading.Event()

    def events():
        yield PING
        yield STOP if seen.wait(20) else b"late"

    with recording(cassette, lambda *_: Response(200, SSE, events())) as model:
        with post(model, "Hi", stream=True) as response:
            lines = response.iter_lines()
            assert next(lines) == "event: ping"
            seen.set()
            assert "event: message_stop" in list(lines)
        assert not cassette.exists()
    assert len(vcr.cassette.Cassette.load(path=cassette)) == 1


@pytest.mark.parametrize(
    ("then", "now"),
    [
        ("<system-reminder>\nMonday\n</system-reminder>Hi", "Hi\n<system-reminder>Rain</system-reminder>"),
        ("Today's date is 2026-01-02.", "Today's date is 2027-11-30."),
        ("At 2026-01-02T03:04:05.678Z", "At 2026-02-03 04:05:06+01:00"),
        ("See /tmp/pytest-1/a0/x.txt now", "See /tmp/pytest-27/a0/x.txt now"),
        ("In 1e6f3844-8310-468f-8759-6be22b06bdba", "In 88e39930-cbbe-448d-af52-4b7eb1685db5"),
        ("Use sandlot-placeholder-0a1b at 127.0.0.1:4001", "Use sandlot-placeholder-ffff at 127.0.0.1:52"),
        ("Use sk-ant-dummy-one", "Use sk-ant-dummy-another"),
        ("a\r\nb", [{"type": "text", "text": "a\nb", "cache_control": {"type": "ephemeral"}}]),
        ("Build #12", "Build #345"),
    ],
)
def test_what_varies_between_runs_still_matches(cassette, then, now):
    with recording(cassette, ["Yes."]) as model:
        ask(model, then, system=then, metadata={"user_id": "one"})
    with RecordedModel(cassette, ignore=[r"#\d+"]) as model:
        assert said(ask(model, now, system=now, metadata={"user_id": "two"}).text) == "Yes."


def test_the_cli_may_describe_another_machine_but_other_system_messages_count(cassette):
    def with_note(note, agent):
        messages = [{"role": "user", "content": agent}, {"role": "system", "content": note}]
        return ask(model, messages=messages, headers={"user-agent": agent}).status_code

    with recording(cassette, ["Yes."]) as model:
        assert [with_note("Linux 6", agent) for agent in ("claude-cli/2", "mine")] == [200, 200]
    with pytest.raises(CassetteError, match=r"message 2 \(system\)"), RecordedModel(cassette) as model:
        assert [with_note("Linux 7", agent) for agent in ("claude-cli/2", "mine")] == [200, 424]


def picture(data):
    return [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}]


@pytest.mark.parametrize(
    ("contents", "body", "words"),
    [
        (["Sales on 2022-09-25?"], {}, r"message 1 \(user\).*2022-09-24.*2022-09-25"),
        ([picture("BBBB")], {}, "change in message 1"),
        (["Sales on 2022-09-24?"], {"system": "Be rude."}, "change in the system prompt"),
        (["Sales on 2022-09-24?"], {"stream": True}, "change in streaming"),
        (["Sales on 2022-09-24?", "Yes.", "More"], {}, "at message 3, was not recorded"),
        (["Again"], {}, "more often than it was recorded"),
    ],
)
def test_a_miss_is_told_to_the_client_and_fails_the_block(cassette, contents, body, words):
    with recording(cassette, ["Yes."]) as model:
        for prompt in ("Sales on 2022-09-24?", picture("AAAA"), "Again"):
            ask(model, prompt)
    with pytest.raises(CassetteError, match=words) as raised, RecordedModel(cassette) as model:
        ask(model, "Again")
        refusal = ask(model, *contents, **body)
    assert (refusal.status_code, refusal.headers["x-should-retry"]) == (424, "false")
    assert refusal.json()["error"]["message"] == str(raised.value)


def test_the_system_prompt_can_be_let_off(old):
    with RecordedModel(old, match_system=False) as model:
        assert ask(model, "Count to 3.", system="Be long.", stream=True).status_code == 200


def test_a_replay_calls_nobody_whatever_it_is_given(old, monkeypatch):
    with ScriptedModel(["Live."], api_key=KEY) as api:
        monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
        monkeypatch.setenv("ANTHROPIC_BASE_URL", api.url)
        with pytest.raises(CassetteError), RecordedModel(old, api_key=KEY, base_url=api.url) as model:
            ask(model, "Something new")
        with pytest.raises(CassetteError, match="no cassette at"), RecordedModel(old.with_name("absent")):
            pass
    assert (api.requests, old.read_bytes()) == ([], FORMAT_1.read_bytes())


@pytest.mark.parametrize(
    ("variable", "header"), [("ANTHROPIC_API_KEY", "x-api-key"), ("ANTHROPIC_AUTH_TOKEN", "authorization")]
)
def test_a_recording_takes_the_usual_variables(cassette, monkeypatch, variable, header):
    with ScriptedModel(["Yes."], api_key=KEY) as api, ScriptedModel([]) as proxy:
        for name, value in {variable: f"{KEY}\n", "ANTHROPIC_BASE_URL": f"{api.url}/"}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        with RecordedModel(cassette, mode="record") as model:
            assert ask(model, "Hi", headers={"x-api-key": "other"}).status_code == 401
            assert ask(model, "Hi", headers={"anthropic-beta": "new"}).status_code == 200
    (request,) = api.requests
    assert (request.headers[header].split()[-1], request.headers["anthropic-beta"]) == (KEY, "new")
    assert model.api_key not in str(request.headers)
    assert proxy.requests == []


@pytest.mark.parametrize("stream", [False, True])
def test_no_secret_is_stored_even_in_pieces(cassette, stream):
    secrets = [KEY, base64.b64encode(KEY.encode()).decode(), "sk-ant-dummy-of-another", 'my "own" token']
    leak = " and ".join(secrets)
    with recording(cassette, [Reply(leak, [ToolCall("a", {"x": leak})])], scrub=secrets[3:]) as model:
        ask(model, leak, system=leak, stream=stream)
    (stored,) = yaml.safe_load(cassette.read_text())["interactions"]
    answer = said(stored["response"]["body"]["string"])
    everything = (cassette.read_text() + answer).replace("\\", "")
    assert [secret for secret in secrets if secret in everything] == []
    assert answer.count(" and *") == 6


def test_cookies_and_ids_reach_neither_the_cassette_nor_the_client(cassette):
    private = {"set-cookie": "id=crumb-123; Path=/", "anthropic-organization-id": "org-123456"}

    def api(method, target, headers, body):
        return Response(200, private, json.dumps({"echo": [private, headers]}).encode())

    with recording(cassette, api) as model:
        response = ask(model, "Hi", headers={"x-gateway-token": "gate-123456", "cookie": "a=biscuit-1"})
    everything = f"{cassette.read_text()} {response.text} {response.headers}"
    words = [KEY, "crumb-123", "org-123456", "gate-123456", "biscuit-1", "echo"]
    assert [word for word in words if word in everything] == ["echo"]


def broken():
    yield PING
    raise ConnectionResetError


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (lambda: Response(401, {}, f"bad key {KEY}".encode()), r"401: bad key \*+$"),
        (lambda: Response(400, {}, b"no credit"), "400: no credit"),
        (lambda: Response(200, {}, b"<html>Sign in"), "200: <html>"),
        (lambda: Response(307, {"location": "/elsewhere"}, b""), "307"),
        (lambda: Response(200, SSE, [PING]), "not received to its end"),
        (lambda: Response(200, SSE, broken()), "not received to its end"),
        (lambda: Response(200, SSE, [b'data: {"type": "error", "error": "busy"}\n\n']), "busy"),
    ],
)
def test_a_failed_turn_keeps_the_old_cassette(old, answer, words):
    def api(method, target, headers, body):
        return Response(200, SSE, [STOP]) if b"first" in body else answer()

    with pytest.raises(CassetteError, match=words), recording(old, api) as model:
        ask(model, "first")
        with contextlib.suppress(httpx.RemoteProtocolError):
            ask(model, "second")
    assert (old.read_bytes(), list(old.parent.iterdir())) == (FORMAT_1.read_bytes(), [old])


def test_other_failures_keep_it_too(old):
    with pytest.raises(ZeroDivisionError), recording(old, ["Yes."]) as model:
        ask(model, "Hi")
        raise ZeroDivisionError
    with pytest.raises(CassetteError, match="No request came"), recording(old, ["Yes."]):
        pass
    with contextlib.ExitStack() as stack:
        stack.enter_context(pytest.raises(CassetteError, match="could not be reached"))
        with ScriptedModel([]) as api:
            model = stack.enter_context(RecordedModel(old, mode="record", api_key=KEY, base_url=api.url))
        ask(model, "Hi")
    assert old.read_bytes() == FORMAT_1.read_bytes()


def test_only_errors_that_would_come_again_are_replayed(old):
    statuses = iter([529, 400, 200])
    with recording(old, lambda *_: Response(next(statuses), {}, b'{"a": 1}')) as model:
        assert [ask(model, "Hi").status_code for _ in range(3)] == [529, 400, 200]
    with RecordedModel(old) as model:
        assert [ask(model, "Hi").status_code for _ in range(2)] == [400, 200]
    assert "Count to 3" not in old.read_text()


@pytest.mark.parametrize(
    ("mark", "encoding", "newline"),
    [
        (b"", "utf-8", "\n"),
        (b"", "utf-8", "\r\n"),
        (codecs.BOM_UTF8, "utf-8", "\r\n"),
        (codecs.BOM_UTF16_LE, "utf-16-le", "\r\n"),
    ],
)
def test_the_first_format_opens_however_it_was_saved(old, mark, encoding, newline):
    old.write_bytes(mark + FORMAT_1.read_text().replace("\n", newline).encode(encoding))
    call = {"type": "tool_use", "id": "toolu_1", "name": "execute", "input": {"command": "seq 3"}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": "1\n2\n3\n"}
    with RecordedModel(old) as model:
        first = ask(model, "Count to 3.", system="Be brief.", stream=True)
        second = ask(model, "Count to 3.", [call], [result], system="Be brief.")
    assert (json.loads(said(first.text)), said(second.text)) == (call["input"], "Voilà: 1, 2, 3.")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: "", "damaged"),
        (lambda text: text[: len(text) // 2], "damaged"),
        (lambda text: text[: text.rindex("- request:")], "damaged"),
        (lambda text: f"<<<<<<< HEAD\n{text}", "damaged"),
        (lambda text: text.replace('"index": 0', '"index: 0'), "damaged"),
        (lambda text: text.replace('"messages"', '"massages"'), "damaged"),
        (lambda text: text.replace("code: 200", "code: fine"), "damaged"),
        (lambda text: text.replace("POST", "!!python/object/apply:os.mkdir [ran]"), "damaged"),
        (lambda text: "interactions: []\nversion: 1\n", "not made by RecordedModel"),
        (lambda text: text.replace("sandlot_format: 1", "sandlot_format: 2"), "Upgrade sandlot"),
    ],
)
def test_a_damaged_cassette_is_refused_at_the_start(old, monkeypatch, damage, words):
    monkeypatch.chdir(old.parent)
    old.write_text(damage(old.read_text()))
    with pytest.raises(CassetteError, match=words), RecordedModel(old):
        pytest.fail("It was opened.")
    assert list(old.parent.iterdir()) == [old]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"mode": "once"}, "mode must be"),
        ({"api_key": None}, "needs a key"),
        ({"api_key": "two\nlines"}, "one line"),
        ({"base_url": "localhost:1"}, "URL must be"),
        ({"base_url": "http://me:hidden@localhost:1"}, "no user"),
        ({"scrub": ["abc"]}, "six characters"),
        ({"ignore": ["("]}, "regular expressions"),
    ],
)
def test_a_wrong_argument_is_named(cassette, arguments, words):
    usual = {"mode": "record", "api_key": KEY, "base_url": "http://localhost:1"}
    with pytest.raises(InvalidArgument, match=words), RecordedModel(cassette, **usual | arguments):
        pytest.fail("It started.")


def test_a_recording_with_nowhere_to_go_does_not_start(old):
    for path in (old.parent, old / "below.yaml"):
        with pytest.raises(CassetteError, match="can't be"), recording(path, []):
            pytest.fail("It started.")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "vcr", None)
    with pytest.raises(ImportError, match=r"install '\.\[testing\]"):
        from sandlot_testing import RecordedModel  # noqa: F401
