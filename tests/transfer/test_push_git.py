"""`git=True`: git says in the box what it says on the host, and nothing else of `.git` goes in."""

import pytest

from sandlot import Unsupported
from support import trees
from support.git_repositories import CLEAN, DIRTY, DIVERGE, POINTERS, make, sh

ASK = """git status; git status --porcelain=v2 --branch; git diff --cached; git diff --name-status
git for-each-ref refs/heads refs/tags refs/remotes; git log --format=%H --branches --tags --remotes
git submodule status --recursive"""
EXPLAINED = {
    "stash": [".git/refs/stash"],
    "partial": [".git/objects"],
    "sparse and partial": [".git/objects"],
    "committed secrets": [".env", "d/test.pem"],
}
IDENTITY = "git config user.name B; git config user.email b@example.com; "

pytestmark = pytest.mark.usefixtures("git_home")


@pytest.fixture
def box(sandlot_create):
    return sandlot_create("bubblewrap")


def agrees(box, root):
    assert box.run(f"set -e; {ASK}").check().stdout == sh(root, ASK)


def work_tree(root):
    return {path: facts for path, facts in trees.read(root).items() if ".git" not in path.split("/")}


def everything_in(box):
    return box.run("git cat-file --batch-all-objects --batch; grep -rah '' .").check().stdout


@pytest.mark.parametrize("state", CLEAN)
@pytest.mark.slow
def test_a_clean_repository_looks_the_same_and_git_in_the_box_changes_nothing(box, tmp_path, state):
    root = make(tmp_path / "r", CLEAN[state])
    before = work_tree(root)
    report = box.push(root, git=True)
    assert list(report.refused) == EXPLAINED.get(state, [])
    # First, since `git status` would spare the files from being written anew.
    box.run("git reset -q --hard && git fsck --no-dangling").check()
    assert not box.diff()
    agrees(box, root)
    box.run(IDENTITY + "echo x >> run.sh; git stash -q; git stash pop; git checkout . ; git gc -q")
    box.run("git ls-files -tz | sed -zn 's/^H //p' | xargs -0 rm -f; git checkout -q .").check()
    if state == "hidden edits":
        box.run("sed -i '$d' run.sh").check()
    changes = box.diff()
    assert (changes.added, changes.modified, changes.deleted) == ([], [], [])
    changes.apply()
    assert work_tree(root) == before
    assert [path for path in box.push(root, git=True).copied if ".git/objects/" not in path] == []


@pytest.mark.parametrize("state", DIRTY)
@pytest.mark.slow
def test_work_in_progress_looks_the_same(box, tmp_path, state):
    root = make(tmp_path / "r", DIRTY[state])
    assert box.push(root, git=True).refused == {}
    agrees(box, root)
    box.run("git fsck --no-dangling").check()
    assert not box.diff()
    assert box.push(root, git=True).copied == []


def test_a_sha256_repository(box, tmp_path):
    root = make(tmp_path / "r", CLEAN["packed"] + "\necho x > new; git add -N new", "--object-format=sha256")
    box.push(root, git=True)
    agrees(box, root)
    box.run("git fsck").check()


@pytest.mark.parametrize("state", ["merge", "rebase", "rebase by patches", "cherry-pick"])
def test_the_box_can_finish_what_the_host_began(box, tmp_path, state):
    root = make(tmp_path / "r", DIRTY[state])
    box.push(root, git=True)
    finish = f"echo both > d/b.txt; git add d; GIT_EDITOR=true git {state.split()[0]} --continue >&2; "
    finish += "git log --graph --format='%s %T'; git status"
    assert box.run(IDENTITY + finish).check().stdout == sh(root, finish)


def test_an_uncommitted_edit_survives_a_stash_in_any_line_ending(box, tmp_path):
    root = make(tmp_path / "r", "git config core.autocrlf true; echo x >> a.txt; echo y > new; chmod 600 new")
    box.push(root, git=True)
    box.run(IDENTITY + "git stash -qu && git stash pop && echo edit >> run.sh").check()
    assert box.files.read("new") == b"y\r\n"
    assert box.diff().modified == ["run.sh"]


def test_a_file_that_a_later_push_sends_without_the_history_is_as_safe(box, tmp_path):
    root = make(tmp_path / "r", "git config core.autocrlf true")
    box.push(root, git=True)
    sh(root, "echo x >> a.txt")
    assert box.push(root).copied == ["a.txt"]
    box.run(IDENTITY + "git stash -q && git stash pop").check()
    assert box.files.read("a.txt").endswith(b"x\r\n")
    assert not box.diff()


def test_a_filtered_file_never_becomes_its_pointer_and_an_edit_of_one_comes_home(box, tmp_path):
    root = make(tmp_path / "r", POINTERS + "echo more >> d/other.bin")
    box.push(root, git=True)
    box.run("rm *.bin; git checkout .; git mv 'my model.bin' m.bin").check()
    assert box.run("git status -s").stdout == 'R  "my model.bin" -> m.bin\n'
    box.run("echo edit >> m.bin").check()
    box.diff().apply()
    assert (root / "m.bin").read_bytes() == b"real\0dataedit\n"
    assert (root / "d/other.bin").read_text() == "1\n2\n3\n4\n5\nmore\n"


def test_a_filtered_file_that_git_has_not_read_again_is_explained(box, tmp_path):
    root = make(tmp_path / "r", POINTERS + "touch -d 2020-01-01 d/other.bin")
    assert "git status" in box.push(root, git=True).refused[".git/sandlot/filtered/d/other.bin"]
    sh(root, "git status")
    assert box.push(root, git=True).refused == {}
    agrees(box, root)


