"""SandlotBackend, by itself and under a real deep agent."""

import asyncio
import base64
import os
import secrets

import pytest
from deepagents import create_deep_agent

from sandlot import AsyncSandbox, InvalidArgument, SandboxGone
from sandlot.keeper.context import BoxContext
from sandlot_deepagents import SandlotBackend
from sandlot_testing import Reply, ScriptedModel, ToolCall
from sandlot_testing.conformance._base import Sleep, eventually
from support.chat import TASK, chat

PROVIDERS = pytest.mark.parametrize("provider", ["bubblewrap", "subprocess"])


@pytest.fixture
def backend(box):
    return SandlotBackend(box)


def agent(model, box):
    return create_deep_agent(chat(model.url), backend=SandlotBackend(box))


def what_the_model_saw(box, *turns):
    with ScriptedModel([*turns, "Done."]) as model:
        assert agent(model, box).invoke(TASK)["messages"][-1].text == "Done."
    return ["\n".join(request.tool_results) for request in model.requests[1:]]


def execute(command, **more):
    return ToolCall("execute", {"command": command, **more})


def write(path, content):
    return ToolCall("write_file", {"file_path": path, "content": content})


class TestPaths:
    @PROVIDERS
    def test_a_relative_name_means_the_same_to_the_shell(self, sandlot_create, provider):
        box, name = sandlot_create(provider), f"primes{secrets.token_hex(4)}.py"
        wrote, ran, listed, read = what_the_model_saw(
            box,
            write(name, "print(2, 3, 5)"),
            execute(f"python {name} | tee out.txt"),
            ToolCall("ls", {"path": "."}),
            ToolCall("read_file", {"file_path": "out.txt"}),
        )
        assert f"{box.workdir}/{name}" in wrote
        assert ran.startswith("2 3 5\n")
        assert f"{box.workdir}/out.txt" in listed
        assert "2 3 5" in read
        assert not os.path.lexists(f"/{name}")

    def test_an_absolute_name_means_the_same_to_the_shell(self, backend):
        backend.write("/src/a.txt", "one")
        backend.edit("/src/a.txt", "one", "two")
        assert backend.execute("cat /src/a.txt src/a.txt; printf three > /src/a.txt").output == "twotwo"
        assert backend.read("/workspace/src/a.txt").file_data["content"] == "three"
        backend.delete("/src")
        assert backend.execute("ls -A; mkdir /src; printf four > /src/b").output == ""
        assert backend.read("/src/b").file_data["content"] == "four"

    def test_a_name_that_the_system_has_too(self, box):
        box.files.write("etc/settings", "mine")
        _, imported, read, deleted, _, ran = what_the_model_saw(
            box,
            write("lib/util.py", "print(42)"),
            execute("python lib/util.py"),
            ToolCall("read_file", {"file_path": "etc/settings"}),
            ToolCall("delete", {"file_path": "lib"}),
            write("tmp/a.py", ""),
            execute("python tmp/a.py"),
        )
        assert imported.startswith("42")
        assert "mine" in read
        assert "folder of the system" in deleted
        assert "is at /tmp/a.py" in ran

    def test_a_command_that_meets_the_link_is_told_so(self, backend):
        backend.write("/p.py", "1")
        assert backend.execute("cat /p.py; sed -i s/1/2/ p.py").output == "1"
        assert "only a symlink to /workspace/p.py" in backend.execute("rm /p.py").output

    def test_a_name_that_is_not_utf_8(self, box):
        _, found = what_the_model_saw(
            box, execute(r"echo hit > $'\xe9'"), ToolCall("grep", {"pattern": "hit"})
        )
        assert r"/workspace/\udce9" in found

    def test_a_glob_may_be_a_whole_path(self, backend):
        backend.write("/tmp/q.py", "")
        assert backend.glob("/tmp/*.py").matches == backend.glob("/tmp/*.py", "/tmp").matches != []

    def test_without_a_root_of_its_own_the_shell_is_told_the_way(self, sandlot_create):
        box = sandlot_create("subprocess")
        _, ran = what_the_model_saw(box, write("/only-mine.py", ""), execute("python /only-mine.py"))
        assert f"is at {box.workdir}/only-mine.py" in ran

    @PROVIDERS
    def test_a_large_result_is_kept_in_the_box_and_out_of_the_work(self, sandlot_create, provider):
        box = sandlot_create(provider)

        def read_it_back(request):
            path = next(word for word in request.tool_results[0].split() if "/large_tool_results/" in word)
            return ToolCall("read_file", {"file_path": path, "offset": 49_999, "limit": 1})

        grep = ToolCall(
            "grep", {"pattern": "77777", "path": "/large_tool_results/", "output_mode": "content"}
        )
        preview, page, found = what_the_model_saw(box, execute("seq 100000"), read_it_back, grep)
        assert len(preview) < 10_000
        assert "50000" in page
        assert "77777: 77777" in found
        assert box.files.list() == []
        assert not os.path.lexists("/large_tool_results")

    def test_a_search_from_the_root_finds_the_work_first(self, backend):
        backend.write("/a.py", "")
        assert backend.glob("/workspace/**/*.py").matches[0]["path"] == "/workspace/a.py"
        assert backend.grep("", "/", max_count=0).truncated
        backend.write("/a.py", "import os")
        assert backend.grep("import os", "/", max_count=1).matches[0]["path"] == "/workspace/a.py"


