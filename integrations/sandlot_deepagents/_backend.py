"""deepagents' backend protocol, on one box."""

import base64
import posixpath
import re
from collections.abc import Mapping
from contextvars import ContextVar
from datetime import UTC, datetime
from types import MappingProxyType
from typing import Literal

from deepagents.backends import protocol as da
from deepagents.backends.utils import _get_backend_read_file_type

import sandlot
from sandlot import AsyncSandbox, Sandbox, SandboxGone, SandlotError
from sandlot.tools import describe_skipped

from ._hints import PathHints
from ._sync_methods import SyncMethods
from ._tool_calls import add_note, audited

# Where deepagents keeps its own files, which are no part of the agent's work.
_ARTIFACTS = ("large_tool_results", "conversation_history", "blobs")
_MAX_BINARY = 500 * 1024
_MAX_FOUND = 10_000
_FAILURES = (OSError, SandlotError)
_TRANSFER_ERRORS: dict[type[Exception], da.FileOperationError] = {
    FileNotFoundError: "file_not_found",
    PermissionError: "permission_denied",
    IsADirectoryError: "is_directory",
    NotADirectoryError: "invalid_path",
    sandlot.InvalidArgument: "invalid_path",
}
_GLOB_REASONS: dict[str | None, Literal["budget", "unreadable"]] = {
    "limit": "budget",
    "time": "budget",
    "unreadable": "unreadable",
}

# While a sub-agent works in a fork: maps the agent's backend to the fork's, which gets its calls.
FORK_BACKENDS: ContextVar[Mapping[object, "SandlotBackend"]] = ContextVar(
    "fork_backends", default=MappingProxyType({})
)


