"""Calls that outlast their request, a set-up that starts early, and a box that outlasts the server."""

import pytest

from sandlot import InvalidArgument, Sandbox, Secret, Snapshot
from sandlot_testing.conformance._base import Sleep
from support.mcp_servers import MODES, User, in_process, until

GATE = "until [ -e go ]; do sleep 0.01; done"


@pytest.mark.parametrize("mode", MODES)
async def test_a_slow_command_goes_on_and_is_read_by_its_handle(mode):
    async with in_process(mode=mode) as mcp:
        command = f"echo one; {GATE}; echo two; echo a,b > out.csv; exit 3"
        first = await mcp.data("run", command=command, wait=0)
        assert first["running"] and "read_process" in first["notes"][-1]
        process = first["process"]
        more = await mcp.data("read_process", process=process, until="one", wait=0 if first["output"] else 30)
        assert first["output"] + more["output"] == "one\n"
        assert list((await mcp.data("list_sandboxes"))["sandboxes"][0]["processes"]) == [process]
        await mcp.text("write_file", path="go", content="")
        last = await mcp.result("read_process", process=process, wait=30)
    assert (last.is_error, last.content[1].name) == (True, "out.csv")
    assert [last.structured_content[key] for key in ("output", "exit_code", "running")] == ["two\n", 3, False]


async def test_no_request_is_held_past_the_servers_wait():
    sleep = Sleep()
    async with in_process(wait=0.2) as mcp:
        process = (await mcp.data("run", command=str(sleep), wait=3600))["process"]
        await until(sleep.count_on_host)
        assert (await mcp.data("read_process", process=process, wait=3600))["process"] == process
        assert (await mcp.data("start_process", command="sleep 999", wait=3600))["running"]
        await mcp.text("stop_process", process=process)
        await until(lambda: not sleep.count_on_host())


async def test_a_slow_cell_gives_its_value_and_a_stopped_one_keeps_the_variables():
    waits = "import os, time\nprint('begun')\nwhile not os.path.exists('go'): time.sleep(0.01)\n6 * 7"
    async with in_process() as mcp:
        await mcp.text("python", code="x = 1")
        process = (await mcp.data("python", code=waits, wait=0))["process"]
        await mcp.text("read_process", process=process, until="begun", wait=30)
        queued = await mcp.data("python", code="while True: pass", wait=0.2)
        assert f"waiting for {process}" in queued["notes"][0]
        await mcp.text("write_file", path="go", content="")
        assert (await mcp.data("read_process", process=process, wait=30))["output"] == "42"
        assert "has ended" in await mcp.text("stop_process", process=queued["process"])
        assert await mcp.text("python", code="x") == "1"


async def test_a_timeout_still_ends_a_command_that_has_a_handle():
    async with in_process() as mcp:
        process = (await mcp.data("run", command="sleep 99", timeout=0.5, wait=0))["process"]
        assert "timed out after 0.5 s" in await mcp.error("read_process", process=process, wait=30)


async def test_a_handle_keeps_its_output_if_the_box_ends():
    async with in_process() as mcp:
        command = f"{GATE}; echo last words; touch said; sleep 999"
        process = (await mcp.data("run", command=command, wait=0))["process"]
        await mcp.text("run", command="touch go; until [ -e said ]; do sleep 0.01; done")
        await mcp.text("destroy_sandbox")
        assert "last words" in await mcp.error("read_process", process=process, wait=30)


async def test_a_long_job_is_not_the_first_to_be_forgotten(monkeypatch):
    monkeypatch.setattr("sandlot_mcp._owner._MAX_ENDED_JOBS", 2)
    async with in_process() as mcp:
        process = (await mcp.data("start_process", command="echo result; sleep 999", wait=0))["process"]
        short = [(await mcp.data("start_process", command="true", wait=30))["process"] for _ in range(2)]
        await mcp.text("stop_process", process=process)
        await mcp.text("start_process", command="sleep 999", wait=0)
        assert "has ended" in await mcp.text("read_process", process=process)
        assert "There is no process" in await mcp.error("read_process", process=short[0])


async def test_a_handle_never_comes_to_name_a_later_servers_process():
    names = set()
    for _ in range(2):
        async with in_process() as mcp:
            names.add((await mcp.data("start_process", command="true"))["process"])
    assert len(names) == 2


async def test_the_set_up_starts_with_the_server_and_a_call_waits_for_it(own_state, tmp_path):
    (signals := tmp_path / "signals").mkdir(0o755)
    (project := tmp_path / "project").mkdir()
    sleep = Sleep()
    setup = f"{sleep} & until [ -e /signals/go ]; do sleep 0.01; done; touch ready"
    create = {"setup": setup, "mounts": {"/signals": signals}, "push": [{"local": project}]}
    async with in_process(create=create) as mcp:
        await until(sleep.count_on_host)
        waiting = await mcp.data("run", command="ls", wait=0.1)
        assert "set-up" in waiting["notes"][0] and sleep.count_on_host() == 1
        (project / "added-since").touch()
        (signals / "go").touch()
        done = await mcp.data("read_process", process=waiting["process"], wait=45)
    assert done["output"].split() == ["added-since", "ready"]


