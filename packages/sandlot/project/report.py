"""What `create` tells its caller about the setup."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class SetupReport:
    """Whether a box's `packages`, `requirements` and `setup` ran or came from the cache, as `box.setup`."""

    cached: bool
    """True if nothing had to run."""
    snapshot: str
    """The id of the snapshot in which the result is cached."""
    reason: str = ""
    """Why it ran, such as `'package-lock.json' has changed`."""
    output: str = field(default="", repr=False)
    """What it printed. Empty if it did not run."""

    def __str__(self) -> str:
        return "The setup came from the cache." if self.cached else f"The setup ran, because {self.reason}."
