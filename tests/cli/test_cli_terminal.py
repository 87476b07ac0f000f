import os
import signal
import termios

import pytest

from support.command_line import SANDLOT, Terminal, sandlot


def test_escapes_do_not_reach_a_terminal():
    with Terminal(SANDLOT, "run", r"printf '\033]52;c;x\a\302\233 ok'") as terminal:
        assert (terminal.wait(), terminal.screen) == (0, rb"\x1b]52;c;x\x07\x9b ok")


def test_a_diff_sends_a_terminal_no_escape(tmp_path):
    script = r"printf '\033]0;title\a\rhidden\r\n' >$'name\e[2J'; mkfifo $'pipe\e[2J'"
    env = os.environ | {"NO_COLOR": "1"}
    with Terminal(SANDLOT, "run", "--push", tmp_path, "--diff", "--apply", script, env=env) as terminal:
        assert terminal.wait() == 0
    assert b"\x1b" not in terminal.screen
    assert rb"+\x1b]0;title\x07\x0dhidden\x0d" in terminal.screen


def test_typing_is_passed_on_only_when_asked():
    with Terminal(SANDLOT, "run", "cat") as terminal:
        assert terminal.wait() == 0
    with Terminal(SANDLOT, "run", "-i", "tr a b") as terminal:
        terminal.type("aaa\n\x04")
        terminal.expect("bbb")
        assert terminal.wait() == 0


def test_ctrl_c_ends_a_command():
    with Terminal(SANDLOT, "run", "echo ready; sleep 50") as terminal:
        terminal.expect("ready")
        terminal.type("\x03")
        assert terminal.wait() == 130


def test_a_terminal_starts_at_the_right_size():
    with Terminal(SANDLOT, "run", "-it", "stty", "size", size=(31, 97)) as terminal:
        assert (terminal.wait(), terminal.screen) == (0, b"31 97\r\n")


def test_a_shell_is_a_real_terminal():
    with Terminal(SANDLOT, "shell", "-e", "PS1=") as terminal:
        terminal.type("echo $((6 * 7))\n")
        terminal.expect("42")
        assert not terminal.settings()[3] & (termios.ICANON | termios.ECHO | termios.ISIG)
        terminal.resize(40, 132)
        terminal.type("until [ \"$(stty size)\" = '40 132' ]; do sleep 0.02; done; echo re''sized\n")
        terminal.expect("resized")
        terminal.type("sh -c 'echo as\"\"leep; exec sleep 500'\n")
        terminal.expect("asleep")
        terminal.type("\x03")
        terminal.expect("^C")
        terminal.type("exit $(($? - 100))\n")
        assert (terminal.wait(), terminal.settings()) == (30, terminal.before)


@pytest.mark.parametrize(
    ("ending", "code"), [(signal.SIGTERM, 143), (signal.SIGHUP, 129), (signal.SIGINT, 130), ("\x1d" * 3, 137)]
)
def test_the_terminal_is_restored_however_it_ends(ending, code, boxes):
    script = r"trap '' INT TERM HUP; printf '\033[?1049;1000h\033[?25l\033[?1000lready'; sleep 500"
    with Terminal(SANDLOT, "run", "-t", script) as terminal:
        terminal.expect("ready")
        terminal.type(ending) if isinstance(ending, str) else terminal.process.send_signal(ending)
        assert (terminal.wait(), terminal.settings()) == (code, terminal.before)
    assert terminal.screen.partition(b"ready")[2].startswith(b"\x1b[?1049l\x1b[?25h\x1b[0m")
    assert list(boxes.glob("*")) == []


def test_without_a_terminal_of_ours():
    assert sandlot("shell", stdin=b"test -t 0 || echo piped; exit 5").stdout == b"piped\n"
    done = sandlot("run", "-t", "test -t 0 && tr a b", stdin=b"aaa\n")
    assert (done.returncode, done.stdout.endswith(b"bbb\r\n")) == (0, True)
