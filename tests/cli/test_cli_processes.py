"""`sandlot ps`, `logs`, `attach`, `write`, `kill`, `stop` and `extend`."""

import json
import signal
import subprocess
import time

import pytest

from sandlot import Sandbox
from sandlot_testing.conformance._base import eventually
from support.command_line import PIPES, SANDLOT, Terminal, complaint, output, sandlot
from support.kept import state_of


def listed(box):
    return {each["id"]: each for each in json.loads(output("ps", box.id, "--json"))}


def test_ps_shows_commands_and_what_they_started_as_text(box):
    ended = box.spawn("sleep 100 & exit 3 # \x1b]52;c;evil\x07\nsecond line")
    ended.wait()
    assert eventually(lambda: box.processes()[1].command == ["sleep", "100"])
    header, first, second = output("ps", box.id).splitlines()
    assert header.split() == ["ID", "PID", "PARENT", "STATE", "STARTED", "COMMAND"]
    assert first.startswith(ended.id) and "exited (3)" in first and "\x1b" not in first
    pid = second.split()[0]
    assert second.split()[1:4] == [pid, ended.id, "running"] and second.endswith("sleep 100")
    assert "only be signalled or killed" in complaint("logs", box.id, pid)
    output("kill", box.id, pid)
    assert list(listed(box)) == [ended.id]
    assert box.id in output("ps", "-a", "-q").split()


def test_logs_prints_each_stream_and_picks_the_process_that_nobody_watched(box):
    crashed = box.spawn("seq 3; echo oops >&2; exit 1").id
    box.process(crashed).wait()
    box.spawn("echo later").wait()
    done = sandlot("logs", box.id)
    assert (done.returncode, done.stdout) == (0, b"1\n2\n3\n")
    assert crashed.encode() in done.stderr and done.stderr.endswith(b"oops\n")


def test_following_goes_on_from_the_tail_and_ctrl_c_leaves_the_process(box):
    process = box.spawn("seq 5; cat")
    next(iter(process))
    command = ["env", "--default-signal", SANDLOT, "logs", "-f", "--tail", "1", box.id, process.id[:6]]
    with subprocess.Popen(command, **PIPES) as following:
        assert following.stdout.readline() == b"5\n"
        output("write", box.id, process.id, stdin=b"six\n")
        assert following.stdout.readline() == b"six\n"
        following.send_signal(signal.SIGINT)
    output("write", box.id, process.id, "--close", stdin=b"seven\n")
    assert process.wait().stdout.split()[-2:] == ["six", "seven"]


def test_attach_passes_input_and_the_exit_code(box):
    process = box.spawn("echo ready; read code; exit $code")
    done = sandlot("attach", box.id, stdin=b"7\n")
    assert (done.returncode, done.stdout, process.wait().exit_code) == (7, b"ready\n", 7)


def test_attach_hands_over_the_terminal_and_ctrl_z_leaves(box):
    process_id = box.spawn("bash --norc", pty=True).id
    with Terminal(SANDLOT, "attach", box.id, size=(33, 101)) as terminal:
        terminal.expect("#")
        terminal.type("x=$((6 * 7)); until [ $(tput cols) = 101 ]; do :; done; stty size\r")
        terminal.expect("33 101")
        terminal.type("\x1a")
        terminal.expect(f"sandlot attach {box.id} {process_id}")
        assert terminal.wait() == 0 and terminal.settings() == terminal.before
    box.process(process_id).write("exit $x\n")
    assert box.process(process_id).wait(60).exit_code == 42


def test_attach_has_a_program_draw_again_if_its_start_is_no_longer_kept(box):
    script = "trap 'echo DRAWN AGAIN' CONT; yes $(seq -s x 100) | head -c 1200000; touch full"
    script += "; while :; do read -t 1; done"
    process_id = box.spawn(["bash", "-c", script], pty=True).id
    assert eventually(lambda: box.files.exists("full"))
    with Terminal(SANDLOT, "attach", box.id, process_id) as terminal:
        terminal.expect("DRAWN AGAIN")


def test_kill_takes_a_signal_and_goes_on_after_a_mistake(box):
    first, second = box.spawn(["sleep", "100"]), box.spawn(["sleep", "100"])
    output("kill", "-s", "term", box.id, first.id)
    assert "no process '999'" in complaint("kill", box.id, "999", second.id)
    assert (first.wait().exit_code, second.wait().exit_code) == (143, 137)
    assert f"sandlot stop {box.id}" in complaint("kill", box.id)
    assert "--signal NOPE" in complaint("kill", "-s", "NOPE", box.id, first.id)


@pytest.mark.slow
def test_stop_and_extend_leave_a_stopped_box_stopped(kept_state):
    box = Sandbox.create(keep=True, name="dev")
    box.files.write("note", "kept")
    output("stop", "dev")
    output("stop", "dev")
    assert output("ps", "dev", "-q") == "" and "has stopped" in complaint("attach", "dev")
    assert output("extend", "dev", "3h") == "It ends in 3h."
    assert state_of(box) == "stopped"
    assert Sandbox.list()[0].expires.timestamp() == pytest.approx(time.time() + 3 * 3600, abs=100)
    assert output("exec", "dev", "--", "cat", "note") == "kept"
    assert output("extend", "dev", "never") == "It has no time limit."
    assert (state_of(box), Sandbox.list()[0].expires) == ("running", None)
    assert "not a length of time" in complaint("extend", "dev", "soon")
