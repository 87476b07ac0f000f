"""Merging sub-agents' forks into their parent's box, and telling the parent's model how that went."""

import contextlib
import posixpath
import threading
from collections.abc import Iterator

from langchain_core.runnables import ensure_config
from langchain_core.tools import BaseTool, StructuredTool

from sandlot import Changes, InvalidArgument, Sandbox, SandboxGone, SandlotError, WorkTracker, internal

from ._backend import SandlotBackend
from ._settings import DAY, digest
from ._thread_boxes import FORK_OF_LABEL
from ._threads import ThreadBackend, current_thread

_OFFER_LABEL = "deepagents.unmerged"
_MAX_IN_MEMORY = 200
_MAX_NAMED = 20
_DESCRIPTION = (
    "Merge the changes that a sub-agent made in its copy of the sandbox into your own files. `fork` is the "
    "id in that task's result. Give `paths` to merge only those files or folders. If one of the files has "
    "changed in your sandbox too, nothing is written."
)


class Merges:
    """Merges the forks of one backend, `at_once` or when the model asks. Every call here blocks.

    Changes that wait for the model are held in memory. With a `ThreadBackend` whose boxes stop, they are
    held as a stopped fork instead, which any process finds.
    """

    def __init__(self, backend: SandlotBackend | ThreadBackend, *, at_once: bool) -> None:
        self._backend = backend
        self._at_once = at_once
        self._boxes = backend._boxes if isinstance(backend, ThreadBackend) else None
        self._waiting: dict[str, Changes] = {}
        self._lock = threading.Lock()

    def tool(self) -> BaseTool:
        def merge_fork(fork: str, paths: list[str] | None = None) -> str:
            with self._parent() as parent:
                try:
                    changes = self._find(fork)
                    if changes is None:
                        return f"Error: there is no fork {fork!r:.80}, or it has expired. Run the task again."
                    folder = _folder(parent, changes)
                    chosen = [path.removeprefix(f"{folder}/") for path in paths] if paths else None
                    return _merge(changes, parent, chosen)
                except SandboxGone:
                    raise
                except (SandlotError, OSError) as error:
                    return f"Error: {error}"

        return StructuredTool.from_function(merge_fork, description=_DESCRIPTION)

    def finish(self, fork: Sandbox, name: str) -> str:
        """Merge a fork's changes, or hold them as `name`. Returns a note for the parent's model."""
        try:
            changes = _diff(fork)
        except (SandlotError, OSError) as error:
            problem = f"The sub-agent's changes could not be read, and are not in your sandbox: {error}"
            advice = "Tell the user this, since any commands work only on their machine:"
            return f"{problem}\n{advice} {save_fork(fork)}\n"
        with self._parent() as parent:
            if not changes:
                return " ".join(
                    [f"The sub-agent changed no files in {_folder(parent, changes)}.", *_left_out(changes)]
                )
            problem = ""
            if self._at_once:
                try:
                    return _merge(changes, parent, None)
                except SandboxGone:
                    raise
                except (SandlotError, OSError) as error:
                    problem = f"The merge failed: {error}"
            self._hold(name, fork, changes)
            lines = [
                f"The sub-agent's changes to {_folder(parent, changes)} are not in your sandbox.",
                *(f"{title}: {_named(paths)}." for title, paths in _by_kind(changes).items() if paths),
                *_left_out(changes),
                problem,
                _save_patch(parent, name, changes),
                f'To merge them, call merge_fork with fork="{name}".',
            ]
        return " ".join(filter(None, lines))

    @contextlib.contextmanager
    def _parent(self) -> Iterator[Sandbox]:
        if isinstance(self._backend, ThreadBackend):
            with self._backend.get() as box:
                yield box
        else:
            yield Sandbox(self._backend._active._box)

    def _hold(self, name: str, fork: Sandbox, changes: Changes) -> None:
        if self._boxes and self._boxes.settings.idle_timeout:
            with contextlib.suppress(SandlotError):
                (kept,) = fork.fork(1, labels=self._labels(name), keep=True, ttl=DAY, fork_point=fork.id)
                try:
                    kept.stop()
                except BaseException:
                    # It would run, and perhaps be billed, for a day.
                    kept.destroy()
                    raise
                return
        with self._lock:
            self._waiting[_key(name)] = changes
            if len(self._waiting) > _MAX_IN_MEMORY:
                del self._waiting[next(iter(self._waiting))]

    def _find(self, name: str) -> Changes | None:
        changes = self._waiting.get(_key(name))
        records = Sandbox.list(labels=self._labels(name)) if self._boxes and changes is None else []
        if self._boxes and records:
            with self._boxes.attach(records[-1]) as fork:
                try:
                    return _diff(fork)
                finally:
                    with contextlib.suppress(SandlotError):
                        fork.stop(if_unused=True)
        return changes

    def _labels(self, name: str) -> dict[str, str]:
        assert self._boxes is not None
        return {FORK_OF_LABEL: self._boxes.name(current_thread()), _OFFER_LABEL: _key(name)}


def _key(name: str) -> str:
    """One conversation must not merge another's work."""
    return digest(ensure_config().get("configurable", {}).get("thread_id"), name)


def _diff(fork: Sandbox) -> Changes:
    """The changes in the working folder, or in the one pushed folder if that lies elsewhere."""
    with contextlib.suppress(InvalidArgument, FileNotFoundError):
        changes = fork.diff(since="fork")
        if changes.remote == "." or posixpath.isabs(changes.remote):
            return changes
    return fork.diff(".", since="fork")


def save_fork(fork: Sandbox) -> str:
    """Save the files of a fork that can't be merged, and return how to get them."""
    try:
        saved = WorkTracker(fork, new=False).save()
    except (SandlotError, OSError) as error:
        return f"Its files could not be saved either: {error}"
    return "It has no files that the user's machine lacks." if saved is None else str(saved)


def _merge(changes: Changes, parent: Sandbox, paths: list[str] | None) -> str:
    report = changes.apply(paths, to=parent)
    return f"Merged the sub-agent's changes to {_folder(parent, changes)}, and none from elsewhere. {report}"


def _folder(box: Sandbox, changes: Changes) -> str:
    return posixpath.normpath(posixpath.join(box.workdir, changes.remote))


def _by_kind(changes: Changes) -> dict[str, list[str]]:
    return {
        "Added": changes.added,
        "Modified": changes.modified,
        "Deleted": changes.deleted,
        "Commits": [commit.subject for commit in changes.commits],
    }


def _left_out(changes: Changes) -> list[str]:
    paths = sorted({*changes.ignored, *changes.refused} - set(changes.caches))
    return [f"These changed too, but are ignored or can't be merged: {_named(paths)}."] if paths else []


def _named(paths: list[str]) -> str:
    more = f" and {len(paths) - _MAX_NAMED} more" if paths[_MAX_NAMED:] else ""
    return ", ".join(f"{path!r:.200}" for path in paths[:_MAX_NAMED]) + more


def _save_patch(parent: Sandbox, name: str, changes: Changes) -> str:
    path = f"/tmp/fork-{name}.patch"
    with contextlib.suppress(SandlotError, OSError), internal("save a fork's patch"):
        parent.files.write(path, b"".join(changes.iter_patch(binary=False)))
        return f"The patch is in {path}."
    return ""
