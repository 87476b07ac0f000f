"""The tools that read and write one file."""

from collections.abc import Sequence

from pydantic import Field

from ..api.async_sandbox import AsyncSandbox
from ..base.errors import NotText
from ..base.sizes import format_size
from .tool import MAX_IMAGE_BYTES, MOST_TEXT, Arguments, Image, Tool, ToolResult

MAX_LINE = 2000
_IMAGE_STARTS = {b"\x89PNG": "image/png", b"\xff\xd8\xff": "image/jpeg", b"GIF8": "image/gif"}
PATH_HELP = "Absolute, or relative to the working folder."
ENCODING_HELP = "Such as cp1252. Give it only if the detected one is wrong."


def fit_lines(lines: Sequence[str]) -> list[str]:
    """As many lines as a result has room for."""
    budget, kept = MOST_TEXT - 300, []
    for line in lines:
        shown = line if len(line) <= MAX_LINE else f"{line[:MAX_LINE]} [line cut]"
        budget -= len(shown) + 1
        if budget < 0:
            break
        kept.append(shown)
    return kept


def encoding_note(encoding: str) -> list[str]:
    """A line for the model, if a file is not UTF-8."""
    return [] if encoding == "utf-8" else [f"[The file's encoding is taken to be {encoding}.]"]


def encoding_data(encoding: str) -> dict[str, object]:
    return {} if encoding == "utf-8" else {"encoding": encoding}


class ReadFile(Arguments):
    """Read a text file in the sandbox, with line numbers, or look at a PNG, JPEG, GIF or WebP image."""

    path: str = Field(description=PATH_HELP)
    offset: int = Field(0, ge=0, description="Lines to skip.")
    limit: int = Field(2000, ge=1, description="The maximum number of lines to return.")
    encoding: str = Field("", description=ENCODING_HELP)

    async def do(self, box: AsyncSandbox) -> ToolResult:
        try:
            page = await box.files.read_lines(
                self.path, offset=self.offset, limit=self.limit, encoding=self.encoding or None
            )
        except NotText:
            return await self._image(box)
        shown = fit_lines([f"{number}\t{line}" for number, line in enumerate(page.lines, self.offset + 1)])
        end = self.offset + len(shown)
        more = bool(shown) and (page.total is None or end < page.total)
        data = {
            "content": "\n".join(line.partition("\t")[2] for line in shown),
            "first_line": self.offset + 1,
            "total_lines": page.total,
            "next_offset": end if more else None,
            **encoding_data(page.encoding),
        }
        if not shown:
            shown.append(f"[The file has {page.total} lines.]")
        elif more:
            shown.append(f"[There is more. Continue with offset={end}.]")
        return ToolResult(text="\n".join(shown + encoding_note(page.encoding)), data=data)

    async def _image(self, box: AsyncSandbox) -> ToolResult:
        data = await box.files.read(self.path, length=MAX_IMAGE_BYTES + 1)
        kind = next((kind for start, kind in _IMAGE_STARTS.items() if data.startswith(start)), None)
        kind = "image/webp" if (data[:4], data[8:12]) == (b"RIFF", b"WEBP") else kind
        if kind is None:
            size = format_size((await box.files.stat(self.path)).size)
            binary = f"{self.path} is a binary file of {size}, which starts with {data[:16]!r}."
            advice = "Inspect it with a command, such as od, or iconv if it is UTF-16 without a BOM."
            return ToolResult(text=f"{binary} {advice}", is_error=True)
        if len(data) > MAX_IMAGE_BYTES:
            too_large = (
                f"{self.path} is over {format_size(MAX_IMAGE_BYTES)}. Make a smaller copy, and read that."
            )
            return ToolResult(text=too_large, is_error=True)
        return ToolResult(
            text=self.path, images=(Image(data=data, media_type=kind),), data={"path": self.path}
        )


class WriteFile(Arguments):
    """Write a text file in the sandbox, replacing any existing one. Parent folders are created."""

    path: str = Field(description=PATH_HELP)
    content: str
    encoding: str = Field("", description="By default, utf-8.")

    async def do(self, box: AsyncSandbox) -> ToolResult:
        path = await box.files.write(self.path, self.content, encoding=self.encoding or None)
        return ToolResult(text=f"Wrote {path}.", data={"path": path})


class EditFile(Arguments):
    """Replace exact text in a file in the sandbox. It must occur once, unless replace_all is set."""

    path: str = Field(description=PATH_HELP)
    old: str = Field(description="The exact text to replace, without line numbers.")
    new: str
    replace_all: bool = False
    encoding: str = Field("", description=ENCODING_HELP)

    async def do(self, box: AsyncSandbox) -> ToolResult:
        count = await box.files.edit(
            self.path, self.old, self.new, replace_all=self.replace_all, encoding=self.encoding or None
        )
        text = f"Made {count} replacement{'s' * (count != 1)} in {self.path}."
        return ToolResult(
            text="\n".join([text, *encoding_note(count.encoding)]),
            data={"path": self.path, "replacements": int(count), **encoding_data(count.encoding)},
        )


READ_FILE = Tool("read_file", ReadFile, read_only=True)
WRITE_FILE = Tool("write_file", WriteFile, read_only=False)
EDIT_FILE = Tool("edit_file", EditFile, read_only=False)
