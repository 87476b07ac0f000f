"""Calling an SDK: a deadline, retries, and its errors as sandlot's own, with no key in them."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

from ..base.errors import ProviderError, RateLimited, SandlotError
from ..base.printable import printable
from ..base.retry import retry

T = TypeVar("T")

_MAX_MESSAGE = 600


class ResourceMissing(ProviderError):
    """The service has no such machine, image, process or secret."""


class RequestRejected(ProviderError):
    """The service understood a request, and did not carry it out.

    Attributes:
        reason: The service's own words.
        status: The HTTP status, if there was one.
    """

    def __init__(self, service: str, reason: str, status: int | None = None) -> None:
        super().__init__(f"{service} refused: {reason}.")
        self.reason = reason
        self.status = status


@dataclass(frozen=True)
class ErrorMapper:
    """Makes calls to an SDK, and turns its errors into sandlot's.

    Example:
        ```python
        calls = ErrorMapper("Acme", classify, key_variables=("ACME_KEY",))
        machine = await calls.call(lambda: sdk.get(machine_id))
        async with calls.within(600).once():
            await sdk.build(image)
        ```
    """

    service: str
    """What messages call the service."""
    classify: Callable[[Exception, str], SandlotError | None]
    """Given an error of the SDK and its text, made safe to show. Returns the error to raise in its place, or
    None to let it through."""
    key_variables: Sequence[str] = ()
    """The environment variables whose values no error may show."""
    timeout: float | None = 60
    """Seconds that one try may take. None is no limit."""
    remedy: str = "Try again later."
    """What to tell the user when that time runs out."""
    secrets: Sequence[str] = field(default=(), repr=False)
    """Other values that no error may show."""

    def within(self, timeout: float | None) -> Self:
        """A copy with another timeout."""
        return replace(self, timeout=timeout)

    def hiding(self, *secrets: str) -> Self:
        """A copy that also keeps these values out of errors."""
        return replace(self, secrets=(*self.secrets, *secrets))

    @contextlib.asynccontextmanager
    async def once(self) -> AsyncIterator[None]:
        """Apply the timeout and the mapping of errors to a block, with no retry."""
        try:
            async with asyncio.timeout(self.timeout) as deadline:
                yield
        except SandlotError as error:
            error.args = tuple(self._redact(each) if isinstance(each, str) else each for each in error.args)
            raise
        except Exception as error:
            # Neither is chained, since an SDK's errors hold their requests, and those the key.
            if deadline.expired():
                late = f"{self.service} did not answer within {self.timeout:g} s. {self.remedy}"
                raise ProviderError(late) from None
            if mapped := self.classify(error, self.text(str(error) or type(error).__name__)):
                raise mapped from None
            raise

    async def call(self, request: Callable[[], Awaitable[T]], *, idempotent: bool = True) -> T:
        """Make a request, and repeat it after each transient error, up to six tries in all.

        Args:
            request: Starts one try.
            idempotent: If False, only a rate limit is retried. After any other error, the request may
                have taken effect all the same.
        """

        async def attempt() -> T:
            try:
                async with self.once():
                    return await request()
            except ProviderError as error:
                if not idempotent and not isinstance(error, RateLimited):
                    error.transient = False
                raise

        return await retry(attempt)

    def text(self, message: str) -> str:
        """A service's words as one short line, with no key, control character or final full stop."""
        return printable(" ".join(self._redact(message).split()))[:_MAX_MESSAGE].rstrip(".")

    def _redact(self, text: str) -> str:
        keys = (os.environ.get(name, "").strip() for name in self.key_variables)
        for value in filter(None, (*self.secrets, *keys)):
            text = text.replace(value, "***")
        return text
