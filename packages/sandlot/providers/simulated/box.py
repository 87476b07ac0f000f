"""A box is one set of files. Each command gets a shell of its own on them, so commands run at once."""

import asyncio
import errno
import os
from collections.abc import Mapping
from typing import Any

from ...base.loop import in_thread
from ...boxes.errors import cwd_error
from ...boxes.interface import Command, Running
from ...boxes.plain.os_adapter import DiskOs
from ...boxes.plain.plain_box import PlainBox
from ...model.info import Info
from . import snapshots
from .disk import HOME, MemoryDisk
from .script import ScriptProcess


class SimulatedBox(PlainBox):
    """A file system in memory, and the scripts that are running on it."""

    disk: MemoryDisk

    def __init__(self, box_id: str, info: Info, env: Mapping[str, str]) -> None:
        super().__init__(box_id, info, MemoryDisk(self.check))
        self._env = {"HOME": HOME, "PATH": "/usr/local/bin:/usr/bin:/bin", **env}
        self._scripts: set[ScriptProcess] = set()
        self._captured: dict[str, Any] | None = None
        self.fork_point: Mapping[str, Any] | None = None

    async def execute(self, command: Command) -> Running:
        cwd = await self._resolve_cwd(command.cwd)
        self.check()
        script = ScriptProcess(
            command, self.disk.files, cwd=cwd, env={**self._env, **command.env}, check=self.check
        )
        self._scripts.add(script)
        script.task.add_done_callback(lambda _: self._scripts.discard(script))
        return script

    async def destroy(self, why: str) -> None:
        await super().destroy(why)
        await self._end_scripts()
        if self.fork_point:
            snapshots.release(self.fork_point)
        # A handle may outlast its box by far.
        self.disk.files = MemoryDisk(self.check).files

    async def capture(self) -> dict[str, Any]:
        self._captured = await in_thread(lambda: snapshots.save(self.disk.files))
        return self._captured

    async def make_durable(self, state: Mapping[str, Any]) -> None:
        await in_thread(lambda: snapshots.make_durable(state))
        self._captured = None

    async def release(self) -> None:
        if self._captured:
            snapshots.release(self._captured)
            self._captured = None

    async def restore(self, state: Mapping[str, Any]) -> None:
        self.disk.files = await in_thread(lambda: snapshots.load(state))
        await self._end_scripts()

    async def _end_scripts(self) -> None:
        await asyncio.gather(*(script.kill() for script in list(self._scripts)))

    async def _resolve_cwd(self, cwd: str | None) -> str:
        if await self.disk.look(self.workdir) is None:
            await self.disk.make_folder(self.workdir)
        if cwd is None:
            return self.workdir
        disk_os = DiskOs(self.disk, self.workdir)
        try:
            await disk_os.run(lambda: disk_os.chdir(cwd))
        except OSError as error:
            raise cwd_error(cwd, self.workdir, os.strerror(error.errno or errno.EIO)) from None
        return disk_os.getcwdb().decode()
