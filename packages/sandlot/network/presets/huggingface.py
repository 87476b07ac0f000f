"""`@huggingface`: the Hub and its storage, or the mirror in `HF_ENDPOINT`. It never passes on a token."""

import os

from .preset import Preset
from .settings import host_of, http_urls

# A mirror or a proxy may need these.
_PASSED_ON = ("HF_HUB_DISABLE_XET", "HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT")


def configure(preset: Preset) -> None:
    endpoint = os.environ.get("HF_ENDPOINT", "").strip()
    if not endpoint or host_of(endpoint) == "huggingface.co":
        preset.allow_public()
    elif http_urls([endpoint]):
        preset.env["HF_ENDPOINT"] = preset.allow(endpoint)
    preset.env |= {name: os.environ[name] for name in _PASSED_ON if os.environ.get(name)}
