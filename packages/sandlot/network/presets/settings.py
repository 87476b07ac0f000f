"""Reads the settings of this machine's package clients."""

import netrc
import os
import shutil
import subprocess
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from ...base.errors import InvalidArgument, Unsupported
from ...model.apt_sources import TOKEN_IN_URL
from ...model.decoding import read_settings, with_newlines
from .preset import Preset

T = TypeVar("T")

_cache: dict[object, tuple[str, list[str], list[int]]] = {}


def query(preset: Preset, command: list[str], files: Callable[[str], list[str]] | None = None) -> str:
    """Run a client and return its output, which is cached until the environment or its `files` change."""
    key = (tuple(command), hash(frozenset(os.environ.items())))
    if key in _cache and _mtimes(_cache[key][1]) == _cache[key][2]:
        return _cache[key][0]
    try:
        output = subprocess.run(
            [shutil.which(command[0]) or command[0], *command[1:]],
            cwd=os.path.abspath(os.sep),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=60,
            check=True,
        ).stdout
        if files:
            _cache[key] = output, files(output), _mtimes(files(output))
    except (OSError, ValueError, KeyError, subprocess.SubprocessError) as error:
        # The client's own output is left out, since it may quote a URL with its password.
        reason = (
            "is not installed"
            if isinstance(error, FileNotFoundError)
            else "fails when asked for its settings"
        )
        raise Unsupported(
            f"network: {preset.name} follows this machine's {preset.name[1:]}, which {reason}. "
            "Fix that, or name the registry's hosts."
        ) from None
    return output


def parse_file(preset: Preset, file: Path, parse: Callable[[str], T]) -> T | None:
    """Parse a file of settings. Returns None if there is none that this user can read."""
    try:
        data = file.read_bytes()
    except OSError:
        return None
    try:
        return parse(with_newlines(read_settings(data, str(file))))
    except InvalidArgument as error:
        reason = str(error)
    except (ValueError, SyntaxError):
        # The parser's own message is left out, since it may quote a password.
        reason = f"{file} has a syntax error."
    raise Unsupported(
        f"network: {preset.name} can't read this machine's settings. {reason} Or name the hosts."
    )


def table(settings: object, *keys: str) -> dict[str, Any]:
    """The table that `keys` lead to in parsed settings, or an empty one."""
    for key in keys:
        settings = settings.get(key) if isinstance(settings, dict) else None
    return settings if isinstance(settings, dict) else {}


def allow_with_netrc(preset: Preset, url: str) -> str:
    """As `Preset.allow`, with the login that the user's `.netrc` has for that host."""
    return preset.allow(url, read_netrc(str(netrc_file())).get(urlsplit(url).hostname or ""))


def without_token(preset: Preset, url: str) -> str:
    """Return a mirror's URL, unless it seems to have a token after its host, where the box could read it."""
    parts = urlsplit(url)
    if parts.query or TOKEN_IN_URL.search(parts.path):
        raise Unsupported(
            f"network: {preset.name} can't hide the token in the address of {host_of(url)} from the box. "
            "Give that mirror a user and password instead. If it is no token, name the host in network, and "
            "configure the box's client yourself."
        )
    return url


def netrc_file() -> Path:
    return Path(os.environ.get("NETRC", "~/.netrc")).expanduser()


def _mtimes(files: list[str]) -> list[int]:
    return [os.stat(file).st_mtime_ns if os.path.exists(file) else 0 for file in files]


def http_urls(urls: Iterable[str]) -> list[str]:
    return [url for url in urls if url.lower().startswith(("http://", "https://"))]


def host_of(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2].lower()


def read_netrc(file: str) -> dict[str, tuple[str, str]]:
    try:
        hosts = netrc.netrc(os.path.expanduser(file)).hosts
    except (OSError, ValueError, netrc.NetrcParseError):
        return {}
    return {host: (login, password or "") for host, (login, _, password) in hosts.items()}
