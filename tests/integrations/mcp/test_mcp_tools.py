"""The MCP server's tools, on real boxes."""

import asyncio
import base64
import json
import urllib.request

import pytest
from mcp import MCPError

from sandlot import Sandbox, Secret, Snapshot
from sandlot.providers.bubblewrap import BubblewrapProvider
from sandlot_testing.conformance._base import Sleep
from support.mcp_servers import EVERYTHING, in_process, until
from support.pictures import PNG

# The names and arguments are public.
ARGUMENTS = {
    "run": "command timeout wait sandbox",
    "read_file": "path offset limit encoding sandbox",
    "write_file": "path content encoding sandbox",
    "edit_file": "path old new replace_all encoding sandbox",
    "list_files": "path pattern offset sandbox",
    "search": "pattern path regex glob offset encoding sandbox",
    "python": "code timeout wait sandbox",
    "start_process": "command wait until sandbox",
    "read_process": "process wait until sandbox",
    "stop_process": "process sandbox",
    "expose_port": "port sandbox",
    "list_host_files": "local offset",
    "push": "local remote exclude overwrite sandbox",
    "pull": "remote local exclude overwrite sandbox",
    "diff": "remote offset sandbox",
    "apply": "diff paths sandbox",
    "snapshot": "name sandbox",
    "rollback": "snapshot sandbox",
    "delete_snapshot": "snapshot",
    "fork": "count sandbox",
    "create_sandbox": "",
    "list_sandboxes": "",
    "destroy_sandbox": "sandbox",
}
OPTIONAL = {"list_host_files", "push", "diff", "pull", "apply", "expose_port"}


async def test_the_whole_list_is_pinned_short_and_true(tmp_path):
    async with in_process(root=tmp_path, allow_write=True, allow_expose=True) as mcp:
        tools = (await mcp.client.list_tools()).tools
    assert {tool.name: " ".join(tool.input_schema["properties"]) for tool in tools} == ARGUMENTS
    listed = json.dumps([tool.model_dump(by_alias=True) for tool in tools])
    assert len(listed) < 16_000 and "anyOf" not in listed

    def where(hint, value):
        return {tool.name for tool in tools if getattr(tool.annotations, hint) is value}

    readers = {"read_file", "list_files", "search", "read_process", "diff", "list_sandboxes"}
    readers.add("list_host_files")
    assert where("read_only_hint", True) == readers
    assert where("destructive_hint", False) == {"create_sandbox", "snapshot", "fork", "expose_port"}
    assert where("open_world_hint", True) == set()


@pytest.mark.parametrize(
    ("settings", "missing"),
    [
        ({}, OPTIONAL),
        ({"ask": EVERYTHING}, {"expose_port"}),
        ({"root": True}, {"pull", "apply", "expose_port"}),
        ({"max_boxes": 1}, OPTIONAL | {"fork", "create_sandbox"}),
        (
            {"create": {"provider": "subprocess"}},
            OPTIONAL | {"fork", "snapshot", "rollback", "delete_snapshot"},
        ),
    ],
)
async def test_a_useless_tool_is_neither_listed_nor_callable(settings, missing, tmp_path):
    async with in_process(**({"root": tmp_path} if "root" in settings else settings)) as mcp:
        assert ARGUMENTS.keys() - await mcp.names() == missing
        for name in missing:
            with pytest.raises(MCPError, match="no tool"):
                await mcp.result(name)


async def test_what_the_provider_lacks_is_neither_listed_nor_promised():
    async with in_process(create={"provider": "simulated"}, allow_expose=True) as mcp:
        assert ARGUMENTS.keys() - await mcp.names() == OPTIONAL | {"python"}
        assert "Python" not in mcp.client.instructions


