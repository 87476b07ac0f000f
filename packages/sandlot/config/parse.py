"""Parses and checks `sandlot.toml`, without pydantic, which would double the time of `sandlot run`."""

import os
import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..base.durations import parse_duration
from ..base.errors import InvalidArgument
from ..images.source import absolute
from ..model import arguments, decoding, users
from ..model.spec import LIMIT_NAMES, make_spec, unknown
from ..network.access import make_access
from ..network.secret import Secret
from ..project.pushes import make_pushes
from ..providers.discovery import check_isolation
from .pulls import Pull, parse_pull
from .settings import Config, McpSettings, SecretReference

_Checks = Mapping[str, Callable[[str, Any], Any]]
# What people type for a key, having seen the flags.
_FLAG_NAMES = {
    "tool": "tools",
    "allow": "network",
    "mount": "mounts",
    "secret": "secrets",
    "package": "packages",
    "volumes": "mounts",
}


def parse(data: bytes, file: Path) -> Config:
    def path(key: str, value: object) -> Path:
        return file.parent / os.path.expanduser(arguments.path(key, value))

    def mounts(key: str, value: object) -> dict[str, Path]:
        given = _subtable(key, value)
        if wrong := [box for box in given if not box.startswith("/")]:
            raise InvalidArgument(f'mounts: {wrong[0]!r} is not a path in the box. Write "/data" = "./data".')
        return {box: path(f"mounts.{box}", host) for box, host in given.items()}

    def secrets(key: str, value: object) -> tuple[SecretReference, ...]:
        checks: _Checks = {
            "hosts": _strings,
            "file": path,
            "paths": _strings,
            "methods": _strings,
            "exclusive": _bool,
        }
        return tuple(_secret(name, entry, checks) for name, entry in _subtable(key, value).items())

    def mcp(key: str, value: object) -> McpSettings:
        checks: _Checks = {
            "max_boxes": lambda key, value: _integer(key, value, 1, 1_000_000),
            "idle_timeout": parse_duration,
            "root": path,
            "allow_write": _bool,
            "allow_expose": _bool,
            "ask": _bool,
            "wait": parse_duration,
            "http": _bool,
            "port": lambda key, value: _integer(key, value, 0, 65535),
        }
        return McpSettings(**_table(key, _subtable(key, value), checks))

    def pushes(key: str, value: object) -> tuple[dict[str, Any], ...]:
        return tuple(push.arguments() for push in make_pushes(value, file.parent))

    def files(key: str, value: object) -> tuple[Path, ...]:
        return tuple(path(key, each) for each in _strings(key, value))

    def pulls(key: str, value: object) -> tuple[Pull, ...]:
        return tuple(parse_pull(each, file.parent) for each in _strings(key, value))

    paths: _Checks = {"push": pushes, "pull": pulls, "requirements": files, "build_context": path}
    tables: _Checks = {"build_args": _env, "env": _env, "mounts": mounts, "secrets": secrets, "mcp": mcp}
    box = _table("", _toml(data), {**_BOX, **paths, **tables})
    references, server, pull = box.pop("secrets", ()), box.pop("mcp", McpSettings()), box.pop("pull", ())
    if "image" in box:
        box["image"] = absolute(box["image"], file.parent)
    limits = {name: box.get(name) for name in LIMIT_NAMES}
    make_spec(env=box.get("env"), mounts=None, limits=limits, approximate=False, options=None)
    stand_ins = [Secret(each.name, "-", each.hosts) for each in references]
    make_access(box.get("network"), stand_ins, box.get("deny"))
    return Config(path=file, box=box, secrets=references, pull=pull, mcp=server)


def _toml(data: bytes) -> dict[str, Any]:
    source = re.sub(r"\r+\n|\r", "\n", decoding.read_settings(data, "It"))
    try:
        return tomllib.loads(source)
    except RecursionError:
        raise InvalidArgument("Its values are nested too deeply.") from None
    except ValueError as error:
        # The line is not shown: it may hold a key.
        at = re.search(r"at line (\d+)", str(error))
        line = source.split("\n")[int(at[1]) - 1] if at else source.rstrip().rpartition("\n")[2]
        raise InvalidArgument(f"It is not TOML: {error}.{_syntax_hint(line)}") from None


