"""`sandlot cp`: push and pull, with the arguments of `docker cp` and its rules for the destination."""

import dataclasses
import errno
import functools
import os
import posixpath
from collections.abc import Callable
from typing import Annotated, Any

import typer

from ..api.sandbox import Sandbox
from ..base.errors import Conflict
from ..transfer.paths import quoted
from ..transfer.report import TransferReport
from ..transfer.transfers import MAX_FILES
from .arguments import Json
from .console import UsageError, echo, echo_json, echo_paths, echo_stderr, undo_hint
from .run import attach
from .transfer import _MAX_SIZE, _DryRun, _Exclude, _MaxFiles, _MaxSize


def cp(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A local path, or BOX:PATH.")],
    target: Annotated[str, typer.Argument(metavar="TARGET", help="BOX:PATH, or a local path.")],
    include: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Copy these even if they would be left out. '*' means all."),
    ] = None,
    exclude: _Exclude = None,
    git: Annotated[bool, typer.Option("--git", help="Also send the git history into the box.")] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace your own files, or files that the box has edited.")
    ] = False,
    max_size: _MaxSize = _MAX_SIZE,
    max_files: _MaxFiles = MAX_FILES,
    dry_run: _DryRun = False,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print only what was left out.")] = False,
    follow_link: Annotated[
        bool,
        typer.Option(
            "--follow-link", "-L", hidden=True, help="For those used to Docker. It changes nothing."
        ),
    ] = False,
    as_json: Json = False,
) -> None:
    """Copy a file or a folder into or out of a box, as `docker cp` does.

    If TARGET is a folder that exists, SOURCE goes inside it. To copy a folder's contents, end SOURCE in "/.".
    A relative path in the box starts at its working folder.
    """
    if "-" in (source, target):
        raise UsageError("cp does not stream archives. Use tar: sandlot exec BOX -- tar -c DIR, or tar -x.")
    (from_box, source), (to_box, target) = _split(source), _split(target)
    if from_box and to_box:
        raise UsageError(
            "cp does not copy between boxes. Copy to this machine first. A local path starts with ./"
        )
    if not (from_box or to_box):
        raise UsageError("One path must be in a box, as in: sandlot cp notes.txt BOX:/tmp.")
    if git and from_box:
        raise UsageError("--git sends history into a box. To get commits back, use `sandlot fetch`.")
    options: dict[str, Any] = {"include": include or (), "exclude": exclude or ()}
    options |= {"overwrite": overwrite, "dry_run": dry_run, "progress": not quiet}
    with attach(from_box or to_box) as box:
        if from_box:
            report = _copy_out(box, source, target, max_size=max_size, max_files=max_files, **options)
        else:
            report = _copy_in(box, source, target, git=git, **options)
    if as_json:
        echo_json(dataclasses.asdict(report))
    else:
        _print(report, quiet=quiet)
    if report.kept:
        raise Conflict(
            f"The box has changed {quoted(report.kept)}, which was not replaced. Pass --overwrite."
        )


def _split(given: str) -> tuple[str, str]:
    """The box and the path in `BOX:PATH`. The box is empty for a local path."""
    box, colon, path = given.partition(":")
    if not given:
        raise UsageError('A path is empty. Use "." for the current folder.')
    if not (box and colon) or given.startswith(("/", "./", "../", "~")):
        return "", os.path.expanduser(given)
    return box, path or "."


def _copy_in(box: Sandbox, source: str, target: str, **options: Any) -> TransferReport:
    os.stat(source)
    remote = posixpath.join(box.workdir, target)
    name = os.path.basename(os.path.abspath(source))
    is_folder = os.path.isdir(source)
    remote = _destination(source, name, is_folder, remote, functools.partial(_kind_in_box, box))
    return box.push(source, remote, **options)


def _copy_out(box: Sandbox, source: str, target: str, **options: Any) -> TransferReport:
    remote = posixpath.join(box.workdir, source)
    is_folder = box.files.stat(remote).is_dir
    name = posixpath.basename(posixpath.normpath(remote))
    return box.pull(remote, _destination(source, name, is_folder, target, _kind_on_host), **options)


def _destination(
    source: str, name: str, is_folder: bool, target: str, kind_of: Callable[[str], str | None]
) -> str:
    """The path that the source, whose last part is `name`, is to have. It raises where Docker would."""
    bare = target.rstrip("/") or "/"
    if kind_of(bare) == "folder":
        only_contents = is_folder and posixpath.basename(source.rstrip("/")) == "."
        bare = bare if only_contents else posixpath.join(bare, name)
    elif target.endswith("/") and not is_folder:
        raise NotADirectoryError(errno.ENOTDIR, "There is no such folder", target)
    elif kind_of(parent := posixpath.dirname(bare) or ".") != "folder":
        raise NotADirectoryError(errno.ENOTDIR, "There is no such folder", parent)
    found = kind_of(bare)
    if is_folder and found == "file":
        raise NotADirectoryError(errno.ENOTDIR, "A folder can't replace this file", bare)
    if not is_folder and found == "folder":
        raise IsADirectoryError(errno.EISDIR, "A file can't replace this folder", bare)
    return bare


def _kind_on_host(path: str) -> str | None:
    return "folder" if os.path.isdir(path) else "file" if os.path.exists(path) else None


def _kind_in_box(box: Sandbox, path: str) -> str | None:
    try:
        return "folder" if box.files.stat(path).is_dir else "file"
    except (FileNotFoundError, NotADirectoryError):
        return None


def _print(report: TransferReport, *, quiet: bool) -> None:
    summary, *omissions = str(dataclasses.replace(report, kept=[])).split("\n")
    if report.dry_run:
        echo_paths(copy=report.copied)
    if not quiet:
        echo(f"{summary}{undo_hint(report)}")
    if ignored := [path for path in report.ignored if path.rstrip("/").rpartition("/")[2] != ".git"]:
        omissions.append(f"Left out, since ignore rules or --exclude match them: {quoted(ignored)}")
    if ignored or report.secrets:
        omissions.append("To copy those too, add --include PATTERN, or --include '*' for all.")
    if histories := set(report.ignored) - set(ignored):
        omissions.append(f"Left out without --git: {quoted(histories)}")
    if report.flagged:
        omissions.append("To write those too, add --include PATH for each.")
    for line in omissions:
        echo_stderr(f"sandlot: {line}")
