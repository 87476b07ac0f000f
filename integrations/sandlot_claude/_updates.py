"""Brings a project's box up to date with the host, without disturbing the work in it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sandlot import AsyncSandbox, Conflict, internal

# An overwriting push gives the box's commits a branch, which would be offered as work from then on.
_SET_ASIDE = """
for branch in $(git for-each-ref --format='%(refname:short)' 'refs/heads/saved-??????????'); do
    git update-ref "refs/sandlot/$branch" "refs/heads/$branch" && git branch -qD "$branch"
done
"""


class Update(NamedTuple):
    """What to say about a box that is not up to date."""

    for_user: str = ""
    for_claude: str = ""


async def update(box: AsyncSandbox, push: Mapping[str, Any]) -> Update:
    """Push what the host has changed and deleted, as far as that fits with what the box has done."""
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
    await box.push(**push, prune=True, overwrite=True)
    with internal("set aside commits that were applied"):
        await box.run(_SET_ASIDE, timeout=60)
    return Update()
