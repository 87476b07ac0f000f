"""Running a program as if on macOS or Windows, through other_system.py."""

import subprocess
import sys
import textwrap
from pathlib import Path

_START = "import sys, sandlot; from sandlot import *\n"


def command(system, program, *arguments):
    script = Path(__file__).with_name("other_system.py")
    return [sys.executable, script, system, _START + textwrap.dedent(program), *map(str, arguments)]


def run(system, program, *arguments, stdin=""):
    done = subprocess.run(
        command(system, program, *arguments),
        input=stdin,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout.splitlines()
