"""How sandlot's objects look in a notebook. The templates escape everything."""

import functools
import itertools
import re
from typing import Any

import jinja2
from IPython.core.interactiveshell import InteractiveShell

from sandlot import AsyncSandbox, Cell, Changes, Display, Result, Sandbox, Snapshot, TransferReport, printable

from . import _advice, _sanitize

_MAX_TEXT = 20_000
_MAX_PATCH_LINES = 1000
_MAX_PATHS = 100
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def _excerpt(text: str) -> str:
    if (excess := len(text) - _MAX_TEXT) > 0:
        text = (
            f"{text[: _MAX_TEXT // 2]}\n[... {excess:,} characters left out ...]\n{text[-_MAX_TEXT // 2 :]}"
        )
    return printable(text).rstrip("\n")


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "views"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    templates.filters |= {
        "excerpt": _excerpt,
        "uncoloured": functools.partial(_COLOUR.sub, ""),
        "for_api": _advice.for_api,
        "safely": _sanitize.as_html,
    }
    return templates


def _render(name: str, **values: object) -> str:
    return _templates().get_template(f"{name}.html").render(values)


def _box(box: Sandbox | AsyncSandbox) -> str:
    return _render("box", box=box, info=None if box.closed else box.info)


def _changes(changes: Changes) -> str:
    kinds = {"added": changes.added, "modified": changes.modified, "deleted": changes.deleted}
    notes = dict.fromkeys(changes.flagged, "tools run it unprompted, so it is applied only if named")
    paths = [(kind, path, notes.get(path, "")) for kind, paths in kinds.items() for path in paths]
    paths += [("refused", path, why) for path, why in changes.refused.items()]
    caches, why = set(changes.caches), "left out by ignore rules, but pull fetches it"
    paths += [("ignored", path, why) for path in changes.ignored if path not in caches]
    lines = (line for piece in changes.iter_patch(binary=False) for line in piece.split(b"\n")[:-1])
    shown = [line.decode(errors="replace") for line in itertools.islice(lines, _MAX_PATCH_LINES)]
    return _render(
        "changes",
        counts={kind: len(paths) for kind, paths in kinds.items() if paths},
        paths=paths[:_MAX_PATHS],
        more_paths=len(paths) - _MAX_PATHS,
        lines=shown,
        more_lines=sum(1 for _ in lines),
    )


def _report(report: TransferReport) -> str:
    hint = "\nTo take it back, call this report's undo(), or run `!sandlot undo`."
    return f"{report}{hint if report.undo_id else ''}"


_HTML: dict[type, Any] = {
    Sandbox: _box,
    AsyncSandbox: _box,
    Result: lambda result: _render("result", result=result),
    Cell: lambda cell: _render("cell", cell=cell),
    Changes: _changes,
    Display: lambda display: str(_sanitize.as_html(display)),
}
_TEXT: dict[type, Any] = {
    TransferReport: lambda report, printer, _: printer.text(_report(report)),
    Snapshot: lambda snapshot, printer, _: printer.text(f"<Snapshot {snapshot.name or snapshot.id}>"),
}


def register(shell: InteractiveShell, *, remove: bool = False) -> None:
    formatters: Any = shell.display_formatter
    for mime, views in (("text/html", _HTML), ("text/plain", _TEXT)):
        for kind, view in views.items():
            if remove:
                formatters.formatters[mime].pop(kind, None)
            else:
                formatters.formatters[mime].for_type(kind, view)
