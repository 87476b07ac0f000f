"""A kept box's keeper: a process of its own, which ends when its box does."""

import asyncio
import contextlib
import dataclasses
import logging.handlers
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Iterable, Sequence
from pathlib import Path
from typing import Any

from ...base.errors import SandlotError
from ...base.loop import in_thread, on_loop, run_sync, uncancelled
from ...base.printable import printable
from ...model.spec import Spec
from ...network import stored
from ...network.access import AccessRequest, ResolvedAccess
from ...network.secret import Secret
from ...providers import discovery
from ...state import box_records
from ...state.home import state_home
from .. import create as starting
from ..create_request import Order, fulfil
from ..interface import Keeper
from ..local import LocalKeeper
from ..setup import Recipe
from .client import RemoteKeeper
from .preload import preload
from .protocol import Answerer, Caller, LogToClients, Lost
from .server import require_sockets

# It forks at once, so that it is nobody's child to wait for. This sandlot may not be an installed one.
_START = (
    "import os, sys; os.fork() and os._exit(0); sys.path.append(sys.argv[1]); "
    "from sandlot.keeper.rpc.daemon import main; main()"
)
_GOODBYE_TIME = 5.0
_LOG_SIZE = 1 << 20


async def create(keeper: Keeper, order: Order) -> None:
    assert isinstance(keeper, RemoteKeeper)
    names = [provider.name for provider in order.providers]
    recipe = order.recipe and dataclasses.astuple(order.recipe)
    inherited = [held.secret for held in order.grant.user_secrets()] if order.grant else []
    async with _new_keeper(order.access.secrets if order.access else inherited) as caller:
        try:
            box_id = await caller.call("create", names, order.spec, order.access, order.grant, recipe)
            await attach(keeper, box_id, ())
        except BaseException:
            with contextlib.suppress(Lost):
                await uncancelled(caller.call("abort"))
            raise


async def attach(keeper: Keeper, key: object, secrets: Sequence[Secret]) -> None:
    async def revive(record: box_records.Record) -> None:
        if record["keep"]:
            stored.check_secrets(record["access"], secrets, complete=True)
            async with _new_keeper(secrets) as caller:
                await caller.call("revive", record["id"], list(secrets))

    assert isinstance(keeper, RemoteKeeper)
    await keeper.attach(key, secrets, revive)


@contextlib.asynccontextmanager
async def _new_keeper(secrets: Iterable[Secret]) -> AsyncIterator[Caller]:
    require_sockets()
    # It needs this process's proxies, certificates and mirrors. It must not show a secret in /proc.
    values = {secret._value for secret in secrets}
    env = {name: value for name, value in os.environ.items() if os.fsencode(value.strip()) not in values}
    env["SANDLOT_HOME"] = str(state_home())
    ours, theirs = socket.socketpair()
    with theirs, tempfile.TemporaryFile() as errors:
        caller = await Caller.over(ours)

        def start() -> None:
            command = [sys.executable, "-P", "-c", _START, str(Path(__file__).parents[3])]
            streams: dict[str, Any] = {"stdin": theirs, "stdout": subprocess.DEVNULL, "stderr": errors}
            subprocess.run(command, **streams, env=env, start_new_session=True, check=False)

        try:
            try:
                await in_thread(start)
            except OSError as error:
                raise SandlotError(f"A keeper for the box could not be started: {error}.") from None
            theirs.close()
            yield caller
        except Lost as error:
            said = printable(os.pread(errors.fileno(), 1 << 16, 0).decode(errors="replace").strip()[-1000:])
            raise SandlotError(f"The box could not be started, since {error}. {said}".strip()) from None
        finally:
            caller.hang_up("it has been started")


class _Start(Answerer):
    """What the process that started this one asks of it."""

    def __init__(self) -> None:
        self.keeper = LocalKeeper()
        self.handlers = {"create": self.do_create, "abort": self.do_abort, "revive": self.do_revive}

    async def do_create(
        self,
        providers: list[str],
        spec: Spec,
        access: AccessRequest | None,
        grant: ResolvedAccess | None,
        recipe: tuple[Any, ...] | None,
    ) -> str:
        chosen = discovery.in_order(providers)
        order = Order(chosen, spec, access, grant, Recipe(*recipe) if recipe else None)
        try:
            await fulfil(self.keeper, order)
        except BaseException:
            await self.keeper.destroy()
            raise
        return self.keeper.id

    async def do_abort(self) -> None:
        await self.keeper.destroy()

    async def do_revive(self, box_id: str, secrets: list[Secret]) -> None:
        revived = False
        try:
            revived = await starting.revive(self.keeper, box_id, secrets)
        finally:
            if not revived:
                await self.keeper.close()


async def _keep(own: socket.socket) -> None:
    start = _Start()
    try:
        await start.serve(own)
        # A folder that is in use can't be unmounted. One in /usr must stay known, to be hidden from the box.
        with contextlib.suppress(OSError):
            if not os.getcwd().startswith("/usr/"):
                os.chdir("/")
        if start.keeper.opened.is_set():
            await start.keeper.freed.wait()
    finally:
        await start.keeper.close()
        if start.keeper.tenancy and (visits := start.keeper.tenancy.desk.visits):
            await asyncio.wait(visits, timeout=_GOODBYE_TIME)


def _set_up_log() -> None:
    """Nobody reads this process's stderr, so its warnings go to its clients, and to a file."""
    path = state_home() / "keepers.log"
    file = logging.handlers.RotatingFileHandler(
        path, maxBytes=_LOG_SIZE, backupCount=1, encoding="utf-8", delay=True
    )
    file.setFormatter(logging.Formatter("%(asctime)s %(process)d %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[LogToClients(), file], format="%(message)s")


def main() -> None:
    preload()
    _set_up_log()
    own = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        sys.exit()

    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, stop)
    run_sync(on_loop(_keep(own)))
