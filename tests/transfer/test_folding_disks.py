"""Transfers to a real mount that ignores letter case or Unicode form."""

import os
import random

import pytest

from sandlot import Conflict
from support import folding_disk, trees
from support.command_line import output
from support.programs import unavailable

pytestmark = pytest.mark.slow

NFC, NFD = "caf\u00e9", "cafe\u0301"
FILES = {"Utils/a.py": "a\n", "Utils/Deep/b.py": "b\n", "Notes": "n\n", NFC: "c\n", ".gitignore": "*.log\n"}


@pytest.fixture
def disk(request, tmp_path):
    if os.geteuid() != 0 or not os.path.exists("/dev/fuse"):
        unavailable("needs root and /dev/fuse, to mount a file system")
    with folding_disk.mounted(getattr(request, "param", "apfs"), tmp_path) as point:
        yield point


@pytest.fixture
def home(disk):
    return trees.write(disk / "home", FILES)


@pytest.fixture
def box(box, home):
    box.push(home)
    return box


def in_box(box, tmp_path):
    box.pull(".", tmp_path / "copy")
    return trees.read(tmp_path / "copy")


def test_the_disk_ignores_case_and_form(home):
    assert [(home / name).read_text() for name in ("UTILS/A.PY", NFD)] == ["a\n", "c\n"]
    assert trees.contents(home) == FILES


@pytest.mark.parametrize(
    "script",
    [
        "mv Utils utils",
        "mv Notes NOTES",
        f"mv {NFC} {NFD}",
        "mv Utils utils; mv utils/Deep utils/deep; mv utils/a.py utils/A.py; echo more >> utils/A.py",
        "rm Notes; mkdir notes; echo x > notes/x",
        "rm -r Utils; echo x > utils",
    ],
)
def test_a_change_of_spelling_is_a_rename_that_can_be_undone(box, home, tmp_path, script):
    before = trees.read(home)
    box.run(script).check()
    report = box.diff().apply()
    assert trees.read(home) == in_box(box, tmp_path)
    assert not box.diff()
    assert box.push(home).copied == []
    report.undo()
    assert trees.read(home) == before
    box.diff().apply()
    assert trees.read(home) == in_box(box, tmp_path)


def test_the_users_ignored_files_go_with_a_renamed_folder(box, home):
    before = trees.read(trees.write(home, {"Utils/Deep/mine.log": "mine"}))
    box.run("mv Utils utils; mv utils/Deep utils/deep").check()
    report = box.diff().apply()
    moved = {name for name in trees.contents(home) if "/" in name}
    assert moved == {"utils/a.py", "utils/deep/b.py", "utils/deep/mine.log"}
    report.undo()
    assert trees.read(home) == before


@pytest.mark.parametrize(
    "script",
    [
        "echo 1 > a.txt; echo 2 > A.txt",
        "echo 1 > \u00e5; echo 2 > a\u030a",
        "mkdir -p new/d new/D; touch new/d/one new/D/other",
        "cp Notes notes",
        f"echo other > {NFD}",
        "mkdir utils; touch utils/new",
        "cp Notes notes; echo edited > Notes",
        "mv Notes notes; cp notes NOTES",
    ],
)
def test_two_spellings_of_a_name_are_a_conflict_before_any_write(box, disk, home, script):
    box.run(f"echo 0 > 0; {script}").check()
    before = trees.read(disk)
    with pytest.raises(Conflict, match="are one name"):
        box.diff().apply()
    for place in (home, disk / "not/there"):
        for options in ({}, {"overwrite": True}, {"dry_run": True}):
            with pytest.raises(Conflict, match="are one name"):
                box.pull(".", place, **options)
    assert trees.read(disk) == before


def test_half_of_a_rename_is_a_conflict(box, home):
    box.run("mv Utils utils").check()
    with pytest.raises(Conflict, match="'Utils' and 'utils' are one name"):
        box.diff().apply("utils")
    assert trees.contents(home) == FILES


def test_a_file_that_the_user_respelled_is_not_deleted(box, home):
    (home / "Notes").rename(home / "between").rename(home / "notes")
    box.run("rm Notes").check()
    assert box.diff().apply().deleted == []
    assert (home / "notes").read_text() == "n\n"


