"""From several Compose files to one mapping: interpolated, in the long syntax, and with absolute paths."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...base.errors import InvalidArgument, TooLarge, Unsupported
from .files import MAX_BYTES, Folders, interpolate, read_env_file, read_yaml

Document = dict[str, Any]
MAX_FILES = 100
_REPLACED = ("command", "entrypoint", "test")


class Merger:
    """Reads one project, with all that it includes."""

    def __init__(self, folders: Folders, unset: set[str]) -> None:
        self._folders, self._unset = folders, unset
        self._files = self._size = 0

    def load(
        self, sources: Sequence[Path | Mapping[str, Any]], base: Path, given: Mapping[str, str]
    ) -> Document:
        """Merge `sources`, whose relative paths start at `base`."""
        variables = dict(given)
        # It is often a virtual environment.
        if os.path.isfile(base / ".env"):
            variables = read_env_file(self._folders.confine(base / ".env"), given, self._unset) | variables
        merged: Document = {}
        project_name = re.sub(r"[^a-z0-9_-]", "", base.name.lower())
        for source in sources:
            self._files += 1
            if self._files > MAX_FILES:
                raise TooLarge(f"The project has over {MAX_FILES} Compose files, or one includes itself.")
            written = read_yaml(source) if isinstance(source, Path) else source
            named = isinstance(written, Mapping) and written.get("name")
            project_name = interpolate(str(named), variables, self._unset) if named else project_name
            document = self._interpolated(written, {"COMPOSE_PROJECT_NAME": project_name} | variables)
            with _shaped(str(source) if isinstance(source, Path) else "A Compose mapping"):
                for entry in (document or {}).pop("include", None) or ():
                    merged = self._include(merged, entry, base, variables)
                for name, service in ((document or {}).get("services") or {}).items():
                    with _shaped(f"services.{name}"):
                        _lengthen(service, base, variables, self._unset)
                merged = _merge(merged, {} if document is None else {**document})
        for service in (merged.get("services") or {}).values():
            if "build" in service:
                service["build"].setdefault("context", str(base))
        return merged

    def _include(self, merged: Document, entry: Any, base: Path, variables: Mapping[str, str]) -> Document:
        entry = {"path": entry} if isinstance(entry, str) else entry
        if others := entry.keys() - {"path", "project_directory"}:
            raise Unsupported(f"include.{min(others)} is not supported")
        paths = [self._folders.confine(base / each) for each in _listed(entry["path"])]
        folder = base / entry["project_directory"] if "project_directory" in entry else paths[0].parent
        included = self.load(paths, folder, variables)
        for name, service in (included.get("services") or {}).items():
            if merged.get("services", {}).get(name, service) != service:
                raise InvalidArgument(f"include: the service {name!r} is defined twice.")
        return dict(_merge(merged, included))

    def _interpolated(self, value: Any, variables: Mapping[str, str]) -> Any:
        if isinstance(value, Mapping):
            return {_text(key): self._interpolated(each, variables) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self._interpolated(each, variables) for each in value]
        if value is None or isinstance(value, bool):
            return value
        text = interpolate(value, variables, self._unset) if isinstance(value, str) else str(value)
        self._size += len(text)
        if self._size > 16 * MAX_BYTES:
            raise TooLarge("The Compose project expands to over 16 MiB.")
        if "\0" in text:
            raise InvalidArgument(f"The Compose file's value {text!r:.80} has a NUL character.")
        return text


@contextlib.contextmanager
def _shaped(where: str) -> Iterator[None]:
    """Report a value of the wrong type. The schema can say more, but sees only what has been merged."""
    try:
        yield
    except (TypeError, AttributeError, LookupError) as error:
        raise InvalidArgument(f"{where} is not laid out as Compose expects ({error!s:.100}).") from None


def _lengthen(service: Document, base: Path, variables: Mapping[str, str], unset: set[str]) -> None:
    """Put each key that has several forms in its long one."""
    for key in [key for key, value in service.items() if value is None and key not in _REPLACED]:
        del service[key]
    if isinstance(service.get("build"), str):
        service["build"] = {"context": service["build"]}
    build = service.get("build", {})
    if "context" in build and not re.match(r"\w+://|git@", build["context"]):
        build["context"] = _absolute(base, build["context"])
    if service.get("image", "").startswith("."):
        service["image"] = _absolute(base, service["image"])
    for holder, key in ((service, "environment"), (build, "args")):
        if key in holder:
            pairs = {n: variables.get(n) if v is None else _text(v) for n, v in _pairs(holder[key])}
            unset.update(name for name, value in pairs.items() if value is None)
            holder[key] = {name: value for name, value in pairs.items() if value is not None}
    for key in service.keys() & {"depends_on", "networks"}:
        service[key] = {name: value or {} for name, value in _pairs(service[key])}
    if isinstance(hosts := service.get("extra_hosts"), list):
        service["extra_hosts"] = dict(
            _pairs([each if "=" in each else each.replace(":", "=", 1) for each in hosts])
        )
    if "env_file" in service:
        files = [{"path": each} if isinstance(each, str) else each for each in _listed(service["env_file"])]
        service["env_file"] = [each | {"path": _absolute(base, each["path"])} for each in files]
    if "volumes" in service:
        service["volumes"] = [_volume(each, base) for each in _listed(service["volumes"])]
    for target, _, text in (each.partition(":") for each in _listed(service.pop("tmpfs", []))):
        options = {name: value or True for name, value in _pairs(text.split(",")) if name}
        mount = {"type": "tmpfs", "target": target, "read_only": options.pop("ro", False), "tmpfs": options}
        service.setdefault("volumes", []).append(_volume(mount, base))


def _volume(given: Any, base: Path) -> Document:
    if isinstance(given, str):
        source, target, options = [*given.split(":", 2), ""][:3] if ":" in given else (None, given, "")
        kind = "bind" if source and source[0] in "./~" else "volume"
        given = {"type": kind, "source": source, "target": target, "read_only": "ro" in options.split(",")}
    if given.get("type") == "bind":
        given["source"] = _absolute(base, given["source"])
    return {"source": None, "read_only": False, **given, "target": given["target"]}


def _merge(old: Any, new: Any, key: str = "") -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {name: _merge(old.get(name), value, name) for name, value in new.items()}
    if isinstance(old, list) and isinstance(new, list) and key not in _REPLACED:
        if key == "volumes":
            return [*{each["target"]: each for each in (*old, *new)}.values()]
        return [*old, *(each for each in new if each not in old)]
    return old if new is None and key not in _REPLACED else new


def _pairs(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        yield from value.items()
        return
    for name, has_value, text in (each.partition("=") for each in _listed(value)):
        yield name, text if has_value else None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _text(value: object) -> str:
    if isinstance(value, dict | list):
        raise TypeError("a variable's value must be text")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _absolute(base: Path, path: str) -> str:
    return os.path.abspath(base / os.path.expanduser(path))
