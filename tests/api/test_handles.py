"""Using a box from threads, event loops and forked processes, and being interrupted."""

import asyncio
import gc
import logging
import os
import pickle
import subprocess
import sys
import threading
from datetime import timedelta
from pathlib import Path

import pytest

from sandlot import AsyncSandbox, CommandFailed, Conflict, Sandbox, SandlotError, run_sync
from sandlot_testing.conformance._base import Sleep, eventually


def python(script, *arguments):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=100, check=False)


async def test_the_async_api():
    async with await AsyncSandbox.create() as box:
        await box.files.write("a.txt", "one\n")
        async with await box.spawn("cat a.txt -") as process:
            await process.write("two\n")
            await process.close_stdin()
            assert "".join([chunk.text async for chunk in process]) == "one\ntwo\n"
            assert (await process.wait()).ok
        assert box.aio is box


async def test_the_sync_api_works_inside_a_running_loop():
    with Sandbox.create() as box:
        assert box.run("echo a").stdout == (await box.aio.run("echo a")).stdout == "a\n"


def test_a_box_outlives_the_loop_that_made_it():
    box = asyncio.run(AsyncSandbox.create())
    assert asyncio.run(box.run("echo a")).stdout == "a\n"
    asyncio.run(box.close())


async def test_an_async_callback_runs_on_the_callers_loop(box):
    loops = []

    async def on_output(chunk):
        loops.append(asyncio.get_running_loop())
        await box.aio.files.write("seen", chunk.data)

    await box.aio.run("echo a", on_output=on_output)
    assert (loops, box.files.read("seen")) == ([asyncio.get_running_loop()], b"a\n")


def test_a_callback_may_use_the_box_and_start_a_loop(box):
    def on_output(chunk):
        asyncio.run(box.aio.files.write("a", chunk.data))
        box.run("mv a go")

    assert box.run("echo a; until [ -e go ]; do sleep 0.02; done", on_output=on_output, timeout=60).ok


def test_a_callback_that_raises_ends_the_command(box):
    sleep = Sleep()
    with pytest.raises(ZeroDivisionError):
        box.run(f"{sleep} & echo a; wait", on_output=lambda _: 1 / 0)
    assert sleep.count(box) == 0


def test_a_slow_callback_does_not_delay_the_timeout(box):
    sleep, ended = Sleep(), []

    def stall(_):
        if not ended:
            assert eventually(lambda: sleep.count(box) == 1)
            ended.append(eventually(lambda: sleep.count(box) == 0))

    assert box.run(f"{sleep} & yes", on_output=stall, timeout=timedelta(seconds=2)).reason == "timeout"
    assert ended == [True]


def test_run_sync_refuses_other_awaits():
    with pytest.raises(SandlotError, match="awaits something other"):
        run_sync(asyncio.sleep(0))


