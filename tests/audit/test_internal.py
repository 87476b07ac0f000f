"""`sandlot.internal` keeps an integration's own work apart from the agent's."""

import asyncio
import subprocess

import pytest

from sandlot import InvalidArgument, Sandbox, internal, state_folder
from sandlot_testing.conformance._base import eventually
from support.kept import state_of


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
        # While the interpreter runs. As the box ends, its exit may or may not be seen.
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


def test_among_programs_its_own_are_marked_and_what_an_agents_cli_starts_is_not(
    sandlot_create, tmp_path, git_home
):
    (tmp_path / "project").mkdir()
    subprocess.run(
        "git init -q; git commit -q --allow-empty -m a", shell=True, cwd=tmp_path / "project", check=True
    )
    box = sandlot_create("bubblewrap", audit="processes")
    box.push(tmp_path / "project", git=True)
    cli = ["sh", "-c", "touch by-the-agent; : a-prompt"]
    with internal("run a CLI"):
        box.run(cli)
    assert "a-prompt" not in box.audit().to_json()
    box.run(cli)

    programs = [(event.detail["argv"], event.detail.get("during")) for event in box.audit().of("process")]
    assert "git" in [argv[0] for argv, _ in programs]
    touch = ["touch", "by-the-agent"]
    assert [argv for argv, during in programs if during != "internal"] == [touch, cli, touch]


@pytest.mark.slow
@pytest.mark.usefixtures("kept_state")
def test_what_the_keeper_runs_for_itself_is_marked_too():
    with Sandbox.create(keep=True, audit="processes", idle_timeout=0.5, env={"PATH": "~/bin:$PATH"}) as box:
        box.run(["true"])
        box.processes()
    assert eventually(lambda: state_of(box) == "stopped", 60)
    programs = [(event.detail["argv"], event.detail.get("during")) for event in box.audit().of("process")]
    assert "cat" in [argv[0] for argv, _ in programs]
    assert [argv for argv, during in programs if during != "internal"] == [["true"]]


def test_a_purpose_is_text():
    with pytest.raises(InvalidArgument, match="purpose"):
        internal(None)
