"""The values of `--chmod`."""

import re

from ..base.errors import InvalidArgument

_WHO = {"u": 0o4700, "g": 0o2070, "o": 0o1007, "a": 0o7777}
_BITS = {"r": 0o444, "w": 0o222, "x": 0o111, "s": 0o6000, "t": 0o1000}
_CLAUSE = re.compile(r"([ugoa]*)((?:[-+=][rwxXst]*)+)")


def change_mode(change: str, mode: int, *, is_folder: bool) -> int:
    """Apply an octal mode, or a symbolic one such as `u=rwX,go=rX`, to the permissions `mode`."""
    if re.fullmatch(r"0*[0-7]{1,4}", change):
        return int(change, 8)
    for clause in change.split(","):
        if not (match := _CLAUSE.fullmatch(clause)):
            raise InvalidArgument(f"--chmod={change!r:.80} must be a mode such as 755 or u+x.")
        mask = 0
        for who in match[1] or "a":
            mask |= _WHO[who]
        for operator, letters in re.findall(r"([-+=])(\w*)", match[2]):
            wanted = letters.replace("X", "x" if is_folder or mode & 0o111 else "")
            bits = sum(_BITS[letter] for letter in set(wanted)) & mask
            mode = {"+": mode | bits, "-": mode & ~bits, "=": mode & ~mask | bits}[operator]
    return mode
