"""Writing the box's `sudo` into a container or a VM, unless it has a real one that works."""

from __future__ import annotations

import os
import sys

from . import accounts, processes, wire

_SIGN = "# sandlot's stand-in"
_PATH, _REAL = "/usr/local/bin/sudo", "/usr/bin/sudo"


def install(files: dict[str, str]) -> bool:
    """Write the host's `files`, by path. Returns whether the box then has the stand-in."""
    status = processes.read_proc(os.getpid(), "status")
    # gVisor does not show the flag, and ignores set-uid bits.
    setuid_works = status.partition(b"NoNewPrivs:")[2].split()[:1] == [b"0"]
    if os.path.lexists(_PATH):
        if _SIGN not in accounts.read_text(_PATH):
            return False
    elif setuid_works and os.path.exists(_REAL):
        return False
    umask = os.umask(0o022)
    try:
        for path, text in files.items():
            _write(path, text.replace(wire.OWN_PYTHON, f"'{sys.executable}'") if path == _PATH else text)
        os.makedirs("/etc/sudoers.d", exist_ok=True)
        if not os.path.lexists(_REAL):
            os.symlink(_PATH, _REAL)
    except OSError:
        # The guest is not root, or the files are read-only.
        pass
    finally:
        os.umask(umask)
    return os.path.exists(_PATH)


def _write(path: str, text: str) -> None:
    if accounts.read_text(path) != text:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NONBLOCK, 0o755)
        try:
            os.write(fd, text.encode())
        finally:
            os.close(fd)
