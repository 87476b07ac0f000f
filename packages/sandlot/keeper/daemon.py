"""A kept box's keeper: a detached process, which ends when its box does. `rpc.connect` starts it."""

import asyncio
import contextlib
import importlib
import logging.handlers
import os
import pkgutil
import signal
import socket
import sys
from typing import Any

from ..base.loop import on_loop, run_sync
from ..boxes.shell import channel
from ..boxes.stream import loader
from ..network.proxy.authority import Authority
from ..network.secret import Secret
from ..project.report import SetupReport
from ..providers import discovery
from ..state.home import state_home
from ..transfer.report import TransferReport
from .interface import CreateRequest
from .local import LocalKeeper
from .python import kernel_process
from .rpc.protocol import LogToClients, RpcServer

# How long clients have to receive their last replies, once the box has ended.
_DISCONNECT_GRACE = 5.0
_MAX_LOG_SIZE = 1 << 20
# What the keeper imports late. Transfers and audit reports run in its clients, and a provider is loaded
# when its box starts.
_LATE_PACKAGES = ("sandlot.boxes.plain", "sandlot.boxes.shell", "sandlot.network")
_LATE_MODULES = (
    *("sandlot.keeper.rpc.connection", "sandlot.transfer.box.pending", "sandlot.boxes.link.guest_network"),
    *("sandlot.guest.identity", "sandlot.guest.keystore", "sandlot.guest.trust"),
    *("sandlot.audit.model_watch", "sandlot.state.subordinate_ids", "idna.uts46data", "yaml"),
)


class _StartupConnection(RpcServer):
    """Serves the process that started this one, which says what box to keep."""

    def __init__(self, keeper: LocalKeeper) -> None:
        self.handlers = {"create": self._create, "revive": self._revive, "abort": keeper.destroy}
        self._keeper = keeper

    async def _create(
        self, providers: list[str], *fields: Any
    ) -> tuple[str, SetupReport | None, list[TransferReport]]:
        request = CreateRequest(discovery.in_order(providers), *fields)
        try:
            await self._keeper.create(request)
        except BaseException:
            await self._keeper.destroy()
            raise
        return self._keeper.id, self._keeper.setup, self._keeper.pushed

    async def _revive(self, box_id: str, secrets: list[Secret]) -> None:
        revived = False
        try:
            revived = await self._keeper.revive(box_id, secrets)
        finally:
            if not revived:
                await self._keeper.close()


async def _keep(sock: socket.socket) -> None:
    keeper = LocalKeeper()
    try:
        await _StartupConnection(keeper).serve(sock)
        # A folder that is in use can't be unmounted. One in /usr must stay known, to be hidden from the box.
        with contextlib.suppress(OSError):
            if not os.getcwd().startswith("/usr/"):
                os.chdir("/")
        if keeper.context.opened.is_set():
            await keeper.context.freed.wait()
    finally:
        await keeper.close()
        if keeper.server and keeper.server.connections:
            await asyncio.wait(keeper.server.connections, timeout=_DISCONNECT_GRACE)


def preload() -> None:
    """Load all the code that this process may need once its box is running.

    It can outlive its installation: sandlot may be upgraded, or its virtual environment deleted. A late
    import would then fail, or mix two versions.
    """
    for name in _LATE_PACKAGES:
        for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
            importlib.import_module(module.name)
    for name in _LATE_MODULES:
        importlib.import_module(name)
    # cryptography imports parts of itself on first use.
    Authority("preload").context_for("localhost")
    # These read programs that are sent into boxes, and cache them.
    kernel_process.sources()
    loader.payload()
    for script in ("request", "runner", "server"):
        channel.script(script)


def _set_up_log() -> None:
    """Send warnings to the clients and to a file, since nobody reads this process's stderr."""
    path = state_home() / "keepers.log"
    file = logging.handlers.RotatingFileHandler(
        path, maxBytes=_MAX_LOG_SIZE, backupCount=1, encoding="utf-8", delay=True
    )
    file.setFormatter(logging.Formatter("%(asctime)s %(process)d %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[LogToClients(), file], format="%(message)s")


def main() -> None:
    preload()
    _set_up_log()
    sock = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        sys.exit()

    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, stop)
    run_sync(on_loop(_keep(sock)))
