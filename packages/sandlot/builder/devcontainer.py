"""Reading a devcontainer.json. Whatever in it would reach the host is left out, with a warning."""

import functools
import hashlib
import json
import logging
import os
import posixpath
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from ..base.errors import InvalidArgument, Unsupported
from ..images.source import is_name
from ..model import arguments
from .context import read_text
from .definition import Definition

T = TypeVar("T")

_DEFAULT_WORKDIR = "/workspace"
_CREATE_COMMANDS = ("onCreateCommand", "updateContentCommand", "postCreateCommand")
_VARIABLE = re.compile(r"\$\{(\w+)(?::([^:}]*))?(?::([^}]*))?\}")
_NO_POWERS = "a box gets no more powers than its provider gives"
_IGNORED = {
    "initializeCommand": "it would run on this machine",
    "mounts": "only you can give a box mounts, with mounts=",
    "workspaceMount": "a project is copied into a box, with push=",
    "runArgs": "a box's limits and network are arguments of create",
    "privileged": _NO_POWERS,
    "capAdd": _NO_POWERS,
    "securityOpt": _NO_POWERS,
    "appPort": "a port is opened with box.expose",
    "postStartCommand": "start servers with box.spawn",
    "postAttachCommand": "no editor attaches to a box",
}
_KINDS: dict[type, str] = {str: "a string", dict: "an object"}
_log = logging.getLogger("sandlot.build")


