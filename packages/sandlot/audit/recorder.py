"""Collects a box's events from the keeper, the proxy and the file watch, and logs them."""

import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..base.errors import InvalidArgument, SandboxGone, Unavailable
from ..boxes.interface import Box
from ..model.spec import Spec, unknown
from ..network.proxy.masking import Masker
from ..network.secret import Secret
from . import activity
from .file_changes import OPS
from .file_watch import FileWatch
from .log import LogWriter
from .own_programs import OwnPrograms
from .pushes import PushTracker
from .redaction import Redactor
from .remote_file_watch import RemoteFileWatch

if TYPE_CHECKING:
    from ..network.proxy.context import ProxyRequest
    from .model_watch import Exchange, ModelWatch

LEVELS = ("default", "processes", "off")
_WRITES_NO_FILES = frozenset({"create", "gap", "setup", "snapshot", "fork", "destroy", "stop", "tool"})
_READS = frozenset({"read", "lines", "stat", "realpath", "list", "glob", "grep", "sample"})
# The operations that a caller's activity applies to. A request or a file change has no caller.
_CALLS = frozenset({"command", "python", "file", "share"})
# Not the text or the output, which for an agent's CLI are its prompts and its answers.
_KEPT_OF_INTERNAL = ("at", "ref", "of", "op", "path", "exit_code", "reason", "duration")
_log = logging.getLogger("sandlot")


def check_level(value: object) -> str:
    """The level that `create(audit=...)` asks for."""
    if value is None or isinstance(value, bool):
        return "off" if value is False else "default"
    if not isinstance(value, str):
        raise InvalidArgument(f'audit must be None, "processes" or "off", not {type(value).__name__}.')
    level = value.strip().lower()
    if level not in LEVELS:
        raise unknown("audit level", value, LEVELS)
    return level


