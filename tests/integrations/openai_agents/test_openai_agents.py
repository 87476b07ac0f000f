import asyncio
import dataclasses
import functools
import gzip
import hashlib
import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from agents import Runner, function_tool
from agents.sandbox import Manifest, MemoryGenerateConfig, SandboxAgent, SandboxPathGrant, errors
from agents.sandbox.capabilities import Filesystem, LocalDirLazySkillSource, Memory, Shell, Skills
from agents.sandbox.entries import (
    Dir,
    File,
    GitRepo,
    InContainerMountStrategy,
    LocalDir,
    LocalFile,
    RcloneMountPattern,
    S3Mount,
)
from agents.sandbox.manifest import Environment, EnvValue
from agents.sandbox.materialization import MaterializedFile
from agents.sandbox.session import BaseSandboxClientOptions, SandboxSessionState
from agents.sandbox.snapshot import LocalSnapshotSpec
from agents.sandbox.types import Permissions, User
from agents.testing import ModelStep, ScriptedModel, assistant_message
from pydantic import ValidationError

from sandlot import AsyncSandbox, Conflict, InvalidArgument, Sandbox, Secret, Unsupported
from sandlot_openai_agents import (
    SandlotSandboxClient,
    SandlotSandboxClientOptions,
    SandlotSandboxSession,
    _archive,
)
from support import git_repositories
from support.paths import ROOT
from support.sandbox_agents import Scenarios, act, config, outputs, run, script, sh

pytestmark = pytest.mark.usefixtures("kept_state")


class TestBubblewrap(Scenarios):
    pass


@pytest.fixture
async def session(box):
    async with await SandlotSandboxClient(box).create() as session:
        yield session


def states():
    return [record.state for record in Sandbox.list()]


def tar_of(*members):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name, link in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = (tarfile.SYMTYPE, link) if link else (tarfile.REGTYPE, "")
            archive.addfile(member)
    return io.BytesIO(data.getvalue())


@pytest.mark.slow
def test_a_run_that_waits_for_approval_resumes_in_another_process(tmp_path):
    @function_tool(needs_approval=True)
    def ship() -> str:
        return "shipped"

    client = SandlotSandboxClient(secrets=[Secret("KEY", "a-s3cr3t", ["api.test"])], env={"A": "b-s3cr3t"})
    agent = SandboxAgent(name="coder", model=script(run("echo kept > a.txt"), ("ship", {})), tools=[ship])
    run_config = config(client, snapshot=LocalSnapshotSpec(base_path=tmp_path))
    saved = asyncio.run(Runner.run(agent, "Go.", run_config=run_config)).to_state().to_string()
    assert "s3cr3t" not in saved and states() == []
    program = """if True:
        import asyncio, sys
        from agents import RunState, function_tool
        from support.sandbox_agents import *
        ship = function_tool(lambda: "shipped", name_override="ship", needs_approval=True)
        agent = SandboxAgent(name="coder", model=script(run("cat a.txt"), first=9), tools=[ship])
        async def main():
            state = await RunState.from_string(agent, sys.stdin.read())
            state.approve(*state.get_interruptions())
            print(*outputs(await Runner.run(agent, state, run_config=config(SandlotSandboxClient())))[-2:])
        asyncio.run(main())
    """
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    printed = subprocess.check_output([sys.executable, "-c", program], input=saved, text=True, env=env)
    assert printed.startswith("shipped") and "Output:\nkept" in printed and states() == []


async def test_a_closed_session_resumes_in_its_stopped_box():
    client = SandlotSandboxClient()
    async with await client.create(manifest=Manifest(entries={"a": File(content=b"old")})) as first:
        await sh(first, "echo new | tee a /etc/b")
    assert states() == ["stopped"] and not await first.running()
    state = SandboxSessionState.parse(json.loads(json.dumps(client.serialize_session_state(first.state))))
    with pytest.raises(Conflict, match="files are still in"):
        await SandlotSandboxClient(min_isolation="namespace").resume(state)
    async with await client.resume(state) as second:
        assert await sh(second, "cat a /etc/b") == "new\nnew\n"
    async with second:
        assert await sh(second, "cat a") == "new\n"
    await client.delete(second)
    await client.delete(second)
    assert states() == []


