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
        found = map(_VARIABLE.fullmatch, self.texts("Env"))
        return {match[1]: match[2] for match in found if match}

    def text(self, name: str) -> str | None:
        value = self.config.get(name)
        return value if value and isinstance(value, str) else None

    def texts(self, name: str) -> list[str]:
        values = self.config.get(name)
        return list(map(str, values)) if isinstance(values, list) else []
