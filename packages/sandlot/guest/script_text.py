"""The shell code that keeps a script out of the process list, for the guest and for a box without one.

With `bash -c`, `pkill -f server.py; echo done` would kill its own shell. But nothing else behaves quite like
`bash -c`: `eval` and script files change the text of errors, and don't execute the last command in place,
which changes what signals do. So bash does get `-c`, with a spare byte after the script. While it is in a
startup file, its last two bytes of arguments are overwritten with `RETITLE`. Linux then takes it for a
program that has set its title, and shows only "bash".

The second best way, for other shells and kernels, is to `eval` a variable that commands don't inherit.
"""

from __future__ import annotations

RETITLE = b"\0 "
MODE_VARIABLES = ("POSIXLY_CORRECT", "POSIX_PEDANTIC", "SHELLOPTS", "SSH_CLIENT", "SSH2_CLIENT")
"""With any of these, bash reads no startup file, or would trace it."""
VARIABLE = "_sandlot_script"
BASH_EVAL = f'export -n {VARIABLE}; eval -- "${VARIABLE}"'
SH_EVAL = f'eval "unset {VARIABLE}; ${VARIABLE}"'

_OPERATORS = frozenset(";&|\n(`<>")
_NAME = frozenset("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+./")
# The builtins and keywords that can run a program, or signal one, while the shell stays.
_RUN_OTHERS = (".", "source", "eval", "command", "builtin", "time", "coproc", "trap", "jobs", "compgen", "fc")
# What bash does with BASH_ENV.
_OWN_STARTUP = """\
_sandlot_file="%s";[[ $_sandlot_file == /* ]]||_sandlot_file=./$_sandlot_file
[[ ! -f $_sandlot_file ]]||. "$_sandlot_file";unset _sandlot_file
"""


def is_one_command(script: str) -> bool:
    """Whether a shell would become the script's one program, or run one builtin, so nothing sees it."""
    first = script.lstrip(" ").partition(" ")[0]
    if len(script) > 4096 or "\\" in script or not _NAME.issuperset(first) or first in _RUN_OTHERS:
        return False
    while True:
        quotes = [at for at in (script.find("'"), script.find('"')) if at >= 0]
        if not quotes:
            return _OPERATORS.isdisjoint(script)
        before, quote, rest = script.partition(script[min(quotes)])
        inside, _, script = rest.partition(quote)
        expands = quote == '"' and ("$(" in inside or "`" in inside or "${" in inside)
        if expands or "#" in before or not _OPERATORS.isdisjoint(before):
            return False


def startup_file(retitle: str, close: str, own: str | None) -> str:
    """The file that bash runs first, which leaves nothing of itself.

    Args:
        retitle: A command that succeeds once the arguments have been overwritten.
        close: The redirections that close the descriptors which were passed for this.
        own: The command's own BASH_ENV, which is put back and run.
    """
    restore = "unset BASH_ENV" if own is None else "BASH_ENV='" + own.replace("'", "'\\''") + "'"
    return (
        f"{restore};BASH_EXECUTION_STRING=${{BASH_EXECUTION_STRING%?}}\n"
        f"{retitle}||{VARIABLE}=$BASH_EXECUTION_STRING exec -a bash \"$BASH\" -c '{BASH_EVAL}' {close}\n"
        f"exec {close}\n" + ("" if own is None else _OWN_STARTUP % own.replace('"', '\\"')) + ": bash"
    )