def test_a_pull_over_another_spelling_needs_overwrite_and_can_be_undone(box, home):
    box.run("mkdir -p out/utils; echo box > out/utils/A.PY; echo new > out/utils/new").check()
    with pytest.raises(Conflict, match="overwrite=True"):
        box.pull("out", home)
    report = box.pull("out", home, overwrite=True)
    assert trees.contents(home) == FILES | {"Utils/a.py": "box\n", "Utils/new": "new\n"}
    report.undo()
    assert trees.contents(home) == FILES


def test_the_undo_command_finds_a_folder_that_was_given_in_another_spelling(box, disk, home):
    box.pull("Notes", disk / "HOME/copy")
    output("undo", home)
    assert trees.contents(home) == FILES


@pytest.mark.parametrize("disk", ["apfs-case-sensitive"], indirect=True)
def test_only_what_the_disk_ignores_is_a_conflict(box, home):
    box.run("echo 1 > a; echo 2 > A; cp Notes notes").check()
    assert box.diff().apply().copied == ["A", "a", "notes"]
    box.run(f"touch {NFD}").check()
    with pytest.raises(Conflict, match="are one name"):
        box.diff().apply()


@pytest.mark.parametrize("disk", ["hfs+"], indirect=True)
def test_a_name_that_the_disk_decomposed_can_be_changed_and_undone(box, home):
    before = trees.read(home)
    box.run("mkdir \u00e5; echo 1 > \u00e5/\u00f6").check()
    first = box.diff().apply()
    box.run("echo 2 > \u00e5/\u00f6; echo 3 > \u00e5/new").check()
    second = box.diff().apply()
    assert trees.contents(home / "a\u030a") == {"o\u0308": "2\n", "new": "3\n"}
    second.undo()
    first.undo()
    assert trees.read(home) == before


def random_files(chance):
    """Up to five files, none of which is in another."""
    files = {}
    for _ in range(chance.randrange(1, 6)):
        path = "/".join(chance.choices(["a", "A", "b", NFC, NFD], k=chance.randrange(1, 4)))
        if not any(f"{path}/".startswith(f"{other}/") or other.startswith(f"{path}/") for other in files):
            files[path] = chance.choice("12")
    return files


def fits(files):
    paths = {"/".join(path.split("/")[:depth]) for path in files for depth in (1, 2, 3)}
    return len({path.lower().replace(NFD, NFC) for path in paths}) == len(paths)


def test_any_tree_arrives_exactly_and_is_undone_unless_the_disk_cant_hold_it(box, disk):
    chance = random.Random(0)
    for number in range(25):
        old = next(filter(fits, iter(lambda: random_files(chance), None)))
        new, home = random_files(chance), trees.write(disk / str(number), old)
        before = trees.read(home)
        box.push(home, home.name)
        writes = (f"mkdir -p ./{os.path.dirname(path)}; printf {text} > {path}" for path, text in new.items())
        box.run(f"cd {home.name}; rm -r ./*; {'; '.join(writes)}").check()
        changes = box.diff(home.name)
        if fits(new):
            report = changes.apply()
            assert trees.contents(home) == new, old
            report.undo()
        else:
            with pytest.raises(Conflict, match="are one name"):
                changes.apply()
        assert trees.read(home) == before, new


def test_no_spelling_gets_past_the_guards(box, home, monkeypatch):
    trees.write(home, {".git/hooks/": "", "sub/exit": "-> ../.."})
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "r\u00e9glages"))
    box.run(
        "mkdir out; cd out; mkdir -p .GIT/hooks .V\u017fCode RE\u0301GLAGES/Sandlot;"
        "touch .GIT/hooks/pre-commit .V\u017fCode/tasks.json RE\u0301GLAGES/Sandlot/sandlot.toml;"
        "ln -s sub alias; ln -s ALIAS/exit chain; ln -s .Git/hooks hooks"
    ).check()
    report = box.pull("out", home, overwrite=True)
    assert (report.copied, report.flagged) == (["alias"], [".V\u017fCode/tasks.json"])
    assert set(report.refused) == {".GIT", "RE\u0301GLAGES/Sandlot", "chain", "hooks"}
    assert not os.listdir(home / ".git/hooks")
