"""A box for each thread, and a fork for each sub-agent, under real deep agents."""

import asyncio
import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from deepagents import create_deep_agent
from langchain_core.runnables import RunnableLambda
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from sandlot import (
    Conflict,
    InvalidArgument,
    Sandbox,
    SandlotError,
    Secret,
    Snapshot,
    Unsupported,
    state_folder,
)
from sandlot_deepagents import ForkMiddleware, SandlotBackend, ThreadBackend
from sandlot_deepagents._thread_boxes import ThreadBoxes
from sandlot_testing.conformance._base import Sleep, eventually
from support import obedient
from support.chat import chat
from support.obedient import call, execute, plan, seen, task, thread
from support.paths import TESTS

pytestmark = pytest.mark.slow
REPLACED = "a new one has taken its place"
RESTARTED = "was restarted"


@pytest.fixture(autouse=True)
def home(own_state):
    yield own_state
    for record in Sandbox.list():
        Sandbox.remove(record.id)


@pytest.fixture(scope="module")
def model():
    with obedient.obedient_model() as model:
        yield model


@pytest.fixture
def agent(model):
    def agent(backend, *, sync=True, **more):
        graph = create_deep_agent(chat(model.url), backend=backend, **more)

        def run(*turns, on="t"):
            arguments = {"messages": plan(*turns)}, thread(on)
            return seen(graph.invoke(*arguments) if sync else asyncio.run(graph.ainvoke(*arguments)))

        return run

    return agent


def threads(**arguments):
    return ThreadBackend(**{"namespace": "app", **arguments})


def within(thread_id, work):
    return RunnableLambda(lambda _: work()).invoke(None, thread(thread_id))


class TestThreads:
    @pytest.mark.parametrize("sync", [True, False])
    def test_each_has_one_box_made_on_first_use(self, agent, sync, monkeypatch):
        made, create = [], Sandbox.create
        run = agent(backend := threads(env={"A": "given"}, labels={"team": "x"}), sync=sync)
        monkeypatch.setattr(Sandbox, "create", lambda **more: made.append(more) or create(**more))
        assert (run(), backend.list()) == ([], {})
        run([execute(f"touch {n}") for n in range(5)])
        assert len(made) == 1
        _, _, read, globbed, found, _, listed = run(
            call("write_file", file_path="a.txt", content="one"),
            call("edit_file", file_path="a.txt", old_string="one", new_string="two"),
            call("read_file", file_path="a.txt"),
            call("glob", pattern="*.txt"),
            call("grep", pattern="two"),
            call("delete", file_path="/workspace/0"),
            execute("echo $A *"),
        )
        assert ["two" in read, "a.txt" in globbed, "a.txt" in found] == [True] * 3
        assert listed.startswith("given 1 2 3 4 a.txt\n")
        assert run(execute("echo *"), on="other")[0].startswith("*\n")
        with backend.get("t") as box:
            assert box.files.read_text("a.txt") == "two"
        record = backend.list()["t"]
        assert (record.id, record.labels["team"]) == (box.id, "x")
        assert record.expires is None

    def test_a_restarted_program_finds_the_box_and_two_at_once_share_it(self, model, tmp_path):
        def start(database, command):
            arguments = [model.url, tmp_path / database, "t", plan(execute(command))]
            return subprocess.Popen(
                [sys.executable, "-m", "support.obedient", *arguments], cwd=TESTS, stdout=subprocess.PIPE
            )

        for process in [start("a.db", "echo a >> log"), start("b.db", "echo b >> log")]:
            assert json.loads(process.communicate()[0])[0] == 4
        assert len(Sandbox.list()) == 1
        messages, said = obedient.take_turn(model.url, tmp_path / "a.db", "t", plan(execute("sort log")))
        assert (messages, said[:4]) == (8, "a\nb\n")

    def test_a_stopped_box_is_started_again_with_its_secrets(self, agent, home, serve):
        host = f"http://127.0.0.1:{serve().port}"
        secret = Secret("TOKEN", "a-value-never-stored", hosts=[host])
        agent(threads(secrets=iter([secret])))(execute("echo kept > a"))
        (record,) = (home / "records").glob("*.json")
        os.kill(json.loads(record.read_text())["pid"], signal.SIGKILL)
        assert eventually(lambda: Sandbox.list()[0].state == "stopped")
        run = agent(threads(secrets=secret))
        assert run(execute("cat a; echo ${TOKEN:+set}"))[0].startswith("kept\nset\n")

    def test_an_expired_box_is_replaced_and_the_model_is_told_once(self, agent):
        threads(ttl=timedelta(seconds=1)).get("t").close()
        assert eventually(lambda: not Sandbox.list())
        # Loading skills, and a sub-agent, meet the new box first.
        run = agent(threads(), skills=["/skills/"])
        _, first, second = run(task(execute("true")), execute("echo ran"), execute("true"))
        assert (REPLACED in first, "ran\n" in first, REPLACED in second) == (True, True, False)
        for tool in (call("ls", path="/workspace"), call("read_file", file_path="a")):
            Sandbox.remove(Sandbox.list()[0].id)
            assert [REPLACED in said for said in run(tool, tool)] == [True, False]

    def test_a_box_that_ends_during_a_command_does_not_end_the_run(self, agent):
        run, slow = agent(backend := threads()), Sleep()
        with backend.get("t") as box, ThreadPoolExecutor() as pool:
            running = pool.submit(run, execute(str(slow)), execute("true"))
            assert eventually(lambda: slow.count(box))
            box.destroy()
            first, second = running.result()
        assert ("ended during this call" in first, REPLACED in second) == (True, True)

    async def test_any_id_works_and_namespaces_are_apart(self):
        ids = ["", "../A b\n\0é\udc80" + "x" * 5000, 7]
        ours, theirs = threads(namespace="ours"), threads(namespace="théirs/" * 99)
        boxes = await asyncio.gather(theirs.aget(7), *map(ours.aget, ids))
        assert len({box.id for box in boxes}) == 4
        assert set(await ours.alist()) == set(map(str, ids))
        for each in [*ids, "unknown"]:
            await ours.adestroy(each)
        assert (ours.list(), list(theirs.list())) == ({}, ["7"])
        for box in boxes:
            await box.close()

    def test_nothing_stays_open_between_calls(self):
        backend = threads()

        def descriptors_after(thread_id):
            within(thread_id, lambda: backend.upload_files([("/workspace/a", b"a")]))
            assert within(thread_id, lambda: backend.download_files(["/workspace/a"]))[0].content == b"a"
            return len(os.listdir("/proc/self/fd"))

        before = descriptors_after(0)
        for number in range(1, 4):
            descriptors_after(number)
        assert eventually(lambda: descriptors_after(0) <= before)

    def test_damaged_and_ancient_notes(self, home):
        threads().get("t").close()
        (note,) = (home / "deepagents-threads-1").iterdir()
        note.write_text("[")
        (ancient := note.with_name("ancient.json")).touch()
        os.utime(ancient, (0, 0))
        backend = threads()
        assert within("t", lambda: backend.execute("echo a")).output == "a\n"
        backend.get("new").close()
        assert (note.exists(), ancient.exists(), len(backend.list())) == (True, False, 2)

    def test_mistakes(self, agent):
        with pytest.raises(TypeError, match="namespace"):
            ThreadBackend()
        for name, value in {
            "name": "a",
            "keep": False,
            "ram": 1,
            "timeout": 0,
            "namespace": "",
            "ttl": 0,
        }.items():
            with pytest.raises(InvalidArgument, match=name):
                threads(**{name: value})
        with pytest.raises(SandlotError, match="thread_id"):
            agent(threads())(execute("true"), on=None)
        with pytest.raises(SandlotError, match="memory"):
            agent(threads(memory="lots"))(execute("true"))
        assert Sandbox.list() == []


