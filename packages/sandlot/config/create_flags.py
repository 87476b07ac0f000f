"""The flags for a new box's name, lifetime and files, which `sandlot create` has beside `BoxFlags`."""

import dataclasses
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..base.durations import parse_duration
from ..base.errors import InvalidArgument
from ..project.pushes import Push, make_pushes
from .box_flags import BoxFlags
from .flags import flag, unique_pairs
from .pulls import Pull, parse_pull
from .settings import Config

# The values of `docker run --pull`, which are about the image.
_PULL_POLICIES = ("always", "missing", "never")


@dataclass(frozen=True, kw_only=True)
class IdentityFlags:
    """The flags that say what a new box is called, and how long it may last."""

    name: str | None = flag("NAME", "A name to use in place of its id.")
    label: Sequence[str] = flag("KEY=VALUE", "Add a label.", "-l", many=True)
    ttl: str | None = flag("TIME", "Remove the box after this long, such as 2h.")
    idle_timeout: str | None = flag("TIME", "Stop the box if idle this long. Its files stay.")

    def arguments(self) -> dict[str, Any]:
        """Return them as keyword arguments for `Sandbox.create`."""
        times = {"ttl": parse_ttl(self.ttl), "idle_timeout": parse_ttl(self.idle_timeout, "--idle-timeout")}
        return {"name": self.name, "labels": parse_labels(self.label), **times}


@dataclass(frozen=True, kw_only=True)
class FileFlags:
    """The flags that say which files a new box starts with, and which come back."""

    snapshot: str | None = flag("NAME", "Start with the files of this snapshot.")
    include: Sequence[str] = flag("PATTERN", "Push these even if ignored, or like secrets.", many=True)
    exclude: Sequence[str] = flag("PATTERN", "Don't push paths that match.", many=True)
    delete: bool = flag(None, "In a pushed folder, delete files that only the snapshot or image has.")
    prune: bool = flag(None, "Delete the snapshot's files that you have deleted, unless it changed them.")
    pull: Sequence[str] = flag(
        "PATH[:LOCAL]",
        "Copy this out when the command ends, or for `create` after the setup. `always` renews the image.",
        many=True,
    )
    overwrite: bool = flag(None, "Let --push replace a snapshot's edits, and --pull replace your files.")

    @property
    def pulls(self) -> list[Pull]:
        """The `remote` and `local` path of each `--pull` that names a file or a folder."""
        return [parse_pull(each, os.getcwd()) for each in self.pull if each not in _PULL_POLICIES]

    def create_arguments(self, box_flags: BoxFlags, config: Config | None = None) -> dict[str, Any]:
        """Return `box_flags.create_arguments(config)`, with the snapshot and the options for its pushes."""
        arguments = box_flags.create_arguments(config) | {"snapshot": self.snapshot}
        pushes = [_with_flags(push, self) for push in make_pushes(arguments.pop("push", None))]
        if not pushes and (self.include or self.exclude or self.delete or self.prune):
            raise InvalidArgument(
                "--include, --exclude, --delete and --prune are for a push. Add --push DIR."
            )
        if "setup" in arguments and any(push.delete for push in pushes):
            raise InvalidArgument("--delete would remove what --setup makes. Leave one of them out.")
        if "never" in self.pull:
            raise InvalidArgument(
                "--pull never: an image is fetched once. To use no registry, give a path: --image ./app.tar. "
                "For a file of that name, use --pull ./never."
            )
        if "always" in self.pull:
            if "image" not in arguments:
                raise InvalidArgument(
                    "--pull always fetches --image again. For a file of that name, use ./always."
                )
            arguments["options"] = {"pull": True}
        return arguments | {"push": [push.arguments() for push in pushes]}


def parse_labels(given: Sequence[str] | None) -> dict[str, str] | None:
    if wrong := [each for each in given or () if each.find("=") < 1]:
        raise InvalidArgument(f"--label {wrong[0]}: give KEY=VALUE.")
    return unique_pairs("--label", (each.partition("=")[::2] for each in given)) if given else None


def parse_ttl(given: str | None, option: str = "--ttl") -> float | None:
    seconds = math.inf if given is None else parse_duration(option, given)
    return None if seconds == math.inf else seconds


def _with_flags(push: Push, content: FileFlags) -> Push:
    return dataclasses.replace(
        push,
        include=(*push.include, *content.include),
        exclude=(*push.exclude, *content.exclude),
        delete=push.delete or (content.delete and os.path.isdir(push.local)),
        prune=push.prune or (content.prune and os.path.isdir(push.local)),
        overwrite=push.overwrite or content.overwrite,
    )
