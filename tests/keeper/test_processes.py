"""Listing a box's processes, and following, writing to and ending them from any handle."""

import asyncio
import gc
import itertools
import os
import random
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from sandlot import Conflict, InvalidArgument, Sandbox, Secret, Unsupported
from sandlot.boxes.interface import Output
from sandlot.keeper.history import MAX_HISTORY, OutputHistory
from sandlot.keeper.processes import MAX_ENDED
from sandlot_testing.conformance._base import eventually
from support.kept import elsewhere

SECRET = Secret("TOKEN", "a-value-for-one-process", ["example.test"])


@pytest.fixture(params=["own keeper", "attached"])
def handle(request, box):
    """A handle in the keeper's process, and one that goes through its socket."""
    if request.param == "own keeper":
        yield box
    else:
        with Sandbox.attach(box.id) as attached:
            yield attached


def record_of(box, process_id):
    return next((each for each in box.processes() if each.id == process_id), None)


def text(chunks):
    return "".join(chunk.text for chunk in chunks)


def sleeping(box):
    return int(box.run("pgrep -xc sleep").stdout)


class TestFollowing:
    def test_a_process_is_listed_read_written_to_and_waited_for(self, box, handle):
        before = datetime.now(UTC)
        process = box.spawn("echo early; cat; echo late >&2; exit 3", labels={"role": "echo"})
        record = record_of(handle, process.id)
        assert (record.labels, record.running, record.exit_code) == ({"role": "echo"}, True, None)
        assert record.command.startswith("echo early") and not record.pty and not record.has_reader
        assert before <= record.started <= datetime.now(UTC)
        assert eventually(lambda: text(process.recent()) == "early\n")

        follower = handle.process(process.id)
        chunks = iter(follower)
        assert (follower.id, next(chunks).text) == (process.id, "early\n")
        assert record_of(box, process.id).has_reader
        follower.write("typed\n")
        follower.close_stdin()
        assert {(each.stream, each.text) for each in chunks} == {("stdout", "typed\n"), ("stderr", "late\n")}
        assert follower.wait().exit_code == 3
        # The handle that spawned it has lost nothing to the follower.
        assert text(each for each in process if each.stream == "stdout") == "early\ntyped\n"
        ended = record_of(handle, process.id)
        assert (ended.running, ended.exit_code, ended.has_reader) == (False, 3, False)
        assert handle.process(process.id).result.exit_code == 3

    def test_a_terminal_is_resized_and_signalled(self, box, handle):
        process_id = box.spawn("read; stty size; exec sleep 100", pty=True).id
        follower = handle.process(process_id)
        follower.resize(31, 99)
        follower.write("\n")
        assert eventually(lambda: "31 99" in text(follower.recent())) and record_of(box, process_id).pty
        follower.send_signal("SIGTERM")
        assert follower.wait().exit_code == 143

    @pytest.mark.parametrize("ending", ["", "\n"])
    def test_tail_starts_at_a_line(self, handle, ending):
        process = handle.spawn(["printf", f"a\n\nc{ending}"])
        process.wait()
        tails = [handle.process(process.id, tail=count) for count in (0, 1, 2, 3, 9)]
        wanted = ["", *(start + ending for start in ("c", "\nc", "a\n\nc", "a\n\nc"))]
        assert [text(each.recent()) for each in tails] == [text(each) for each in tails] == wanted

    def test_a_run_is_listed_while_it_runs(self, box, handle):
        with ThreadPoolExecutor() as pool:
            running = pool.submit(box.run, "echo going; exec sleep 100")
            assert eventually(handle.processes)
            follower = handle.process(handle.processes()[0].id)
            assert next(iter(follower)).text == "going\n"
            with pytest.raises(Conflict, match="stdin"):
                follower.write("x")
            follower.kill()
            assert running.result().reason == "signal"
        assert handle.processes() == []

    def test_a_process_with_no_reader_never_blocks_and_keeps_its_end(self, handle):
        follower = handle.process(handle.spawn("head -c 20000000 /dev/zero; echo end").id)
        assert follower.wait(60).ok
        kept = b"".join(chunk.data for chunk in follower)
        assert kept == bytes(MAX_HISTORY - 4) + b"end\n" and follower.skipped == 20000004 - MAX_HISTORY

    def test_several_readers_each_get_all_of_a_flood(self, handle):
        process_id = handle.spawn("echo ready; read; seq 1000000").id
        readers = [iter(handle.process(process_id)) for _ in range(3)]
        assert [next(each).text for each in readers] == ["ready\n"] * 3
        with ThreadPoolExecutor() as pool:
            outputs = pool.map(text, readers)
            handle.process(process_id).write("\n")
            assert set(outputs) == {"".join(f"{number}\n" for number in range(1, 1000001))}

    def test_a_reader_that_stalls_does_not_stop_the_process(self, handle):
        follower = handle.process(handle.spawn("echo ready; read; head -c 9000000 /dev/zero").id)
        chunks = iter(follower)
        next(chunks)
        follower.write("\n")
        assert follower.wait(60).ok
        assert len(text(chunks)) + follower.skipped == 9000000 and follower.skipped

    def test_a_reader_that_leaves_or_is_cancelled_does_not_kill(self, handle):
        process_id = handle.spawn("cat").id

        async def leave():
            async def read(follower):
                async for _ in follower:
                    pass

            async with await handle.aio.process(process_id) as follower:
                for work in (read(follower), follower.wait()):
                    with pytest.raises(TimeoutError):
                        await asyncio.wait_for(work, 0.05)

        asyncio.run(leave())
        assert eventually(lambda: not record_of(handle, process_id).has_reader)
        with handle.process(process_id) as follower:
            follower.write("alive")
            assert next(iter(follower)).text == "alive"
        assert handle.process(process_id).wait(0.05).reason == "timeout"

    def test_the_timeout_of_a_wait_that_was_cancelled_does_not_kill(self, handle):
        follower = handle.process(handle.spawn("cat").id)
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(follower.aio.wait(0.5), 0.05))
        follower.write("alive")
        handle.run("sleep 0.7")
        follower.close_stdin()
        assert (follower.wait().reason, follower.result.stdout) == ("exited", "alive")

    def test_readers_that_have_been_dropped_cost_nothing(self, box, handle):
        process_id, waiting = handle.spawn("cat").id, box.aio._keeper.context.end_listeners
        before = len(waiting)
        for _ in range(50):
            handle.process(process_id).recent()
        assert eventually(lambda: len(waiting) < before + 5)

    def test_a_reader_that_is_killed_does_not_kill(self, box):
        process_id = box.spawn("cat").id
        with elsewhere(
            "list(Sandbox.attach(args[0]).process(args[1]))", box.id, process_id, wait=False
        ) as it:
            assert eventually(lambda: record_of(box, process_id).has_reader, 60)
            it.kill()
        assert eventually(lambda: not record_of(box, process_id).has_reader)
        assert record_of(box, process_id).running

    def test_few_ended_processes_are_kept_and_unattended_ones_longest(self, box):
        crashed = box.spawn("read; exit 9").id
        box.process(crashed).close_stdin()
        box.process(crashed).wait()
        watched = []
        for _ in range(MAX_ENDED + 3):
            watched.append(box.spawn("true"))
            watched[-1].wait()
        assert [each.id for each in box.processes()] == [crashed, *(each.id for each in watched[4:])]

    def test_ended_processes_hold_a_bounded_amount_of_output(self, box):
        processes = [box.spawn("head -c 6000000 /dev/zero", max_output=1 << 30) for _ in range(4)]
        assert [len(each.wait().stdout_bytes) for each in processes] == [6000000] * 4
        assert len(box.processes()) == 2

    def test_bad_ids_and_failed_starts(self, handle):
        with pytest.raises(ProcessLookupError, match="has no process 'nothing'"):
            handle.process("nothing")
        for bad in ("", None, 1.5):
            with pytest.raises(InvalidArgument, match="not a process's id"):
                handle.process(bad)
        with pytest.raises(FileNotFoundError):
            handle.spawn("true", cwd="/nowhere")
        assert handle.processes() == []


