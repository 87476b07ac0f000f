"""The `requirements` argument: pip's files, read on the host and rewritten for the box. This blocks.

pip's own parser is private, and would fetch URLs from the host. Only includes and local paths are looked at
here. All else is left for pip in the box.
"""

import hashlib
import os
import posixpath
import re
import shlex
import tomllib
import urllib.parse
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..base.errors import InvalidArgument, TooLarge
from ..model import arguments, decoding
from ..transfer.push.likely_secrets import has_secret_name, holds_secret
from .pushes import Push

FOLDER = "/tmp/sandlot-requirements"
# Stands for the working folder, which only the box knows. A file that has this character is not text.
_WORKDIR = "/\x01"
_MAX_SIZE_MIB = 16
# No path is longer, and the patterns for one take quadratic time.
_MAX_LOCAL = 4096
_MAX_FILES = 200
_COMMENT = re.compile(r"(?:^|\s)#.*")
_OPTION = re.compile(
    r"(?:(-[rcef])\s*|(--(?:requirement|constraint|editable|find-links))(?:\s*=\s*|\s+))(.+)"
)
_URL = re.compile(r"(?i)(?!file:)[a-z][a-z0-9+.-]+:|\$\{")
_LOCAL = re.compile(
    r"""(?ix)
    (?P<name> [\w.-]+ \s* (?:\[[^]]*\])? \s* @ \s* )?
    (?P<path> file:\S+? | [./][^;]*? | [^\s;@<>=/]+? (?: /[^;@]*? | \.whl | \.tar\.gz | \.zip ) )
    (?P<rest> (?:\[[^]]*\])? (?: \s*;.* | \s+--.* )? )
    """
)
_INCLUDED_NAME = re.compile(r"(?i).*\.(?:txt|in|pip|lock|reqs?)|.*(?:requirements|constraints)[^.]*")
_NAMED_REQUIREMENTS = re.compile(r"(?i)req(uirement)?s|constraints")
_UV_EXPORT = "`uv export -o requirements.txt`"
_OTHER_FORMATS = {
    r"uv\.lock": f'Give what {_UV_EXPORT} writes, or use push= with setup="pip install uv && uv sync"',
    r"pylock\.(.*\.)?toml": 'Use push= with setup="pip install uv && uv pip install -r pylock.toml"',
    r"poetry\.lock": 'Use push= with setup="pip install poetry && poetry install"',
    r"pdm\.lock": "Give the file that `pdm export -o requirements.txt` writes",
    r"Pipfile(\.lock)?": "Give the file that `pipenv requirements` prints",
    r"setup\.(py|cfg)": 'Use push= with setup="pip install -e ."',
    r".*\.(json|ya?ml|toml)|(Cargo|yarn|Gemfile)\.lock|go\.mod": "Use push=, and install it in setup=",
}


@dataclass(frozen=True)
class Requirements:
    """Requirements files, ready to be written in a box."""

    files: dict[str, str]
    """The text of each, by its path in the box."""
    sources: dict[str, str]
    """The digest of each, by its path on the host."""
    given: list[str]
    """The paths on the host of those that the user named."""
    installs: list[list[str]]
    """The arguments of each `pip install`."""
    local: bool
    """Whether they name files of the project."""

    def texts(self, workdir: str) -> dict[str, str]:
        """The files for a box with that working folder."""
        quoted = urllib.parse.quote(workdir)
        return {
            path: text.replace(f"file://{_WORKDIR}", f"file://{quoted}").replace(_WORKDIR, workdir)
            for path, text in self.files.items()
        }


def read_requirements(value: object, pushes: Sequence[Push]) -> Requirements | None:
    """Check the `requirements` argument, and read its files. Returns None if there are none."""
    given = [value] if isinstance(value, str | os.PathLike) else [] if value is None else value
    if not isinstance(given, Iterable) or isinstance(given, bytes):
        raise InvalidArgument(f"requirements must be a file, or a list of files, not {value!r:.80}.")
    paths = [Path(os.path.expanduser(arguments.path("requirements", each))).absolute() for each in given]
    if not paths:
        return None
    reader = _Reader(pushes)
    # One hash makes pip ask for a hash of everything that it installs in the same run.
    installs: dict[bool, list[str]] = {True: [], False: []}
    for path in paths:
        reader.hashed = False
        name = reader.add_given(path.parent.resolve() / path.name)
        installs[reader.hashed] += ["--requirement", name]
    named = [str(path.resolve()) for path in paths]
    return Requirements(reader.files, reader.sources, named, [*filter(None, installs.values())], reader.local)


