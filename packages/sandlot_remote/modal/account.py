"""Calls to the user's Modal workspace, and Modal's errors in sandlot's terms."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

import modal
from grpclib.exceptions import ProtocolError, StreamTerminatedError
from modal import exception as errors
from modal.config import config

from sandlot import AuthFailed, ProviderError, QuotaExceeded, RateLimited, printable
from sandlot.providers import retry

T = TypeVar("T")

APP = "sandlot"
KEY_REMEDY = "Run `modal token new`, or set MODAL_TOKEN_ID and MODAL_TOKEN_SECRET."
_PASSING = (
    *(errors.ServiceError, errors.InternalError, errors.ConnectionError, errors.TimeoutError),
    *(OSError, ProtocolError, StreamTerminatedError),
)


class Missing(ProviderError):
    """Modal has no such thing, or it has ended."""


class Exists(ProviderError):
    """A running sandbox has that name."""


@contextlib.asynccontextmanager
async def asking(patience: float | None = 60) -> AsyncIterator[None]:
    """The SDK sets most calls no deadline, and waits for as long as Modal tells it to come back later."""
    try:
        async with asyncio.timeout(patience):
            try:
                yield
            except (errors.Error, *_PASSING) as error:
                raise _translated(error) from None
    except TimeoutError:
        raise ProviderError(f"Modal did not answer within {patience:g} s. Try again later.") from None


async def ask(call: Callable[[], Awaitable[T]], patience: float = 60) -> T:
    """For a call that is safe to repeat."""

    async def once() -> T:
        async with asking(patience):
            return await call()

    return await retry(once)


def _translated(error: BaseException) -> ProviderError:
    said = printable(" ".join(str(error).split()))[:500].rstrip(".") or type(error).__name__
    match error:
        case errors.AuthError() if said.startswith("Token missing"):
            return AuthFailed(f"There is no Modal token. {KEY_REMEDY}")
        case errors.AuthError() | errors.PermissionDeniedError():
            return AuthFailed(f"Modal refused the token: {said}. {KEY_REMEDY}")
        # Only the wording tells these two apart.
        case errors.ResourceExhaustedError() if "rate limit" in said.lower().replace("-", " "):
            return RateLimited(f"Modal wants fewer calls: {said}. Wait, or make fewer boxes at once.")
        case errors.ResourceExhaustedError():
            return QuotaExceeded(
                f"The Modal workspace is at a limit: {said}. Close some boxes (see `sandlot ls --provider "
                "modal`), or raise the limit in Modal's settings."
            )
        case errors.NotFoundError() | errors.ConflictError():
            return Missing(f"Modal says: {said}.")
        case errors.AlreadyExistsError():
            return Exists(f"Modal says: {said}.")
        case errors.ImageBuildError():
            return ProviderError(
                f"Modal could not get the image: {said}. Check its name, and that it is public."
            )
        case _ if isinstance(error, _PASSING):
            return ProviderError(f"Modal could not be reached: {said}. Try again later.", transient=True)
    return ProviderError(f"Modal refused: {said}.")


class Account:
    def __init__(self) -> None:
        self._clients: dict[tuple[str, ...], modal.Client] = {}
        self._opening = asyncio.Lock()

    async def client(self) -> modal.Client:
        """The SDK's shared client keeps its first token for good, even after the user has corrected it."""
        key = config["server_url"], config["token_id"], config["token_secret"]
        async with self._opening, asking():
            if not all(key):
                return await modal.Client.from_env.aio()
            if key not in self._clients:
                self._clients[key] = await modal.Client.from_credentials.aio(*key[1:])
            return self._clients[key]

    async def app(self, *, create: bool) -> modal.App:
        client = await self.client()
        return await ask(lambda: modal.App.lookup.aio(APP, client=client, create_if_missing=create))

    async def tagged(self, tags: dict[str, str]) -> list[modal.Sandbox]:
        """The running sandboxes of sandlot's app that have all of these."""
        client = await self.client()
        try:
            app_id = (await self.app(create=False)).app_id
        except Missing:
            return []

        async def every_page() -> list[modal.Sandbox]:
            return [each async for each in modal.Sandbox.list.aio(app_id=app_id, tags=tags, client=client)]

        return await ask(every_page)

    async def named(self, name: str) -> modal.Sandbox | None:
        client = await self.client()
        try:
            return await ask(lambda: modal.Sandbox.from_name.aio(APP, name, client=client))
        except Missing:
            return None


async def terminate(sandbox: modal.Sandbox) -> None:
    with contextlib.suppress(Missing):
        async with asking():
            await sandbox.terminate.aio()
