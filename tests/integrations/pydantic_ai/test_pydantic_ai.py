import asyncio
import gc
import os
import subprocess
import sys

import anyio
import pytest
from pydantic_ai import Agent, RunContext, UserError
from pydantic_ai import workspaces as protocols
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models.test import TestModel as CallsEveryTool
from pydantic_ai.workspaces import (
    Workspace,
    WorkspaceOutputLimitError,
    WorkspaceReadOnlyError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)

from sandlot import InvalidArgument, Sandbox, Secret
from sandlot_pydantic_ai import SandlotWorkspace, SandlotWorkspaceBackend
from sandlot_testing.conformance._base import eventually
from support.paths import ROOT
from support.pydantic_agents import check_fixing_a_test, obedient

pytestmark = pytest.mark.usefixtures("kept_state")


def states():
    return [record.state for record in Sandbox.list()]


async def test_an_agent_fixes_a_failing_test():
    await check_fixing_a_test()


def test_the_backend_has_every_optional_protocol():
    optional = [name for name in protocols.__all__ if name.startswith("Supports")]
    backend = SandlotWorkspaceBackend()
    assert [name for name in optional if not isinstance(backend, getattr(protocols, name))] == []


async def test_a_run_that_does_not_use_its_workspace_makes_no_box():
    workspaces = SandlotWorkspace()
    result = await obedient(workspaces).run("nothing")
    assert result.workspace.ref is None and states() == []
    await workspaces.destroy(result.workspace.ref)


@pytest.mark.slow
async def test_another_process_continues_from_the_messages():
    secret = Secret("KEY", "a-dummy-s3cr3t", ["api.test"])
    first = await obedient(SandlotWorkspace(secrets=[secret])).run("echo kept | tee a.txt /tmp/b.txt")
    assert states() == ["stopped"] and b"s3cr3t" not in first.all_messages_json()
    program = """if True:
        import sys
        from pydantic_ai.messages import ModelMessagesTypeAdapter
        from sandlot import Secret
        from support.pydantic_agents import SandlotWorkspace, obedient
        history = ModelMessagesTypeAdapter.validate_json(sys.stdin.read())
        agent = obedient(SandlotWorkspace(secrets=[Secret("KEY", "a-rotated-s3cr3t", ["api.test"])]))
        print(agent.run_sync("cat a.txt /tmp/b.txt", message_history=history).output, end="")
    """
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    command = [sys.executable, "-c", program]
    printed = await asyncio.to_thread(
        subprocess.check_output, command, input=first.all_messages_json(), env=env
    )
    assert printed == b"kept\nkept\n" and states() == ["stopped"]


async def test_each_conversation_has_its_own_box():
    agent = obedient(SandlotWorkspace())
    runs = await asyncio.gather(agent.run("touch a; ls"), agent.run("touch b; ls"))
    assert [run.output for run in runs] == ["a\n", "b\n"] and states() == ["stopped"] * 2


async def test_a_background_job_outlives_the_run():
    agent = obedient(SandlotWorkspace())
    first = await agent.run("sleep 600 >/dev/null 2>&1 &")
    assert states() == ["running"]
    assert (await agent.run("pgrep -c sleep", message_history=first.all_messages())).output == "1\n"


async def test_reading_the_workspace_after_the_run_does_not_keep_the_box_running():
    result = await obedient(SandlotWorkspace(idle_timeout=0.2)).run("echo kept > a")
    assert await result.workspace.read_text("a") == "kept\n"
    assert await asyncio.to_thread(eventually, lambda: states() == ["stopped"])
    async with await result.workspace.backend.get_sandbox():
        pass
    assert await result.workspace.exists("a")
    assert await asyncio.to_thread(eventually, lambda: states() == ["stopped"])


async def test_a_run_that_ends_leaves_the_box_to_another_run_of_the_conversation():
    workspaces = SandlotWorkspace()
    history = (await obedient(workspaces).run("true")).all_messages()

    async def overlap(ctx: RunContext):
        await ctx.workspace.write_text("a", "shared")
        return (await obedient(workspaces).run("cat a", message_history=history)).output, states()

    agent = Agent(CallsEveryTool(), capabilities=[workspaces], tools=[overlap])
    result = await agent.run("Go.", workspace=(await workspaces.refs())[0])
    assert '["shared",["running"]]' in result.output and states() == ["stopped"]


