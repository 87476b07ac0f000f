"""Scripted agents of the OpenAI Agents SDK, and what they must be able to do on any provider."""

import asyncio
import base64
import io
import re
import urllib.request
from pathlib import Path

import pytest
from agents import RunConfig, Runner, set_tracing_disabled
from agents.items import ToolCallOutputItem
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.entries import Dir, File, LocalDir
from agents.sandbox.errors import WorkspaceArchiveReadError, WorkspaceArchiveWriteError
from agents.sandbox.manifest import Environment
from agents.sandbox.snapshot import LocalSnapshotSpec, NoopSnapshotSpec
from agents.sandbox.types import Group, Permissions, User
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseCustomToolCall

from sandlot import Sandbox
from sandlot_openai_agents import SandlotSandboxClient, SandlotSandboxClientOptions
from support.paths import ROOT

# By default the SDK sends traces to OpenAI.
set_tracing_disabled(True)

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
FIX = """*** Begin Patch
*** Update File: project/stats.py
@@
     middle = len(ordered) // 2
+    if len(ordered) % 2 == 0:
+        return (ordered[middle - 1] + ordered[middle]) / 2
     return ordered[middle]
*** Add File: project/notes/fix.md
+An even count has two middles.
*** End Patch"""


def run(cmd, **more):
    return "exec_command", {"cmd": cmd, **more}


def type_in(chars):
    """Types into the last command that was still running."""

    def respond(call):
        number = re.findall(r"session ID (\d+)", str(call.input))[-1]
        arguments = {"session_id": int(number), "chars": chars, "yield_time_ms": 30_000}
        return [function_call("write_stdin", arguments, call_id=f"typed-{len(call.input)}")]

    return ModelStep.respond(respond)


def script(*calls, first=0):
    steps = []
    for number, call in enumerate(calls, first):
        match call:
            case ("apply_patch", patch):
                fields = {"name": "apply_patch", "input": patch, "call_id": str(number)}
                steps.append([ResponseCustomToolCall(type="custom_tool_call", **fields)])
            case (name, arguments):
                steps.append([function_call(name, arguments, call_id=str(number))])
            case _:
                steps.append(call)
    return ScriptedModel([*steps, [assistant_message("Done.")]])


def config(client, **more):
    # The default would save snapshots in the home folder.
    return RunConfig(sandbox=SandboxRunConfig(client=client, **{"snapshot": NoopSnapshotSpec()} | more))


def outputs(result):
    return [item.output for item in result.new_items if isinstance(item, ToolCallOutputItem)]


async def act(client, *calls, **agent_args):
    agent = SandboxAgent(name="coder", model=script(*calls), **agent_args)
    return outputs(await Runner.run(agent, "Go.", run_config=config(client), max_turns=30))


async def sh(session, command, **more):
    result = await session.exec(command, **more)
    assert result.ok(), result.stderr
    return result.stdout.decode()


