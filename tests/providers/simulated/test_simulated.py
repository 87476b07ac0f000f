"""The shell and files that are only in memory."""

import asyncio
import errno
import subprocess
import sys

import pytest

from sandlot import InvalidArgument, Sandbox, SandboxGone, Unavailable, Unsupported, run_sync, state_folder
from sandlot.providers.simulated import script as _script
from sandlot.tools import TOOLS
from sandlot.tools.shell import Shell
from sandlot_testing import ProviderConformance


class TestSimulated(ProviderConformance):
    provider = "simulated"


@pytest.fixture
def box(sandlot_create):
    return sandlot_create("simulated")


def test_text_tools_work_on_the_boxs_files(box):
    box.files.write("data/a.json", '[{"n": "b"}, {"n": "a"}, {"n": "b"}]')
    script = (
        "jq -r '.[].n' a.json | sort | uniq -c | awk '{print $2, $1}' | sed s/a/A/ > ../out; echo 7 | jq .+1"
    )
    assert box.run(script, cwd="data").check().output == "8\n"
    assert box.files.read_text("out") == "A 1\nb 2\n"
    wrong = box.run("jq . nope")
    assert not wrong.ok
    assert "nope" in wrong.stderr


@pytest.mark.parametrize(
    "runaway",
    [
        "sleep 50",
        "while :; do while :; do echo y; done; done",
        "sleep 50 & wait",
        "awk 'BEGIN { while (1) for (i = 0; i < 9999; i++) {} }'",
        "jq -n 'last(range(1e15))'",
    ],
)
def test_a_timeout_ends_a_runaway(box, monkeypatch, runaway):
    monkeypatch.setattr(_script, "JQ_SECONDS", 3)
    result = box.run(f"{runaway}; touch late", timeout=0.1)
    assert (result.reason, result.exit_code) == ("timeout", 124)
    assert box.run("ls; echo alive").output == "alive\n"


@pytest.mark.parametrize(
    ("runaway", "words"),
    [
        ("f() { f; }; f", "depth"),
        ("while :; do :; done", "limit"),
        ("x=a; while :; do x=$x$x; done", "limit"),
        ("awk 'BEGIN { while (1) {} }'", "limit"),
        ("jq -n 'last(range(1e15))'", "time"),
        ('echo "', "unexpected EOF"),
    ],
)
def test_without_one_it_meets_a_bound_and_says_so(box, monkeypatch, runaway, words):
    monkeypatch.setattr(_script, "JQ_SECONDS", 0.2)
    monkeypatch.setattr(_script, "MAX_ITERATIONS", 10_000)
    result = box.run(runaway, timeout=None)
    assert not result.ok
    assert words in result.stderr


async def test_commands_run_at_once_and_are_cancelled_alone(box):
    waiting = "touch $N; until [ -e go ]; do sleep 0.01; done; touch $N-done"
    tasks = [asyncio.create_task(box.aio.run(waiting, env={"N": name})) for name in "ab"]
    while len(await box.aio.files.list()) < 2:
        assert not any(task.done() for task in tasks)
    tasks[0].cancel()
    await asyncio.wait(tasks[:1])
    await box.aio.files.write("go", "")
    assert (await tasks[1]).ok
    assert [each.name for each in await box.aio.files.list()] == ["a", "b", "b-done", "go"]


def test_an_unread_command_waits_and_can_be_killed(box):
    process = box.spawn("for n in $(seq 99); do head -c 900000 /dev/zero; done; touch finished")
    next(iter(process))
    process.kill()
    assert process.wait().exit_code == 137
    assert not box.files.exists("finished")


def test_nothing_of_the_host_is_in_reach(box, serve, tmp_path):
    server = serve()
    (tmp_path / "key").write_text("secret")
    assert not box.run(f"cat {tmp_path}/key").ok
    assert "network access not configured" in box.run(f"curl http://127.0.0.1:{server.port}/").stderr


def test_what_it_cannot_do_is_refused(box, sandlot_create):
    for call in (
        lambda: box.spawn("sleep 50").write("a"),
        lambda: box.spawn("sh", pty=True),
        lambda: box.python("1"),
        lambda: box.expose(8000),
        lambda: sandlot_create("simulated", network=["example.test"]),
        lambda: sandlot_create("simulated", packages=["rich"]),
        lambda: sandlot_create("simulated", keep=True),
        lambda: sandlot_create("simulated", memory="1g", approximate_limits=True),
    ):
        with pytest.raises(Unsupported):
            call()
    with pytest.raises(InvalidArgument, match="UTF-8"):
        box.run("echo \udcff")


