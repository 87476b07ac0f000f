"""Running git in the box, for sandlot's own questions about a pushed repository."""

import contextlib
import os
import posixpath
from collections.abc import Iterable

from ..box.channel import TransferChannel

MAX_IDS = 1000
"""How many commits are named to the box, or by it, to find what both sides have."""
OID = rb"(?:[0-9a-f]{40}(?:[0-9a-f]{24})?)"

# Naming the repository keeps git from taking one further up, and from minding who owns it.
_PRELUDE = r"""
exec 2>/dev/null
command -v git >/dev/null || { echo 'no git'; exit; }
git() { command git -c core.hooksPath=/dev/null -c core.fsmonitor= -c core.splitIndex=false "$@"; }
fail() { printf 'failed\n%s' "$1"; exit; }
status() {
    { git status --porcelain -z --no-renames -uall --ignore-submodules=none || printf '!! .\0'; } |
        head -c 8000000
}
export GIT_DIR="$1/.git" GIT_WORK_TREE="$1" GIT_OPTIONAL_LOCKS=0 GIT_NO_REPLACE_OBJECTS=1
export GIT_NO_LAZY_FETCH=1 GIT_ALLOW_PROTOCOL= GIT_TERMINAL_PROMPT=0
cd "$1" && git rev-parse --git-dir >/dev/null || { echo 'no repository'; exit; }
shift
"""
# Arguments: the repository, and the working folder. The user's config is the place for a default, since
# `git config --global` can then replace it. But in a folder that may be pushed it would count as a change.
_IDENTITY = r"""
exec >/dev/null 2>&1
cd "$1" || exit
if command -v git; then
    git var GIT_AUTHOR_IDENT && git var GIT_COMMITTER_IDENT && exit
else
    grep -qs email /etc/gitconfig "$HOME/.gitconfig" "$HOME/.config/git/config" && exit
fi
text=$(
    printf '\n[user]\n'
    git config user.name >&2 || printf '\tname = sandlot\n'
    git config user.email >&2 || printf '\temail = sandlot@localhost\n'
)
case "$HOME/" in
    / | "$1"/* | "$2"/*) ;;
    *) printf '%s\n' "$text" >>"$HOME/.gitconfig" && exit ;;
esac
printf '%s\n' "$text" >>.git/config
"""


def ensure_identity(box: TransferChannel, root: bytes) -> None:
    """Give git in the box a name and an address if it has none, so that it can commit in `root`."""
    places = (_absolute(box, root), _absolute(box, b"."))
    # A box may have no shell, and then has no git either.
    with contextlib.suppress(FileNotFoundError):
        box.run_command(["sh", "-c", _IDENTITY, "sh", *places], b"/", {}, 4096)


def git_script(box: TransferChannel, root: bytes, script: str, arguments: Iterable[str | bytes]) -> list[str]:
    """A command that runs a shell script in the repository at `root`, with git's hooks turned off.

    If that can't be, it prints "no git" or "no repository". The script may call `fail MESSAGE` and `status`.
    """
    return ["sh", "-c", _PRELUDE + script, "sh", _absolute(box, root), *map(os.fsdecode, arguments)]


def read_status(output: bytes) -> dict[bytes, bytes]:
    """The two letters for each path that `status` printed. If git failed, the only path is "."."""
    return {record[3:]: record[:2] for record in output.split(b"\0")[:-1] if record[3:]}


def _absolute(box: TransferChannel, folder: bytes) -> str:
    return os.fsdecode(posixpath.normpath(posixpath.join(box.workdir, folder)))