async def test_a_state_opens_only_the_box_of_its_session(box):
    client = SandlotSandboxClient()
    async with await client.create() as first, await client.create() as other:
        for box_id in (box.id, other.state.sandbox_id):
            changed = await client.resume(first.state.model_copy(update={"sandbox_id": box_id}))
            assert changed.state.sandbox_id != box_id
            await client.delete(changed)
        assert states() == ["running"] * 3


async def test_work_since_the_last_snapshot_survives_in_a_box_that_still_exists(tmp_path):
    client = SandlotSandboxClient()
    async with await client.create(snapshot=LocalSnapshotSpec(base_path=tmp_path)) as first:
        await sh(first, "touch saved")
    # As a resumed run does whose program is then killed.
    with Sandbox.attach(first.state.sandbox_id) as box:
        box.run("touch later").check()
    async with await client.resume(first.state) as second:
        assert await sh(second, "ls") == "later\nsaved\n"


async def test_a_snapshot_replaces_all_but_the_mounts_of_a_new_box(tmp_path):
    setup = r"""ln -s /etc out; touch "$(printf 'x\377\ny')" in/old"""
    client = SandlotSandboxClient(mounts={"/workspace/in/data": ROOT / "examples"})
    async with await client.create(snapshot=LocalSnapshotSpec(base_path=tmp_path)) as first:
        await sh(first, "touch saved")
    await client.delete(first)
    second = await client.resume(first.state)
    (await client.get_sandbox(second).run(setup)).check()
    async with second:
        assert await sh(second, "ls . in in/data/broken_project/stats.py | xargs") == (
            "in/data/broken_project/stats.py .: in saved in: data\n"
        )


async def test_a_snapshot_replaces_no_file_that_only_the_users_box_has(sandlot_create, box, tmp_path):
    create = functools.partial(sandlot_create, "bubblewrap", push=ROOT / "examples/broken_project")
    snapshot = LocalSnapshotSpec(base_path=tmp_path)
    async with await SandlotSandboxClient(create()).create(snapshot=snapshot) as first:
        await sh(first, "touch theirs")
    pushed = create()
    for own in (box, pushed):
        own.files.write("mine", "")
        with pytest.raises(Conflict, match="would replace"):
            await (await SandlotSandboxClient(own).resume(first.state.model_copy())).start()
        own.files.remove("mine")
        async with await SandlotSandboxClient(own).resume(first.state.model_copy()):
            assert own.files.exists("theirs")
    assert pushed.diff().added == ["theirs"]


async def test_resuming_without_the_box_or_a_snapshot_is_logged(caplog):
    client = SandlotSandboxClient(keep=False)
    async with await client.create() as first:
        pass
    async with await client.resume(first.state):
        assert "its earlier files are gone" in caplog.text


async def test_an_agent_works_in_the_working_folder_of_the_users_box(sandlot_create):
    client = SandlotSandboxClient(sandlot_create("bubblewrap", workdir="/app"))
    for manifest, root in ((Manifest(entries={"a": File(content=b"")}), "/app"), (Manifest(root="/b"), "/b")):
        assert (await act(client, run("pwd"), default_manifest=manifest))[0].endswith(f"\n{root}\n")


async def test_commands_run_after_the_agent_has_moved_its_workspace_away(session):
    await sh(session, "mv /workspace /tmp/moved")
    assert await sh(session, "pwd") == "/workspace\n"
    assert (await session.pty_exec_start("true")).exit_code == 0


async def test_a_box_that_stops_ends_its_commands_and_is_still_saved(tmp_path):
    client = SandlotSandboxClient()
    async with await client.create(snapshot=LocalSnapshotSpec(base_path=tmp_path)) as session:
        await sh(session, "touch work")
        started = await session.pty_exec_start("sleep 600", tty=True, yield_time_s=0)
        await client.get_sandbox(session).stop()
        ended = await session.pty_write_stdin(session_id=started.process_id, chars="a", yield_time_s=30)
        assert ended.exit_code == 137 and b"stopped" in ended.output
    with tarfile.open(next(tmp_path.glob("*.tar"))) as archive:
        assert "./work" in archive.getnames() and states() == ["stopped"]


