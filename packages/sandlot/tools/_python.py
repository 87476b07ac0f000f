"""The Python tool."""

from collections.abc import Mapping

from pydantic import Field

from ..api.async_sandbox import AsyncSandbox
from ._tool import MOST_IMAGE, MOST_TEXT, Arguments, Image, Tool, ToolResult, ends

_MOST_IMAGES = 10
_IMAGE_TYPES = ("image/png", "image/jpeg")
# For labels, notes and the explanation.
_RESERVED = 3000


class Python(Arguments):
    """Run Python in the sandbox, as in a notebook: variables and imports last between calls, the last
    expression's value is shown, and so are matplotlib figures. Top-level await works."""

    code: str
    timeout: float = Field(120, gt=0, le=86400, description="Seconds until it is interrupted.")

    async def do(self, box: AsyncSandbox) -> ToolResult:
        cell = await box.python(self.code, timeout=self.timeout, max_output=MOST_TEXT - _RESERVED)
        images: list[Image] = []
        texts, left_out = [], 0
        for display in cell.displays:
            if (image := _image(display.data)) is None:
                texts += [] if display.is_value else [str(display.data.get("text/plain", display))]
            elif len(images) < _MOST_IMAGES and sum(len(i.data) for i in (*images, image)) <= MOST_IMAGE:
                images.append(image)
            else:
                left_out += 1
        parts = _share(
            {
                "stdout": cell.stdout,
                "stderr": cell.stderr,
                "displayed": "\n".join(texts),
                "value": cell.value or "",
                "error": cell.error if cell.error and cell.error != cell.explanation else "",
            }
        )
        notes = [note for note in (*cell.refusals, cell.explanation) if note]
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
        if isinstance(content := data.get(kind), bytes):
            return Image(data=content, media_type=kind)
    return None


def _share(parts: dict[str, str]) -> dict[str, str]:
    """Cut the longest parts, so that a flood of output can't crowd out the value or the traceback."""
    room, cut = MOST_TEXT - _RESERVED, dict(parts)
    for done, name in enumerate(sorted(parts, key=lambda name: len(parts[name]))):
        cut[name] = ends(parts[name], room // (len(parts) - done))
        room -= len(cut[name])
    return cut


PYTHON = Tool("python", Python, read_only=False)
