"""What a model is told of a transfer."""

import shlex
from collections.abc import Collection, Mapping

from sandlot import TransferReport
from sandlot.tools import ToolResult

_MAX_NAMED = 50


def one_line(path: str) -> str:
    return path if path.isprintable() else ascii(path)[1:-1]


def abbreviate(paths: Collection[str]) -> list[str]:
    named = [one_line(path)[:100] for path in list(paths)[:_MAX_NAMED]]
    return named + [f"and {len(paths) - _MAX_NAMED} more"] * (len(paths) > _MAX_NAMED)


def describe_transfer(
    report: TransferReport, places: Mapping[str, str], where: str, notes: list[str]
) -> ToolResult:
    lists = {
        "copied": report.copied,
        "deleted": report.deleted,
        "kept_as_the_sandbox_has_them": report.kept,
        "left_out_by_ignore_rules": report.ignored,
        "left_out_as_secrets": report.secrets,
        "refused": [
            *(f"{path}: programs on the host run it unprompted" for path in report.flagged),
            *(f"{path}: {why}" for path, why in report.refused.items()),
        ],
    }
    named = {name: abbreviate(paths) for name, paths in lists.items() if paths}
    lines = [f"{name.replace('_', ' ').capitalize()}: {', '.join(paths)}" for name, paths in named.items()]
    lines += notes
    data = {
        **places,
        "count": len(report.copied),
        "size": report.size,
        "unchanged": report.unchanged,
        **named,
    }
    if notes:
        data["notes"] = notes
    if report.undo_id and report.local:
        data["undo"] = command = shlex.join(["sandlot", "undo", report.local])
        lines.append(f"The user can take it back: {command}")
    return ToolResult(text="\n".join([str(report).partition("\n")[0] + f" {where}", *lines]), data=data)
