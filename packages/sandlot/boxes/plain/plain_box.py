"""The base class of boxes that have no guest."""

import threading
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from ...base.errors import Unsupported
from ...model.info import Info
from ..end_state import EndState
from ..interface import Box, Command, Running
from .disk import Disk


class PlainBox(Box):
    """A box with no guest, for a backend that can only start processes and do simple file operations.

    Implement `execute`, and extend `destroy`. Every file call, and push, pull, diff and apply, run on the
    host through `disk`, so `info` may declare the capability "sync".
    """

    def __init__(self, box_id: str, info: Info, disk: Disk, *, workdir: str = "/workspace") -> None:
        self.id = box_id
        self.info = info
        self.workdir = workdir
        self.disk = disk
        self._write_lock = threading.Lock()
        self._end_state = EndState()

    @abstractmethod
    async def execute(self, command: Command) -> Running:
        """Start a process. Its `read` and `started` raise `InvalidCwd` for a `cwd` that can't be entered."""

    def check(self) -> None:
        """Raise `SandboxGone` if the box has ended."""
        self._end_state.check()

    def end(self, why: str) -> None:
        """Report that the box has died. Calls under way in `disk` and in processes must then raise."""
        self._end_state.end(self.id, why)

    async def start(self, command: Command, *, confirm: bool) -> Running:
        self.check()
        if not command.helper:
            return await self.execute(command)
        if command.command != "sync":
            raise Unsupported("This box has no guest to run that.")
        from .sync import SyncProcess

        return SyncProcess(self.disk, self.workdir)

    async def file_call(
        self, op: str, arguments: Mapping[str, object], data: bytes | None, max_bytes: int
    ) -> tuple[dict[str, Any], bytes]:
        from .files import run_file_call
        from .os_adapter import DiskOs

        self.check()
        disk_os, request = DiskOs(self.disk, "/"), {**arguments, "op": op, "workdir": self.workdir}
        return await disk_os.run(lambda: run_file_call(disk_os, request, data, max_bytes, self._write_lock))

    async def ended(self) -> str:
        return await self._end_state.wait()

    async def destroy(self, why: str) -> None:
        self.end(why)
