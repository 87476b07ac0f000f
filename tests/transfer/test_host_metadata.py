"""The times, owners and attributes of the files that apply, pull and undo write."""

import os
import subprocess

import pytest

from support import trees

MAKEFILE = "out: src\n\tcp src out\n"
for_root = pytest.mark.skipif(os.geteuid() != 0, reason="Only root can give a file to another user")


@pytest.fixture(params=["apply", "pull"])
def bring(request, box):
    if request.param == "apply":
        return lambda home: box.diff().apply()
    return lambda home: box.pull(".", home, overwrite=True)


def make(home):
    subprocess.run(["make", "-s"], cwd=home, check=True)
    return (home / "out").read_text()


def owners(home):
    return {name: ((home / name).lstat().st_uid, (home / name).lstat().st_gid) for name in trees.read(home)}


@pytest.mark.needs("make")
def test_make_rebuilds_from_what_was_replaced_and_from_what_was_put_back(box, bring, tmp_path):
    home = trees.write(tmp_path / "home", {"Makefile": MAKEFILE, "src": "old\n"})
    box.push(home)
    box.run("echo new > src").check()
    assert make(home) == "old\n"
    report = bring(home)
    assert make(home) == "new\n"
    report.undo()
    assert make(home) == "old\n"


@pytest.mark.needs("make")
@pytest.mark.parametrize("there", [(), ("src",), ("out",), ("src", "out")])
@pytest.mark.parametrize(("older", "built"), [("out", "new\n"), ("src", "the box's\n")])
def test_make_finds_stale_just_what_was_stale_in_the_box(box, bring, tmp_path, there, older, built):
    home = trees.write(tmp_path / "home", {"Makefile": MAKEFILE, **dict.fromkeys(there, "old\n")})
    box.push(home)
    box.run(
        f'echo new > src; echo "the box\'s" > out; touch -d @2000 src out; touch -d @1000 {older}'
    ).check()
    bring(home)
    assert make(home) == built


@for_root
def test_what_root_writes_in_another_users_folder_is_theirs(box, bring, tmp_path):
    home = trees.write(tmp_path / "home", {"a": "1", "gone/b": "1", "l": "-> a", "roots": "1"})
    os.chown(home, 1000, 1000)
    for name in ("a", "gone", "gone/b", "l"):
        os.lchown(home / name, 1000, 33)
    before = owners(home)
    box.push(home)
    box.run(
        "rm -r gone; mkdir -p new/deep; echo 2 | tee a roots new/deep/c; ln -sf roots l; ln -s a m"
    ).check()
    report = bring(home)
    added = dict.fromkeys(["new", "new/deep", "new/deep/c", "m"], (1000, 1000))
    assert {"gone": (1000, 33), "gone/b": (1000, 33)} | owners(home) == before | added
    report.undo()
    assert owners(home) == before


@for_root
def test_a_folder_that_root_pulls_into_is_made_for_the_owner_of_the_one_above(box, tmp_path):
    home = trees.write(tmp_path / "home", {})
    os.chown(home, 1000, 33)
    box.files.write("f", "")
    box.pull("f", home / "made/deep/f")
    assert owners(home) == dict.fromkeys(["made", "made/deep", "made/deep/f"], (1000, 33))


def test_a_new_folder_in_a_shared_one_is_shared_too(box, bring, tmp_path):
    home = trees.write(tmp_path / "home", {"a": ""})
    home.chmod(0o2775)
    box.push(home)
    box.run("mkdir -m 775 new").check()
    bring(home)
    assert (home / "new").stat().st_mode & 0o7777 == 0o2775


def test_extended_attributes_stay_and_only_an_undo_brings_back_the_setuid_bit(box, bring, tmp_path):
    home = trees.write(tmp_path / "home", {"tool": "1"})
    (home / "tool").chmod(0o4755)
    os.setxattr(home / "tool", "user.tag", b"red")
    box.push(home)
    box.run("echo 2 > tool").check()
    report = bring(home)
    assert (os.getxattr(home / "tool", "user.tag"), (home / "tool").stat().st_mode & 0o7777) == (
        b"red",
        0o755,
    )
    report.undo()
    assert (os.getxattr(home / "tool", "user.tag"), (home / "tool").stat().st_mode & 0o7777) == (
        b"red",
        0o4755,
    )
