"""Scripts that need no shell, such as `ls -l src`. Starting bash would take longer than most of them do."""

from __future__ import annotations

import os

_PLAIN = frozenset("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789 _-+./:,=@")
# `true` and `false` are builtins too, but without arguments the programs of those names do just the same.
_BUILTINS = frozenset(
    """. : alias bg bind break builtin caller case cd command compgen complete compopt continue coproc declare
    dirs disown do done echo elif else enable esac eval exec exit export fc fg fi for function getopts hash
    help history if in jobs kill let local logout mapfile popd printf pushd pwd read readarray readonly return
    select set shift shopt source suspend test then time times trap type typeset ulimit umask unalias unset
    until wait while""".split()  # noqa: SIM905
)
# With any of these, bash would do more than start the program.
_BASH_VARIABLES = ("BASH", "SHELLOPTS", "POSIXLY_CORRECT", "EXECIGNORE", "PWD", "SHLVL")


def split_words(script: str, env: dict[str, str]) -> list[str] | None:
    """The program and arguments that bash would start in its own place, if that is all that it would do."""
    if len(script) > 4096 or not _PLAIN.issuperset(script) or not (words := script.split()):
        return None
    if words[0] in _BUILTINS or "=" in words[0] or (words[0] in ("true", "false") and words[1:]):
        return None
    return None if "PATH" not in env or any(name.startswith(_BASH_VARIABLES) for name in env) else words


def environment(env: dict[str, str], program: str) -> dict[str, str]:
    """The environment that bash would give the program."""
    return {**env, "PWD": os.getcwd(), "SHLVL": "0", "_": program}
