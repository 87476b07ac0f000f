"""`sandlot allow`: shows and changes what an existing box may reach."""

import os
import select
import threading
import time
from typing import Annotated

import typer

from ..api.network import ANSWER_TIME
from ..api.sandbox import Sandbox
from ..base.durations import parse_duration
from ..base.errors import SandlotError
from ..base.loop import on_loop, run_sync
from ..keeper import stopped_network
from ..model.egress import summarize_hosts
from ..model.refusal import Refusal
from ..network import additions
from ..network.hosts import is_loopback
from .arguments import Box, Json
from .console import UsageError, echo, echo_error, echo_json, echo_stderr, write
from .names import find_box
from .run import attach

# What is typed sooner than this after a question appears was meant for something else.
_READING_TIME = 0.5
_CHECK_INTERVAL = 0.2


def allow(
    box: Box,
    hosts: Annotated[
        list[str] | None,
        typer.Argument(metavar="[HOST]...", help="Hosts, wildcards, ranges or presets such as @pip."),
    ] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Take these hosts back instead.")] = False,
    ask: Annotated[bool, typer.Option("--ask", help="Wait, and ask about each refused host.")] = False,
    timeout: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="With --ask: how long a connection waits. Default: 60s."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Let a box reach more hosts, without a restart. With no HOST, show what it may reach."""
    if remove and not hosts:
        raise UsageError("--remove needs the hosts to take back.")
    if timeout is not None and not ask:
        raise UsageError("--timeout goes with --ask.")
    if ask and as_json:
        raise UsageError("--ask can't go with --json.")
    if ask and not (os.isatty(0) and os.isatty(2)):
        raise UsageError("--ask needs a terminal. In a program, use box.on_refusal.")
    seconds = ANSWER_TIME if timeout is None else parse_duration("--timeout", timeout)
    box_id = find_box(box)
    if hosts:
        _change(box_id, hosts, allowing=not remove)
    if ask:
        with attach(box_id) as attached:
            _ask(attached, box, seconds)
    elif as_json or not hosts or os.isatty(1):
        _show(box_id, as_json)


def _change(box: str, hosts: list[str], *, allowing: bool) -> None:
    request = additions.check_entries(hosts)
    while record := stopped_network.find(box):
        warnings = run_sync(on_loop(stopped_network.change(record, request, allow=allowing)))
        if warnings is not None:
            break
    else:
        with attach(box) as attached:
            network = attached.aio._keeper.network
            work = network.allow(request) if allowing else network.disallow(request)
            warnings = run_sync(on_loop(work, cancellable=False))
    for warning in warnings:
        echo_stderr(f"sandlot: {warning}")


def _show(box: str, as_json: bool) -> None:
    if record := stopped_network.find(box):
        access = run_sync(on_loop(stopped_network.read_access(record)))
        hosts = [str(rule) for each in (access, *access.added) for rule in each.rules]
        hosts += [host.removeprefix("http://") for each in record["secrets"].values() for host in each]
        network, added, deny = (
            summarize_hosts(hosts),
            additions.names(access.added),
            tuple(map(str, access.deny)),
        )
    else:
        with attach(box) as attached:
            network, added, deny = attached.info.network, attached.info.added, attached.info.deny
    shown = {"network": network, "added": added, "deny": deny}
    if as_json:
        echo_json(shown)
        return
    titles = {"network": "Can reach", "added": "Added", "deny": "Denied"}
    for key, value in shown.items():
        if value:
            echo(f"{titles[key] + ':':11}{value if isinstance(value, str) else ', '.join(value)}")


def _ask(attached: Sandbox, box: str, seconds: float) -> None:
    ended = threading.Event()

    def decide(refusal: Refusal) -> bool:
        deadline = time.monotonic() + refusal.timeout
        line = _prompt(refusal, deadline)
        if line is None:
            echo_stderr("\nNo answer in time, so it was refused.")
            # The keeper must have given up first, or it would remember this as a no.
            time.sleep(_READING_TIME)
        elif not line:
            ended.set()
        word = (line or b"").strip().lower()
        if word in (b"p", b"preset") and refusal.preset:
            try:
                attached.allow(refusal.preset)
            except SandlotError as error:
                echo_error(error)
        return word in (b"y", b"yes")

    with attached.on_refusal(decide, timeout=seconds):
        echo_stderr(f"Waiting for {box} to need a host that it may not reach. Press Ctrl-C to stop.")
        while not attached.closed and not ended.wait(_CHECK_INTERVAL):
            pass
    if attached.closed:
        echo_stderr("\nThe box has ended.")


def _question(refusal: Refusal) -> str:
    where = ""
    if refusal.private:
        where = ", which is on this machine" if is_loopback(refusal.host) else ", which is a private address"
    return f"Allow {refusal}{where}? "


def _prompt(refusal: Refusal, deadline: float) -> bytes | None:
    """Ask, and read a line that was typed after the question could be read. None if `deadline` passes.

    The box chooses when a question appears, and could otherwise catch a "y" that was meant for the last one.
    """
    import termios

    write(2, _question(refusal).encode())
    time.sleep(_READING_TIME)
    termios.tcflush(0, termios.TCIFLUSH)
    write(2, f"[y/N, or p for all of {refusal.preset}] ".encode() if refusal.preset else b"[y/N] ")
    if select.select([0], [], [], max(0, deadline - time.monotonic()))[0]:
        try:
            return os.read(0, 1024)
        except OSError:
            # The terminal has gone.
            return b""
    return None
