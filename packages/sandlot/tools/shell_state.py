"""Carrying a shell's state from one bash process to the next.

The state goes in on stdin as a script, and comes out on what was stderr, which the command itself never
sees. Between commands the host holds it, so a full disk or `rm -rf /tmp` can't lose it. The host only
sorts it: nothing in it runs anywhere but in the box that it came from.
"""

import re
import shlex
from dataclasses import dataclass

MAX_STATE = 4 << 20

# Scripts take small and round numbers for their own descriptors. Every command is `builtin`, since the
# user may define a function or an alias of the same name.
_PRELUDE = rb"""
exec 231>&2 2>&1 </dev/null
{ builtin printf '\0'; builtin declare -p; builtin printf '\0'; } >&231
_sandlot_return() { builtin return "$1"; }
_sandlot_save() {
    builtin local _sandlot_status=$? _sandlot_n
    if [[ -z ${_sandlot_saved-} ]]; then
        _sandlot_saved=1
        builtin set +evx
        {
            builtin pwd; builtin printf '\0'
            builtin declare -p; builtin printf '\0'
            builtin declare -f; builtin printf '\0'
            builtin shopt -p; builtin set +o; builtin umask -p
            for ((_sandlot_n = ${#DIRSTACK[@]} - 1; _sandlot_n > 0; _sandlot_n--)); do
                builtin printf 'pushd -n -- %q\n' "${DIRSTACK[_sandlot_n]}"
            done
            builtin printf '\0'
            builtin alias -p
            builtin printf '\0'
            builtin jobs -pr; builtin printf '\0'
        } >&231
    fi
    builtin return "$_sandlot_status"
}
shopt -s expand_aliases
"""
# One statement of `declare -p`. Before bash 5.2, a value's newlines are written as they are.
_DECLARATION = re.compile(
    rb"""^declare -\S+ (\w+)(?:"(?:[^"\\]|\\.)*+"|\$'(?:[^'\\]|\\.)*+'|'[^']*+'|\\.|[^\n"'])*+""",
    re.DOTALL | re.MULTILINE,
)
# The variables that bash maintains itself.
_BASH_VARIABLES = re.compile(
    rb"_|_sandlot\w*|BASH_(ALIASES|ARG[CV]0?|CMDS|COMMAND|LINENO|SOURCE|SUBSHELL|MONOSECONDS)|BASH(OPTS|PID)"
    rb"|DIRSTACK|EPOCH(REALTIME|SECONDS)|FUNCNAME|GROUPS|HISTCMD|LINENO|PIPESTATUS|PWD|S?RANDOM|SECONDS|SHELLOPTS"
)
# `set -n` and `set -t` would keep the next command from running. `-e`, `-v` and `-x` are off by now.
_NOT_RESTORED = re.compile(rb"set .o (noexec|onecmd)")


@dataclass(frozen=True)
class ShellState:
    """What one command leaves for the next."""

    restore: bytes = b""
    """A script that brings a new bash to this state."""
    jobs: tuple[int, ...] = ()
    """The background jobs that the last command left running."""


def script(command: str) -> str:
    """Wrap `command` so that it starts from the state on stdin, and reports its own.

    `eval` keeps a syntax error or an open quote from swallowing what follows. The state is saved here as
    well as on exit, because the command may set an exit trap of its own.
    """
    return (
        'read -rN99999999 _sandlot; eval "$_sandlot"; '
        f"builtin eval -- {shlex.quote(command)}; {{ _sandlot_save && :; }} 2>/dev/null"
    )


def prelude(state: ShellState, last_status: int) -> bytes:
    # The trap comes last, so that a state which was only half restored is never reported.
    trap = b"builtin trap '{ _sandlot_save && :; } 2>/dev/null' EXIT"
    return b"\n".join([_PRELUDE, state.restore, trap, b"_sandlot_return %d" % last_status])


def parse(report: bytes) -> ShellState | None:
    """The state that a shell reported, or None if it ended before it had done so."""
    fields = report.split(b"\0", 8)
    if len(fields) < 9:
        return None
    _, at_start, folder, at_end, functions, settings, aliases, jobs, _ = fields
    before, after = _variables(at_start), _variables(at_end)
    # Only what the shell changed is restored, so the box's own variables are always today's.
    changed = [line for name, line in after.items() if before.get(name) != line]
    stale = [name for name, line in before.items() if after.get(name) != line]
    where = _quoted(folder.removesuffix(b"\n"))
    lines = [
        b"cd -- %s 2>/dev/null || printf '[%%s is gone, so the shell is in %%s.]\\n' %s \"$PWD\""
        % (where, where),
        # Each part is silent and separate, so that one which fails takes no other with it.
        _quietly(b"unset -v " + b" ".join(stale)),
        *(_quietly(line) for line in changed),
        b"shopt -s extglob",
        _quietly(functions),
        _quietly(b"\n".join(b"builtin " + s for s in settings.splitlines() if not _NOT_RESTORED.match(s))),
        # Last, or they would be expanded a second time in the functions.
        _quietly(aliases),
    ]
    return ShellState(b"\n".join(lines), tuple(int(pid) for pid in re.findall(rb"\d{1,9}", jobs)[:20]))


def _variables(listing: bytes) -> dict[bytes, bytes]:
    return {
        found[1]: found[0]
        for found in _DECLARATION.finditer(listing)
        if not _BASH_VARIABLES.fullmatch(found[1])
    }


def _quietly(code: bytes) -> bytes:
    return b"builtin eval %s &>/dev/null" % _quoted(code)


def _quoted(word: bytes) -> bytes:
    return b"'%s'" % word.replace(b"'", rb"'\''")
