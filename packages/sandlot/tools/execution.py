"""The tools that run code: `run` and `python`."""

from pydantic import Field

from ..api.async_sandbox import AsyncSandbox
from ..api.cell import Cell
from ..model.results import Result
from .images import fit_images
from .tool import MOST_TEXT, Arguments, Tool, ToolResult, cut_middle

_MAX_IMAGES = 10
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
# For labels, notes and the explanation.
_RESERVED = 3000
MAX_OUTPUT = (MOST_TEXT - _RESERVED) // 2
"""The `max_output` with which both streams of a command fit in a result."""


class Run(Arguments):
    """Run a bash command in the sandbox, and get its output and exit code. Each call gets a new shell in
    the working folder: cd and export don't persist, but files and background processes do. There is no
    stdin. Start a server with `cmd > log 2>&1 &`. Long output is cut in the middle."""

    command: str = Field(description="A bash script.")
    timeout: float = Field(120, gt=0, le=86400, description="Seconds until it is killed.")

    async def do(self, box: AsyncSandbox) -> ToolResult:
        result = await box.run(self.command, timeout=self.timeout, max_output=MAX_OUTPUT)
        return describe_result(result)


class Python(Arguments):
    """Run Python in the sandbox, as in a notebook: variables and imports persist between calls, the last
    expression's value is shown, and so are charts. %pip install, ! lines and top-level await work."""

    code: str
    timeout: float = Field(120, gt=0, le=86400, description="Seconds until it is interrupted.")

    async def do(self, box: AsyncSandbox) -> ToolResult:
        cell = await box.python(self.code, timeout=self.timeout, max_output=MOST_TEXT - _RESERVED)
        return await describe_cell(cell)


def describe_result(result: Result) -> ToolResult:
    """Return what `run` tells a model about `result`, whose `max_output` was at most `MAX_OUTPUT`."""
    notes = list(result.notes)
    if result.truncated:
        notes.append("The output was cut. To see it all, send it to a file, and read or search that.")
    data = {
        "exit_code": result.exit_code,
        "reason": result.reason,
        "stdout": result.stdout,
        "stderr": result.stderr,
        "truncated": result.truncated,
        "notes": list(notes),
    }
    if not result.ok or not result.output:
        notes.append(f"Exit code {result.exit_code}.")
    lines = [result.output.removesuffix("\n"), *(f"[{note}]" for note in notes)]
    return ToolResult(text="\n".join(filter(None, lines)), is_error=not result.ok, data=data)


async def describe_cell(cell: Cell) -> ToolResult:
    """Return what `python` tells a model about `cell`, with its images scaled down to fit."""
    pictures, texts, value = [], [], cell.value or ""
    for display in cell.displays:
        content = next((display.data[kind] for kind in _IMAGE_TYPES if kind in display.data), None)
        if isinstance(content, bytes):
            pictures.append(content)
        elif not display.is_value:
            texts.append(str(display.data.get("text/plain", display)))
        if display.is_value:
            # The repr of a chart can hold all its data, and that of Markdown has none of its text.
            value = str(display.data.get("text/plain", value))
    images, image_notes = await fit_images(pictures[:_MAX_IMAGES])
    parts = _fit_parts(
        {
            "stdout": cell.stdout,
            "stderr": cell.stderr,
            "displayed": "\n".join(texts),
            "value": value,
            "error": cell.error if cell.error and cell.error != cell.explanation else "",
        }
    )
    notes = [*cell.notes, *image_notes]
    if len(pictures) > _MAX_IMAGES:
        notes.append(f"Only the first {_MAX_IMAGES} of {len(pictures)} images are shown. Show fewer at once.")
    lines = [*(part.removesuffix("\n") for part in parts.values()), *(f"[{note}]" for note in notes)]
    return ToolResult(
        text="\n".join(filter(None, lines)) or ("[See the image.]" if images else "[No output.]"),
        is_error=not cell.ok,
        images=tuple(images),
        data={name: part for name, part in parts.items() if part}
        | {"reason": cell.reason, "restarted": cell.restarted, "notes": notes},
    )


def _fit_parts(parts: dict[str, str]) -> dict[str, str]:
    """Cut the longest parts, so that a flood of output can't crowd out the value or the traceback."""
    budget, cut = MOST_TEXT - _RESERVED, dict(parts)
    for done, name in enumerate(sorted(parts, key=lambda name: len(parts[name]))):
        cut[name] = cut_middle(parts[name], budget // (len(parts) - done))
        budget -= len(cut[name])
    return cut


RUN = Tool("run", Run, read_only=False)
PYTHON = Tool("python", Python, read_only=False)
