"""`@cargo`: crates.io or its mirror, and the other registries that this machine's Cargo has."""

import json
import os
import re
import tomllib
from pathlib import Path
from typing import Any, TypeGuard

from .preset import MARK, Preset
from .settings import http_urls, parse_file, table, without_token

# Cargo looks for this in every folder above a project, so it serves all users.
_BOX_CONFIG = "/.cargo/config.toml"
_INDEX_VARIABLE = re.compile(r"CARGO_REGISTRIES_(\w+)_INDEX")


def files() -> list[Path]:
    home = Path(os.environ.get("CARGO_HOME") or "~/.cargo").expanduser()
    return [home / name for name in ("config", "config.toml", "credentials", "credentials.toml")]


def configure(preset: Preset) -> None:
    found = [parse_file(preset, file, tomllib.loads) for file in files()]
    # Of two files, Cargo reads the one without an extension.
    config, credentials = table(found[0] or found[1]), table(found[2] or found[3])
    preset.proxy = table(config, "http").get("proxy") or None
    preset.certificates += filter(None, [table(config, "http").get("cainfo")])
    lines = []
    indexes = _indexes(config)
    for name, index in indexes.items():
        if not _is_web(index):
            continue
        lines.append(f"registries.{json.dumps(name)}.index = {_allow(preset, index)}")
        tokens = (table(each, "registries", name).get("token") for each in (credentials, config))
        # The token for crates.io is elsewhere, and is only for publishing.
        if token := os.environ.get(_variable(name, "TOKEN")) or next(filter(None, tokens), None):
            preset.env[_variable(name, "TOKEN")] = preset.add_credential(token, _url(index))
    mirror = _replacement(config)
    index = table(config, "source", mirror).get("registry") or indexes.get(mirror)
    if _is_web(index):
        lines.append(f"source.crates-io.replace-with = {json.dumps(mirror)}")
        if mirror not in indexes:
            lines.append(f"source.{json.dumps(mirror)}.registry = {_allow(preset, index)}")
    else:
        preset.allow_public()
    if preset.secrets:
        lines.append('registry.global-credential-providers = ["cargo:token"]')
    preset.placed[_BOX_CONFIG] = "\n".join([f"# {MARK}", *lines, ""]) if lines else ""


def _indexes(config: dict[str, Any]) -> dict[str, Any]:
    names = list(table(config, "registries"))
    known = {_variable(name, "INDEX") for name in names}
    matches = (_INDEX_VARIABLE.fullmatch(variable) for variable in os.environ if variable not in known)
    names += [match[1].lower().replace("_", "-") for match in matches if match]
    return {
        name: os.environ.get(_variable(name, "INDEX")) or table(config, "registries", name).get("index")
        for name in names
    }


def _replacement(config: dict[str, Any]) -> str:
    """The name of the source that stands for crates.io in the end."""
    name = "crates-io"
    for _ in table(config, "source"):
        name = str(table(config, "source", name).get("replace-with", name))
    return name


def _allow(preset: Preset, index: str) -> str:
    """Allow an index, and return it for the box as a TOML string."""
    url = preset.allow(without_token(preset, _url(index)))
    return json.dumps(f"sparse+{url}" if index.startswith("sparse+") else url)


def _is_web(index: object) -> TypeGuard[str]:
    return isinstance(index, str) and bool(http_urls([_url(index)]))


def _url(index: str) -> str:
    return index.removeprefix("sparse+")


def _variable(registry: str, key: str) -> str:
    return f"CARGO_REGISTRIES_{registry.upper().replace('-', '_')}_{key}"