class SandlotBackend(SyncMethods):
    """A deepagents backend that runs the agent's shell and file tools in one box.

    A method raises only if the box has ended or the call is cancelled. Any other failure is returned as a
    result that the model can read.

    Args:
        sandbox: The box to work in. Either kind serves sync and async agents. You still have to close it.
        timeout: Seconds that a command may take if the model gives no timeout. None means no limit.

    Example:
        ```python
        agent = create_deep_agent(model, backend=SandlotBackend(box))
        ```
    """

    def __init__(self, sandbox: Sandbox | AsyncSandbox, *, timeout: float | None = 600) -> None:
        if not isinstance(sandbox, Sandbox | AsyncSandbox):
            raise sandlot.InvalidArgument(
                f"sandbox must be a Sandbox or an AsyncSandbox, not {type(sandbox).__name__}."
            )
        self.sandbox = sandbox
        self._box = sandbox.aio
        self._files = self._box.files.rerooted(apart=_ARTIFACTS)
        self._timeout = checked_timeout(timeout)
        self._hints = PathHints(sandbox.workdir, symlinks=sandbox.info.isolation != "process")

    @property
    def _active(self) -> "SandlotBackend":
        return FORK_BACKENDS.get().get(self, self)

    @property
    def _active_box(self) -> AsyncSandbox:
        return self._active._box

    @property
    def id(self) -> str:
        return self._active._box.id

    @audited
    async def aexecute(self, command: str, *, timeout: int | None = None) -> da.ExecuteResponse:
        # To deepagents, 0 means no limit.
        seconds = self._timeout if timeout is None else timeout or None
        try:
            result = await self._active._box.run(command, timeout=seconds)
        except _FAILURES as error:
            return da.ExecuteResponse(
                output=f"Error: the command was not run. {_explain(error)}", exit_code=126
            )
        notes = list(result.notes)
        if not result.ok:
            notes += self._active._hints.after_failure(command, result.output)
        notes += self._active._hints.about_symlinks(command)
        output = "\n".join(filter(None, [result.output, *(f"[{note}]" for note in notes)]))
        return da.ExecuteResponse(output=output, exit_code=result.exit_code, truncated=result.truncated)

    @audited
    async def als(self, path: str) -> da.LsResult:
        try:
            return da.LsResult(entries=list(map(_entry, await self._active._files.list(_folder(path)))))
        except _FAILURES as error:
            return da.LsResult(error=f"Path '{path}': {await self._explain_path(error, path)}")

    @audited
    async def aread(self, file_path: str, offset: int = 0, limit: int = 2000) -> da.ReadResult:
        try:
            if _get_backend_read_file_type(file_path) == "text":
                try:
                    return await self._read_text(file_path, max(0, int(offset)), max(0, int(limit)))
                except sandlot.NotText:
                    pass
            data = await self._active._files.read(file_path, length=_MAX_BINARY + 1)
        except _FAILURES as error:
            return da.ReadResult(error=f"File '{file_path}': {await self._explain_path(error, file_path)}")
        if len(data) > _MAX_BINARY:
            too_big = f"Binary file exceeds maximum preview size of {_MAX_BINARY} bytes"
            return da.ReadResult(error=f"File '{file_path}': {too_big}")
        return da.ReadResult(file_data={"content": base64.b64encode(data).decode(), "encoding": "base64"})

    @audited
    async def awrite(self, file_path: str, content: str) -> da.WriteResult:
        try:
            actual = await self._active._files.write(file_path, content)
        except _FAILURES as error:
            return da.WriteResult(error=f"Error: could not write '{file_path}': {_explain(error)}")
        self._active._hints.record_write(file_path, actual)
        return da.WriteResult(path=_sendable(actual))

    @audited
    async def aedit(
        self, file_path: str, old_string: str, new_string: str, replace_all: bool = False
    ) -> da.EditResult:
        try:
            count = await self._active._files.edit(file_path, old_string, new_string, replace_all=replace_all)
        except _FAILURES as error:
            why = await self._explain_path(error, file_path)
            return da.EditResult(error=f"Error: could not edit '{file_path}': {why}")
        return da.EditResult(path=file_path, occurrences=count)

    @audited
    async def adelete(self, file_path: str) -> da.DeleteResult:
        try:
            await self._active._files.remove(file_path, recursive=True)
        except _FAILURES as error:
            why = await self._explain_path(error, file_path)
            return da.DeleteResult(error=f"Error: could not delete '{file_path}': {why}")
        return da.DeleteResult(path=file_path)

    @audited
    async def agrep(
        self, pattern: str, path: str | None = None, glob: str | None = None, *, max_count: int | None = None
    ) -> da.GrepResult:
        limit = _MAX_FOUND if max_count is None else max(0, max_count)
        try:
            found = await self._active._files.grep(
                pattern, _folder(path), glob=glob or None, skip_ignored=True, limit=limit
            )
        except _FAILURES as error:
            return da.GrepResult(error=f"Path '{path or '.'}': {await self._explain_path(error, path)}")
        if not found:
            _note_skipped(found.skipped)
        return da.GrepResult(
            matches=[{"path": _sendable(hit.path), "line": hit.line, "text": hit.text} for hit in found],
            truncated=found.incomplete is not None,
        )

    @audited
    async def aglob(self, pattern: str, path: str | None = None) -> da.GlobResult:
        # A leading slash anchors a pattern at the search's root, but models also write whole paths.
        whole = re.match(r"/[^/*?[{]+(?=/)", pattern) if path is None else None
        root = whole[0] if whole else self._active._box.workdir if _folder(path) == "." else _folder(path)
        try:
            found = await self._active._files.glob(
                pattern, root, any_depth=True, skip_ignored=True, limit=_MAX_FOUND
            )
        except _FAILURES as error:
            return da.GlobResult(error=f"Path '{root}': {await self._explain_path(error, path)}")
        files = [_entry(info) for info in found if info.is_file]
        if not files:
            _note_skipped(found.skipped)
        return da.GlobResult(
            matches=files,
            truncated=found.incomplete is not None,
            truncation_reason=_GLOB_REASONS.get(found.incomplete),
        )

    @audited
    async def aupload_files(self, files: list[tuple[str, bytes]]) -> list[da.FileUploadResponse]:
        responses = []
        for path, content in files:
            try:
                await self._active._files.write(_absolute(path), content)
                responses.append(da.FileUploadResponse(path=path))
            except _FAILURES as error:
                responses.append(da.FileUploadResponse(path=path, error=_transfer_error(error)))
        return responses

    @audited
    async def adownload_files(self, paths: list[str]) -> list[da.FileDownloadResponse]:
        responses = []
        for path in paths:
            try:
                content = await self._active._files.read(_absolute(path))
                responses.append(da.FileDownloadResponse(path=path, content=content))
            except _FAILURES as error:
                responses.append(da.FileDownloadResponse(path=path, error=_transfer_error(error)))
        return responses

    async def _read_text(self, path: str, offset: int, limit: int) -> da.ReadResult:
        page = await self._active._files.read_lines(path, offset=offset, limit=limit)
        if page.total == 0 or limit == 0:
            empty: da.FileData = {"content": "", "encoding": "utf-8"}
            return da.ReadResult(file_data=empty, no_lines_requested=page.total != 0)
        if not page.lines:
            return da.ReadResult(
                error=f"File '{path}' has {page.total} lines, so offset {offset} is past its end"
            )
        end = offset + len(page.lines)
        cut = " [This line is too long to show. Use a command to see the rest.]" if page.clipped else ""
        # deepagents has no field for it, and takes rows past `end_line` for a backend's own note.
        note = (
            "" if page.encoding == "utf-8" else f"\n\n[The file's encoding is taken to be {page.encoding}.]"
        )
        total = None if page.total is None else max(page.total, end)
        return da.ReadResult(
            file_data={"content": "\n".join(page.lines) + cut + note, "encoding": "utf-8"},
            start_line=offset + 1,
            end_line=end,
            total_lines=total,
            next_offset=None if total == end else end,
        )

    async def _explain_path(self, error: Exception, path: str | None) -> str:
        explanation = _explain(error)
        if isinstance(error, FileNotFoundError) and path:
            intended = posixpath.join(self._active._box.workdir, path.lstrip("/"))
            try:
                if intended != path and await self._active._box.files.exists(intended):
                    return f"{explanation}. Did you mean '{intended}'?"
            except _FAILURES as further:
                _explain(further)
        return explanation


