"""The commands that stop a kept box, and change when a box ends."""

import contextlib
from typing import Annotated

import typer

from ..api.sandbox import Sandbox
from ..base.errors import Conflict
from ..base.loop import on_loop, run_sync
from ..config.create_flags import parse_ttl
from ..keeper.rpc import client
from .arguments import Box, box_names
from .boxes import for_each
from .console import echo, from_now
from .names import find_box
from .run import attach


def stop(boxes: Annotated[list[str], typer.Argument(metavar="BOX", autocompletion=box_names)]) -> None:
    """Stop boxes, which ends their processes and frees their memory.

    A box keeps its files, and starts again when you use it.
    """
    known = Sandbox.list()

    def stop_one(given: str) -> None:
        # Without attaching, which an earlier version's keeper may refuse.
        run_sync(on_loop(client.stop(find_box(given, known, destructive=True))))

    for_each(boxes, stop_one)


def extend(
    box: Box,
    time: Annotated[str, typer.Argument(metavar="TIME", help="How long from now, such as 2h, or never.")],
    sliding: Annotated[bool, typer.Option("--sliding", help="Count TIME from the box's last use.")] = False,
) -> None:
    """Set when a box is removed."""
    seconds = parse_ttl(time, "TIME")
    stopped = {each.id for each in Sandbox.list() if each.state == "stopped"}
    with attach(box) as attached:
        attached.extend(seconds, sliding=sliding)
        expires = next((each.expires for each in Sandbox.list() if each.id == attached.id), None)
        if attached.id in stopped:
            with contextlib.suppress(Conflict):
                attached.stop(if_unused=True)
    echo(f"It ends {from_now(expires)}." if expires else "It has no time limit.")
