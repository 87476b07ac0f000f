"""Which box a session works in, and what its shutdown and deletion do to that box."""

import contextlib
import logging
import posixpath
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any

from agents.sandbox import Manifest
from agents.sandbox.entries import GitRepo
from agents.sandbox.errors import MountConfigError

from sandlot import AsyncSandbox, Conflict, KeptBoxes, NotFound, SandboxGone, SandlotError, Unsupported

from ._state import SandlotSandboxSessionState


class BorrowedBox:
    """A box of the user's, which outlives its sessions."""

    def __init__(self, box: AsyncSandbox, manifest: Manifest) -> None:
        if _host_mounts(manifest):
            raise Unsupported("A grant with host_path needs a new box. Give your own box mounts= instead.")
        self._box = box

    async def open(self, box_id: str | None) -> AsyncSandbox:
        return self._box

    async def attach(self, box_id: str) -> AsyncSandbox:
        raise SandboxGone(f"The box {box_id} has ended, or its handle was closed.")

    def cloning(self, box: AsyncSandbox) -> AbstractAsyncContextManager[object]:
        return contextlib.nullcontext()

    async def check_replaceable(self, root: str) -> None:
        """Refuse to restore a snapshot over files that exist nowhere else."""
        mounts = self._box.info.mounts
        if all(posixpath.join(root, entry.name) in mounts for entry in await self._box.files.list(root)):
            return
        # It raises if the folder was not pushed.
        with contextlib.suppress(SandlotError):
            changes = await self._box.diff(root)
            if not (changes or changes.refused or set(changes.ignored) - set(changes.caches)):
                return
        raise Conflict(
            f"The session's snapshot would replace the files in {root!r} of your box {self._box.id}. "
            "Resume in a box where that folder is empty or unchanged since it was pushed, or pass no box."
        )

    async def release(self, box: AsyncSandbox) -> None:
        pass

    async def remove(self, box_id: str) -> None:
        pass

    spare = remove


class OwnBox:
    """A box that is made for one session. Only that session's state can open it again."""

    def __init__(
        self, create_args: Mapping[str, Any], state: SandlotSandboxSessionState, *, is_new: bool
    ) -> None:
        mounts = {**(create_args.get("mounts") or {}), **_host_mounts(state.manifest)}
        given = {**create_args, "mounts": mounts, "workdir": state.manifest.root}
        self._boxes = KeptBoxes(f"openai-agents/{state.session_id}", **given)
        # A resumed manifest was read from storage, where someone else may have changed its hosts.
        may_clone = is_new and create_args.get("network") not in ("none", ["none"], ("none",))
        repos = (entry for _, entry in state.manifest.iter_entries() if isinstance(entry, GitRepo))
        self._git_hosts = sorted({repo.host for repo in repos}) if may_clone else []

    def cloning(self, box: AsyncSandbox) -> AbstractAsyncContextManager[object]:
        """Allow the hosts of the manifest's repositories for one block."""
        return box.grant(network=self._git_hosts) if self._git_hosts else contextlib.nullcontext()

    async def open(self, box_id: str | None) -> AsyncSandbox:
        """Return the box `box_id`, or a new one if that has ended."""
        if box_id is not None:
            with contextlib.suppress(NotFound):
                return await self.attach(box_id)
        return await self._boxes.create()

    async def attach(self, box_id: str) -> AsyncSandbox:
        return await self._boxes.attach(box_id)

    async def check_replaceable(self, root: str) -> None:
        pass

    async def release(self, box: AsyncSandbox) -> None:
        """End the box's processes, unless someone else is attached. A kept box keeps its files."""
        async with box:
            if self._boxes.create_args.get("keep", True):
                with contextlib.suppress(SandboxGone, Conflict):
                    await box.stop(if_unused=True)

    async def remove(self, box_id: str) -> None:
        await self._boxes.remove(box_id)

    async def spare(self, box_id: str) -> None:
        """Leave a box whose files are in no snapshot, and say so."""
        if any(record.id == box_id for record in await self._boxes.list()):
            logging.getLogger("sandlot").warning(
                "The session's snapshot failed, so its box was not deleted. To get its files: "
                "sandlot shell %(id)s. To delete it: sandlot rm %(id)s",
                {"id": box_id},
            )


def _host_mounts(manifest: Manifest) -> dict[str, str]:
    """Return the `mounts` that a manifest asks for, and refuse those that a box can't have."""
    for _, path in manifest.mount_targets():
        raise MountConfigError(
            message=f"A sandlot box can't mount remote storage, as at {path}. Mount it on the host, and "
            "give the manifest a read-only SandboxPathGrant with that host_path."
        )
    mounts = {}
    for grant in manifest.extra_path_grants:
        if grant.host_path is not None:
            if not grant.read_only:
                raise Unsupported(
                    f"A sandlot box can't write to the host, so the grant of {grant.path} needs "
                    "read_only=True. To get files back, use the box's diff or pull."
                )
            mounts[grant.path] = grant.host_path
    return mounts
