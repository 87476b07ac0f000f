"""Running `sandlot claude` as a user does, against a scripted model."""

import json
import os
import shutil
import time
from pathlib import Path

import pyte

from sandlot_testing import ToolCall
from support.command_line import SANDLOT, Terminal, sandlot
from support.git_repositories import sh

KEY = "sk-ant-dummy-0123456789abcdef"
_BROKEN = Path(__file__).parents[2] / "examples" / "broken_project"


def bash(command):
    return ToolCall("Bash", {"command": command})


def repeat(request):
    return "\n".join(request.tool_results) or "(nothing)"


def make_project(folder):
    """A repository with a failing test."""
    shutil.copytree(_BROKEN, folder, ignore=shutil.ignore_patterns("__pycache__"))
    sh(folder, "git init -q; git add .; git commit -qm 'Add the median'")
    return folder


def environment(model, variable="ANTHROPIC_API_KEY"):
    return os.environ | {variable: KEY, "ANTHROPIC_BASE_URL": model.url}


def claude(model, *arguments, code=0, **more):
    """What `sandlot claude` prints without a terminal, as text: its stdout and its stderr."""
    done = sandlot("claude", *arguments, env=environment(model), **more)
    assert done.returncode == code, (done.stdout + done.stderr).decode()
    return done.stdout.decode().strip(), done.stderr.decode()


def sent(request):
    return json.dumps(request.body)


class Screen(Terminal):
    """`sandlot claude` on an emulated screen, since the CLI moves the cursor between words."""

    def __init__(self, env, *arguments):
        self._screen = pyte.Screen(120, 50)
        self._stream, self._drawn = pyte.ByteStream(self._screen), 0
        super().__init__(SANDLOT, "claude", *arguments, size=(50, 120), env=env)

    @property
    def text(self):
        self._stream.feed(self.screen[self._drawn :])
        self._drawn = len(self.screen)
        return "\n".join(line.rstrip() for line in self._screen.display)

    def see(self, text):
        deadline = time.monotonic() + 60
        while text not in self.text:
            assert time.monotonic() < deadline, f"{text!r} is not on the screen:\n{self.text}"
            self._read(0.1)

    def enter(self, line):
        # The CLI takes an Enter that arrives with the text for part of a paste.
        self.type(line)
        self.see(f"❯\xa0{line}")
        self.type("\r")
