"""One running service: its volumes, its command and its healthcheck."""

import asyncio
import contextlib
import math
import posixpath
import re
from pathlib import Path
from typing import Any

from ...audit.activity import internal
from ...base.errors import InvalidArgument, SandboxGone, SandlotError
from ...base.loop import background, clock, in_thread
from ...base.printable import printable
from ...boxes.interface import Box
from ...images.settings import ImageSettings
from ...model.results import CommandFailed, Result
from ...network.proxy.peers import PEER_ADDRESS, listening_ports
from ..async_sandbox import AsyncSandbox
from ..process import AsyncProcess
from .plan import Plan

_IDLE = re.compile(r"((/bin/)?(ba)?sh -c )?(tail -[fF] /dev/null|sleep (infinity|inf))")
_POLL_INTERVAL = 0.05
# With no healthcheck, this is how long a command gets to fail or to open a port: if it names none, or any.
_SETTLE_TIME, _LISTEN_TIME = 0.5, 5.0
_MAX_EARLY_RESTARTS = 10
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0


class RunningService:
    """Runs one service in its box, on the I/O thread."""

    def __init__(self, plan: Plan, box: AsyncSandbox, image: ImageSettings) -> None:
        self.plan, self.box = plan, box
        self.process: AsyncProcess | None = None
        self.network_box: Box | None = None
        """The box through which its ports are seen. None if another process keeps it."""
        self.started, self.ready = asyncio.Event(), asyncio.Event()
        self._awaited = False
        self._root = None if box.info.users == "none" else "root"
        self._supervisor: asyncio.Task[Result | None] | None = None
        self._last_check: Result | None = None
        self._restarts, self._spawned_at = 0, 0.0
        self._earlier_ports: frozenset[int] = frozenset()
        """Those that were open before the command began, such as the keeper's own."""
        service = plan.service
        if service.entrypoint is None:
            self._argv = image.texts("Entrypoint") + (
                image.texts("Cmd") if service.command is None else service.command
            )
        else:
            self._argv = service.entrypoint + (service.command or [])
        volumes = image.config.get("Volumes")
        paths = volumes if isinstance(volumes, dict) else ()
        self._image_volumes = [posixpath.abspath("/" + each.lstrip("/")) for each in paths]
        exposed = image.config.get("ExposedPorts")
        self._has_ports = bool(service.expose or service.ports or exposed)
        inherited = image.config.get("Healthcheck")
        self._inherited: dict[str, Any] = inherited if isinstance(inherited, dict) else {}
        kind, *words = (
            service.healthcheck.test or ImageSettings("", self._inherited).texts("Test") or ["NONE"]
        )
        if kind not in ("NONE", "CMD", "CMD-SHELL") or (kind != "NONE" and not words):
            raise InvalidArgument(
                f"services.{plan.name}: healthcheck.test must be CMD or CMD-SHELL, and a command."
            )
        shell = ["/bin/sh", "-c"] if kind == "CMD-SHELL" else []
        self.check = [] if kind == "NONE" or service.healthcheck.disable else [*shell, *words]

    @property
    def is_late(self) -> bool:
        """Whether the start waits for this service itself, and not for one that it depends on."""
        if not self.ready.is_set():
            return self.started.is_set()
        return self._awaited and self._supervisor is not None and not self._supervisor.done()

    async def write_hosts(self, more: dict[str, str]) -> None:
        if "/etc/hosts" not in self.plan.arguments.get("mounts", ()):
            with internal("name a service's hosts"):
                text: str = await self.box.files.read_text("/etc/hosts", user=self._root)
                # So that the others reach a server which binds to the box's hostname.
                text = text.replace("127.0.0.1 localhost ", f"127.0.0.1 localhost\n{PEER_ADDRESS} ")
                text += "".join(f"{address} {name}\n" for name, address in more.items())
                await self.box.files.write("/etc/hosts", text, user=self._root)

    async def make_volumes(self) -> None:
        plan, mounted = self.plan, {*self.plan.arguments.get("mounts", ())}
        volumes = {*self._image_volumes, *(each.target for each in plan.service.volumes)} - {"/dev/shm"}
        modes = {each.target: each.tmpfs.mode for each in plan.service.volumes}
        with internal("make a service's volumes"):
            # Outer ones first.
            for target in sorted(volumes - mounted):
                source = plan.folders.get(target)
                if not (source and source.is_file()):
                    await self.box.files.mkdir(target, user=self._root)
                if target in plan.folders:
                    inner = [each.removeprefix(target) for each in volumes if each.startswith(f"{target}/")]
                    await self._replace(target, source, inner, modes[target])

    async def _replace(self, target: str, source: Path | None, inner: list[str], mode: str) -> None:
        """Hide what the image has at `target`, as a mount does, except for the `inner` volumes."""
        box, root = self.box, self._root
        is_folder = source is None or await in_thread(source.is_dir)
        kept = {".sandlot", *(each.split("/")[1] for each in inner)}
        for entry in await box.files.list(target, user=root) if is_folder else ():
            if entry.name not in kept:
                await box.files.remove(f"{target}/{entry.name}", recursive=True, user=root)
        if source is None:
            (await box.run(["chmod", mode, target], user=root)).check()
            return
        await box.push(source, target, exclude=inner, verbatim=True, progress=False, user=root)
        if user := (await box._keeper.spec()).user:
            # On a developer's machine, the files are that user's.
            await box.run(["chown", "-R", "-h", user, target], user=root)

    async def start(self) -> None:
        """Start the command, and return when the service is ready. Raises `CommandFailed`."""
        if self._argv and not _IDLE.fullmatch(" ".join(self._argv)):
            self._earlier_ports = await self._ports()
            await self._spawn()
            self._supervisor = background(self._supervise())
        self.started.set()
        if self.check:
            await self._wait_until_healthy()
        elif self._supervisor:
            await self._wait_until_settled(self._supervisor)
        self.ready.set()

    async def completed(self) -> None:
        self._awaited = True
        if self._supervisor:
            await asyncio.wait([self._supervisor])
        await self.raise_if_failed()

    async def raise_if_failed(self) -> None:
        if (result := self._result()) and not result.ok:
            raise await self.failure(f"exited with code {result.exit_code}", result)
        self.box._keeper.check()

    async def failure(self, what: str, result: Result | None = None) -> Exception:
        """The error that says `what` happened to the service, with the end of its output."""
        parts = [f"The service {self.plan.name!r} {what}.", *(result.notes if result else ())]
        output = "".join(chunk.text for chunk in await self.process.recent()) if self.process else ""
        check = self._last_check
        checked = (
            (check.output.strip() or check.explanation or f"exit code {check.exit_code}") if check else ""
        )
        for title, text in (("Its healthcheck said", checked), ("Its output ends", output.strip())):
            parts += [f"\n{title}:\n{text[-2000:]}"] if text else []
        message, cause = printable(" ".join(parts)), result or check
        return CommandFailed(message, cause) if cause else SandlotError(message)

    def stop_supervising(self) -> None:
        if self._supervisor:
            self._supervisor.cancel()

    def _result(self) -> Result | None:
        """The command's result, once it has ended for good."""
        return self._supervisor.result() if self._supervisor and self._supervisor.done() else None

    async def _spawn(self) -> None:
        service = self.plan.service
        pty = service.tty and "pty" in self.box.info.capabilities
        spawned = await self.box.spawn(self._argv, pty=pty, labels={"service": self.plan.name})
        if not (service.stdin_open or service.tty):
            await spawned.close_stdin()
        # Cancelling a wait on this handle doesn't kill the command.
        self.process = await self.box.process(spawned.id)
        self._spawned_at = clock()

    async def _supervise(self) -> Result | None:
        policy, _, most = self.plan.service.restart.partition(":")
        limit, pause = 0 if policy == "no" else int(most or 0) or math.inf, _FIRST_PAUSE
        with contextlib.suppress(SandboxGone):
            while self.process:
                result = await self.process.wait()
                if self._restarts >= limit or (policy == "on-failure" and result.ok):
                    return result
                await asyncio.sleep(pause)
                pause = min(pause * 2, _LONGEST_PAUSE)
                self._restarts += 1
                await self._spawn()
        return None

    async def _listens(self) -> bool:
        return bool(await self._ports() - self._earlier_ports)

    async def _ports(self) -> frozenset[int]:
        return await listening_ports(self.network_box) if self.network_box else frozenset()

    async def _wait_until_settled(self, supervisor: asyncio.Task[Result | None]) -> None:
        """Wait until one run of the command has opened a port, succeeded, or lasted for a while."""
        patience = _LISTEN_TIME if self._has_ports else _SETTLE_TIME
        while self.process and not supervisor.done() and not await self._listens():
            result = self.process.result
            if result.ok if result else clock() > self._spawned_at + patience:
                return
            if result and self._restarts >= _MAX_EARLY_RESTARTS:
                raise await self.failure(f"keeps exiting with code {result.exit_code}", result)
            await asyncio.wait([supervisor], timeout=_POLL_INTERVAL)

    async def _wait_until_healthy(self) -> None:
        """Check often, but count failures only at the healthcheck's own pace."""
        given = self.plan.service.healthcheck
        interval = given.interval or self._number("Interval") / 1e9 or 30
        timeout = given.timeout or self._number("Timeout") / 1e9 or 30
        retries = given.retries or self._number("Retries") or 3
        first = clock() + interval
        counts_from = first + (given.start_period or self._number("StartPeriod") / 1e9)
        pause = _POLL_INTERVAL
        while True:
            began = clock()
            # A database's set-up runs a server with no port, which passes a check that comes too early.
            if (
                began >= first
                or not (self._has_ports and self._supervisor and self.network_box)
                or await self._listens()
            ):
                with internal("check a service's health"):
                    self._last_check = await self.box.run(self.check, timeout=timeout)
                if self._last_check.ok:
                    self._last_check = None
                    return
            if result := self._result():
                raise await self.failure(f"exited with code {result.exit_code} before it was healthy", result)
            if began >= counts_from:
                retries, counts_from = retries - 1, clock() + interval
                if retries <= 0:
                    raise await self.failure("is unhealthy")
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, 1, interval)

    def _number(self, name: str) -> int:
        value = self._inherited.get(name)
        return value if isinstance(value, int) and 0 < value < 1 << 63 else 0