class _Reader:
    """Reads requirements files and those that they include."""

    def __init__(self, pushes: Sequence[Push]) -> None:
        self.files: dict[str, str] = {}
        self.sources: dict[str, str] = {}
        self.local = False
        self.hashed = False
        self._folders = {Path(push.local).resolve(): push for push in pushes if os.path.isdir(push.local)}

    def add_given(self, path: Path) -> str:
        """Read a file that the user named. Returns its path in the box."""
        if path.is_symlink() and not self._is_of_project(path, path.parent):
            raise InvalidArgument(
                f"requirements: {path} is a symlink to {os.path.realpath(path)}, which is not a requirements "
                "file of the same project. To use it, name it in requirements yourself."
            )
        return self.add(path, [])

    def add(self, path: Path, above: list[Path]) -> str:
        """Read a file, which those `above` it include. Returns its path in the box."""
        if path.resolve() in map(Path.resolve, above):
            raise InvalidArgument(f"requirements: {path} includes itself.")
        if len(self.files) >= _MAX_FILES:
            raise TooLarge(f"requirements may have {_MAX_FILES} files, with those that they include.")
        name = f"{FOLDER}/{len(self.files)}-{re.sub(r'[^A-Za-z0-9._-]', '_', path.stem)[:80]}.txt"
        self.files[name] = ""
        text = _read(path, above)
        lines = _dependencies(path, text) if path.name == "pyproject.toml" else _logical_lines(text)
        self.files[name] = "".join(f"{self._rewrite(line, [*above, path])}\n" for line in lines)
        self.sources[str(path)] = hashlib.sha256(self.files[name].strip().encode()).hexdigest()
        return name

    def _rewrite(self, line: str, chain: list[Path]) -> str:
        self.hashed |= bool(re.search(r"(?:^|\s)--(?:hash|require-hashes)\b", line))
        if len(line) <= _MAX_LOCAL and (option := _OPTION.fullmatch(line)):
            letter = (option[1] or option[2]).lstrip("-")[0]
            value, *rest = _split(option[3], chain[-1])
            if _URL.match(value):
                return line
            if letter in "rc":
                value = self.add(self._included(chain[-1].parent / _path_of(value), chain), chain)
            else:
                place, extras = re.fullmatch(r"(.*?)(\[[^]]*\]|#.*|)", value).groups()  # type: ignore[union-attr]
                value = self._in_box(place, chain, package=letter == "e") + extras * (extras[:1] == "[")
            return shlex.join([f"-{letter}", value, *rest])
        # Hashes may make a line very long.
        start, *hashes = re.split(r"(?=\s--hash\b)", line, maxsplit=1)
        local = _LOCAL.fullmatch(start.rstrip()) if len(start) <= _MAX_LOCAL else None
        if not local or line.startswith("-") or _URL.match(local["path"]):
            return line
        place = self._in_box(local["path"], chain, package=True)
        if local["name"]:
            place = f"{local['name']}file://{urllib.parse.quote(place, safe='/' + _WORKDIR)}"
        return "".join([place, local["rest"], *hashes])

    def _included(self, path: Path, chain: list[Path]) -> Path:
        """Check an include, and return its real path."""
        real = Path(os.path.realpath(path))
        if not self._is_of_project(real, chain[0].resolve().parent):
            raise InvalidArgument(
                f"requirements: {chain[-1]} includes {real}, which is not a requirements file of the same "
                "project. To use it, name it in requirements yourself, and remove that line."
            )
        return real

    def _is_of_project(self, path: Path, top: Path) -> bool:
        """Whether `path` is a requirements file of the project that has the folder `top`.

        Whoever can edit the project must not get other files of the host into a box.
        """
        real = Path(os.path.realpath(path))
        repository = next((each for each in (top, *top.parents) if (each / ".git").exists()), None)
        roots = [top, *(each for each in (repository, *self._folders) if each and top.is_relative_to(each))]
        # Without git, the folder above may be the project, or may hold all kinds of things.
        if not repository and real.is_relative_to(top.parent):
            names = f"{top.name}/{real.relative_to(top.parent)}"
            roots += [top.parent] if _NAMED_REQUIREMENTS.search(names) else []
        roots = [root for root in roots if root == top or not Path.home().resolve().is_relative_to(root)]
        inner = [real.relative_to(root) for root in roots if real.is_relative_to(root)]
        is_named_so = (path != real and real.name == "pyproject.toml") or _INCLUDED_NAME.fullmatch(real.name)
        return bool(inner and is_named_so) and not has_secret_name(os.fsencode(inner[0]))

    def _in_box(self, given: str, chain: list[Path], *, package: bool) -> str:
        """Find where a local path is in the box. A relative one starts at the nearest folder that has it."""
        path = _path_of(given)
        top = chain[0].parent if package else chain[-1].parent
        starts = [each for each in (top, *top.parents) if any(map(each.is_relative_to, self._folders))]
        for start in (*starts, *self._folders):
            found = Path(os.path.normpath(start / path))
            marks = ("pyproject.toml", "setup.py") if package and found.is_dir() else ("",)
            for folder, push in self._folders.items():
                if found.is_relative_to(folder) and any((found / mark).exists() for mark in marks):
                    self.local = True
                    inner = found.relative_to(folder).as_posix()
                    remote = push.remote if push.remote.startswith("/") else f"{_WORKDIR}/{push.remote}"
                    return posixpath.normpath(remote) if inner == "." else posixpath.join(remote, inner)
        if os.path.isabs(path):
            # It may be in the image, or in a mount.
            return path
        what = "a package" if package else "a folder"
        advice = "Check the path, and push=" if self._folders else "Add push=, with the project's folder"
        raise InvalidArgument(
            f"requirements: {chain[-1]} names {given!r}, which is not {what} in a pushed folder. {advice}."
        )


