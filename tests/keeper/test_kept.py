"""Boxes that outlive their creators, and handles in other processes."""

import asyncio
import contextlib
import gc
import json
import os
import random
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest

import sandlot
from sandlot import AsyncSandbox, InvalidArgument, NotFound, Sandbox, SandboxGone, Secret, Snapshot
from sandlot.base.loop import on_loop, run_sync
from sandlot.keeper.local import LocalKeeper
from sandlot.keeper.rpc.protocol import RpcClient
from sandlot.network.access import make_access
from sandlot.providers.bubblewrap.provider import BubblewrapProvider
from sandlot.transfer.baselines.store import BaselineStore
from sandlot_testing.conformance._base import Sleep, eventually
from support.kept import elsewhere, keeper_of, kill_keeper
from support.paths import STORED

VALUE = "a-value-that-is-never-stored"


@pytest.fixture(autouse=True)
def home(kept_state):
    return kept_state


def is_alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def is_suspended(pid):
    """A signal stops a process's threads one by one, as each is next scheduled."""
    threads = Path(f"/proc/{pid}/task").glob("*/stat")
    return all(thread.read_text().rpartition(")")[2].split()[0] == "T" for thread in threads)


def left_in(home):
    folders = ("boxes", "records", "keepers", "baselines", "layers")
    return [path for folder in folders for path in (home / folder).glob("*")]


