"""Paths in a box, which are POSIX paths on every host."""


def is_within(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies below it. Both are absolute and normalised."""
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")
