"""The commands that make, list, enter and remove boxes."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterable
from typing import Annotated

import typer

from ..api import listing
from ..api.sandbox import Sandbox
from ..api.unapplied import remove_expired
from ..base.durations import parse_duration
from ..base.errors import InvalidArgument, SandlotError
from ..config.box_flags import BoxFlags
from ..config.flags import unique_pairs
from . import run
from .arguments import Box, Json, Name, box_names
from .console import echo, echo_error, echo_json, echo_table, from_now
from .names import find_box
from .review import forget_reviews
from .run import ChangeFlags, CommandFlags, ContentFlags, ExecFlags, attach, create_box

_Labels = Annotated[list[str] | None, typer.Option("--label", metavar="KEY=VALUE", help="Add a label.")]
_Ttl = Annotated[str | None, typer.Option(metavar="TIME", help="Remove the box after this long, such as 2h.")]
_SHELL = 'exec "$(command -v bash || command -v sh)"'


def shell(
    box: Annotated[
        str | None, typer.Argument(metavar="BOX", help="An id or name.", autocompletion=box_names)
    ] = None,
    *,
    box_flags: BoxFlags,
    content: ContentFlags,
    on_exit: ChangeFlags,
    cwd: Annotated[str | None, typer.Option(metavar="DIR", help="The folder to start in.")] = None,
) -> None:
    """Open a shell in an existing box, or in a new temporary one.

    The box can send escape sequences to your terminal. To force an exit, press Ctrl-] three times.
    """
    flags = CommandFlags(cwd=cwd, tty=os.isatty(0))
    if box is None:
        raise typer.Exit(run.run_in_new_box([_SHELL], box_flags, content, flags, on_exit))
    extra = ExecFlags(env=box_flags.env, user=box_flags.user, workdir=box_flags.workdir)
    usable = BoxFlags(env=extra.env, user=extra.user, workdir=extra.workdir)
    if box_flags != usable or content != ContentFlags() or on_exit != ChangeFlags():
        raise InvalidArgument("That box already exists, so only --cwd, --env and --user can be used with it.")
    raise typer.Exit(run.exec_in_box(box, [_SHELL], flags, extra))


def create(
    *,
    name: Name = None,
    labels: _Labels = None,
    ttl: _Ttl = None,
    idle_timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="Stop the box if idle this long. Its files stay.")
    ] = None,
    box_flags: BoxFlags,
    content: ContentFlags,
) -> None:
    """Create a box that lasts until you remove it, and print its id."""
    box, _ = create_box(
        box_flags,
        content,
        keep=True,
        name=name,
        labels=_labels(labels),
        ttl=_ttl(ttl),
        idle_timeout=_ttl(idle_timeout, "--idle-timeout"),
    )
    with box:
        echo(box.id)


def start(
    box: Box,
    secret: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Supply its secret from your variable NAME.")
    ] = None,
    env_file: Annotated[
        str | None, typer.Option(metavar="FILE", help="Read the secrets from this .env file.")
    ] = None,
    config: Annotated[str | None, typer.Option(metavar="FILE", help="Use this sandlot.toml.")] = None,
) -> None:
    """Restart a stopped box that needs secrets.

    Secrets are never stored, so you must supply them again. A box without any restarts when you use it.
    """
    with attach(box, BoxFlags(secret=secret or (), env_file=env_file, config=config)) as started:
        echo(started.id)


def ls(
    labels: Annotated[
        list[str] | None, typer.Option("--label", metavar="KEY=VALUE", help="Only boxes with this label.")
    ] = None,
    provider: Annotated[str | None, typer.Option(metavar="NAME", help="Only this provider's boxes.")] = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print only ids.")] = False,
    as_json: Json = False,
) -> None:
    """List your boxes."""
    records = Sandbox.list(provider=provider, labels=_labels(labels))
    if as_json:
        echo_json([dataclasses.asdict(record) for record in records])
    elif quiet:
        for record in records:
            echo(record.id)
    else:
        rows = (
            (
                *(record.id, record.name or "", record.state, from_now(record.created)),
                from_now(record.expires) if record.keep or record.expires else "with its owner",
                ",".join(f"{key}={value}" for key, value in record.labels.items()),
            )
            for record in records
        )
        echo_table(("ID", "NAME", "STATE", "CREATED", "ENDS", "LABELS"), rows)


def fork(
    box: Box,
    count: Annotated[int, typer.Option("--count", "-n", metavar="N", help="The number of copies.")] = 1,
    allow: Annotated[
        list[str] | None, typer.Option(metavar="HOST", help="Limit the copies to these hosts, or to none.")
    ] = None,
    labels: _Labels = None,
    ttl: _Ttl = None,
) -> None:
    """Copy a box, and print the ids of the copies."""
    parsed_labels, seconds = _labels(labels), _ttl(ttl)
    with attach(box) as parent:
        for child in parent.fork(count, network=allow or None, keep=True, labels=parsed_labels, ttl=seconds):
            child.close()
            echo(child.id)


def expose(
    box: Box, port: Annotated[int, typer.Argument(metavar="PORT", help="The port in the box.")]
) -> None:
    """Print a local URL for a web server that runs in a box."""
    with attach(box) as attached:
        echo(attached.expose(port))


def rm(boxes: Annotated[list[str], typer.Argument(metavar="BOX", autocompletion=box_names)]) -> None:
    """Remove boxes, and delete their files."""
    # Listed once, so that removing one box does not change which box the next word means.
    known = Sandbox.list()
    try:
        for_each(boxes, lambda box: Sandbox.remove(find_box(box, known, destructive=True)))
    finally:
        forget_reviews()


def gc(
    provider: Annotated[
        str | None, typer.Option(metavar="NAME", help="Also remove orphaned boxes at this provider.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Remove expired and orphaned boxes, and print their ids."""
    cleared = listing.gc(provider)
    remove_expired()
    forget_reviews()
    if as_json:
        echo_json(cleared)
    elif cleared:
        echo("\n".join(cleared))


def for_each(names: Iterable[str], action: Callable[[str], object]) -> None:
    """Call `action` on each name, continuing after errors. Exits with 1 if there were any."""
    failed = False
    for name in dict.fromkeys(names):
        try:
            action(name)
        except SandlotError as error:
            echo_error(error)
            failed = True
    raise typer.Exit(failed)


def _labels(given: list[str] | None) -> dict[str, str] | None:
    if wrong := [each for each in given or () if each.find("=") < 1]:
        raise InvalidArgument(f"--label {wrong[0]}: give KEY=VALUE.")
    return unique_pairs("--label", (each.partition("=")[::2] for each in given)) if given else None


def _ttl(given: str | None, flag: str = "--ttl") -> float | None:
    seconds = math.inf if given is None else parse_duration(flag, given)
    return None if seconds == math.inf else seconds
