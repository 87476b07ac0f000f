"""`sandlot review`, which is also how `sandlot claude` ends."""

import pytest

from sandlot import Sandbox
from support import git_repositories
from support.command_line import SANDLOT, Terminal, sandlot
from support.git_repositories import sh


@pytest.fixture
def project(tmp_path, git_home):
    return git_repositories.make(tmp_path / "project")


@pytest.fixture
def box(project, sandlot_create):
    return sandlot_create(push={"local": project, "git": True})


def answer(box, *lines):
    with Terminal(SANDLOT, "review", box.id) as terminal:
        for line in lines:
            terminal.expect("[l]: ")
            terminal.type(line)
        assert terminal.wait() == 0
    return terminal.screen.decode()


def test_a_branch_has_what_was_not_committed_and_never_takes_a_name(box, project):
    sh(project, "git branch sandlot")
    box.run(r"echo 1 > one; git add .; git commit -qm $'Add \e[2J one'; echo 2 > two").check()
    shown = answer(box, "branch\r")
    assert "\x1b[2J" not in shown
    assert sh(project, "git diff --name-only main sandlot-add-2j-one-2; git status --short") == "one\ntwo\n"
    assert b"Make a branch" not in sandlot("review", box.id).stderr


def test_the_users_own_uncommitted_changes_are_not_the_boxs_work(project, sandlot_create):
    sh(project, "echo mine >> a.txt; echo new > new")
    box = sandlot_create(push={"local": project, "git": True})
    assert "has no new work" in answer(box)


def test_it_says_how_to_merge_a_branch_that_has_the_users_uncommitted_changes(project, sandlot_create):
    sh(project, "echo mine > mine")
    box = sandlot_create(push={"local": project, "git": True})
    box.run("echo theirs > theirs").check()
    assert "already: 'mine'. If you have not committed that, run `git stash -u`" in answer(box, "b\r")
    assert sh(project, "git stash -qu; git merge -q sandlot/work; cat mine theirs") == "mine\ntheirs\n"


def test_after_a_conflict_it_asks_again(box, project):
    box.run("echo theirs > a.txt").check()
    sh(project, "echo mine > a.txt")
    assert "git merge sandlot/work" in answer(box, "a\r", "b\r")
    assert sh(project, "cat a.txt; git show sandlot/work:a.txt") == "mine\ntheirs\n"


def test_only_a_whole_line_typed_after_the_question_is_an_answer(box, project):
    box.run("echo theirs > a.txt").check()
    with Terminal(SANDLOT, "review", box.id) as terminal:
        terminal.type("a\r")
        terminal.expect("[l]: ")
        # What a terminal types when a program asks for its title.
        terminal.type("\x1b]la\x1b\\\r")
        terminal.expect("[l]: ")
        terminal.type("\x04")
        assert terminal.wait() == 0
    assert sh(project, "git branch; git status --short") == "* main\n"


def test_commits_on_another_branch_are_named(box):
    box.run("git switch -qc side; echo 1 > one; git add .; git commit -qm One; git switch -q main").check()
    assert "Other commits are on 'side'" in answer(box)


def test_a_box_with_no_history_can_only_be_applied(project):
    with Sandbox.create(push=project) as box:
        box.run("echo theirs > a.txt").check()
        assert "Choose a, d or l" in answer(box, "a\r")
    assert (project / "a.txt").read_text() == "theirs\n"
