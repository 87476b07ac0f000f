"""Shell completion, and the arguments that several commands share."""

import contextlib
import re
from collections.abc import Iterable
from typing import Annotated

import typer

from ..api.sandbox import Sandbox
from ..api.snapshot import Snapshot
from ..base.errors import InvalidArgument, SandlotError
from .output import say

_SHELLS = ("bash", "zsh", "fish")


def box_names(incomplete: str) -> list[str]:
    with contextlib.suppress(SandlotError, OSError):
        return _offer(incomplete, ((each.name, each.id) for each in Sandbox.list()))
    return []


def snapshot_names(incomplete: str) -> list[str]:
    with contextlib.suppress(SandlotError, OSError):
        return _offer(incomplete, ((each.name, each.id) for each in Snapshot.list()))
    return []


def _offer(incomplete: str, known: Iterable[tuple[str | None, str]]) -> list[str]:
    """One word for each: its name if that fits, or else its id."""
    # zsh evaluates what it is offered, and bash inserts it unquoted.
    fitting = (
        [word for word in words if word and word.startswith(incomplete) and re.fullmatch(r"[\w.-]+", word)]
        for words in known
    )
    return [words[0] for words in fitting if words]


Box = Annotated[str, typer.Argument(metavar="BOX", help="Its id or name.", autocompletion=box_names)]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def completion(
    shell: Annotated[
        str, typer.Argument(metavar="SHELL", help="bash, zsh or fish.", autocompletion=lambda: _SHELLS)
    ],
) -> None:
    """Print the script that completes commands, flags and box names."""
    from typer.completion import get_completion_script  # type: ignore[attr-defined]

    if shell not in _SHELLS:
        raise InvalidArgument(f"There is no completion for {shell!r}. Choose from: {', '.join(_SHELLS)}.")
    say(get_completion_script(prog_name="sandlot", complete_var="_SANDLOT_COMPLETE", shell=shell))
