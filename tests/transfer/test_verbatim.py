"""`push` and `pull` with `verbatim=True`."""

import os

import pytest

from sandlot import InvalidArgument, Secret, TooLarge, keep_out

FILES = {
    ".gitignore": "*.log\n",
    ".sandlotignore": "data\n",
    ".env": "KEY=dummy\n",
    ".envrc": "echo hello\n",
    ".git/HEAD": "ref: refs/heads/main\n",
    ".git/config": "not a config [\n",
    ".git/modules/inner/.git/HEAD": "nested\n",
    "key.pem": "-----BEGIN PRIVATE KEY-----\n" + "A" * 64 + "\n-----END PRIVATE KEY-----\n",
    "data/run.log": "log\n",
    "__pycache__/a.pyc": "compiled\n",
}


@pytest.fixture(params=["bubblewrap", "simulated"])
def any_box(request, sandlot_create):
    return sandlot_create(request.param)


@pytest.fixture
def task(tmp_path):
    task = tmp_path / "task"
    for name, text in FILES.items():
        (task / name).parent.mkdir(parents=True, exist_ok=True)
        (task / name).write_text(text)
        os.utime(task / name, (1e9, 1e9))
    (task / ".envrc").chmod(0o750)
    (task / "empty").mkdir()
    (task / "latest").symlink_to("data/run.log")
    return task


def contents(folder):
    def describe(path):
        if path.is_symlink():
            return os.readlink(path)
        return path.is_dir() or (path.read_bytes(), path.stat().st_mode, path.stat().st_mtime)

    return {str(path.relative_to(folder)): describe(path) for path in folder.rglob("*")}


def test_a_folder_comes_back_as_it_went(any_box, task, tmp_path):
    pushed = any_box.push(task, "/tests", verbatim=True)
    pulled = any_box.pull("/tests", tmp_path / "back", verbatim=True)
    assert contents(tmp_path / "back") == contents(task)
    assert pushed.copied == pulled.copied == sorted([*FILES, "latest"])
    assert (pushed.ignored, pushed.secrets, pulled.flagged, pulled.refused) == ([], [], [], {})


def test_a_push_replaces_what_the_box_has_put_there(any_box, task, tmp_path):
    any_box.push(task, "t", verbatim=True)
    any_box.run(
        "cd t; echo edited > .env; rm -r data .envrc; mkdir /tmp/x; ln -s /tmp/x data; touch mine"
    ).check()
    any_box.push(task, "t", verbatim=True)
    any_box.pull("t", tmp_path / "back", verbatim=True, exclude="mine")
    assert contents(tmp_path / "back") == contents(task)
    assert (any_box.files.exists("t/mine"), any_box.files.list("/tmp/x")) == (True, [])


def test_a_file_never_replaces_a_folder(box, task):
    box.files.write("t/.env/work", "mine")
    with pytest.raises(IsADirectoryError, match=r"t/\.env"):
        box.push(task, "t", verbatim=True)
    assert [entry.name for entry in box.files.list("t")] == [".env"]


@pytest.mark.parametrize(("remote", "place"), [("new/name", "new/name"), ("new/", "new/.env"), (".", ".env")])
def test_one_file(any_box, task, remote, place):
    any_box.push(task / ".env", remote, verbatim=True)
    assert any_box.files.read_text(place) == FILES[".env"]


def test_a_push_is_no_baseline(box, task, tmp_path):
    (project := tmp_path / "project").mkdir()
    box.push(project)
    box.push(task, "/tests", verbatim=True)
    box.push(task / "key.pem", "extra", verbatim=True)
    assert (box.diff().local, box.diff().added) == (str(project), ["extra"])


def test_as_another_user_than_the_boxs_own(sandlot_create, task, tmp_path):
    box = sandlot_create("bubblewrap", user="nobody")
    if box.info.users != "enforced":
        pytest.skip(box.info.waived[15])
    task.joinpath(".env").chmod(0o600)
    with pytest.raises(PermissionError):
        box.push(task, "/tests", verbatim=True)
    box.push(task, "/tests", verbatim=True, user="root")
    assert box.run("stat -c %U /tests/.env").stdout == "root\n"
    assert [*box.pull("/tests", tmp_path / "part", verbatim=True).refused] == [".env", ".envrc"]
    box.pull("/tests", tmp_path / "back", verbatim=True, user="root")
    assert contents(tmp_path / "back") == contents(task)


def test_exclude_and_dry_run(box, task):
    report = box.push(task, "t", verbatim=True, exclude=[".git", "*.pyc"], dry_run=True)
    assert (report.ignored, report.dry_run) == ([".git/", "__pycache__/a.pyc"], True)
    assert "data/run.log" in report.copied
    assert not box.files.exists("t")


def test_sandlots_own_state_and_kept_out_secrets_stay(own_state, box, task):
    report = box.push(own_state.parent, verbatim=True, dry_run=True)
    assert report.ignored == ["state/"]
    (task / "token").write_text("a-dummy-secret-value")
    secret = Secret("KEY", "a-dummy-secret-value", hosts=["a.test"])
    with keep_out([secret]), pytest.raises(InvalidArgument, match="holds the value of KEY"):
        box.push(task, verbatim=True)
    assert not box.files.exists("token")


@pytest.mark.parametrize("option", ["git", "delete", "prune"])
def test_options_that_need_a_baseline_are_refused(box, task, option):
    with pytest.raises(InvalidArgument, match=f"{option} can't be used with verbatim"):
        box.push(task, verbatim=True, **{option: True})


def test_a_pull_replaces_local_files_and_can_be_undone(box, task):
    before = contents(task)
    box.run("mkdir -p t/.git; echo new | tee t/.env t/.git/HEAD t/.git/added").check()
    report = box.pull("t", task, verbatim=True)
    assert (task / ".git/HEAD").read_text() == "new\n"
    report.undo()
    assert contents(task).keys() == before.keys()
    assert {name: (task / name).read_text() for name in FILES} == FILES


def test_a_pull_stays_inside_its_target(box, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "file").write_text("mine")
    (target := tmp_path / "target").mkdir()
    (target / "folder").symlink_to(outside)
    (target / "file").symlink_to(outside / "file")
    os.link(outside / "file", target / "hard")
    box.run(
        f"mkdir folder; echo x | tee folder/file file hard; ln -s {outside}/file reward; ln -s .. up"
    ).check()
    report = box.pull(".", target, verbatim=True)
    assert (report.copied, sorted(report.refused)) == (["file", "hard"], ["folder", "reward", "up"])
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("file", "mine")]


def test_a_pull_into_a_git_folder_is_refused(box, task):
    box.files.write("hook", "x")
    with pytest.raises(InvalidArgument, match=r"\.git component"):
        box.pull(".", task / ".git/hooks", verbatim=True)


def test_what_git_folders_hold_counts_against_the_limit(box, tmp_path):
    box.run("mkdir .git; touch .git/{1..20}").check()
    with pytest.raises(TooLarge, match="more than 10 files"):
        box.pull(".", tmp_path / "back", verbatim=True, max_files=10)
