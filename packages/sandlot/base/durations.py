"""Lengths of time, as people write them."""

import math
import re

from .errors import InvalidArgument

_UNITS = {
    word: seconds
    for words, seconds in (
        ("ms", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
    )
    for word in words.split()
}
_PART = re.compile(r"(\d+(?:\.\d+)?|\.\d+) *([a-z]+) *", re.ASCII)
_MAX_LENGTH = 100


def parse_duration(name: str, value: object) -> float:
    """Return the seconds in `value`: a number, or text such as `90s` or `1h30m`.

    `unlimited` gives `math.inf`. Anything else raises `InvalidArgument`, which calls the value `name`.
    """
    seconds = math.nan
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        text = " ".join(str(value).lower().split())
        if text in ("unlimited", "never"):
            return math.inf
        try:
            seconds = float(text)
        except ValueError:
            parts = _PART.findall(text) if len(text) <= _MAX_LENGTH and not _PART.sub("", text) else ()
            seconds = sum(float(number) * _UNITS.get(unit, math.nan) for number, unit in parts)
    if not seconds > 0:
        raise InvalidArgument(
            f"{name}={value!s:.80} is not a length of time. Give one above 0: 90s, 1h30m or unlimited."
        )
    return seconds
