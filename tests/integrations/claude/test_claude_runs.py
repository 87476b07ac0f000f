"""Agents that outlive their caller, and those that must not. Only the model is scripted."""

import asyncio
import json
import os
import signal
import threading
import time
from contextlib import aclosing
from pathlib import Path

import claude_agent_sdk as sdk
import pytest
from claude_agent_sdk import AssistantMessage, ClaudeAgentOptions, ResultMessage, SystemMessage, UserMessage

import sandlot_claude
from sandlot import InvalidArgument, NotFound, Sandbox, SandboxGone, SandlotError, Unsupported
from sandlot_claude import Run, attach
from sandlot_claude._run_files import RunFiles
from sandlot_testing import Reply, ScriptedModel, ToolCall
from sandlot_testing.conformance._base import eventually
from support.kept import elsewhere

KEY = "sk-ant-dummy-0123456789abcdef"
CALLER = """
    import asyncio, os, sandlot_claude
    from claude_agent_sdk import ClaudeAgentOptions

    os.setsid()
    arguments = dict(prompt="Go.", options=ClaudeAgentOptions(permission_mode="bypassPermissions"))
    arguments |= dict(sandbox=Sandbox.attach(args[0]), base_url=args[1], api_key=input())

    async def main():
        {}

    asyncio.run(main())
"""
READER = """
    import asyncio, sandlot_claude

    async def main():
        async for message in sandlot_claude.attach(args[0]):
            print(repr(message), flush=True)

    asyncio.run(main())
"""


@pytest.fixture(autouse=True)
def home(kept_state):
    yield kept_state
    for run in Run.list():
        asyncio.run(run.stop())


def bash(command):
    return ToolCall("Bash", {"command": command})


class Held:
    """A turn of the model's that waits until the test lets it go."""

    def __init__(self, answer):
        self.asked, self.allowed, self._answer = threading.Event(), threading.Event(), answer

    def __call__(self, _):
        self.asked.set()
        assert self.allowed.wait(120)
        return self._answer


async def start(model, box=None, **options):
    options = ClaudeAgentOptions(permission_mode="bypassPermissions", **options)
    arguments = {"api_key": model.api_key, "base_url": model.url}
    return await sandlot_claude.start(prompt="Go.", sandbox=box, options=options, **arguments)


async def everything(run):
    return [message async for message in attach(run)]


def running_in(box):
    return [each for each in box.processes(children=True) if each.running]


def call(program, box, model):
    caller = elsewhere(CALLER.format(program), box.id, model.url, wait=False)
    print(KEY, file=caller.stdin, flush=True)
    return caller


def environ_of(record):
    return Path(f"/proc/{json.loads(record.read_text())['pid']}/environ").read_bytes()


def files_with(text, folder):
    paths = (os.path.join(root, name) for root, _, names in os.walk(folder) for name in names)
    small = (path for path in paths if os.path.isfile(path) and os.path.getsize(path) < 10 << 20)
    return [path for path in small if text.encode() in Path(path).read_bytes()]


def test_an_agent_outlives_its_killed_caller_and_new_processes_get_every_message_once(home):
    box, held = Sandbox.create(keep=True), Held(Reply("Two.", [bash("env > two.txt; echo second")]))
    with ScriptedModel([Reply("One.", [bash("echo first")]), held, "Three."], api_key=KEY) as model:
        program = "print((await sandlot_claude.start(**arguments)).id, flush=True); input()"
        with call(program, box, model) as caller:
            run_id = caller.stdout.readline().strip()
            assert held.asked.wait(120)
            os.killpg(caller.pid, signal.SIGKILL)
        with elsewhere(READER, run_id, wait=False) as one, elsewhere(READER, run_id, wait=False) as two:
            # Each has had the past, up to the first tool's result, before anything more happens.
            printed = [[], []]
            for reader, lines in zip((one, two), printed, strict=True):
                while not (lines and lines[-1].startswith("UserMessage")):
                    lines.append(reader.stdout.readline())
                    assert lines[-1]
            assert Run.get(run_id).state == "running"
            held.allowed.set()
            for reader, lines in zip((one, two), printed, strict=True):
                lines.extend(reader.stdout)
        assert (one.returncode, two.returncode, len(model.requests)) == (0, 0, 3)
    assert "ANTHROPIC_API_KEY=sandlot-placeholder-" in box.files.read_text("two.txt")
    assert (running_in(box), box.info.secrets, files_with(KEY, home)) == ([], {}, [])

    box.destroy()
    messages = asyncio.run(everything(run_id))
    assert printed[0] == printed[1] == [f"{message!r}\n" for message in messages]
    said = [
        getattr(block, "text", None) or getattr(block, "content", None) or block.name
        for message in messages
        if isinstance(message, AssistantMessage | UserMessage)
        for block in message.content
    ]
    assert said == ["One.", "Bash", "first", "Two.", "Bash", "second", "Three."]
    assert [each.subtype for each in messages if isinstance(each, SystemMessage)].count("init") == 1
    assert [each for each in messages if isinstance(each, ResultMessage)] == messages[-1:]
    assert Run.get(run_id).state == "finished"


