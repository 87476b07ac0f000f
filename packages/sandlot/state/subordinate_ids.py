"""An ordinary user's subordinate ids, which the other users of its boxes are on the host.

The user can reach their files only from a user namespace that maps them. All of this blocks, and needs Linux.
"""

import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..base.printable import printable
from .home import state_home

COUNT = 65536
"""The ids of a box that has real users. The first, root, is the user itself."""
AS_ROOT = ("--unshare-user", "--uid", "0", "--gid", "0", "--cap-add", "ALL", "--dev-bind", "/", "/")
"""The options with which bubblewrap runs a program as root of a new user namespace, and confines nothing."""

_SYSTEM_PATH = "/usr/bin:/bin:/usr/sbin:/sbin"
# Does what bubblewrap does with --info-fd and --userns-block-fd.
_UNSHARE = """
import ctypes, os, sys
report, wait = map(int, sys.argv[1:3])
if ctypes.CDLL(None).unshare(0x10000000):
    sys.exit("a user namespace could not be made")
os.write(report, b'{"child-pid": %d}' % os.getpid())
os.close(report)
os.read(wait, 1)
os.close(wait)
os.execv(sys.argv[3], sys.argv[3:])
"""


class NotMapped(Exception):
    """This user's subordinate ids can't be used. The message says why."""


def mappers() -> list[tuple[str, list[str]]]:
    """Return newuidmap and newgidmap, each with the arguments that follow a pid. Raises `NotMapped`."""
    found = []
    for kind in ("uid", "gid"):
        numbers = [str(number) for each in ranges(kind) for number in each]
        if not (program := shutil.which(f"new{kind}map") or shutil.which(f"new{kind}map", path=_SYSTEM_PATH)):
            raise NotMapped(f"new{kind}map is not installed")
        found.append((os.path.abspath(program), numbers))
    return found


def start(
    command: Sequence[str],
    bwrap: str | None,
    *,
    others: bool = True,
    prefix: Sequence[str] = (),
    **options: Any,
) -> "subprocess.Popen[bytes]":
    """Start a program as root of a user namespace that has a box's ids, in a session of its own.

    Args:
        command: The program's full path, and its arguments.
        bwrap: The bubblewrap that makes the namespace, since AppArmor may allow no other program that. If
            None, Python makes it.
        others: Whether to map the subordinate ids. If not, the namespace has only root.
        prefix: A command that executes the rest.
        options: For `subprocess.Popen`.

    Raises:
        NotMapped: The ids could not be mapped. If no namespace could be made, the process just fails.
    """
    programs = mappers() if others else None
    with contextlib.ExitStack() as ours:
        with contextlib.ExitStack() as theirs:
            report, their_report = os.pipe()
            ours.callback(os.close, report)
            theirs.callback(os.close, their_report)
            their_wait, proceed = os.pipe()
            ours.callback(os.close, proceed)
            theirs.callback(os.close, their_wait)
            fds = str(their_report), str(their_wait)
            if bwrap:
                maker = [bwrap, *AS_ROOT, "--info-fd", fds[0], "--userns-block-fd", fds[1], "--"]
            else:
                maker = [sys.executable, "-I", "-S", "-c", _UNSHARE, *fds]
            process = subprocess.Popen(
                [*prefix, *maker, *command],
                pass_fds=(their_report, their_wait),
                start_new_session=True,
                **options,
            )
        try:
            if pid := _read_pid(report):
                if programs:
                    _map(pid, programs)
                else:
                    _map_root(pid)
                os.write(proceed, b"1")
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            raise
    return process


def run(command: Sequence[str]) -> bytes | None:
    """Run a program that may read, move and delete any file of this user's boxes, whatever its owner or mode.

    Returns its output, or None if it failed.
    """
    program = shutil.which(command[0], path=_SYSTEM_PATH) or command[0]
    options: dict[str, Any] = {"env": {}, "cwd": "/", "stdin": subprocess.DEVNULL}
    options |= {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    for others, maker in itertools.product((True, False), dict.fromkeys((_find_bwrap(), None))):
        with contextlib.suppress(NotMapped, OSError):
            process = start([program, *command[1:]], maker, others=others, **options)
            output = process.communicate()[0]
            if process.returncode == 0:
                return output
    return None


def run_script(path: str, *arguments: str) -> bytes | None:
    """Like `run`, for a Python file that needs only the standard library."""
    utf8 = ["-X", "utf8"] if sys.getfilesystemencoding() == "utf-8" else []
    return run([sys.executable, "-I", "-S", *utf8, path, *arguments])


def overriding_modes() -> list[str]:
    """Return a command prefix with which a program passes over the modes of this user's own files.

    It is empty if that can't be had, or is not needed. The program dies with the thread that starts it.
    """
    bwrap = _find_bwrap()
    if not bwrap or os.geteuid() == 0:
        return []
    prefix = [bwrap, *AS_ROOT, "--die-with-parent", "--"]
    return [] if subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode else prefix


def ranges(kind: str) -> list[tuple[int, int, int]]:
    """Return a box's "uid"s or "gid"s as (first in the box, first on the host, count). Raises `NotMapped`."""
    file, own = Path(f"/etc/sub{kind}"), os.geteuid() if kind == "uid" else os.getegid()
    try:
        lines = [line.strip().split(":") for line in file.read_text("utf-8", "replace").splitlines()]
    except OSError:
        lines = []
    names = _own_names() if lines else ()
    found, mapped = [(0, own, 1)], 1
    for name, *numbers in lines:
        if name in names and len(numbers) == 2 and all(map(str.isdecimal, numbers)):
            first, count = int(numbers[0]), min(int(numbers[1]), COUNT - mapped)
            # The kernel refuses a map that has an id twice.
            if count and all(first + count <= start or start + size <= first for _, start, size in found):
                found.append((mapped, first, count))
                mapped += count
    if mapped < COUNT:
        raise NotMapped(f"{file} gives this user {mapped - 1 or 'no'} ids, and {COUNT - 1} are needed")
    return found


def _find_bwrap() -> str | None:
    chosen = os.environ.get("SANDLOT_BWRAP") or "bwrap"
    return shutil.which(chosen) or shutil.which("bwrap", path=f"{_SYSTEM_PATH}:{state_home() / 'bin'}")


def _own_names() -> tuple[str, ...]:
    import pwd

    try:
        return str(os.geteuid()), pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return (str(os.geteuid()),)


def _read_pid(report: int) -> int | None:
    text = b""
    while b"}" not in text:
        if not (more := os.read(report, 4096)):
            return None
        text += more
    return int(json.loads(text)["child-pid"])


def _map_root(pid: int) -> None:
    maps = {"setgroups": "deny", "uid_map": f"0 {os.geteuid()} 1", "gid_map": f"0 {os.getegid()} 1"}
    for name, text in maps.items():
        Path(f"/proc/{pid}/{name}").write_text(text)


def _map(pid: int, programs: list[tuple[str, list[str]]]) -> None:
    with contextlib.ExitStack() as stack:
        try:
            running = [
                stack.enter_context(subprocess.Popen([path, str(pid), *ids], env={}, stderr=subprocess.PIPE))
                for path, ids in programs
            ]
        except OSError as error:
            raise NotMapped(f"{error.filename} could not be run: {error.strerror}") from None
        errors = [process.communicate()[1] for process in running]
    for process, text in zip(running, errors, strict=True):
        if process.returncode:
            raise NotMapped(printable(text.decode(errors="replace").strip()) or "newuidmap failed")
