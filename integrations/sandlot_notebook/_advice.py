"""sandlot's advice, reworded as what to type in a notebook."""

import dataclasses
import re
import shlex
import shutil
import sys
from collections.abc import Iterable

from sandlot import SavedWork, printable

_ALLOW = re.compile(
    r"To allow it in this box, the user can run `sandlot allow \S+ (\S+)` on their own machine\. "
    r"For a new box, use the flag --allow \S+ or network=\S+ in Python\."
)
_ALLOW_AT_CREATION = re.compile(
    r"The box's owner can allow it with the flag --allow (\S+), "
    r"or in Python with network=\S+ in Sandbox\.create or box\.grant\."
)
# Typed in a cell of its own, this would install on the host.
_PIP = re.compile(r"Run `%pip install ")


def for_notebook(text: str) -> str:
    """Replace the shell commands and Python arguments in a refusal or a hint with magics."""
    text = _ALLOW.sub(_how_to_allow, text)
    text = _ALLOW_AT_CREATION.sub(r"To allow it, make a new box with `%sandbox create --allow \1`.", text)
    return _PIP.sub("Run `%sandbox install ", text)


def for_api(text: str) -> str:
    """The same for a box that is used through the API, which need not be the magics' current one."""
    return _ALLOW.sub(lambda found: f"To allow it, call the box's allow({found[1].strip(chr(39))!r}).", text)


def about_ending(failure: str, notes: Iterable[str], variable: str | None) -> str:
    """What to say after a `%%sandbox` cell, which ran in the current box or in the one in `variable`."""
    lines = [for_notebook(line) for line in (failure.rstrip(), *notes) if line]
    if re.search(r"(?m)^ModuleNotFoundError: No module named", failure):
        lines.append("The box has its own packages. To add one, run `%sandbox install PACKAGE`.")
    if variable and any("`%sandbox " in line for line in lines):
        lines.append(f"Before that, make this box the current one, with `%sandbox use {variable}`.")
    return printable("\n".join(dict.fromkeys(lines)))


def _how_to_allow(found: re.Match[str]) -> str:
    if found[1] == "@pip":
        return "Run `%sandbox install PACKAGE`, or `%sandbox allow @pip` to let the box's own pip work."
    return f"To allow it, run `%sandbox allow {found[1]}`."


def about_saved(saved: SavedWork) -> str:
    """The message about saved work, with commands that work in a cell."""
    # The kernel's environment need not be the one on PATH.
    program = "sandlot" if shutil.which("sandlot") else shlex.join([sys.executable, "-m", "sandlot"])
    commands = [
        (purpose, "!" + re.sub("^sandlot", lambda _: program, command))
        for purpose, command in saved.commands
        # IPython would run what the box has put between braces in a file's name. A shell needs a terminal.
        if not re.search(r"[{}$]|^sandlot shell ", command)
    ]
    if saved.folder is None:
        commands.append(("Start a box from it", f"%sandbox create --snapshot {shlex.quote(saved.name)}"))
    return str(dataclasses.replace(saved, commands=commands))
