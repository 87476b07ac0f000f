"""What `run`, `create` and `shell` share: the flags for a new box's name and files, and making the box."""

import dataclasses
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..api.sandbox import Sandbox
from ..base.durations import parse_duration
from ..base.errors import InvalidArgument
from ..config.box_flags import BoxFlags
from ..config.flags import flag, unique_pairs
from ..config.pulls import Pull, parse_pull
from ..config.settings import Config
from ..project.pushes import Push, check_sources, make_pushes
from ..transfer.paths import quoted
from ..transfer.report import TransferReport
from .console import echo, echo_json, echo_paths, echo_stderr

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
        times = {"ttl": parse_ttl(self.ttl), "idle_timeout": parse_ttl(self.idle_timeout, "--idle-timeout")}
        return {"name": self.name, "labels": parse_labels(self.label), **times}


@dataclass(frozen=True, kw_only=True)
class ContentFlags:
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
    dry_run: bool = flag(None, "Show what --push would send, and run nothing.")
    json: bool = flag(None, "Print the id and what was copied, as JSON. Other output goes to stderr.")

    @property
    def pulls(self) -> list[Pull]:
        return [parse_pull(each, os.getcwd()) for each in self.pull if each not in _PULL_POLICIES]


def create_box(
    box_flags: BoxFlags,
    content: ContentFlags,
    *,
    config: Config | None = None,
    needs_folder: bool = False,
    **options: Any,
) -> tuple[Sandbox, dict[str, str]]:
    """Create a box with its files. If there are several `--push`es, also return each file's source."""
    arguments, pushes = _arguments(box_flags, content, config)
    if needs_folder and all(os.path.isfile(push.local) for push in pushes):
        raise InvalidArgument("--diff and --apply compare the box with a folder. Add --push DIR.")
    box = Sandbox.create(**arguments, push=[push.arguments() for push in pushes], **options)
    try:
        if box.setup:
            echo_stderr(f"sandlot: {box.setup}")
        if not pushes:
            return box, {}
        from .pushed import check_pushes

        return box, check_pushes(box, pushes)
    except BaseException:
        box.destroy()
        raise


def preview_pushes(box_flags: BoxFlags, content: ContentFlags, config: Config | None = None) -> None:
    """Print what would be pushed. It is compared with a temporary box, in which no setup runs."""
    arguments, pushes = _arguments(box_flags, content, config)
    if not pushes:
        raise InvalidArgument("--dry-run shows what a push would send. Add --push DIR.")
    check_sources(pushes)
    bare = {
        name: value for name, value in arguments.items() if name not in ("setup", "packages", "requirements")
    }
    with Sandbox.create(**bare) as box:
        options = [dataclasses.replace(push, remote=f"{push.remote}/").arguments() for push in pushes]
        reports = [box.push(**each, dry_run=True) for each in options]
    if content.json:
        echo_json({"pushed": list(map(dataclasses.asdict, reports))})
        return
    for report in reports:
        echo_paths(copy=report.copied, delete=report.deleted)
        echo(f"{report}\nIgnored: {quoted(report.ignored)}" if report.ignored else report)


def describe(box: Sandbox, pulled: Sequence[TransferReport] = ()) -> dict[str, object]:
    """What `--json` prints about a new box."""
    reports = {"pushed": box.pushed, "pulled": pulled}
    return {"id": box.id} | {key: list(map(dataclasses.asdict, each)) for key, each in reports.items()}


def echo_created(box: Sandbox, content: ContentFlags, pulled: Sequence[TransferReport] = ()) -> None:
    if content.json:
        echo_json(describe(box, pulled))
    else:
        echo(box.id)


def parse_labels(given: Sequence[str] | None) -> dict[str, str] | None:
    if wrong := [each for each in given or () if each.find("=") < 1]:
        raise InvalidArgument(f"--label {wrong[0]}: give KEY=VALUE.")
    return unique_pairs("--label", (each.partition("=")[::2] for each in given)) if given else None


def parse_ttl(given: str | None, option: str = "--ttl") -> float | None:
    seconds = math.inf if given is None else parse_duration(option, given)
    return None if seconds == math.inf else seconds


def _arguments(
    box_flags: BoxFlags, content: ContentFlags, config: Config | None
) -> tuple[dict[str, Any], list[Push]]:
    """The arguments of `Sandbox.create`, and apart from them the pushes."""
    arguments = box_flags.create_arguments(config) | {"snapshot": content.snapshot}
    pushes = [_with_flags(push, content) for push in make_pushes(arguments.pop("push", None))]
    if not pushes and (content.include or content.exclude or content.delete or content.prune):
        raise InvalidArgument("--include, --exclude, --delete and --prune are for a push. Add --push DIR.")
    if "setup" in arguments and any(push.delete for push in pushes):
        raise InvalidArgument("--delete would remove what --setup makes. Leave one of them out.")
    if "never" in content.pull:
        raise InvalidArgument(
            "--pull never: an image is fetched once. To use no registry, give a path: --image ./app.tar. "
            "For a file of that name, use --pull ./never."
        )
    if "always" in content.pull:
        if "image" not in arguments:
            raise InvalidArgument(
                "--pull always fetches --image again. For a file of that name, use ./always."
            )
        arguments["options"] = {"pull": True}
    if "image" in arguments:
        from .build_progress import show_builds

        show_builds()
    return arguments, pushes


def _with_flags(push: Push, content: ContentFlags) -> Push:
    return dataclasses.replace(
        push,
        include=(*push.include, *content.include),
        exclude=(*push.exclude, *content.exclude),
        delete=push.delete or (content.delete and os.path.isdir(push.local)),
        prune=push.prune or (content.prune and os.path.isdir(push.local)),
        overwrite=push.overwrite or content.overwrite,
    )