class TestWhatCommandsStart:
    def test_a_background_job_is_listed_and_killed_with_its_children(self, box, handle):
        starter = box.spawn("(setsid sleep 100 & sleep 101; :) &")
        starter.wait()
        assert eventually(lambda: sleeping(box) == 2)
        _, job = handle.processes()
        assert (job.id, job.parent, job.running) == (str(job.pid), starter.id, True)
        assert abs((job.started - record_of(box, starter.id).started).total_seconds()) < 30
        children = handle.processes(children=True)[2:]
        assert sorted((each.command, each.parent) for each in children) == [
            (["sleep", "100"], job.id),
            (["sleep", "101"], job.id),
        ]
        process = handle.process(job.pid)
        for call in (process.wait, process.recent, lambda: list(process), lambda: process.write("x")):
            with pytest.raises(Unsupported, match="only be signalled or killed"):
                call()
        handle.process(children[0].id).send_signal("SIGSTOP")
        assert box.run(f"ps -o state= {children[0].pid}").stdout.strip() == "T"
        process.kill()
        assert [each.id for each in handle.processes(children=True)] == [starter.id]

    def test_a_commands_pid_leads_to_the_command(self, box, handle):
        process = box.spawn("echo $$; (sleep 100 &); read")
        pid = int(next(iter(process)).text)
        assert eventually(lambda: [each.parent for each in handle.processes()] == [None, process.id])
        assert (record_of(handle, process.id).pid, handle.process(pid).id) == (pid, process.id)

    def test_another_users_process_can_be_ended(self, box):
        box.run("sleep 100 &", user="nobody")
        assert eventually(lambda: [each.command for each in box.processes()] == [["sleep", "100"]])
        box.process(box.processes()[0].id).kill()
        assert box.processes() == []

    def test_without_isolation_only_the_boxs_own_processes_are_listed(self, sandlot_create):
        box = sandlot_create("subprocess")
        box.run("sleep 100 &")
        assert eventually(
            lambda: [each.command for each in box.processes(children=True)] == [["sleep", "100"]]
        )
        with pytest.raises(ProcessLookupError):
            box.process(os.getpid())

    def test_a_box_without_a_guest_lists_its_commands(self, sandlot_create):
        box = sandlot_create("simulated")
        process = box.spawn("echo hello")
        process.wait()
        assert [(each.id, each.exit_code) for each in box.processes(children=True)] == [(process.id, 0)]
        assert text(box.process(process.id)) == "hello\n"


