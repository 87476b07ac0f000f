"""`@github`: GitHub's hosts, and the Enterprise server in `GH_HOST`. It never passes on a token."""

import os

from .preset import Preset
from .settings import host_of


def configure(preset: Preset) -> None:
    preset.allow_public()
    given = os.environ.get("GH_HOST", "").strip()
    host = host_of(given if "://" in given else f"https://{given}")
    if host not in ("", "github.com"):
        preset.env["GH_HOST"] = host
        # A server may keep these apart from its own pages.
        for prefix in ("", "api.", "codeload.", "raw.", "media."):
            preset.allow(f"https://{prefix}{host}")
