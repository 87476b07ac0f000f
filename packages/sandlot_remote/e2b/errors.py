"""E2B's errors as sandlot's."""

import re

import e2b
import httpx
from connectrpc.errors import ConnectError
from pyqwest import ReadError, StreamError, WriteError

from sandlot import AuthFailed, ProviderError, QuotaExceeded, RateLimited
from sandlot.providers import RequestRejected, ResourceMissing

KEY_REMEDY = "Set E2B_API_KEY to a key from https://e2b.dev/dashboard?tab=keys"
GONE = (e2b.NotFoundException, e2b.SandboxNotRunningException, e2b.SecretNotFoundException)
_TRANSIENT = (
    *(e2b.TimeoutException, e2b.ServiceBusyException),
    *(OSError, httpx.TransportError, ConnectError, ReadError, StreamError, WriteError),
)


def classify(error: Exception, message: str) -> ProviderError:
    # Only some of the SDK's errors have a `status_code`, but all that have a status begin with it.
    status = int(message[:3]) if re.match(r"\d{3}: ", message) else None
    if isinstance(error, e2b.AuthenticationException):
        return AuthFailed(f"E2B rejected the key ({message}). {KEY_REMEDY}")
    # A full quota has the status of a rate limit.
    if status == 402 or "maximum number of" in message or "team is blocked" in message:
        return QuotaExceeded(
            f"The E2B account has no room ({message}). Close some boxes, which `sandlot ls --provider e2b` "
            "shows, or see its plan and credit at https://e2b.dev/dashboard"
        )
    if isinstance(error, e2b.RateLimitException) or status == 429:
        return RateLimited(f"E2B's rate limit was reached ({message}). Wait, or start fewer boxes at once.")
    # SandboxNotRunningException is a TimeoutException too, so it must come first.
    if isinstance(error, GONE):
        return ResourceMissing(f"E2B says: {message}.")
    if isinstance(error, _TRANSIENT) or (status or 0) >= 500 or (status == 409 and "progress" in message):
        return ProviderError(f"E2B could not be reached, or failed ({message}). Try again.", transient=True)
    # The SDK raises plain exceptions too.
    return RequestRejected("E2B", message, status)