class TestKeeping:
    def test_a_handle_destroys_its_box_after_sandlot_home_has_changed(self, home, tmp_path, monkeypatch):
        box = Sandbox.create(keep=True)
        with monkeypatch.context() as patch:
            patch.setenv("SANDLOT_HOME", str(tmp_path / "elsewhere"))
            box.destroy()
        assert Sandbox.list() == [] and not (home / "boxes" / box.id).exists()

    @pytest.mark.parametrize("provider", ["bubblewrap", "subprocess"])
    def test_a_box_outlives_its_creator_with_its_processes(self, provider, home):
        background, spawned = Sleep(), Sleep()
        program = """
            box = Sandbox.create(args[0], keep=True, name="mine", env={"A": "b"})
            box.run(f"echo kept > note; sleep {args[1]} &")
            box.spawn(f"head -c 20000000 /dev/zero; touch drained; sleep {args[2]}; :")
            box.python("x = 6")
            print(box.id)
        """
        box_id = elsewhere(program, provider, background.seconds, spawned.seconds)
        with Sandbox.attach("mine") as box:
            assert (box.id, box.name, box.run("cat note; echo $A").stdout) == (box_id, "mine", "kept\nb\n")
            assert eventually(lambda: box.files.exists("drained") and spawned.count(box))
            assert (background.count(box), box.python("x * 7").value) == (1, "42")
        with pytest.raises(SandboxGone, match="Attach"):
            box.run("true")
        keeper = keeper_of(box)
        box.destroy()
        assert (background.count_on_host(), Sandbox.list(), left_in(home)) == (0, [], [])
        assert eventually(lambda: not is_alive(keeper))

    def test_it_keeps_its_policy_and_limits(self, serve):
        server, other = serve(), serve()
        program = """
            key = Secret("KEY", args[1], hosts=[args[0]])
            print(Sandbox.create(keep=True, pids=20, secrets=[key]).id)
        """
        box = Sandbox.attach(elsewhere(program, f"127.0.0.1:{server.port}", VALUE))
        assert (box.info.limits["pids"].value, box.info.secrets) == (20, {"KEY": "host"})
        box.run(f'curl -sf -H "X-Key: $KEY" http://127.0.0.1:{server.port}/').check()
        assert server.seen[-1][2]["X-Key"] == VALUE
        assert box.run(f"curl -sf http://127.0.0.1:{other.port}/").refusals

    @pytest.mark.slow
    def test_a_run_ends_with_its_client_and_a_deadline_does_not(self):
        box, run, timed = Sandbox.create(keep=True), Sleep(), Sleep()
        program = """
            box = Sandbox.attach(args[0])
            with box.grant(network=["granted.test"]):
                box.spawn(f"sleep {args[2]}", timeout=4)
                box.run(f"sleep {args[1]}")
        """
        with elsewhere(program, box.id, run.seconds, timed.seconds, wait=False) as client:
            assert eventually(lambda: run.count(box) and box.info.network == ("granted.test",))
            client.kill()
        assert eventually(lambda: not run.count(box) and box.info.network == "none")
        assert eventually(lambda: not timed.count(box))

    @pytest.mark.parametrize("stdin", [None, "input"])
    def test_a_run_with_live_output_ends_with_its_handle_too(self, stdin):
        box, run, spawned = Sandbox.create(keep=True), Sleep(), Sleep()
        other = Sandbox.attach(box.id)
        process = other.spawn(str(spawned))
        with pytest.raises(SandboxGone):
            other.run(f"{run} & echo up; wait", stdin=stdin, on_output=lambda _: other.close())
        assert eventually(lambda: not run.count(box))
        assert (spawned.count(box), process.result) == (1, None)

    def test_a_kept_forks_keeper_shows_no_secret(self, monkeypatch):
        monkeypatch.setenv("KEY", VALUE)
        with Sandbox.create(secrets=[Secret.from_env("KEY", hosts=["a.test"])]) as box:
            (fork,) = box.fork(1, keep=True)
        assert VALUE.encode() not in Path(f"/proc/{keeper_of(fork)}/environ").read_bytes()

    def test_several_processes_at_once(self):
        box = Sandbox.create(keep=True)
        box.files.write("list", "end\n")
        program = """
            with Sandbox.attach(args[0]) as box:
                for n in range(20):
                    box.files.edit("list", "end", f"{args[1]}.{n}\\nend")
        """
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda n: elsewhere(program, box.id, n), range(4)))
        assert len(set(box.files.read_text("list").split())) == 81

    def test_a_destroy_elsewhere_ends_pending_calls(self):
        box = Sandbox.create(keep=True)
        process = box.spawn("sleep 99")
        elsewhere("Sandbox.remove(args[0])", box.id)
        for call in (process.wait, lambda: box.run("true"), lambda: Sandbox.attach(box.id)):
            with pytest.raises(SandboxGone):
                call()
        box.destroy()

    @pytest.mark.parametrize("restart_fails", [False, True])
    def test_a_box_that_is_removed_while_it_restarts_leaves_nothing(self, home, monkeypatch, restart_fails):
        box = Sandbox.create("bubblewrap", keep=True)
        box.stop()
        revive, destroy = BubblewrapProvider.revive, LocalKeeper.destroy
        restarting, destroying = threading.Event(), asyncio.Event()

        async def revive_until_destroyed(*arguments):
            restarted = await revive(*arguments)
            restarting.set()
            await destroying.wait()
            if restart_fails:
                await restarted.stop("it failed")
                raise sandlot.ProviderError("It failed.")
            return restarted

        async def note_destroy(keeper):
            destroying.set()
            await destroy(keeper)

        async def keep():
            keeper = LocalKeeper()
            try:
                await keeper.revive(box.id, ())
            except sandlot.ProviderError:
                await keeper.close()

        monkeypatch.setattr(BubblewrapProvider, "revive", revive_until_destroyed)
        monkeypatch.setattr(LocalKeeper, "destroy", note_destroy)
        with ThreadPoolExecutor() as pool:
            keeping = pool.submit(lambda: run_sync(on_loop(keep())))
            assert restarting.wait(60)
            Sandbox.remove(box.id)
            keeping.result(60)
        assert left_in(home) == []

    @pytest.mark.slow
    def test_set_up_runs_before_anyone_can_attach(self):
        with ThreadPoolExecutor() as pool:
            pool.submit(Sandbox.create, keep=True, name="slow", setup="sleep 1; echo set > up")
            assert eventually(Sandbox.list)
            assert Sandbox.attach("slow").files.read("up") == b"set\n"

    @pytest.mark.slow
    def test_a_failed_or_cancelled_create_leaves_nothing(self, home):
        with pytest.raises(sandlot.CommandFailed, match="setup failed") as failure:
            Sandbox.create(keep=True, setup="echo no; exit 3")
        assert (failure.value.result.exit_code, left_in(home)) == (3, [])

        async def cancel_after(delay):
            task = asyncio.create_task(AsyncSandbox.create(keep=True))
            await asyncio.sleep(delay)
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await (await task).destroy()

        for delay in (0, 0.01, 0.15, 0.2, 0.25, 0.3, 0.4):
            asyncio.run(cancel_after(delay))
            assert left_in(home) == []

    @pytest.mark.slow
    def test_a_creator_that_is_killed_during_set_up_leaves_nothing(self, home):
        sleep = Sleep()
        program = "Sandbox.create(keep=True, setup=f'sleep {args[0]}{args[1]}')"
        with elsewhere(program, sleep.seconds[:4], sleep.seconds[4:], wait=False) as creator:
            assert eventually(sleep.count_on_host, 60)
            creator.kill()
        assert eventually(lambda: left_in(home) == [] and not sleep.count_on_host())

    def test_forks_of_a_kept_box_and_kept_forks(self, tmp_path):
        (project := tmp_path / "project").mkdir()
        (project / "a").write_text("one\n")
        box = Sandbox.create(keep=True, name="parent", labels={"a": "b"})
        box.push(project)
        box.run("echo two > a")
        with box.fork(1) as (unkept,), unkept.fork(2, keep=True, labels={"c": "d"}) as kept:
            assert (unkept.name, unkept.labels, unkept.diff().modified) == (None, {}, ["a"])
        box.destroy()
        assert {record.id for record in Sandbox.list(labels={"c": "d"})} == {fork.id for fork in kept}
        assert "-one\\n+two" in elsewhere("print(Sandbox.attach(args[0]).diff().patch)", kept[1].id)

    def test_push_diff_and_apply_from_different_processes(self, tmp_path):
        (project := tmp_path / "project").mkdir()
        for name, text in {"a": "one\n", os.fsdecode(b"\xff"): "odd\n", ".gitignore": "*.log\n"}.items():
            (project / name).write_text(text)
        box = Sandbox.create(keep=True)
        elsewhere("Sandbox.attach(args[0]).push(args[1])", box.id, project)
        snapshot = box.snapshot()
        box.run("echo two > a; touch b.log")
        assert b"-one\n+two" in box.diff().patch
        assert elsewhere("print(Sandbox.attach(args[0]).diff().apply().copied)", box.id) == "['a']"
        assert ((project / "a").read_text(), bool(box.diff())) == ("two\n", False)
        box.rollback(snapshot)
        assert not box.diff()

    @pytest.mark.slow
    def test_a_keeper_ends_when_its_state_is_deleted(self, home):
        keeper = keeper_of(Sandbox.create(keep=True))
        shutil.rmtree(home / "records")
        assert eventually(lambda: not is_alive(keeper))

    @pytest.mark.slow
    def test_a_suspended_keeper_hangs_nobody(self, monkeypatch):
        box_id = Sandbox.create(keep=True).id
        monkeypatch.setattr("sandlot.keeper.rpc.protocol.HEARTBEAT", 1)
        box = Sandbox.attach(box_id)
        os.kill(keeper := keeper_of(box), signal.SIGSTOP)
        try:
            assert eventually(lambda: is_suspended(keeper))
            with pytest.raises(SandboxGone, match="suspended"):
                box.run("true")
            with pytest.raises(sandlot.SandlotError, match=f"process {keeper}, does not answer"):
                Sandbox.attach(box.id)
        finally:
            os.kill(keeper, signal.SIGCONT)
        monkeypatch.setattr("sandlot.keeper.rpc.protocol.HEARTBEAT", 20)
        assert Sandbox.attach(box.id).run("true").ok


