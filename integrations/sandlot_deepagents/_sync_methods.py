"""Lets a backend's methods be written once, as async, and also be called from sync code."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

from deepagents.backends import protocol as da

from sandlot import run_sync

T = TypeVar("T")

_may_block = ContextVar("may_block", default=False)
# In the thread of `run_blocking`: the event loop that is waiting for it.
CALLERS_LOOP: ContextVar[asyncio.AbstractEventLoop | None] = ContextVar("callers_loop", default=None)


def run_in_this_thread(work: Coroutine[Any, Any, T]) -> T:
    """Like `run_sync`, and makes `run_blocking` call its function directly."""
    token = _may_block.set(True)
    try:
        return run_sync(work)
    finally:
        _may_block.reset(token)


async def run_blocking(work: Callable[[], T]) -> T:
    """Call a blocking function: in a new thread, unless the caller is sync."""
    if _may_block.get():
        return work()
    loop, context = asyncio.get_running_loop(), copy_context()
    context.run(CALLERS_LOOP.set, loop)
    # Not the loop's own pool: calls that wait for a thread's box could fill it, and `prepare` may need it.
    pool = ThreadPoolExecutor(1)
    try:
        return await loop.run_in_executor(pool, context.run, work)
    finally:
        pool.shutdown(wait=False)


class SyncMethods(da.SandboxBackendProtocol):
    """The sync half of deepagents' backend protocol. Each method runs its async counterpart."""

    def execute(self, command: str, *, timeout: int | None = None) -> da.ExecuteResponse:
        return run_in_this_thread(self.aexecute(command, timeout=timeout))

    def ls(self, path: str) -> da.LsResult:
        return run_in_this_thread(self.als(path))

    def read(self, file_path: str, offset: int = 0, limit: int = 2000) -> da.ReadResult:
        return run_in_this_thread(self.aread(file_path, offset, limit))

    def write(self, file_path: str, content: str) -> da.WriteResult:
        return run_in_this_thread(self.awrite(file_path, content))

    def edit(
        self, file_path: str, old_string: str, new_string: str, replace_all: bool = False
    ) -> da.EditResult:
        return run_in_this_thread(self.aedit(file_path, old_string, new_string, replace_all))

    def delete(self, file_path: str) -> da.DeleteResult:
        return run_in_this_thread(self.adelete(file_path))

    def grep(
        self, pattern: str, path: str | None = None, glob: str | None = None, *, max_count: int | None = None
    ) -> da.GrepResult:
        return run_in_this_thread(self.agrep(pattern, path, glob, max_count=max_count))

    def glob(self, pattern: str, path: str | None = None) -> da.GlobResult:
        return run_in_this_thread(self.aglob(pattern, path))

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[da.FileUploadResponse]:
        return run_in_this_thread(self.aupload_files(files))

    def download_files(self, paths: list[str]) -> list[da.FileDownloadResponse]:
        return run_in_this_thread(self.adownload_files(paths))
