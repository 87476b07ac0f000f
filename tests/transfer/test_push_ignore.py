"""What a push leaves out because of git's settings, with real git as the oracle."""

import os
import subprocess

import pytest

from sandlot import InvalidArgument
from support import trees
from support.programs import unavailable

pytestmark = pytest.mark.usefixtures("git_home")


@pytest.fixture
def box(sandlot_create):
    return sandlot_create("bubblewrap")


def repository(root, files):
    trees.git(trees.write(root, files), "init", "-q")
    return root


def seen_by_git(root):
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    return sorted(subprocess.check_output(command, cwd=root, text=True).split("\0")[:-1])


@pytest.mark.parametrize("git", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {".config/git/ignore": "*.private\n"},
        {".gitconfig": "[core]\nexcludesFile = ~/mine\n", "mine": "*.private\n", ".config/git/ignore": "a\n"},
        {".gitconfig": "[include]\npath = more\n", "more": "[core]\nexcludesFile = ~/link\n"}
        | {"link": "-> mine", "mine": "*.private\r\n"},
    ],
    ids=["default", "named", "included"],
)
def test_the_global_excludes_file_holds(box, tmp_path, git_home, settings, git):
    trees.write(git_home, settings)
    files = {"a": "", "x.private": "", "d/y.private": "", "d/z.private": "", "d/.gitignore": "!z.*\n"}
    root = repository(tmp_path / "r", files | {"tracked.private": ""})
    trees.git(root, "add", "tracked.private")
    report = box.push(root, git=git)
    assert [path for path in report.copied if not path.startswith(".git/")] == seen_by_git(root)
    assert {"x.private", "d/y.private"} <= set(report.ignored)


def test_the_global_excludes_file_holds_outside_a_repository(box, tmp_path, git_home):
    trees.write(git_home, {".config/git/ignore": "notes\n"})
    assert box.push(trees.write(tmp_path / "plain", {"a": "", "notes": ""})).copied == ["a"]


@pytest.mark.parametrize("ignorecase", ["true", "false"])
def test_ignorecase_holds(box, tmp_path, ignorecase):
    root = repository(tmp_path / "r", {".gitignore": "private/\n", "Private/key": "", "d/PRIVATE/key": ""})
    trees.git(root, "config", "core.ignorecase", ignorecase)
    assert box.push(root).copied == seen_by_git(root)
    assert box.files.exists("Private") == (ignorecase == "false")
    assert box.push(root / "d", "/tmp/d").copied == seen_by_git(root / "d")


def test_a_nested_repository_has_its_own_rules(box, tmp_path):
    inner = repository(tmp_path / "r/inner", {"a": "", "b": "", "C": "", ".gitignore": "c\n"})
    trees.write(inner, {".git/info/exclude": "b\n"})
    trees.git(inner, "config", "core.ignorecase", "true")
    trees.write(tmp_path / "r", {"b": ""})
    assert box.push(tmp_path / "r").copied == ["b", "inner/.gitignore", "inner/a"]


def test_the_folder_that_a_git_file_points_to_stays_behind(box, tmp_path):
    root = trees.write(tmp_path / "r", {"a": ""})
    trees.git(root, "init", "-q", "--separate-git-dir=.bare")
    assert box.push(root).copied == ["a"]


def test_a_config_that_git_cant_read_is_named_and_nothing_of_its_folder_goes(box, tmp_path):
    inner = trees.write(repository(tmp_path / "r/inner", {"a": ""}), {".git/config": "[core"})
    with pytest.raises(InvalidArgument, match="bad config line"):
        box.push(inner)
    report = box.push(tmp_path / "r")
    assert "bad config line" in report.refused["inner"]
    assert not box.files.exists("inner")


def test_an_index_that_git_cant_read_is_named_and_the_files_go(box, tmp_path):
    report = box.push(trees.write(repository(tmp_path / "r", {"a": ""}), {".git/index": "damaged"}))
    assert report.copied == ["a"]
    assert "index file smaller than expected" in report.refused[".git/index"]


def test_a_folder_that_ignores_itself_is_left_out_whole(box, tmp_path):
    files = {
        ".pytest_cache/.gitignore": "# By pytest\n*\n",
        ".pytest_cache/v/x": "",
        "d/.venv/.gitignore": "*",
    }
    root = repository(tmp_path / "r", files | {"logs/.gitignore": "*\n!.gitignore\n", "logs/x": ""})
    report = box.push(root)
    assert report.ignored == [".git/", ".pytest_cache/", "d/.venv/", "logs/x"]
    assert box.run("find . -mindepth 1 | sort").stdout.split() == ["./d", "./logs", "./logs/.gitignore"]
    assert box.push(root, include=[".pytest_cache/v/x"]).copied == [".pytest_cache/v/x"]


@pytest.mark.parametrize("git", [False, True])
def test_root_sends_what_another_users_repository_tracks_and_runs_nothing_of_it(box, tmp_path, git):
    if os.geteuid():
        unavailable("needs root")
    files = {".gitignore": "*.log\n", ".gitattributes": "* filter=x diff=x\n", "kept.log": "", "new.log": ""}
    root = repository(tmp_path / "r", files)
    trees.git(root, "add", "-f", ".gitignore", ".gitattributes", "kept.log")
    trees.git(root, "commit", "-qm", "First")
    script = (
        trees.write(tmp_path, {"run": f"#!/bin/sh\ntouch {tmp_path}/ran\n", "roots": "roots-own\n"}) / "run"
    )
    script.chmod(0o755)
    trees.write(
        root, {f".git/hooks/{name}": f"-> {script}" for name in ("post-index-change", "post-checkout")}
    )
    trees.git(root, "config", "core.excludesFile", str(tmp_path / "roots"))
    for key in ("core.pager", "filter.x.clean", "filter.x.smudge", "diff.x.textconv", "core.fsmonitor"):
        trees.git(root, "config", key, str(script))
    subprocess.run(["chown", "-hR", "1234:1234", root], check=True)
    report = box.push(trees.write(root, {"roots-own": ""}), git=git)
    assert {"kept.log", "roots-own"} <= set(report.copied)
    assert "new.log" in report.ignored
    assert not (tmp_path / "ran").exists()
    assert {path.lstat().st_uid for path in (root / ".git").rglob("*")} == {1234}
