"""Pydantic AI's workspace protocols, on one box."""

import errno
import posixpath
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, Literal

from pydantic_ai.workspaces import (
    CommandResult,
    FileEntry,
    WorkspaceCommand,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
)
from pydantic_ai.workspaces.protocol import validate_timeout

from sandlot import AsyncSandbox, Chunk, FileInfo, InvalidArgument, KeptBoxes, Sandbox, TooLarge, internal

from ._connection import Connection

PROVIDER = "sandlot"
# The same as in Pydantic AI's local workspace.
_MAX_OUTPUT = 10 * 2**20
_OUTPUT_IN_ERROR = 2**16


def box_source(sandbox: object, namespace: str, create_args: Mapping[str, Any]) -> AsyncSandbox | KeptBoxes:
    """Check the arguments that say which box a workspace is in."""
    if not isinstance(namespace, str) or not namespace:
        raise InvalidArgument(f"namespace={namespace!r:.80} must be your application's name.")
    if sandbox is None:
        return KeptBoxes(f"pydantic-ai/{namespace}", **create_args)
    if not isinstance(sandbox, Sandbox | AsyncSandbox):
        raise InvalidArgument(
            f"sandbox must be a Sandbox or an AsyncSandbox, not {type(sandbox).__name__}. "
            "For a new box, leave it out, and pass the arguments of Sandbox.create by name."
        )
    if create_args:
        raise InvalidArgument(f"{next(iter(create_args))} is for a new box, so it can't go with sandbox.")
    return sandbox.aio


def box_id_of(ref: WorkspaceRef) -> str:
    if not isinstance(ref, WorkspaceRef) or ref.provider != PROVIDER:
        raise InvalidArgument(f"ref={ref!r:.200} is not the ref of a sandlot workspace.")
    return ref.id