def test_a_file_that_is_too_large_changes_nothing(box):
    box.files.write("a", "old")
    with pytest.raises(OSError, match="too large") as failure:
        box.files.write("a", bytes(10_000_001))
    assert failure.value.errno == errno.EFBIG
    assert ([each.name for each in box.files.list()], box.files.read("a")) == (["a"], b"old")


def test_snapshots_rollbacks_and_forks(own_state, box, sandlot_create):
    box.run(r"mkdir d; printf '\377' > d/é; chmod 700 d/é; touch -d @5 d/é; ln -s d/é link; mkfifo p").check()
    before = [(each.path, each.mode, each.link_target) for each in box.files.glob("**")]
    saved, running = box.snapshot(name="one"), box.spawn("sleep 50")
    box.files.write("link", "after")
    with box.fork(2) as forks:
        forks[0].files.write("link", "fork")
        box.rollback(saved)
        assert [each.files.read("link") for each in (box, *forks)] == [b"\xff", b"fork", b"after"]
    assert running.wait().exit_code == 137
    again = sandlot_create("simulated", snapshot="one")
    assert [(each.path, each.mode, each.link_target) for each in again.files.glob("**")] == before
    assert again.files.stat("d/é").mtime == 5
    saved.delete()
    assert not list(state_folder("simulated").iterdir())


def test_the_tools_work(box):
    def call(name, **arguments):
        return run_sync(next(tool for tool in TOOLS if tool.name == name).call(box, arguments))

    assert not call("write_file", path="src/a.txt", content="one\n").is_error
    assert not call("edit_file", path="src/a.txt", old="one", new="two").is_error
    assert "two" in call("read_file", path="src/a.txt").text
    assert "a.txt" in call("search", pattern="two").text
    assert "src" in call("list_files").text
    assert call("run", command="cat src/*").text == "two"
    assert "no Python" in call("python", code="1").text


def test_the_lasting_shell_works(box):
    shell = Shell(box, timeout=5)

    def bash(command):
        return run_sync(shell.call({"command": command})).text

    bash("mkdir d; cd d; export A='a b'; B=(1 2); f() { echo in $PWD; }")
    assert bash("echo $A ${B[1]}; f; echo err >&2") == "a b 2\nin /workspace/d\nerr"
    assert bash("cd ..; exit 3") == "[Exit code 3.]"
    assert bash("echo $? $PWD") == "3 /workspace"
    shell._timeout = 0.1
    assert "timed out" in bash("sleep 50")


@pytest.mark.slow
def test_the_deepagents_backend_works(box):
    from sandlot_deepagents import SandlotBackend

    backend = SandlotBackend(box)
    assert backend.write("/notes/a.md", "one\ntwo\n").path == "/workspace/notes/a.md"
    assert backend.edit("/notes/a.md", "two", "three").occurrences == 1
    assert backend.read("/notes/a.md", offset=1).file_data["content"] == "three"
    assert [match["line"] for match in backend.grep("three").matches] == [2]
    assert [match["path"] for match in backend.glob("*.md").matches] == ["/workspace/notes/a.md"]
    assert backend.execute("cat /notes/a.md notes/a.md").output.startswith("one\nthree\n" * 2)
    assert "not found" in backend.read("/nope").error


def test_a_program_exits_cleanly_with_runaways_in_a_box():
    script = """
import sandlot
box = sandlot.Sandbox.create("simulated")
for runaway in ("while :; do echo y; done", "sleep 50", "jq -n 'last(range(1e15))'"):
    box.spawn(runaway)
print(box.run("sleep 0.1; echo alive").stdout, end="")
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, b"alive\n", b"")


def test_a_waiting_command_ends_with_its_box(box):
    process = box.spawn("sleep 50")
    box.close()
    with pytest.raises(SandboxGone):
        process.wait()


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "bashkit", None)
    with pytest.raises(Unavailable, match=r"install '\.\[simulated\]"):
        Sandbox.create("simulated")