class TestAttachingToAnUnkeptBox:
    def test_a_client_that_is_suspended_in_a_fork_does_not_keep_it_from_ending(self, box, monkeypatch):
        monkeypatch.setattr("sandlot.keeper.rpc.connection._FORK_GRACE", 0.01)
        program = """
            import os, signal
            from sandlot.keeper.local import LocalKeeper
            create = LocalKeeper.create
            async def suspended_first(*arguments):
                os.kill(os.getpid(), signal.SIGSTOP)
                await create(*arguments)
            LocalKeeper.create = suspended_first
            try:
                Sandbox.attach(args[0]).fork(1)
            except SandlotError as error:
                print(error)
        """
        with elsewhere(program, box.id, wait=False) as client, ThreadPoolExecutor(1) as pool:
            try:
                assert eventually(lambda: is_suspended(client.pid), 60)
                pool.submit(box.destroy).result(60)
            finally:
                client.send_signal(signal.SIGCONT)
            assert "has been deleted" in client.communicate(timeout=60)[0]

    def test_from_another_process(self, tmp_path):
        (project := tmp_path / "project").mkdir()
        (project / "a").write_text("one\n")
        with Sandbox.create() as box:
            box.push(project)
            program = """
                with Sandbox.attach(args[0]) as box:
                    box.run("echo two > a")
                    print(box.diff().apply().copied)
            """
            assert elsewhere(program, f"{box.id}\n") == "['a']"
            assert (box.files.read("a"), bool(box.diff())) == (b"two\n", False)

    def test_it_ends_with_its_owner(self, home):
        with elsewhere("print(Sandbox.create(name='x').id, flush=True); input()", wait=False) as owner:
            box = Sandbox.attach(owner.stdout.readline())
            owner.kill()
        with pytest.raises(SandboxGone, match="is gone"):
            box.run("sleep 99")
        assert Sandbox.list() == []
        assert eventually(lambda: sandlot.gc() is not None and left_in(home) == [])
        Sandbox.create(name="x").close()

    def test_the_answer_to_a_grant_does_not_undo_later_news(self, monkeypatch):
        call = RpcClient.call

        async def slow_to_resume(caller, name, *arguments):
            answer = await call(caller, name, *arguments)
            if name == "grant":
                await box.aio._keeper.grant("b", make_access(["b.test"], ()))
                await call(caller, "flush_audit")
            return answer

        monkeypatch.setattr(RpcClient, "call", slow_to_resume)
        with Sandbox.create() as box, Sandbox.attach(box.id) as other:
            with other.grant(network=["a.test"]):
                assert other.info.network == ("a.test", "b.test")
            assert other.info.network == ("b.test",)

    def test_a_push_that_failed_cannot_spoil_a_later_one(self, tmp_path):
        ours, theirs = BaselineStore(tmp_path), BaselineStore(tmp_path)
        with ours.locked(lambda: None):
            ours.pack.add(b"never saved")
        with theirs.locked(lambda: None):
            offset = theirs.pack.add(b"saved")
            theirs.pack.flush()
        assert list(ours.pack.chunks(offset, 5)) == [b"saved"]

    def test_a_dropped_handle_lets_go(self):
        with Sandbox.create() as box:
            Sandbox.attach(box.id).close()
            connections = box.aio._keeper.server.connections
            for _ in range(5):
                Sandbox.attach(box.id).spawn("true").wait()
            assert eventually(lambda: gc.collect() >= 0 and not connections)

    def test_a_box_that_can_see_the_socket_is_turned_away(self):
        with Sandbox.create() as box:
            desk = box.aio._keeper.server._folder.path
            (desk / "socket").chmod(0o777)
            with Sandbox.create(mounts={"/desk": desk}) as nosy:
                program = "import socket; s = socket.socket(socket.AF_UNIX); s.connect('/desk/socket')"
                assert (
                    nosy.run(["python", "-c", f"{program}; print(s.recv(1))"], timeout=20).output == "b''\n"
                )


