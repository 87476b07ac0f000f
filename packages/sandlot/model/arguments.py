"""Validation of what callers pass. Each function returns the value, or raises an error that names it."""

import math
import os
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta

from ..base.errors import InvalidArgument, TooLarge

StrPath = str | os.PathLike[str]
CommandLike = str | Sequence[StrPath]
Seconds = float | timedelta

MAX_COMMAND_SIZE = 16 << 20
# Linux refuses to start a program that has a longer variable.
_MAX_VARIABLE = (128 << 10) - 2
_MAX_PATH = 4096
_MAX_TERMINAL = 65535
_MAX_LABELS = 64
_MAX_LABEL_LENGTH = 4096


def text(name: str, value: object) -> str:
    """Check a string that will be passed to the operating system."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str):
        raise InvalidArgument(f"{name} must be a string, not {type(value).__name__}.")
    if "\0" in value:
        raise InvalidArgument(f"{name} contains a NUL character. Remove it.")
    if not value.isascii():
        encoded(name, value)
    return value


def encoded(name: str, value: object) -> bytes:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if not isinstance(value, str):
        raise InvalidArgument(f"{name} must be bytes or a string, not {type(value).__name__}.")
    try:
        return value.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError as error:
        raise InvalidArgument(f"{name} has a lone surrogate at position {error.start}. Remove it.") from None


def path(name: str, value: object) -> str:
    checked = text(name, value)
    if not checked:
        raise InvalidArgument(f'{name} is empty. Use "." for the working folder.')
    if len(checked) > _MAX_PATH:
        raise TooLarge(f"{name} has {len(checked)} characters, and a path may have {_MAX_PATH}.")
    return checked


def command(value: object) -> str | list[str]:
    checked: str | list[str]
    if isinstance(value, str):
        checked = text("command", value)
        size = len(checked)
    elif isinstance(value, Sequence) and not isinstance(value, bytes | bytearray) and value:
        checked = [text(f"command[{index}]", word) for index, word in enumerate(value)]
        size = sum(len(word) + 1 for word in checked)
        if not checked[0]:
            raise InvalidArgument("command[0] is empty. It must name a program.")
    else:
        raise InvalidArgument(f"command must be a string or a non-empty list of strings, not {value!r:.80}.")
    if size > MAX_COMMAND_SIZE:
        raise TooLarge("command is over 16 MiB. Write it to a file in the box, and run that.")
    return checked


def env(value: object) -> dict[str, str]:
    """Check environment variables. Errors never show a value, which may be a key."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise InvalidArgument(f"env must map names to strings, but is a {type(value).__name__}.")
    checked = {}
    for name, content in value.items():
        if not text("A name in env", name) or "=" in name:
            raise InvalidArgument(f"env has a name that is empty or contains '=': {name.split('=')[0]!r}.")
        checked[name] = text(f"env[{name!r}]", content)
        if len(encoded("env", name + checked[name])) > _MAX_VARIABLE:
            raise TooLarge(f"env[{name!r}] is over 128 KiB, which Linux refuses. Put it in a file.")
    return checked


def title(name: str, value: object) -> str:
    """Check a name that a user gives to a box, a snapshot or a label."""
    if (
        not isinstance(value, str)
        or not value.isprintable()
        or not 0 < len(value.strip()) == len(value) <= 200
    ):
        raise InvalidArgument(
            f"{name}={value!r:.100} must be a line of up to 200 characters, with no outer spaces."
        )
    return value


def labels(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping | None):
        raise InvalidArgument(f"labels must map names to strings, but is a {type(value).__name__}.")
    if len(value or ()) > _MAX_LABELS:
        raise TooLarge(f"labels may have {_MAX_LABELS} entries.")
    for key, content in (value or {}).items():
        if len(text(f"labels[{title('A name in labels', key)!r}]", content)) > _MAX_LABEL_LENGTH:
            raise TooLarge(f"labels[{key!r}] may have {_MAX_LABEL_LENGTH:,} characters.")
    return {key: os.fspath(content) for key, content in (value or {}).items()}


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidArgument(f"{name}={value!r:.80} must be True or False.")
    return value


def rebuild(value: object) -> datetime | None:
    """Check `rebuild`, and return the time before which nothing that was cached may be used."""
    if isinstance(value, datetime):
        return value.astimezone(UTC)
    return datetime.now(UTC) if flag("rebuild", value) else None


def callback(name: str, value: object, takes: str) -> None:
    if value is not None and not callable(value):
        raise InvalidArgument(f"{name} must be a function that takes a {takes}, not {value!r:.80}.")


def timeout(value: object, name: str = "timeout") -> float | None:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if seconds is None or seconds == math.inf:
        return None
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds > 0:
        raise InvalidArgument(f"{name}={value!r} must be a positive number of seconds, or None for no limit.")
    return float(min(seconds, 1e9))


def terminal(*size: object) -> tuple[int, int]:
    if len(size) != 2:
        raise InvalidArgument(f"pty={size!r:.80} must be True, False, or rows and columns.")
    return count("rows", size[0], 1, _MAX_TERMINAL), count("columns", size[1], 1, _MAX_TERMINAL)


def count(name: str, value: object, minimum: int = 0, maximum: int = 2**62) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise InvalidArgument(f"{name}={value!r} must be a whole number, {minimum} or more.")
    if value > maximum:
        raise InvalidArgument(f"{name}={value!r} must be at most {maximum}.")
    return value
