import gc
import os

import pytest

from sandlot import Conflict, InvalidArgument, TooLarge
from sandlot.transfer.host.tree import HostTree
from support import trees

FILES = {"a": "one\n", "d/b": "two\n", "d/c": "three\n", ".gitignore": "*.log\n"}


@pytest.fixture
def home(tmp_path):
    return trees.write(tmp_path / "home", FILES)


@pytest.fixture(params=["bubblewrap", "subprocess"])
def box(request, sandlot_create, home):
    box = sandlot_create(request.param)
    box.push(home)
    return box


def test_what_was_reviewed_is_applied_even_after_the_box_has_gone(box, home):
    box.run("echo reviewed > a; rm d/b; echo new > n").check()
    changes = box.diff()
    assert (changes.added, changes.modified, changes.deleted) == (["n"], ["a"], ["d/b"])
    box.run("echo sly > a").check()
    box.close()
    assert b"@@ -1 +1 @@\n-one\n+reviewed\n" in changes.patch
    report = changes.apply()
    assert (report.copied, report.deleted) == (["a", "n"], ["d/b"])
    assert trees.contents(home) == {
        "a": "reviewed\n",
        "d/c": "three\n",
        "n": "new\n",
        ".gitignore": "*.log\n",
    }


def test_applying_chosen_paths_moves_the_baseline_for_those(box, home):
    box.run("echo 1 | tee a d/b d/c").check()
    assert box.diff().apply(["d"]).copied == ["d/b", "d/c"]
    box.run("echo 2 > d/b").check()
    changes = box.diff()
    assert changes.modified == ["a", "d/b"]
    assert b"-1\n+2\n" in changes.patch
    with pytest.raises(InvalidArgument, match="no change at 'typo'"):
        changes.apply(["a", "typo"])
    assert (home / "a").read_text() == "one\n"


@pytest.mark.parametrize("mine", ["a", "d/b", "n", "e"])
def test_the_users_own_change_is_a_conflict_and_nothing_is_written(box, home, mine):
    box.run("echo box | tee a n d/c; rm d/b; mkdir e; touch e/f").check()
    changes = box.diff()
    before = trees.read(trees.write(home, {mine: "own\n"}))
    with pytest.raises(Conflict, match=f"'{mine}'"):
        changes.apply()
    assert trees.read(home) == before


def test_ignored_files_of_the_users_outlive_their_folder(box, home):
    trees.write(home, {"d/mine.log": "mine"})
    box.run("rm -r d; touch d").check()
    with pytest.raises(Conflict, match=r"mine\.log"):
        box.diff().apply()
    box.run("rm d").check()
    assert box.diff().apply().deleted == ["d/b", "d/c"]
    assert (home / "d/mine.log").read_text() == "mine"


def test_a_folder_that_became_a_link_on_the_host_is_not_followed(box, home, tmp_path):
    box.run("echo box | tee d/b d/new").check()
    changes = box.diff()
    (home / "d").symlink_to((home / "d").rename(tmp_path / "outside"))
    for paths in (None, "d/new"):
        with pytest.raises(Conflict):
            changes.apply(paths)
    assert trees.contents(tmp_path / "outside") == {"b": "two\n", "c": "three\n"}


@pytest.mark.parametrize("step", ["stage", "remove", "install"])
def test_an_interrupted_apply_loses_nothing_and_can_be_repeated(box, home, monkeypatch, step):
    box.run("rm -r d; echo box | tee a d").check()
    changes, real, calls = box.diff(), getattr(HostTree, step), []

    def interrupted(*arguments, **options):
        calls.append(arguments)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return real(*arguments, **options)

    monkeypatch.setattr(HostTree, step, interrupted)
    with pytest.raises(KeyboardInterrupt):
        changes.apply()
    final = {"a": "box\n", "d": "box\n", ".gitignore": "*.log\n"}
    assert trees.contents(home).items() <= FILES.items() | final.items()
    changes.apply()
    assert trees.contents(home) == final
    assert not box.diff()


def test_an_edit_during_the_apply_is_kept(box, home, monkeypatch):
    box.run("echo box | tee a d/b").check()
    draft = HostTree.stage
    monkeypatch.setattr(
        HostTree, "stage", lambda *a, **k: (draft(*a, **k), (home / "d/b").write_text("own\n"))
    )
    with pytest.raises(Conflict, match="Nothing was written"):
        box.diff().apply()
    assert trees.contents(home) == FILES | {"d/b": "own\n"}


