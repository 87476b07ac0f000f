"""`$PATH` in the value of the variable PATH, which stands for the box's own."""

import re

_OWN_PATH = re.compile(r"\$PATH(?![A-Za-z0-9_])|\$\{PATH\}")


def uses_own_path(value: str) -> bool:
    return bool(_OWN_PATH.search(value))


def expand_path(value: str, own: str) -> str:
    """Put `own` in the place of each `$PATH` and `${PATH}`."""
    return _OWN_PATH.sub(lambda _: own, value)
