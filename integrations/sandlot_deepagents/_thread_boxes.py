"""Finds, creates and replaces the kept box of each LangGraph thread. Every call here blocks.

A box's name is derived from its thread, and a label holds the fingerprint of its settings. Each thread also
has a small JSON state file, which is the lock under which its box is created. Its keys are "thread",
"current" (the box's id), "box" (the id that the model knows of), "restarted", "terms" (the permissions) and
"preparing" (the box, if there is one, is not ready for use).
"""

import contextlib
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Literal
from urllib.parse import quote

from sandlot import (
    Conflict,
    InvalidArgument,
    NotFound,
    Sandbox,
    SandboxRecord,
    SandlotError,
    Secret,
    Snapshot,
    Unsupported,
    state_folder,
)

from ._settings import BoxSettings, digest
from ._thread_prepare import Prepare, lock_thread, run_prepare

BoxChange = Literal["replaced", "restarted"] | None

_FOLDER = "deepagents-threads-1"
_STATE_RETENTION = 90 * 86400
_NAMESPACE, _THREAD = "deepagents.namespace", "deepagents.thread"
SETTINGS_LABEL = "deepagents.settings"
# On a sub-agent's fork that waits for an interrupt to be answered: the name of its thread's box.
FORK_OF_LABEL = "deepagents.fork-of"


class ThreadBoxes:
    """The boxes of one namespace."""

    def __init__(self, namespace: str, settings: BoxSettings, prepare: Prepare | None = None) -> None:
        if not isinstance(namespace, str) or not namespace:
            raise InvalidArgument(f"namespace={namespace!r:.80} must be your application's name.")
        if prepare is not None and not callable(prepare):
            raise InvalidArgument(f"prepare={prepare!r:.80} must be a function of a box and a thread id.")
        self._namespace = namespace
        self._prepare = prepare
        self.settings = settings
        self._pruned = False

    def name(self, thread: str) -> str:
        return f"deepagents-{digest(self._namespace, thread)}"

    def open(self, thread: str) -> tuple[Sandbox, BoxChange]:
        """Return a handle on the thread's box, and any change to it that the model has not been told of."""
        with self._lock_state(thread) as file:
            state = _read(file)
            last_opened = os.fstat(file.fileno()).st_mtime
            if state.pop("preparing", None):
                # The process that was preparing it has died.
                with contextlib.suppress(NotFound):
                    Sandbox.remove(self.name(thread))
            box = self._last_used(state, last_opened) or self._find_or_create(thread, state, file)
            try:
                box.extend(self.settings.ttl, sliding=True)
                state = {"box": box.id, **state, "thread": thread, "current": box.id}
                if box.labels[SETTINGS_LABEL] == self.settings.fingerprint:
                    state["terms"] = " ".join(sorted(self.settings.permissions))
                _write(file, state)
            except BaseException:
                box.close()
                raise
        return box, "replaced" if state["box"] != box.id else "restarted" if state.get("restarted") else None

    def mark_reported(self, thread: str, box_id: str) -> None:
        with self._lock_state(thread) as file:
            _write(file, _read(file) | {"thread": thread, "box": box_id, "restarted": ""})

    def attach(self, record: SandboxRecord) -> Sandbox:
        """Attach to a box, with those of the application's secrets that it was created with."""
        secrets = [secret for secret in self.settings.secrets if secret.name in record.secrets]
        return Sandbox.attach(record.id, secrets=secrets)

    def list(self) -> dict[str, SandboxRecord]:
        found = {}
        for record in Sandbox.list(labels={_NAMESPACE: _label(self._namespace)}):
            thread = record.labels.get(_THREAD, "")
            # A label holds only the start of a long id.
            with contextlib.suppress(OSError), _path(str(record.name)).open() as file:
                thread = _read(file).get("thread", thread)
            if record.name == self.name(thread):
                found[thread] = record
        return found

    def destroy(self, thread: str) -> None:
        name = self.name(thread)
        with self._lock_state(thread):
            for key in [name, *(fork.id for fork in Sandbox.list(labels={FORK_OF_LABEL: name}))]:
                with contextlib.suppress(NotFound):
                    Sandbox.remove(key)
            if files := _snapshot(name):
                files.delete()
            _path(name).unlink(missing_ok=True)

    def _last_used(self, state: dict[str, str], opened: float) -> Sandbox | None:
        """Return the last call's box, if its settings still match and it can't have gone idle."""
        seconds = self.settings.idle_timeout
        if set(state.get("terms", "").split()) != self.settings.permissions:
            return None
        if seconds and opened < time.time() - seconds:
            return None
        with contextlib.suppress(KeyError, NotFound, InvalidArgument):
            box = Sandbox.attach(state["current"], secrets=self.settings.secrets)
            if box.labels.get(SETTINGS_LABEL) == self.settings.fingerprint:
                return box
            box.close()
        return None

    def _find_or_create(self, thread: str, state: dict[str, str], file: IO[str]) -> Sandbox:
        """Return the thread's box, and record in `state` what the model must be told."""
        name = self.name(thread)
        for record in (record for record in Sandbox.list() if record.name == name):
            state["restarted"] = "yes" if record.state == "stopped" else state.get("restarted", "")
            with contextlib.suppress(NotFound):
                if box := self._reuse_or_save(thread, record, state):
                    return box
        files = _snapshot(name)
        if self._prepare and not files:
            _write(file, state | {"thread": thread, "preparing": "yes"})
            os.fsync(file.fileno())
            return self._create_prepared(thread, self._prepare)
        box = self._create(thread, files)
        if files:
            if state.get("box") == state.get("current", state.get("box")):
                state.update(box=box.id, restarted="yes")
            files.delete()
        return box

    def _reuse_or_save(self, thread: str, record: SandboxRecord, state: dict[str, str]) -> Sandbox | None:
        """Return the box if it may be used. Otherwise snapshot it under its name, and remove it."""
        label = record.labels.get(SETTINGS_LABEL, "")
        if label == self.settings.fingerprint:
            # This fails if a secret has lost a port, or the right to go without TLS.
            with contextlib.suppress(InvalidArgument):
                return self.attach(record)
        try:
            self._save_and_remove(record)
        except NotFound:
            raise
        except SandlotError as error:
            had = state.get("terms", "").split()
            still_allowed = label.startswith(digest(*had)) and self.settings.permissions >= set(had)
            if still_allowed and isinstance(error, Conflict | Unsupported):
                return self.attach(record)
            raise Conflict(
                f"The box of the thread {thread!r:.80} was made with other settings than this backend's, "
                f"and its files can't be moved to a new one. {error} They are still in "
                f"Sandbox.attach({record.id!r}). To start afresh, call the backend's destroy."
            ) from error
        return None

    def _save_and_remove(self, record: SandboxRecord) -> None:
        if record.state == "running":
            # This is refused if it has just stopped, and wants its secrets.
            with contextlib.suppress(InvalidArgument), Sandbox.attach(record.id) as box:
                if "snapshots" not in box.info.capabilities:
                    raise Unsupported(f"A {record.provider} box has no snapshots.")
                box.stop(if_unused=True)
        if stale := _snapshot(str(record.name)):
            stale.delete()
        files = save_files(record, record.name)
        try:
            # The old box goes only once a new one is known to start.
            Sandbox.create(**self.settings.arguments({}, files)).close()
        except BaseException:
            files.delete()
            raise
        Sandbox.remove(record.id)

    def _create(self, thread: str, files: Snapshot | None) -> Sandbox:
        self._prune_state_files()
        settings = self.settings
        labels = {
            _NAMESPACE: _label(self._namespace),
            _THREAD: _label(thread),
            SETTINGS_LABEL: settings.fingerprint,
        }
        arguments = settings.arguments(labels, files)
        arguments |= {"ttl": settings.initial_ttl, "idle_timeout": settings.idle_timeout}
        return Sandbox.create(**arguments, name=self.name(thread), keep=True)

    def _create_prepared(self, thread: str, prepare: Prepare) -> Sandbox:
        box = self._create(thread, None)
        try:
            # Before the hook, so that the box expires even if this process dies and the thread never returns.
            box.extend(self.settings.ttl, sliding=True)
            run_prepare(prepare, box, thread, self.name(thread))
        except BaseException:
            box.destroy()
            raise
        return box

    def _prune_state_files(self) -> None:
        if not self._pruned:
            self._pruned = True
            alive = {record.name for record in Sandbox.list()}
            for path in state_folder(_FOLDER).glob("*.json"):
                with contextlib.suppress(OSError):
                    if path.stem not in alive and path.stat().st_mtime < time.time() - _STATE_RETENTION:
                        path.unlink()

    @contextlib.contextmanager
    def _lock_state(self, thread: str) -> Iterator[IO[str]]:
        if sys.platform == "win32":
            raise Unsupported("On Windows a box can't be kept for each thread. Use SandlotBackend.")
        import fcntl

        while True:
            with _path(self.name(thread)).open("a+") as file:
                lock_thread(file, self.name(thread))
                try:
                    # It may have been deleted while this waited.
                    if os.fstat(file.fileno()).st_nlink:
                        yield file
                        return
                finally:
                    # Closing would not be enough if this process had forked meanwhile.
                    fcntl.flock(file, fcntl.LOCK_UN)