def _read(path: Path, above: list[Path]) -> str:
    for pattern, advice in _OTHER_FORMATS.items():
        if path.name != "pyproject.toml" and re.fullmatch(pattern, path.name):
            raise InvalidArgument(f"requirements: {path.name} is not in pip's requirements format. {advice}.")
    if not path.is_file():
        why = "is not a file" if path.exists() else "does not exist"
        advice = f"{above[-1]} includes it." if above else "For the names of packages, use packages=."
        raise InvalidArgument(f"requirements: {path} {why}. {advice}")
    data = decoding.read_bounded(path, _MAX_SIZE_MIB, f"requirements: {path}")
    if holds_secret(os.fsencode(path), data):
        raise InvalidArgument(f"requirements: {path} holds a private key, which must not enter the box.")
    # DOS programs end a file with Ctrl-Z, and joining two files leaves a BOM in the middle.
    text = decoding.read_settings(data, f"requirements: {path}").rstrip("\x1a").replace("\ufeff", "")
    if re.search(r"[\x00-\x08]", text):
        raise InvalidArgument(f"requirements: {path} is not text, or mixes two encodings. Save it as UTF-8.")
    return decoding.with_newlines(text)


def _logical_lines(text: str) -> Iterator[str]:
    """Join continued lines and drop comments, as pip does. Empty lines keep its line numbers right."""
    parts: list[str] = []
    for line in [*text.split("\n"), ""]:
        is_comment = line.lstrip().startswith("#")
        parts.append(f" {line}" if is_comment else line.rstrip().removesuffix("\\"))
        if is_comment or not line.rstrip().endswith("\\"):
            yield _COMMENT.sub("", "".join(parts)).strip()
            yield from [""] * (len(parts) - 1)
            parts = []


def _dependencies(path: Path, text: str) -> list[str]:
    """The dependencies that a `pyproject.toml` lists, without the project itself."""
    try:
        project = tomllib.loads(text).get("project")
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"requirements: {path} is not TOML: {error}.") from None
    listed = project.get("dependencies") if isinstance(project, dict) else None
    if not isinstance(listed, list) or not all(isinstance(each, str) for each in listed):
        raise InvalidArgument(
            f"requirements: {path} has no list of dependencies under [project]. "
            'Use push= with setup="pip install -e .".'
        )
    return [" ".join(each.split()) for each in listed]


def _split(text: str, file: Path) -> list[str]:
    try:
        # On Windows, people write a path with backslashes.
        return shlex.split(re.sub(r"\\(?=[\w.])", "/", text))
    except ValueError as error:
        raise InvalidArgument(f"requirements: {file} has a line that can't be read: {error}.") from None


def _path_of(given: str) -> str:
    if given.lower().startswith("file:"):
        return urllib.parse.unquote(urllib.parse.urlsplit(given).path)
    return given.replace("\\", "/")
