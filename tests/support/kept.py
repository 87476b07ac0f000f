"""Using kept boxes from other processes, and killing their keepers."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

from sandlot import Sandbox
from sandlot_testing.conformance._base import eventually


def elsewhere(program, *arguments, wait=True):
    """Runs it in another process, which has `Sandbox` and `args`."""
    source = f"import sys; from sandlot import *; args = sys.argv[1:]\n{textwrap.dedent(program)}"
    command = [sys.executable, "-c", source, *map(str, arguments)]
    if not wait:
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def keeper_of(box):
    return json.loads((Path(os.environ["SANDLOT_HOME"]) / "records" / f"{box.id}.json").read_text())["pid"]


def kill_keeper(box, how=signal.SIGKILL):
    pid = keeper_of(box)
    assert pid != os.getpid()
    os.kill(pid, how)
    assert eventually(lambda: state_of(box) == "stopped")


def state_of(box):
    return next((record.state for record in Sandbox.list() if record.id == box.id), None)
