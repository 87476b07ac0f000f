"""Running git in the box, for sandlot's own questions about a pushed repository."""

import os
import posixpath
from collections.abc import Iterable

from ..box.channel import TransferChannel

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


def git_script(box: TransferChannel, root: bytes, script: str, arguments: Iterable[str | bytes]) -> list[str]:
    """A command that runs a shell script in the repository at `root`, with git's hooks turned off.

    If that can't be, it prints "no git" or "no repository". The script may call `fail MESSAGE` and `status`.
    """
    folder = posixpath.normpath(posixpath.join(box.workdir, root))
    return ["sh", "-c", _PRELUDE + script, "sh", os.fsdecode(folder), *map(os.fsdecode, arguments)]


def read_status(output: bytes) -> dict[bytes, bytes]:
    """The two letters for each path that `status` printed. If git failed, the only path is "."."""
    return {record[3:]: record[:2] for record in output.split(b"\0")[:-1] if record[3:]}
