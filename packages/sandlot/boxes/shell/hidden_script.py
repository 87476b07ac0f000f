"""Starting a shell on a script in a box without a guest, so that the script is not in the process list."""

from ...guest import script_text
from .channel import quoted

# Field 49 is where the arguments end. The shell opens its own memory, since `dd` may not be allowed to.
_RETITLE = (
    "{ read -ra _sandlot </proc/self/stat&&((_sandlot[48]))&&"
    r"printf '\0 '|command -p dd bs=1 seek=$((_sandlot[48]-2)) conv=notrunc >&9&&unset _sandlot;"
    "} 2>/dev/null 9>/proc/self/mem"
)
_STARTUP = script_text.startup_file(_RETITLE, "9<&-", None)


def start_code(start: str, shell: str, script: str, token: str) -> str:
    """Return code for sh that runs `script`. `start` comes first, and `token` ends a here-document."""
    shell_c = f"{start} {quoted(shell)} -c --"
    if script_text.is_one_command(script):
        return f"{shell_c} {quoted(script)}"
    is_bash = shell.endswith("/bash")
    evaluate = script_text.BASH_EVAL if is_bash else script_text.SH_EVAL
    variable = script_text.VARIABLE
    lines = [f"{variable}={quoted(script)}"]
    if is_bash:
        modes = "".join(f"${{{name}+set}}" for name in ("BASH_ENV", *script_text.MODE_VARIABLES))
        lines += [f'if [ -z "{modes}" ]; then export BASH_ENV=/proc/self/fd/9']
        lines += [f"{shell_c} \"${variable} \" 9<<'{token}'", _STARTUP, token, "fi"]
    return "\n".join([*lines, f"export {variable}", f"{shell_c} {quoted(evaluate)}"])
