"""Commits that were not fetched are work, which a temporary box does not lose silently."""

import os
import re

import pytest

from sandlot import save_unapplied
from sandlot.providers.bubblewrap import BubblewrapProvider
from support.command_line import SANDLOT
from support.git_repositories import SUBMODULE, make, sh

pytestmark = pytest.mark.usefixtures("own_state", "git_home")

COMMIT = "echo mine >> a.txt; git commit -qam Mine"


@pytest.fixture
def root(box, tmp_path):
    root = make(tmp_path / "my repository", SUBMODULE)
    box.push(root, git=True)
    return root


def follow(saved, root):
    """Type each command that fetches commits into a shell."""
    for command in re.findall(r"(?m)^  Fetch (?:the commits|a branch): (.*)$", str(saved)):
        sh(root, f"PATH={os.path.dirname(SANDLOT)}:$PATH; {command}")


@pytest.mark.slow
@pytest.mark.parametrize("billed", [False, True], ids=["snapshot", "copy"])
def test_commits_are_saved_even_if_their_files_were_applied(box, root, monkeypatch, billed):
    monkeypatch.setattr(BubblewrapProvider, "billed", billed)
    box.run("git checkout -qb side; git commit -q --allow-empty -m Side; git checkout -q main").check()
    box.run(f"{COMMIT}; cd d/sub; {COMMIT}").check()
    box.diff().apply()
    saved = save_unapplied(box)
    assert saved.left == [
        "Commits that were not fetched: 'Mine'",
        "Branches that were not fetched: 'side'",
        "Commits that were not fetched, in 'd/sub': 'Mine'",
    ]
    follow(saved, root)
    new = "git log --format=%s --branches --not HEAD | sort"
    assert (sh(root, new), sh(root / "d/sub", new)) == ("Mine\nSide\n", "Mine\n")


def test_what_a_branch_has_is_home(box, root):
    assert save_unapplied(box) is None
    box.run(COMMIT).check()
    assert save_unapplied(box, has_patch=True).left == ["Commits that were not fetched: 'Mine'"]
    box.fetch("one")
    assert save_unapplied(box) is None
    box.run("echo more >> d/b.txt").check()
    assert save_unapplied(box).left == ["Changed: 'd/b.txt'"]
    box.fetch("two", uncommitted=True)
    assert save_unapplied(box) is None
    box.run("echo more >> a.txt").check()
    assert "'a.txt'" in save_unapplied(box).left[0]
