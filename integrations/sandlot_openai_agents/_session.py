"""The SDK's sandbox session, on one box."""

import contextlib
import io
import logging
import tarfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO, cast
from urllib.parse import urlsplit

from agents.sandbox import Manifest, errors
from agents.sandbox.session import BaseSandboxSession
from agents.sandbox.session.pty_types import PtyExecUpdate
from agents.sandbox.session.snapshot_lifecycle import workspace_archive_on_resume
from agents.sandbox.session.workspace_payloads import coerce_write_payload
from agents.sandbox.types import ExecResult, ExposedPortEndpoint, User
from agents.sandbox.util.tar_utils import UnsafeTarMemberError

from sandlot import AsyncSandbox, InvalidArgument, SandboxGone, SandlotError, Unsupported, internal, printable

from . import _archive, _local_dirs
from ._lifecycle import BorrowedBox, OwnBox
from ._processes import Processes, failure_notes
from ._state import SandlotSandboxSessionState

_FAILURES = (OSError, SandlotError)
_NOT_STARTED = 126
_log = logging.getLogger("sandlot")


@dataclass(frozen=True)
class _Endpoint(ExposedPortEndpoint):
    """An exposed port, whose URL has a secret path."""

    path: str = field(default="/", repr=False)

    def url_for(self, scheme: str) -> str:
        return super().url_for(scheme).removesuffix("/") + self.path


