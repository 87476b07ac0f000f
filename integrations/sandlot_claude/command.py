"""`sandlot claude` as typer sees it, for `--help` and completion. The core's quick parser runs it."""

from typing import Annotated

import typer

from sandlot.config import BoxFlags, with_box_flags

from ._command import ClaudeFlags, run_claude


@with_box_flags
def claude(
    *,
    words: Annotated[list[str] | None, typer.Argument(metavar="[DIR] [-- CLAUDE ARGS]")] = None,
    flags: ClaudeFlags,
    box_flags: BoxFlags,
) -> None:
    """Run Claude Code on a copy of a repository, in a box, and get a branch back.

    DIR is by default the current folder. All that follows -- goes to Claude. Run it again to go on where it
    was. Ctrl-Z leaves it running.
    """
    raise typer.Exit(run_claude(words or [], [], flags, box_flags))
