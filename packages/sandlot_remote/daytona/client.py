"""Daytona's client, and its errors in sandlot's terms."""

import asyncio
import os
from typing import ClassVar

from daytona import AsyncDaytona, AsyncDaytonaV2Client, DaytonaConfig, v2

from sandlot import AuthFailed, ProviderError, QuotaExceeded, RateLimited, Unsupported, printable
from sandlot.providers import ErrorMapper, RequestRejected, ResourceMissing

Client = AsyncDaytonaV2Client

_NO_CREDIT = {"PROJECT_BUDGET_EXCEEDED", "INSUFFICIENT_BALANCE", "PAYMENT_REQUIRED", "ORG_SUSPENDED"}
_NOT_IN_THE_PLAN = {"FEATURE_NOT_ENABLED", "ENTITLEMENT_REQUIRED"}


class Session:
    """A client with one user at a time. Making one takes 0.1 s and a handshake, so the last is kept spare."""

    _spare: ClassVar["Session | None"] = None

    def __init__(self) -> None:
        self._settings = _settings()
        # Without the events socket, a wait is one long poll, and an idle box holds one connection.
        self._root = AsyncDaytona(DaytonaConfig(events=v2.SandboxEventsConfig(enabled=False)))
        self.client: Client = self._root.v2

    @classmethod
    async def open(cls, calls: ErrorMapper) -> "Session":
        spare, cls._spare = cls._spare, None
        if spare and spare._settings == _settings():
            return spare
        if spare:
            await spare._root.close()
        try:
            return await asyncio.to_thread(cls)
        except v2.AuthenticationError:
            raise AuthFailed(
                "No Daytona key was found. Set DAYTONA_API_KEY to one from its dashboard."
            ) from None
        except v2.DaytonaError as error:
            why = calls.text(error.message)
            raise AuthFailed(f"Daytona's settings are wrong: {why}. Check DAYTONA_API_KEY.") from None

    async def close(self) -> None:
        older, Session._spare = Session._spare, self
        if older and older is not self:
            await older._root.close()


def _settings() -> dict[str, str]:
    """What the SDK reads when a client is made."""
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(("DAYTONA_", "SSL_CERT_")) or name.upper().endswith("_PROXY")
    }


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(Session, "_spare", None))


def classify(error: Exception, message: str) -> ProviderError | Unsupported | None:
    if not isinstance(error, v2.DaytonaError):
        return None
    if isinstance(error, v2.NotFoundError):
        return ResourceMissing(f"Daytona says: {message}.")
    status, wait = error.status_code or 0, error.retry_after_seconds
    if isinstance(error, v2.LimitExceededError):
        return QuotaExceeded(
            f"Daytona's limit {printable(error.limit or 'for this account')} is reached: {message}. End some "
            "boxes (`sandlot ls --provider daytona`), ask for smaller ones, or raise it in its dashboard."
        )
    if status == 402 or error.code in _NO_CREDIT:
        return QuotaExceeded(f"Daytona won't bill for more: {message}. See to billing in its dashboard.")
    if status == 401:
        return AuthFailed(
            f"Daytona refused the key: {message}. Set DAYTONA_API_KEY to one from its dashboard."
        )
    if error.code in _NOT_IN_THE_PLAN:
        return Unsupported(f"Your Daytona organization lacks a feature: {message}. Ask Daytona to enable it.")
    # A 403 with a code of its own, such as a hold on the account, is not about the key.
    if status == 403 and error.code in (None, "FORBIDDEN"):
        return AuthFailed(
            f"Daytona forbids that: {message}. Check the permissions of the key in DAYTONA_API_KEY."
        )
    if status == 429:
        return RateLimited(
            f"Daytona wants fewer calls: {message}. Wait, or use fewer boxes.", retry_after=wait
        )
    if isinstance(error, v2.ConnectionError | v2.ClientTimeoutError):
        return ProviderError(f"Daytona can't be reached: {message}. Check the network.", transient=True)
    if status >= 500 and status != 501:
        return ProviderError(f"Daytona failed: {message}. Try again later.", transient=True, retry_after=wait)
    return RequestRejected("Daytona", message, error.status_code)
