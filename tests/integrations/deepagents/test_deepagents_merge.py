"""Merging sub-agents' forks, and preparing threads' boxes, under real deep agents."""

import asyncio
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from deepagents import create_deep_agent
from deepagents.backends import CompositeBackend, FilesystemBackend, StateBackend
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt

from sandlot import AsyncSandbox, InvalidArgument, Sandbox, SandlotError, Snapshot
from sandlot_deepagents import ForkMiddleware, SandlotBackend, ThreadBackend
from support import obedient, trees
from support.chat import chat
from support.obedient import call, execute, plan, seen, task, thread

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("kept_state")]


@pytest.fixture(scope="module")
def model():
    with obedient.obedient_model() as model:
        yield model


@pytest.fixture
def agent(model):
    def agent(backend, *, sync=True, more=None, **forks):
        middleware = [ForkMiddleware(backend, **forks)]
        graph = create_deep_agent(chat(model.url), backend=backend, middleware=middleware, **more or {})

        def run(*turns, on="t", resume=None):
            arguments = Command(resume=resume) if resume else {"messages": plan(*turns)}, thread(on)
            state = graph.invoke(*arguments) if sync else asyncio.run(graph.ainvoke(*arguments))
            return state.get("__interrupt__") or seen(state)

        return run

    return agent


def fork_in(answer):
    return re.search(r'fork="(\w+)"', answer)[1]


@pytest.mark.parametrize("kind", ["box", "threads"])
def test_the_model_tries_three_and_keeps_the_best(agent, kind, tmp_path):
    project = trees.write(tmp_path / "project", {"app/a": "0\n"})
    threads = ThreadBackend(namespace="app", push=project)
    with threads.get("t") as box:
        backend = threads if kind == "threads" else SandlotBackend(box)
        run = agent(backend, merge="choose", sync=kind == "box")
        tries = [task(execute(f"echo {n} > app/a; echo {n} > new{n}")) for n in (1, 2, 3)]
        *answers, idle = run([*tries, task(execute("ls"))])
        assert "changed no files" in idle
        assert "Added: 'new2'. Modified: 'app/a'." in answers[1]
        assert not box.diff()
        first, best, _ = map(fork_in, answers)
        assert "there is no fork" in run(call("merge_fork", fork=best), on="another")[0]
        if kind == "threads":
            assert {each.state for each in Sandbox.list() if "deepagents.unmerged" in each.labels} == {
                "stopped"
            }
            # As after a restart of the application.
            run = agent(ThreadBackend(namespace="app"), merge="choose")
        patch, merged, conflict, part = run(
            execute(f"cat /tmp/fork-{best}.patch"),
            call("merge_fork", fork=best),
            call("merge_fork", fork=first),
            call("merge_fork", fork=first, paths=["/workspace/new1"]),
        )
        assert "-0\n+2\n" in patch
        assert ("Copied 2 files" in merged, "Copied 1 file" in part) == (True, True)
        assert re.match("Error: 'app/a' changed in the box .* nothing was written", conflict)
        box.diff().apply()
    assert trees.contents(project) == {"app/a": "2\n", "new1": "1\n", "new2": "2\n"}
    threads.destroy("t")
    threads.destroy("another")
    assert Sandbox.list() == []


def test_each_fork_is_merged_and_a_conflict_is_told(agent, box, tmp_path):
    box.push(trees.write(tmp_path / "project", {"a": "0\n", ".gitignore": "*.log\n"}), "app")

    def meanwhile(fork, _):
        if fork.files.exists("late"):
            box.files.write("app/a", "the parent's\n")
        return "Checked."

    run = agent(SandlotBackend(box), merge=True, on_finish=meanwhile)
    one, two, late = run(
        [task(execute("echo 1 > app/one; echo 1 > app/x.log")), task(execute("echo 2 > beside"))],
        task(execute("echo 3 > app/a; touch late")),
    )
    assert "Checked.\nMerged" in two
    assert "'app/x.log'" in one
    assert "The merge failed: 'app/a' changed" in late
    assert box.run("cat app/one beside app/a; ls late").stdout == "1\n2\nthe parent's\n"
    assert "Copied 1 file" in run(call("merge_fork", fork=fork_in(late), paths=["late"]))[0]
    assert [each.id for each in Sandbox.list()] == [box.id]


@pytest.mark.parametrize("kind", ["box", "threads", "new settings"])
def test_work_from_before_an_interrupt_is_merged_too(agent, kind):
    threads = ThreadBackend(namespace="app")
    more = {"checkpointer": InMemorySaver(), "interrupt_on": {"write_file": True}}
    with threads.get("t") as box:
        backend = SandlotBackend(box) if kind == "box" else threads
        run = agent(backend, merge=True, more=more)
        run(task(execute("echo 1 > early"), call("write_file", file_path="late", content="2\n")))
        box.files.write("meanwhile", "3\n")
        if kind == "new settings":
            run = agent(backend, merge=True, more=more, network="none")
        assert "Copied 2 files" in run(resume={"decisions": [{"type": "approve"}]})[0]
        assert box.run("cat early late meanwhile").stdout == "1\n2\n3\n"
    assert len(Sandbox.list()) == 1


