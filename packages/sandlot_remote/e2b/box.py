"""One sandbox at E2B. A rollback puts another in its place."""

import contextlib
import dataclasses
import json
import math
import os
import time
from collections.abc import Mapping
from typing import Any

import e2b

from sandlot import Info, Unsupported
from sandlot.providers import Running, Spec, StreamBox

from ..cleanup import log_failure
from . import network as _network
from . import snapshots
from .environment import guest_env, image_env
from .native import VARIABLES, connect, launch, newest, shell
from .network import Network
from .process import Process
from .sdk import Missing, Refused, call, defaults

# Longer than any snapshot, and the forks that start from it, can take.
_TIME_TO_SNAPSHOT = 3600
_MIB = 1 << 20


def _memory_for_commands(size: float) -> int:
    """How much commands may hold in a VM of this size before the guest kills the largest.

    E2B's daemon keeps back an eighth of what the kernel leaves, or 128 MiB if that is less. Past the rest,
    it stalls or kills any process, the guest included. So the guest must act first.
    """
    # An estimate of what the kernel and the guest take.
    left = size * 0.97 - 32 * _MIB
    return int(max(left - min(left / 8, 128 * _MIB), size / 2))


class E2BBox(StreamBox):
    """One that its user made. It is theirs, so it has their user and folder, and is never replaced."""

    user: str | None = None

    def __init__(self, box_id: str, info: Info, spec: Spec, native: e2b.AsyncSandbox, **settings: Any):
        super().__init__(box_id, info, spec, **settings)
        self._native = native
        self._process: Process
        self._guest_env: dict[str, str] = {}

    async def execute(self, argv: list[str]) -> Running:
        self._process = Process(self._native)
        await self._process.start(argv, self.user, self._guest_env)
        return self._process

    async def why_gone(self) -> str | None:
        try:
            found = await call(self._native.get_info)
        except Missing:
            return "E2B ended it: it was deleted, or its lifetime expired (at most 1 or 24 hours, by plan)"
        return "it was paused at E2B" if found.state == e2b.SandboxState.PAUSED else None

    async def free(self) -> None:
        await call(self._native.kill)

    async def public_url(self, port: int) -> str:
        if "public" not in self.info.capabilities:
            raise Unsupported(
                'E2B makes all of a box\'s ports public, or none. Create it with options={"public": True}, '
                "or leave out public=True for a URL that only this machine can open."
            )
        return f"https://{self._native.get_host(port)}"


class OwnBox(E2BBox):
    """One that sandlot made."""

    user = "root"

    def __init__(
        self,
        box_id: str,
        info: Info,
        spec: Spec,
        native: e2b.AsyncSandbox,
        *,
        network: Network,
        env: dict[str, str],
    ):
        """`env` is what the guest is started with."""
        memory = info.limits["memory"].value or 0
        super().__init__(box_id, info, spec, native, watch_memory=_memory_for_commands(memory))
        self._network, self._guest_env = network, env
        self._captured: str | None = None

    async def why_gone(self) -> str | None:
        why = await super().why_gone()
        if why and (found := await newest(self.id)) and found.sandbox_id != self._native.sandbox_id:
            # Another machine has rolled the box back.
            native = await connect(found, defaults())
            self._move_to(native, guest_env(await image_env(native), found.metadata))
            return None
        return why

    async def renew(self, seconds: float) -> None:
        await call(lambda: self._native.set_timeout(math.ceil(seconds)))

    async def confirm(self) -> None:
        await super().confirm()
        if self.spec.keep and self.spec.ttl:
            # E2B cuts a lifetime down to the plan's longest, and doesn't say so.
            found = await call(self._native.get_info)
            if (most := round((found.end_at - found.started_at).total_seconds())) < math.floor(self.spec.ttl):
                raise Unsupported(f"This E2B account keeps a box for at most {most:,} s. Give a shorter ttl.")

    async def free(self) -> None:
        if self.vanished and await self._is_paused():
            # Whoever paused it wants it back, and it costs nothing meanwhile.
            return
        await super().free()
        await _network.delete_secrets(self.id, len(self._network.secrets))
        with log_failure("A snapshot at E2B"):
            await snapshots.collect()

    async def capture(self) -> dict[str, Any]:
        name = f"sandlot-snapshot-{os.urandom(8).hex()}"
        # Noted first, in case this process is killed.
        snapshots.doom(name, after=_TIME_TO_SNAPSHOT, box_id=self.id)
        self._captured = name
        # A snapshot cuts the stream, and what the guest sent meanwhile would be lost.
        async with self.paused():
            await shell(self._native, "sync -f /")
            try:
                # With its memory, a snapshot would hold this box's processes and variables.
                made = await call(lambda: self._native.create_snapshot(name, mode="filesystem"))
            except Refused as refusal:
                raise Unsupported(
                    f"E2B made no snapshot of the box's files ({refusal.said}). The account must have "
                    "filesystem-only snapshots, which fork, packages and setup need too."
                ) from None
            finally:
                await self._process.listen_anew()
        return {"format": 1, "id": made.snapshot_id, "name": name}

    async def make_durable(self, state: Mapping[str, Any]) -> None:
        snapshots.spare(state["name"])
        self._captured = None

    async def release(self) -> None:
        if name := self._captured:
            self._captured = None
            snapshots.doom(name)
            with log_failure("A snapshot at E2B"):
                await snapshots.collect()

    async def restore(self, state: Mapping[str, Any]) -> None:
        old, network = self._native, self._network
        found = await call(old.get_info)
        placeholders = {
            name: await _network.placeholder(self.id, n) for n, name in enumerate(network.secrets)
        }
        # The new one comes first, so that a failure costs nothing.
        new = await launch(
            state["id"],
            os.urandom(16).hex(),
            network,
            placeholders,
            envs=self.spec.env or await self._variables(found),
            metadata=found.metadata,
            timeout=max(math.ceil(found.end_at.timestamp() - time.time()), 60),
        )
        try:
            size = await call(new.get_info)
            if (size.cpu_count, size.memory_mb) != (found.cpu_count, found.memory_mb):
                raise Unsupported(
                    "That snapshot is of a box with other cpus or memory. Create a box from it."
                )
            await shell(new, network.hosts_script)
            env = guest_env(await image_env(new), found.metadata)
            async with self.restart():
                await call(old.kill)
                self._move_to(new, env)
        finally:
            if self._native is not new:
                await call(new.kill)

    def _move_to(self, native: e2b.AsyncSandbox, env: dict[str, str]) -> None:
        self._native, self._guest_env = native, env
        self.info = dataclasses.replace(self.info, native_id=native.sandbox_id)

    async def _variables(self, found: e2b.SandboxInfo) -> dict[str, str]:
        """On another machine than the one that made the box, only the box knows their values."""
        names = json.loads(found.metadata.get(VARIABLES, "[]"))
        entries = (await shell(self._native, "env -0")).split("\0") if names else []
        return {name: value for name, _, value in (each.partition("=") for each in entries) if name in names}

    async def _is_paused(self) -> bool:
        with contextlib.suppress(Missing):
            return (await call(self._native.get_info)).state == e2b.SandboxState.PAUSED
        return False
