"""The installed `sandlot` program, run as a user runs it: through pipes, or on a terminal."""

import contextlib
import os
import re
import select
import subprocess
import sysconfig
import termios
import time
from pathlib import Path

SANDLOT = str(Path(sysconfig.get_path("scripts"), "sandlot"))
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
_PATIENCE = 60


def sandlot(*arguments, stdin=b"", **more):
    command = [SANDLOT, *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, timeout=100, check=False, **more)


def output(*arguments, **more):
    """What a command that must succeed prints."""
    done = sandlot(*arguments, **more)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().strip()


def complaint(*arguments, code=1):
    """The one line that a command that must fail prints."""
    done = sandlot(*arguments)
    assert (done.returncode, done.stdout) == (code, b""), done.stderr.decode()
    (line,) = done.stderr.decode().splitlines()
    return line


class Terminal:
    """A program with a real controlling terminal."""

    def __init__(self, *command, size=(24, 80), env=None):
        self._ours, self._theirs = os.openpty()
        self.resize(*size)
        self.before = self.settings()
        self.screen = b""
        self._read_to = 0
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self._theirs)
        # A terminal's programs ignore no signal, even if the tests were started by nohup.
        start = ["env", "--default-signal", "setsid", "--ctty"]
        self.process = subprocess.Popen([*start, *map(str, command)], env=env, **streams)

    def settings(self):
        return termios.tcgetattr(self._theirs)

    def resize(self, rows, columns):
        termios.tcsetwinsize(self._ours, (rows, columns))

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def expect(self, text):
        deadline = time.monotonic() + _PATIENCE
        while not (found := re.compile(re.escape(text.encode())).search(self.screen, self._read_to)):
            assert time.monotonic() < deadline, f"{text!r} is not in {self.screen!r}"
            self._read(0.1)
        self._read_to = found.end()

    def wait(self):
        deadline = time.monotonic() + _PATIENCE
        while self.process.poll() is None:
            assert time.monotonic() < deadline, self.screen
            self._read(0.02)
        while self._read(0):
            pass
        return self.process.returncode

    def _read(self, seconds):
        if ready := select.select([self._ours], [], [], seconds)[0]:
            self.screen += os.read(self._ours, 1 << 16)
        return ready

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, self._ours)
            stack.callback(os.close, self._theirs)
            self.process.kill()
            self.process.wait()