class TestNamesAndLifetimes:
    def test_listing(self):
        with Sandbox.create(name="a", labels={"team": "x", "n": "1"}) as a, Sandbox.create("subprocess") as b:
            first, second = Sandbox.list()
            assert (first.id, first.name, first.keep, first.state) == (a.id, "a", False, "running")
            assert (first.labels, first.expires, second.provider) == (a.labels, None, "subprocess")
            assert [record.id for record in Sandbox.list(labels={"team": "x"})] == [a.id]
            assert [record.id for record in Sandbox.list(provider="subprocess")] == [b.id]
            assert Sandbox.list(labels={"team": "y"}) == []

    def test_a_name_goes_to_one_box(self, home):
        with ThreadPoolExecutor() as pool:
            tries = [pool.submit(Sandbox.create, name="one", keep=n % 2 == 1) for n in range(4)]
        assert sorted(type(each.exception()).__name__ for each in tries) == ["Conflict"] * 3 + ["NoneType"]
        assert len(list((home / "boxes").iterdir())) == 1

    def test_an_unknown_box_is_named(self):
        with Sandbox.create(name="research"), pytest.raises(NotFound, match="Did you mean 'research'"):
            Sandbox.attach("reserch")
        for key in ("../boxes", "", "a\0b"):
            with pytest.raises(NotFound):
                Sandbox.remove(key)

    @pytest.mark.parametrize(
        "wrong",
        [
            {"name": ""},
            {"name": "a\x1b"},
            {"labels": ["a"]},
            {"labels": {"a": 1}},
            {"keep": "yes"},
            {"ttl": 0},
        ],
    )
    def test_bad_arguments(self, wrong):
        with pytest.raises(InvalidArgument, match=next(iter(wrong))):
            Sandbox.create(**wrong)

    @pytest.mark.parametrize("keep", [False, True])
    def test_ttl_ends_a_box(self, keep, home):
        box = Sandbox.create(keep=keep, ttl=timedelta(seconds=2))
        with pytest.raises(SandboxGone, match="ttl of 2 s"):
            box.run("sleep 99")
        assert eventually(lambda: left_in(home) == [])

    def test_ttl_ends_a_stopped_box_too(self, home):
        box = Sandbox.create(keep=True, ttl=3, name="brief")
        os.kill(keeper_of(box), signal.SIGKILL)
        assert eventually(lambda: Sandbox.list() == [])
        with pytest.raises(NotFound):
            Sandbox.attach("brief")
        assert (sandlot.gc(), left_in(home)) == ([box.id], [])