# The SDK leaves its listing open when it refuses a symlink.
@pytest.mark.filterwarnings("ignore:unclosed scandir iterator:ResourceWarning")
async def test_a_local_dir_is_sent_in_one_transfer_under_the_sdks_rules(session, box, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    git_repositories.sh(
        tmp_path,
        "mkdir -p p/d; cd p; touch .env d/a go; echo '*' > .gitignore; chmod 700 d go; chmod 400 d/a",
    )
    session.state.manifest = Manifest(entries={"in": Dir(children={"p": LocalDir(src=Path("p"))})})
    with monkeypatch.context() as patch:
        patch.setattr(SandlotSandboxSession, "write", None)
        receipt = await session.apply_manifest()
    assert MaterializedFile(Path("/workspace/in/p/go"), hashlib.sha256().hexdigest()) in receipt.files
    modes = box.run("cd in/p; stat -c %a .env .gitignore d d/a go").stdout.split()
    assert modes == ["644", "644", "755", "644", "755"] and len(receipt.files) == 4
    box.run("touch in/p/mine; chmod 600 in/p/mine").check()
    await session.apply_manifest()
    assert box.run("stat -c %a in/p/mine").stdout == "600\n"
    (tmp_path / "p/link").symlink_to("go")
    for source in ("p", "../elsewhere"):
        session.state.manifest = Manifest(entries={"other": LocalDir(src=Path(source))})
        with pytest.raises(errors.LocalDirReadError):
            await session.apply_manifest()


async def test_skills_and_memory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    git_repositories.sh(
        tmp_path, "mkdir -p s/greet; cd s/greet; echo Run go. > SKILL.md; echo echo hi > go; chmod +x go"
    )
    source, client = LocalDir(src=Path("s")), SandlotSandboxClient(keep=False)
    lazy = Skills(lazy_from=LocalDirLazySkillSource(source=source))
    found = json.dumps({"rollout_slug": "a", "rollout_summary": "Greeted.", "raw_memory": "Say hi."})
    models = {
        "phase_one_model": ScriptedModel([[assistant_message(found)]]),
        "phase_two_model": script(run("cp memories/raw_memories.md memories/MEMORY.md")),
    }
    go = run(".agents/greet/go")
    for more, calls in (
        ([Skills(from_=source)], [go]),
        (
            [lazy, Memory(generate=MemoryGenerateConfig(**models))],
            [("load_skill", {"skill_name": "greet"}), go],
        ),
    ):
        capabilities = [Shell(), Filesystem(), *more]
        agent = SandboxAgent(
            name="coder", model=script(*calls), default_manifest=Manifest(), capabilities=capabilities
        )
        run_config = config(client, snapshot=LocalSnapshotSpec(base_path=tmp_path))
        assert outputs(await Runner.run(agent, "Go.", run_config=run_config))[-1].endswith("\nhi\n")
    with tarfile.open(max(tmp_path.glob("*.tar"), key=os.path.getsize)) as archive:
        assert b"Say hi." in archive.extractfile("./memories/MEMORY.md").read()


async def test_a_box_of_the_users_stays_open_and_keeps_their_changes(sandlot_create, tmp_path):
    box = sandlot_create("bubblewrap", push=ROOT / "examples/broken_project")
    client = SandlotSandboxClient(box, approximate_users=True)
    for _ in range(2):
        assert "stats.py" in (await act(client, run("ls"), run_as="ann"))[0]
    async with await client.create(snapshot=LocalSnapshotSpec(base_path=tmp_path)) as first:
        await sh(first, "touch theirs")
    await client.delete(first)
    box.files.write("mine", "")
    async with await client.resume(first.state):
        assert box.diff().added == ["mine", "theirs"]


async def test_no_box_is_left_after_an_error_or_a_cancellation():
    client = SandlotSandboxClient()
    with pytest.raises(KeyError):
        await act(client, run("sleep 600", yield_time_ms=0), ModelStep.raise_error(KeyError()))
    missing = Manifest(entries={"a": LocalFile(src=Path("missing"))})
    with pytest.raises(errors.LocalFileReadError):
        async with await client.create(manifest=missing):
            pass
    assert states() == []
    for delay in (0.02, 0.2, 0.4, 1):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(act(client, run("sleep 600")), delay)
        assert states() == []


async def test_a_box_that_stops_in_use_goes_on_and_one_that_ends_is_an_error():
    def ending(end, call_id):
        @function_tool(name_override=call_id)
        async def tool() -> str:
            await end(await AsyncSandbox.attach(Sandbox.list()[0].id))
            while not client.get_sandbox(session).closed:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            return "ended"

        return tool

    client, tools = (
        SandlotSandboxClient(),
        [ending(AsyncSandbox.stop, "stop"), ending(AsyncSandbox.destroy, "end")],
    )
    async with await client.create() as session:
        model = script(run("echo kept > a"), ("stop", {}), run("cat a"))
        agent = SandboxAgent(name="coder", model=model, tools=tools)
        assert "kept" in outputs(await Runner.run(agent, "Go.", run_config=config(None, session=session)))[-1]
        agent.model = script(("end", {}), run("cat a"))
        with pytest.raises(errors.WorkspaceStartError, match="no box"):
            await Runner.run(agent, "Go.", run_config=config(None, session=session))
    assert states() == []


async def test_exec(session, box):
    assert (await session.exec("yes | head -c 5000000")).stdout == b"y\n" * 2_500_000
    result = await session.exec("printf '\\377'; printf no >&2; exit 3")
    assert (result.stdout, result.stderr, result.exit_code) == (b"\xff", b"no", 3)
    assert (await session.exec("no-such-program", shell=False)).exit_code == 127
    assert (await session.exec("echo \0")).exit_code == 126
    with pytest.raises(errors.ExecTimeoutError):
        await session.exec("setsid sleep 600 & sleep 600", timeout=0.3)
    assert not box.processes()
    box.close()
    for call in (session.exec, session.pty_exec_start):
        with pytest.raises(errors.ExecTransportError, match="closed") as caught:
            await call("true")
        assert caught.value.retryable is False


async def test_commands_that_go_on(session, box):
    assert (await session.pty_exec_start("cat; sleep 601 >/dev/null 2>&1 &")).exit_code == 0
    piped = await session.pty_exec_start("sleep 602", yield_time_s=0)
    with pytest.raises(RuntimeError, match=r"^stdin is not available for this process$"):
        await session.pty_write_stdin(session_id=piped.process_id, chars="a")
    terminal = await session.pty_exec_start("sleep", "603", shell=False, tty=True, yield_time_s=0)
    ended = await session.pty_write_stdin(session_id=terminal.process_id, chars="\x03", yield_time_s=30)
    assert (ended.process_id, ended.exit_code) == (None, 130)
    with pytest.raises(errors.PtySessionNotFoundError):
        await session.pty_write_stdin(session_id=terminal.process_id, chars="")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(session.pty_exec_start("sleep 604"), 0.3)
    assert box.run("pgrep -a sleep | cut -d' ' -f3").stdout == "601\n602\n"
    await session.stop()
    assert box.run("pgrep -a sleep | cut -d' ' -f3").stdout == "601\n"


async def test_a_flood_of_output_keeps_its_two_ends(session):
    update = await session.pty_exec_start("echo first; yes | head -c 20000000; echo last", yield_time_s=30)
    assert update.output.startswith(b"first\ny\n") and update.output.endswith(b"y\nlast\n")
    assert b"[18,951,435 characters left out]" in update.output
    short = await session.pty_exec_start("seq 100000", max_output_tokens=50)
    assert len(short.output) < 400 and short.original_token_count > 100_000


async def test_files(session, box):
    await session.write(Path("a/b.bin"), io.BytesIO(b"\0\xff"))
    assert await session.read_bounded(Path("a/b.bin"), max_bytes=1) == b"\0"
    box.run("chmod 0 a/b.bin; ln -s /etc out; ln -s a in; mkfifo fifo").check()
    assert (await session.read(Path("in/b.bin"))).read() == b"\0\xff"
    for path in ("out/passwd", "../etc/passwd", "/etc/passwd"):
        with pytest.raises(errors.InvalidManifestPathError):
            await session.read(Path(path))
        with pytest.raises(errors.InvalidManifestPathError):
            await session.write(Path(path), io.BytesIO())
    with pytest.raises(errors.WorkspaceReadNotFoundError):
        await session.read(Path("missing"))
    with pytest.raises(errors.WorkspaceArchiveReadError, match="FIFO"):
        await session.read(Path("fifo"))
    with pytest.raises(errors.WorkspaceWriteTypeError):
        await session.write(Path("text"), io.StringIO("text"))
    with pytest.raises(errors.ExecNonZeroError):
        await session.mkdir("a/b.bin/c", parents=True)


async def test_a_bad_archive_changes_nothing(session, box):
    for members in ([("../out", None)], [("/etc/out", None)], [("link", "/etc"), ("link/out", None)]):
        with pytest.raises(errors.WorkspaceArchiveWriteError):
            await session.hydrate_workspace(tar_of(("first", None), *members))
    for data in (b"not a tar", gzip.compress(tar_of(("a", None)).read())):
        with pytest.raises(errors.WorkspaceArchiveWriteError):
            await session.hydrate_workspace(io.BytesIO(data))
    assert box.files.list() == []


async def test_a_workspace_that_is_too_large_for_a_snapshot(session, box, monkeypatch, caplog):
    monkeypatch.setattr(_archive, "MAX_SIZE", 2**20)
    for fill in ("head -c 600K /dev/zero > a; ln a b", "head -c 20M /dev/zero > c"):
        box.run(fill).check()
        with pytest.raises(errors.WorkspaceArchiveReadError, match="too much for a snapshot"):
            await session.persist_workspace()
    assert not any(process.running for process in box.processes())
    # Runner only logs that a clean-up failed, without the reason.
    assert "too much for a snapshot" in caplog.text


async def test_a_run_whose_snapshot_fails_keeps_its_box(monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(_archive, "MAX_SIZE", 2**20)
    agent = SandboxAgent(name="a", model=script(run("echo mine > work; head -c 2M /dev/zero > big")))
    snapshot = LocalSnapshotSpec(base_path=tmp_path / "snapshots")
    await Runner.run(agent, "Work.", run_config=config(client=SandlotSandboxClient(), snapshot=snapshot))
    (kept,) = await AsyncSandbox.list()
    assert (kept.state, f"sandlot rm {kept.id}" in caplog.text) == ("stopped", True)
    async with await AsyncSandbox.attach(kept.id) as box:
        assert await box.files.read("work") == b"mine\n"


async def test_an_archive_from_the_box_is_not_trusted(session, box):
    box.files.write("/tmp/bad.tar", tar_of(("a" * 2**21, None)).read())
    box.run("cd /usr/local/bin; printf '#!/bin/sh\\ncat /tmp/bad.tar' > tar; chmod +x tar").check()
    with pytest.raises(errors.WorkspaceArchiveReadError, match="header of over 1 MiB"):
        await session.persist_workspace()


async def test_a_patch_moves_and_deletes_files_and_keeps_their_modes(box):
    box.run("echo old > run; chmod 750 run; touch gone; echo a > from").check()
    patch = "*** Update File: run\n@@\n-old\n+new\n*** Delete File: gone\n"
    patch += "*** Update File: from\n*** Move to: b/to\n@@\n-a\n+b"
    await act(SandlotSandboxClient(box), ("apply_patch", f"*** Begin Patch\n{patch}\n*** End Patch"))
    assert box.run("ls; stat -c %a run; cat run b/to").stdout.split() == ["b", "run", "750", "new", "b"]


class FromVault(EnvValue):
    type: str = "from-vault"

    async def resolve(self):
        return "a-vault-s3cr3t"


async def test_a_manifest_with_programs_a_grant_and_a_secret(tmp_path, monkeypatch, own_state):
    monkeypatch.chdir(tmp_path)
    git_repositories.sh(
        tmp_path, "mkdir tools data; echo 'cat /data/a' > tools/go; chmod +x tools/go; echo hi > data/a"
    )
    manifest = Manifest(
        entries={
            "tools": LocalDir(src=Path("tools")),
            "fixed": File(content=b"a", permissions=Permissions(owner=4), ephemeral=True),
        },
        extra_path_grants=(SandboxPathGrant(path="/data", host_path=str(tmp_path / "data"), read_only=True),),
        environment=Environment(value={"TOKEN": FromVault()}),
    )
    client = SandlotSandboxClient()
    async with await client.create(manifest=manifest) as session:
        assert await sh(session, "tools/go; echo ${#TOKEN}; ! touch /data/b") == "hi\n14\n"
        assert (await session.read(Path("/data/a"))).read() == b"hi\n"
        await session.apply_manifest(only_ephemeral=True)
    payload = client.serialize_session_state(session.state)
    assert "s3cr3t" not in json.dumps(payload) and str(tmp_path) not in json.dumps(payload)
    assert not any(b"a-vault-s3cr3t" in path.read_bytes() for path in own_state.rglob("*.json*"))
    with pytest.raises(ValueError, match="grant"):
        await client.resume(client.deserialize_session_state(payload))


async def test_the_host_of_a_git_repo_is_allowed_only_to_clone_it(serve, tmp_path, git_home):
    git_repositories.sh(
        tmp_path, "git init -qb main a; cd a; echo cloned > a.txt; git add .; git commit -qm A"
    )

    def upload_pack(request):
        listing = request.command == "GET"
        command = ["git", "upload-pack", "--stateless-rpc", *["--advertise-refs"] * listing, tmp_path / "a"]
        body = b"001e# service=git-upload-pack\n0000" * listing + subprocess.check_output(
            command, input=request.body
        )
        request.answer(
            body, Content_Type=f"application/x-git-upload-pack-{'advertisement' if listing else 'result'}"
        )

    server = serve(upload_pack)
    host = f"127.0.0.1:{server.port}"
    # The SDK always clones over HTTPS, which this server does not speak.
    env = {
        "GIT_CONFIG_COUNT": "1",
        "GIT_CONFIG_KEY_0": "url.http://.insteadOf",
        "GIT_CONFIG_VALUE_0": "https://",
    }
    manifest = Manifest(
        entries={"repo": GitRepo(host=host, repo="some/one", ref="main")}, environment=Environment(value=env)
    )
    client = SandlotSandboxClient()
    async with await client.create(manifest=manifest) as session:
        assert await sh(session, "cat repo/a.txt; ! git -C repo fetch") == "cloned\n"
    await client.delete(session)
    requests = len(server.seen)
    for opening in (
        client.resume(session.state),
        SandlotSandboxClient(network="none").create(manifest=manifest),
    ):
        with pytest.raises(errors.GitCloneError, match=host):
            await (await opening).start()
    assert len(server.seen) == requests and states() == []


async def test_what_cannot_be_honoured_is_refused(tmp_path, box):
    client, grant = SandlotSandboxClient(), {"path": "/data", "host_path": str(tmp_path)}
    mount = S3Mount(bucket="a", mount_strategy=InContainerMountStrategy(pattern=RcloneMountPattern()))
    with pytest.raises(errors.MountConfigError, match="remote storage"):
        await client.create(manifest=Manifest(entries={"a": mount}))
    with pytest.raises(Unsupported, match="read_only=True"):
        await client.create(manifest=Manifest(extra_path_grants=(SandboxPathGrant(**grant),)))
    with pytest.raises(Unsupported, match="needs a new box"):
        manifest = Manifest(extra_path_grants=(SandboxPathGrant(**grant, read_only=True),))
        await SandlotSandboxClient(box).create(manifest=manifest)
    with Sandbox.create("simulated") as simulated, pytest.raises(Unsupported, match="file system of its own"):
        await SandlotSandboxClient(simulated).create()
    for arguments in ({"workdir": "/app"}, {"imag": "a"}, {"sandbox": "docker"}, {"sandbox": box, "cpus": 1}):
        with pytest.raises(InvalidArgument):
            SandlotSandboxClient(**arguments)
    with pytest.raises(ValidationError, match="image"):
        SandlotSandboxClientOptions(image="python")
    assert len(states()) == 1


async def test_users_that_are_not_kept_apart_are_refused(box, monkeypatch):
    info = dataclasses.replace(box.info, users="approximate", waived={15: "It has one user id."})
    monkeypatch.setattr(AsyncSandbox, "info", info)
    with pytest.raises(Unsupported, match=r"one user id\. Pass approximate_users=True"):
        await SandlotSandboxClient().create(manifest=Manifest(users=[User(name="ann")]))
    async with await SandlotSandboxClient(box).create() as session:
        with pytest.raises(Unsupported, match="approximate_users"):
            await session.read(Path("a"), user="nobody")
    assert len(states()) == 1


def test_options_are_registered():
    options = SandlotSandboxClientOptions((8000,))
    assert BaseSandboxClientOptions.parse(options.model_dump(mode="json")) == options
