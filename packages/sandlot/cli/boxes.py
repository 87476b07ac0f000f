"""The commands that make, list, enter and remove boxes."""

import dataclasses
import inspect
import math
import os
from collections.abc import Callable, Iterable
from typing import Annotated

import typer

import sandlot

from ..api.sandbox import Sandbox
from ..api.unapplied import remove_expired
from ..base.durations import parse_duration
from ..base.errors import InvalidArgument, SandlotError
from ..config.box_flags import BoxFlags
from ..config.flags import as_table
from . import run as _run
from .completion import Box, Json, box_names
from .output import complain, from_now, say, say_json, say_table
from .review import forget_reviews
from .run import ChangeFlags, CommandFlags, ContentFlags, ExecFlags

_Command = Annotated[
    list[str], typer.Argument(metavar="CMD", help="A program and its arguments, or one bash script.")
]
_Labels = Annotated[list[str] | None, typer.Option("--label", metavar="KEY=VALUE", help="For `ls --label`.")]
_Ttl = Annotated[str | None, typer.Option(metavar="TIME", help="Remove it after this long, such as 2h.")]
_SHELL = 'exec "$(command -v bash || command -v sh)"'


def run(
    command: _Command, made: BoxFlags, content: ContentFlags, how: CommandFlags, then: ChangeFlags
) -> None:
    raise typer.Exit(_run.run(command, made, content, how, then))


def execute(box: Box, command: _Command, how: CommandFlags, more: ExecFlags) -> None:
    raise typer.Exit(_run.execute(box, command, how, more))


run.__doc__, execute.__doc__ = inspect.getdoc(_run.run), inspect.getdoc(_run.execute)


def shell(
    box: Annotated[str | None, typer.Argument(metavar="BOX", autocompletion=box_names)] = None,
    *,
    made: BoxFlags,
    content: ContentFlags,
    then: ChangeFlags,
    cwd: Annotated[str | None, typer.Option(metavar="DIR", help="Where in the box to start.")] = None,
) -> None:
    """Open a shell in a kept box, or in a fresh one that ends with it.

    The box gets your terminal, escapes and all. Ctrl-] three times ends the shell, whatever it is doing.
    """
    how = CommandFlags(cwd=cwd, tty=os.isatty(0))
    if box is None:
        raise typer.Exit(_run.run([_SHELL], made, content, how, then))
    if (dataclasses.replace(made, env=()), content, then) != (BoxFlags(), ContentFlags(), ChangeFlags()):
        raise InvalidArgument("That box is made already, so only --cwd and --env go with its name.")
    raise typer.Exit(_run.execute(box, [_SHELL], how, ExecFlags(env=made.env)))


def create(
    *,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="To use in place of its id.")
    ] = None,
    labels: _Labels = None,
    ttl: _Ttl = None,
    idle_timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="Stop it when unused for this long. Its files stay.")
    ] = None,
    made: BoxFlags,
    content: ContentFlags,
) -> None:
    """Make a box that is kept until `rm`, and print its id."""
    box, _ = _run.make(
        made,
        content,
        keep=True,
        name=name,
        labels=_labels(labels),
        ttl=_ttl(ttl),
        idle_timeout=_ttl(idle_timeout, "--idle-timeout"),
    )
    with box:
        say(box.id)


def start(
    box: Box,
    secret: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A secret that it had, from your variable NAME.")
    ] = None,
    env_file: Annotated[
        str | None, typer.Option(metavar="FILE", help="Take them from this .env file.")
    ] = None,
    config: Annotated[str | None, typer.Option(metavar="FILE", help="Or from where this file says.")] = None,
) -> None:
    """Start a stopped box with its secrets. Any command starts one that has none."""
    with _run.attach(box, BoxFlags(secret=secret or (), env_file=env_file, config=config)) as started:
        say(started.id)


def ls(
    labels: Annotated[
        list[str] | None, typer.Option("--label", metavar="KEY=VALUE", help="Only those with this label.")
    ] = None,
    provider: Annotated[str | None, typer.Option(metavar="NAME", help="Only this provider's.")] = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print only ids.")] = False,
    as_json: Json = False,
) -> None:
    """List your boxes, kept or not."""
    records = Sandbox.list(provider=provider, labels=_labels(labels))
    if as_json:
        say_json([dataclasses.asdict(record) for record in records])
    elif quiet:
        for record in records:
            say(record.id)
    else:
        rows = (
            (
                *(record.id, record.name or "", record.state, from_now(record.created)),
                from_now(record.expires) if record.keep or record.expires else "with its owner",
                ",".join(f"{key}={value}" for key, value in record.labels.items()),
            )
            for record in records
        )
        say_table(("ID", "NAME", "STATE", "CREATED", "ENDS", "LABELS"), rows)


def fork(
    box: Box,
    count: Annotated[int, typer.Option("--count", "-n", metavar="N", help="How many.")] = 1,
    allow: Annotated[
        list[str] | None, typer.Option(metavar="HOST", help="Narrow the network to these, or to none.")
    ] = None,
    labels: _Labels = None,
    ttl: _Ttl = None,
) -> None:
    """Make kept copies of a box, and print their ids."""
    labelled, seconds = _labels(labels), _ttl(ttl)
    with _run.attach(box) as parent:
        for made in parent.fork(count, network=allow or None, keep=True, labels=labelled, ttl=seconds):
            made.close()
            say(made.id)


def expose(box: Box, port: Annotated[int, typer.Argument(metavar="PORT", help="In the box.")]) -> None:
    """Print a URL on this machine for a server in a box."""
    with _run.attach(box) as attached:
        say(attached.expose(port))


def rm(boxes: Annotated[list[str], typer.Argument(metavar="BOX", autocompletion=box_names)]) -> None:
    """End boxes, and delete their files."""
    try:
        for_each(boxes, Sandbox.remove)
    finally:
        forget_reviews()


def gc(
    provider: Annotated[
        str | None, typer.Option(metavar="NAME", help="Also look there for strays from other machines.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Clear expired boxes and leftovers, and print their ids."""
    cleared = sandlot.gc(provider)
    remove_expired()
    forget_reviews()
    if as_json:
        say_json(cleared)
    elif cleared:
        say("\n".join(cleared))


def for_each(names: Iterable[str], action: Callable[[str], object]) -> None:
    """As `rm` does, go on after a failure, and exit with 1."""
    failed = False
    for name in dict.fromkeys(names):
        try:
            action(name)
        except SandlotError as error:
            complain(error)
            failed = True
    raise typer.Exit(failed)


def _labels(given: list[str] | None) -> dict[str, str] | None:
    if wrong := [each for each in given or () if each.find("=") < 1]:
        raise InvalidArgument(f"--label {wrong[0]}: give KEY=VALUE.")
    return as_table("--label", (each.partition("=")[::2] for each in given)) if given else None


def _ttl(given: str | None, flag: str = "--ttl") -> float | None:
    seconds = math.inf if given is None else parse_duration(flag, given)
    return None if seconds == math.inf else seconds
