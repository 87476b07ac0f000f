"""A git commit, as reports show it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Commit:
    """A commit from a box. Its text is the box's, so pass it through `printable` for a terminal."""

    id: str
    subject: str
    """The first line of its message, cut to 200 characters."""
    author: str
    """As `Name <address>`."""
