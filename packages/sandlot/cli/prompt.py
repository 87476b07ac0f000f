"""Puts the box's name in front of the prompt of an interactive shell. Nothing is written in the box."""

import posixpath
import re
import shlex

from .names import short_id

DEFAULT_SHELL = 'exec "$(command -v bash || command -v sh)"'

# A prompt is expanded each time it is shown, and by other rules in each shell. So no name is quoted for it.
_PLAIN_NAME = re.compile(r"[\w .:@+/-]{1,40}")
_ENDS_IN_SHELL = re.compile(r"(?:\A|[\s;&|/])(?:sh|bash|dash|ash|ksh|zsh)(?: +(?:-[il]+|--login|--norc))*\Z")
_POSIX_SHELLS = ("sh", "dash", "ash")
_ADD_LABEL = 'case ${PS1-} in *"%(label)s"*) ;; *) PS1="%(label)s${PS1-}" ;; esac'
# These run after the user's own startup files, which may set any of the prompt's variables.
_BASH_STARTUP = """\
unset SANDLOT_RC
if [ -r ~/.bashrc ]; then . ~/.bashrc; fi
if [ -z "${PROMPT_COMMAND[*]-}" ]; then export PROMPT_COMMAND=%(add)s
elif [ "${PROMPT_COMMAND[1]+array}" ]; then PROMPT_COMMAND+=(%(add)s)
else PROMPT_COMMAND+=$'\\n'%(add)s; fi
"""
_SH_STARTUP = """\
exec 9<&-
ENV=$SANDLOT_ENV
unset SANDLOT_RC SANDLOT_ENV
if [ -z "$ENV" ]; then unset ENV; elif eval "[ -r \\"$ENV\\" ]"; then eval ". \\"$ENV\\""; fi
eval %(add)s
"""
_START_BASH = 'exec "$0" --rcfile <(echo "$SANDLOT_RC") "$@"'
_START_SH = 'SANDLOT_ENV=${ENV-} ENV=/proc/self/fd/9 exec "$0" "$@" 9<<E\n$SANDLOT_RC\nE'


def with_prompt(command: list[str], name: str | None, box_id: str) -> tuple[list[str], dict[str, str]]:
    """Return `command`, and variables for it, so that its prompt names the box. Only a shell is changed."""
    if command != [DEFAULT_SHELL] and not _ENDS_IN_SHELL.search(" ".join(command)[-200:]):
        return command, {}
    label = f"(sandlot:{name if name and _PLAIN_NAME.fullmatch(name) else short_id(box_id)}) "
    add_label = _ADD_LABEL % {"label": label}
    for_bash, for_sh = (each % {"add": shlex.quote(add_label)} for each in (_BASH_STARTUP, _SH_STARTUP))
    if command == [DEFAULT_SHELL]:
        bash, sh = shlex.join(["bash", "-c", _START_BASH, "bash"]), shlex.join(["sh", "-c", _START_SH, "sh"])
        startup = (
            f'if [ "${{BASH-}}" ]; then eval {shlex.quote(for_bash)}; else eval {shlex.quote(for_sh)}; fi'
        )
        return [f"command -v bash >/dev/null && exec {bash}; exec {sh}"], {"SANDLOT_RC": startup}
    program, *options = command
    shell = posixpath.basename(program) if re.fullmatch(r"[\w./-]+", program) else None
    if shell == "bash" and options in ([], ["-i"]):
        return [program, "-c", _START_BASH, *command], {"SANDLOT_RC": for_bash}
    if shell in _POSIX_SHELLS and all(re.fullmatch("-[il]+", each) for each in options):
        return [program, "-c", _START_SH, *command], {"SANDLOT_RC": for_sh}
    # It is started by another program, or takes no startup file of ours.
    return command, {"PS1": f"{label}$ ", "PROMPT_COMMAND": add_label}
