"""The box in which one step of a build runs, and the ways in which files enter and leave it."""

import asyncio
import contextlib
import json
import logging
import posixpath
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..base.errors import SandlotError, Unsupported
from ..base.loop import in_thread, start_task
from ..base.printable import printable
from ..base.retry import end_tasks
from ..boxes.interface import Command, Exit, Running
from ..keeper.local import LocalKeeper
from ..model import file_replies
from ..model.results import FileInfo, Result
from . import trees
from .spool import DEFAULT_LIMIT, Spool
from .trees import Tree

PROVIDED = (
    *("/proc", "/sys", "/dev", "/opt/sandlot", "/tmp/.sandlot"),
    *("/etc/hosts", "/etc/hostname", "/etc/resolv.conf"),
)
"""What each box is given when it starts, and so is no part of a build's files."""

_TIMEOUT = 1800
_MAX_OUTPUT = 1 << 20
_MAX_REPLY = 64 << 20
_MAX_ENTRIES = 500_000
_MAX_SYMLINKS = 40
_CHUNK = 1 << 20
_PACK = 'path=$(readlink -f "$1") && shift && cd "${path%/*}/" && exec tar -cf - "$@" "./${path##*/}"'
_log = logging.getLogger("sandlot.build")


class StepBox:
    """A running box. Its guest handles tar files, or where it has none, the image's own `tar` does."""

    def __init__(self, keeper: LocalKeeper, scratch: Path) -> None:
        self.keeper = keeper
        self._scratch = scratch
        # Not "sync", which a box that has only a shell has too.
        self._has_guest = "ports" in keeper.info.capabilities

    def spool(self) -> Spool:
        limit = self.keeper.info.limits.get("disk")
        return Spool(self._scratch, limit.value or float("inf") if limit else DEFAULT_LIMIT)

    async def run(self, command: Command) -> Result:
        """Run a command, log its output, and end whatever it has left running."""
        job = self.keeper.job(command, _MAX_OUTPUT)
        await job.start(_TIMEOUT, None)
        while await job.wait_for_output():
            data = b"".join(job.unread.popleft().data for _ in range(len(job.unread)))
            if _log.isEnabledFor(logging.DEBUG):
                _log.debug("%s", printable(data.decode(errors="replace").rstrip()))
        await job.kill()
        assert job.result is not None
        return job.result

    async def stat(self, path: str) -> FileInfo | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return file_replies.file_info(
                next(iter(file_replies.items(await self._call("stat", path))), None)
            )
        return None

    async def resolve(self, path: str) -> str:
        """Follow `path` for as long as it is a symlink."""
        for _ in range(_MAX_SYMLINKS):
            if (found := await self.stat(path)) is None or found.link_target is None:
                break
            path = "/" + trees.normalised(posixpath.join(posixpath.dirname(path), found.link_target))
        return path

    async def list_folder(self, folder: str) -> dict[str, bool]:
        """List a folder for `wildcards.expand`."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            listed = await self._call("list", posixpath.join("/", folder), most=_MAX_ENTRIES)
            found = map(file_replies.file_info, file_replies.items(listed))
            return {
                each.name: each.is_dir and not each.is_symlink for each in found if each.path not in PROVIDED
            }
        return {}

    async def read(self, path: str) -> bytes:
        """Read a small file. It is empty if it is missing."""
        with contextlib.suppress(FileNotFoundError):
            return await self._call("read", path, offset=0, length=None, most=_MAX_REPLY)
        return b""

    async def make_folder(self, path: str) -> None:
        await self._call("mkdir", path)

    async def remove(self, path: str, *, recursive: bool = True) -> None:
        with contextlib.suppress(FileNotFoundError):
            await self._call("remove", path, recursive=recursive)

    async def pack(self, path: str) -> Path:
        """Save a file or a folder as a tar file on the host. If `path` is a symlink, it is followed."""
        skipped = [f"--exclude=.{each}" for each in PROVIDED] if path == "/" else []
        with self.spool() as spool:
            request = {"op": "pack", "path": path, "skip": PROVIDED}
            await self._exchange(request, ["sh", "-c", _PACK, "sh", path, *skipped], None, spool.write)
        return spool.path

    async def tree(self, path: str) -> Tree | None:
        """Fetch a file or a folder, by its path from the root. None if it is missing."""
        if await self.stat(f"/{path}") is None:
            return None
        packed = await self.pack(f"/{path}")
        return await in_thread(lambda: trees.from_box(path, packed))

    async def unpack(self, archive: Path) -> None:
        await self._exchange({"op": "unpack"}, ["tar", "-xpf", "-", "-C", "/"], archive, len)

    async def download(self, url: str) -> Path:
        """Fetch a URL from inside the box, and so under its network policy."""
        if not self._has_guest:
            raise Unsupported("On this provider, ADD can fetch a URL only in an image that has Python.")
        context = self.keeper.context
        refused = context.refusal_count
        try:
            with self.spool() as spool:
                request = {"op": "download", "url": url, "env": context.egress_env()}
                await self._exchange(request, [], None, spool.write)
        except SandlotError as error:
            error.args = (" ".join([str(error), *context.refusals_since(refused)]),)
            raise
        return spool.path

    async def _call(self, op: str, path: str, **request: Any) -> bytes:
        request.update(path=path, apart=None)
        outcome, payload = await self.keeper.file_call(op, request, None, _MAX_REPLY)
        file_replies.raise_for(op, request, outcome)
        return payload

    async def _exchange(
        self, request: dict[str, Any], fallback: list[str], given: Path | None, take: Callable[[bytes], int]
    ) -> None:
        """Run the guest's helper, or else `fallback`. Its input is `given`, and `take` gets its output."""
        command = Command(command=fallback, cwd="/", stdin=True)
        if self._has_guest:
            command = Command(command="build_files", cwd="/", stdin=True, helper=True)
        running = await self.keeper.start(command, confirm=False)
        header = json.dumps(request).encode() + b"\n" if self._has_guest else b""
        feeding, errors = start_task(_feed(running, header, given)), b""
        try:
            async with asyncio.timeout(_TIMEOUT):
                while not isinstance(event := await running.read(), Exit):
                    if event.stream == "stdout":
                        await in_thread(lambda: take(event.data))
                    else:
                        errors = (errors + event.data)[-2000:]
        except TimeoutError:
            raise SandlotError(f"It did not finish in {_TIMEOUT} seconds.") from None
        finally:
            await end_tasks([feeding])
        if event.stopped_for in ("memory", "disk"):
            raise SandlotError(f"The box reached its {event.stopped_for} limit. Raise {event.stopped_for}.")
        if event.status or event.output_cut:
            reason = printable(errors.decode(errors="replace").strip()) or f"exit status {event.status}"
            raise SandlotError(f"It failed to {request['op']} files: {reason}.")


async def _feed(running: Running, header: bytes, file: Path | None) -> None:
    await running.write(header)
    if file:
        with file.open("rb") as opened:
            while data := await in_thread(lambda: opened.read(_CHUNK)):
                await running.write(data)
    await running.close_stdin()
