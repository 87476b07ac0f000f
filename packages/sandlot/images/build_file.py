"""Telling whether `image=` names something to build: a Dockerfile, a devcontainer, or a folder with one."""

import contextlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from ..base.errors import InvalidArgument
from ..model import arguments
from ..model.spec import Spec, with_build

_DOCKERFILE = re.compile(r"(.*[._-])?(docker|container)file([._-].*)?", re.IGNORECASE)
_NOT_A_DOCKERFILE = re.compile(r".*\.(dockerignore|md|tar(\.\w+)?|tgz|txz)", re.IGNORECASE)
_FIRST_INSTRUCTION = re.compile(rb"(\xef\xbb\xbf)?(\s|#[^\n\0]*\n)*(FROM|ARG)\s[^\0]*", re.IGNORECASE)
_MARKS_OF_AN_IMAGE = ("oci-layout", "bin/sh", "usr/bin/sh")


@dataclass(frozen=True, kw_only=True)
class BuildRequest:
    """The checked arguments of `create` that say what to build."""

    file: Path
    args: Mapping[str, str]
    target: str | None
    context: Path | None
    rebuild: datetime | None
    """A build that ended before this is not used."""


def make_request(
    image: str | None, *, args: object, target: object, context: object, rebuild: datetime | None
) -> BuildRequest | None:
    """Check the arguments that go with an absolute `image`. Returns None if it is nothing to build."""
    if image is None or (file := find_build_file(image)) is None:
        if args or target or context:
            raise InvalidArgument(
                "build_args, build_target and build_context need a Dockerfile or a devcontainer as image."
            )
        return None
    try:
        checked = arguments.env(args)
    except InvalidArgument as error:
        raise InvalidArgument(str(error).replace("env", "build_args", 1)) from None
    folder = None if context is None else os.path.expanduser(arguments.path("build_context", context))
    return BuildRequest(
        file=file,
        args=checked,
        target=None if target is None else arguments.text("build_target", target),
        context=None if folder is None else Path(os.path.abspath(folder)),
        rebuild=rebuild,
    )


def continue_from_snapshot(spec: Spec, request: BuildRequest | None) -> Spec:
    """Give a box the settings of the build that its snapshot comes from, if any. Nothing is built."""
    built = (spec.snapshot or {}).get("built")
    if request:
        if not built or built["file"] != str(request.file):
            raise InvalidArgument(f"snapshot is not of a box with image={spec.image!r}. Leave out image.")
        spec = replace(spec, image=None)
    return with_build(spec, built) if built else spec


def find_build_file(image: str) -> Path | None:
    """Return the Dockerfile or devcontainer.json that an absolute `image` leads to, if any."""
    path = Path(image)
    if not path.is_absolute():
        return None
    if os.path.isfile(path):
        return path if is_devcontainer(path) or _has_dockerfile_name(path) or _starts_as_one(path) else None
    if not os.path.isdir(path) or any(os.path.lexists(path / mark) for mark in _MARKS_OF_AN_IMAGE):
        return None
    file = _find_in_folder(path)
    # Or the project could choose another as the context, and have its files copied into the box.
    if file and not file.parent.resolve().is_relative_to(path.resolve()):
        raise InvalidArgument(
            f"{file.parent} leads outside {path}. To build it, pass its real path as image."
        )
    return file


def _find_in_folder(path: Path) -> Path | None:
    for name in ("devcontainer.json", "Dockerfile", "Containerfile", ".devcontainer/devcontainer.json"):
        if os.path.isfile(path / name):
            return path / name
    found = [*path.glob(".devcontainer.json"), *path.glob(".devcontainer/*/devcontainer.json")] or [
        file
        for pattern in ("*", ".devcontainer/*")
        for file in path.glob(pattern)
        if _has_dockerfile_name(file) and file.is_file()
    ]
    if len(found) > 1:
        names = ", ".join(sorted(repr(str(file.relative_to(path))) for file in found))
        raise InvalidArgument(
            f"image={str(path)!r} has several files to build: {names:.500}. Name one of them."
        )
    return found[0] if found else None


def is_devcontainer(file: Path) -> bool:
    return file.name.lower().endswith("devcontainer.json")


def _has_dockerfile_name(file: Path) -> bool:
    return bool(_DOCKERFILE.fullmatch(file.name)) and not _NOT_A_DOCKERFILE.fullmatch(file.name)


def _starts_as_one(file: Path) -> bool:
    with contextlib.suppress(OSError), file.open("rb") as opened:
        return bool(_FIRST_INSTRUCTION.fullmatch(opened.read(8192)))
    return False