async def test_the_box_stops_when_a_run_fails_or_is_cancelled():
    workspaces, started = SandlotWorkspace(), asyncio.Event()

    async def fail(ctx: RunContext):
        await ctx.workspace.write_text("a.txt", "kept")
        raise KeyError("the tool's own")

    async def hang(ctx: RunContext):
        await ctx.workspace.write_text("a.txt", "kept")
        started.set()
        await ctx.workspace.run(["sleep", "600"])

    with pytest.raises(KeyError, match="the tool's own"):
        await Agent(CallsEveryTool(), capabilities=[workspaces], tools=[fail]).run("Go.")
    running = asyncio.create_task(Agent(CallsEveryTool(), capabilities=[workspaces], tools=[hang]).run("Go."))
    await started.wait()
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert await asyncio.to_thread(eventually, lambda: states() == ["stopped"] * 2)
    for ref in await workspaces.refs():
        assert await workspaces.backend(ref).read_bytes("/workspace/a.txt") == b"kept"


async def test_the_box_stops_after_other_capabilities_have_cleaned_up():
    class Tidy(AbstractCapability):
        async def wrap_run(self, ctx, *, handler):
            result = await handler()
            await ctx.workspace.remove("a")
            return result

    await obedient(Tidy(), SandlotWorkspace()).run("touch a")
    assert states() == ["stopped"]


async def test_a_box_that_is_not_kept_lasts_between_runs():
    workspaces = SandlotWorkspace(keep=False)
    history = (await obedient(workspaces).run("echo kept > a")).all_messages()
    gc.collect()
    result = await obedient(workspaces).run("cat a", message_history=history)
    await workspaces.destroy(result.workspace.ref)
    assert result.output == "kept\n" and states() == []


async def test_a_sub_agent_leaves_its_parents_box_running():
    workspaces = SandlotWorkspace()

    async def delegate(ctx: RunContext):
        await obedient(workspaces).run("touch a", workspace=ctx.workspace)
        return states()

    result = await Agent(CallsEveryTool(), capabilities=[workspaces], tools=[delegate]).run("Go.")
    assert "running" in result.output and states() == ["stopped"]


@pytest.mark.parametrize("delay", [0.01, 0.1, 0.25, 0.4])
async def test_a_cancelled_first_call_leaves_no_box_that_has_no_ref(delay):
    backend = SandlotWorkspaceBackend()
    with anyio.move_on_after(delay):
        await backend.run(["sleep", "600"])
    assert [record.id for record in Sandbox.list()] == ([backend.ref.id] if backend.ref else [])


async def test_a_ref_opens_only_a_box_of_its_namespace(box):
    theirs = SandlotWorkspaceBackend(namespace="another")
    await theirs.working_dir()
    workspaces = SandlotWorkspace()
    for ref in (theirs.ref, *(WorkspaceRef(provider="sandlot", id=key) for key in (box.id, "", "../x"))):
        with pytest.raises(WorkspaceUnavailableError, match="no box"):
            await obedient(workspaces).run("true", workspace=ref)
        await workspaces.destroy(ref)
    assert states() == ["running"] * 2


async def test_a_box_that_has_only_stopped_starts_again():
    backend = SandlotWorkspaceBackend()
    await backend.write_bytes("/workspace/a.txt", b"kept")
    await (await backend.get_sandbox()).stop()
    assert await backend.read_bytes("/workspace/a.txt") == b"kept"
    await backend.destroy()
    with pytest.raises(WorkspaceUnavailableError):
        await backend.working_dir()
    assert states() == []


async def test_a_box_of_the_users(box):
    agent = obedient(SandlotWorkspace(box))
    result = await agent.run("echo mine > a.txt")
    assert box.files.read_text("a.txt") == "mine\n" and result.workspace.ref.id == box.id
    assert (await agent.run("cat a.txt", message_history=result.all_messages())).output == "mine\n"
    with pytest.raises(UserError):
        await agent.run("true", workspace=WorkspaceRef(provider="sandlot", id="another"))
    box.close()
    with pytest.raises(WorkspaceUnavailableError):
        await agent.run("true")


