"""The guest's entry point: open the link, protect itself from the box's commands, and serve."""

from __future__ import annotations

import _ctypes
import _signal  # type: ignore[import-not-found]
import _socket
import os
import resource
import sys

from . import file_channels, peek, processes, relay
from .children import Children
from .command import CommandChannel
from .link import GuestLink, Message
from .paths import Paths
from .wire import SUDO_SOCKET

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_PR_SET_DUMPABLE = 4
_PR_SET_CHILD_SUBREAPER = 36
_CAPABILITY_VERSION = 0x20080522


class _ImportPathRepair:
    """An import hook that makes the folders above the guest's library searchable again after a `chmod`."""

    @staticmethod
    def find_spec(*_: object) -> None:
        for folder in ("/", "/opt"):
            if os.path.isdir(folder) and not os.access(folder, os.X_OK):
                os.chmod(folder, 0o755)


def main(make_link: Callable[[int, int], GuestLink] = GuestLink) -> None:
    """Serve the link on stdin and stdout, until the host disconnects."""
    link = make_link(os.dup(0), os.dup(1))
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, 0)
    os.dup2(null, 1)
    os.close(null)
    try:
        settings = link.settings()
    except EOFError:
        return
    _reset_signals()
    _hide_arguments()
    _apply_limits(settings)
    children = Children(link, settings)
    paths = Paths(settings)
    # Otherwise a command could reach the link, or the guest's memory, through /proc.
    _prctl(_PR_SET_DUMPABLE, 0)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    if "capabilities" in settings:
        _stop_passing_on(settings["capabilities"])
    if os.getpid() == 1:
        sys.meta_path.insert(0, _ImportPathRepair)

    link.operations["exec"] = lambda *request: CommandChannel(children, paths, settings["env"], *request)
    link.operations["kill"] = children.kill
    link.operations["dial"] = lambda *request: relay.dial(link, *request)
    link.operations["pause"] = lambda number, _: _pause(children, number)
    link.operations["watch"] = lambda number, _: _watch(children, number)
    if settings.get("proxy_port"):
        relay.listen(link, settings["proxy_port"], settings.get("hand_over"))
    if settings.get("name_server"):
        from . import name_server

        name_server.start(link, settings["name_server"], settings["loopback"])
    if settings.get("sudo"):
        _listen_for_sudo(link)
    for name in file_channels.OPERATIONS:
        link.operations[name] = lambda *request: file_channels.open_file_channel(children, paths, *request)
    try:
        link.serve()
    except EOFError:
        pass
    finally:
        processes.kill(children.marks)


def _pause(children: Children, number: int) -> None:
    from .pause import pause

    pause(children.link, number, children.marks)


def _watch(children: Children, number: int) -> None:
    from .exec_watch import ExecWatch

    ExecWatch(children, number)


def _listen_for_sudo(link: GuestLink) -> None:
    def accept() -> None:
        from . import sudo_server

        sudo_server.accept(listener)

    listener = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM | _socket.SOCK_NONBLOCK)
    try:
        listener.bind(SUDO_SOCKET)
    except OSError:
        # Another keeper's guest in this box has it.
        return
    listener.listen(64)
    link.loop.watch(listener.fileno(), accept)


def _hide_arguments() -> None:
    """Keep the guest's code out of the process list, where `pgrep -f` would find words in it."""
    if os.getpid() == 1:
        try:
            peek.overwrite_arguments_end(1, b" ")
        except OSError:
            pass


def _reset_signals() -> None:
    # PID 1 only receives the signals that it handles, so this also makes it deaf to `kill -INT 1`.
    for name in ("SIGINT", "SIGHUP", "SIGQUIT", "SIGTERM", "SIGTSTP", "SIGTTIN", "SIGTTOU"):
        _signal.signal(getattr(_signal, name), _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())


def _apply_limits(settings: Message) -> None:
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(files, 65536), files))
    # 1 rather than 0: it is the one value that also keeps dumps from the host's crash handler.
    _lower_limit(resource.RLIMIT_CORE, 1)
    _lower_limit(resource.RLIMIT_NPROC, settings.get("pids"))
    _lower_limit(resource.RLIMIT_FSIZE, settings.get("file_size"))
    if settings.get("cores"):
        # They are places in the list, since the host may not know the cores' numbers.
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[place % len(cores)] for place in settings["cores"]})


def _lower_limit(which: int, limit: int | None) -> None:
    if limit is not None:
        hard = resource.getrlimit(which)[1]
        limit = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
        resource.setrlimit(which, (limit, limit))


def _stop_passing_on(capabilities: int) -> None:
    """Keep these, but have a program get only the bounding set, and only while it is root's."""
    low, high = capabilities & 0xFFFFFFFF, capabilities >> 32
    # Effective, permitted and inheritable, in two halves. The ambient set empties with the inheritable one.
    sets = b"".join(word.to_bytes(4, "little") for word in (low, low, 0, high, high, 0))
    _call("capset", _CAPABILITY_VERSION.to_bytes(8, "little"), sets)


def _prctl(option: int, value: int) -> None:
    _call("prctl", option, value, 0, 0, 0)


def _call(function: str, *arguments: int | bytes) -> None:
    # The `ctypes` package costs three times what its C half does.
    c: Any = _ctypes
    if c.call_function(c.dlsym(c.dlopen(None), function), arguments):
        raise OSError(f"{function}({arguments[0]!r}) failed")