class TestStartingAgain:
    @pytest.mark.parametrize(
        ("provider", "how"),
        [("bubblewrap", signal.SIGKILL), ("bubblewrap", signal.SIGTERM), ("subprocess", signal.SIGKILL)],
    )
    def test_the_files_come_back(self, provider, how, tmp_path):
        (project := tmp_path / "project").mkdir()
        (project / "a").write_text("one\n")
        box, sleep = Sandbox.create(provider, keep=True, env={"A": "b"}, name="mine"), Sleep()
        box.push(project)
        box.run(f"echo two > a; {sleep} &")
        kill_keeper(box, how)
        with pytest.raises(SandboxGone, match="Attach to it again"):
            box.run("true")
        assert eventually(lambda: not sleep.count_on_host())
        # Neither of these may take it for a leftover.
        Sandbox.create().close()
        assert sandlot.gc() == []
        with ThreadPoolExecutor() as pool:
            handles = list(pool.map(Sandbox.attach, ["mine"] * 3))
        for again in handles:
            assert (again.id, again.run("cat a; echo $A").stdout) == (box.id, "two\nb\n")
        assert (again.diff().modified, again.run("pip --version").ok) == (["a"], True)

    def test_when_only_the_guest_is_killed(self, home):
        box = Sandbox.create(keep=True)
        box.files.write("a", "one")
        os.kill(json.loads((home / "boxes" / box.id / "layers.json").read_text())["guest"][0], signal.SIGKILL)
        with pytest.raises(SandboxGone, match="has stopped"):
            box.run("sleep 99")
        assert Sandbox.attach(box.id).files.read("a") == b"one"

    def test_its_layers_stay_though_their_snapshots_are_deleted(self):
        with Sandbox.create() as first:
            first.run("echo 1 > a; echo 2 > b; echo 3 > c")
            box = Sandbox.create(snapshot=first.snapshot(), keep=True)
        box.run("rm b")
        box.snapshot()
        box.run("echo 4 > c")
        kill_keeper(box)
        for snapshot in Snapshot.list():
            snapshot.delete()
        assert Sandbox.attach(box.id).run("cat *").stdout == "1\n4\n"

    def test_a_disk_limit(self):
        if os.geteuid():
            with pytest.raises(sandlot.Unsupported, match="kept box's files would not last"):
                Sandbox.create(keep=True, disk="16MiB")
        box = Sandbox.create(keep=True, disk="16MiB", approximate_limits=True)
        box.files.write("a", "one")
        kill_keeper(box)
        again = Sandbox.attach(box.id)
        assert (again.files.read("a"), again.info.limits["disk"]) == (b"one", box.info.limits["disk"])

    def test_a_disk_image_that_a_rollback_had_yet_to_replace(self, home):
        if os.geteuid():
            pytest.skip("Only root has disk images.")
        box = Sandbox.create(keep=True, disk="16MiB")
        box.files.write("a", "one")
        box.rollback(box.snapshot())
        kill_keeper(box, signal.SIGTERM)
        (home / "boxes" / box.id / "disk.ext4").unlink()
        again = Sandbox.attach(box.id)
        assert (again.files.read("a"), again.info.limits["disk"]) == (b"one", box.info.limits["disk"])

    def test_secrets_must_be_given_again(self, serve, home, monkeypatch):
        hosts = [f"127.0.0.1:{(server := serve()).port}"]
        monkeypatch.setenv("KEY", VALUE)
        box = Sandbox.create(keep=True, secrets=[Secret.from_env("KEY", hosts=hosts)])
        box.run("echo $KEY > saved")
        assert VALUE.encode() not in Path(f"/proc/{keeper_of(box)}/environ").read_bytes()
        kill_keeper(box)
        assert subprocess.run(["grep", "-rqsD", "skip", VALUE, home], check=False).returncode
        assert Sandbox.list()[0].secrets == {"KEY": tuple(hosts)}
        with pytest.raises(InvalidArgument, match=r"never stored.*Secret\('KEY', ..., hosts=\['127"):
            Sandbox.attach(box.id)
        for wrong in (Secret("KEY", "x", ["other.test"]), Secret("KEY", "x", hosts, methods=["GET"])):
            with pytest.raises(InvalidArgument, match="as it was"):
                Sandbox.attach(box.id, secrets=[wrong])
        # The second finds it running, and replaces the value.
        for value in ("another-value", "a-third-value"):
            again = Sandbox.attach(box.id, secrets=[Secret("KEY", value, [*hosts, "more.test"])])
            again.run(f'curl -sf -H "X-Key: $(cat saved)" http://{hosts[0]}/').check()
            assert (server.seen[-1][2]["X-Key"], again.info.network) == (value, tuple(hosts))

    def test_a_stopped_box_is_removed_without_its_secrets(self, home):
        box = Sandbox.create(keep=True, secrets=[Secret("KEY", VALUE, ["a.test"])])
        box.snapshot().delete()
        kill_keeper(box)
        Sandbox.remove(box.id)
        assert left_in(home) == []

    def test_a_failed_start_loses_nothing(self, tmp_path):
        (data := tmp_path / "data").mkdir()
        box = Sandbox.create(keep=True, mounts={"/data": data})
        box.files.write("a", "one")
        kill_keeper(box)
        data.rmdir()
        with pytest.raises(InvalidArgument, match="mounts"):
            Sandbox.attach(box.id)
        data.mkdir()
        assert Sandbox.attach(box.id).files.read("a") == b"one"

    @pytest.mark.slow
    def test_a_kill_at_any_moment_of_a_snapshot_or_rollback(self):
        box, chance = Sandbox.create(keep=True), random.Random(1)
        box.run("echo root > /a; echo usr > /usr/bin/b")
        for _ in range(8):
            box.run("echo more >> /a; echo more >> /usr/bin/b")
            before = box.run("cat /a /usr/bin/b").stdout
            killer = threading.Timer(chance.uniform(0, 0.15), os.kill, [keeper_of(box), signal.SIGKILL])
            killer.start()
            with pytest.raises(SandboxGone):
                while True:
                    box.rollback(box.snapshot())
            box = Sandbox.attach(box.id)
            assert box.run("cat /a /usr/bin/b").stdout == before

    def test_a_freeze_that_was_cut_short_is_finished(self, home):
        box = Sandbox.create(keep=True)
        box.run("echo root > /a; echo usr > /usr/bin/b")
        kill_keeper(box, signal.SIGTERM)
        folder, layer = home / "boxes" / box.id, "0123456789abcdef"
        (folder / f"draft-{layer}").mkdir()
        (folder / "layer" / "root").rename(folder / f"draft-{layer}" / "root")
        (folder / "layers.json").write_text(
            json.dumps({"format": 1, "layers": [layer], "step": "freeze", "guest": None})
        )
        assert Sandbox.attach(box.id).run("cat /a /usr/bin/b").stdout == "root\nusr\n"

    def test_a_disk_that_fills_during_a_snapshot_costs_no_files(self):
        # In the creator's own process, as a keeper's is out of a test's reach.
        program = """
            import os
            from sandlot.api import async_sandbox
            from sandlot.keeper.local import LocalKeeper
            from sandlot.providers.bubblewrap.layers import LayerStack

            def full(stack):
                raise OSError(28, "No space left on device")

            async_sandbox._new_keeper = lambda keep: LocalKeeper()
            LayerStack._set_aside = full
            box = Sandbox.create(keep=True, name="mine")
            box.files.write("a", "one")
            try:
                box.snapshot()
            except SandlotError as error:
                print(error)
        """
        assert "No space left" in elsewhere(program)
        assert Sandbox.attach("mine").files.read("a") == b"one"