def shell(backend, command):
    return within("t", lambda: backend.execute(command)).output


class TestOtherSettings:
    @pytest.mark.parametrize("stopped", [False, True])
    def test_a_tighter_policy_holds_and_the_files_stay(self, serve, tmp_path, stopped):
        server = serve(lambda request: request.answer())
        (data := tmp_path / "data").mkdir()
        (data / "private").touch()
        secret = Secret("KEY", "a-long-enough-value", [server.host], methods=["GET"], exclusive=True)
        wide = threads(secrets=[secret], mounts={"/data": data}, env={"A": "given"})
        spend = f'curl -s --noproxy "" -H "Authorization: Bearer $KEY" {server.url} > /dev/null'
        shell(wide, f"echo kept > a; {spend}")
        if stopped:
            wide.get("t").stop()
        tight = threads(network="none", pids=50)
        assert shell(tight, f"{spend}; cat a; echo [$A$KEY] /data/*").startswith("kept\n[] /data/*\n")
        with tight.get("t") as box:
            assert (box.info.network, box.info.limits["pids"].value, len(server.seen)) == ("none", 50, 1)
        assert (len(Sandbox.list()), Snapshot.list()) == (1, [])
        assert (shell(wide, f"{spend}; cat a"), len(server.seen)) == ("kept\n", 2)

    def test_a_secret_that_loses_its_ports(self):
        first = threads(secrets=[Secret("KEY", "value", ["a.test"])]).get("t")
        first.close()
        with threads(secrets=[Secret("KEY", "value", ["https://a.test"])]).get("t") as box:
            assert box.id != first.id

    def test_a_box_in_use_is_shared_only_if_it_is_no_wider(self):
        with threads(network=["a.test"]).get("t") as box:
            with pytest.raises(Conflict, match="in use"):
                threads(network="none").get("t")
            for network in (["a.test", "b.test"], "A.test"):
                with threads(network=network).get("t") as same:
                    assert same.id == box.id
            assert box.run("true").ok

    @pytest.mark.parametrize(
        ("before", "after"),
        [({}, {"min_isolation": "vm"}), ({}, {"memory": "lots"}), ({"provider": "subprocess"}, {})],
    )
    def test_files_that_cannot_be_moved_are_not_lost(self, before, after):
        shell(threads(**before), "echo kept > a")
        with pytest.raises(Conflict, match="other settings"):
            threads(**after).get("t")
        assert (shell(threads(**before), "cat a"), Snapshot.list()) == ("kept\n", [])

    def test_a_move_that_is_interrupted_goes_on(self, monkeypatch):
        shell(threads(network=["a.test"]), "echo kept > a")
        with monkeypatch.context() as patch, pytest.raises(TypeError):
            patch.setattr(ThreadBoxes, "_create", None)
            threads().get("t")
        assert (Sandbox.list(), shell(threads(), "cat a"), Snapshot.list()) == ([], "kept\n", [])

    def test_a_box_of_the_first_release_is_found_in_the_namespace_default(self, home):
        name = "deepagents-" + hashlib.sha256(b'["default", "t"]').hexdigest()[:32]
        labels = {"deepagents.namespace": "default", "deepagents.thread": "t"}
        with Sandbox.create(name=name, labels=labels, keep=True, ttl=86400, network=["a.test"]) as old:
            old.files.write("a", "kept")
        (state_folder("deepagents-threads-1") / f"{name}.json").write_text(
            json.dumps({"thread": "t", "box": old.id})
        )
        assert threads().list() == {}
        backend = threads(namespace="default")
        assert shell(backend, "cat a") == "kept"
        with backend.get("t") as box:
            assert (box.info.network, backend.list()["t"].expires) == ("none", None)


