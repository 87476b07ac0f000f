"""`@go`: the module proxies and the checksum database that this machine's Go uses."""

import os
import re
import sys
from pathlib import Path

from .preset import Preset
from .settings import allow_with_netrc, http_urls, parse_file, without_token

_DEFAULT_PROXY = "https://proxy.golang.org"
# The default proxy redirects there for large modules and for toolchains.
_DOWNLOADS = "https://storage.googleapis.com"
_PASSED_ON = ("GOPRIVATE", "GONOPROXY", "GONOSUMDB", "GOSUMDB")


def files() -> list[Path]:
    folders = {"darwin": "~/Library/Application Support", "win32": os.environ.get("APPDATA")}
    folder = folders.get(sys.platform) or os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    return [Path(os.environ.get("GOENV") or f"{folder}/go/env").expanduser()]


def configure(preset: Preset) -> None:
    written = parse_file(preset, files()[0], _parse) or {}
    settings = {name: os.environ.get(name) or written.get(name, "") for name in ("GOPROXY", *_PASSED_ON)}
    proxies = re.sub(r"[^,|]+", lambda entry: _allow(preset, entry[0].strip()), settings["GOPROXY"])
    if not proxies:
        preset.allow(_DEFAULT_PROXY)
    if not preset.rules:
        return
    if any(f"https://{rule.host}" == _DEFAULT_PROXY for rule in preset.rules):
        preset.allow(_DOWNLOADS)
    # It is "off", or a name with or without a key, and then perhaps a URL.
    database = settings["GOSUMDB"].split() or ["sum.golang.org"]
    if database != ["off"]:
        url = _allow(preset, database[1] if database[1:] else database[0].partition("+")[0])
        settings["GOSUMDB"] = f"{database[0]} {url}" if database[1:] else settings["GOSUMDB"]
    preset.env |= {name: value for name, value in (settings | {"GOPROXY": proxies}).items() if value}


def _allow(preset: Preset, entry: str) -> str:
    if entry in ("", "direct", "off") or ("://" in entry and not http_urls([entry])):
        return entry
    return allow_with_netrc(preset, without_token(preset, entry if "://" in entry else f"https://{entry}"))


def _parse(text: str) -> dict[str, str]:
    pairs = (line.partition("=") for line in text.splitlines())
    return {name.strip(): value.strip() for name, _, value in pairs}
