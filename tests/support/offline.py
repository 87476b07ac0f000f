"""Running a program that might call out, in a network that has loopback and nothing else."""

import os
import subprocess
import sys
import textwrap

# This does what `ip link set lo up` does, since not every machine has `ip`.
_PRELUDE = """
import fcntl, socket, struct
with socket.socket() as any_socket:
    SIOCSIFFLAGS, IFF_UP = 0x8914, 1
    fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
"""


def run_offline(program, *, cwd, home, python=sys.executable, env=()):
    """It gets a clean environment, and must succeed."""
    # sandlot refuses a user namespace in which root is still the host's root.
    unshare = ["unshare", "-n" if os.geteuid() == 0 else "-Urn"]
    kept = {
        name: os.environ[name] for name in ("PATH", "SANDLOT_HOME", "SANDLOT_BWRAP") if name in os.environ
    }
    done = subprocess.run(
        [*unshare, os.path.abspath(python), "-c", _PRELUDE + textwrap.dedent(program)],
        cwd=cwd,
        env={**kept, "HOME": str(home), "LANG": "C.UTF-8", **dict(env)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=170,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