class TestHeldGrants:
    def test_a_grant_lasts_until_its_last_process_ends(self, box, handle):
        with (granted := handle.grant(secrets=[SECRET])):
            first, second = (handle.spawn("cat", grant=granted) for _ in range(2))
        first.kill()
        first.wait()
        assert "TOKEN" in box.info.secrets
        second.close_stdin()
        assert eventually(lambda: not box.info.secrets)

    def test_a_grant_outlasts_a_process_that_ends_within_its_block(self, box, handle):
        with (granted := handle.grant(secrets=[SECRET])):
            handle.spawn("true", grant=granted).wait()
            with pytest.raises(FileNotFoundError):
                handle.spawn("true", cwd="/nowhere", grant=granted)
            assert "TOKEN" in box.info.secrets
        assert not box.info.secrets

    def test_a_grant_that_is_not_in_force_is_refused(self, box, sandlot_create):
        granted = box.grant(secrets=[SECRET])
        with pytest.raises(InvalidArgument, match="not in force"):
            box.spawn("true", grant=granted)
        with granted as env:
            with pytest.raises(InvalidArgument, match="not a dict"):
                box.spawn("true", grant=env)
            with pytest.raises(InvalidArgument, match="another box"):
                sandlot_create("bubblewrap").spawn("true", grant=granted)


class TestOutlivingTheCaller:
    def test_a_killed_caller_leaves_only_what_it_asked_to_keep(self, box):
        program = """
            box = Sandbox.attach(args[0])
            with (granted := box.grant(secrets=[Secret("TOKEN", "a-value-for-one", ["example.test"])])):
                box.spawn("setsid sleep 100 & sleep 100", keep=False)
                box.spawn("sleep 100 &", keep=False).wait()
                print(box.spawn("cat", grant=granted).id, flush=True)
                input()
        """
        with elsewhere(program, box.id, wait=False) as caller:
            process_id = caller.stdout.readline().strip()
            assert eventually(lambda: sleeping(box) == 3)
            caller.kill()
        assert eventually(lambda: sleeping(box) == 0)
        assert record_of(box, process_id).running and "TOKEN" in box.info.secrets
        box.process(process_id).kill()
        assert eventually(lambda: not box.info.secrets)

    def test_a_handle_holds_no_output_of_ended_processes_that_it_must_kill(self, box):
        def held():
            gc.collect()
            return sum(isinstance(each, OutputHistory) for each in gc.get_objects())

        before = held()
        with Sandbox.attach(box.id) as attached:
            attached.spawn("sleep 100 &", keep=False).wait()
            for _ in range(MAX_ENDED + 10):
                attached.spawn(["echo"], keep=False).wait()
            assert eventually(lambda: held() <= before + MAX_ENDED)
        assert sleeping(box) == 0

    def test_closing_a_handle_has_killed_what_is_not_kept_when_it_returns(self, box):
        with Sandbox.attach(box.id) as attached:
            attached.spawn(["sleep", "100"], keep=False)
            assert sleeping(box) == 1
        assert sleeping(box) == 0


def test_the_history_is_always_the_end_of_what_was_added():
    generator, history, everything = random.Random(1), OutputHistory(), bytearray()
    sizes = itertools.chain((generator.choice([1, 100, 20000, 250000]) for _ in range(100)), [1] * 20000)
    for stream, size in zip(itertools.cycle(["stdout", "stdout", "stderr"]), sizes):
        everything += (data := generator.randbytes(size))
        history.add(Output(stream, data))
        history.trim()
        if size > 1 or not len(everything) % 1000:
            position = generator.randrange(len(everything))
            kept = b"".join(each.data for each in history.since(position))
            assert kept == everything[max(position, history.start) :] and len(kept) <= MAX_HISTORY
    assert len(history.since(0)) <= 8192