@pytest.mark.parametrize("network", [None, "public", ["a.test"]])
async def test_a_provider_that_bills_makes_no_box_until_a_call_needs_one(network, monkeypatch):
    made, make = [], BubblewrapProvider.create
    monkeypatch.setattr(BubblewrapProvider, "create", lambda *given: made.append(given) or make(*given))
    monkeypatch.setenv("SANDLOT_PROVIDER", "bubblewrap")
    secrets = [Secret("KEY", "real-0123456789", hosts=["b.test"])] * isinstance(network, list)
    settings = {"create": {"network": network, "secrets": secrets}, "allow_expose": True}

    async def told():
        # Only a real box can show its limits and packages.
        about_the_network = mcp.client.instructions.split("\n")[1]
        return about_the_network, (await mcp.client.list_tools()).tools

    async with in_process(**settings) as mcp:
        from_a_trial = await told()
    monkeypatch.setattr(BubblewrapProvider, "billed", True)
    async with in_process(**settings) as mcp:
        assert await told() == from_a_trial
        assert len(made) == 1
        assert (await mcp.text("run", command="echo up"), len(made)) == ("up", 2)


async def test_the_operators_settings_hold_and_are_told(serve):
    server = serve()
    host = f"127.0.0.1:{server.port}"
    create = {"env": {"A": "b"}, "secrets": [Secret("KEY", "real-0123456789", hosts=[host])]}
    async with in_process(create=create, idle_timeout=600) as mcp:
        assert all(part in mcp.client.instructions for part in (host, "KEY", "600 s"))
        tools = (await mcp.client.list_tools()).tools
        assert {t.name for t in tools if t.annotations.open_world_hint} == {"run", "python", "start_process"}
        assert "Extra inputs" in await mcp.error("create_sandbox", network="public")
        assert "Extra inputs" in await mcp.error("fork", network="public")
        handle = (await mcp.data("create_sandbox"))["sandbox"]
        variable, key = (await mcp.text("run", command="echo $A $KEY", sandbox=handle)).split()
        assert variable == "b" and key != "real-0123456789"


async def test_results_are_structured():
    async with in_process() as mcp:
        assert await mcp.data("write_file", path="a", content="1\n2\n") == {"path": "/workspace/a"}
        failed = await mcp.result("run", command="cat a; echo no >&2; exit 3", timeout=None, sandbox=None)
        assert failed.is_error
        assert failed.structured_content == {
            "exit_code": 3,
            "reason": "exited",
            "stdout": "1\n2\n",
            "stderr": "no\n",
            "truncated": False,
            "notes": [],
        }
        page = await mcp.data("read_file", path="a", limit=1)
        assert page == {"content": "1", "first_line": 1, "total_lines": 2, "next_offset": 1}
        assert (await mcp.data("search", pattern="2"))["matches"] == [{"path": "a", "line": 2, "text": "2"}]


async def test_python_keeps_state_and_shows_images():
    async with in_process() as mcp:
        await mcp.text("python", code=f"class Picture: _repr_png_ = lambda self: {PNG!r}\nx = 6")
        assert (await mcp.data("python", code="x * 7"))["value"] == "42"
        await mcp.text("python", code="open('a.png', 'wb').write(Picture()._repr_png_())")
        for shown in (
            await mcp.result("python", code="Picture()"),
            await mcp.result("read_file", path="a.png"),
        ):
            image = shown.content[1]
            assert (base64.b64decode(image.data), image.mime_type) == (PNG, "image/png")
            assert shown.structured_content is None


async def test_a_background_process_is_started_read_and_stopped():
    sleep = Sleep()
    command = f"echo one; until [ -e go ]; do sleep 0.01; done; echo two >&2; {sleep}"
    async with in_process() as mcp:
        first = await mcp.data("start_process", command=command, until="one", wait=60)
        assert (first["output"], first["running"]) == ("one\n", True)
        process = first["process"]
        assert list((await mcp.data("list_sandboxes"))["sandboxes"][0]["processes"]) == [process]
        await mcp.text("run", command="touch go")
        assert (await mcp.data("read_process", process=process, until="two", wait=60))["output"] == "two\n"
        other = (await mcp.data("create_sandbox"))["sandbox"]
        assert (await mcp.data("read_process", process=process, wait=0, sandbox=other))["running"]
        assert process in await mcp.error("read_process", process="nope")
        await until(sleep.count_on_host)
        assert (await mcp.data("stop_process", process=process))["exit_code"] == 137
        assert not sleep.count_on_host()


