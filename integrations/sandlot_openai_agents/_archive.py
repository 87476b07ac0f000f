"""The SDK's workspace snapshots, which are tar archives. They are only ever unpacked in a box."""

import asyncio
import contextlib
import copy
import io
import os
import re
import shutil
import tarfile
import tempfile
from collections.abc import AsyncIterator, Collection
from pathlib import Path, PurePosixPath
from typing import IO, cast

from agents.sandbox.util.blocking_io import run_blocking_workspace_io
from agents.sandbox.util.tar_utils import prepare_tar_for_hydration, validate_tarfile

from sandlot import AsyncProcess, AsyncSandbox, Result, SandlotError, TooLarge, printable

MAX_SIZE = 10 * 2**30
MAX_MEMBERS = 1_000_000
_MAX_READ = 2**20
# GNU tar exits with 1 after these, though its archive is sound. To BusyBox's, 1 is any failure.
_HARMLESS = re.compile(
    r"(tar: .*: (file changed as we read it|File removed before we read it|socket ignored)\n)+"
)


async def pack(box: AsyncSandbox, root: Path, skip: Collection[Path], user: str | None) -> io.IOBase:
    """Return an archive of the folder `root`, without the relative paths in `skip`."""
    command = ["tar", "-cf", "-"]
    # Some builds of BusyBox lack it. It only saves time, since `_portable` leaves these out too.
    if skip and "--exclude" in (await box.run(["tar", "--help"])).output:
        command += ("--exclude=./" + re.sub(r"[*?[\\]", r"\\\g<0>", path.as_posix()) for path in skip)
    command.append(".")
    with tempfile.TemporaryFile() as raw:
        async with await box.spawn(
            command, cwd=root.as_posix(), env={"LC_ALL": "C"}, user=user, keep=False
        ) as tar:
            async for chunk in tar:
                if chunk.stream == "stdout":
                    raw.write(chunk.data)
                    _check_size(raw.tell(), 0)
            result = await tar.wait()
        if not (result.exit_code == 1 and _HARMLESS.fullmatch(result.stderr)):
            _check(result)
        raw.flush()
        os.lseek(raw.fileno(), 0, os.SEEK_SET)
        return await run_blocking_workspace_io(lambda: _portable(raw, skip))


@contextlib.asynccontextmanager
async def checked(data: io.IOBase, protected: Collection[Path]) -> AsyncIterator[io.IOBase]:
    """Give a copy of an archive, unless it would write outside its folder or to a path in `protected`."""

    def prepare() -> io.IOBase:
        shutil.copyfileobj(cast("IO[bytes]", data), spool)
        spool.seek(0)
        with tarfile.open(fileobj=spool, mode="r:") as archive:
            for member in archive.getmembers():
                # The SDK refuses names that Windows would take for paths, but a box is never Windows.
                member.name = member.name.translate({ord("\\"): "\uf05c", ord(":"): "\uf03a"})
            # A symlink may lead out of the folder, as a virtual environment's does. Nothing may be below one.
            validate_tarfile(archive, reject_rel_paths=protected)
        return prepare_tar_for_hydration(cast("io.IOBase", spool))

    with tempfile.TemporaryFile() as spool, await run_blocking_workspace_io(prepare) as prepared:
        yield prepared


async def unpack(box: AsyncSandbox, root: Path, archive: io.IOBase, user: str | None) -> None:
    """Extract an archive from `checked` into the folder `root`."""
    async with await box.spawn(["tar", "-xpf", "-"], cwd=root.as_posix(), user=user, keep=False) as tar:
        sending = asyncio.create_task(_send(cast("IO[bytes]", archive), tar))
        try:
            # Also reads its errors, of which there may be more than a pipe holds.
            _check(await tar.wait())
        finally:
            sending.cancel()
            await asyncio.gather(sending, return_exceptions=True)


async def _send(archive: IO[bytes], tar: AsyncProcess) -> None:
    try:
        while data := archive.read(2**20):
            await tar.write(data)
        await tar.close_stdin()
    except BrokenPipeError:
        pass
    except Exception:
        # Or it would wait for the rest.
        await tar.kill()


class _SmallReads(io.FileIO):
    """tarfile reads a header into memory at once, whatever size the box claims for it."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or not 0 <= size <= _MAX_READ:
            raise tarfile.ReadError("The box's tar wrote a header of over 1 MiB.")
        return super().read(size)


def _portable(raw: IO[bytes], skip: Collection[Path]) -> io.IOBase:
    """Copy an archive with only what the SDK's clients accept: folders, files and symlinks."""
    output = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        with (
            tarfile.open(fileobj=_SmallReads(raw.fileno(), closefd=False), mode="r:") as source,
            tarfile.open(fileobj=output, mode="w") as target,
        ):
            files: dict[str, tarfile.TarInfo] = {}
            headers = 0
            for member in source:
                # They stay in memory, so a long one counts as several files.
                headers += 1 + (member.offset_data - member.offset) // 2048 + len(member.pax_headers) // 16
                _check_size(0, headers)
                content = files.get(member.linkname) if member.islnk() else member
                if content is None or not (content.isreg() or content.isdir() or content.issym()):
                    continue
                files[member.name] = content
                if any(PurePosixPath(member.name).is_relative_to(path.as_posix()) for path in skip):
                    continue
                _check_size(output.tell() + content.size, 0)
                entry = copy.copy(content)
                entry.name, entry.pax_headers = member.name, {}
                target.addfile(entry, source.extractfile(content) if content.isreg() else None)
    except BaseException:
        output.close()
        raise
    output.seek(0)
    return cast("io.IOBase", output)


def _check_size(size: int, members: int) -> None:
    if size > MAX_SIZE or members > MAX_MEMBERS:
        raise TooLarge(
            f"The workspace has over {MAX_SIZE / 2**30:g} GiB or {MAX_MEMBERS:,} files, too much for a "
            "snapshot. Mark large entries ephemeral, or pass snapshot=NoopSnapshotSpec()."
        )


def _check(result: Result) -> None:
    if not result.ok:
        raise SandlotError(f"tar failed in the box. {result.explanation} {printable(result.stderr[-1000:])}")
