"""Real images, for the tools that check and scale them."""

import io
import random

from PIL import Image


def encoded(image, kind="PNG", **options):
    image.save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


def noise(width, height):
    """An image that no format can compress."""
    return Image.frombytes("RGB", (width, height), random.Random(0).randbytes(width * height * 3))


PNG = encoded(Image.new("RGB", (2, 2), "red"))
GIF = encoded(Image.new("RGB", (2, 2), "red"), "GIF")
