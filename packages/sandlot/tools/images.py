"""Makes a box's images fit in a message to a model."""

import functools
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ..base.errors import InvalidArgument
from ..base.loop import in_thread, on_loop
from .tool import Image

# For all the images of one result. Their base64 stays under the 1 MiB that some clients allow a message.
MAX_BYTES = 700 << 10
_TIMEOUT = 30
_PROGRAM = Path(__file__).with_name("scale_image.py")


async def fit_images(images: Sequence[bytes]) -> tuple[list[Image], list[str]]:
    """Scale `images` down until they fit in one result. Returns them in order, and notes for the model."""
    room, fitted, notes = MAX_BYTES, {}, {}
    # The smallest first, so that the others get the room that they leave.
    for done, index in enumerate(sorted(range(len(images)), key=lambda index: len(images[index]))):
        fit = functools.partial(_fit, images[index], room // (len(images) - done))
        try:
            fitted[index], note = await on_loop(in_thread(fit))
            room -= len(fitted[index].data)
        except InvalidArgument as error:
            note = f"can't be shown: {error}"
        if note:
            notes[index] = f"{f'Image {index + 1}' if len(images) > 1 else 'The image'} {note}."
    return [fitted[index] for index in sorted(fitted)], [notes[index] for index in sorted(notes)]


def _fit(data: bytes, max_bytes: int) -> tuple[Image, str]:
    # Small ones are checked too: a model's API refuses a whole conversation that has one broken image.
    command = [sys.executable, "-I", "-S", str(_PROGRAM), str(max_bytes), *filter(None, sys.path)]
    try:
        done = subprocess.run(command, input=data, capture_output=True, timeout=_TIMEOUT, env={}, check=True)
    except subprocess.TimeoutExpired:
        raise InvalidArgument(f"it takes over {_TIMEOUT} s to read") from None
    except subprocess.CalledProcessError as error:
        why = error.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise InvalidArgument(why[:200] or "its decoder crashed") from None
    media_type, note, content = done.stdout.split(b"\n", 2)
    return Image(data=content, media_type=media_type.decode()), note.decode()