def checked_timeout(timeout: float | None) -> float | None:
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise sandlot.InvalidArgument(f"timeout={timeout!r} must be a positive number of seconds, or None.")
    return timeout


def _explain(error: Exception) -> str:
    """Describe an error for the model. `SandboxGone` is raised again, since the model can't fix that."""
    if isinstance(error, SandboxGone):
        raise error
    if isinstance(error, SandlotError) or not isinstance(error, OSError):
        return str(error)
    why = error.strerror or str(error)
    return "not found" if isinstance(error, FileNotFoundError) else why[:1].lower() + why[1:]


def _note_skipped(paths: list[str]) -> None:
    if paths:
        add_note(describe_skipped(list(map(_sendable, paths))))


def _transfer_error(error: Exception) -> str:
    return _TRANSFER_ERRORS.get(type(error)) or _explain(error)


def _sendable(name: str) -> str:
    """Escape the bytes of a name that aren't UTF-8, which can't be sent to a model."""
    return name.encode(errors="backslashreplace").decode()


def _folder(path: str | None) -> str:
    # "/." is what deepagents makes of ".".
    return "." if not path or path == "/." else path


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise sandlot.InvalidArgument(f"path={path!r} must be absolute.")
    return path


def _entry(info: sandlot.FileInfo) -> da.FileInfo:
    entry: da.FileInfo = {"path": _sendable(info.path), "is_dir": info.is_dir, "size": info.size}
    # A box can give a file any time at all.
    if 0 <= info.mtime < 2**37:
        entry["modified_at"] = datetime.fromtimestamp(info.mtime, UTC).isoformat()
    return entry
