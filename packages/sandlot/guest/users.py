"""Requests that name a user, and the `adopt` operation, which prepares the box for its default user."""

from __future__ import annotations

import os
import stat

from . import accounts, identity
from .accounts import Account
from .files import Answer, NeedsWorker
from .link import Message, RequestRefused
from .spawning import CALL, Actions

# Folders that stay root's even if they are the working folder or a home, as /bin is for some accounts.
_SYSTEM_FOLDERS = frozenset(
    """/ /bin /boot /dev /etc /home /lib /lib64 /media /mnt /opt /proc /root /run /sbin /srv /sys /tmp /usr
    /usr/bin /usr/include /usr/lib /usr/local /usr/local/bin /usr/local/lib /usr/local/sbin /usr/sbin
    /usr/share /var /var/cache /var/lib /var/log /var/run /var/spool /var/tmp""".split()  # noqa: SIM905
)
_MAX_STEPS = 4096


def resolve(user: str) -> Account:
    """Look up the user of a request, or refuse it."""
    try:
        account = accounts.find(user)
    except accounts.UnknownAccount as error:
        raise RequestRefused("user", user=user, detail=error.kind) from None
    if not identity.is_possible(account):
        raise RequestRefused("user", user=user, detail="range")
    return account


def environment(account: Account, env: dict[str, str]) -> dict[str, str]:
    """The box's variables, as the user gets them."""
    env = {**env, **account.environment()}
    programs, path = f"{env.get('VIRTUAL_ENV')}/bin", env.get("PATH", "").split(":")
    if programs in path and os.path.isdir(programs) and os.stat(programs).st_uid not in (0, account.uid):
        # Its owner could otherwise put a program there in place of the system's.
        env["PATH"] = ":".join([*(folder for folder in path if folder != programs), programs])
    return env


def switch(account: Account, streams: list[int]) -> Actions:
    """Give a new process's streams to the user, and return the actions that make it the user's."""
    if account.is_root and not account.groups[1:]:
        return []
    for fd in streams:
        identity.give(fd, account)
    return [(CALL, lambda: identity.become(account))]


def adopt(workdir: str, request: Message, worker: bool) -> Answer:
    """Give the working folder, a home and the virtual environment to the user named by "owner"."""
    account = resolve(request["owner"])
    if not account.uid:
        return {}, b""
    has_home = account.listed_home not in ("", "/", "/nonexistent")
    home = account.listed_home if has_home else account.spare_home
    # Root has just written in these, whoever owns them.
    pushed = list(map(_follow_roots_links, request.get("pushed", ())))
    folders = [
        workdir,
        *request.get("pushed", ()),
        *request["also"],
        *([] if os.path.lexists(home) else [home]),
    ]
    for folder in filter(None, dict.fromkeys(map(_follow_roots_links, folders))):
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError:
            continue
        # What is someone's already was arranged by the image, by the setup, or by an earlier box.
        arranged = os.stat(folder).st_uid and folder not in pushed
        if folder in _SYSTEM_FOLDERS or identity.has_one_id() or arranged:
            continue
        if not worker:
            raise NeedsWorker
        _give_tree(folder, account)
    return {}, b""


def _follow_roots_links(path: str) -> str | None:
    """Resolve a path, unless it has a user's symlink, by which that user could be given any folder."""
    here, pending = "/", path.split("/")[::-1]
    for _ in range(_MAX_STEPS):
        if not pending:
            return here
        step = os.path.normpath(os.path.join(here, pending.pop()))
        if not os.path.islink(step):
            here = step
        elif os.lstat(step).st_uid:
            break
        else:
            target = os.readlink(step)
            here = "/" if target.startswith("/") else here
            pending += target.split("/")[::-1]
    return None


def _give_tree(top: str, account: Account) -> None:
    """Give the user what is root's below `top`. Read-only mounts stay as they are."""
    for _, folders, files, parent in os.fwalk(top):
        folders[:] = [name for name in folders if _give(name, account, parent)]
        for name in files:
            _give(name, account, parent)
    # Last, since its owner is the sign that all this has been done.
    _give(top, account, None)


def _give(name: str, account: Account, parent: int | None) -> bool:
    try:
        status = os.lstat(name, dir_fd=parent)
        # A set-uid program must not become the user's to rewrite.
        if not status.st_uid and not status.st_mode & stat.S_ISUID:
            os.chown(name, account.uid, account.gid, dir_fd=parent, follow_symlinks=False)
    except OSError:
        return False
    return True
