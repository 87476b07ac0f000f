"""Reads an image, and writes its media type, a note, and a copy of at most the given number of bytes.

It is a program of its own, because a box can make an image that crashes a decoder or fills the memory.
"""

from __future__ import annotations

import contextlib
import importlib
import io
import sys
import warnings
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image

# With many images in a conversation, Claude's API refuses a longer side.
_MAX_SIDE = 2000
_MAX_PIXELS = 200_000_000
_MAX_MEMORY = 2 << 30
_TYPES = {"PNG": "image/png", "JPEG": "image/jpeg", "GIF": "image/gif", "WEBP": "image/webp"}


def main(max_bytes: int) -> None:
    from PIL import Image, ImageOps, UnidentifiedImageError

    # Pillow imports these as it needs them, which is after files can no longer be opened.
    Image.init()
    for module in "copy", "PIL.ImageColor", "PIL.ImageMath":
        importlib.import_module(module)
    Image.MAX_IMAGE_PIXELS = None
    warnings.simplefilter("ignore")
    data = sys.stdin.buffer.read()
    _restrict()
    try:
        with Image.open(io.BytesIO(data), formats=list(_TYPES)) as image:
            size = f"{image.width} x {image.height}"
            if image.width * image.height > _MAX_PIXELS:
                sys.exit(f"its {size} pixels are over {_MAX_PIXELS:,}. Make a smaller one")
            image.load()
            kind, note = image.format or "", ""
            if len(data) > max_bytes or max(image.size) > _MAX_SIDE or kind not in _TYPES:
                ImageOps.exif_transpose(image, in_place=True)
                size = f"{image.width} x {image.height}"
                kind, data, shown = _shrink(image, max_bytes)
                note = "was compressed" if shown == size else f"was scaled down from {size} to {shown} pixels"
    except UnidentifiedImageError:
        sys.exit("it is damaged, or is not a PNG, JPEG, GIF or WebP")
    except MemoryError:
        sys.exit("it needs too much memory. Make a smaller one")
    except (OSError, SyntaxError, ValueError) as error:
        sys.exit(f"it is damaged ({error})")
    sys.stdout.buffer.write(f"{_TYPES[kind]}\n{note}\n".encode() + data)


def _restrict() -> None:
    """Give up opening files and sockets, and starting processes, before a decoder sees the image."""
    if sys.platform != "win32":
        import resource

        limits = dict.fromkeys([resource.RLIMIT_CORE, resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC], 0)
        for limit, maximum in {**limits, resource.RLIMIT_DATA: _MAX_MEMORY}.items():
            # It may be lower already.
            with contextlib.suppress(ValueError):
                resource.setrlimit(limit, (maximum, maximum))


def _shrink(image: Image, max_bytes: int) -> tuple[str, bytes, str]:
    """Return the format, bytes and size of the largest copy that fits."""
    from PIL import Image

    if image.mode.startswith("I;16"):
        # Converting would clip the values, and leave the image white.
        image = image.convert("I").point(lambda value: value / 257)
    wanted = "RGBA" if image.has_transparency_data else "RGB"
    image, side = image if image.mode == wanted else image.convert(wanted), _MAX_SIDE
    while True:
        image.thumbnail((side, side))
        # JPEG has no transparency, and a chart's black text needs a light background.
        flat = Image.new("RGB", image.size, "white")
        flat.paste(image, mask=image if wanted == "RGBA" else None)
        for kind in "PNG", "JPEG":
            flat.save(copy := io.BytesIO(), kind, quality=85)
            if copy.tell() <= max_bytes:
                return kind, copy.getvalue(), f"{flat.width} x {flat.height}"
        side = max(image.size) * 3 // 4


if __name__ == "__main__":
    # The caller's, since this starts with no environment.
    sys.path[:] = sys.argv[2:]
    main(int(sys.argv[1]))