class SandlotSandboxSession(BaseSandboxSession):
    """Runs the SDK's commands and file operations in a box. `SandlotSandboxClient` makes and wraps these."""

    state: SandlotSandboxSessionState
    _box: AsyncSandbox

    def __init__(
        self, state: SandlotSandboxSessionState, lifecycle: OwnBox | BorrowedBox, *, approximate_users: bool
    ) -> None:
        self.state = state
        self._lifecycle = lifecycle
        self._approximate_users = approximate_users
        self._processes = Processes()
        self._env: dict[str, str] = {}
        self._default_file_user: str | None = None
        self._is_started = False
        self._lost_box: str | None = None
        self._is_unsaved = False

    async def _open(self) -> None:
        """Attach to the state's box, or make one. If this fails, no new box is left."""
        # These go with each command, so that values from a secret store are not saved with the box.
        self._env = await self.state.manifest.environment.resolve()
        box = self._box = await self._lifecycle.open(self.state.sandbox_id)
        is_same = box.id == self.state.sandbox_id
        self._set_start_state_preserved(is_same)
        try:
            if box.info.isolation in ("process", "simulated"):
                raise Unsupported(
                    f"A {box.info.provider} box has no Linux file system of its own, as the SDK needs."
                )
            if self.state.manifest.users or self.state.manifest.groups:
                self._check_users()
            with internal("prepare the workspace"):
                await box.files.mkdir(self.state.manifest.root)
                if is_same and not self.state.workspace_root_ready:
                    self._set_start_state_preserved(await box.files.exists(self._started_mark))
                # Unless root is named, the file calls stop at a read-only file. In a container, root's don't.
                if self._root and (await box.run(["id", "-u"])).stdout == "0\n":
                    self._default_file_user = self._root
        except BaseException:
            await self._abandon()
            raise
        if not is_same:
            self._lost_box = self.state.sandbox_id if self.state.workspace_root_ready else None
            self.state.sandbox_id, self.state.workspace_root_ready = box.id, False

    @property
    def _started_mark(self) -> str:
        """A file that tells a state which was saved before the start whether that start ever finished."""
        return f"/var/tmp/openai-agents-started-{self.state.session_id}"

    async def start(self) -> None:
        """Apply the manifest, or restore the snapshot. If that does not finish, a new box is removed."""
        if self._is_started and self._box.closed:
            await self._reattach()
            return
        if self._box.closed:
            await self._open()
        # In a box that an agent has used, the SDK's commands could run code that it left there.
        is_used = self._workspace_state_preserved_on_start()
        try:
            async with contextlib.nullcontext() if is_used else self._lifecycle.cloning(self._box):
                await super().start()
            with contextlib.suppress(OSError), internal("prepare the workspace"):
                await self._box.files.write(self._started_mark, b"")
        except BaseException as error:
            if isinstance(error, errors.GitCloneError):
                # Its message has no reason.
                error.add_note(printable(str(error.context.get("stderr"))[-2000:]))
            await self._abandon()
            raise
        self._is_started = True
        self._set_start_state_preserved(True)

    async def _manifest_for_application(self) -> Manifest:
        if self._lost_box:
            _log.warning(
                "The session left the box %s without a snapshot, so its earlier files are gone. "
                "It starts again from its manifest.",
                printable(self._lost_box),
            )
            self._lost_box = None
        entries = _local_dirs.pushed(self.state.manifest.entries, self._box)
        return self.state.manifest.model_copy(update={"entries": entries})

    async def _reattach(self) -> None:
        """Go on in a box that stopped while in use. A snapshot or a new box would undo the agent's work."""
        try:
            self._box = await self._lifecycle.attach(self._box.id)
        except SandboxGone as error:
            raise errors.WorkspaceStartError(
                path=self._workspace_root_path(), message=str(error), cause=error, retryable=False
            ) from error

    async def _abandon(self) -> None:
        await (self.shutdown() if self._workspace_state_preserved_on_start() else self._delete())

    async def running(self) -> bool:
        """Whether the session has started, and its box is still there."""
        return self._is_started and not self._box.closed

    async def _shutdown_backend(self) -> None:
        self._is_started = False
        await self._lifecycle.release(self._box)

    async def _delete(self) -> None:
        try:
            await self.shutdown()
        finally:
            # Runner deletes a session even if its snapshot has just failed.
            spare, self._is_unsaved = self._is_unsaved, False
            await (self._lifecycle.spare if spare else self._lifecycle.remove)(self._box.id)

    async def _persist_snapshot(self) -> None:
        try:
            await super()._persist_snapshot()
        except Exception:
            self._is_unsaved = True
            raise
        self._is_unsaved = False

    @property
    def _root(self) -> str | None:
        """The user for work on other users' files and accounts, if the box has users."""
        return None if self._box.info.users == "none" else "root"

    @property
    def _cwd(self) -> str | None:
        """The folder for commands. A box makes its default one again if the agent has deleted it."""
        return None if self.state.manifest.root == self._box.workdir else self.state.manifest.root

    def _check_users(self) -> None:
        info = self._box.info
        if info.users == "none" or (info.users == "approximate" and not self._approximate_users):
            remedy = " Pass approximate_users=True to accept that." if info.users == "approximate" else ""
            raise Unsupported(f"This box can't keep users apart: {info.waived[15].rstrip('.')}.{remedy}")

    def _user(self, user: str | User | None) -> str | None:
        if user:
            self._check_users()
        return (user.name if isinstance(user, User) else user) or None

    def _file_user(self, user: str | User | None) -> str | None:
        return self._user(user) or self._default_file_user

    async def exec(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
    ) -> ExecResult:
        """Run a command, and return all of its output. A timeout kills everything that it started."""
        arguments = self._prepare_exec_command(*command, shell=shell, user=None)
        return await self._exec_internal(*arguments, timeout=timeout, user=self._user(user))

    async def _exec_internal(
        self, *command: str | Path, timeout: float | None = None, user: str | None = None
    ) -> ExecResult:
        if timeout is not None and timeout <= 0:
            raise errors.ExecTimeoutError(command=command, timeout_s=timeout)
        with _as_exec_error(command):
            try:
                result = await self._box.run(
                    list(map(str, command)),
                    cwd=self._cwd,
                    env=self._env,
                    user=user,
                    timeout=timeout,
                    max_output=None,
                )
            except InvalidArgument as error:
                return ExecResult(stdout=b"", stderr=str(error).encode(), exit_code=_NOT_STARTED)
        if result.reason == "timeout":
            raise errors.ExecTimeoutError(command=command, timeout_s=timeout)
        # The SDK's errors hold this, so that a refused clone of a GitRepo says which host to allow.
        stderr = result.stderr_bytes + failure_notes(result).encode(errors="replace")
        return ExecResult(stdout=result.stdout_bytes, stderr=stderr, exit_code=result.exit_code)

    async def _exec_checked_nonzero(self, *command: str | Path) -> ExecResult:
        """Run one of the commands with which the SDK sets up accounts and permissions."""
        if command[0] not in ("useradd", "groupadd", "usermod", "chgrp"):
            return await super()._exec_checked_nonzero(*command)
        self._check_users()
        # The image, or an earlier session in the same box, may have the account already.
        if command[0] == "useradd" and (known := await self._exec_internal("id", command[-1])).ok():
            return known
        if command[0] == "groupadd":
            command = ("groupadd", "-f", *command[1:])
        result = await self._exec_internal(*command, user=self._root)
        if not result.ok():
            raise errors.ExecNonZeroError(result, command=command)
        return result

    def supports_pty(self) -> bool:
        """Whether a command can outlast its tool call, and have a terminal."""
        return "pty" in self._box.info.capabilities

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        """Start a command, and return its output when it ends, or after `yield_time_s`."""
        arguments, name = self._prepare_exec_command(*command, shell=shell, user=None), self._user(user)
        with _as_exec_error(command):
            try:
                process = await self._box.spawn(
                    arguments, cwd=self._cwd, env=self._env, user=name, pty=tty, keep=False
                )
                seconds = 10 if yield_time_s is None else yield_time_s
                return await self._processes.add(process, tty, seconds, max_output_tokens)
            except InvalidArgument as error:
                return PtyExecUpdate(None, str(error).encode(), _NOT_STARTED, None)

    async def pty_write_stdin(
        self,
        *,
        session_id: int,
        chars: str,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        """Type `chars` into a command's terminal, and return its new output."""
        with _as_exec_error(["write_stdin"]):
            return await self._processes.write(session_id, chars, yield_time_s or 0, max_output_tokens)

    async def pty_terminate_all(self) -> None:
        """Kill the commands from `pty_exec_start` that are still running, and their children."""
        await self._processes.kill_all()

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        try:
            url = urlsplit(await self._box.expose(port))
        except SandlotError as error:
            raise errors.ExposedPortUnavailableError(
                port=port, exposed_ports=self.state.exposed_ports, reason="backend_unavailable", cause=error
            ) from error
        return _Endpoint(host=str(url.hostname), port=url.port or 80, path=url.path)

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Path:
        normal = self._workspace_path_policy().normalize_sandbox_path(path, for_write=for_write).as_posix()
        with internal("check a path"):
            # The SDK's check is a shell script, which has nothing to add if there is no symlink.
            with contextlib.suppress(*_FAILURES):
                is_inside = PurePosixPath(normal).is_relative_to(self.state.manifest.root)
                if is_inside and await self._box.files.realpath(normal) == normal:
                    return Path(normal)
            return await self._validate_remote_path_access(path, for_write=for_write)

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        """Read a file of up to 256 MiB."""
        return io.BytesIO(await self._read(path, None, self._file_user(user)))

    async def _read_bounded(self, path: Path, *, max_bytes: int) -> bytes:
        return await self._read(path, max_bytes, self._default_file_user)

    async def _read(self, path: Path, length: int | None, user: str | None) -> bytes:
        target = await self._validate_path_access(path)
        try:
            return await self._box.files.read(target.as_posix(), length=length, user=user)
        except FileNotFoundError as error:
            raise errors.WorkspaceReadNotFoundError(path=path, cause=error) from error
        except _FAILURES as error:
            raise _read_error(path, error) from error

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        """Write a file, and make its parent folders."""
        name = self._file_user(user)
        stream = cast("IO[bytes]", coerce_write_payload(path=path, data=data).stream)
        target = await self._validate_path_access(path, for_write=True)
        content = b"".join(iter(lambda: stream.read(2**20), b""))
        with _as_write_error(target):
            await self._box.files.write(target.as_posix(), content, user=name)

    async def _write_with_execute_bits(
        self, path: Path, data: io.IOBase, *, execute_bits: int, checksum: str, user: str | User | None = None
    ) -> None:
        await self.write(path, data, user=user)
        who = "".join(name for name, bit in (("u", 0o100), ("g", 0o010), ("o", 0o001)) if execute_bits & bit)
        command = ("chmod", f"{who}+x", self.normalize_path(path).as_posix())
        result = await self.exec(*command, shell=False, user=user)
        if not result.ok():
            raise errors.ExecNonZeroError(result, command=command)

    async def mkdir(self, path: Path | str, *, parents: bool = False, user: str | User | None = None) -> None:
        """Make a folder."""
        if parents:
            # The SDK does this for each file of a LocalDir. After a failure, its command gives its own error.
            name, target = self._file_user(user), await self._validate_path_access(path, for_write=True)
            with contextlib.suppress(*_FAILURES):
                return await self._box.files.mkdir(target.as_posix(), user=name)
        return await super().mkdir(path, parents=parents, user=user)

    def _mount_relpaths_within_workspace(self) -> set[Path]:
        root, mounts = self.state.manifest.root, map(PurePosixPath, self._box.info.mounts)
        return {Path(mount.relative_to(root)) for mount in mounts if mount.is_relative_to(root)}

    async def persist_workspace(self) -> io.IOBase:
        """Return the workspace as a tar archive, without mounts and ephemeral entries."""
        root = self._workspace_root_path()
        skip = self._persist_workspace_skip_relpaths() | self._mount_relpaths_within_workspace()
        try:
            # Runner deletes the box next, so this is the last chance for the files of one that has stopped.
            if self._is_started and self._box.closed:
                self._box = await self._lifecycle.attach(self._box.id)
            with internal("save the workspace"):
                return await _archive.pack(self._box, root, skip, self._root)
        except (*_FAILURES, tarfile.TarError) as error:
            # Runner logs only that a clean-up failed.
            _log.warning("The workspace of the box %s was not saved: %s", self._box.id, error)
            raise _read_error(root, error) from error

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        """Extract a tar archive into the workspace."""
        await self._hydrate(data, clear=False)

    async def _can_skip_snapshot_restore_on_resume(self, *, is_running: bool) -> bool:
        # The box that a snapshot came from has its files, and also any work since.
        return True

    def _should_compute_snapshot_fingerprint_on_persist(self) -> bool:
        return False

    async def _restore_snapshot_into_workspace_on_resume(self) -> None:
        self._lost_box = None
        await self._lifecycle.check_replaceable(self.state.manifest.root)
        # First, so that tar can give files to their owners by name.
        await self.provision_manifest_accounts()
        async with workspace_archive_on_resume(self, clear_workspace=False) as data:
            await self._hydrate(data, clear=True)

    async def _hydrate(self, data: io.IOBase, *, clear: bool) -> None:
        root = self._workspace_root_path()
        with _as_write_error(root), internal("restore the workspace"):
            async with _archive.checked(data, self._mount_relpaths_within_workspace()) as archive:
                if clear:
                    await self._clear(root.as_posix())
                await _archive.unpack(self._box, root, archive, self._root)

    async def _clear(self, folder: str) -> None:
        """Delete all but mounts. The SDK reads names from `ls`, and refuses a symlink that leads outside."""
        for entry in await self._box.files.list(folder, user=self._root):
            path = f"{folder.rstrip('/')}/{entry.name}"
            if not any(PurePosixPath(mount).is_relative_to(path) for mount in self._box.info.mounts):
                await self._box.files.remove(path, recursive=True, user=self._root)
            elif path not in self._box.info.mounts:
                await self._clear(path)


@contextlib.contextmanager
def _as_exec_error(command: Sequence[str | Path]) -> Iterator[None]:
    try:
        yield
    except SandlotError as error:
        retryable = False if isinstance(error, SandboxGone) else getattr(error, "transient", None)
        raise errors.ExecTransportError(
            command=command, message=str(error), cause=error, retryable=retryable
        ) from error


@contextlib.contextmanager
def _as_write_error(path: Path) -> Iterator[None]:
    try:
        yield
    except (*_FAILURES, tarfile.TarError, UnsafeTarMemberError) as error:
        raise errors.WorkspaceArchiveWriteError(
            path=path, message=f"failed to write {path}: {error}", cause=error
        ) from error


def _read_error(path: Path, cause: Exception) -> errors.WorkspaceArchiveReadError:
    error = errors.WorkspaceArchiveReadError(path=path, cause=cause)
    # It takes no message, and its own gives no reason.
    error.message = f"failed to read {path}: {cause}"
    error.args = (error.message,)
    return error
