"""`@npm`: the registries that this machine's npm uses."""

import base64
import json
import os
import re
from pathlib import Path

from ...base.errors import Unsupported
from ...model.decoding import read_settings
from .preset import Preset
from .settings import host_of, http_urls, query

_NPM_CREDENTIAL = re.compile(r"(//.+):(_authToken|_auth|_password|username)")


def configure(preset: Preset) -> None:
    def files(output: str) -> list[str]:
        return [json.loads(output)[key] for key in ("globalconfig", "userconfig")]

    # --global leaves out a project's own .npmrc, with which a repository could widen its sandbox.
    output = query(preset, ["npm", "config", "list", "--json", "--global"], files)
    found = json.loads(output)
    # npm won't print credentials, nor a URL that has them, so those are read from its files.
    written = {key: value for file in files(output) for key, value in _npmrc(file).items()}
    written |= {k[11:].lower() if k[11] != "/" else k[11:]: v for k, v in os.environ.items() if _is_npm(k)}
    preset.proxy = written.get("https-proxy") or written.get("https_proxy") or written.get("proxy")
    preset.certificates += filter(None, [found.get("cafile")])
    registries = {
        key: url for key, url in (found | written).items() if re.fullmatch(r"(@[\w.-]+:)?registry", key)
    }
    lines = [f"{key}={preset.allow(url)}" for key, url in registries.items() if http_urls([url])]
    for key, value in written.items():
        match = _NPM_CREDENTIAL.fullmatch(key)
        url = match and next((u for u in registries.values() if host_of(u) == host_of(f"x:{match[1]}")), None)
        if match and url and value:
            lines.append(f"{key}={_add_npm_credential(preset, match[2], value, url)}")
    preset.files["NPM_CONFIG_GLOBALCONFIG"] = "\n".join([*lines, ""])


def _add_npm_credential(preset: Preset, kind: str, value: str, url: str) -> str:
    if kind in ("_authToken", "username"):
        return preset.add_credential(value, url, masked=kind != "username")
    try:
        return base64.b64encode(
            preset.add_credential(base64.b64decode(value).decode(), url).encode()
        ).decode()
    except ValueError:
        raise Unsupported(
            f"network: @npm can't use the {kind} for {host_of(url)}, which isn't base64."
        ) from None


def _is_npm(name: str) -> bool:
    return len(name) > 11 and name.lower().startswith("npm_config_")


def _npmrc(file: str) -> dict[str, str]:
    try:
        content = read_settings(Path(file).read_bytes(), file)
    except (OSError, ValueError):
        return {}
    content = re.sub(r"\$\{(\w+)\??\}", lambda match: os.environ.get(match[1], ""), content)
    pairs = (line.partition("=") for line in content.splitlines() if not line.lstrip().startswith(("#", ";")))
    return {key.strip(): value.strip().strip("\"'") for key, _, value in pairs if value}