async def test_a_flood_in_the_background_is_paged_and_its_loss_told():
    async with in_process() as mcp:
        page = await mcp.data("start_process", command="seq 2000000; exit 4", wait=60)
        assert (page["exit_code"], "were dropped" in page["notes"][0]) == (4, True)
        output = page["output"]
        while page["more"]:
            page = await mcp.data("read_process", process=page["process"])
            output += page["output"]
    assert output == "".join(f"{n}\n" for n in range(1_900_000, 2_000_001))[-200_000:]


async def test_background_processes_are_bounded():
    async with in_process() as mcp:
        calls = (mcp.result("start_process", command="sleep 99", wait=0) for _ in range(34))
        started = [result for result in await asyncio.gather(*calls) if not result.is_error]
        assert len(started) == 32
        await mcp.text("stop_process", process=started[0].structured_content["process"])
        assert "hello" in await mcp.text("start_process", command="echo hello", wait=60)


async def test_a_port_is_exposed():
    async with in_process(allow_expose=True) as mcp:
        await mcp.text("write_file", path="index.html", content="hello")
        await mcp.text("start_process", command="python -m http.server 3000", until="Serving", wait=60)
        url = await mcp.text("expose_port", port=3000)
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor
        )
        with await asyncio.to_thread(opener.open, url) as answer:
            assert answer.read() == b"hello"
        results = await asyncio.gather(*(mcp.result("expose_port", port=4000 + n) for n in range(16)))
        assert [result.is_error for result in results].count(True) == 1
        assert await mcp.text("expose_port", port=3000) == url


async def test_snapshots_and_forks_work_and_end_with_the_server(own_state):
    async with in_process() as mcp:
        await mcp.text("write_file", path="a", content="good")
        name = (await mcp.data("snapshot"))["snapshot"]
        await mcp.text("snapshot", name="spare")
        assert "another name" in await mcp.error("snapshot", name="spare")
        first, second = (await mcp.data("fork", count=2))["sandboxes"]
        await mcp.text("write_file", path="a", content="bad", sandbox=first)
        assert await mcp.text("run", command="cat a", sandbox=second) == "good"
        await mcp.text("rollback", snapshot=name, sandbox=first)
        assert await mcp.text("run", command="cat a", sandbox=first) == "good"
        await mcp.text("delete_snapshot", snapshot="spare")
        assert (await mcp.data("list_sandboxes"))["snapshots"] == [name]
        assert len(Snapshot.list()) == 1
    assert (Snapshot.list(), list(own_state.glob("boxes/*")), list(own_state.glob("mcp*/*"))) == ([], [], [])


async def test_the_users_own_boxes_and_snapshots_are_out_of_reach(own_state, box):
    mine = box.snapshot(name="mine")
    async with in_process() as mcp:
        assert "no sandbox" in await mcp.error("destroy_sandbox", sandbox=box.id)
        for key in mine.id, mine.name:
            assert "no snapshot" in await mcp.error("rollback", snapshot=key)
            assert "no snapshot" in await mcp.error("delete_snapshot", snapshot=key)
    assert box.run("true").ok and Snapshot.list() == [mine]


async def test_a_live_servers_snapshots_are_left_alone_and_bounded(own_state):
    async with in_process() as mcp:
        results = await asyncio.gather(*(mcp.result("snapshot") for _ in range(21)))
        assert [result.is_error for result in results].count(True) == 1
        async with in_process():
            pass
        assert len(Snapshot.list()) == 20