def test_a_forged_time_hides_nothing_and_a_touch_is_nothing(box):
    box.run("cp -p a was; echo ONE > a; touch -r was a; rm was; touch d/b; cp -p d/c x; mv x d/c").check()
    changes = box.diff()
    assert (changes.added, changes.modified, changes.deleted) == ([], ["a"], [])


def test_flagged_and_refused_paths(box, home):
    box.run("mkdir .git .claude; touch .git/config .claude/s .envrc n; ln -s ../x out; mkfifo pipe").check()
    changes = box.diff()
    assert (changes.flagged, list(changes.refused)) == ([".claude/s", ".envrc"], [".git", "out", "pipe"])
    report = changes.apply()
    assert (report.copied, report.flagged) == (["n"], changes.flagged)
    assert not (home / ".claude").exists()
    assert changes.apply(".claude").copied == [".claude/s"]
    with pytest.raises(InvalidArgument, match="points outside the folder"):
        changes.apply("out")


def test_each_pushed_folder_has_its_own_baseline(box, tmp_path):
    box.run("mkdir -p in/data; echo old | tee in/data/there in/data/edited").check()
    box.push(trees.write(tmp_path / "data", {"x": "1"}), "in/data")
    box.push(trees.write(tmp_path / "single", {"s": ""}) / "s")
    box.run("echo 2 | tee in/data/x in/data/edited").check()
    with pytest.raises(InvalidArgument, match=r"Several.*'\.', 'in/data'"):
        box.diff()
    assert box.diff(".").added == ["in/data/edited", "in/data/there"]
    changes = box.diff(f"{box.workdir}/in/data/")
    assert (changes.added, changes.modified) == ([], ["x"])


def test_what_was_there_before_a_first_push_is_no_change_until_it_is_edited(sandlot_create, home):
    box = sandlot_create("bubblewrap")
    box.run("echo old | tee there edited").check()
    box.push(home)
    box.run("echo new > edited").check()
    assert box.diff().added == ["edited"]


def test_a_patch_of_large_and_repetitive_files_applies(box, home):
    trees.write(home, {"huge": b"line\n" * 2_000_000, "same": b"a\nb\n" * 20_000})
    box.push(home)
    box.run("echo more >> huge; yes $'b\\nb\\na' | head -50000 > same").check()
    trees.git(home, "apply", stdin=box.diff().patch)
    assert all((home / name).read_bytes() == box.files.read(name) for name in ("huge", "same"))
    with pytest.raises(TooLarge, match="max_size"):
        box.diff(max_size="1MB")


def test_a_patch_names_a_folder_that_ends_in_a_space(box, home):
    box.run("mkdir 'end '; touch 'end /empty'").check()
    trees.git(home, "apply", stdin=box.diff().patch)
    assert (home / "end /empty").is_file()


def test_a_rollback_restores_the_baseline(sandlot_create, home):
    box = sandlot_create("bubblewrap")
    box.push(home)
    snapshot = box.snapshot()
    box.push(trees.write(home, {"later": ""}))
    box.run("echo box > a").check()
    box.rollback(snapshot)
    snapshot.delete()
    assert not box.diff()
    assert box.push(home).copied == ["later"]


def test_a_fork_inherits_the_baseline_and_outlives_its_parent(sandlot_create, home):
    parent = sandlot_create("bubblewrap")
    parent.push(home)
    with parent.fork(2) as (one, other):
        parent.close()
        one.run("echo fixed > a").check()
        assert not other.diff()
        assert b"-one\n+fixed\n" in one.diff().patch
        assert one.diff().apply().copied == ["a"]
        assert other.push(home).copied == ["a"]


def test_baseline_content_goes_with_its_last_user(sandlot_create, home):
    def held():
        gc.collect()
        return sum(
            "/baselines/" in os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")
        )

    before, box = held(), sandlot_create("bubblewrap")
    box.push(home)
    box.run("echo new > a").check()
    changes = box.diff()
    box.close()
    assert held() > before
    assert os.listdir(f"{os.environ['SANDLOT_HOME']}/baselines") == []
    del changes
    assert held() == before
