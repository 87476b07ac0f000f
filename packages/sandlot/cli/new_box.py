"""What `run`, `create` and `shell` share: making a box from their flags."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..api.sandbox import Sandbox
from ..base.errors import InvalidArgument
from ..config.box_flags import BoxFlags
from ..config.create_flags import FileFlags
from ..config.flags import flag
from ..config.settings import Config
from ..project.pushes import Push, check_sources, make_pushes
from ..transfer.paths import quoted
from ..transfer.report import TransferReport
from .console import echo, echo_json, echo_paths, echo_stderr


@dataclass(frozen=True, kw_only=True)
class ContentFlags(FileFlags):
    """`FileFlags`, and those that say what is printed about the files."""

    dry_run: bool = flag(None, "Show what --push would send, and run nothing.")
    json: bool = flag(None, "Print the id and what was copied, as JSON. Other output goes to stderr.")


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


def _arguments(
    box_flags: BoxFlags, content: ContentFlags, config: Config | None
) -> tuple[dict[str, Any], Sequence[Push]]:
    """The arguments of `Sandbox.create`, and apart from them the pushes."""
    arguments = content.create_arguments(box_flags, config)
    pushes = make_pushes(arguments.pop("push"))
    if "image" in arguments:
        from .build_progress import show_builds

        show_builds()
    return arguments, pushes
