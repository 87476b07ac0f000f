"""Tool calls that the host serves."""

import asyncio

import pytest

from sandlot import Sandbox, SandboxGone, Secret, run_sync, state_folder
from sandlot.tools import TOOLS, record_call
from sandlot.tools.editor import EDITOR
from sandlot.tools.shell import Shell
from sandlot_testing.conformance._base import eventually
from support.kept import elsewhere

TOOL = {tool.name: tool for tool in TOOLS}
KEY = "dummy-0123456789-abcdefghij"


def calls(audit):
    return [(e.detail["name"], e.detail["arguments"], e.detail["error"]) for e in audit.of("tool")]


@pytest.mark.parametrize("attached", [False, True], ids=["own", "attached"])
async def test_each_call_is_one_event_that_stands_for_its_operations(sandlot_create, attached):
    box = sandlot_create("bubblewrap", secrets=[Secret("KEY", KEY, hosts=["api.test"])], audit="processes")
    with Sandbox.attach(box.id) if attached else box as handle:
        await TOOL["write_file"].call(handle, {"path": "a", "content": "CONTENT\0"})
        await TOOL["edit_file"].call(handle, {"path": "b", "old": "CONTENT", "new": ""})
        await EDITOR.call(handle, {"command": "view", "path": "."})
        await TOOL["run"].call(handle, {"command": f"echo {KEY}; exit 3"})
        await TOOL["run"].call(handle, {"script": "ls"})
        await TOOL["python"].call(handle, {"code": "1 / 0"})
        await Shell(handle).call({"command": "cd /; echo 'a b'"})

    audit = box.audit()
    missing, wrong = calls(audit)[1][2], calls(audit)[4][2]
    assert "No such file" in missing and wrong.startswith("Wrong arguments")
    assert calls(audit) == [
        ("write_file", {"path": "a", "content": "[8 characters]"}, None),
        ("edit_file", {"path": "b", "old": "[7 characters]", "new": "[0 characters]"}, missing),
        ("str_replace_based_edit_tool", {"command": "view", "path": "."}, None),
        ("run", {"command": "echo [secret KEY]; exit 3"}, "Exit code 3"),
        ("run", {"script": "ls"}, wrong),
        ("python", {"code": "1 / 0"}, "ZeroDivisionError: division by zero"),
        ("bash", {"command": "cd /; echo 'a b'"}, None),
    ]
    ids = [event.detail["id"] for event in audit.of("tool")]
    assert [(event.detail["command"], event.detail["call"]) for event in audit.of("command")] == [
        ("echo [secret KEY]; exit 3", ids[3]),
        ("cd /; echo 'a b'", ids[6]),
    ]
    summary = audit.summary()
    assert "Tool calls: 7, of which 4 failed" in summary
    assert (summary.count("cd /;"), "ommands:" in summary, "_sandlot" in summary) == (1, False, False)
    stored = "".join(path.read_text() for path in (state_folder("audit") / box.id).iterdir())
    assert not [word for word in ("CONTENT", KEY, "# box.python") if word in stored]


def test_a_tool_of_your_own_does_not_hide_the_commands_that_it_runs(box):
    with record_call(box, "test", {"suite": ("a", box)}, id="one") as call:
        box.run("echo first")
        call.error = "Try again."
    with pytest.raises(KeyError), record_call(box, "test", {}, id="one"):
        run_sync(TOOL["run"].call(box, {"command": "echo second"}))
        raise KeyError("x")
    assert calls(box.audit()) == [("test", {"suite": ["a", str(box)]}, "'x'")]
    summary = box.audit().summary()
    assert "Other commands: 2" in summary and "echo first" in summary


def test_other_arguments_cannot_push_the_command_out_of_the_log(box):
    command = "echo " + "x" * 1000
    with record_call(box, "Bash", {str(number): "y" * 5000 for number in range(200)} | {"command": command}):
        pass
    assert box.audit().of("tool")[0].detail["arguments"]["command"] == command


async def test_a_call_that_is_cancelled_says_so(box):
    running = asyncio.create_task(TOOL["run"].call(box, {"command": "touch begun; sleep 60"}))
    await box.aio.run("until [ -e begun ]; do sleep 0.01; done")
    assert [e.detail["reason"] for e in (await box.aio.audit()).of("tool")] == ["running"]
    running.cancel()
    await asyncio.wait([running])
    box.close()
    with pytest.raises(SandboxGone):
        await TOOL["run"].call(box, {"command": "true"})
    assert [(e.detail["ok"], e.detail["reason"]) for e in box.audit().of("tool")] == [(False, "cancelled")]


def test_a_call_and_a_push_end_with_their_killed_caller(box, tmp_path):
    (tmp_path / "pushed").write_text("a")
    program = """
        import os
        from sandlot.tools import record_call
        from sandlot.transfer import transfers

        transfers.run_transfer = lambda *_: os.kill(os.getpid(), 9)
        box = Sandbox.attach(args[0])
        with record_call(box, "first", {}):
            pass
        with record_call(box, "second", {}):
            box.run("true")
            box.push(args[1])
    """
    with elsewhere(program, box.id, tmp_path, wait=False) as caller:
        assert caller.wait() == -9
    assert eventually(lambda: box.audit().of("transfer")[0].detail.get("error"))
    assert [event.detail["reason"] for event in box.audit().of("tool")] == ["finished", "cancelled"]
    box.run("touch by-the-agent")
    assert "created /workspace/by-the-agent" in box.audit().summary()
