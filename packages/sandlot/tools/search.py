"""The tools that find files and text: `list_files` and `search`."""

from collections.abc import Sequence

from pydantic import Field

from ..api.async_sandbox import AsyncSandbox
from ..base.sizes import format_size
from ..model.results import FileInfo, Found, Match
from .files import ENCODING_HELP, MAX_LINE, PATH_HELP, encoding_data, fit_lines
from .tool import Arguments, Tool, ToolResult

_MAX_FOUND = 1000
# One thing that was found: as a line, and as data.
_Item = tuple[str, dict[str, object]]


def _page(name: str, found: Sequence[_Item], offset: int, *, more: bool) -> ToolResult:
    items = found[offset : offset + _MAX_FOUND]
    shown = fit_lines([line for line, _ in items])
    end = offset + len(shown)
    data = {
        name: [facts for _, facts in items[: len(shown)]],
        "next_offset": end if end < len(found) else None,
        "complete": end >= len(found) and not more,
    }
    if end < len(found):
        shown.append(f"[There is more. Continue with offset={end}.]")
    elif more:
        shown.append("[This may not be all. Narrow the path or the pattern.]")
    return ToolResult(text="\n".join(shown) or "[Nothing found.]", data=data)


class ListFiles(Arguments):
    """List a folder in the sandbox, or with a pattern, find matching files under it."""

    path: str = Field(".", description=PATH_HELP)
    pattern: str = Field("", description="A glob such as *.py, which matches at any depth, or src/**/*.js.")
    offset: int = Field(0, ge=0, description="Entries to skip.")

    async def do(self, box: AsyncSandbox) -> ToolResult:
        if self.pattern:
            found = await box.files.glob(
                self.pattern, self.path, any_depth=True, limit=self.offset + _MAX_FOUND + 1
            )
        else:
            found = Found(await box.files.list(self.path))
        return _page(
            "entries", [_entry(box, info) for info in found], self.offset, more=bool(found.incomplete)
        )


class Search(Arguments):
    """Search for lines that contain some text, in a file or a folder tree in the sandbox."""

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
            limit=self.offset + _MAX_FOUND + 1,
            encoding=self.encoding or None,
        )
        return _page(
            "matches", [_match(box, match) for match in found], self.offset, more=bool(found.incomplete)
        )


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
