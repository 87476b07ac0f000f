"""A workspace's handle on its box, which is open only while a run or a call needs it."""

import contextlib
from collections.abc import AsyncIterator

import anyio
from pydantic_ai.workspaces import WorkspaceUnavailableError

from sandlot import (
    AsyncSandbox,
    AuthFailed,
    KeptBoxes,
    ProcessRecord,
    ProviderError,
    SandboxGone,
    SandlotError,
)


class Connection:
    """Holds the user's own box, or else creates or attaches to one of `boxes` when it is needed."""

    def __init__(self, source: AsyncSandbox | KeptBoxes, box_id: str | None) -> None:
        self._source = source
        self._box = source if isinstance(source, AsyncSandbox) else None
        self.box_id = self._box.id if self._box else box_id
        self._lock = anyio.Lock()
        self._calls = 0
        self._is_lent = False
        self._is_held = False
        self._stop_is_due = False

    @contextlib.asynccontextmanager
    async def use(self) -> AsyncIterator[AsyncSandbox]:
        self._calls += 1
        try:
            yield await self._open()
        except SandboxGone as error:
            raise WorkspaceUnavailableError(str(error)) from error
        finally:
            self._calls -= 1
            await self._detach()

    async def lend(self) -> AsyncSandbox:
        """Return the handle, for a caller who may keep it after the run."""
        async with self.use() as box:
            self._is_lent = True
            return box

    @contextlib.asynccontextmanager
    async def hold(self) -> AsyncIterator[None]:
        """Keep the handle between the calls of a run, and then stop the box if nothing is running in it."""
        self._is_held = True
        try:
            yield
        finally:
            self._is_held, self._stop_is_due = False, True
            await self._detach()

    async def _detach(self) -> None:
        """Close a handle that is not needed, since a kept box with one never becomes idle or expires."""
        if isinstance(self._source, AsyncSandbox) or not self._source.create_args.get("keep", True):
            return
        # The tools of a cancelled run may still be ending. Then the last of their calls does this.
        if self._calls or self._is_held or self._is_lent:
            return
        box, self._box = self._box, None
        stop, self._stop_is_due = self._stop_is_due, False
        if box is None:
            return
        with anyio.CancelScope(shield=True):
            async with self._lock, box:
                # It may have ended, or another run may be using it.
                with contextlib.suppress(SandlotError):
                    if stop and not any(map(_is_background_job, await box.processes())):
                        await box.stop(if_unused=True)

    async def destroy(self) -> None:
        async with self._lock:
            if isinstance(self._source, AsyncSandbox):
                await self._source.destroy()
            elif self.box_id is not None:
                await self._source.remove(self.box_id)

    async def _open(self) -> AsyncSandbox:
        if isinstance(self._source, AsyncSandbox):
            return self._source
        async with self._lock:
            # A handle is also closed when its box has only stopped.
            if self._box is None or self._box.closed:
                try:
                    opening = (
                        self._source.create() if self.box_id is None else self._source.attach(self.box_id)
                    )
                    self._box = await opening
                except (SandlotError, OSError) as error:
                    # A service's failure may pass, so durable engines must see it as it is.
                    if isinstance(error, ProviderError) and not isinstance(error, AuthFailed):
                        raise
                    # As a ValueError or an OSError, a tool would tell the model to try another path.
                    raise WorkspaceUnavailableError(str(error)) from error
                self.box_id, self._is_lent = self._box.id, False
            return self._box


def _is_background_job(process: ProcessRecord) -> bool:
    """Any other process is a command that another handle waits for, or that is being killed."""
    return process.running and (process.detached or process.id == str(process.pid))