class TestStoredFormats:
    def test_format_1_opens(self, home):
        shutil.copytree(STORED / "kept-1", home, dirs_exist_ok=True)
        if os.geteuid() == 0:
            with Sandbox.create() as any_box:
                owner = (home / "boxes" / any_box.id / "layer").stat().st_uid
            subprocess.run(["chown", "-R", f"{owner}:{owner}", *home.glob("boxes/*/layer")], check=True)
        (record,) = Sandbox.list()
        assert (record.name, record.labels, record.state) == ("stored", {"a": "b"}, "stopped")
        box = Sandbox.attach("stored", secrets=[Secret("KEY", VALUE, ["api.test"], methods=["GET"])])
        assert box.run("cat a; echo $A $KEY").stdout == f"two\nb sandlot-placeholder-{'0' * 32}\n"
        assert (box.info.network, box.info.limits["pids"].value) == (("*.a.test:8000", "api.test"), 64)
        assert b"-one\n+two" in box.diff().patch

    def test_a_later_format_is_left_alone(self, home):
        box = Sandbox.create(keep=True)
        kill_keeper(box)
        path = home / "records" / f"{box.id}.json"
        path.write_text((text := path.read_text()).replace('"format": 1', '"format": 99'))
        assert (sandlot.gc(), Sandbox.list()) == ([], [])
        with pytest.raises(sandlot.Unsupported, match="later sandlot"):
            Sandbox.attach(box.id)
        path.write_text(text)
        assert Sandbox.attach(box.id).run("true").ok
