"""Temporary repositories that borrow the host's objects. With no hooks or filters, they run nothing."""

import contextlib
import os
import tempfile
from collections.abc import Mapping

from . import box_config
from .repository import Git, GitConfig, Repository, read_file

SHALLOW_FILES = (b"shallow", b"info/grafts")


def scratch_folder(stack: contextlib.ExitStack) -> bytes:
    """An empty folder that lasts until `stack` is closed."""
    return os.fsencode(stack.enter_context(tempfile.TemporaryDirectory("", "sandlot-git-")))


def scratch_repository(folder: bytes, host: Git, config: GitConfig, extra: Mapping[bytes, bytes]) -> Git:
    """Make a repository in `folder` that can read `host`'s objects and files, and writes only to itself.

    It has no refs. `extra` are more files for it, by their names.
    """
    assert host.repository is not None
    files = {
        b"HEAD": b"ref: refs/heads/none\n",
        b"config": box_config.main_file(config),
        b"objects/info/alternates": os.path.join(host.repository.common, b"objects\n"),
        **extra,
    }
    for name in SHALLOW_FILES:
        if content := read_file(os.path.join(host.repository.common, name)):
            files[name] = content
    os.mkdir(os.path.join(folder, b"refs"))
    for name, content in files.items():
        path = os.path.join(folder, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(content)
    git = Git(Repository(host.repository.top, folder, folder), host.check)
    git.ignore_user_config()
    return git
