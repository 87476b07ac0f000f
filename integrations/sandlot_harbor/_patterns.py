"""Harbor's ways to leave files out of a download, as the `exclude` patterns of `pull`."""

import re


def from_tar(pattern: str) -> str:
    """Translate a pattern of `tar --exclude`, which matches at any depth unless it starts with `./`."""
    return pattern[1:] if pattern.startswith("./") else f"**/{pattern}"


def from_path(path: str) -> str:
    """Return the pattern that matches one relative path."""
    return "/" + re.sub(r"[\\*?[ ]", r"\\\g<0>", path).replace("\n", "?")
