"""The tools that find files and text: `list_files` and `search`."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from pydantic import Field

from ..api.async_sandbox import AsyncSandbox
from ..base.printable import printable
from ..base.sizes import format_size
from ..model.results import FileInfo, Found, Match
from .files import ENCODING_HELP, MAX_LINE, PATH_HELP, encoding_data, fit_lines
from .tool import Arguments, Tool, ToolResult

T = TypeVar("T")

_MAX_FOUND = 1000
_MAX_SKIPPED = 10
_MAX_NAME = 300
# One thing that was found: as a line, and as data.
_Item = tuple[str, dict[str, object]]


def describe_skipped(paths: Sequence[str]) -> str:
    """Tell a model which ignored paths a search left out, and how to search them. See `Found.skipped`."""
    names = ", ".join(printable(path[:_MAX_NAME]).replace("\n", "\\n") for path in paths[:_MAX_SKIPPED])
    more = " and more" if len(paths) > _MAX_SKIPPED else ""
    return f"These are ignored, and were not searched: {names}{more}. To search one, give it as the path."


def _page(
    box: AsyncSandbox, name: str, found: Found[T], describe: Callable[[AsyncSandbox, T], _Item], offset: int
) -> ToolResult:
    items = [describe(box, each) for each in found[offset : offset + _MAX_FOUND]]
    shown = fit_lines([line for line, _ in items])
    end = offset + len(shown)
    data: dict[str, object] = {
        name: [facts for _, facts in items[: len(shown)]],
        "next_offset": end if end < len(found) else None,
        "complete": end >= len(found) and not found.incomplete,
    }
    if end < len(found):
        shown.append(f"[There is more. Continue with offset={end}.]")
    elif found.incomplete:
        shown.append("[This may not be all. Narrow the path or the pattern.]")
    if found.skipped and not found:
        data["skipped"] = skipped = [_short(box, path) for path in found.skipped]
        shown.insert(0, f"[Nothing found. {describe_skipped(skipped)}]")
    return ToolResult(text="\n".join(shown) or "[Nothing found.]", data=data)


class ListFiles(Arguments):
    """List a folder in the sandbox, or with a pattern, find matching files under it.

    A pattern skips .git and ignored folders unless you name them.
    """

    path: str = Field(".", description=PATH_HELP)
    pattern: str = Field("", description="A glob such as *.py, which matches at any depth, or src/**/*.js.")
    offset: int = Field(0, ge=0, description="Entries to skip.")

    async def do(self, box: AsyncSandbox) -> ToolResult:
        if self.pattern:
            found = await box.files.glob(
                self.pattern, self.path, any_depth=True, skip_ignored=True, limit=self.offset + _MAX_FOUND + 1
            )
        else:
            found = Found(await box.files.list(self.path))
        return _page(box, "entries", found, _entry, self.offset)


class Search(Arguments):
    """Search for lines that contain some text, in a file or a folder tree in the sandbox.

    It skips .git and what .gitignore ignores, unless path or glob names it.
    """

    pattern: str
    path: str = Field(".", description=PATH_HELP)
    regex: bool = Field(False, description="Treat the pattern as a Python regular expression.")
    glob: str = Field("", description="Search only these files, such as *.py.")
    offset: int = Field(0, ge=0, description="Matches to skip.")
    encoding: str = Field("", description=ENCODING_HELP)

    async def do(self, box: AsyncSandbox) -> ToolResult:
        found = await box.files.grep(
            self.pattern,
            self.path,
            regex=self.regex,
            glob=self.glob or None,
            skip_ignored=True,
            limit=self.offset + _MAX_FOUND + 1,
            encoding=self.encoding or None,
        )
        return _page(box, "matches", found, _match, self.offset)


def _short(box: AsyncSandbox, path: str) -> str:
    return path.removeprefix(box.workdir + "/").replace("\n", "\\n")[:MAX_LINE]


def _entry(box: AsyncSandbox, info: FileInfo) -> _Item:
    path = _short(box, info.path)
    if info.is_dir:
        return f"{path}/", {"path": f"{path}/"}
    return f"{path}\t{format_size(info.size)}", {"path": path, "size": info.size}


def _match(box: AsyncSandbox, match: Match) -> _Item:
    path = _short(box, match.path)
    label = path if match.encoding == "utf-8" else f"{path} [{match.encoding}]"
    return f"{label}:{match.line}:{match.text}", {
        "path": path,
        "line": match.line,
        "text": match.text[:MAX_LINE],
        **encoding_data(match.encoding),
    }


LIST_FILES = Tool("list_files", ListFiles, read_only=True)
SEARCH = Tool("search", Search, read_only=True)
