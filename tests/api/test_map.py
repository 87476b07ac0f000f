"""`map`, `imap` and their async forms."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading

import anyio
import pytest

import sandlot
from sandlot import CommandFailed, InvalidArgument
from sandlot_testing.conformance._base import Sleep, eventually


class TestMap:
    def test_each_item_gets_a_clean_box_and_a_failure_stays_its_own(self, boxes):
        def square(box, n):
            if n == 4:
                box.destroy()
            return int(box.run(f"ls; touch used; [ {n} != 2 ] && echo $(({n} ** $POWER))").check().stdout)

        outcomes = sandlot.map(square, (n for n in range(6)), concurrency=3, env={"POWER": "2"})
        assert [(o.item, o.value) for o in outcomes] == [
            (0, 0),
            (1, 1),
            (2, None),
            (3, 9),
            (4, None),
            (5, 25),
        ]
        assert [type(o.error) for o in outcomes if not o.ok] == [CommandFailed, sandlot.SandboxGone]
        assert list(boxes.glob("*")) == []

    def test_concurrency_is_reached_and_not_passed(self, boxes):
        all_there = threading.Barrier(3)

        def count(*_):
            all_there.wait(60)
            return len(os.listdir(boxes))

        assert max(outcome.value for outcome in sandlot.map(count, range(9), concurrency=3)) == 3

    async def test_async(self):
        async def echo(box, word):
            return (await box.run(["echo", "-n", word])).stdout

        outcomes = await sandlot.amap(echo, ["a", 5, "c"])
        assert [outcome.value or type(outcome.error) for outcome in outcomes] == ["a", InvalidArgument, "c"]

    async def test_an_exit_or_a_cancelled_await_is_one_items_failure(self):
        async def wait(_, cancelled):
            task = asyncio.create_task(asyncio.sleep(0))
            if cancelled:
                task.cancel()
            await task

        assert [outcome.ok for outcome in await sandlot.amap(wait, [True, False])] == [False, True]
        assert [outcome.ok for outcome in sandlot.map(lambda _, n: n and sys.exit(n), [1, 0])] == [
            False,
            True,
        ]

    def test_a_name_is_for_one_box_at_a_time(self):
        assert sandlot.map(lambda *_: 1, [0], name="one")[0].ok
        assert all(each.ok for each in sandlot.map(lambda *_: 1, [0, 1], name="one", concurrency=1))

    def test_a_coroutine_is_not_taken_for_a_score(self):
        (outcome,) = sandlot.map(lambda *_: asyncio.sleep(0), [0])
        assert (outcome.value, "use amap" in str(outcome.error)) == (None, True)

    def test_no_items(self, boxes):
        assert (sandlot.map(print, []), sandlot.map(print, iter([])), list(boxes.glob("*"))) == ([], [], [])

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            ({"memory": "lots"}, "memory="),
            ({"memroy": 1}, "Did you mean 'memory'"),
            ({"concurrency": 0}, "concurrency=0"),
            ({"timeout": -1}, "timeout=-1"),
            ({"retries": -1}, "retries=-1"),
            ({"patch": True}, "Pass push= or snapshot="),
            ({"name": "one", "concurrency": 2}, "can't share a name"),
            ({"name": "one", "concurrency": 1, "keep": True}, "can't share a name"),
        ],
    )
    def test_a_wrong_argument_is_one_error(self, arguments, message):
        with pytest.raises(InvalidArgument, match=message):
            sandlot.map(print, range(5), **arguments)

    def test_an_error_in_the_items_stops_it(self, boxes):
        with pytest.raises(ZeroDivisionError):
            sandlot.map(lambda *_: None, (1 / n for n in (1, 0, 2)))
        assert list(boxes.glob("*")) == []

    async def test_a_cancellation_ends_every_box(self, boxes):
        sleep = Sleep()
        task = asyncio.create_task(sandlot.amap(lambda box, _: box.run(str(sleep)), range(9), concurrency=2))
        assert await asyncio.to_thread(eventually, lambda: sleep.count_on_host() == 2)
        task.cancel()
        await asyncio.wait([task])
        assert (sleep.count_on_host(), list(boxes.glob("*"))) == (0, [])

    def test_so_does_ctrl_c(self, boxes):
        sleep = Sleep()
        script = f"import sandlot; sandlot.map(lambda box, _: box.run('{sleep}'), range(9), concurrency=2)"
        with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as process:
            assert eventually(lambda: sleep.count_on_host() == 2)
            process.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in process.communicate(timeout=60)[1]
        assert (sleep.count_on_host(), list(boxes.glob("*"))) == (0, [])


class TestImap:
    def test_outcomes_come_as_they_end(self):
        seen = threading.Event()
        outcomes = sandlot.imap(lambda _, waits: waits and seen.wait(60), [True, False], concurrency=2)
        first = next(outcomes)
        seen.set()
        assert [(each.index, each.value) for each in (first, *outcomes)] == [(1, False), (0, True)]

    def test_items_are_read_in_the_callers_thread_and_only_as_needed(self, boxes):
        sleep, readers = Sleep(), []

        def endless():
            while True:
                readers.append(threading.current_thread())
                yield "true" if len(readers) == 1 else str(sleep)

        for _ in sandlot.imap(lambda box, command: box.run(command), endless(), concurrency=3):
            assert eventually(lambda: sleep.count_on_host() == 2)
            break
        assert readers == [threading.current_thread()] * 3
        assert (sleep.count_on_host(), list(boxes.glob("*"))) == (0, [])

    def test_an_error_in_the_items_loses_no_outcome(self):
        outcomes = sandlot.imap(lambda _, n: n, (1 // n for n in (1, -1, 0, 2)), concurrency=4)
        assert {next(outcomes).value, next(outcomes).value} == {1, -1}
        with pytest.raises(ZeroDivisionError):
            next(outcomes)

    def test_a_program_can_end_with_items_under_way(self, boxes):
        sleep = Sleep()
        script = f"""import sandlot
outcomes = sandlot.imap(lambda box, command: box.run(command), ["true", "{sleep}"], retries=9)
print(next(outcomes).item)"""
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60, check=True)
        assert (done.stdout, done.stderr) == (b"true\n", b"")
        assert (sleep.count_on_host(), list(boxes.glob("*"))) == (0, [])

    @pytest.mark.parametrize("backend", ["asyncio", "trio"])
    def test_leaving_the_async_one_cancels_the_rest(self, boxes, backend):
        unwound = []

        async def main():
            started = anyio.Event()

            async def work(_, waits):
                if not waits:
                    return await started.wait()
                started.set()
                try:
                    await anyio.sleep_forever()
                finally:
                    unwound.append(True)

            async with contextlib.aclosing(sandlot.aimap(work, [True, False], concurrency=2)) as outcomes:
                return (await anext(outcomes)).index

        assert (anyio.run(main, backend=backend), unwound, list(boxes.glob("*"))) == (1, [True], [])
