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


def test_no_command_fetches_from_a_copy_what_fails_the_checks(box, root, monkeypatch):
    monkeypatch.setattr(BubblewrapProvider, "billed", True)
    tree = "$(printf '100644 blob %s\\t.GIT\\n' $(git rev-parse HEAD:a.txt) | git mktree)"
    bad = box.run(f"git branch side $(git commit-tree -p HEAD -m Bad {tree}); git rev-parse side").stdout
    box.run(COMMIT).check()
    saved = save_unapplied(box)
    follow(saved, root)
    assert sh(root, "git log --format=%s --branches --not HEAD") == "Mine\n"
    assert "missing" in sh(root, f"echo {bad.strip()} | git cat-file --batch-check")
    (unchecked,) = saved.folder.glob("*-unchecked.bundle")
    assert saved.left[-1].endswith(f"{unchecked.name!r}: the commits on 'side'")
    assert bad.strip() in sh(root, f"git bundle list-heads {unchecked}")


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