class AuditRecorder:
    """Writes one box's events to its audit log, and watches its files. Call it only on the I/O thread.

    Args:
        secrets: Gives the box's present secrets, whose values are kept out of the log.
        report_traffic: Has the proxy record how far its open connections have got.
        with_watchdog: Awaits a call to the box, and ends the box if it does not answer.
    """

    def __init__(
        self,
        box: Box,
        spec: Spec,
        *,
        secrets: Callable[[], Iterable[Secret]],
        report_traffic: Callable[[], None],
        with_watchdog: Callable[[Awaitable[None]], Awaitable[None]],
    ) -> None:
        self._box = box
        self._spec = spec
        self._secrets = secrets
        self._report_traffic = report_traffic
        self._with_watchdog = with_watchdog
        self._redactor = Redactor()
        self._pushes = PushTracker(box.workdir)
        self._models: ModelWatch | None = None
        self._internal_refs: set[object] = set()
        self._own_programs = OwnPrograms()
        self._log: LogWriter | None = None
        self._files: FileWatch | RemoteFileWatch | None = None

    async def start(self) -> None:
        """Open the log and start watching. Raises `Unsupported` if the box can't give the level asked for."""
        box, spec = self._box, self._spec
        if spec.audit == "off":
            return
        if spec.audit == "processes":
            await self._with_watchdog(box.watch_programs(self._on_program))
        try:
            self._log = LogWriter(box.id)
        except OSError as error:
            raise Unavailable(
                f'The audit log could not be made: {error}. Make room in SANDLOT_HOME, or pass audit="off".'
            ) from None
        if box.written() is not None:
            self._files = FileWatch(box, spec.mounts, self._pushes, self._write)
            await self._files.start(used=not self._log.is_new)
        else:
            self._files = RemoteFileWatch(box, self._pushes, self._write)
            await self.flush()

    async def ignore_changes_so_far(self) -> None:
        """Take the box's files as they are now for those that it started with."""
        if isinstance(self._files, FileWatch):
            await self._files.start(used=True)

    def open(self) -> None:
        """Note that the box is set up, and ready for use."""
        if self._pushes.open() and self._files:
            self._files.scan_soon()

    def watch_request(self, request: "ProxyRequest", secret: object) -> "Exchange | None":
        """Follow a request to the host of `secret`, if it is for a model, to log the tool calls in it."""
        if self._log is None:
            return None
        if self._models is None:
            from .model_watch import ModelWatch

            self._models = ModelWatch(self._write)
        return self._models.exchange(request, secret)

    def note_revoked(self, secrets: Sequence[object]) -> None:
        if self._models:
            self._models.on_revoke(secrets)

    def masker(self) -> Masker:
        """Return a masker of every secret that the box has had, for what is stored outside the log."""
        self._redactor.learn(self._secrets())
        return self._redactor.masker()

    def expect_program(self, command: str | Sequence[str], *, is_helper: bool = True) -> None:
        """Note that a program which the box is about to report is sandlot's own."""
        if self._spec.audit == "processes":
            self._own_programs.expect(command, is_helper=is_helper)

    def record(self, kind: str, detail: Mapping[str, Any]) -> Mapping[str, object]:
        """Log an event, and return `detail` as it is stored: truncated, and without secrets.

        `at` in it is when the event began, if not now. An event with `of` completes the one with that `ref`.
        """
        if kind == "create":
            level, workdir = self._spec.audit, self._box.workdir
            detail = {**detail, "workdir": workdir, "level": level, "unobserved": self._unobserved()}
        # A transfer's end is soon enough: a scan in the middle of a push would compete with it.
        if kind not in _WRITES_NO_FILES and not (kind == "transfer" and "ref" in detail):
            self.schedule_scan()
        if kind == "transfer":
            detail = self._track_push(detail)
        elif kind in ("command", "python", "file") and "of" not in detail and detail.get("op") not in _READS:
            self._pushes.note_call()
        kind, detail = self._with_activity(kind, detail)
        return self._write(kind, "host", detail)

    async def flush(self) -> None:
        """Bring the log up to date. It is bounded and never raises, since the box may be dead or hostile."""
        try:
            if self._log:
                self._report_traffic()
            if self._files:
                await self._files.scan()
        except SandboxGone:
            self._gap("The last file changes may be missing: the box ended before it could be asked.")
        except Exception as error:
            _log.debug("The audit of %s could not be flushed.", self._box.id, exc_info=True)
            self._gap(f"File changes may be missing: the scan raised {error!r}.")

    def schedule_scan(self) -> None:
        """Scan for file changes soon, since something may have written files."""
        if self._files:
            self._files.schedule_scan()

    def stop_scanning(self) -> None:
        files, self._files = self._files, None
        if files:
            files.close()

    def close(self) -> None:
        self.stop_scanning()
        log, self._log = self._log, None
        if log:
            log.close()

    def _track_push(self, detail: Mapping[str, Any]) -> Mapping[str, Any]:
        """Note a transfer's start or end. Returns `detail` without its `paths`, which are not stored."""
        if self._files and detail.get("op") == "push" and "ref" in detail:
            self._pushes.begin(detail["ref"], detail["path"])
        elif self._pushes.end(detail.get("of"), detail.get("paths", ())) and self._files:
            # Before an agent can edit one of its files, which would then seem to be new.
            self._files.scan_soon()
        return {key: value for key, value in detail.items() if key != "paths"}

    def _with_activity(self, kind: str, detail: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
        """An event as it is logged, given what its caller was doing."""
        if "of" in detail:
            if kind not in ("exit", "python") or detail["of"] not in self._internal_refs:
                return kind, detail
            self._internal_refs.remove(detail["of"])
            own = {}
        elif kind not in _CALLS or (reason := activity.current()) is None:
            return kind, detail
        elif reason.kind == "tool":
            from .describe import unwrapped

            script = detail.get("command")
            given = {"command": unwrapped(script)} if isinstance(script, str) else {}
            return kind, {**detail, **given, "call": reason.label}
        else:
            own = {"purpose": reason.label, "op": kind}
            if kind == "command":
                self.expect_program(detail["command"], is_helper=False)
            if "ref" in detail:
                self._internal_refs.add(detail["ref"])
                own["reason"] = "running"
        return "internal", own | {key: detail[key] for key in _KEPT_OF_INTERNAL if key in detail}

    def _write(self, kind: str, source: str, detail: Mapping[str, Any]) -> Mapping[str, object]:
        self._redactor.learn(self._secrets())
        cleaned = self._redactor.redact(detail)
        if self._log:
            at = cleaned.pop("at", None) or round(time.time(), 6)
            record = {"time": at, "kind": kind, "source": source, "detail": cleaned}
            self._log.write("box" if source == "box" else _lane(kind, detail), record)
        return cleaned

    def _gap(self, why: str) -> None:
        self._write("gap", "host", {"why": why})

    def _on_program(self, report: Mapping[str, object] | None) -> None:
        if report is None:
            self._gap("The box stopped reporting the programs that it starts.")
            return
        given = report.get("argv")
        argv = [word for word in given if isinstance(word, str)] if isinstance(given, list) else []
        own = self._own_programs.match(
            argv, report.get("pid"), report.get("parent"), is_cut=bool(report.get("cut"))
        )
        if report.get("cut") and argv:
            self._redactor.learn(self._secrets())
            argv[-1] = self._redactor.redact_truncated(argv[-1]) + "[...]"
        detail: dict[str, object] = {"argv": argv[:1] if own == "command" else argv}
        detail |= {"during": "internal"} if own else {}
        for key, kind in (("program", str), ("cwd", str), ("pid", int), ("parent", int)):
            value = report.get(key)
            detail[key] = value if type(value) is kind and (kind is str or value in range(1 << 31)) else None
        self.schedule_scan()
        self._write("process", "box", detail)

    def _unobserved(self) -> list[str]:
        box, notes = self._box, []
        if self._spec.audit != "processes":
            notes.append(
                'Programs that commands start are listed only with audit="processes" (--audit processes).'
            )
        if box.written() is None:
            notes.append(
                "File changes outside the working folder are not listed. The box reports those in it."
            )
        elif box.info.isolation == "process":
            notes.append("File changes outside the box's own folders are not listed.")
        if box.info.network != "none":
            notes.append("Network requests that don't pass through sandlot's proxy are not listed.")
        if box.info.isolation == "process":
            notes.append("The box has no isolation, so its commands could have altered this log.")
        return notes


def _lane(kind: str, detail: Mapping[str, Any]) -> str:
    if kind == "file":
        return "files" if detail.get("op") in OPS else "calls"
    if kind == "tool":
        return "tools"
    if kind == "internal" and "path" in detail:
        return "calls"
    if kind in ("network", "traffic"):
        return "refused" if detail.get("error") and "of" not in detail else "network"
    return "main"
