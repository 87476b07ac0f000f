"""`@conda`: Anaconda's hosts, or the channels and mirrors in this machine's `.condarc`."""

import json
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ...base.errors import Unsupported
from .preset import MARK, Preset
from .settings import allow_with_netrc, host_of, http_urls, parse_file, table, without_token

# conda, mamba and micromamba all read it.
_BOX_CONFIG = "/etc/conda/condarc"
_KEYS = (
    *("channels", "channel_alias", "default_channels", "channel_priority"),
    *("custom_channels", "custom_multichannels", "mirrored_channels"),
)
_CHANNEL_HOSTS = ("conda.anaconda.org", "binstar-cio-packages-prod.s3.amazonaws.com")
_VARIABLES = re.compile(r"CONDA_(CHANNELS|CHANNEL_ALIAS|DEFAULT_CHANNELS)")


def files() -> list[Path]:
    """The files of settings. A later one overrides an earlier one."""
    root = os.environ.get("CONDA_ROOT") or os.path.dirname(os.path.dirname(os.environ.get("CONDA_EXE", "")))
    own = f"{os.environ.get('XDG_CONFIG_HOME') or '~/.config'}/conda"
    folders = filter(None, ("/etc/conda", root, os.environ.get("MAMBA_ROOT_PREFIX"), own, "~/.conda"))
    names = [f"{folder}/{name}" for folder in folders for name in (".condarc", "condarc")]
    names += ["~/.condarc", "~/.mambarc", *filter(None, map(os.environ.get, ("CONDARC", "MAMBARC")))]
    return [Path(name).expanduser() for name in names]


def configure(preset: Preset) -> None:
    found: dict[str, Any] = {}
    for file in files():
        for key, value in table(parse_file(preset, file, _parse)).items():
            earlier = found.get(key)
            both_lists = isinstance(value, list) and isinstance(earlier, list)
            found[key] = (
                value + [each for each in earlier or () if each not in value] if both_lists else value
            )
    for name in filter(_VARIABLES.fullmatch, os.environ):
        if value := os.environ[name]:
            found[name[6:].lower()] = value.split(",") if name.endswith("CHANNELS") else value
    preset.proxy = table(found, "proxy_servers").get("https")
    preset.certificates += [each for each in [found.get("ssl_verify")] if isinstance(each, str)]
    settings = {key: _allow_all(preset, found[key]) for key in _KEYS if found.get(key)}
    # JSON is YAML too.
    preset.placed[_BOX_CONFIG] = f"# {MARK}\n{json.dumps(settings, default=str)}\n" if settings else ""
    aliased = "channel_alias" in settings and host_of(str(settings["channel_alias"])) != _CHANNEL_HOSTS[0]
    preset.allow_public(
        but=_CHANNEL_HOSTS * aliased + ("repo.anaconda.com",) * ("default_channels" in settings)
    )


def _allow_all(preset: Preset, value: object) -> object:
    """Allow every URL in a setting, and return the setting for the box."""
    if isinstance(value, list):
        return [_allow_all(preset, each) for each in value]
    if isinstance(value, dict):
        return {str(key): _allow_all(preset, each) for key, each in value.items()}
    if not isinstance(value, str):
        return value
    url = os.path.expandvars(value.strip())
    is_web, parts = bool(http_urls([url])), urlsplit(url)
    # The proxy can add a login only over HTTP.
    if re.search(r"(?:^|/)t/[^/]+", parts.path) or ("@" in parts.netloc and not is_web):
        raise Unsupported(
            f"network: @conda can't hide the token in a channel at {host_of(url) or 'Anaconda'} from the "
            "box. Use an HTTPS channel with a user and password instead, or name the hosts."
        )
    return allow_with_netrc(preset, without_token(preset, url)) if is_web else value


def _parse(text: str) -> object:
    import yaml

    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise ValueError from error
