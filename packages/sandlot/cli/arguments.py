"""The arguments that several commands share, and their shell completion."""

import re
from typing import Annotated

import typer

from ..api.sandbox import Sandbox
from ..api.snapshot import Snapshot
from ..base.errors import InvalidArgument, SandlotError
from .console import echo

_SHELLS = ("bash", "zsh", "fish")


def box_names(incomplete: str) -> list[str]:
    return _candidates(incomplete, Sandbox)


def snapshot_names(incomplete: str) -> list[str]:
    return _candidates(incomplete, Snapshot)


def _candidates(incomplete: str, kind: type[Sandbox | Snapshot]) -> list[str]:
    """Complete to the name of each box or snapshot if that matches, or else to its id."""
    try:
        known = [(each.name, each.id) for each in kind.list()]
    except (SandlotError, OSError):
        return []
    # zsh evaluates what it is offered, and bash inserts it unquoted.
    matching = (
        [word for word in words if word and word.startswith(incomplete) and re.fullmatch(r"[\w.-]+", word)]
        for words in known
    )
    return [words[0] for words in matching if words]


Box = Annotated[str, typer.Argument(metavar="BOX", help="The box's id or name.", autocompletion=box_names)]
Command = Annotated[
    list[str], typer.Argument(metavar="CMD", help="A program and its arguments, or one bash script.")
]
Name = Annotated[str | None, typer.Option("--name", metavar="NAME", help="A name to use in place of its id.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def completion(
    shell: Annotated[
        str, typer.Argument(metavar="SHELL", help="bash, zsh or fish.", autocompletion=lambda: _SHELLS)
    ],
) -> None:
    """Print a script that sets up tab completion in your shell."""
    from typer.completion import get_completion_script  # type: ignore[attr-defined]

    if shell not in _SHELLS:
        raise InvalidArgument(f"There is no completion for {shell!r}. Choose from: {', '.join(_SHELLS)}.")
    echo(get_completion_script(prog_name="sandlot", complete_var="_SANDLOT_COMPLETE", shell=shell))