class TestProcess:
    def test_all_input_may_be_written_before_any_output_is_read(self, box):
        process = box.spawn("cat")
        process.write(bytes(20_000_000))
        process.close_stdin()
        assert sum(len(chunk.data) for chunk in process) == 20_000_000

    def test_wait_drains_what_the_same_thread_has_stopped_reading(self, box):
        process = box.spawn("head -c 30000000 /dev/zero")
        held = iter(process)
        next(held)
        assert process.wait(60).ok

    def test_wait_leaves_the_output_to_a_reader_in_another_thread(self, box):
        process, reading, sizes = box.spawn("echo; read; head -c 30000000 /dev/zero"), threading.Event(), []

        def read():
            for chunk in process:
                reading.set()
                sizes.append(len(chunk.data))
                box.files.exists("a")

        thread = threading.Thread(target=read)
        thread.start()
        reading.wait()
        process.write("\n")
        assert process.wait(60).ok
        thread.join()
        assert sum(sizes) == 30_000_001

    async def test_a_cancelled_read_loses_nothing(self, box):
        process = await box.aio.spawn("read; echo late")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(aiter(process)), 0.05)
        await process.write("\n")
        assert [chunk.text async for chunk in process] == ["late\n"]

    def test_it_ends_whether_or_not_its_last_output_is_read(self, box):
        process = box.spawn("head -c 2400000 /dev/zero")
        assert eventually(lambda: process.result)

    def test_wait_leaves_no_fragment_to_be_taken_for_the_whole(self, box):
        process = box.spawn("seq 2000000")
        assert (process.wait().truncated, list(process)) == (True, [])

    def test_output_that_is_just_behind_the_exit_is_kept(self, box):
        # One in ten suffices: how soon `tee` gets to run depends on the machine's load.
        assert "1\n2\n" in {box.run("exec > >(sleep 0.005; cat); seq 2").stdout for _ in range(10)}

    def test_kill_after_the_exit_ends_what_was_left(self, box):
        sleep = Sleep()
        with box.spawn(f"{sleep} &") as process:
            assert process.wait().ok
            assert eventually(lambda: sleep.count(box) == 1)
        assert sleep.count(box) == 0

    def test_writing_too_late_is_an_error(self, box):
        process = box.spawn("read")
        process.write("\n")
        process.wait()
        with pytest.raises(BrokenPipeError):
            process.write("a")
        process.close_stdin()
        with pytest.raises(Conflict, match="closed"):
            process.write("a")

    def test_a_terminals_input_can_be_ended_mid_line(self, box):
        process = box.spawn("wc -c", pty=True)
        process.write("abc")
        process.close_stdin()
        assert process.wait(60).stdout == "abc3\r\n"


def test_check_gives_the_end_of_the_output_as_plain_text(box):
    with pytest.raises(CommandFailed, match=r"code 2\. Its output ends:\n\\x1b\[2Jboom") as caught:
        box.run(r"printf '\033[2Jboom' >&2; exit 2").check()
    assert pickle.loads(pickle.dumps(caught.value)).result.exit_code == 2


def test_every_operation_is_an_event(sandlot_create, caplog):
    with caplog.at_level(logging.DEBUG, "sandlot.events"), sandlot_create() as box:
        box.run("true")
        box.files.exists("a")
    assert [record.args[1] for record in caplog.records] == ["create", "command", "exit", "file", "destroy"]


@pytest.mark.parametrize("provider", ["bubblewrap", "subprocess"])
def test_boxes_leave_no_descriptor_behind(provider):
    def cycle():
        with Sandbox.create(provider) as box:
            box.spawn("cat", pty=True)
            box.files.grep("a")
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    before = cycle()
    for _ in range(10):
        cycle()
    assert eventually(lambda: len(os.listdir("/proc/self/fd")) <= before)


def test_running_out_of_descriptors_is_a_clear_error_and_leaks_nothing(boxes):
    script = """
import resource, sandlot
sandlot.Sandbox.create().close()
for most in range(55, 39, -1):
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    made = []
    try:
        while len(made) < 10:
            made.append(sandlot.Sandbox.create())
    except sandlot.SandlotError as error:
        print("ulimit -n" in str(error) or error)
    for box in made:
        box.close()
# With no descriptor at all, a folder can't be removed until the next use.
sandlot.Sandbox.create().close()
"""
    done = python(script)
    assert (done.stdout, done.stderr, list(boxes.glob("*"))) == ("True\n" * 16, "", [])


def test_a_low_soft_limit_on_descriptors_is_raised_as_far_as_boxes_need():
    script = """
import asyncio, resource, sandlot
resource.setrlimit(resource.RLIMIT_NOFILE, (30, 1000))
async def main():
    boxes = await asyncio.gather(*(sandlot.AsyncSandbox.create() for _ in range(8)))
    print(all([(await box.run("true")).ok for box in boxes]))
asyncio.run(main())
print(resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 1000)
"""
    done = python(script)
    assert (done.stdout, done.stderr) == ("True\nTrue\n", "")


def test_commands_leave_no_descriptor_in_the_guest(box):
    def count():
        return box.run("ls /proc/1/fd").stdout.count("\n")

    before = count()
    for _ in range(5):
        box.run(["no-such-program"], stdin="a")
        box.spawn("true", pty=True).wait()
        box.run("sleep 9", timeout=0.01)
        box.files.write("a", "a")
        box.files.grep("a")
        box.files.read("a")
    assert eventually(lambda: count() == before)