class Devcontainer:
    """One devcontainer.json, checked. Reading it blocks."""

    def __init__(self, file: Path) -> None:
        import jsonc  # type: ignore[import-untyped]

        self._file = file
        self._project = _project_of(file)
        self._text = read_text(file, self._project)
        try:
            self._settings = jsonc.loads(self._text)
        except (json.JSONDecodeError, RecursionError) as error:
            near = error.doc[error.pos :][:40] if isinstance(error, json.JSONDecodeError) else ""
            why = getattr(error, "msg", "It is nested too deeply")
            raise InvalidArgument(f"{file} is not JSON. {why}, before {near!r}.") from None
        if not isinstance(self._settings, dict):
            raise InvalidArgument(f"{file} must hold one JSON object.")
        self._refuse_unsupported()
        for key in filter(self._settings.get, _IGNORED):
            _warn(f"{file}: {key} is ignored: {_IGNORED[key]}.")
        self.user = self._get("remoteUser", str) or self._get("containerUser", str)
        self.user = self._substitute(self.user or "").strip() or None
        folder = self._get("workspaceFolder", str)
        self.workdir = posixpath.join("/", self._substitute(folder)) if folder else None
        # So that a mistake in them is found before the build.
        self.environment({}, None)
        self.commands({}, None)

    def definition(self) -> Definition:
        """Return what to build."""
        build = self._get("build", dict) or {}
        if name := self._get("dockerfile", str, build) or self._get("dockerFile", str):
            if build.get("options"):
                _warn(f"{self._file}: build.options is ignored: no docker command is run.")
            file = self._path(name)
            args = self._variables("args", {}, self.workdir, build)
            return Definition(
                file=file,
                text=read_text(file, self._project),
                context=self._path(self._get("context", str, build) or self._get("context", str) or "."),
                # One that was to come from the host keeps the Dockerfile's default.
                args={name: value for name, value in args.items() if value or not build["args"][name]},
                target=self._get("target", str, build),
            )
        image = self._substitute(self._get("image", str) or "")
        if not is_name(image):
            raise InvalidArgument(
                f"{self._file} needs build.dockerfile, or an image that is a name such as python:3.12-slim."
            )
        # The blank lines give an error about the image the right line number.
        lines = self._text[: max(0, self._text.find('"image"'))].count("\n")
        return Definition(file=self._file, text="\n" * lines + f"FROM {image}", context=self._project)

    def environment(self, built: Mapping[str, str], workdir: str | None) -> dict[str, str]:
        """Add `containerEnv` and `remoteEnv` to the variables of the built image."""
        container = {**built, **self._variables("containerEnv", built, workdir)}
        return container | self._variables("remoteEnv", container, workdir)

    def commands(self, env: Mapping[str, str], workdir: str | None) -> list[tuple[str, list[str]]]:
        """Return the create commands in order, each with a name for errors."""
        found = []
        for key in _CREATE_COMMANDS:
            given = self._settings.get(key)
            named = (
                {f"{key}.{name}": each for name, each in given.items()} if isinstance(given, dict) else None
            )
            for name, command in ({key: given} if named is None else named).items():
                argv = ["/bin/sh", "-c", command] if isinstance(command, str) else command
                if command and not (isinstance(argv, list) and all(isinstance(word, str) for word in argv)):
                    raise InvalidArgument(f"{self._file}: {name!r} must be a string, or a list of strings.")
                if command:
                    words = [self._substitute(word, env, workdir) for word in argv]
                    found.append((f"{self._file}: {name!r}", words))
        return found

    def _refuse_unsupported(self) -> None:
        if self._settings.get("dockerComposeFile"):
            raise Unsupported(
                f"{self._file} uses Docker Compose, and a box is one computer. Pass its main service's "
                "image or Dockerfile as image, and start the other services in the box."
            )
        if features := self._settings.get("features"):
            names = list(features) if isinstance(features, dict) else features
            raise Unsupported(
                f"{self._file} has features, which sandlot can't install: {names!r:.300}. Install those "
                "tools in a Dockerfile or with setup, or build an image with `devcontainer build`."
            )

    def _get(self, key: str, kind: type[T], table: Mapping[str, Any] | None = None) -> T | None:
        value = (self._settings if table is None else table).get(key)
        if value is not None and not isinstance(value, kind):
            raise InvalidArgument(f"{self._file}: {key} must be {_KINDS[kind]}.")
        return value

    def _variables(
        self, key: str, env: Mapping[str, str], workdir: str | None, table: Mapping[str, Any] | None = None
    ) -> dict[str, str]:
        given = self._get(key, dict, table) or {}
        texts = {
            name: self._substitute(value if isinstance(value, str) else json.dumps(value), env, workdir)
            for name, value in given.items()
            if value is not None
        }
        try:
            return arguments.env(texts)
        except InvalidArgument as error:
            raise InvalidArgument(f"{self._file}: {key}: {error}") from None

    def _path(self, written: str) -> Path:
        inside = self._substitute(written.replace("${localWorkspaceFolder}", str(self._project)))
        path = Path(os.path.normpath(self._file.parent / inside))
        if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self._project)):
            raise InvalidArgument(
                f"{self._file}: {written!r:.200} leads outside the project, {self._project}."
            )
        return path

    def _substitute(self, text: str, env: Mapping[str, str] | None = None, workdir: str | None = None) -> str:
        folder = workdir or _DEFAULT_WORKDIR
        values = {
            # In a box, the project is only ever at its path there.
            "localWorkspaceFolder": folder,
            "containerWorkspaceFolder": folder,
            "localWorkspaceFolderBasename": self._project.name,
            "containerWorkspaceFolderBasename": posixpath.basename(folder),
            "devcontainerId": hashlib.sha256(os.fsencode(self._file)).hexdigest()[:32],
        }

        def replace(match: re.Match[str]) -> str:
            kind, name, default = match.groups("")
            if kind in ("localEnv", "env"):
                _warn(f"{self._file}: your variable {name!r:.80} is not read. To pass a value, use env.")
                return default
            return (env or {}).get(name, default) if kind == "containerEnv" else values.get(kind, match[0])

        return arguments.text(f"A value in {self._file}", _VARIABLE.sub(replace, text))


def _project_of(file: Path) -> Path:
    """Return the folder that has the `.devcontainer` folder, or else the file's own."""
    return next((up.parent for up in file.parents[:2] if up.name == ".devcontainer"), file.parent)


@functools.lru_cache
def _warn(message: str) -> None:
    """Warn once, however many boxes are made from the file."""
    _log.warning("%s", message)
