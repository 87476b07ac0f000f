"""Daytona's images: those that are imported from a registry, and those that hold a box's files."""

import contextlib
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from daytona import v2

from sandlot import InvalidArgument, ProviderError, Unsupported, printable, state_folder
from sandlot.providers import retry

from .client import Client, ask, find, said

_PATIENCE = 1800
# Unless it becomes a snapshot, a capture goes by itself, also if its owner is killed.
_CAPTURE_LIFE = 3600


async def registered(client: Client, reference: str) -> str:
    """The id of the image that Daytona knows by that name, or else of an import from a registry."""
    name = f"sandlot-{hashlib.sha256(reference.encode()).hexdigest()[:24]}"
    image = None
    with contextlib.suppress(v2.NotFoundError, v2.BadRequestError):
        image = await ask(lambda: client.images.get(reference), v2.NotFoundError, v2.BadRequestError)
    if image is None and not (image := await retry(lambda: find(lambda: client.images.get(name)))):
        try:
            expected = v2.ImageNameTakenError, v2.BadRequestError
            image = await ask(lambda: client.images.pull(reference, name=name, wait=False), *expected)
        except v2.ImageNameTakenError:
            image = await ask(lambda: client.images.get(name))
        except v2.BadRequestError as error:
            raise InvalidArgument(f"Daytona can't import image={reference!r}: {said(error)}.") from None
    if why := await _failure(client, image):
        if image.name == name:
            # Or the next try would find this one.
            await discard(client, image.id)
        raise InvalidArgument(
            f"Daytona could not import image={reference!r}: {why}. Check the name. A private registry's "
            "login must be added in its dashboard."
        )
    return image.id


async def capture(client: Client, native: v2.AsyncSandbox) -> dict[str, Any]:
    image = await ask(lambda: native.capture_image(idle_expiry_seconds=_CAPTURE_LIFE))
    if why := await _failure(client, image):
        raise ProviderError(f"Daytona could not save the box's files: {why}.")
    return {"format": 1, "image": image.id}


def image_of(state: Mapping[str, Any]) -> str:
    if state.get("format") != 1 or not re.fullmatch(r"[\w-]+", image := str(state.get("image"))):
        raise Unsupported("That snapshot was made by a newer sandlot. Upgrade this one.")
    return image


async def keep(client: Client, image: str) -> None:
    async def promote() -> None:
        # An earlier try may have worked, though its answer was lost.
        if (await client.images.get(image)).anonymous:
            await client.images.promote(
                image, f"sandlot-snapshot-{hashlib.sha256(image.encode()).hexdigest()[:12]}"
            )

    await ask(promote)


def note_unwanted(image: str) -> None:
    """Have the next `gc` delete it."""
    (_notes() / image).touch()


async def discard(client: Client, image: str) -> None:
    """Delete an image. Daytona won't while a box runs on it, so it is then noted, for when the last ends."""
    try:
        await ask(lambda: client.images.delete(image), v2.ConflictError, v2.NotFoundError)
    except v2.ConflictError:
        note_unwanted(image)
        return
    except v2.NotFoundError:
        pass
    (_notes() / image).unlink(missing_ok=True)


def discarded() -> list[str]:
    return [note.name for note in _notes().iterdir()]


def _notes() -> Path:
    return state_folder("daytona-discarded-1")


async def _failure(client: Client, image: v2.Image) -> str | None:
    if image.status not in ("ready", "failed"):
        image_id = image.id
        image = await ask(lambda: client.images.get(image_id, wait="ready", timeout=_PATIENCE))
    return None if image.status == "ready" else printable(image.error or image.status)[:400].rstrip(".")
