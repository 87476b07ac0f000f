"""Daytona's images: those that are imported from a registry, and those that hold a box's files."""

import contextlib
import hashlib

from daytona import v2

from sandlot import InvalidArgument
from sandlot.providers import ErrorMapper

from .client import Client

_READY_TIMEOUT = 1800


async def find_or_import(client: Client, calls: ErrorMapper, reference: str) -> str:
    """The id of the image that Daytona knows by that name, or else of an import. Safe to repeat."""
    name = f"sandlot-{hashlib.sha256(reference.encode()).hexdigest()[:24]}"
    image = await _find(client, reference) or await _find(client, name)
    try:
        image = image or await client.images.pull(reference, name=name, wait=False)
    except v2.ImageNameTakenError:
        image = await client.images.get(name)
    except v2.BadRequestError as error:
        why = calls.text(error.message)
        raise InvalidArgument(f"Daytona can't import image={reference!r}: {why}.") from None
    if failure := await wait_until_ready(client, image):
        if image.name == name:
            # Or the next try would find this one.
            with contextlib.suppress(v2.NotFoundError, v2.ConflictError):
                await client.images.delete(image.id)
        raise InvalidArgument(
            f"Daytona could not import image={reference!r}: {calls.text(failure)}. Check the name. A private "
            "registry's login must be added in its dashboard."
        )
    return image.id


async def wait_until_ready(client: Client, image: v2.Image) -> str | None:
    """None once the image can be used, or else Daytona's reason why it can't."""
    if image.status not in ("ready", "failed"):
        image = await client.images.get(image.id, wait="ready", timeout=_READY_TIMEOUT)
    return None if image.status == "ready" else image.error or image.status


async def _find(client: Client, name: str) -> v2.Image | None:
    try:
        return await client.images.get(name)
    except (v2.NotFoundError, v2.BadRequestError):
        return None
