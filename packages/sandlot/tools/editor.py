"""`EDITOR`, a `Tool` with the commands of Claude's text editor: view, create, str_replace and insert.

For example, `await EDITOR.call(box, {"command": "view", "path": "main.py", "view_range": [1, 40]})`.
"""

from typing import Literal

from pydantic import Field

from ..api.async_sandbox import AsyncSandbox
from ..base.errors import EditFailed, InvalidArgument, NotText
from .files import encoding_note, fit_lines, is_pdf, read_binary
from .tool import Arguments, Tool, ToolResult

__all__ = ["EDITOR"]

_MAX_LINES = 10_000
_MAX_ENTRIES = 5000


class Editor(Arguments):
    """View, create and edit files in the sandbox. An edit keeps a file's encoding and line endings."""

    command: Literal["view", "create", "str_replace", "insert"]
    path: str = Field(description="Absolute, or relative to the working folder.")
    view_range: tuple[int, int] | None = Field(
        None, description="For view: the first and last line, from 1. -1 is the file's end."
    )
    file_text: str | None = Field(None, description="For create: the whole content.")
    old_str: str | None = Field(None, description="For str_replace: text that occurs exactly once.")
    new_str: str | None = Field(None, description="For str_replace: the replacement text.")
    insert_line: int | None = Field(None, description="For insert: the line to insert after. 0 is the start.")
    insert_text: str | None = Field(None, description="For insert: the text to insert.")

    async def do(self, box: AsyncSandbox) -> ToolResult:
        # Earlier versions of the tool gave insert its text in new_str, and models still do.
        inserted = self.new_str if self.insert_text is None else self.insert_text
        if self.command == "view":
            return await _view(box, self.path, self.view_range)
        if self.command == "create" and self.file_text is not None:
            return ToolResult(text=f"Wrote {await box.files.write(self.path, self.file_text)}.")
        if self.command == "str_replace" and self.old_str:
            return await _replace(box, self.path, self.old_str, self.new_str or "")
        if self.command == "insert" and self.insert_line is not None and inserted is not None:
            return await _insert(box, self.path, self.insert_line, inserted)
        needs = {"create": "file_text", "str_replace": "old_str", "insert": "insert_line and insert_text"}
        raise InvalidArgument(f"{self.command} needs {needs[self.command]}.")


async def _view(box: AsyncSandbox, path: str, lines: tuple[int, int] | None) -> ToolResult:
    first, last = lines or (1, -1)
    if first < 1 or (last != -1 and last < first):
        raise InvalidArgument(
            f"view_range={[first, last]} must be [first, last]. Lines count from 1, and last may be -1."
        )
    limit = _MAX_LINES if last == -1 else min(_MAX_LINES, last - first + 1)
    try:
        page = await box.files.read_lines(path, offset=first - 1, limit=limit)
    except IsADirectoryError:
        return await _view_folder(box, path)
    except NotText:
        return await read_binary(box, path)
    if await is_pdf(box, path, page.lines):
        return await read_binary(box, path)
    if page.total == 0:
        return ToolResult(text="[The file is empty.]")
    if not page.lines:
        raise InvalidArgument(f"view_range starts at line {first}, but {path} has {page.total} lines.")
    shown = fit_lines([f"{number:6}\t{line}" for number, line in enumerate(page.lines, first)])
    end = first + len(shown) - 1
    if end not in (last, page.total):
        shown.append(f"[There is more. Continue with view_range=[{end + 1}, {last}].]")
    return ToolResult(text="\n".join(shown + encoding_note(page.encoding)))


async def _view_folder(box: AsyncSandbox, path: str) -> ToolResult:
    # The first level is searched apart, so that one huge subfolder can't crowd out its neighbours.
    levels = [await box.files.glob(pattern, path, limit=_MAX_ENTRIES) for pattern in ("*", "*/*")]
    names = [info.path.replace("\n", "\\n") + "/" * info.is_dir for level in levels for info in level]
    shown = sorted(fit_lines(names))
    if len(shown) < len(names) or any(level.incomplete for level in levels):
        shown.append("[This is not all. View a subfolder.]")
    heading = f"{path}, two levels deep, without hidden files:"
    return ToolResult(text="\n".join([heading, *(shown or ["[Nothing.]"])]))


async def _replace(box: AsyncSandbox, path: str, old: str, new: str) -> ToolResult:
    try:
        done = await box.files.edit(path, old, new)
    except EditFailed as error:
        if not error.matches:
            raise
        # The usual advice names replace_all, which this tool doesn't have.
        raise EditFailed(
            f"old_str occurs {error.matches} times in {path}, so nothing was changed. "
            "Include more of the text around it."
        ) from None
    return ToolResult(text="\n".join([f"Made 1 replacement in {path}.", *encoding_note(done.encoding)]))


async def _insert(box: AsyncSandbox, path: str, after: int, new: str) -> ToolResult:
    done = await box.files._insert(path, after, new)
    count = new.removesuffix("\n").count("\n") + 1
    message = f"Inserted {count} line{'s' * (count != 1)} after line {after} of {path}."
    return ToolResult(text="\n".join([message, *encoding_note(done.encoding)]))


EDITOR = Tool("str_replace_based_edit_tool", Editor, read_only=False)
