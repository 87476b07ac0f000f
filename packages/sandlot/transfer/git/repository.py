"""Reading a git repository on the host, whoever owns it, without running what its config names."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from typing import IO, Any, NamedTuple

from ...base.errors import InvalidArgument, Unsupported

GITLINK = 0o160000
# Of git's variables, only these are the user's settings. The others point it at some repository.
_USER_VARIABLES = re.compile(r"GIT_(CONFIG_(GLOBAL|SYSTEM|NOSYSTEM|COUNT|KEY_\d+|VALUE_\d+)|EXEC_PATH)")
# A partial clone would fetch what it lacks, through whatever transport its config names.
_OFFLINE = {"GIT_ALLOW_PROTOCOL": "", "GIT_NO_LAZY_FETCH": "1", "GIT_TERMINAL_PROMPT": "0"}
_FATAL = 128
_TIMEOUT = 600


class Repository(NamedTuple):
    """Where the parts of a repository are."""

    top: bytes
    own: bytes
    """Where this working tree's HEAD and index are."""
    common: bytes
    """Where the objects and refs are. It differs from `own` in a linked working tree."""


class Setting(NamedTuple):
    """One line of git's config. Its key is in lower case, except for a subsection."""

    key: bytes
    value: bytes
    origin: bytes
    """The file that it stands in, if any."""


class TooMuchOutput(Exception):
    """A command printed more than its caller allowed, and was killed."""


def complaint(done: subprocess.CompletedProcess[bytes]) -> str:
    """The end of what a failed command said, quoted for a message."""
    return repr(done.stderr.decode("utf-8", "replace").strip()[-300:])


def lines_of(names: Iterable[bytes]) -> bytes:
    """The input for a command that reads one name on each line."""
    return b"".join(name + b"\n" for name in names)


def read_file(path: bytes) -> bytes:
    """Read a small settings file. Empty if it is missing, a symlink or not a regular file."""
    if not is_file(path):
        return b""
    with open(path, "rb") as file:
        return file.read()


def find_repository(folder: bytes) -> Repository | None:
    while True:
        own = os.path.join(folder, b".git")
        with contextlib.suppress(PermissionError):
            pointer = read_file(own)
            if pointer.startswith(b"gitdir:"):
                own = os.path.join(folder, pointer[7:].strip())
            if os.path.isfile(os.path.join(own, b"HEAD")):
                common = os.path.join(own, read_file(os.path.join(own, b"commondir")).strip())
                return Repository(folder, os.path.realpath(own), os.path.realpath(common))
        if folder == os.path.dirname(folder):
            return None
        folder = os.path.dirname(folder)