def _syntax_hint(line: str) -> str:
    if line.lstrip().startswith("```"):
        return " Remove the lines of backticks, which are Markdown's."
    if re.search("[\u2018-\u201f]", line):
        return " Retype the curly quotes as straight ones."
    if re.search("[\xa0\u200b-\u200f\u202f\ufeff]", line):
        return " That line has an invisible character. Retype it."
    if re.search(r"=\s*(?!true|false)(True|False|TRUE|FALSE|yes|no)\s*(#|$)", line):
        return " Write true or false, in lower case."
    if re.search(r"=\s*\[?\s*[^\s\"'\[{]", line):
        return ' Text goes in quotes, as in memory = "2GiB".'
    return ""


def _normalize(key: str) -> str:
    return re.sub(r"[-\s]+", "_", key.strip().lower())


def _table(title: str, given: Mapping[str, object], checks: _Checks) -> dict[str, Any]:
    checked = {}
    for spelled, value in given.items():
        key = _normalize(spelled)
        if key not in checks:
            if title and key in _BOX:
                raise _misplaced(spelled, title)
            if not title and key in McpSettings.__dataclass_fields__:
                raise InvalidArgument(f"The key {spelled!r} belongs under [mcp].")
            if not title and key in _FLAG_NAMES:
                raise InvalidArgument(f"Unknown key {spelled!r}. Did you mean {_FLAG_NAMES[key]!r}?")
            raise unknown(f"key in [{title}]:" if title else "key", key[:80], checks)
        if key in checked:
            raise InvalidArgument(f"The key {key!r} is there twice, in two spellings. Keep one.")
        checked[key] = checks[key](f"{title}.{key}" if title else key, value)
    return checked


def _misplaced(key: str, title: str) -> InvalidArgument:
    return InvalidArgument(f"The key {key!r} is under [{title}]. Move it above the first [table].")


def _subtable(key: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InvalidArgument(f"{key} must be a table: a line [{key}], and its entries under it.")
    # A limit that was added at the end of the file would otherwise become a variable, and limit nothing.
    if misplaced := [name for name in value if not name.isupper() and _normalize(name) in (*_BOX, "pull")]:
        raise _misplaced(misplaced[0], key)
    return value


def _secret(name: str, entry: object, checks: _Checks) -> SecretReference:
    # No error shows a value: it may be the secret's own.
    entry = {"hosts": entry} if isinstance(entry, list) else entry
    if not isinstance(entry, dict) or "value" in map(_normalize, entry):
        raise InvalidArgument(
            f'A secret\'s value does not go in this file. Write {name} = {{ hosts = ["api.example.com"] }}, '
            'and set that variable, or add file = ".env".'
        )
    checked = _table(f"secrets.{name}", entry, checks)
    if not checked.get("hosts"):
        raise InvalidArgument(
            f'secrets.{name} needs the hosts that may have it: hosts = ["api.example.com"].'
        )
    return SecretReference(name, **checked)


def _env(key: str, value: object) -> dict[str, str]:
    variables = _subtable(key, value)
    # Not a float: 3.10 would become 3.1.
    if wrong := [name for name, content in variables.items() if not isinstance(content, str | int)]:
        raise InvalidArgument(f"{key}.{wrong[0]} must be text. Put it in quotes.")
    return {
        name: str(each).lower() if isinstance(each, bool) else str(each) for name, each in variables.items()
    }


def _provider(key: str, value: object) -> str:
    name = arguments.text(key, value).strip().lower()
    if name == "subprocess":
        raise InvalidArgument(
            'provider = "subprocess" is refused, because that provider has no isolation and a default is '
            "easily forgotten. Name it each time, with --provider."
        )
    return name


def _strings(key: str, value: object) -> tuple[str, ...]:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise InvalidArgument(f'{key} must be a list of strings, as in ["a", "b"].')
    return tuple(item.strip() for item in items)


def _bool(key: str, value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "false"):
        raise InvalidArgument(f"{key} must be true or false.")
    return word == "true"


def _integer(key: str, value: object, minimum: int, maximum: int) -> int:
    quoted = isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,20}\s*", value)
    return arguments.count(key, int(str(value)) if quoted else value, minimum, maximum)


_BOX: _Checks = {
    "provider": _provider,
    "min_isolation": lambda _, value: check_isolation(value),
    "image": arguments.text,
    "build_target": arguments.text,
    **{name: lambda _, value: value for name in LIMIT_NAMES},
    "approximate_limits": _bool,
    "network": _strings,
    "deny": _strings,
    "tools": _strings,
    "requirements": _strings,
    "packages": _strings,
    "setup": arguments.text,
    "user": lambda _, value: users.check_user(value),
    "workdir": lambda _, value: users.check_workdir(value),
    "audit": lambda key, value: arguments.text(key, value).strip().lower(),
}
