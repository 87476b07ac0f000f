"""What to build: a Dockerfile, with its context, arguments and target."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Definition:
    """A Dockerfile as it was read, and how it is to be built."""

    file: Path
    text: str
    context: Path
    args: Mapping[str, str] = field(default_factory=dict)
    target: str | None = None
