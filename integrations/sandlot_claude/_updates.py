"""Brings a project's box up to date with the host, without disturbing the work in it."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from sandlot import AsyncSandbox, Conflict, Unsupported, internal

# An overwriting push gives the box's last commit a branch, which would be offered as work from then on.
_SET_ASIDE = 'git update-ref "refs/sandlot/$0" "refs/heads/$0" && git branch -qD "$0"'


class Update(NamedTuple):
    """What to say about a box that is not up to date."""

    for_user: str = ""
    for_claude: str = ""
    on_old_branch: bool = False


async def update(box: AsyncSandbox, push: Mapping[str, Any], *, switched: bool) -> Update:
    """Push what the host has changed and deleted, as far as that fits with what the box has done.

    `switched` says that the host is on another branch now. A plain push would mix the two branches' files.
    """
    if switched:
        return await _switch(box, push)
    try:
        report = await box.push(**push, prune=True)
    except Conflict as error:
        clash = str(error).partition(" changed both")[0]
        behind = Update(
            f"Both you and Claude have changed {clash}, so the box goes on without your latest changes. "
            "To send them, commit them first, or apply Claude's work. For another box, add --new.",
        )
    else:
        if ".git/HEAD" not in report.refused:
            return Update()
        behind = Update(
            "You and Claude both have commits. Claude is told to merge yours. For another box, use --new.",
            "The user has new commits, which are not in your branch yet. Before other work, "
            "run `git merge host` and resolve any conflicts, unless `git log ..host` is empty.",
        )
    if await box.diff("."):
        return behind
    # All of its changes have been applied, so the host's files are the later ones.
    return await _replace(box, push)


async def _switch(box: AsyncSandbox, push: Mapping[str, Any]) -> Update:
    """Put the box on the host's new branch, unless it has work that the host lacks."""
    stays = Update(
        "You have switched branch, but the box has work that you don't have, so it goes on where it was. "
        f"To have it follow you, first run `sandlot review {box.name}`. For another box, add --new.",
        on_old_branch=True,
    )
    if changes := await box.diff("."):
        try:
            history = await box.fetch(remote=".", dry_run=True)
            if history.uncommitted:
                history = await box.fetch(remote=".", uncommitted=True, dry_run=True)
        except Unsupported:
            return stays
        if history.commits or {*changes.added, *changes.modified, *changes.deleted} - {*history.changed}:
            return stays
        with internal("remove files that are on a branch of the host's"):
            (await box.run("xargs -0 rm -f --", stdin=b"\0".join(map(os.fsencode, changes.added)))).check()
    return await _replace(box, push)


async def _replace(box: AsyncSandbox, push: Mapping[str, Any]) -> Update:
    """Give the host's files and history to a box whose changes are all on the host."""
    with internal("set aside commits whose changes have come home"):
        head = (await box.run("git rev-parse HEAD", timeout=60)).stdout[:10]
        await box.push(**push, prune=True, overwrite=True)
        moved = await box.run(["sh", "-c", _SET_ASIDE, f"saved-{head}"], timeout=60)
    if moved.exit_code or not head.isalnum():
        return Update()
    # Rewriting the history, or committing the user's changes, is work that changes no file.
    return Update(
        "You have all of Claude's changes, so the box now follows your repository. If you want its commits "
        f"too: sandlot fetch {box.name} --ref {head} --branch NAME"
    )
