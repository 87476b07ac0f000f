"""`@pip`: the indexes that this machine's pip or uv uses."""

import json
import os
import sys
from collections.abc import Iterable
from urllib.parse import urlsplit

from .preset import Preset
from .settings import allow_with_netrc, http_urls, query

# pip has no public way to give its settings together with its defaults.
_PIP_QUERY = """
import json
from pip._internal.commands import create_command
from pip._internal.models.index import PyPI
command = create_command("install")
options = command.parse_args([])[0]
print(json.dumps({
    "index": options.index_url, "extra": options.extra_index_urls, "links": options.find_links,
    "default": PyPI.simple_url, "downloads": PyPI.file_storage_domain, "cert": options.cert,
    "proxy": options.proxy, "trusted": options.trusted_hosts,
    "files": [file for _, files in command.parser.config.iter_config_files() for file in files],
}))
"""


def configure(preset: Preset) -> None:
    found = json.loads(
        query(preset, [sys.executable, "-P", "-c", _PIP_QUERY], lambda out: json.loads(out)["files"])
    )
    index = found["index"]
    if index == found["default"]:
        index = os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL") or index
    preset.proxy = found["proxy"] or None
    preset.certificates += filter(None, [found["cert"]])

    def allow(urls: Iterable[str]) -> str:
        return " ".join(allow_with_netrc(preset, url) for url in http_urls(urls))

    settings = {
        ("PIP_INDEX_URL", "UV_DEFAULT_INDEX"): allow([index]),
        ("PIP_EXTRA_INDEX_URL", "UV_EXTRA_INDEX_URL"): allow(found["extra"]),
        ("PIP_FIND_LINKS",): allow(found["links"]),
        ("PIP_TRUSTED_HOST", "UV_INSECURE_HOST"): " ".join(found["trusted"]),
    }
    preset.env |= {name: value for names, value in settings.items() if value for name in names}
    if urlsplit(found["default"]).hostname in {rule.host for rule in preset.rules}:
        preset.allow(f"https://{found['downloads']}")