@pytest.mark.usefixtures("kept_state")
class Scenarios:
    def client(self, **more):
        return SandlotSandboxClient(approximate_users=True, **more)

    async def test_an_agent_with_the_default_capabilities_fixes_a_failing_test(self, monkeypatch):
        monkeypatch.chdir(ROOT / "examples")
        manifest = Manifest(
            entries={"project": LocalDir(src=Path("broken_project")), "plot.png": File(content=PNG)},
            environment=Environment(value={"GREETING": "hello"}),
        )
        test = run("python3 -B -m unittest", workdir="project")
        ask = run("test -t 0 && read name && echo $GREETING $name", tty=True, yield_time_ms=0)
        look = "view_image", {"path": "plot.png"}
        calls = test, ("apply_patch", FIX), test, run("cat project/notes/*"), ask, type_in("you\n"), look
        before, _, after, note, _, typed, image = await act(self.client(), *calls, default_manifest=manifest)
        assert "exited with code 1" in before and "FAILED (failures=1)" in before
        assert "exited with code 0" in after and "Ran 2 tests" in after and "two middles" in note
        assert "hello you" in typed and "exited with code 0" in typed
        assert image.image_url == f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
        assert Sandbox.list() == []

    async def test_a_snapshot_restores_the_workspace_in_a_new_box(self, tmp_path):
        await self.check_a_snapshot(self.client(), tmp_path)

    async def check_a_snapshot(self, client, tmp_path):
        entries = {"old.txt": File(content=b"old"), "t[m]p": Dir(ephemeral=True), "tmp": Dir()}
        manifest = Manifest(root="/srv/my work", entries=entries)
        listing = "find . -exec stat -c '%N %a %F' {} + | sort; cat twin tmp/*"
        async with await client.create(
            manifest=manifest, snapshot=LocalSnapshotSpec(base_path=tmp_path)
        ) as first:
            await sh(
                first, "rm old.txt; echo a > run; chmod 750 run; ln run twin; ln -s /bin/sh out; mkdir empty"
            )
            await sh(first, r"""echo b > tmp/'c:\d'; touch "$(printf 'x\377\ny')" -- -z""")
            before = (await first.exec(listing)).stdout
            await sh(first, "mkfifo fifo; touch 't[m]p/dropped'")
        await client.delete(first)
        state = client.deserialize_session_state(client.serialize_session_state(first.state))
        async with await client.resume(state) as second:
            assert second.state.sandbox_id != first.state.sandbox_id
            assert (await second.exec(listing)).stdout == before
        await client.delete(second)
        assert Sandbox.list() == []

    async def test_a_state_from_before_the_start_gets_its_manifest_once(self):
        client, manifest = self.client(), Manifest(entries={"a": File(content=b"manifest\n")})
        unstarted = await client.create(manifest=manifest)
        saved = client.serialize_session_state(unstarted.state)
        await unstarted.shutdown()
        for expected in ("manifest\n", "manifest\nwork\n"):
            async with await client.resume(client.deserialize_session_state(saved)) as session:
                assert await sh(session, "cat a; echo work >> a") == expected
        await client.delete(session)

    async def test_users_and_permissions(self, tmp_path):
        ann, private = User(name="ann"), Permissions(owner=7, group=0, other=0)
        staff = Group(name="writers", users=[ann])
        entries = {
            "private.txt": File(content=b"hidden", permissions=private),
            "shared": Dir(group=staff, permissions=Permissions(owner=7, group=7, other=0)),
        }
        client, manifest = self.client(), Manifest(entries=entries, groups=[staff], users=[User(name="bob")])
        async with await client.create(
            manifest=manifest, snapshot=LocalSnapshotSpec(base_path=tmp_path)
        ) as first:
            await first.write(Path("shared/a.txt"), io.BytesIO(b"a"), user=ann)
        await client.delete(first)
        async with await client.resume(first.state) as session:
            assert await sh(session, "whoami; stat -c %U shared/a.txt", user=ann) == "ann\nann\n"
            if client.get_sandbox(session).info.users == "enforced":
                with pytest.raises(WorkspaceArchiveReadError, match="Permission denied"):
                    await session.read(Path("private.txt"), user=ann)
                with pytest.raises(WorkspaceArchiveWriteError, match="Permission denied"):
                    await session.write(Path("shared/b.txt"), io.BytesIO(b"b"), user="bob")
        assert "\nann\n" in (await act(client, run("whoami"), run_as="ann"))[0]

    async def test_an_exposed_port(self):
        options = SandlotSandboxClientOptions(exposed_ports=(8000,))
        manifest = Manifest(entries={"a.txt": File(content=b"served")})
        async with await self.client().create(manifest=manifest, options=options) as session:
            await session.pty_exec_start("python3 -m http.server 8000 --bind 127.0.0.1", yield_time_s=0)
            connect = """python3 -c 'import socket; socket.create_connection(("127.0.0.1", 8000))'"""
            await sh(session, f"until {connect}; do sleep .1; done", timeout=60)
            endpoint = await session.resolve_exposed_port(8000)
            fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
            with await asyncio.to_thread(fetch, endpoint.url_for("http") + "a.txt") as response:
                assert response.read() == b"served"
            assert endpoint.url_for("ws").startswith("ws://") and endpoint.path not in repr(endpoint)
