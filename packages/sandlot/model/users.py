"""The arguments `user` and `workdir`, and the errors about them."""

import dataclasses
import posixpath
import re

from ..base.errors import InvalidArgument, Unsupported
from . import arguments
from .info import Info

User = str | int
_PART = r"[^\s:/]{1,256}"
_RULE = 15
_WAIVED = {
    "approximate": "The box has one user id. A command can run under any user's name and number, but every "
    "file then appears to be that user's, chown changes nothing, and no user is kept from another's files "
    "or processes.",
    "none": "Every command runs as the same user, and user= is unsupported.",
}


def check_user(value: object) -> str | None:
    """Check the form of a `user` argument. Only the box can say whether it exists."""
    if value is None:
        return None
    text = arguments.text("user", str(value) if type(value) is int else value)
    if not re.fullmatch(f"(?!-){_PART}(:{_PART})?", text) or not text.isprintable():
        raise InvalidArgument(
            f'user={value!r:.80} must be a name, a uid or "user:group", such as "app", 1000 or "app:staff".'
        )
    return text


def check_workdir(value: object) -> str | None:
    if value is None:
        return None
    path = arguments.path("workdir", value)
    if not path.startswith("/"):
        raise InvalidArgument(f"workdir={path!r} must be an absolute path in the box, such as '/app'.")
    return posixpath.normpath("/" + path.lstrip("/"))


def with_waiver(info: Info) -> Info:
    """Add to `waived` what `info.users` implies."""
    if info.users == "enforced":
        return info
    return dataclasses.replace(info, waived={_RULE: _WAIVED[info.users], **info.waived})


def require(info: Info) -> None:
    """Raise `Unsupported` unless the box can run things as another user."""
    if info.users == "none":
        raise Unsupported(
            f"This {info.provider} box can't act as another user. That takes an isolated box that runs as "
            'root and has Python 3.9 or later, as on "bubblewrap". Leave out user, or use such a box.'
        )


def for_call(value: object, info: Info) -> str | None:
    """Check the `user` of a command or a file call, in a box that `info` describes."""
    user = check_user(value)
    require(info)
    return user


def refusal(user: object, detail: object) -> InvalidArgument:
    """The error for a user that the box refused. `detail` is the box's word for why."""
    user = str(user)[:520]
    if detail == "range":
        return InvalidArgument(f"user={user!r} has an id that this box lacks. Use one from 0 to 65535.")
    name, _, group = user.partition(":")
    if detail == "group":
        return InvalidArgument(
            f"user={user!r}: the box's /etc/group has no {group!r}. Add it with `groupadd`, or give a number."
        )
    return InvalidArgument(
        f"user={user!r}: the box's /etc/passwd has no {name!r}. Add it with `useradd -m`, as in setup, "
        "or give a number."
    )
