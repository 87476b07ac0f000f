"""Asks the user before a tool reads or writes files that the server's flags don't cover."""

import contextlib
import os
import shlex
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path

from sandlot import Conflict, InvalidArgument, TooLarge

from ._call import ToolContext, in_thread
from ._questions import literal

_MAX_NAMED = 20
_DECLINED = "The user did not agree, so don't ask again unless they tell you to."


async def readable(call: ToolContext, given: str, *, names_only: bool = False) -> str:
    """Return the resolved path that the model may read for `given`. The user may choose another."""
    files, owner = call.state.files, call.owner
    path = await in_thread(lambda: files.resolve(given))
    if not files.covers(path, owner.shared):
        if not call.may_ask("read"):
            raise InvalidArgument(files.not_shared(given))
        await in_thread(lambda: files.check_source(files.as_spelled(given), by_name=True))
        path = await _ask_to_read(call, path, names_only)
        if not path:
            raise InvalidArgument(f"{_DECLINED} {files.not_shared(given)}")
        if not names_only:
            owner.shared.add(Path(path))
    return path


async def _ask_to_read(call: ToolContext, path: str, names_only: bool) -> str:
    questions, files, subject = call.owner.questions, call.state.files, call.job.name
    is_folder, exists = await in_thread(lambda: (os.path.isdir(path), os.path.exists(path)))
    if names_only:
        message = f"Let the model see the names and sizes of the files in {literal(path)}?"
        return path * await questions.confirm(subject, message, "Show the names")
    terms = "The model and its code can then read it until this server stops, but not change it."
    if exists and not _is_too_wide(path):
        what = (
            f"the folder {literal(path)}, with all that is in it,"
            if is_folder
            else f"the file {literal(path)}"
        )
        return path * await questions.confirm(subject, f"Share {what} with the sandbox? {terms}", "Share it")
    why = "is too much to share" if exists else "does not exist"
    message = f"The model asked for {literal(path)}, which {why}. Which file or folder may it have? {terms}"
    if not (typed := await questions.prompt(subject, message, "Path on this machine")):
        return ""
    chosen = await in_thread(lambda: files.resolve(_unquoted(typed)))
    if _is_too_wide(chosen):
        raise InvalidArgument("The user named their whole home folder or more. Ask them for a folder in it.")
    return chosen


def needs_consent(call: ToolContext, given: str, path: str) -> bool:
    """Whether the user must agree to a write to `path`. Raises if they must, but can't be asked."""
    if call.state.settings.allow_write and call.state.files.covers(path):
        return False
    if not call.may_ask("write"):
        raise InvalidArgument(call.state.files.not_shared(given, write=True))
    return True


async def confirm_write(
    call: ToolContext, given: str, folder: str, files: Mapping[str, Sequence[str]], note: str = ""
) -> None:
    """Raise unless the user agrees to this one write. `files` has the paths in `folder` for each verb."""
    files = {verb: paths for verb, paths in files.items() if paths}
    # Some clients show only the first lines, so every count is in the first.
    counts = [f"{verb} {len(paths):,} file{'s' * (len(paths) > 1)}" for verb, paths in files.items()]
    lines = [f"Let the sandbox {', '.join(counts)} in {literal(folder)}? {note}".strip()]
    for verb, paths in files.items():
        more = f", and {len(paths) - _MAX_NAMED:,} more" * (len(paths) > _MAX_NAMED)
        lines.append(f"{verb.capitalize()}: {', '.join(map(literal, paths[:_MAX_NAMED]))}{more}")
    title = "Write them (sandlot undo takes it back)"
    if not files:
        lines, title = [f"Tell the model that it would write nothing in {literal(folder)}? {note}"], "Tell it"
    if not await call.owner.questions.confirm(call.job.name, "\n".join(lines), title):
        raise InvalidArgument(
            f"Nothing was written. {_DECLINED} {call.state.files.not_shared(given, write=True)}"
        )


@contextlib.asynccontextmanager
async def confirming_errors(call: ToolContext, given: str, path: str) -> AsyncIterator[None]:
    """Ask before the model is told why a pull to `path` would fail, if it may not read what is there."""
    try:
        yield
    except (Conflict, InvalidArgument, TooLarge, OSError) as error:
        if not call.state.files.covers(path, call.owner.shared):
            await confirm_write(call, given, path, {}, f"Its pull would fail: {literal(str(error))}")
        raise


def require_unmoved(call: ToolContext, path: str) -> None:
    """Check, with the lock held, that no symlink has taken the place of a path since it was resolved."""
    if call.state.files.resolve(path).rstrip("/") != path.rstrip("/"):
        raise Conflict(f"{path!r:.200} now leads to another folder. Nothing was copied.")


def _is_too_wide(path: str) -> bool:
    return Path.home().resolve().is_relative_to(path)


def _unquoted(typed: str) -> str:
    """Undo the quotes or backslashes with which a file manager or a terminal pastes a path."""
    try:
        words = shlex.split(typed)
    except ValueError:
        return typed
    return words[0] if len(words) == 1 and not os.path.lexists(typed) else typed