def save_files(record: SandboxRecord, name: str | None = None) -> Snapshot:
    """Snapshot a box whose secrets the application may no longer have."""
    with contextlib.suppress(InvalidArgument), Sandbox.attach(record.id) as box:
        return box.snapshot(name=name)
    # It has stopped. Nothing will run in it, so any values will start it.
    unused = [Secret(key, "unused", hosts) for key, hosts in record.secrets.items()]
    box = Sandbox.attach(record.id, secrets=unused)
    try:
        return box.snapshot(name=name)
    finally:
        box.stop()


def _snapshot(name: str) -> Snapshot | None:
    return next((snapshot for snapshot in Snapshot.list() if snapshot.name == name), None)


def _path(name: str) -> Path:
    return state_folder(_FOLDER) / f"{name}.json"


def _label(text: str) -> str:
    return quote(text, safe="/:@", errors="backslashreplace")[:200]


def _read(file: IO[str]) -> dict[str, str]:
    file.seek(0)
    try:
        return {name: value for name, value in json.load(file).items() if isinstance(value, str)}
    except (ValueError, AttributeError):
        return {}


def _write(file: IO[str], state: dict[str, str]) -> None:
    if _read(file) != state:
        file.truncate(0)
        json.dump(state, file)
        file.flush()
    os.utime(file.fileno())
