"""An image's identity, and the settings that its author gave it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_VARIABLE = re.compile(r"([^=\0\ud800-\udfff]+)=([^\0\ud800-\udfff]*)")


@dataclass(frozen=True)
class ImageSettings:
    """What a build needs to know of the image that it starts from."""

    id: str
    """It changes whenever the image does."""
    config: Mapping[str, Any]
    """Env, WorkingDir, User and so on. They are untrusted, and may be of any type."""

    @property
    def env(self) -> dict[str, str]:
        """Its well-formed variables."""
        found = map(_VARIABLE.fullmatch, self.texts("Env"))
        return {match[1]: match[2] for match in found if match}

    def text(self, name: str) -> str | None:
        """Return a setting that is a string, or None if it is empty or is not one."""
        value = self.config.get(name)
        return value if value and isinstance(value, str) else None

    def texts(self, name: str) -> list[str]:
        """Return a setting that is a list of strings, or an empty list if it is not one."""
        values = self.config.get(name)
        return list(map(str, values)) if isinstance(values, list) else []