def test_a_composite_backend_forks_its_box_and_shares_its_routes(agent, box, tmp_path):
    (notes := tmp_path / "notes").mkdir()
    routes = {"/notes/": FilesystemBackend(notes, virtual_mode=True)}
    backend = CompositeBackend(SandlotBackend(box), routes)
    work = [call("write_file", file_path=path, content="1") for path in ("/notes/n", "/a")]
    (answer,) = agent(backend)(task(*work, execute("touch b")))
    assert "Files under /notes/ are shared" in answer
    assert (box.run("ls").stdout, trees.contents(notes)) == ("", {"n": "1"})
    agent(backend, merge=True)(task(work[1], execute("touch b")))
    assert box.run("ls").stdout == "a\nb\n"
    with pytest.raises(InvalidArgument, match="as its default"):
        ForkMiddleware(CompositeBackend(StateBackend(), routes))
    with pytest.raises(InvalidArgument, match="merge='best'"):
        ForkMiddleware(backend, merge="best")


def test_prepare_runs_once_for_calls_that_come_together(tmp_path):
    calls = []

    def prepare(box, thread_id):
        calls.append(threading.current_thread().name)
        box.run(f"sleep 0.3; echo {thread_id} >> a").check()

    def read(_):
        with backend.get("t") as box:
            return box.files.read_text("a")

    arguments = {
        "namespace": "app",
        "prepare": prepare,
        "push": trees.write(tmp_path / "p", {"a": "pushed\n"}),
    }
    backend = ThreadBackend(**arguments)
    with ThreadPoolExecutor(4, "caller") as pool:
        assert set(pool.map(read, range(4))) == {"pushed\nt\n"}
    # Its files move to a box with the new settings, and are prepared already.
    backend = ThreadBackend(**arguments, env={"A": "1"})
    assert read(None) == "pushed\nt\n"
    assert [name.partition("_")[0] for name in calls] == ["caller"]


def test_an_async_prepare_runs_on_the_callers_loop_and_may_use_its_pool(agent):
    loops = []

    async def prepare(box, thread_id):
        assert isinstance(box, AsyncSandbox)
        loops.append(await asyncio.to_thread(lambda loop: loop, asyncio.get_running_loop()))
        await box.files.write("a", thread_id)

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        for box in await asyncio.gather(*(backend.aget("t") for _ in range(3))):
            async with box:
                assert await box.files.read_text("a") == "t"
        assert loops == [asyncio.get_running_loop()]

    backend = ThreadBackend(namespace="app", prepare=prepare)
    asyncio.run(main())
    assert agent(backend)(execute("cat a"), on="sync")[0].startswith("sync")


def test_a_blocking_call_on_the_loop_of_an_async_prepare_is_refused():
    async def main():
        began, go_on = asyncio.Event(), asyncio.Event()

        async def prepare(*_):
            began.set()
            await go_on.wait()

        backend = ThreadBackend(namespace="app", prepare=prepare)
        first = asyncio.create_task(backend.aget("t"))
        await began.wait()
        with pytest.raises(SandlotError, match="async form"):
            backend.get("t")
        go_on.set()
        await (await first).close()

    asyncio.run(main())


@pytest.mark.parametrize("merge", [False, True])
def test_work_is_saved_when_on_finish_fails(agent, box, merge):
    run = agent(SandlotBackend(box), merge=merge, on_finish=lambda fork, _: fork.files.read("nope"))
    with pytest.raises(FileNotFoundError) as raised:
        run(task(execute("echo an hour of work > made")))
    (saved,) = Snapshot.list()
    assert (saved.name or saved.id) in "".join(raised.value.__notes__)
    with Sandbox.create(snapshot=saved) as recovered:
        assert recovered.files.read("made") == b"an hour of work\n"


def test_on_finish_may_ask_before_a_merge(agent, box):
    def review(fork, _):
        return interrupt(fork.files.read("made").decode())

    run = agent(SandlotBackend(box), merge=True, on_finish=review, more={"checkpointer": InMemorySaver()})
    assert run(task(execute("echo work >> made")))[0].value == "work\n"
    assert "Approved.\nMerged" in run(resume="Approved.")[0]
    assert box.files.read("made") == b"work\n"


def test_a_failed_prepare_leaves_no_box(agent):
    def fail(box, _):
        box.files.write("half", "")
        raise ValueError("no such customer")

    def ask_again(_, thread_id):
        backend.get(thread_id)

    for prepare, message in ((fail, "no such customer"), (ask_again, "its own thread")):
        backend = ThreadBackend(namespace="app", prepare=prepare)
        with pytest.raises(SandlotError, match=message):
            agent(backend)(call("ls", path="/workspace"))
        assert Sandbox.list() == []


def test_a_box_whose_preparer_was_killed_is_made_again():
    program = """
import os
from sandlot_deepagents import ThreadBackend
def prepare(box, _):
    box.files.write("half", "")
    os.kill(os.getpid(), 9)
ThreadBackend(namespace="app", prepare=prepare).get("t")
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == -9
    with ThreadBackend(namespace="app", prepare=lambda box, _: box.run("touch whole")).get("t") as box:
        assert box.run("ls").stdout == "whole\n"
        assert [each.id for each in Sandbox.list()] == [box.id]


def test_a_fork_that_cannot_be_stopped_is_not_left_running(agent, monkeypatch):
    def stop(self, **_):
        raise SandlotError("The service is busy.")

    monkeypatch.setattr(Sandbox, "stop", stop)
    run = agent(ThreadBackend(namespace="app"), merge="choose")
    (answer,) = run(task(execute("touch new")))
    assert [each for each in Sandbox.list() if "deepagents.unmerged" in each.labels] == []
    assert "Merged" in run(call("merge_fork", fork=fork_in(answer)))[0]
