"""The error tree.

    SandlotError
    ├── InvalidArgument     also a ValueError
    │   └── InvalidCwd      also a FileNotFoundError
    ├── Unsupported         what was asked can't be done, or enforced, here
    │   └── Unavailable     a provider or an extra isn't installed, or doesn't work on this machine
    ├── SandboxGone         the box has ended
    │   └── NotFound        there is no box with that id or name
    ├── ProviderError       an engine or a service failed
    │   ├── AuthFailed      its key is missing or wrong; also Unavailable
    │   ├── QuotaExceeded
    │   └── RateLimited
    ├── Conflict            the call clashes with what is there
    │   └── EditFailed      also a ValueError
    ├── NotText             also a ValueError
    ├── TooLarge            also a ValueError
    └── CommandFailed       from Result.check()

File calls also raise the builtin errors: FileNotFoundError, IsADirectoryError and so on.
"""


class SandlotError(Exception):
    """The base class of sandlot's errors."""


class InvalidArgument(SandlotError, ValueError):
    """An argument is wrong. The message names it."""


class InvalidCwd(InvalidArgument, FileNotFoundError):
    """A command's `cwd` is not a folder that it can start in."""


class Unsupported(SandlotError):
    """What was asked can't be done, or can't be enforced, by this provider on this machine."""


class Unavailable(Unsupported):
    """A provider or an extra is not installed, or does not work on this machine."""


class SandboxGone(SandlotError):
    """The box was closed, or died. Every later call raises this too."""


class NotFound(SandboxGone):
    """There is no box with that id or name. It may have ended."""


class ProviderError(SandlotError):
    """An engine or a service failed. If that is `transient`, the same call may work in a moment."""

    def __init__(self, message: str, *, transient: bool = False, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.transient = transient
        self.retry_after = retry_after


class AuthFailed(ProviderError, Unavailable):
    """A provider's key is missing, wrong, or lacks a permission."""


class QuotaExceeded(ProviderError):
    """The account has no room for that, or no credit."""


class RateLimited(ProviderError):
    """The service wants fewer calls. sandlot has waited, and tried again, before this is raised."""

    def __init__(self, message: str, *, transient: bool = True, retry_after: float | None = None) -> None:
        super().__init__(message, transient=transient, retry_after=retry_after)


class Conflict(SandlotError):
    """The call clashes with what is already there. Nothing was changed."""


class EditFailed(Conflict, ValueError):
    """An edit could not be made. `matches` is how often the old text occurs, if that was the cause."""

    def __init__(self, message: str, matches: int | None = None) -> None:
        super().__init__(message)
        self.matches = matches


class NotText(SandlotError, ValueError):
    """A text operation met a binary file."""


class TooLarge(SandlotError, ValueError):
    """An input or a result is over a stated limit."""
