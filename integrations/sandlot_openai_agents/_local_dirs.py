"""A manifest's `LocalDir` entries, sent in one transfer each. The SDK makes four calls for each file."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from agents.sandbox.entries import BaseEntry, Dir, LocalDir
from agents.sandbox.errors import LocalDirReadError
from agents.sandbox.materialization import MaterializedFile
from agents.sandbox.session import BaseSandboxSession
from agents.sandbox.types import User
from agents.sandbox.util.blocking_io import run_blocking_workspace_io

from sandlot import AsyncSandbox


def pushed(entries: Mapping[str | Path, BaseEntry], box: AsyncSandbox) -> dict[str | Path, BaseEntry]:
    """Return `entries` with each `LocalDir` replaced by one that pushes to `box`."""
    result = dict(entries)
    for name, entry in entries.items():
        if isinstance(entry, Dir):
            result[name] = entry.model_copy(update={"children": pushed(entry.children, box)})
        elif type(entry) is LocalDir and entry.src:
            result[name] = replacement = _PushedDir(**{key: value for key, value in entry if key != "type"})
            replacement._box = box
    return result


class _PushedDir(LocalDir):
    type: Literal["sandlot_local_dir"] = "sandlot_local_dir"  # type: ignore[assignment]
    _box: AsyncSandbox

    async def apply(
        self, session: BaseSandboxSession, dest: Path, base_dir: Path, *, user: str | User | None = None
    ) -> list[MaterializedFile]:
        grants = session.state.manifest.extra_path_grants
        source = self._resolve_local_dir_src_root(base_dir, source_grants=grants)
        await session.mkdir(dest, parents=True)
        # The SDK checks each path for symlinks, and leaves the modes of existing files alone.
        if await self._box.files.list(dest):
            return await super().apply(session, dest, base_dir, user=user)

        def checksum(name: Path) -> MaterializedFile:
            with (source / name).open("rb") as file:
                return MaterializedFile(dest / name, hashlib.file_digest(file, "sha256").hexdigest())

        try:
            # This refuses symlinks.
            names = self._list_local_dir_files(base_dir=base_dir, src_root=source, source_grants=grants)
            files = await run_blocking_workspace_io(lambda: list(map(checksum, names)))
        except OSError as error:
            raise LocalDirReadError(src=source, cause=error) from error
        await self._box.push(source, dest, verbatim=True, progress=False)
        # Of the host's modes, the SDK keeps only whether a file is executable.
        await session._exec_checked_nonzero("chmod", "-R", "u=rwX,go=rX", dest)
        await self._apply_metadata(session, dest)
        return files
