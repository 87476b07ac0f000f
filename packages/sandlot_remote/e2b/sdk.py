"""Calling the SDK: its settings, its pages, and its errors in sandlot's terms."""

import contextlib
import os
import re
from collections.abc import Awaitable, Callable, Iterator
from typing import Protocol, TypeVar

import e2b
import httpx
from connectrpc.errors import ConnectError
from pyqwest import ReadError, StreamError, WriteError

from sandlot import AuthFailed, ProviderError, QuotaExceeded, RateLimited, SandlotError, printable
from sandlot.providers import retry

T = TypeVar("T")

_NO_ANSWER = (OSError, httpx.TransportError, ConnectError, ReadError, StreamError, WriteError)
_PASSING = (e2b.TimeoutException, e2b.ServiceBusyException, *_NO_ANSWER)
KEY_REMEDY = "Set E2B_API_KEY to a key from https://e2b.dev/dashboard?tab=keys"


class Refused(ProviderError):
    """E2B understood, and said no."""

    def __init__(self, said: str, status: int | None) -> None:
        super().__init__(f"E2B refused: {said}.")
        self.said = said
        self.status = status


class Missing(ProviderError):
    """The sandbox, process or secret is not there."""


class Pages(Protocol[T]):
    @property
    def has_next(self) -> bool: ...

    async def next_items(self) -> list[T]: ...


def defaults() -> e2b.ApiParams:
    """What every request to the API is made with."""
    if not re.fullmatch(r"[!-~]*", key := _key()):
        raise AuthFailed(f"E2B's key has a space or an odd character in it. {KEY_REMEDY}")
    # With E2B_DEBUG set, the SDK would run commands on this machine and call that a sandbox. And its own
    # retries would take a full quota for a rate limit.
    return {"api_key": key, "debug": False, "retries": 0}


@contextlib.contextmanager
def translated(*, hide: str = "") -> Iterator[None]:
    try:
        yield
    except SandlotError:
        raise
    except Exception as error:
        # Not chained, since the SDK's errors hold their requests, and those the key.
        raise _translate(error, hide) from None


async def call(request: Callable[[], Awaitable[T]], *, hide: str = "") -> T:
    """For a request that is safe to repeat. `hide` is a secret's value, which no error may quote."""

    async def once() -> T:
        with translated(hide=hide):
            return await request()

    return await retry(once)


async def every(pages: Pages[T]) -> list[T]:
    items: list[T] = []
    while pages.has_next:
        items += await call(pages.next_items)
    return items


def _key() -> str:
    """One that was read from a file may have brought its line ending along."""
    return os.environ.get("E2B_API_KEY", "").strip()


def _translate(error: Exception, hide: str) -> ProviderError:
    said = str(error) or type(error).__name__
    for hidden in filter(None, (hide, _key())):
        said = said.replace(hidden, "***")
    said = printable(said[:500]).rstrip(".")
    # Only some of the SDK's errors have a `status_code`, but all that have a status begin with it.
    status = int(said[:3]) if re.match(r"\d{3}: ", said) else None
    if isinstance(error, e2b.AuthenticationException):
        why = "E2B has no key" if said.startswith("API key is required") else f"E2B rejected the key ({said})"
        return AuthFailed(f"{why}. {KEY_REMEDY}")
    # A full quota has the status of a rate limit.
    if status == 402 or "maximum number of" in said or "team is blocked" in said:
        return QuotaExceeded(
            f"The E2B account has no room ({said}). Close some boxes, which `sandlot ls --provider e2b` "
            "shows, or see its plan and credit at https://e2b.dev/dashboard"
        )
    if isinstance(error, e2b.RateLimitException) or status == 429:
        return RateLimited(f"E2B's rate limit was reached ({said}). Wait, or start fewer boxes at once.")
    # SandboxNotRunningException is a TimeoutException too, so it must come first.
    if isinstance(
        error, e2b.NotFoundException | e2b.SandboxNotRunningException | e2b.SecretNotFoundException
    ):
        return Missing(f"E2B says: {said}.")
    if isinstance(error, _PASSING) or (status or 0) >= 500 or (status == 409 and "progress" in said):
        return ProviderError(f"E2B could not be reached, or failed ({said}). Try again.", transient=True)
    return Refused(said, status)
