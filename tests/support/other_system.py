"""Runs a program as if on macOS or Windows: `python other_system.py PLATFORM PROGRAM`.

sandlot's modules get copies of `os`, `sys` and the like that have only what that system has. Other code
keeps the real ones, since it must go on working on this machine.
"""

import asyncio
import builtins
import re
import sys
import types

_NOT_ON_MACOS = {
    "os": r"pidfd_.*|memfd_.*|MFD_.*|sched_(get|set)aff.*|\w+xattr|O_(PATH|TMPFILE|NOATIME)|pipe2|"
    r"splice|eventfd.*|copy_file_range|posix_fallocate|posix_fadvise|fdatasync|[gs]etres[ug]id|waitid",
    "signal": r"pidfd_.*|SIG(RT.*|PWR|STKFLT)|sigwaitinfo|sigtimedwait",
    "socket": r"SO_PEERCRED|SO_PASSCRED|AF_(NETLINK|PACKET|VSOCK)|MSG_CMSG_CLOEXEC|SOCK_CLOEXEC|TCP_KEEPIDLE",
    "select": r"epoll|EPOLL.*",
    "resource": r"prlimit",
    "time": r"CLOCK_BOOTTIME",
}
_NOR_ON_WINDOWS = {
    "os": r"fork.*|register_at_fork|[gs]ete?[ug]id|\w?chown|fchmod|pread|pwrite|sendfile|killpg|"
    r"O_(NOFOLLOW|DIRECTORY|NONBLOCK|NOCTTY|CLOEXEC)|statvfs|sysconf|mknod|mkfifo|[gs]et_blocking|posix_spawn.*|"
    r"setsid|uname|sync|openpty|WNOHANG",
    "signal": r"SIG(?!INT|TERM|ABRT|FPE|ILL|SEGV|_DFL|_IGN)\w+|alarm|pthread_.*|[gs]etitimer|ITIMER.*",
    "socket": r"AF_UNIX|send_fds|recv_fds|SCM_RIGHTS|MSG_DONTWAIT|SO_REUSEPORT",
    "select": r"poll|POLL.*|PIPE_BUF",
    "time": r"clock_.*|CLOCK_.*",
    "asyncio": r"\w+_unix_\w+",
}
_UNIX_MODULES = ("fcntl", "termios", "tty", "pty", "pwd", "grp", "resource")


class Copy(types.ModuleType):
    def __init__(self, real, missing="", **changed):
        super().__init__(real.__name__)
        vars(self).update(changed, _real=real, _missing=missing)

    def __getattr__(self, name):
        if re.fullmatch(self._missing, name):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(self._real, name)


class ProactorEventLoop(asyncio.SelectorEventLoop):
    """As on Windows, only it opens named pipes, and it can't watch a socket. Here a pipe is a socket."""

    add_reader = add_writer = None

    async def create_pipe_connection(self, protocol_factory, address):
        return await self.create_unix_connection(protocol_factory, address.replace("\\", "/"))


def pretend(platform):
    real_import, windows = builtins.__import__, platform == "win32"
    tables = [_NOT_ON_MACOS, *([_NOR_ON_WINDOWS] if windows else [])]
    changed = {"sys": {"platform": platform}, "os": {"O_BINARY": 0} if windows else {}}
    if windows:
        changed["asyncio"] = {"ProactorEventLoop": ProactorEventLoop}

    def limited_import(name, importer=None, *rest, **more):
        ours = str((importer or {}).get("__name__")).startswith("sandlot") and not (rest and rest[-1])
        if ours and windows and name in _UNIX_MODULES:
            raise ModuleNotFoundError(f"No module named {name!r}")
        if ours and windows and name == "msvcrt":
            return types.SimpleNamespace(setmode=lambda fd, mode: None)
        module = real_import(name, importer, *rest, **more)
        missing = "|".join(table[name] for table in tables if name in table)
        return (
            Copy(module, missing, **changed.get(name, {}))
            if ours and (missing or name in changed)
            else module
        )

    def refuse_proc(event, arguments):
        if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/")):
            raise FileNotFoundError(2, "No such file or directory", arguments[0])

    builtins.__import__ = limited_import
    sys.addaudithook(refuse_proc)


if __name__ == "__main__":
    pretend(sys.argv.pop(1))
    exec(sys.argv.pop(1), {"__name__": "__main__"})
