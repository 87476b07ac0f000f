"""The host's end of `guest/read_watch.py`: learning which files a setup uses."""

import contextlib
import os
import re
from collections.abc import AsyncIterator, Sequence

from ..base.errors import SandboxGone
from ..boxes.interface import Command, Exit, Running
from ..guest import sync_wire as wire
from ..transfer.box.channel import SupportsTransfers
from .inputs import Usage

_FIELD = re.compile(rb"([rlw?])(\d{1,6}) (.*)", re.DOTALL)
_END = wire.block(b"")
_MAX_REPORT = 256 << 20
_MAX_FOLDER_NAMES = 1 << 30


@contextlib.asynccontextmanager
async def watching(keeper: SupportsTransfers, roots: Sequence[str]) -> AsyncIterator[list[Usage]]:
    """Watch folders of the box during the block. What it yields is filled in at the end, one for each."""
    usages = [Usage(known=False) for _ in roots]
    if not roots:
        yield usages
        return
    running = await keeper.start(Command(command="read_watch", helper=True, stdin=True), confirm=False)
    try:
        await running.write(b"".join(wire.blocks(list(map(os.fsencode, roots)))))
        ready = await _read_list(running) is not None
        yield usages
        if ready:
            await running.close_stdin()
            # There is none if the setup has killed the watcher.
            if (fields := await keeper.with_watchdog(_read_list(running))) is not None:
                _fill(usages, fields)
    finally:
        with contextlib.suppress(SandboxGone):
            await keeper.with_watchdog(running.kill())


async def _read_list(running: Running) -> list[bytes] | None:
    """Read the watcher's next list. None if it ends first, or sends too much."""
    data = bytearray()
    fields: list[bytes] = []
    total = 0
    while total < _MAX_REPORT:
        while len(data) >= (end := 4 + int.from_bytes(data[:4])):
            if data[:end] == _END:
                return fields
            fields += bytes(data[4:end]).split(b"\0")[:-1]
            del data[:end]
        event = await running.read()
        if isinstance(event, Exit):
            break
        total += len(event.data)
        data += event.data if event.stream == "stdout" else b""
    return None


def _fill(usages: list[Usage], fields: list[bytes]) -> None:
    # A name is kept for each folder above a path. With too many, every file counts instead.
    if sum(len(field) * field.count(b"/") for field in fields) > _MAX_FOLDER_NAMES:
        return
    for usage in usages:
        usage.known = True
    for match in filter(None, map(_FIELD.fullmatch, fields)):
        for usage in usages[int(match[2]) :][:1]:
            if match[1] == b"?":
                usage.known = False
            else:
                {b"r": usage.read, b"l": usage.listed, b"w": usage.written}[match[1]].add(
                    os.fsdecode(match[3])
                )
