"""`AsyncSandbox` under trio, and under anyio's cancel scopes, which cancel every wait and not just one."""

import functools

import anyio
import pytest

from sandlot import AsyncSandbox, Pool, Sandbox, Secret
from sandlot.tools import record_call


@pytest.fixture(params=["asyncio", "trio"])
def run(request):
    return functools.partial(anyio.run, backend=request.param)


def test_a_box_does_its_work(run, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/a.txt").write_text("a\n")

    async def main():
        chunks = []

        async def collect(chunk):
            await anyio.sleep(0.01)
            chunks.append(chunk.text)

        async with await AsyncSandbox.create(push=tmp_path / "project") as box:
            await box.run("echo b | tee -a a.txt", on_output=collect)
            async with await box.spawn("cat") as process:
                await process.write("c\n")
                await process.close_stdin()
                chunks += [chunk.text async for chunk in process]
                assert (await process.wait()).ok
            assert (await box.python("y = x * 2", inputs={"x": 21}, outputs="y")).outputs == {"y": 42}
            async with await box.fork(1) as (fork,):
                assert (await fork.diff()).modified == ["a.txt"]
            async with box.grant(secrets=[Secret("KEY", "dummy-value", hosts=["a.test"])]) as env:
                assert "KEY" in env
        async with Pool(1) as pool, await pool.atake() as box:
            assert (await box.run("true")).ok
        return chunks

    assert run(main) == ["b\n", "c\n"]


def test_calls_overlap(run, box):
    async def main():
        async with anyio.create_task_group() as tasks:
            await box.aio.run("mkfifo pipe")
            tasks.start_soon(box.aio.run, "cat pipe > heard")
            tasks.start_soon(box.aio.run, "echo hello > pipe")

    run(main)
    assert box.files.read("heard") == b"hello\n"


def test_a_cancelled_command_is_gone_when_the_scope_ends(run, box):
    async def main():
        with anyio.CancelScope() as scope, record_call(box, "nap", {}):
            await box.aio.run("echo up; sleep 1000", on_output=lambda _: scope.cancel())
        return scope.cancelled_caught, await box.aio.processes()

    assert run(main) == (True, [])
    assert box.audit().of("tool")[0].detail["reason"] == "cancelled"


def test_a_box_in_a_cancelled_scope_is_freed_before_the_scope_ends(run, own_state):
    async def main():
        with anyio.CancelScope() as scope:
            async with await AsyncSandbox.create():
                scope.cancel()
                await anyio.sleep_forever()
        with anyio.CancelScope() as scope:
            scope.cancel()
            await AsyncSandbox.create()
        return [*(own_state / "boxes").iterdir()]

    assert run(main) == []
    assert Sandbox.list() == []


def test_a_refusal_is_answered_in_the_callers_loop(run, box, serve):
    server = serve()

    async def main():
        asked = anyio.Event()

        async def answer(refusal):
            await anyio.sleep(0.01)
            asked.set()
            return False

        async with await box.aio.on_refusal(answer):
            await box.aio.run(f"curl -s http://a.test:{server.port}")
        return asked.is_set()

    assert run(main)


def test_a_loop_that_a_sync_callback_starts_is_not_blocked(run, box):
    async def nap():
        with anyio.move_on_after(0.05) as scope:
            await box.aio.run("sleep 1000")
        return scope.cancelled_caught

    seen = []
    box.run("echo a", on_output=lambda _: seen.append(run(nap)))
    assert seen == [True]
