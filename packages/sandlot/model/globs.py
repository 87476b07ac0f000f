"""Glob patterns, turned into what the guest needs to walk a tree."""

import itertools

from ..base.errors import InvalidArgument
from . import arguments

EVERYTHING: dict[str, object] = {
    "patterns": [],
    "by_name": False,
    "fixed": [],
    "depth": None,
    "names": [],
    "selective": False,
}


def translate(name: str, pattern: object, *, any_depth: bool) -> dict[str, object]:
    """Compile a glob for the guest. With `any_depth`, one without a slash matches in subfolders too."""
    # Slow to import, and most programs never search.
    import bracex
    from wcmatch import glob

    given = arguments.path(name, pattern)
    parts = [part for part in given.split("/") if part not in ("", ".")]
    if ".." in parts or not parts:
        raise InvalidArgument(f"{name}={given!r} must name something below the path that is searched.")
    flags = glob.BRACE | glob.GLOBSTAR | glob.FORCEUNIX
    relative = "/".join(parts) + ("/" if given.endswith("/") else "")
    try:
        patterns = glob.translate(relative, flags=flags)[0]
    except Exception as error:
        # wcmatch's own error types are private.
        raise InvalidArgument(f"{name}={given!r} is not a usable glob: {error}.") from None
    by_name = any_depth and "/" not in given
    choices = [each.rstrip("/").split("/") for each in bracex.expand(relative, keep_escapes=True)]
    return {
        "patterns": patterns,
        "by_name": by_name,
        "fixed": list(itertools.takewhile(lambda part: not glob.is_magic(part, flags=flags), parts[:-1])),
        "depth": None if by_name or "**" in relative else len(parts),
        # What the glob asks for even if it is ignored: the names that it spells out, and what its last part
        # matches unless that is everything.
        "names": sorted({part for each in choices for part in each if not glob.is_magic(part, flags=flags)}),
        "selective": all(each[-1].strip("*") for each in choices),
    }
