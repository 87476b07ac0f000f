"""Expanding the wildcards in a source of COPY, in the build context or in a box."""

import fnmatch
import posixpath
import re
from collections.abc import Awaitable, Callable

ListFolder = Callable[[str], Awaitable[dict[str, bool]]]
"""Maps each name in a folder to whether it is a folder, and no symlink. Empty if there is no such folder."""


def has_wildcard(pattern: str) -> bool:
    return bool(re.search(r"[*?\[]", pattern))


async def expand(pattern: str, list_folder: ListFolder, *, recursive: bool) -> list[str]:
    """Return the paths that match a normalised, relative `pattern`. `recursive` lets `**` match any depth."""
    parts = pattern.split("/")
    fixed = next((index for index, part in enumerate(parts) if has_wildcard(part)), len(parts))
    found = ["/".join(parts[:fixed])]
    for index, part in enumerate(parts[fixed:], fixed + 1):
        if recursive and part == "**":
            # The list grows as it is read, so that it takes in every depth.
            seen = set(found)
            for folder in found:
                names = await list_folder(folder)
                below = {posixpath.join(folder, name) for name in names if names[name]} - seen
                seen |= below
                found.extend(below)
        else:
            found = [
                posixpath.join(folder, name)
                for folder in found
                for name, is_folder in (await list_folder(folder)).items()
                if (is_folder or index == len(parts)) and fnmatch.fnmatchcase(name, part.replace("[^", "[!"))
            ]
    return sorted(found)
