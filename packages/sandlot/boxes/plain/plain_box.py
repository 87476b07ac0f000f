"""A box with no resident guest, for a provider that can only start a process and do a little to files."""

import threading
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from ...model.info import Info
from ..end_state import EndState
from ..interface import Box, Command, Running
from .disk import Disk


class PlainBox(Box):
    """Every file call, and push, pull, diff and apply, are done on the host through `disk`.

    So its `info` may declare the capability "sync". Implement `execute`, and extend `destroy`.
    """

    def __init__(self, box_id: str, info: Info, disk: Disk, *, workdir: str = "/workspace") -> None:
        self.id = box_id
        self.info = info
        self.workdir = workdir
        self.disk = disk
        self._writing = threading.Lock()
        self._end_state = EndState()

    @abstractmethod
    async def execute(self, command: Command) -> Running:
        """Start a process. Its `read` and `started` raise `InvalidCwd` for a `cwd` that can't be entered."""

    def check(self) -> None:
        """Raise `SandboxGone` if the box has ended."""
        self._end_state.check()

    def end(self, why: str) -> None:
        """Call this if the box dies. Calls that are under way in `disk` and in processes must raise then."""
        self._end_state.end(self.id, why)

    async def start(self, command: Command, *, confirm: bool) -> Running:
        self.check()
        if not command.helper:
            return await self.execute(command)
        from .sync import SyncProcess

        return SyncProcess(self.disk, self.workdir)

    async def file_call(
        self, op: str, arguments: Mapping[str, object], data: bytes | None, most: int
    ) -> tuple[dict[str, Any], bytes]:
        from .files import answer
        from .os_adapter import View

        self.check()
        view, request = View(self.disk, "/"), {**arguments, "op": op, "workdir": self.workdir}
        return await view.run(lambda: answer(view, request, data, most, self._writing))

    async def ended(self) -> str:
        return await self._end_state.wait()

    async def destroy(self, why: str) -> None:
        self.end(why)