async def test_first_calls_share_one_default_box(own_state):
    async with in_process() as mcp:
        assert (await mcp.data("list_sandboxes"))["sandboxes"] == list(own_state.glob("boxes/*")) == []
        await asyncio.gather(*(mcp.text("run", command=f"touch {n}") for n in range(10)))
        assert len((await mcp.data("list_files"))["entries"]) == 10
        assert len(list(own_state.glob("boxes/*"))) == 1
        await mcp.text("destroy_sandbox")
        assert list(own_state.glob("boxes/*")) == []
        assert await mcp.text("list_files") == "[Nothing found.]"


async def test_a_failed_set_up_is_told_and_takes_no_room(own_state):
    async with in_process(create={"setup": "echo broken; exit 1"}, max_boxes=1) as mcp:
        for _ in range(2):
            assert "broken" in await mcp.error("run", command="true")


async def test_every_box_counts_toward_the_most():
    async with in_process(max_boxes=3) as mcp:
        assert "room for 2 more" in await mcp.error("fork", count=3)
        results = await asyncio.gather(*(mcp.result(tool) for tool in ["fork", "create_sandbox"] * 3))
        assert [result.is_error for result in results].count(False) == 2
        last = (await mcp.data("list_sandboxes"))["sandboxes"][-1]["sandbox"]
        await mcp.text("destroy_sandbox", sandbox=last)
        assert "was destroyed" in await mcp.error("run", command="true", sandbox=last)
        await mcp.text("create_sandbox")


async def test_an_idle_box_ends_but_never_in_a_call_and_the_model_is_told(own_state):
    async with in_process(idle_timeout=0.1) as mcp:
        assert await mcp.text("run", command="touch a; sleep 0.5; ls") == "a"
        other = (await mcp.data("create_sandbox"))["sandbox"]
        await until(lambda: not list(own_state.glob("boxes/*")))
        assert "after 0.1 s without a call" in await mcp.error("list_files", sandbox=other)
        result = await mcp.result("run", command="ls")
        assert "used a new one" in result.content[0].text
        assert "used a new one" in result.structured_content["warning"]
        assert result.structured_content["stdout"] == ""


async def test_a_default_box_that_died_is_replaced():
    async with in_process() as mcp:
        await mcp.text("run", command="true")
        (listed,) = (await mcp.data("list_sandboxes"))["sandboxes"]
        await asyncio.to_thread(Sandbox.remove, listed["sandbox"])
        assert "starts the default one" in await mcp.error("run", command="true")
        assert "has died" in await mcp.text("run", command="true")
        assert await mcp.text("run", command="echo again") == "again"


async def test_destroying_a_box_answers_its_calls():
    sleep = Sleep()
    async with in_process() as mcp:
        running = asyncio.create_task(mcp.error("run", command=str(sleep)))
        waiting = asyncio.create_task(mcp.result("start_process", command=str(sleep), wait=99))
        await until(lambda: sleep.count_on_host() == 2)
        await mcp.text("destroy_sandbox")
        assert "starts the default one" in await running
        assert (await waiting).structured_content["running"] is False


async def test_a_cancelled_start_leaves_no_process():
    sleep = Sleep()
    async with in_process() as mcp:
        starting = asyncio.create_task(mcp.result("start_process", command=str(sleep), wait=99))
        await until(sleep.count_on_host)
        starting.cancel()
        await until(lambda: not sleep.count_on_host())


async def test_a_set_up_outlasts_a_client_that_gives_up(own_state, tmp_path):
    (signals := tmp_path / "signals").mkdir(0o755)
    sleep = Sleep()
    setup = f"{sleep} & until [ -e /signals/go ]; do sleep 0.01; done; touch ready"
    async with in_process(create={"setup": setup, "mounts": {"/signals": signals}}) as mcp:
        first = asyncio.create_task(mcp.result("list_files"))
        await until(sleep.count_on_host)
        first.cancel()
        await asyncio.wait([first])
        (signals / "go").touch()
        await until(Snapshot.list)
        assert await mcp.text("run", command="ls") == "ready"