def test_ctrl_c_ends_the_command_and_spares_the_box():
    script = """
import os, signal, threading
from sandlot import Sandbox
from sandlot_testing.conformance._base import Sleep, eventually
os.setpgrp()
box, sleep = Sandbox.create(), Sleep()
threading.Thread(target=lambda: eventually(lambda: sleep.count(box)) and os.killpg(0, signal.SIGINT)).start()
try:
    box.run(str(sleep))
except KeyboardInterrupt:
    print(sleep.count(box), box.run("echo alive").stdout)
"""
    done = python(script)
    assert (done.stdout, done.stderr) == ("0 alive\n\n", "")


@pytest.mark.parametrize("provider", ["bubblewrap", "subprocess"])
def test_a_forked_child_has_boxes_of_its_own_and_spares_its_parents(provider):
    script = """
import os, sys
from sandlot import Sandbox, Unsupported
with Sandbox.create(sys.argv[1]) as box:
    if not os.fork():
        try:
            box.run("true")
        except Unsupported as error:
            print("forked from" in str(error), Sandbox.create(sys.argv[1]).run("printf own").stdout)
        sys.exit()
    os.wait()
    print(box.run("printf alive").stdout)
"""
    done = python(script, provider)
    assert (done.stdout, done.stderr) == ("True own\nalive\n", "")


def test_a_forked_child_does_not_keep_a_dead_owners_box_alive():
    sleep = Sleep()
    script = f"""
import os, sys
from sandlot import Sandbox
Sandbox.create().run("sleep {sleep.seconds} &")
if os.fork():
    os._exit(0)
sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-W", "ignore", "-c", script], stdin=subprocess.PIPE) as owner:
        owner.wait()
        assert eventually(lambda: sleep.count_on_host() == 0)
    Sandbox.create().close()


class TestState:
    def test_it_is_private_whatever_the_umask(self, tmp_path, monkeypatch):
        monkeypatch.setenv("SANDLOT_HOME", str(tmp_path / "a b,c:d" / "state"))
        for mask in (0, 0o077):
            done = python(
                f"import os, sandlot; os.umask({mask}); sandlot.Sandbox.create().run('pip -V').check()"
            )
            assert done.stderr == ""
        home = Path(os.environ["SANDLOT_HOME"])
        assert {path.stat().st_mode & 0o777 for path in (home, *home.iterdir())} == {0o700}

    def test_first_use_by_several_processes_at_once(self, tmp_path, monkeypatch):
        monkeypatch.setenv("SANDLOT_HOME", str(tmp_path))
        command = [sys.executable, "-m", "sandlot", "run", "true"]
        owners = [subprocess.Popen(command, stdin=subprocess.DEVNULL) for _ in range(4)]
        assert [owner.wait() for owner in owners] == [0] * 4
        kinds = [path.name.partition("-")[0] for path in (tmp_path / "cache").iterdir()]
        assert sorted(kinds) == ["base", "sys", "usr"]

    def test_a_live_box_and_a_later_format_survive_another_process(self, box, boxes):
        (later := boxes / "bubblewrap-later").mkdir()
        (later / "box.json").write_text('{"format": 99}')
        box.files.write("a", "a")
        assert python("import sandlot; sandlot.Sandbox.create().close()").stderr == ""
        assert box.files.read("a") == b"a"
        (later / "box.json").unlink()
        later.rmdir()

    def test_an_unusable_folder_is_named(self, tmp_path, monkeypatch):
        (tmp_path / "file").touch()
        monkeypatch.setenv("SANDLOT_HOME", str(tmp_path / "file"))
        with pytest.raises(SandlotError, match="Set SANDLOT_HOME"):
            Sandbox.create()


def test_a_killed_subprocess_guest_leaves_no_command_behind(sandlot_create):
    box, sleep = sandlot_create("subprocess"), Sleep()
    guest = int(box.run(f"setsid {sleep} & echo $PPID").stdout)
    assert eventually(lambda: sleep.count_on_host() == 1)
    os.kill(guest, 9)
    assert eventually(lambda: sleep.count_on_host() == 0)
