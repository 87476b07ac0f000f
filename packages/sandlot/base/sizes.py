"""Sizes in bytes, as people write them."""

import re

from .errors import InvalidArgument

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?|\.\d{1,20})\s*(?:([kmgt])(i?b|i)?|b|bytes?)?", re.ASCII)


def parse_size(name: str, value: object) -> int:
    """Return the bytes in a size. `GB` is decimal. `GiB` is binary, and so is a bare `g`, as in Docker."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    match = _SIZE.fullmatch(value.strip().lower()) if isinstance(value, str) else None
    if not match:
        raise InvalidArgument(
            f'{name}={value!r} is not a size. Give bytes, or text such as "512MiB", "2g" or "unlimited".'
        )
    number, prefix, suffix = match.groups()
    unit = (1000 if suffix == "b" else 1024) ** (" kmgt".index(prefix) if prefix else 0)
    return int(float(number) * unit)


def format_size(size: float) -> str:
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size >= unit:
            return f"{round(size / unit, 2):g} {name}"
    return f"{int(size)} bytes"
