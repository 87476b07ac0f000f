"""Images without Python, where commands and files go through sh."""

import asyncio
import os
import shutil
from typing import ClassVar

import pytest

from sandlot import ProviderError, SandboxGone, Secret, Unsupported, state_folder
from sandlot.base.loop import soon
from sandlot.providers import Output
from sandlot_testing.conformance._base import Sleep, eventually
from sandlot_testing.conformance._commands import CommandTests
from sandlot_testing.conformance._files import FileTests
from sandlot_testing.conformance._isolation import IsolationTests
from support import bare
from support.bare import registered  # noqa: F401

pytestmark = pytest.mark.needs("busybox", "dash")


@pytest.mark.slow
class TestBusybox(IsolationTests, CommandTests, FileTests):
    provider = "bare"
    create_args: ClassVar = {"image": "busybox"}


@pytest.fixture(params=["busybox", "debian"])
def either(request, sandlot_create):
    return sandlot_create("bare", image=request.param)


@pytest.fixture
def create(sandlot_create):
    return lambda **arguments: sandlot_create("bare", image="busybox", **arguments)


def own(box):
    return box.aio._keeper.box


def test_every_byte_gets_through_a_command_and_its_env(either):
    odd = os.fsdecode(bytes(range(1, 256)))
    assert either.run(["printf", "%s", odd]).stdout_bytes == bytes(range(1, 256))
    assert either.run('printf %s "$A"', env={"A": odd + "\n"}).stdout_bytes == bytes(range(1, 256)) + b"\n"
    long = either.run(f"cat <<'EOF'\n{odd * 1000}\nEOF\ncat >&2; exit 7", stdin=bytes(range(256)) * 1000)
    assert long.stdout_bytes == bytes(range(1, 256)) * 1000 + b"\n"
    assert (long.stderr_bytes, long.exit_code) == (bytes(range(256)) * 1000, 7)


def test_a_value_is_in_no_argument_list_and_no_file(either):
    look = "grep -l 's3[c]ret' /proc/[0-9]*/cmdline; find /tmp /dev/shm -mindepth 1; echo ${#KEY}"
    assert either.run(look, env={"KEY": "s3cret"}).stdout == "6\n"


def test_a_command_is_clean_of_the_shells_that_start_it(either):
    assert either.run("env | grep _s_; ls /proc/$$/fd; :").stdout.split() == ["0", "1", "2"]
    ignored = either.run(["grep", "SigIgn", "/proc/self/status"]).stdout.split()[1]
    # Of SIGINT, SIGQUIT and SIGPIPE.
    assert int(ignored, 16) & 0b1000000000110 == 0


def test_a_signal_is_told_from_an_exit_code(either):
    assert [either.run(command).reason for command in ("kill -9 $$", "exit 137")] == ["signal", "exited"]


def test_a_timeout_ends_its_own_tree_alone(either):
    doomed, spared = Sleep(), Sleep()
    either.run(f"{spared} &")
    process = either.spawn(f"{doomed} & (env -i setsid {doomed} &); trap '' TERM; {doomed}")
    assert eventually(lambda: doomed.count(either) == 3)
    assert process.wait(0.01).reason == "timeout"
    assert (doomed.count(either), spared.count(either)) == (0, 1)


def test_nothing_is_left_of_a_command(either):
    either.run("head -c 900000 /dev/zero", stdin="unread")
    either.spawn("yes").wait(0.1)
    either.run("(sleep 0.2; head -c 900000 /dev/zero) &")

    def sessions():
        processes = map(str.split, either.run("cat /proc/[0-9]*/stat").stdout.splitlines())
        return {fields[5] for fields in processes if fields[2] != "Z"}

    # The server's, and those of this command and its runner.
    assert eventually(lambda: len(sessions()) == 3)


@pytest.mark.parametrize("attack", ["kill -9 -1", "for s in INT TERM HUP STOP QUIT; do kill -$s 1; done"])
def test_the_box_outlives_an_attack_on_its_shells(either, guard, attack):
    bystander = either.spawn(str(Sleep()))
    assert either.run(guard + attack, timeout=60).reason in ("exited", "signal")
    assert either.run("echo alive").stdout == "alive\n"
    bystander.kill()
    assert bystander.wait().exit_code == 137


