"""The commands that make, list, enter and remove boxes."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable
from typing import Annotated

import typer

from ..api import listing
from ..api.sandbox import Sandbox
from ..api.unapplied import remove_expired
from ..base.errors import InvalidArgument, NotFound, SandlotError
from ..config.box_flags import BoxFlags
from ..config.create_flags import IdentityFlags, parse_labels, parse_ttl
from ..config.docker_flags import DockerFlags, is_image
from . import run
from .arguments import Box, Json, box_names
from .console import UsageError, echo, echo_error, echo_json, echo_table, from_now
from .names import find_box
from .new_box import ContentFlags, create_box, echo_created, preview_pushes
from .prompt import DEFAULT_SHELL
from .pulled import PulledWork
from .review import forget_reviews
from .run import ChangeFlags, CommandFlags, ExecFlags, RunFlags, attach

_Labels = Annotated[list[str] | None, typer.Option("--label", metavar="KEY=VALUE", help="Add a label.")]
_Ttl = Annotated[str | None, typer.Option(metavar="TIME", help="Remove the box after this long, such as 2h.")]


def shell(
    box: Annotated[
        str | None, typer.Argument(metavar="BOX", help="An id or name.", autocompletion=box_names)
    ] = None,
    *,
    box_flags: BoxFlags,
    docker: DockerFlags,
    content: ContentFlags,
    on_exit: ChangeFlags,
    cwd: Annotated[str | None, typer.Option(metavar="DIR", help="The folder to start in.")] = None,
) -> None:
    """Open a shell in an existing box, or in a new temporary one.

    The box can send escape sequences to your terminal. To force an exit, press Ctrl-] three times.
    """
    flags = CommandFlags(cwd=cwd, tty=os.isatty(0))
    if box is None:
        groups = box_flags, docker, content, flags, on_exit, IdentityFlags(), RunFlags()
        raise typer.Exit(run.run_in_new_box([DEFAULT_SHELL], *groups))
    extra = ExecFlags(env=box_flags.env, user=box_flags.user, workdir=box_flags.workdir)
    usable = BoxFlags(env=extra.env, user=extra.user, workdir=extra.workdir)
    if (box_flags, docker, content, on_exit) != (usable, DockerFlags(), ContentFlags(), ChangeFlags()):
        raise InvalidArgument("That box already exists, so only --cwd, --env and --user can be used with it.")
    raise typer.Exit(run.exec_in_box(box, [DEFAULT_SHELL], flags, extra))


def create(
    words: Annotated[list[str] | None, typer.Argument(metavar="[IMAGE]", hidden=True)] = None,
    *,
    identity: IdentityFlags,
    box_flags: BoxFlags,
    docker: DockerFlags,
    content: ContentFlags,
) -> None:
    """Create a box that lasts until you remove it, and print its id."""
    if words:
        if len(words) > 1 or box_flags.image is not None:
            raise UsageError("`create` runs no command. Use `sandlot run -d`, or `sandlot exec` afterwards.")
        if not is_image(words[0]):
            raise UsageError(f"Say what {words[0]!r} is: --image {words[0]}, or --name {words[0]}.")
        box_flags = dataclasses.replace(box_flags, image=words[0])
    box_flags, pulls = docker.added_to(box_flags), content.pulls
    if content.dry_run:
        preview_pushes(box_flags, content)
        return
    box, _ = create_box(box_flags, content, keep=True, **identity.arguments())
    with box:
        pulled = PulledWork(box, pulls, overwrite=content.overwrite)
        try:
            arrived = pulled.pull()
        finally:
            echo_created(box, content, pulled.reports)
    if not arrived:
        raise SandlotError(
            "`create` pulls once, after the setup. The box stays: copy from it with `sandlot cp`."
        )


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
    everything: Annotated[
        bool,
        typer.Option(
            "--all", "-a", "--no-trunc", hidden=True, help="For those used to Docker. It changes nothing."
        ),
    ] = False,
) -> None:
    """List your boxes."""
    records = Sandbox.list(provider=provider, labels=parse_labels(labels))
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
    parsed_labels, seconds = parse_labels(labels), parse_ttl(ttl)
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


def rm(
    boxes: Annotated[list[str], typer.Argument(metavar="BOX", autocompletion=box_names)],
    force: Annotated[
        bool, typer.Option("--force", "-f", help="Don't fail for a box that is not there.")
    ] = False,
    volumes: Annotated[
        bool,
        typer.Option("--volumes", "-v", hidden=True, help="For those used to Docker. It changes nothing."),
    ] = False,
) -> None:
    """Remove boxes, running or not, and delete their files."""
    # Listed once, so that removing one box does not change which box the next word means.
    known = Sandbox.list()

    def remove(box: str) -> None:
        box_id = find_box(box, known, destructive=True)
        with contextlib.suppress(*[NotFound] * force):
            Sandbox.remove(box_id)

    try:
        for_each(boxes, remove)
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
