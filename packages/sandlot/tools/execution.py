"""The tools that run code: `run` and `python`."""

from collections.abc import Mapping

from pydantic import Field

from ..api.async_sandbox import AsyncSandbox
from .tool import MAX_IMAGE_BYTES, MOST_TEXT, Arguments, Image, Tool, ToolResult, cut_middle

_MAX_IMAGES = 10
_IMAGE_TYPES = ("image/png", "image/jpeg")
# For labels, notes and the explanation.
_RESERVED = 3000


class Run(Arguments):
    """Run a bash command in the sandbox, and get its output and exit code. Each call gets a new shell in
    the working folder: cd and export don't persist, but files and background processes do. There is no
    stdin. Start a server with `cmd > log 2>&1 &`. Long output is cut in the middle."""

    command: str = Field(description="A bash script.")
    timeout: float = Field(120, gt=0, le=86400, description="Seconds until it is killed.")

    async def do(self, box: AsyncSandbox) -> ToolResult:
        result = await box.run(self.command, timeout=self.timeout, max_output=(MOST_TEXT - _RESERVED) // 2)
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


class Python(Arguments):
    """Run Python in the sandbox, as in a notebook: variables and imports persist between calls, the last
    expression's value is shown, and so are matplotlib figures. Top-level await works."""

    code: str
    timeout: float = Field(120, gt=0, le=86400, description="Seconds until it is interrupted.")

    async def do(self, box: AsyncSandbox) -> ToolResult:
        cell = await box.python(self.code, timeout=self.timeout, max_output=MOST_TEXT - _RESERVED)
        images: list[Image] = []
        texts, left_out = [], 0
        for display in cell.displays:
            image = _image(display.data)
            if image is None:
                texts += [] if display.is_value else [str(display.data.get("text/plain", display))]
            elif len(images) < _MAX_IMAGES and sum(len(i.data) for i in (*images, image)) <= MAX_IMAGE_BYTES:
                images.append(image)
            else:
                left_out += 1
        parts = _fit_parts(
            {
                "stdout": cell.stdout,
                "stderr": cell.stderr,
                "displayed": "\n".join(texts),
                "value": cell.value or "",
                "error": cell.error if cell.error and cell.error != cell.explanation else "",
            }
        )
        notes = list(cell.notes)
        if left_out:
            notes.append(f"Too large to show: {left_out} of the images. Show fewer at once, or smaller ones.")
        lines = [*(part.removesuffix("\n") for part in parts.values()), *(f"[{note}]" for note in notes)]
        return ToolResult(
            text="\n".join(filter(None, lines)) or ("[See the image.]" if images else "[No output.]"),
            is_error=not cell.ok,
            images=tuple(images),
            data={name: part for name, part in parts.items() if part}
            | {"reason": cell.reason, "restarted": cell.restarted, "notes": notes},
        )


def _image(data: Mapping[str, str | bytes]) -> Image | None:
    for kind in _IMAGE_TYPES:
        content = data.get(kind)
        if isinstance(content, bytes):
            return Image(data=content, media_type=kind)
    return None


def _fit_parts(parts: dict[str, str]) -> dict[str, str]:
    """Cut the longest parts, so that a flood of output can't crowd out the value or the traceback."""
    budget, cut = MOST_TEXT - _RESERVED, dict(parts)
    for done, name in enumerate(sorted(parts, key=lambda name: len(parts[name]))):
        cut[name] = cut_middle(parts[name], budget // (len(parts) - done))
        budget -= len(cut[name])
    return cut


RUN = Tool("run", Run, read_only=False)
PYTHON = Tool("python", Python, read_only=False)
