"""The tools that read and write one file."""

import re
from collections.abc import Sequence

from pydantic import Field

from ..api.async_sandbox import AsyncSandbox
from ..base.errors import NotText
from ..base.sizes import format_size
from .documents import OFFICE_STARTS, PDF_START, how_to_read
from .images import fit_images
from .tool import MOST_TEXT, Arguments, Tool, ToolResult

MAX_LINE = 2000
_IMAGE_START = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF....WEBP", re.DOTALL)
_MAX_IMAGE_FILE = 128 << 20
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
        # With an encoding, any bytes pass for text.
        if self.encoding and (await box.files.read(self.path, length=8)).startswith(OFFICE_STARTS):
            return await read_binary(box, self.path)
        try:
            page = await box.files.read_lines(
                self.path, offset=self.offset, limit=self.limit, encoding=self.encoding or None
            )
        except NotText:
            return await read_binary(box, self.path)
        if await is_pdf(box, self.path, page.lines):
            return await read_binary(box, self.path)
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


async def is_pdf(box: AsyncSandbox, path: str, lines: Sequence[str]) -> bool:
    """Whether a file that passed for text is a PDF, as one can whose streams are in ASCII."""
    if not (path.lower().endswith(".pdf") or (lines and lines[0].startswith(PDF_START))):
        return False
    return await box.files.read(path, length=len(PDF_START)) == PDF_START.encode()


async def read_binary(box: AsyncSandbox, path: str) -> ToolResult:
    """Show an image, or say how to read any other file."""
    start, size = await box.files.read(path, length=16), (await box.files.stat(path)).size
    if not _IMAGE_START.match(start):
        return ToolResult(text=how_to_read(path, start, format_size(size)), is_error=True)
    if size > _MAX_IMAGE_FILE:
        too_large = f"{path} is over {format_size(_MAX_IMAGE_FILE)}. Make a smaller copy, and read that."
        return ToolResult(text=too_large, is_error=True)
    images, notes = await fit_images([await box.files.read(path, length=_MAX_IMAGE_FILE)])
    text = "\n".join([path, *(f"[{note}]" for note in notes)])
    return ToolResult(
        text=text, is_error=not images, images=tuple(images), data={"path": path} if images else {}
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