async def test_a_key_from_the_environment_is_not_in_that_of_the_runner_or_the_keeper(home, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    with ScriptedModel([held := Held("Done.")], api_key=KEY) as model:
        run = await sandlot_claude.start(prompt="Go.", base_url=model.url)
        records = (run._files.folder / "run.json", home / "records" / f"{run.box_id}.json")
        shown = [environ_of(each) for each in records]
        held.allowed.set()
        assert (await everything(run))[-1].result == "Done."
    assert [KEY.encode() in each for each in shown] == [False, False]


def test_a_query_whose_caller_is_killed_leaves_nothing_running():
    box = Sandbox.create(keep=True)
    with (
        ScriptedModel([bash("setsid sleep 600 & touch began; sleep 60")], api_key=KEY) as model,
        call("[each async for each in sandlot_claude.query(**arguments)]", box, model) as caller,
    ):
        assert eventually(lambda: box.files.exists("began"), 120)
        caller.kill()
        assert eventually(lambda: not running_in(box) and not box.info.secrets)


@pytest.mark.slow
async def test_its_own_box_stops_keeps_the_work_and_can_resume():
    script = [bash("echo kept > note"), "Saved.", bash("cat note"), lambda request: request.tool_results[0]]
    with ScriptedModel(script) as model:
        run = await start(model)
        result = (await everything(run))[-1]
        (record,) = Sandbox.list()
        assert (record.id, record.state, Run.list()) == (run.box_id, "stopped", [run])
        assert record.expires.timestamp() == pytest.approx(time.time() + 30 * 86400, abs=600)
        with Sandbox.attach(run.box_id) as box:
            again = await start(model, box, resume=result.session_id)
        assert (await everything(again))[-1].result == "kept"


@pytest.mark.slow
async def test_a_working_agent_is_not_idle_and_its_box_stops_afterwards():
    with ScriptedModel([held := Held(bash("sleep 2")), "Done."]) as model:
        with Sandbox.create(keep=True, idle_timeout=0.5) as box:
            run = await start(model, box)
        assert held.asked.wait(120)
        await asyncio.sleep(2)
        held.allowed.set()
        assert (await everything(run))[-1].result == "Done."
    assert eventually(lambda: Sandbox.list()[0].state == "stopped")


@pytest.mark.slow
@pytest.mark.parametrize("how", ["stop", "kill the runner", "stop the box"])
async def test_a_run_that_is_ended_keeps_its_messages_and_says_how(how):
    box = Sandbox.create(keep=True)
    with ScriptedModel([Reply("Begun.", [bash("sleep 60")])]) as model:
        run = await start(model, box)
        async with aclosing(attach(run.id)) as messages:
            async for message in messages:
                if isinstance(message, AssistantMessage):
                    break
        assert run.state == "running"
        if how == "stop":
            await Run.get(run.id).stop()
            assert message in await everything(run)
            assert (run.state, running_in(box), box.info.secrets) == ("stopped", [], {})
            return
        if how == "stop the box":
            box.stop()
        else:
            os.kill(RunFiles.find(run.id).read("run")["pid"], signal.SIGKILL)
            assert eventually(lambda: not running_in(box) and not box.info.secrets)
        seen, expected = [], (SandboxGone, "stopped") if box.closed else (SandlotError, "cut short")
        with pytest.raises(expected[0], match=expected[1]):
            async for each in attach(run.id):
                seen.append(each)
    assert message in seen and run.state == "failed"


@pytest.mark.slow
async def test_attach_raises_what_query_would():
    with ScriptedModel([bash("true"), "Never."]) as model:
        run = await start(model, max_turns=1)
        with pytest.raises(sdk.ResultError) as raised:
            await everything(run)
    assert (raised.value.subtype, raised.value.exit_code) == ("error_max_turns", 1)
    assert str(raised.value).count("exit code") == 1


@pytest.mark.slow
async def test_a_start_that_fails_or_is_cancelled_leaves_nothing(home, tmp_path):
    with ScriptedModel([bash("sleep 60")]) as model:
        with pytest.raises(InvalidArgument, match=r"settings.* is on the host"):
            await start(model, settings=str(tmp_path))
        starting = asyncio.create_task(start(model))
        while not list(home.glob("claude-runs-1/*/runner.log")):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        starting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await starting
    assert (Sandbox.list(), RunFiles.all()) == ([], [])


@pytest.mark.parametrize(
    "options",
    [
        {"hooks": {"PreToolUse": [sdk.HookMatcher(hooks=[print])]}},
        {"can_use_tool": print},
        {"mcp_servers": {"mine": sdk.create_sdk_mcp_server("mine")}},
        {"session_store": sdk.InMemorySessionStore()},
        {"stderr": print},
    ],
    ids=lambda options: next(iter(options)),
)
async def test_code_of_the_callers_is_refused_before_anything_starts(options):
    with pytest.raises(
        Unsupported, match=f"options.{next(iter(options))} has code that runs in this program"
    ):
        await sandlot_claude.start(prompt="Go.", options=ClaudeAgentOptions(**options), api_key=KEY)
    assert (Sandbox.list(), RunFiles.all()) == ([], [])


async def test_mistakes(box):
    with pytest.raises(Unsupported, match=r"is not kept.*keep=True"):
        await sandlot_claude.start(prompt="Go.", sandbox=box, api_key=KEY)
    with pytest.raises(InvalidArgument, match="prompt must be a string"):
        await sandlot_claude.start(prompt=["Go."], api_key=KEY)
    with pytest.raises(NotFound, match="no run"):
        await everything("run-0123456789ab")
    with pytest.raises(InvalidArgument, match="not a run's id"):
        await everything("../records")


async def test_half_a_line_is_not_a_message_and_old_runs_are_deleted():
    files = RunFiles.create()
    files.write("run", {"box": "gone", "started": 0})
    line = json.dumps({"type": "system", "subtype": "init"}).encode() + b"\n"
    with files.open_as_runner() as messages:
        reading = asyncio.create_task(everything(files.id))
        for part in (line[:9], line[9:], line[:9]):
            messages.write(part)
            messages.flush()
            await asyncio.sleep(0.1)
        files.write("end", {"state": "stopped"})
        os.utime(files.folder, (0, 0))
        RunFiles.create()
    assert [each.subtype for each in await reading] == ["init"]
    RunFiles.create()
    assert Run.list() == []
