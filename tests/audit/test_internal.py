"""`sandlot.internal` keeps an integration's own work apart from the agent's."""

import asyncio

import pytest

from sandlot import InvalidArgument, Sandbox, internal, state_folder


@pytest.mark.parametrize("attached", [False, True], ids=["own", "attached"])
def test_internal_work_is_logged_by_its_purpose_and_without_its_text(sandlot_create, attached):
    box = sandlot_create("bubblewrap")
    with Sandbox.attach(box.id) if attached else box as handle:
        with internal("look around"):
            handle.run("echo a-prompt; exit 3")
            handle.files.write("settings", "{}")
            handle.python("print('a-prompt')")
            process = handle.spawn("cat # a-prompt")
        process.write("a-prompt")
        process.close_stdin()
        process.wait()
        handle.run("echo mine")

    audit = box.audit()
    assert [event.detail["command"] for event in audit.of("command", "python")] == ["echo mine"]
    assert [(e.detail["op"], e.detail.get("exit_code")) for e in audit.of("internal")] == [
        ("command", 3),
        ("write", None),
        ("python", None),
        ("command", None),
        ("command", 0),
    ]
    assert {event.detail["purpose"] for event in audit.of("internal")} == {
        "look around",
        "run the Python interpreter",
    }
    assert "a-prompt" not in "".join(path.read_text() for path in (state_folder("audit") / box.id).iterdir())


async def test_it_covers_neither_other_tasks_nor_what_outlives_the_block(sandlot_create):
    box, ended = sandlot_create("bubblewrap").aio, asyncio.Event()

    async def later():
        await ended.wait()
        await box.run("echo later")

    beside = asyncio.create_task(box.run("echo beside"))
    with internal("probe"):
        inheriting = asyncio.create_task(later())
        await box.run("curl -s http://refused.test/")
        await beside
    ended.set()
    await inheriting

    audit = await box.audit()
    assert [event.detail["command"] for event in audit.of("command")] == ["echo beside", "echo later"]
    assert [event.detail["host"] for event in audit.of("network")] == ["refused.test"]


def test_a_purpose_is_text():
    with pytest.raises(InvalidArgument, match="purpose"):
        internal(None)