class SandlotWorkspaceBackend:
    """A Pydantic AI workspace backend that runs commands and file operations in one box.

    Pass it to a run as `workspace=`. To give every run of an agent a box, use `SandlotWorkspace` instead.

    Args:
        sandbox: A box of yours to work in. You still have to close it.
        ref: The workspace to continue in. With neither this nor `sandbox`, the first operation makes a box.
        namespace: Your application's name. A `ref` opens only a box that was made with the same one.
        **create_args: The arguments of `Sandbox.create`, with the defaults of `sandlot.KeptBoxes`.
    """

    def __init__(
        self,
        sandbox: Sandbox | AsyncSandbox | None = None,
        *,
        ref: WorkspaceRef | None = None,
        namespace: str = "default",
        **create_args: Any,
    ) -> None:
        box_id = None if ref is None else box_id_of(ref)
        self._connection = Connection(box_source(sandbox, namespace, create_args), box_id)
        if box_id not in (None, self._connection.box_id):
            raise InvalidArgument(f"ref names another box than sandbox, which is {self._connection.box_id}.")
        self._working_dir: str | None = None
        # The run at whose end a capability releases the box.
        self._run_id: str | None = None

    @property
    def ref(self) -> WorkspaceRef | None:
        """The workspace's identity, whose `id` is the box's. It is None until the box has been made."""
        box_id = self._connection.box_id
        return None if box_id is None else WorkspaceRef(provider=PROVIDER, id=box_id)

    @property
    def workspace_platform(self) -> Literal["posix"]:
        """The syntax of commands and paths."""
        return "posix"

    async def get_sandbox(self) -> AsyncSandbox:
        """Return the box, for calls such as `diff`, `pull` and `expose`. It is made or started if need be.

        A kept box is in use until you close this handle, or drop it and the backend.
        """
        return await self._connection.lend()

    async def destroy(self) -> None:
        """End the box and delete its files. It does nothing if there is none."""
        await self._connection.destroy()

    async def working_dir(self) -> str:
        """Return the box's working folder, with symlinks resolved."""
        async with self._connection.use() as box:
            if self._working_dir is None:
                with internal("resolve the working folder"):
                    self._working_dir = await box.files.realpath(box.workdir)
            return self._working_dir

    async def run(
        self,
        command: WorkspaceCommand,
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        """Run a list of arguments, or with `shell` a bash script. It is killed at over 10 MiB of output."""
        return await self.run_in_directory(command, cwd=".", shell=shell, env=env, timeout=timeout)

    async def run_in_directory(
        self,
        command: WorkspaceCommand,
        *,
        cwd: str,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        """Like `run`, starting in the folder `cwd`."""
        if isinstance(command, str) != shell:
            raise TypeError("A string needs shell=True, and a list of arguments needs shell=False.")
        validate_timeout(timeout)
        async with self._connection.use() as box:
            result = await box.run(
                command if isinstance(command, str) else list(command),
                cwd=cwd,
                env=env,
                timeout=timeout,
                max_output=_MAX_OUTPUT,
                on_output=_OutputLimit().add,
            )
        if result.reason == "timeout":
            raise WorkspaceTimeoutError(result.explanation, stdout=result.stdout, stderr=result.stderr)
        stderr = result.stderr
        if not result.ok and result.notes:
            stderr = "\n".join(filter(None, [stderr.removesuffix("\n"), *(f"[{n}]" for n in result.notes)]))
        return CommandResult(exit_code=result.exit_code, stdout=result.stdout, stderr=stderr)

    async def read_bytes(self, path: str) -> bytes:
        """Read a file of up to 256 MiB."""
        async with self._connection.use() as box:
            try:
                return await box.files.read(path)
            except TooLarge as error:
                raise OSError(errno.EFBIG, "The file is too large to read at once", path) from error

    async def write_bytes(self, path: str, data: bytes) -> None:
        """Write a file, and make its parent folders."""
        async with self._connection.use() as box:
            await box.files.write(path, data)

    async def stat(self, path: str) -> FileEntry:
        """Describe a file or a folder, following symlinks."""
        async with self._connection.use() as box:
            info = await box.files.stat(path)
            if info.is_symlink and not await box.files.exists(path, follow_symlinks=True):
                raise FileNotFoundError(errno.ENOENT, "The symlink leads nowhere", path)
            return _entry(path, info)

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        """List a folder's entries, sorted by name."""
        async with self._connection.use() as box:
            return [_entry(posixpath.join(path, info.name), info) for info in await box.files.list(path)]

    async def make_dir(self, path: str) -> None:
        """Make a folder and its parents."""
        async with self._connection.use() as box:
            await box.files.mkdir(path)

    async def remove(self, path: str) -> None:
        """Delete a file, a symlink or a whole folder, but not the working folder or one above it."""
        working_dir = PurePosixPath(await self.working_dir())
        async with self._connection.use() as box:
            # The last name is not resolved, since a symlink is itself what is removed.
            parent, name = posixpath.split(posixpath.normpath(path))
            target = posixpath.normpath(posixpath.join(await box.files.realpath(parent or "."), name))
            if working_dir.is_relative_to(target):
                raise ValueError(f"{path!r} is the working folder or one above it, and can't be removed.")
            await box.files.remove(target, recursive=True)

    async def exists(self, path: str) -> bool:
        """Whether `path` exists. A broken symlink does not."""
        async with self._connection.use() as box:
            return await box.files.exists(path, follow_symlinks=True)

    async def realpath(self, path: str) -> str:
        """Resolve the symlinks in `path`, which need not exist."""
        async with self._connection.use() as box:
            return await box.files.realpath(path)

    async def move(self, src: str, dst: str) -> None:
        """Rename a file, a symlink or a folder. A file at `dst` is replaced."""
        async with self._connection.use() as box:
            await box.files.move(src, dst)

    async def copy(self, src: str, dst: str) -> None:
        """Copy a file or a whole folder. A file at `dst` is replaced."""
        async with self._connection.use() as box:
            # Pydantic AI has checked this too, but without following a symlink at `src`.
            parent = await box.files.realpath(posixpath.dirname(dst))
            if (
                PurePosixPath(parent).is_relative_to(await box.files.realpath(src))
                and (await box.files.stat(src)).is_dir
            ):
                raise ValueError(f"{src!r} can't be copied into itself, as {dst!r}.")
            await box.files.copy(src, dst)


class _OutputLimit:
    """Ends a command whose output is too long, with the error that holds the start of that output."""

    def __init__(self) -> None:
        self._size = 0
        self._starts = {"stdout": "", "stderr": ""}

    def add(self, chunk: Chunk) -> None:
        self._size += len(chunk.data)
        self._starts[chunk.stream] += chunk.text[: _OUTPUT_IN_ERROR - len(self._starts[chunk.stream])]
        if self._size > _MAX_OUTPUT:
            raise WorkspaceOutputLimitError(
                "The command was killed for writing over 10 MiB. Send its output to a file, and read a part.",
                limit=_MAX_OUTPUT,
                **self._starts,
            )


def _entry(path: str, info: FileInfo) -> FileEntry:
    size = info.size if info.is_file else None
    return FileEntry(name=posixpath.basename(path), path=path, is_dir=info.is_dir, size=size)