class Git:
    """Runs git's plumbing on a repository, or on none for the user's own config.

    Naming the repository bypasses git's `safe.directory` check. So on a user's repository, give only
    commands that start no hook, filter or driver: no `status` or `diff`, and none that writes
    unless hooks are turned off.
    """

    def __init__(self, repository: Repository | None, check: Callable[[], None] = lambda: None) -> None:
        self.repository = repository
        self.check = check
        self.process_options: dict[str, Any] = {}
        """More arguments for `subprocess.Popen`."""
        self.max_memory: int | None = None
        """The most bytes that a command may allocate. Only Linux enforces it."""
        self.env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("GIT_") or _USER_VARIABLES.fullmatch(name)
        }
        self.env |= _OFFLINE | {"LC_ALL": "C", "GIT_OPTIONAL_LOCKS": "0", "GIT_NO_REPLACE_OBJECTS": "1"}

    def ignore_user_config(self) -> None:
        """From now on, read no settings but the repository's."""
        self.env = {name: value for name, value in self.env.items() if not name.startswith("GIT_CONFIG")}
        self.env |= {"GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}
        self.env |= dict.fromkeys(("HOME", "XDG_CONFIG_HOME"), os.devnull)

    def run(self, *arguments: str | bytes, stdin: bytes = b"", allow: int = 0) -> bytes:
        """The command's output. `allow` is an exit code that is no failure.

        Raises `InvalidArgument` if git refuses, and `Unsupported` if there is no git that works.
        """
        done = self.attempt(*arguments, stdin=stdin)
        if done.returncode in (0, allow):
            return done.stdout
        place, message = self._place, complaint(done)
        if done.returncode == _FATAL:
            raise InvalidArgument(f"git can't read {place}: {message}. Repair it, or exclude that folder.")
        raise Unsupported(f"git exited with {done.returncode} on {place}: {message}.")

    def attempt(
        self, *arguments: str | bytes, stdin: bytes | IO[bytes] = b"", max_output: int = sys.maxsize
    ) -> subprocess.CompletedProcess[bytes]:
        """Run a command that may fail. One that prints over `max_output` bytes raises `TooMuchOutput`."""
        if (program := shutil.which("git")) is None:
            raise Unsupported("git is not installed on this machine. Install it, or leave out git=True.")
        top, own, _ = self.repository or (b"/", os.fsencode(os.devnull), b"")
        command: list[str | bytes] = [os.path.abspath(program), b"--git-dir=" + own]
        command += [b"--work-tree=" + top] if self.repository else []
        # Reading the index would start the monitor.
        command += [] if arguments[0] == "config" else ["-c", "core.fsmonitor="]
        command += arguments
        pipe, deadline = subprocess.PIPE, time.monotonic() + _TIMEOUT
        with contextlib.ExitStack() as stack:
            if isinstance(stdin, bytes):
                # Unlike a pipe, a file needs no feeding between two waits.
                content, stdin = stdin, stack.enter_context(tempfile.TemporaryFile())
                stdin.write(content)
            stdin.flush()
            os.lseek(stdin.fileno(), 0, os.SEEK_SET)
            process = subprocess.Popen(
                command, cwd=top, env=self.env, stdin=stdin, stdout=pipe, stderr=pipe, **self.process_options
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            if self.max_memory and sys.platform == "linux":
                import resource

                limits = (self.max_memory, *resource.getrlimit(resource.RLIMIT_DATA))
                lowest = min(limit for limit in limits if limit != resource.RLIM_INFINITY)
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    resource.prlimit(process.pid, resource.RLIMIT_DATA, (lowest, lowest))
            while True:
                try:
                    output, errors = process.communicate(timeout=0.1)
                    break
                except subprocess.TimeoutExpired as unfinished:
                    self.check()
                    if len(unfinished.output or b"") + len(unfinished.stderr or b"") > max_output:
                        raise TooMuchOutput from None
                    if time.monotonic() > deadline:
                        raise InvalidArgument(f"git took over {_TIMEOUT} s to read {self._place}.") from None
        if len(output) > max_output:
            raise TooMuchOutput
        return subprocess.CompletedProcess(command, process.returncode, output, errors)

    @property
    def _place(self) -> str:
        return (
            f"the repository at {os.fsdecode(self.repository.top)!r}" if self.repository else "its own config"
        )

    def config(self) -> "GitConfig":
        """The settings in force, with those that are included. Without git there are none."""
        try:
            fields = self.run("config", "--list", "--show-origin", "-z").split(b"\0")[:-1]
        except Unsupported:
            fields = []
        top = self.repository.top if self.repository else b"/"
        settings = []
        for origin, line in zip(fields[::2], fields[1::2], strict=True):
            key, has_value, value = line.partition(b"\n")
            file = os.path.join(top, origin[5:]) if origin.startswith(b"file:") else b""
            settings.append(Setting(key, value if has_value else b"true", file))
        return GitConfig(top, settings)

    def tracked(self) -> Mapping[bytes, int]:
        """The mode of each path in the index. Without git, nothing is known to be tracked."""
        try:
            listing = self.run("ls-files", "--stage", "-z")
        except Unsupported:
            return {}
        return {line.partition(b"\t")[2]: int(line[:6], 8) for line in listing.split(b"\0")[:-1]}


class GitConfig:
    """Git's settings for one working tree, in the order in which it reads them."""

    def __init__(self, top: bytes, settings: list[Setting]) -> None:
        self.settings = settings
        self._top = top
        self._last = {setting.key: setting for setting in settings}

    def get(self, key: bytes, default: bytes = b"") -> bytes:
        return self._last[key].value if key in self._last else default

    def is_true(self, key: bytes, default: bool = False) -> bool:
        value = self.get(key, b"true" if default else b"").lower()
        return value in (b"true", b"yes", b"on") or (value.isdigit() and int(value) > 0)

    def global_file(self, key: bytes, default_name: bytes) -> bytes:
        """The content of the file that `key` names, or else of its default in `~/.config/git`."""
        if setting := self._last.get(key):
            return _read_named(os.path.join(self._top, os.path.expanduser(setting.value)), setting.origin)
        home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        return read_file(os.path.realpath(os.path.join(os.fsencode(home), b"git", default_name)))


def _read_named(path: bytes, origin: bytes) -> bytes:
    """Read a file that `origin` names, following symlinks. Another user may name only their own files."""
    path = os.path.realpath(path)
    if sys.platform != "win32" and origin and os.path.exists(path):
        trusted = (0, os.geteuid(), os.stat(path).st_uid)
        if os.stat(origin).st_uid not in trusted:
            return b""
    return read_file(path)


def read_info_file(repository: Repository, name: bytes) -> bytes:
    """The content of a file in `.git/info`."""
    return _read_named(os.path.join(repository.common, b"info", name), repository.common)


def is_file(path: bytes) -> bool:
    """Whether it is a regular file, and no symlink to one."""
    return os.path.isfile(path) and not os.path.islink(path)
