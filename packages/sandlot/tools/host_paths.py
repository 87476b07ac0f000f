"""Checks for tools that let a model name a path on the host.

Transfers skip some paths unless they are named, on the assumption that a person named them.
"""

import os

from ..transfer.host.protected_paths import AutorunPaths, in_git
from ..transfer.push.likely_secrets import MAX_SECRET_SIZE, SECRET_PATHS, holds_secret, is_secret_name


def runs_unprompted(path: str, folder: str = ".") -> bool:
    """Whether programs run `path`, in `folder`, automatically, as with `.envrc`, `.vscode` or git hooks."""
    is_folder = os.path.isdir(os.path.join(folder, path))
    return AutorunPaths(os.fsencode(folder)).flagged_prefix(os.fsencode(path), folder=is_folder) is not None


def likely_secret(folder: str, path: str) -> bool:
    """Whether a push of `folder` would skip `path` in it as a likely secret, or as part of `.git`."""
    relative, whole = os.fsencode(path), os.path.join(folder, path)
    names, walked = relative.split(b"/"), b""
    for depth, name in enumerate(names, 1):
        spelled = name + b"/" * (depth < len(names) or os.path.isdir(whole))
        walked += spelled
        if is_secret_name(walked, spelled):
            return True
    # Seen from inside such a folder, `.docker/config.json` is no longer known by its name.
    if names[-1] in {known.partition(b"/")[0] for known in SECRET_PATHS}:
        return True
    if os.path.isfile(whole) and os.path.getsize(whole) < MAX_SECRET_SIZE:
        with open(whole, "rb") as file:
            if holds_secret(relative, file.read(MAX_SECRET_SIZE)):
                return True
    return in_git(relative)