class TestLifetime:
    def test_the_ttl_counts_from_the_last_use(self):
        backend = threads(ttl=1.5)
        assert shell(backend, "echo kept > a; sleep 2; cat a") == "kept\n"
        time.sleep(0.3)
        assert shell(backend, "cat a") == "kept\n"
        assert eventually(lambda: not backend.list())

    def test_an_idle_box_stops_and_keeps_its_files(self):
        backend = threads(idle_timeout=0.2)
        shell(backend, "echo kept > a")
        assert eventually(lambda: backend.list()["t"].state == "stopped")
        assert shell(backend, "cat a") == "kept\n"
        assert RESTARTED in shell(backend, "false")

    @pytest.mark.parametrize(("provider", "times"), [("docker", (None, 900)), ("e2b", (86400, None))])
    def test_the_defaults_depend_on_where_the_box_is(self, provider, times):
        settings = threads(provider=provider)._boxes.settings
        assert (settings.ttl, settings.idle_timeout) == times


@pytest.fixture(params=["one box", "threads"])
def backend(request, sandlot_create):
    return threads() if request.param == "threads" else SandlotBackend(sandlot_create("bubblewrap"))


def report(answer):
    return json.JSONDecoder().raw_decode(answer)[0]


class TestForks:
    @pytest.mark.parametrize("sync", [True, False])
    def test_subagents_change_only_their_own_copies(self, agent, backend, sync):
        run = agent(backend, sync=sync, middleware=[ForkMiddleware(backend)])
        tasks = [
            task(
                execute(f"echo {name} >> f"),
                call("write_file", file_path=name, content=""),
                execute("cat f; ls"),
            )
            for name in "ab"
        ]
        _, a, b, after = run(execute("echo parent > f"), tasks, execute("cat f; ls"))
        assert report(a)[2].startswith("parent\na\na\nf\n")
        assert report(b)[2].startswith("parent\nb\nb\nf\n")
        assert "not in yours" in a
        assert after.startswith("parent\nf\n")
        assert len(Sandbox.list()) == 1

    def test_on_finish_and_chosen_subagents(self, agent, box):
        def keep(fork, tool_call):
            box.files.write("kept", fork.files.read("made"))
            return f"Kept what {tool_call['args']['subagent_type']} made."

        backend = SandlotBackend(box)
        run = agent(
            backend,
            middleware=[ForkMiddleware(backend, subagents=["trial"], on_finish=keep)],
            subagents=[{"name": "trial", "description": "Tries things."}],
        )
        tried, _ = run(task(execute("echo a > made"), subagent="trial"), task(execute("touch shared")))
        assert tried.endswith("[Kept what trial made.]")
        assert box.run("ls; cat kept").stdout == "kept\nshared\na\n"

    def test_a_fork_can_be_diffed_and_kept_off_the_network(self, agent, serve, tmp_path):
        server, patches = serve(), []
        url = f"http://127.0.0.1:{server.port}"
        (project := tmp_path / "project").mkdir()
        (project / "f").write_text("a\n")
        with threads(secrets=[Secret("TOKEN", "the-first-long-value", hosts=[url])]).get("t") as box:
            box.push(project)
        backend = threads(secrets=[Secret("TOKEN", "the-second-long-value", hosts=[url])])
        forks = ForkMiddleware(backend, network="none", on_finish=lambda fork, _: patches.append(fork.diff()))
        fetch = execute(f'curl -s --noproxy "" -H "Authorization: Bearer $TOKEN" {url}')
        agent(backend, middleware=[forks])(task(execute("echo b > f"), fetch), fetch)
        assert b"-a\n+b\n" in patches[0].patch
        assert [headers["Authorization"] for _, _, headers in server.seen] == ["Bearer the-second-long-value"]

    def test_a_tool_gets_the_box_that_its_agent_works_in(self, agent):
        def mark() -> str:
            """Leave a mark."""
            with backend.get() as box:
                return box.run("echo x >> marks; wc -l < marks").stdout

        backend = threads()
        run = agent(backend, tools=[mark], middleware=[ForkMiddleware(backend)])
        first, forked, last = run(call("mark"), task(call("mark")), call("mark"))
        assert (first, report(forked), last) == ("1\n", ["2\n"], "2\n")

    def test_a_fork_waits_for_an_interrupt_to_be_answered(self, model, backend):
        saver, approve = InMemorySaver(), Command(resume={"decisions": [{"type": "approve"}]})

        def invoke(given):
            ours = threads() if isinstance(backend, ThreadBackend) else backend
            more = {"middleware": [ForkMiddleware(ours)], "interrupt_on": {"execute": True}}
            graph = create_deep_agent(chat(model.url), backend=ours, checkpointer=saver, **more)
            return graph.invoke(given, thread("t"))

        work = task(
            call("write_file", file_path="a", content="1"), execute("printf 2 >> a"), execute("cat a")
        )
        for given in ({"messages": plan(work)}, approve):
            assert invoke(given)["__interrupt__"]
            assert len(Sandbox.list()) == 2
        assert report(seen(invoke(approve))[0])[2].startswith("12\n")
        assert len(Sandbox.list()) == 1
        if isinstance(backend, ThreadBackend):
            assert invoke({"messages": plan(work)})["__interrupt__"]
            backend.destroy("t")
            assert Sandbox.list() == []

    def test_a_waiting_fork_is_resumed_under_the_present_policy(self, model, serve):
        saver, server = InMemorySaver(), serve()

        def invoke(backend, given):
            more = {"middleware": [ForkMiddleware(backend)], "interrupt_on": {"execute": True}}
            graph = create_deep_agent(chat(model.url), backend=backend, checkpointer=saver, **more)
            return graph.invoke(given, thread("t"))

        fetch = execute(f'cat a; curl -s --noproxy "" {server.url}')
        work = task(call("write_file", file_path="a", content="kept"), fetch)
        invoke(threads(secrets=[Secret("KEY", "a-long-value", [server.host])]), {"messages": plan(work)})
        assert [record.state for record in Sandbox.list()] == ["running", "stopped"]
        state = invoke(threads(), Command(resume={"decisions": [{"type": "approve"}]}))
        assert report(seen(state)[0])[1].startswith("kept")
        assert (server.seen, len(Sandbox.list()), Snapshot.list()) == ([], 1, [])

    async def test_a_cancellation_or_a_failure_ends_the_fork(self, model, backend):
        middleware = [ForkMiddleware(backend, on_finish=lambda fork, _: fork.files.read("nope"))]
        graph, slow = create_deep_agent(chat(model.url), backend=backend, middleware=middleware), Sleep()
        running = asyncio.create_task(
            graph.ainvoke({"messages": plan(task(execute(str(slow))))}, thread("t"))
        )
        assert await asyncio.to_thread(eventually, slow.count_on_host)
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        assert await asyncio.to_thread(
            eventually, lambda: len(Sandbox.list()) == 1 and not slow.count_on_host()
        )
        with pytest.raises(FileNotFoundError):
            await graph.ainvoke({"messages": plan(task())}, thread("t"))
        assert len(Sandbox.list()) == 1

    def test_mistakes(self, agent, sandlot_create):
        backend = SandlotBackend(sandlot_create("subprocess"))
        with pytest.raises(InvalidArgument, match="backend must be"):
            ForkMiddleware(backend.sandbox)
        with pytest.raises(InvalidArgument, match="plain function"):
            ForkMiddleware(backend, on_finish=asyncio.sleep)
        with pytest.raises(Unsupported, match="fork"):
            agent(backend, middleware=[ForkMiddleware(backend)])(task())
