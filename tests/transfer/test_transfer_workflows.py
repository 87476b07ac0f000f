"""Sequences of pushes, diffs and applies in which the agent's work, or the user's, could get lost."""

import pytest

from sandlot import Conflict
from support import trees

COMMIT = ("-c", "user.name=a", "-c", "user.email=a@b", "commit", "-qm", "host")


@pytest.fixture
def project(tmp_path):
    return trees.write(tmp_path / "project", {"a": "one", "src/x": "real"})


@pytest.fixture
def fixtures(tmp_path):
    return trees.write(tmp_path / "fixtures", {"x": "fixture"})


@pytest.fixture
def repository(project):
    for arguments in (("init", "-q"), ("add", "-A"), COMMIT):
        trees.git(project, *arguments)
    return project


class TestOverlaps:
    @pytest.mark.parametrize("second", ["subfolder", "parent", "file"])
    def test_no_push_replaces_an_edit_to_another_pushs_file(self, box, project, fixtures, second):
        box.push(*((project / "src", "src") if second == "parent" else (project,)))
        box.files.write("src/x", "the agent's")
        (project / "src/x").write_text("the user's")
        again = {
            "subfolder": (project / "src", "src"),
            "parent": (project,),
            "file": (fixtures / "x", "src/x"),
        }
        with pytest.raises(Conflict, match="x"):
            box.push(*again[second])
        assert box.files.read("src/x") == b"the agent's"

    def test_pushing_a_subfolder_hides_no_new_file(self, box, project):
        box.push(project)
        box.files.write("src/new", "")
        box.push(project / "src", "src")
        assert box.diff("src").added == ["new"]

    def test_a_second_folder_does_not_take_over_the_diff(self, box, project, fixtures):
        box.push(project)
        box.files.write("a", "two")
        box.push(fixtures)
        assert box.diff().apply().copied == ["a"]
        assert ((project / "a").read_text(), (fixtures / "a").exists()) == ("two", False)

    def test_a_fixture_is_never_applied_over_the_real_file(self, sandlot_create, project, fixtures):
        for arguments in ((fixtures, "src"), (fixtures / "x", "src/x")):
            box = sandlot_create()
            box.push(project)
            box.push(*arguments)
            box.run("echo more >> src/x")
            box.diff(".").apply()
            assert (project / "src/x").read_text() == "real"


def test_a_fingerprint_moves_only_with_its_own_change(box, project):
    box.push(project, "there")
    box.run("cd there; echo two | tee a > new; mkdir empty; rm src/x")
    first = box.diff()
    box.run("cd there; touch a; chmod +x new")
    assert (first.remote, list(first.fingerprints)) == ("there", ["a", "new", "src/x"])
    assert dict(box.diff().fingerprints.items() - first.fingerprints.items()).keys() == {"new"}


def test_work_stays_in_the_diff_though_every_pushed_file_was_moved(box, project):
    box.push(project)
    box.run("mkdir new; mv a src new").check()
    box.push(project)
    assert box.diff().added == ["new/a", "new/src/x"]


def test_a_diff_from_before_a_rollback_is_not_undone_later(own_state, box, project):
    box.push(project)
    snapshot = box.snapshot()
    box.files.write("a", "fixed")
    changes = box.diff()
    box.rollback(snapshot)
    changes.apply()
    assert not box.diff()
    assert box.push(project).copied == ["a"]


def test_a_folder_that_a_refused_link_replaced_is_not_emptied(box, project):
    box.push(project)
    box.run("mv src /tmp/src; ln -s /tmp/src src").check()
    assert list(box.diff().apply().refused) == ["src"]
    assert (project / "src/x").read_text() == "real"


def test_a_file_deleted_on_both_sides_may_come_back(box, project):
    box.push(project)
    box.files.remove("a")
    (project / "a").unlink()
    box.push(project)
    (project / "a").write_text("again")
    assert box.push(project).copied == ["a"]


def test_backups_of_secrets_stay_behind_too(box, tmp_path):
    names = [".env~", "#.env#", "prod.env.bak", ".dev.vars", "terraform.tfvars", "credentials"]
    folder = trees.write(tmp_path / "p", dict.fromkeys([*names, "notes~"], "aws_secret_access_key = a"))
    assert box.push(folder).copied == ["notes~"]


class TestGit:
    def test_sandlotignore_holds_even_for_a_tracked_file_that_git_ignores(self, box, repository):
        trees.write(repository, {".gitignore": "x", ".sandlotignore": "src/"})
        assert "src/x" not in box.push(repository).copied

    def test_the_outer_rules_drop_nothing_that_an_inner_repository_tracks(self, box, tmp_path, repository):
        trees.write(tmp_path, {".gitignore": "src/\nstate/"})
        assert "project/src/x" in box.push(tmp_path).copied

    def test_a_commit_arrives_though_the_host_has_packed_its_refs(self, box, repository):
        box.push(repository, git=True)
        (repository / "a").write_text("two")
        trees.git(repository, *COMMIT, "-a")
        trees.git(repository, "gc", "-q")
        box.push(repository, git=True)
        assert box.run("git rev-list --count HEAD; git status --short").output == "2\n"

    def test_the_hosts_index_does_not_undo_the_boxs_commit(self, box, repository):
        box.push(repository, git=True)
        box.run("touch n; git add n; git commit -qm box").check()
        (repository / "b").touch()
        trees.git(repository, "add", "b")
        box.push(repository, git=True)
        assert box.run("git status --short").output == "?? b\n"

    def test_a_checkout_under_another_umask_is_no_change(self, box, repository):
        (repository / "a").chmod(0o664)
        box.push(repository, git=True)
        box.run("echo more >> a; git checkout -q .").check()
        assert not box.diff()
        box.run("echo more >> a").check()
        box.diff().apply()
        assert (repository / "a").stat().st_mode & 0o777 == 0o664
