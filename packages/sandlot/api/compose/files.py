"""Reads the YAML and the variables of a Compose project, and no file that the caller has not allowed."""

import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from dotenv.parser import parse_stream

from ...base.errors import InvalidArgument, TooLarge, Unsupported

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000
_DOLLAR = re.compile(r"\$(?:(\$)|([A-Za-z_]\w*)|\{([A-Za-z_]\w*)(?:\}|(:?[-?+]))|\{)|\}", re.ASCII)


class Folders:
    """The host folders that a project may read."""

    def __init__(self, allowed: Sequence[Path]) -> None:
        self._allowed = [Path(os.path.realpath(each)) for each in allowed]

    def confine(self, path: str | Path) -> Path:
        """Resolve `path`. Raises `Unsupported` if it leads outside."""
        real = Path(os.path.realpath(path))
        if not any(real.is_relative_to(each) for each in self._allowed):
            raise Unsupported(f"{str(path)!r:.200} is outside the project's folder, and not in host_paths")
        return real


def read_text(path: Path) -> str:
    try:
        # Opening a FIFO would wait for ever.
        if not path.is_file():
            raise InvalidArgument(f"{path} is not a file.")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise TooLarge(f"{path} is over 1 MiB.")
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InvalidArgument(f"{path} can't be read: {error}.") from None


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    """Leaves scalars as they were written. YAML 1.1 would take `22:22` for a number, and `no` for False."""

    def scalar(self, node: Any) -> object:
        return {"true": True, "false": False}.get(node.value.lower(), node.value)


for _kind in ("bool", "int", "float", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.scalar)


def read_yaml(path: Path) -> object:
    try:
        loader = _Loader(read_text(path))
        root = loader.get_single_node()
        # Counted before they are built, since a few nested aliases can stand for billions.
        for count, _ in enumerate(_nodes(root)):
            if count > MAX_VALUES:
                raise TooLarge(f"{path} has over {MAX_VALUES:,} values.")
        return root and loader.construct_document(root)
    except yaml.YAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if getattr(error, "problem_mark", None) else ""
        raise InvalidArgument(f"{path}{where}: {getattr(error, 'problem', error)!s:.200}.") from None


def _nodes(node: Any) -> Iterator[object]:
    yield node
    if isinstance(node, yaml.MappingNode):
        seen = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                raise yaml.MarkedYAMLError(
                    problem="a key is repeated, or is not text", problem_mark=key.start_mark
                )
            seen.add(key.value)
            yield from _nodes(value)
    elif isinstance(node, yaml.SequenceNode):
        for value in node.value:
            yield from _nodes(value)


def read_env_file(path: Path, variables: Mapping[str, str], unset: set[str]) -> dict[str, str]:
    """Read a file of variables. dotenv's own expansion is not used, since it reads the host's."""
    found: dict[str, str] = {}
    for line in parse_stream(io.StringIO(read_text(path), newline=None)):
        if line.error:
            raise InvalidArgument(f"{path}, line {line.original.line}: this is not NAME=VALUE.")
        if line.key and line.value is not None:
            is_literal = re.search(rf"{re.escape(line.key)}\s*=\s*'", line.original.string)
            known = {**found, **variables}
            found[line.key] = line.value if is_literal else interpolate(line.value, known, unset)
        elif line.key and line.key in variables:
            found[line.key] = variables[line.key]
        if sum(map(len, found.values())) > MAX_BYTES:
            raise TooLarge(f"{path} expands to over 1 MiB.")
    return found


def interpolate(text: str, variables: Mapping[str, str], unset: set[str]) -> str:
    """Expand `$A`, `${A:-default}`, `${A:?error}` and `${A:+other}`. Adds the names that lack to `unset`."""
    return _expand(text, 0, variables, unset)[0]


def _expand(text: str, at: int, variables: Mapping[str, str], unset: set[str] | None) -> tuple[str, int]:
    """Expand up to the end or the closing brace, and return where that is. With no `unset`, it is unused."""
    result, nested = "", at > 0
    while match := _DOLLAR.search(text, at):
        result, at = result + text[at : match.start()], match.end()
        name, operator = match[2] or match[3], match[4]
        if match[0] == "}" and nested:
            return result, at
        if match[0] == "${":
            break
        value = variables.get(name, "") if name else match[0][0]
        if operator:
            is_set = bool(value) if ":" in operator else name in variables
            takes_word = is_set == ("+" in operator)
            word, at = _expand(text, at, variables, unset if takes_word else None)
            if takes_word and unset is not None and "?" in operator:
                raise InvalidArgument(f"The Compose file needs {name} in variables. {word:.200}".strip())
            value = word if takes_word else value
        elif name and name not in variables and unset is not None:
            unset.add(name)
        result += value
        if len(result) > MAX_BYTES:
            raise TooLarge(f"{text!r:.80} expands to over 1 MiB.")
    if match or nested:
        raise InvalidArgument(f"{text!r:.200} has a malformed ${{...}}. Write $$ for a dollar sign.")
    return result + text[at:], len(text)
