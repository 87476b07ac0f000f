"""Real containers of an image that has only busybox."""

import subprocess

import pytest

from engines.cell import BUSYBOX
from sandlot import Sandbox, SandboxGone, SandlotError, Unsupported
from sandlot_testing.conformance._base import Sleep, eventually

ENGINES = [pytest.param(name, marks=pytest.mark.engine(name)) for name in ("docker", "podman", "gvisor")]
on_each = pytest.mark.parametrize("provider", ENGINES)
on_docker = pytest.mark.parametrize("provider", ENGINES[:1])


@on_each
def test_a_round_of_work(sandlot_create, provider, tmp_path, guard):
    box, doomed, spared = sandlot_create(provider, image=BUSYBOX), Sleep(), Sleep()
    (project := tmp_path / "project").mkdir()
    (project / "a.txt").write_text("one\n")
    box.push(project)
    assert box.run(f"{spared} & sed -i s/one/$WORD/ a.txt", env={"WORD": "two"}).ok
    box.diff().apply()
    assert (project / "a.txt").read_text() == "two\n"
    assert [match.line for match in box.files.grep("t.o", regex=True)] == [1]
    assert box.run("cat", stdin=bytes(range(256)) * 3000).stdout_bytes == bytes(range(256)) * 3000

    process = box.spawn(f"setsid {doomed} & {doomed}; :")
    assert eventually(lambda: len(running(box, doomed)) == 2)
    process.kill()
    assert (len(running(box, doomed)), len(running(box, spared))) == (0, 1)
    assert box.run(f"{guard} kill -9 -1", timeout=60).exit_code != 99
    assert box.run("cat a.txt").stdout == "two\n"


@on_docker
def test_it_is_kept_and_rolled_back(sandlot_create, provider):
    box = sandlot_create(provider, image=BUSYBOX, keep=True)
    box.files.write("a", "before")
    saved = box.snapshot()
    try:
        box.files.write("a", "after")
        box.rollback(saved)
        with Sandbox.attach(box.id) as again:
            assert again.run("cat a").stdout == "before"
    finally:
        box.destroy()
        saved.delete()


@on_docker
def test_a_timeout_ends_a_command_that_fills_the_process_table(sandlot_create, provider, guard):
    box = sandlot_create(provider, image=BUSYBOX, pids=60)
    fill = "for n in $(seq 100); do (sleep 50 &); done 2>/dev/null"
    process = box.spawn(f"{guard} command eval '{fill}'; while :; do read -t 1 line; done")
    assert eventually(lambda: not starts(box))
    assert process.wait(0.1).reason == "timeout"
    assert eventually(lambda: starts(box))


@on_docker
@pytest.mark.parametrize("room", range(7))
def test_nothing_hangs_with_room_for_only_a_few_processes(sandlot_create, provider, room):
    box = sandlot_create(provider, image=BUSYBOX, pids=60)
    box.files.write("a", "kept")
    calls = [lambda: box.run("true"), lambda: box.files.write("b", bytes(200_000)), box.files.list]
    limit_processes(box, 1 + room)
    for call in calls:
        try:
            call()
        except (SandlotError, OSError) as error:
            assert "stopped answering" not in str(error)
    limit_processes(box, 60)
    assert box.run("cat a").stdout == "kept"


@on_docker
def test_a_network_policy_is_refused(sandlot_create, provider):
    with pytest.raises(Unsupported, match="network policy"):
        sandlot_create(provider, image=BUSYBOX, network=["example.test"])


def starts(box):
    try:
        return box.run("echo alive").stdout == "alive\n"
    except SandboxGone:
        raise
    except SandlotError:
        return False


def limit_processes(box, most):
    subprocess.run(["docker", "update", f"--pids-limit={most}", box.info.native_id], check=True)


def running(box, sleep):
    return [line for line in box.run("ps -o args").stdout.splitlines() if line.strip() == str(sleep)]