@pytest.mark.slow
class TestAKeptBox:
    @pytest.fixture(autouse=True)
    def remove(self, own_state):
        yield
        for record in Sandbox.list():
            Sandbox.remove(record.id)

    async def test_a_restart_loses_nothing(self, tmp_path):
        (root := tmp_path / "root").mkdir()
        settings = {"box": "work", "root": root, "allow_write": True, "idle_timeout": 0.01}
        async with in_process(**settings) as mcp:
            await mcp.text("push")
            await mcp.text("python", code="x = 42; open('notes', 'w').write('mine')")
            await mcp.text("snapshot", name="good")
            command = (await mcp.data("run", command=f"echo one; {GATE}; echo two", wait=0.5))["process"]
            server = (await mcp.data("start_process", command="sleep 999", wait=0))["process"]
            assert "sandlot rm work" in await mcp.error("destroy_sandbox")
        async with in_process(**settings) as mcp:
            assert await mcp.text("python", code="x") == "42"
            assert (await mcp.data("diff"))["files"] == ["A notes"]
            await mcp.text("write_file", path="go", content="")
            done = await mcp.data("read_process", process=command, wait=30)
            assert (done["output"], done["exit_code"]) == ("one\ntwo\n", 0)
            new = (await mcp.data("start_process", command="sleep 999", wait=0))["process"]
            assert list((await mcp.data("list_sandboxes"))["sandboxes"][0]["processes"]) == [server, new]
            await mcp.text("rollback", snapshot="good")
            assert await mcp.text("run", command="cat; ls") == "notes"
        assert [each.name for each in Snapshot.list()] == ["mcp/work/good"]

    async def test_the_users_own_box_is_described_and_starts_again(self, tmp_path):
        with Sandbox.create(
            keep=True, name="mine", mounts={"/data": tmp_path}, memory="512MiB", approximate_limits=True
        ) as box:
            box.files.write("a", "kept")
            box.stop()
        async with in_process(box="mine") as mcp:
            assert "at /data." in mcp.client.instructions and "memory 512 MiB" in mcp.client.instructions
            await Sandbox.attach("mine").aio.stop()
            assert "stopped" in await mcp.error("run", command="true")
            assert (await mcp.text("run", command="cat a")).endswith("was deleted.]\nkept")

    async def test_a_server_asks_about_hosts_once_another_has_left(self, serve):
        fetch = f"curl -fsS http://host.docker.internal:{serve().port}/"
        async with in_process(User(True), box="work") as second:
            async with in_process(User(), box="work") as first:
                await first.text("list_files")
                await second.text("list_files")
            await second.text("run", command=fetch)

    async def test_an_idle_server_does_not_hold_up_another_ones_connection(self, serve):
        fetch = f"curl -fsS http://host.docker.internal:{serve().port}/"
        async with in_process(User(), box="work") as first, in_process(User(True), box="work") as second:
            await first.text("list_files")
            assert "--allow localhost" in await second.error("run", command=fetch)
            assert "The user has allowed" in await second.text("run", command=fetch)

    async def test_it_has_the_secrets_that_the_flags_say_or_is_refused(self):
        def flags(*names, host="a.test"):
            return {"secrets": [Secret(name, "dummy-value", hosts=[host]) for name in names]}

        for _ in range(2):
            async with in_process(box="work", create=flags("KEY")) as mcp:
                await mcp.text("run", command="test $KEY")
        for create in flags(), flags("KEY", "MORE"), flags("KEY", host="b.test"):
            with pytest.raises(InvalidArgument, match=r"--secret KEY@a\.test"):
                async with in_process(box="work", create=create):
                    pass

    async def test_it_is_refused_if_its_settings_have_become_tighter(self, tmp_path):
        def settings(**limits):
            return {
                "secrets": [Secret("KEY", "dummy-value", hosts=["a.test"], **limits)],
                "mounts": {"/data": tmp_path},
            }

        async with in_process(box="work", create=settings()) as mcp:
            await mcp.text("list_files")
        tighter = [settings(paths=["/a"]), settings(methods=["GET"]), settings(exclusive=True)]
        for create in *tighter, settings() | {"mounts": {}}, settings() | {"deny": ["b.test"]}:
            with pytest.raises(InvalidArgument, match="other secrets, mounts or denied hosts"):
                async with in_process(box="work", create=create):
                    pass

    async def test_it_is_never_wider_than_the_flags(self, serve):
        first, second = (f"127.0.0.1:{serve().port}" for _ in range(2))
        fetch = f"curl -fsS {second}"
        async with in_process(box="work", create={"network": [first]}, box_flags=("--cpus", "1")) as mcp:
            await mcp.error("run", command=fetch)
        async with in_process(
            box="work", create={"network": [first, second]}, box_flags=("--cpus", "1")
        ) as mcp:
            await mcp.text("run", command=fetch)
        async with in_process(box="work", create={"network": [first]}, box_flags=("--cpus", "1")) as mcp:
            await mcp.error("run", command=fetch)
        for settings, said in [
            ({"box_flags": ("--cpus", "1")}, f"made with --allow {first}"),
            ({"create": {"network": [first]}}, "flags that it was made with"),
        ]:
            with pytest.raises(InvalidArgument, match=said):
                async with in_process(box="work", **settings):
                    pass