async def test_read_only_and_authority(box):
    workspaces = SandlotWorkspace(box, read_only=True, authority={"vendor": "none"})
    workspace = (await obedient(workspaces).run("nothing")).workspace
    with pytest.raises(WorkspaceReadOnlyError):
        await workspace.write_text("a.txt", "")
    assert [await workspace.authority_of(path) for path in ("vendor/a", "a")] == ["none", "operator"]


async def test_an_agent_spec():
    spec = {"model": "test", "capabilities": [{"SandlotWorkspace": {"env": {"A": "s3cr3t"}}}]}
    agent = Agent.from_spec(spec, custom_capability_types=[SandlotWorkspace])
    workspace = (await agent.run("Go.")).workspace
    assert (await workspace.run(["printenv", "A"])).stdout == "s3cr3t\n"
    assert "s3cr3t" not in repr(agent.root_capability)


async def test_a_later_capability_replaces_an_earlier_one_whole():
    agent = obedient(SandlotWorkspace(env={"A": "first"}), SandlotWorkspace(env={"B": "second"}))
    assert (await agent.run("echo $A$B")).output == "second\n"


async def test_output_is_whole_or_an_error(box):
    backend = SandlotWorkspaceBackend(box)
    assert (await backend.run(f"yes | head -c {10 * 2**20}", shell=True)).stdout == "y\n" * 5 * 2**20
    with pytest.raises(WorkspaceOutputLimitError) as caught:
        await backend.run("echo start; yes | head -c 50M; sleep 600", shell=True)
    assert caught.value.stdout.startswith("start\ny\n") and not box.processes()
    with pytest.raises(WorkspaceTimeoutError) as caught:
        await backend.run("echo so far; sleep 600", shell=True, timeout=1)
    assert caught.value.stdout == "so far\n"


async def test_a_failure_says_what_the_network_refused(box):
    result = await SandlotWorkspaceBackend(box).run(["curl", "-fsS", "https://api.test"])
    assert result.exit_code and "\n[" in result.stderr and "network" in result.stderr


async def test_symlinks(box):
    box.run("ln -s nowhere broken; ln -s / top; ln -s /workspace self").check()
    workspace = Workspace(SandlotWorkspaceBackend(box))
    assert not await workspace.exists("broken")
    with pytest.raises(FileNotFoundError):
        await workspace.stat("broken")
    with pytest.raises(ValueError, match="working folder"):
        await workspace.remove("top/workspace")
    await workspace.remove("self")
    assert [entry.name for entry in await workspace.list_dir(".")] == ["broken", "top"]


async def test_a_box_that_cannot_be_made_is_not_the_models_mistake(tmp_path):
    for arguments in ({"push": tmp_path / "missing"}, {"user": "no such user"}, {"setup": "exit 3"}):
        with pytest.raises(WorkspaceUnavailableError):
            await SandlotWorkspaceBackend(**arguments).working_dir()
    assert states() == []


def test_bad_arguments(box):
    with pytest.raises(InvalidArgument, match="packages"):
        SandlotWorkspace(pakages=["a"])
    with pytest.raises(InvalidArgument, match="not a size"):
        SandlotWorkspace(memory="lots")
    with pytest.raises(InvalidArgument, match="namespace"):
        SandlotWorkspace(namespace=None)
    with pytest.raises(InvalidArgument, match="must be a Sandbox"):
        SandlotWorkspace("docker")
    with pytest.raises(InvalidArgument, match="image is for a new box"):
        SandlotWorkspace(box, image="python")
    with pytest.raises(InvalidArgument, match="not the ref of a sandlot"):
        SandlotWorkspaceBackend(ref=WorkspaceRef(provider="local", id="/"))
    with pytest.raises(InvalidArgument, match="another box"):
        SandlotWorkspaceBackend(box, ref=WorkspaceRef(provider="sandlot", id="another"))
