"""Shows the work in a box, and offers to make a branch of it, apply it, or leave it."""

import contextlib
import os
import re
import shlex
import sys
import textwrap

from ..api.sandbox import Sandbox
from ..base.errors import Conflict, InvalidArgument, SandlotError
from ..transfer.changes import Changes
from ..transfer.fetch.report import FetchReport
from ..transfer.paths import quoted
from .console import echo_error, echo_stderr, one_line, undo_hint, write
from .review import Review, show_patch, warn_of_omissions

_MAX_LISTED = 15
_MAX_NAME_TRIES = 50
_CHOICES = {
    "branch": "make a branch of it",
    "apply": "apply it to your files",
    "diff": "show the diff",
    "leave": "leave it in the box",
}


def offer_work(box: Sandbox, remote: str | None = None, *, prefix: str = "sandlot") -> None:
    """Show what a box has done to a pushed folder, and ask the user what to do with it.

    Without a terminal, this only prints the commands that would bring the work home.

    Args:
        box: A kept box.
        remote: The pushed folder in the box, if there are several.
        prefix: The start of a new branch's name, which goes on with a commit's subject.
    """
    changes, name = box.diff(remote), box.name or box.id
    history = _history(box, changes.remote)
    whole = history
    if history and history.uncommitted and not history.commits:
        # What is not committed may be on one of the host's branches all the same.
        whole = box.fetch(remote=changes.remote, uncommitted=True, dry_run=True)
    can_branch = bool(whole and whole.commits)
    if not (changes or can_branch or (history and history.other_refs)):
        warn_of_omissions(changes)
        echo_stderr(f"sandlot: The box {name} has no new work.")
        return
    paths = {*changes.added, *changes.modified, *changes.deleted}
    is_home = paths and whole and not (can_branch or whole.other_refs) and paths <= {*whole.changed}
    news = "has no new work: you have fetched these changes" if is_home else "has new work"
    echo_stderr(f"\nThe box {name} {news}.")
    _summarize(name, changes, history)
    choices = ["branch"] * can_branch + ["apply", "diff"] * bool(changes)
    while choices and _can_ask() and (choice := _ask([*choices, "leave"])) != "leave":
        review = Review(box, changes)
        try:
            if choice == "diff":
                review.record(in_full=True)
                show_patch(changes)
                continue
            if choice == "apply":
                # These are the changes that were just listed, whatever an earlier `sandlot diff` showed.
                report = review.apply((), unreviewed=True)
                echo_stderr(f"{report}{undo_hint(report)}")
            elif history:
                fetched = _make_branch(box, changes.remote, history, prefix)
                echo_stderr(f"{fetched}\nTo use it: git merge {fetched.branch}")
                if own := sorted({*fetched.changed} - paths):
                    echo_stderr(
                        f"It also has what your own files had already: {quoted(own)}. "
                        "If you have not committed that, run `git stash -u` first."
                    )
            return
        except (SandlotError, OSError) as error:
            echo_error(error)
    _say_how(name, choices, history, prefix)


def _history(box: Sandbox, remote: str) -> FetchReport | None:
    try:
        return box.fetch(remote=remote, dry_run=True)
    except InvalidArgument:
        # It was pushed without its history.
        return None
    except SandlotError as error:
        # The files can still be applied.
        echo_error(error)
        return None


def _summarize(name: str, changes: Changes, history: FetchReport | None) -> None:
    kinds = {"A": changes.added, "M": changes.modified, "D": changes.deleted}
    paths = sorted((path, kind) for kind, paths in kinds.items() for path in paths)
    sections = {
        "New commits": [f"{each.id[:7]} {each.subject}" for each in history.commits] if history else [],
        "Changed files": [f"{kind} {path}" for path, kind in paths],
    }
    for title, lines in sections.items():
        if lines:
            more = [f"and {len(lines) - _MAX_LISTED:,} more"] * (len(lines) > _MAX_LISTED)
            echo_stderr("\n  ".join([f"{title}:", *map(one_line, lines[:_MAX_LISTED]), *more]))
    if history and history.other_refs:
        how = f"sandlot fetch {shlex.quote(name)} --ref REF --branch NAME"
        echo_stderr(f"Other commits are on {quoted(history.other_refs)}. To fetch one: {how}")
    warn_of_omissions(changes)


def _can_ask() -> bool:
    if sys.platform == "win32" or not all(map(os.isatty, (0, 1, 2))):
        return False
    # A background job that reads the terminal is suspended.
    with contextlib.suppress(OSError):
        return os.tcgetpgrp(0) == os.getpgrp()
    return False


def _ask(choices: list[str]) -> str:
    if sys.platform == "win32":
        return "leave"
    import termios

    echo_stderr("".join(f"\n  {choice[0]}  {_CHOICES[choice]}" for choice in choices))
    while True:
        # A box can make the terminal type, by asking it questions. The answers are discarded here, and a late
        # one can't be a whole line that matches.
        termios.tcflush(0, termios.TCIFLUSH)
        write(2, f"Choose {', '.join(choice[0] for choice in choices[:-1])} or l [l]: ".encode())
        answer = os.read(0, 4096).decode(errors="replace").strip().lower() or "leave"
        for choice in choices:
            if answer in (choice, choice[0]):
                return choice


def _slug(history: FetchReport | None) -> str:
    subject = history.commits[0].subject if history and history.commits else ""
    slug = textwrap.shorten(re.sub(r"[^a-z0-9]+", " ", subject.lower()), 40, placeholder="").replace(" ", "-")
    return slug or "work"


def _make_branch(box: Sandbox, remote: str, history: FetchReport, prefix: str) -> FetchReport:
    slug = _slug(history)
    # Git can't have a branch below the name of another.
    names = [f"{prefix}/{slug}", *(f"{prefix}-{slug}-{number}" for number in range(2, _MAX_NAME_TRIES))]
    uncommitted = bool(history.uncommitted)
    for name in names:
        with contextlib.suppress(Conflict):
            box.fetch(name, remote=remote, uncommitted=uncommitted, dry_run=True)
            break
    return box.fetch(name, remote=remote, uncommitted=uncommitted)


def _say_how(name: str, choices: list[str], history: FetchReport | None, prefix: str) -> None:
    box, rest = shlex.quote(name), " --uncommitted" if history and history.uncommitted else ""
    commands = {
        "diff": f"See it:          sandlot diff {box}",
        "branch": f"Make a branch:   sandlot fetch {box} --branch {prefix}/{_slug(history)}{rest}",
        "apply": f"Apply it:        sandlot apply {box}",
    }
    lines = [command for choice, command in commands.items() if choice in choices]
    echo_stderr("\n  ".join(["It stays in the box.", *lines, f"Delete the box:  sandlot rm {box}"]))
