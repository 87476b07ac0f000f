"""The results of commands and file calls."""

import posixpath
import stat
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, Self, TypeVar

from ..base.errors import SandlotError
from ..base.printable import printable

Stream = Literal["stdout", "stderr"]
Reason = Literal["exited", "timeout", "memory", "disk", "signal"]
Incomplete = Literal["limit", "time", "unreadable"]
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Chunk:
    """A piece of output. `text` holds back the first bytes of a character until the rest arrive."""

    stream: Stream
    data: bytes
    text: str


@dataclass(frozen=True, kw_only=True, repr=False)
class Result:
    """The result of a command: how it ended, and what it wrote."""

    exit_code: int
    """124 after a timeout, 128 + n after signal n, and 127 if the program was not found."""
    reason: Reason
    stdout: str
    stderr: str
    output: str
    """Both streams, in the order they came."""
    stdout_bytes: bytes
    stderr_bytes: bytes
    truncated: bool
    """Whether output is missing, as when it went over `max_output`."""
    duration: float
    start_error: str | None = None
    """If the program of an argument list could not be started, why: an errno's name, such as `"ENOENT"`."""
    explanation: str = ""
    """A sentence that says what ended the command, if it did not simply exit."""
    refusals: tuple[str, ...] = ()
    """What the network policy refused meanwhile, with remedies, and where a secret was masked."""
    hint: str = ""
    """If it tried something that can't work in a box: a sentence that says why, and what to do instead."""

    @property
    def notes(self) -> tuple[str, ...]:
        """All that a model should be told beside the output: `refusals`, `explanation` and `hint`."""
        return tuple(filter(None, (*self.refusals, self.explanation, self.hint)))

    @property
    def ok(self) -> bool:
        """Whether the command exited by itself, with code 0."""
        return self.exit_code == 0 and self.reason == "exited"

    def check(self) -> Self:
        """Return this result if the command succeeded, and raise `CommandFailed` if not."""
        if self.ok:
            return self
        summary = self.explanation or f"The command exited with code {self.exit_code}."
        summary = " ".join(filter(None, [summary, *self.refusals, self.hint]))
        ending = printable((self.stderr.strip() or self.stdout.strip())[-2000:])
        raise CommandFailed(f"{summary} Its output ends:\n{ending}" if ending else summary, self)

    def __repr__(self) -> str:
        output = self.output if len(self.output) <= 400 else f"{self.output[:200]}...{self.output[-200:]}"
        why = f", explanation={self.explanation!r}" if self.explanation else ""
        why += f", refusals={self.refusals!r}" if self.refusals else ""
        why += f", hint={self.hint!r}" if self.hint else ""
        return f"Result(exit_code={self.exit_code}, reason={self.reason!r}, output={output!r}{why})"


class CommandFailed(SandlotError):
    """A command did not succeed. `result` has its output."""

    def __init__(self, message: str, result: Result) -> None:
        super().__init__(message)
        self.result = result

    def __reduce__(self) -> tuple[type[Self], tuple[str, Result]]:
        return type(self), (str(self), self.result)


@dataclass(frozen=True, kw_only=True)
class FileInfo:
    """A file or folder in a box. A symlink is described by its target, if that exists."""

    path: str
    size: int
    mode: int
    """As `st_mode`: the type and the permissions."""
    mtime: float
    link_target: str | None = None

    @property
    def name(self) -> str:
        """The last part of `path`."""
        return posixpath.basename(self.path)

    @property
    def is_dir(self) -> bool:
        """Whether it is a folder."""
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        """Whether it is a regular file."""
        return stat.S_ISREG(self.mode)

    @property
    def is_symlink(self) -> bool:
        """Whether it is a symlink. `link_target` says to what."""
        return self.link_target is not None

    def __fspath__(self) -> str:
        return self.path

    def __str__(self) -> str:
        return self.path


@dataclass(frozen=True, kw_only=True)
class Match:
    """A line that grep found. `line` counts from 1."""

    path: str
    line: int
    text: str
    encoding: str = "utf-8"


class Text(str):
    """A file's text. It is a `str`, whose `encoding` is the one in which the file was read."""

    encoding: str

    def __new__(cls, text: str = "", encoding: str = "utf-8") -> Self:
        self = super().__new__(cls, text)
        self.encoding = encoding
        return self


class Replacements(int):
    """How many replacements an edit made. It is an `int`, whose `encoding` is the file's."""

    encoding: str

    def __new__(cls, count: int = 0, encoding: str = "utf-8") -> Self:
        self = super().__new__(cls, count)
        self.encoding = encoding
        return self


class Found(list[T]):
    """A list of search results. `incomplete` says why there may be more, or is None.

    `skipped` has up to 20 of the paths that `skip_ignored` left out. Folders come first, and end in "/".
    """

    def __init__(
        self, items: Iterable[T] = (), *, incomplete: Incomplete | None = None, skipped: Iterable[str] = ()
    ) -> None:
        super().__init__(items)
        self.incomplete = incomplete
        self.skipped = list(skipped)


@dataclass(frozen=True, kw_only=True)
class Page:
    """Some lines of a text file, without their endings."""

    lines: list[str] = field(default_factory=list)
    total: int | None = None
    """How many lines the file has. None if it goes on, and is too large to count."""
    clipped: bool = False
    """Whether the page is a single line that was too long, and has been cut."""
    encoding: str = "utf-8"


@dataclass(frozen=True, kw_only=True)
class Check:
    """One finding about this machine, for `sandlot doctor`."""

    name: str
    status: Literal["ok", "warning", "failed", "not set up"]
    """A provider that is not installed, or has no key, is `"not set up"`. A broken one has `"failed"`."""
    detail: str
    remedy: str = ""
