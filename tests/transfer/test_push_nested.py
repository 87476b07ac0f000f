"""Folders that are pushed into one another: the box's work is in exactly one diff, and a push's in none."""

import pytest

from sandlot import Conflict
from support import trees


@pytest.fixture
def project(tmp_path):
    return trees.write(tmp_path / "project", {"main": "", "data/x": "sample\n", "data/y": "sample\n"})


def lists(changes):
    return changes.added, changes.modified, changes.deleted


def test_an_outer_push_over_a_folder_from_elsewhere_is_no_change_there(box, project, tmp_path):
    box.push(trees.write(tmp_path / "real", {"x": "real\n"}), "data")
    box.push(project)
    assert not box.diff("data") and not box.diff(".")


def test_an_outer_push_moves_the_baseline_of_its_own_part(box, project):
    box.push(project)
    box.push(project / "data", "data")
    assert box.push(trees.write(project, {"data/x": "new\n", "data/z": ""})).copied == ["data/x", "data/z"]
    assert not box.diff("data") and not box.diff(".")
    box.run("echo box > data/x").check()
    assert box.diff("data").apply().copied == ["x"]
    assert box.push(trees.write(project, {"data/x": "newer\n"})).copied == ["data/x"]


@pytest.mark.parametrize("work_first", [True, False])
def test_a_folder_from_elsewhere_leaves_the_outer_ones_files_to_it(box, project, tmp_path, work_first):
    work = "echo box > data/x; rm data/y"
    box.push(project)
    box.run(f"touch data/early; {work * work_first}").check()
    box.push(trees.write(tmp_path / "other", {"o": ""}), "data")
    box.run(f"touch data/late; echo box > data/o; {work * (not work_first)}").check()
    assert lists(box.diff(".")) == (["data/early"], ["data/x"], ["data/y"])
    assert lists(box.diff("data")) == (["late"], ["o"], [])


def test_a_part_that_is_pushed_by_itself_takes_the_boxs_work_along(box, project):
    box.push(project)
    box.run("echo box > data/x; rm data/y; touch data/new").check()
    assert box.push(project / "data", "data").kept == ["x", "y"]
    assert lists(box.diff("data")) == (["new"], ["x"], ["y"]) and not box.diff(".")


@pytest.mark.parametrize("files", [{}, {"gone": ""}])
def test_a_push_never_replaces_work_in_a_folder_that_holds_nothing_pushed(box, tmp_path, files):
    home = trees.write(tmp_path / "home", files)
    box.push(home)
    box.run("rm -f gone; echo box > main").check()
    with pytest.raises(Conflict, match="'main'"):
        box.push(trees.write(home, {"main": "host\n"}))
    assert box.files.read_text("main") == "box\n"