def test_file_permissions_and_hard_links_are_heeded(either):
    either.run(
        "echo a > fixed; chmod 444 fixed; echo a > one; ln one two; mkdir -p shut/in; chmod 0 shut"
    ).check()
    for call in (lambda: either.files.write("fixed", "b"), lambda: either.files.list("shut")):
        with pytest.raises(PermissionError):
            call()
    assert either.files.grep("b").incomplete == "unreadable"
    either.files.write("one", "b")
    assert either.files.read("two") == b"b"
    either.files.remove("shut", recursive=True)


def test_what_it_cannot_do_is_declared_and_refused(create):
    box = create()
    assert not box.info.capabilities & {"pty", "egress", "python", "ports"}
    assert "no terminals" in box.info.waived[8]
    for call, words in (
        (lambda: box.spawn("sh", pty=True), "terminals"),
        (lambda: box.python("1"), "Python"),
        (lambda: box.expose(8000), "port"),
        (lambda: box.grant(network=["example.test"]).__enter__(), "network policy"),
        (lambda: box.run("true", env={"a.b": "c"}), "'a.b'"),
    ):
        with pytest.raises(Unsupported, match=words):
            call()


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"network": ["example.test"]}, "network policy"),
        ({"secrets": [Secret("KEY", "a-value-0123456789", hosts=["example.test"])]}, "secrets"),
        ({"memory": "1g", "approximate_limits": True}, "memory=1 GiB"),
        ({"audit": "processes"}, "audit"),
    ],
)
def test_what_was_asked_for_is_never_dropped(create, own_state, asked, words):
    with pytest.raises(Unsupported, match=words):
        create(**asked)
    assert not list(state_folder("bare").iterdir())


def test_no_file_grows_past_an_approximate_disk(create):
    result = create(disk="8MiB", approximate_limits=True).run("head -c 9000000 /dev/zero > big")
    assert result.reason == "disk"


def test_a_missing_tool_is_named(sandlot_create, monkeypatch):
    monkeypatch.setattr(bare, "_GNU", bare._GNU.replace("setsid", ""))
    with pytest.raises(Unsupported, match=r"no Python.*without setsid"):
        sandlot_create("bare", image="debian")


def test_snapshots_rollbacks_and_forks(create):
    box, sleep = create(), Sleep()
    box.files.write("a", "before")
    running = box.spawn(f"read go; echo went on; {sleep}")
    saved = box.snapshot()
    running.write("\n")
    assert next(iter(running)).text == "went on\n"
    box.files.write("a", "after")
    with box.fork(1) as (fork,):
        box.rollback(saved)
        assert [each.run("cat a").stdout for each in (box, fork)] == ["before", "after"]
    assert (running.wait().exit_code, sleep.count(box)) == (137, 0)


def test_a_lost_stream_is_replaced(create):
    box = create()
    box.files.write("a", "still here")
    running = box.spawn(str(Sleep()))
    soon(lambda: own(box).process.events.put_nowait(Output("stdout", b"x" * 10_000)))
    with pytest.raises(ProviderError, match="an endless line, and is back"):
        running.wait()
    assert box.run("cat a").stdout == "still here"


async def test_a_box_that_is_deleted_from_outside_is_gone(create):
    box = await asyncio.to_thread(create)
    running = await box.aio.spawn(str(sleep := Sleep()))
    # Or it could end by itself, for want of its program.
    assert await asyncio.to_thread(eventually, sleep.count_on_host)
    shutil.rmtree(own(box).root)
    own(box).process.popen.kill()
    for call in (running.wait, lambda: box.aio.files.read("a")):
        with pytest.raises(SandboxGone, match="deleted"):
            await call()


def test_a_script_is_not_in_the_process_list(either):
    script = "cat /proc/[0-9]*/cmdline; env; ls /proc/self/fd; : a-word-of-the-script"
    for env in ({}, {"BASH_ENV": "/missing"}):
        listed = either.run(script, env=env).check().stdout
        assert "a-word" not in listed and listed.endswith("\n0\n1\n2\n3\n")
