"""Conformance tests of isolation and limits."""

import logging
import os
import secrets
import socket
import sys
from pathlib import Path

import pytest

from sandlot import Sandbox, SandboxGone, Unsupported

from ._base import (
    Create,
    Sleep,
    WithOwnState,
    create_with_limit,
    eventually,
    host_command_lines,
    own_box,
    skip_if_simulation_waives,
    skip_if_waived,
    skip_without,
)

MIB = 1 << 20


def hog(mebibytes: int, seconds: float) -> str:
    """Return a command that holds that much memory for that long, or until a file named `over` exists."""
    wait = 'while time.time() < end and not os.path.exists("over"): time.sleep(0.1)'
    hold = f'import os, time; held = b"x" * ({mebibytes} << 20); end = time.time() + {seconds}'
    return f"python -I -S -c '{hold}\n{wait}'"


class IsolationTests(WithOwnState):
    """Rules 1, 2, 7, 8 and 12: what a box keeps out, and what it withstands."""

    @pytest.mark.parametrize(
        ("name", "value"), [("memory", 256 * MIB), ("cpus", 0.5), ("disk", 64 * MIB), ("pids", 64)]
    )
    def test_rule_1_a_limit_is_enforced_or_refused(self, create: Create, name: str, value: float) -> None:
        try:
            box = create(**{name: value})
        except Unsupported as refusal:
            assert name in str(refusal)
        else:
            limit = next(limit for key, limit in box.info.limits.items() if key == name)
            assert (limit.value, limit.enforcement) == (value, "enforced")

    def test_rule_1_every_limit_says_how_it_is_held(self, box: Sandbox) -> None:
        assert set(box.info.limits) == {"cpus", "memory", "disk", "pids"}
        for limit in box.info.limits.values():
            assert limit.how
            assert (limit.value is None) == (limit.enforcement == "none")

    def test_rule_1_a_mount_is_read_only_or_refused(
        self, create: Create, box: Sandbox, tmp_path: Path
    ) -> None:
        (tmp_path / "a.txt").write_text("host")
        if "mounts" not in box.info.capabilities:
            with pytest.raises(Unsupported, match="mounts"):
                create(mounts={"/data": tmp_path})
            return
        box = create(mounts={"/data": tmp_path})
        assert box.files.read_text("/data/a.txt") == "host"
        assert box.run("echo box > /data/a.txt || touch /data/b.txt || rm /data/a.txt").exit_code != 0
        with pytest.raises(OSError, match="Read-only"):
            box.files.write("/data/a.txt", "box")
        assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a.txt", "host")]

    def test_rules_1_and_12_are_not_waived(self, box: Sandbox) -> None:
        assert not {1, 12} & set(box.info.waived)

    def test_rule_2_no_host_variable_goes_in(self, create: Create, monkeypatch: pytest.MonkeyPatch) -> None:
        canary = secrets.token_hex(8)
        monkeypatch.setenv("SOME_TOKEN", canary)
        seen = create(env={"ASKED": "for"}).run("env; cat /proc/$PPID/environ").output
        assert "ASKED=for" in seen
        assert canary not in seen

    def test_rule_2_no_host_folder_is_there(self, box: Sandbox, tmp_path: Path) -> None:
        skip_if_waived(box, 2)
        (tmp_path / "key").touch()
        # Files only: a folder may stand empty in the box, on the way to where Python is installed.
        own = [
            path for folder in (Path.home(), Path.cwd()) for path in folder.glob("*") if os.path.isfile(path)
        ]
        for path in (tmp_path / "key", Path(__file__), *own):
            assert not box.files.exists(path.as_posix())

    def test_rule_2_no_host_socket_can_be_reached(self, box: Sandbox) -> None:
        skip_without(box, "python")
        skip_if_waived(box, 2)
        with socket.create_server(("127.0.0.1", 0)) as server:
            dial = f"import socket; socket.create_connection({server.getsockname()}, 5)"
            assert box.run(["python", "-c", dial]).exit_code == 1
            server.setblocking(False)
            with pytest.raises(BlockingIOError):
                server.accept()

    def test_rule_2_the_projects_packages_are_not_there(self, box: Sandbox) -> None:
        skip_without(box, "python")
        assert "ModuleNotFoundError" in box.run(["python", "-c", "import sandlot"]).stderr
        assert box.run(["python", "-c", "import sys; print(sys.prefix)"]).check().stdout.strip() != sys.prefix

    @pytest.mark.parametrize(("processes", "each"), [(1, 400), (16, 22)])
    def test_rule_7_out_of_memory_says_so(
        self, create: Create, box: Sandbox, guard: str, processes: int, each: int
    ) -> None:
        skip_without(box, "python")
        box = create(memory="256MiB", approximate_limits=True)
        skip_if_waived(box, 7)
        script = f"for _ in $(seq {processes}); do {{ {hog(each, 100)} || : > over; }} & done; wait"
        result = box.run(guard + script, timeout=120)
        assert result.reason == "memory"
        assert "256 MiB" in result.explanation
        assert not result.ok
        assert box.run("echo alive").check().stdout == "alive\n"

    def test_rule_7_another_command_is_not_blamed(self, create: Create, box: Sandbox, guard: str) -> None:
        skip_without(box, "python")
        skip_without(box, "stdin")
        box = create(memory="128MiB", approximate_limits=True)
        skip_if_waived(box, 7)
        # It asks for no memory meanwhile. If it did, the kernel could take it as a second victim.
        innocent = box.spawn("echo ready; read -r _")
        assert next(iter(innocent)).text.startswith("ready")
        result = box.run(guard + hog(400, 20))
        assert (result.reason, result.exit_code) == ("memory", 137)
        innocent.write("\n")
        ended = innocent.wait(60)
        assert (ended.reason, ended.exit_code) == ("exited", 0)

    def test_rule_7_a_signal_is_named(self, box: Sandbox) -> None:
        skip_if_simulation_waives(box, 7)
        result = box.run("kill -TERM $$")
        assert (result.reason, result.exit_code) == ("signal", 143)
        assert "SIGTERM" in result.explanation

    @pytest.mark.parametrize(
        "attack",
        [
            "kill -9 -1",
            "for p in /proc/[0-9]*; do [ $p = /proc/$$ ] || kill -9 ${p#/proc/}; done",
            "for s in INT TERM HUP STOP QUIT ABRT; do kill -$s $PPID; done",
        ],
    )
    @own_box
    def test_rule_8_killing_every_process(self, box: Sandbox, guard: str, attack: str) -> None:
        skip_if_waived(box, 8)
        box.run(f"{Sleep()} &")
        assert box.run(guard + attack, timeout=60).exit_code != 99
        assert box.run("echo alive").check().stdout == "alive\n"

    def test_rule_8_filling_the_process_table(self, create: Create, guard: str) -> None:
        box = create_with_limit(create, pids=40)
        skip_if_waived(box, 8)
        fill = "import os, time\ntry:\n for n in range(200): os.fork() or (time.sleep(60), os._exit(0))\n"
        box.files.write("fill.py", fill + "except OSError: print(n)")
        guest_is_init = box.run("echo $PPID").stdout == "1\n"
        assert 20 < int(box.run(guard + "exec python fill.py").stdout) < 40
        assert box.files.grep("fork")
        cleared = box.run(guard + "kill -9 -1; echo cleared")
        # Any other guest is killed too, and its commands' output with it.
        assert cleared.stdout == "cleared\n" or (not guest_is_init and cleared.reason == "signal")
        assert eventually(lambda: box.run("echo alive | cat", timeout=5).stdout == "alive\n")

    def test_rule_8_a_fork_bomb_ends_with_its_timeout(self, create: Create, guard: str) -> None:
        box = create_with_limit(create, pids=100)
        skip_if_waived(box, 8)
        bomb = "b() { [ $1 -lt 9 ] && { b $(($1 + 1)) & b $(($1 + 1)) & }; sleep 30; }; b 0; sleep 30"
        assert box.run(guard + bomb, timeout=1).reason == "timeout"
        assert box.run("for _ in $(seq 50); do true & done; wait").output == ""

    def test_rule_8_filling_the_disk(self, create: Create, guard: str) -> None:
        box = create_with_limit(create, disk="32MiB")
        skip_if_waived(box, 8)
        fill = "for n in $(seq 40); do head -c 4000000 /dev/zero > fill$n || exit 1; sleep 0.05; done"
        result = box.run(guard + fill)
        assert result.reason == "disk" or "No space left" in result.stderr
        assert sum(file.size for file in box.files.list()) < 100 * MIB
        assert box.run(guard + "rm fill*; echo alive > a; cat a").stdout == "alive\n"

    @own_box
    def test_rule_8_deleting_the_workspace(self, box: Sandbox) -> None:
        box.files.remove(box.workdir)
        assert box.run("pwd").check().stdout.strip() == box.workdir
        box.files.remove(box.workdir)
        box.files.write("a.txt", "back")
        assert box.run("cat a.txt").stdout == "back"

    @own_box
    def test_rule_8_deleting_everything(self, box: Sandbox, guard: str) -> None:
        skip_if_waived(box, 8)
        box.files.write("json.py", "raise SystemExit")
        doomed = '"$(command -v python)" /usr/bin/python* /opt/venv /etc /tmp ~ /lib /lib64'
        assert box.run(f"{guard} rm -rf {doomed}").exit_code != 99
        box.files.write("a.txt", "one")
        assert box.files.edit("a.txt", "one", "two") == 1
        assert [match.text for match in box.files.grep("t.o", "a.txt", regex=True)] == ["two"]

    @own_box
    def test_rule_8_calls_on_a_dead_box_raise(self, box: Sandbox) -> None:
        waited, read = box.spawn(str(Sleep())), box.spawn(f"yes; {Sleep()}")
        box.destroy()
        for call in (waited.wait, lambda: list(read), lambda: box.run("true"), lambda: box.files.read("a")):
            with pytest.raises(SandboxGone, match=box.id):
                call()

    def test_rule_12_no_value_is_shown_or_stored(
        self, create: Create, boxes: Path, caplog: pytest.LogCaptureFixture
    ) -> None:
        value = secrets.token_hex(8)
        with caplog.at_level(logging.DEBUG, "sandlot"):
            box = create(env={"TOKEN": value})
            result = box.run('[ "${#TOKEN}${#OTHER}" = 1616 ]', env={"OTHER": value}).check()
        assert value not in repr((box, box.aio, box.info, result)) + caplog.text
        assert not any(value.encode() in line for line in host_command_lines())
        assert not any(value in path.read_text() for path in boxes.glob("*/*.json"))
