"""A preset's settings as files, for the children of a process that started before the preset was allowed.

Such a process can't be given new variables. Tools read these files unasked, and a variable overrides them.
"""

import json
import shlex
from collections.abc import Mapping, Sequence

from ..guest import managed_files
from .access import ResolvedAccess

_MARK = managed_files.MARK.decode()
# An image may have its own copy of the first, which is left as it is. pip reads both.
_PIP = ("/etc/pip.conf", "/etc/xdg/pip/pip.conf")
_UV = "/etc/uv/uv.toml"
# For Debian's npm, and for that of `tools="node"`. The preset itself writes the file beside other Nodes.
_NPM = ("/etc/npmrc", "~/.local/etc/npmrc")
_APT = "/etc/apt/apt.conf.d/99sandlot"
_PIP_OPTIONS = ("index-url", "extra-index-url", "find-links", "trusted-host")

GO = "~/.config/go/env"
"""This one is written once and never removed, since `go env -w` may have added to it."""
TEMPORARY = (*_PIP, _UV, *_NPM, _APT)
"""These are removed when a box starts, since all its processes then get the variables."""


def paths(access: ResolvedAccess) -> Sequence[str]:
    """The files to remove when the one preset in `access`, if it has one, is taken back."""
    by_preset = {"@pip": (*_PIP, _UV), "@npm": (*_NPM, *access.placed), "@apt": (_APT,)}
    return by_preset.get(access.presets[0], ()) if access.presets else ()


def files(access: ResolvedAccess, contents: Mapping[str, str], bundle: str) -> dict[str, str]:
    """The files for one preset, in the form of `ResolvedAccess.placed`.

    Args:
        access: The preset.
        contents: The content of each file that one of its variables names.
        bundle: The path in the box of the certificates.
    """
    preset, env = access.presets[0], access.env
    if preset == "@pip":
        options = {name: env.get(f"PIP_{name.upper().replace('-', '_')}") for name in _PIP_OPTIONS}
        lines = [f"{name} = {value}" for name, value in (options | {"cert": bundle}).items() if value]
        return dict.fromkeys(_PIP, _marked("[global]", *lines)) | {_UV: _marked(*_uv_settings(env))}
    if preset == "@npm":
        texts = dict.fromkeys(_NPM, _marked(contents["NPM_CONFIG_GLOBALCONFIG"])) | access.placed
        return {path: f"{text or _marked()}cafile={bundle}\n" for path, text in texts.items()}
    if preset == "@apt":
        return {_APT: _marked(contents["APT_CONFIG"])}
    if preset == "@go" and env:
        return {GO: _marked(*(f"{name}={value}" for name, value in env.items()))}
    return {}


def script(env: Mapping[str, str]) -> bytes:
    """A shell script that exports `env`, for the tools that take only variables."""
    lines = (f"export {name}={shlex.quote(value)}\n" for name, value in env.items())
    return "".join(lines).encode(errors="surrogateescape")


def _uv_settings(env: Mapping[str, str]) -> list[str]:
    settings = {
        "index-url": env.get("UV_DEFAULT_INDEX"),
        "extra-index-url": env.get("UV_EXTRA_INDEX_URL", "").split(),
        "allow-insecure-host": env.get("UV_INSECURE_HOST", "").split(),
    }
    return [f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in settings.items() if value]


def _marked(*lines: str) -> str:
    return "\n".join([f"# {_MARK}", *lines, ""])
