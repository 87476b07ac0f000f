"""Modal's errors as sandlot's."""

from grpclib.exceptions import ProtocolError, StreamTerminatedError
from modal import exception as errors

from sandlot import AuthFailed, ProviderError, QuotaExceeded, RateLimited
from sandlot.providers import RequestRejected, ResourceMissing

KEY_REMEDY = "Run `modal token new`, or set MODAL_TOKEN_ID and MODAL_TOKEN_SECRET."
GONE = (errors.NotFoundError, errors.ConflictError)
"""Modal has no such thing, or it has ended."""
_TRANSIENT = (
    *(errors.ServiceError, errors.InternalError, errors.ConnectionError, errors.TimeoutError),
    *(OSError, ProtocolError, StreamTerminatedError),
)


def classify(error: Exception, message: str) -> ProviderError | None:
    match error:
        case errors.AuthError() if message.startswith("Token missing"):
            return AuthFailed(f"There is no Modal token. {KEY_REMEDY}")
        case errors.AuthError() | errors.PermissionDeniedError():
            return AuthFailed(f"Modal refused the token: {message}. {KEY_REMEDY}")
        # Only the wording tells these two apart.
        case errors.ResourceExhaustedError() if "rate limit" in message.lower().replace("-", " "):
            return RateLimited(f"Modal wants fewer calls: {message}. Wait, or make fewer boxes at once.")
        case errors.ResourceExhaustedError():
            return QuotaExceeded(
                f"The Modal workspace is at a limit: {message}. Close some boxes (see `sandlot ls --provider "
                "modal`), or raise the limit in Modal's settings."
            )
        case errors.ImageBuildError():
            return ProviderError(
                f"Modal could not get the image: {message}. Check its name, and that it is public."
            )
    if isinstance(error, GONE):
        return ResourceMissing(f"Modal says: {message}.")
    if isinstance(error, _TRANSIENT):
        return ProviderError(f"Modal could not be reached: {message}. Try again later.", transient=True)
    return RequestRejected("Modal", message) if isinstance(error, errors.Error) else None