class TestFailuresReachTheModel:
    def test_a_timeout_and_a_memory_kill(self, sandlot_create, guard):
        box = sandlot_create(memory="128MiB", approximate_limits=True)
        hog = "python -c 'import time; held = b\"x\" * (400 << 20); time.sleep(20)'"
        slow, big, after = what_the_model_saw(
            box,
            execute("echo so far; sleep 50", timeout=1),
            execute(guard + hog),
            execute("echo fine", timeout=0),
        )
        assert "so far" in slow
        assert "timed out after 1 s" in slow
        assert "memory limit is 128 MiB" in big
        assert after.startswith("fine")

    @pytest.mark.parametrize(
        "path", ["/nope/a", "/proc/1/mem/a", "a\0b", "/" + "x" * 5000, "/\ud800"], ids=range(5)
    )
    def test_no_bad_path_raises(self, backend, path):
        assert backend.ls(path).error
        assert backend.read(path).error
        assert backend.edit(path, "a", "b").error
        assert backend.delete(path).error
        assert backend.grep("a", path).error
        assert backend.glob("*", path).error
        assert backend.download_files([path])[0].error

    def test_no_bad_argument_raises(self, backend):
        backend.write("/a", "a")
        assert "NUL" in backend.execute("a\0b").output
        assert "timeout=-1" in backend.execute("true", timeout=-1).output
        assert "read-only" in backend.write("/opt/sandlot/a", "").error
        assert "empty" in backend.edit("/a", "", "b").error
        assert backend.glob("../*").error
        assert backend.glob("{1..99999}").error
        assert backend.read("/a", offset=-5).start_line == 1
        assert backend.read("/a", limit=-1).no_lines_requested
        assert "past its end" in backend.read("/a", offset=9).error

    def test_a_dead_box_raises(self, box, backend):
        box.destroy()
        for call in (
            backend.execute,
            backend.ls,
            backend.read,
            backend.glob,
            lambda a: backend.download_files([a]),
        ):
            with pytest.raises(SandboxGone):
                call("/a")

    def test_the_wrong_thing_is_not_taken_for_a_box(self):
        with pytest.raises(InvalidArgument, match="not str"):
            SandlotBackend("bubblewrap")


def test_reading(box, backend):
    box.files.write("utf16.txt", "caf\u00e9\r\nb\r\nc".encode("utf-16"))
    page = backend.read("/utf16.txt", limit=2)
    assert page.file_data["content"] == "caf\u00e9\nb\n\n[The file's encoding is taken to be utf-16.]"
    assert (page.end_line, page.total_lines, page.next_offset) == (2, 3, 2)
    box.files.write("blob", b"\0\xff")
    assert base64.b64decode(backend.read("/blob").file_data["content"]) == b"\0\xff"


def test_each_file_tool_is_one_round_trip_and_no_command(backend, monkeypatch):
    events = []
    monkeypatch.setattr(BoxContext, "event", lambda _, kind, **__: events.append(kind))
    results = [
        backend.write("/new/a.txt", "a"),
        backend.read("/new/a.txt"),
        backend.edit("/new/a.txt", "a", "b"),
        backend.ls("/new"),
        backend.grep("b"),
        backend.glob("*.txt"),
        backend.delete("/new"),
    ]
    assert [result.error for result in results] == [None] * 7
    assert events == ["file"] * 7


async def test_an_async_agent_runs_its_tools_at_once():
    meet = [
        execute("touch a; until [ -e b ]; do sleep 0.02; done; echo A", timeout=60),
        execute("touch b; echo B"),
    ]
    async with await AsyncSandbox.create() as box:
        with ScriptedModel([Reply("Both.", meet), "Done."]) as model:
            async for _ in agent(model, box).astream(TASK, stream_mode="messages"):
                pass
    assert [result[0] for result in model.requests[1].tool_results] == ["A", "B"]


async def test_cancelling_the_agent_ends_its_command(box):
    sleep = Sleep()
    with ScriptedModel([execute(str(sleep))]) as model:
        task = asyncio.create_task(agent(model, box).ainvoke(TASK))
        assert await asyncio.to_thread(eventually, lambda: sleep.count(box))
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
    assert await asyncio.to_thread(eventually, lambda: sleep.count(box) == 0)
