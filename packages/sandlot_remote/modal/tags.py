"""A sandbox's tags as Modal holds them.

Modal states no limit for a sandbox's tags, so they are kept few, and within its rule for an app's:
63 letters, digits, dots, dashes and underscores. Those that no search needs are joined into one text, which
is split into pieces of that length.
"""

import itertools
import time
from collections.abc import Mapping

CREATED = "sandlot-created"
EXPIRES = "sandlot-expires"
"""When the box's ttl ends."""
UNTIL = "sandlot-until"
"""When its lease ends."""
DEADLINE = "sandlot-deadline"
"""When Modal's timeout ends it, whatever happens."""
SNAPSHOT = "sandlot-snapshot"
"""The image that it runs on, if that is a snapshot."""

_MAX_LENGTH = 63
_PIECE, _SECRET = "sandlot-data-{}", "sandlot-secret-{}"
# No value of these has a dash, and nor has a secret's name. The names follow, in order.
_JOINED = [
    f"sandlot-{name}"
    for name in (
        *("format", "created", "expires", "until", "deadline"),
        *("network", "runtime", "terms", "cpus", "memory"),
    )
]


def time_in(seconds: float) -> str:
    """The time that many seconds from now, as a tag's value."""
    return f"{time.time() + seconds:.3f}"


def pack(tags: Mapping[str, str]) -> dict[str, str]:
    rest = dict(tags)
    text = "-".join([*(rest.pop(name, "") for name in _JOINED), *_pop_numbered(rest, _SECRET)])
    pieces = [text[start : start + _MAX_LENGTH] for start in range(0, len(text), _MAX_LENGTH)]
    return rest | _numbered(_PIECE, pieces)


def unpack(tags: Mapping[str, str]) -> dict[str, str]:
    rest = dict(tags)
    values = "".join(_pop_numbered(rest, _PIECE)).split("-")
    named = {name: value for name, value in zip(_JOINED, values, strict=False) if value}
    return rest | named | _numbered(_SECRET, values[len(_JOINED) :])


def _numbered(pattern: str, values: list[str]) -> dict[str, str]:
    return {pattern.format(number): value for number, value in enumerate(values)}


def _pop_numbered(tags: dict[str, str], pattern: str) -> list[str]:
    names = itertools.takewhile(tags.__contains__, map(pattern.format, itertools.count()))
    return [tags.pop(name) for name in names]