def test_a_filter_that_only_the_owner_has_is_no_reason_to_lose_a_file(box, tmp_path):
    root = make(tmp_path / "r", POINTERS + "git config --global --remove-section filter.big")
    box.push(root, git=True)
    assert box.run("git reset -q --hard; git status -s; tail -1 d/other.bin").stdout == "5\n"
    assert not box.diff()


def test_a_name_that_git_and_the_disk_spell_differently_is_explained(box, tmp_path):
    root = make(tmp_path / "r", "git config core.ignorecase true; mv a.txt A.txt")
    assert "Refused: '.git/index/a.txt': the disk and git spell" in str(box.push(root, git=True))


@pytest.mark.parametrize("packed", ["", "git repack -qad --keep-unreachable"], ids=["loose", "packed"])
def test_only_what_the_refs_and_the_index_reach_goes_in(box, tmp_path, packed):
    script = f"""echo hunter1 > .env; git add .env; git rm -qf .env
    echo hunter2 > oops; git add oops; git commit -qm Oops; git update-ref refs/original/x HEAD
    git reset -q --hard HEAD~
    echo hunter3 > untracked; git stash -qu
    echo hunter4 > .env; echo hunter5 > .env.local; echo hunter6 > excluded; git add .; rm .env.local
    printf -- '-----BEGIN PRIVATE KEY-----\\nhunter7' > key; echo staged > a.txt; git add key a.txt
    git worktree add -q --detach ../other; (cd ../other; echo hunter8 > x; git add x; git commit -qm X)
    {packed}"""
    report = box.push(make(tmp_path / "r", script), git=True, exclude=["excluded"])
    assert "hunter" not in everything_in(box)
    assert report.secrets == [".env", "key"]
    assert box.run("git fsck && git status -s").check().stdout == "M  a.txt\n"


def test_no_credential_goes_in(box, tmp_path):
    script = """url=https://me:hunter2@example.com/r
    git remote add origin $url; git config branch.main.remote $url; git config branch.main.merge refs/heads/x
    git config remote.$url.fetch '+refs/heads/*:refs/remotes/x/*'; git config submodule.s.url $url
    git config http.extraHeader 'Authorization: hunter2'; git config --global url.$url.insteadOf x
    git config filter.f.clean 'cat # hunter2'; echo '* filter=f' > .gitattributes
    echo hunter2 | tee .git/hooks/pre-push .git/FETCH_HEAD .git/COMMIT_EDITMSG
    git update-ref -m "pull $url" HEAD HEAD~; git checkout -q --detach"""
    box.push(make(tmp_path / "r", script), git=True)
    assert "hunter2" not in everything_in(box)


def test_a_partial_clone_fetches_nothing_on_the_host(box, tmp_path):
    script = f"""{CLEAN["sparse and partial"]}; cd ../work; git sparse-checkout reapply --sparse-index
    git config remote.origin.uploadpack 'touch {tmp_path}/ran; git-upload-pack'"""
    assert "partial clone" in box.push(make(tmp_path / "r", script), git=True).refused[".git/objects"]
    assert not (tmp_path / "ran").exists()


def test_later_pushes_follow_the_host_and_send_only_what_is_new(box, tmp_path):
    root = make(tmp_path / "r", "git commit -q --amend -m Again; git gc -q; git tag v1\n" + DIVERGE)
    box.push(root, git=True)
    box.run(IDENTITY).check()
    for step in (
        "echo x >> a.txt; git commit -qam Third",
        "git checkout -q side; ! git rebase main",
        "git rebase --abort; git checkout -q main; ! git merge side",
        "git checkout --theirs d; git commit -qam Merged; git branch -qd side; git branch side/next",
        "git config core.filemode false; chmod -x run.sh; git tag -d v1; git pack-refs --all",
        "git checkout -q --detach",
        "git checkout -q --detach HEAD~",
    ):
        sh(root, step)
        assert not [path for path in box.push(root, git=True, delete=True).copied if "/pack/" in path]
        agrees(box, root)
        box.run("git fsck --no-dangling").check()
    assert not box.diff()


def test_a_later_push_keeps_what_the_box_has_staged_committed_or_packed(box, tmp_path):
    root = make(tmp_path / "r")
    box.push(root, git=True)
    box.run(IDENTITY + "echo x > new; git add new; git gc -q").check()
    sh(root, "touch a.txt; git status")
    box.push(root, git=True)
    assert box.run("git status -s").stdout == "A  new\n"
    box.run("git commit -qm Mine").check()
    sh(root, "echo y >> a.txt; git add a.txt")
    assert "commits of its own" in box.push(root, git=True).refused[".git/index"]
    assert box.run("git status -s; git log -1 --format=%s").stdout == " M a.txt\nMine\n"


def test_a_history_that_the_box_has_deleted_is_sent_again(box, tmp_path):
    root = make(tmp_path / "r")
    box.push(root, git=True)
    box.files.remove(".git", recursive=True)
    box.push(root, git=True)
    agrees(box, root)


def test_without_git_on_the_host_only_the_history_is_refused(box, tmp_path, monkeypatch):
    root = make(tmp_path / "r")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Unsupported, match="git is not installed"):
        box.push(root, git=True)
    assert box.push(root).copied == ["a.txt", "d/b.txt", "run.sh"]
