"""`box.fetch` from a box that lies, hangs or sends what git must not check out. The host stays as it was."""

import asyncio
import hashlib
import json
import os
import shutil
import tempfile
import zlib

import pytest

from sandlot import SandlotError, TooLarge
from sandlot.transfer.box import channel
from support import trees
from support.command_line import output
from support.git_repositories import make, sh, state_of

pytestmark = pytest.mark.usefixtures("git_home")

# `tree MODE NAME ID` writes a tree of one entry without any check, and `commit TREE` puts HEAD on one.
TOOLS = r"""set -e
blob() { printf "$1" | git hash-object -w --stdin; }
tree() {
    python3 -c 'import sys; m, n, i = sys.argv[1:]
sys.stdout.buffer.write(f"{m} {n}\0".encode() + bytes.fromhex(i))' "$@" |
        git hash-object -w -t tree --literally --stdin
}
commit() { git update-ref HEAD "$(git commit-tree -p HEAD -m Bad "$1")"; }
wide() { for n in 0 1 2 3 4 5 6 7 8 9; do printf '%s %s %s\t%s\n' "$1" "$2" "$3" $n; done | git mktree; }
"""
COMMIT = "echo x > new; git add new; git commit -qm New"


@pytest.fixture
def box(sandlot_create):
    return sandlot_create("bubblewrap")


@pytest.fixture
def root(box, tmp_path, monkeypatch):
    root = make(tmp_path / "r")
    box.push(root, git=True)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return root


def refused(box, root, error, match, **options):
    before = state_of(root)
    with pytest.raises(error, match=match) as caught:
        box.fetch("b", **options)
    assert state_of(root) == before
    assert os.listdir(tempfile.tempdir) == []
    assert str(caught.value).isprintable()


def replace_git(box, command, script):
    """Have git in the box run a script in place of one of its commands."""
    wrapper = f'#!/bin/sh\ncase " $* " in *" {command} "*) {script}; exit;; esac\nexec /usr/bin/git "$@"\n'
    box.files.write("/usr/local/bin/git", wrapper)
    box.run("chmod +x /usr/local/bin/git").check()


def pack(*objects, count=None):
    """A pack of objects, each given as its type, the size that it claims, and its compressed content."""
    data = b"PACK\0\0\0\2" + (len(objects) if count is None else count).to_bytes(4)
    for kind, size, content in objects:
        header = [kind << 4 | size & 15]
        for shift in range(4, size.bit_length(), 7):
            header[-1] |= 128
            header.append(size >> shift & 127)
        data += bytes(header) + content
    return data + hashlib.sha1(data).digest()


@pytest.mark.parametrize(
    "name", [".git", ".GIT", "git~1", ".git. ", ".g\u200cit", r"a\.git", "..", ".", "a/b"]
)
def test_a_path_that_leads_into_git_or_outside(box, root, name):
    box.run(TOOLS + f"commit $(tree 40000 '{name}' $(tree 100644 config $(blob x)))").check()
    # In history it is as bad, since `git bisect` or a rebase would check it out.
    box.run(TOOLS + "commit HEAD~^{tree}").check()
    refused(box, root, SandlotError, "were refused")


@pytest.mark.parametrize(
    ("script", "why"),
    [
        (
            r"""commit $(tree 100644 .gitmodules $(blob '[submodule "../x"]\npath=x\nurl=./x'))""",
            "modulesName",
        ),
        (r"""commit $(tree 100644 .gitmodules $(blob '[submodule "x"]\npath=x\nurl=-ux'))""", "modulesUrl"),
        ("commit $(tree 120000 .gitmodules $(blob /etc/passwd))", "gitmodulesSymlink"),
        ("commit $(tree 0100644 a $(blob x))", "zeroPadded"),
        (
            "git update-ref HEAD $(git cat-file commit HEAD | sed 's/<.*>//' |"
            " git hash-object -w -t commit --literally --stdin)",
            "missingEmail",
        ),
    ],
    ids=["submodule name", "submodule url", "symlink", "mode", "author"],
)
def test_what_fsck_refuses(box, root, script, why):
    box.run(TOOLS + script).check()
    refused(box, root, SandlotError, why)


def test_a_bad_gitmodules_that_an_earlier_fetch_brought_by_another_name(box, root):
    box.run(r"""printf '[submodule "x"]\npath=x\nurl=-ux' > x; git add x; git commit -qm Text""").check()
    box.fetch("first")
    box.run("git mv x .gitmodules; git commit -qm Renamed").check()
    refused(box, root, SandlotError, "gitmodulesUrl")


@pytest.mark.parametrize("leaf", ["100644 blob $(blob x)", "040000 tree $(git mktree </dev/null)"])
def test_a_few_trees_that_stand_for_a_billion_paths(box, root, tmp_path, monkeypatch, leaf):
    # If this ever fails, git is to run out of its own memory, and not the machine's.
    limited = trees.write(
        tmp_path / "bin", {"git": f'#!/bin/sh\nulimit -v 500000\nexec {shutil.which("git")} "$@"\n'}
    )
    (limited / "git").chmod(0o755)
    monkeypatch.setenv("PATH", f"{limited}:{os.environ['PATH']}")
    script = f"t=$(wide {leaf}); for _ in 1 2 3 4 5 6 7 8; do t=$(wide 040000 tree $t); done; commit $t"
    box.run(TOOLS + script).check()
    replace_git(box, "status", "true")
    refused(box, root, TooLarge, "too many paths")


def test_one_large_blob_at_many_paths(box, root):
    big = "$(head -c 500000 /dev/zero | git hash-object -w --stdin)"
    box.run(TOOLS + f"commit $(wide 040000 tree $(wide 100644 blob {big}))").check()
    refused(box, root, TooLarge, "raise max_size", max_size="10MiB")


def test_a_path_that_is_too_deep(box, root):
    path = "a/" * 300 + "f"
    script = f"git update-index --add --cacheinfo 100644,$(blob x),{path}; commit $(git write-tree)"
    box.run(TOOLS + script).check()
    refused(box, root, SandlotError, "too long")


def test_the_limits_are_of_what_is_unpacked(box, root):
    box.run("head -c 20000000 /dev/zero > big; touch 1 2; git add .; git commit -qm Big; git gc -q").check()
    refused(box, root, TooLarge, "raise max_size", max_size="10MiB")
    refused(box, root, TooLarge, "raise max_files", max_files=3)
    assert box.fetch("b", max_size="20MiB").changed == ["1", "2", "big"]


ZEROS = zlib.compress(bytes(20 << 20))
PACKS = {
    "no pack": (b"\x1b[2J" * 10, "something else"),
    "cut short": (pack((3, 1, zlib.compress(b"x")), count=2)[:-20], "stopped before"),
    "false size": (pack((3, 10, ZEROS)), "larger than it said"),
    "endless": (pack((3, 1, b"\x78\x01" + b"\0\0\0\xff\xff" * 10000)), "larger than it said"),
    "huge commit": (pack((1, 20 << 20, ZEROS)), "a commit or a folder"),
    "huge blob": (pack((3, 1 << 60, ZEROS)), "raise max_size"),
    "delta": (pack((7, 10, bytes(20) + zlib.compress(bytes(10)))), "not asked for"),
    "many": (pack(count=2**32 - 1), "raise max_files"),
    "damaged": (pack((3, 1, b"nonsense")), "damaged"),
    "checksum": (pack()[:-1] + b"x", "were refused"),
    "trailing": (pack() + b"x", "more than was asked"),
    "empty": (pack(), "not among them"),
}


def test_a_pack_that_git_did_not_make(box, root):
    box.run(COMMIT).check()
    replace_git(box, "pack-objects", "cat /tmp/pack")
    for content, why in PACKS.values():
        box.files.write("/tmp/pack", content)
        refused(box, root, SandlotError, why)


@pytest.mark.parametrize("missing", ["HEAD:new", "HEAD^{tree}", "HEAD~"])
def test_a_history_that_is_not_whole(box, root, missing):
    box.run(f"git commit -q --allow-empty -m Between; {COMMIT}").check()
    objects = f"/usr/bin/git rev-list --objects HEAD~2..HEAD | grep -v $(/usr/bin/git rev-parse {missing})"
    replace_git(box, "pack-objects", f"{objects} | /usr/bin/git pack-objects --stdout --window=0")
    refused(box, root, SandlotError, "not whole")


def test_objects_that_the_commits_do_not_need_stay_out(box, root):
    extra = box.run(TOOLS + f"{COMMIT}; blob extra").check().stdout.strip()
    objects = f"{{ /usr/bin/git rev-list --objects HEAD; echo {extra}; }}"
    replace_git(box, "pack-objects", f"{objects} | /usr/bin/git pack-objects --stdout --window=0")
    box.fetch("b")
    assert sh(root, f"git fsck; git cat-file -e {extra} || echo absent") == "absent\n"


def test_answers_that_make_no_sense(box, root):
    box.run(COMMIT).check()
    for command, script, why in [
        ("rev-list", "echo --output=/tmp/x", "makes no sense"),
        ("for-each-ref", "yes", "more than was asked"),
    ]:
        replace_git(box, command, script)
        refused(box, root, SandlotError, why)


def test_the_report_goes_by_the_objects_and_not_by_what_the_box_says(box, root):
    box.run(f"echo x > .envrc; git add .; git commit -qm Hidden; git rm -q .envrc; {COMMIT}").check()
    box.run("git replace HEAD~ HEAD~2; git rev-parse HEAD~2 > .git/info/grafts").check()
    report = box.fetch("b")
    assert ([commit.subject for commit in report.commits], report.flagged) == (["Hidden", "New"], [".envrc"])


def test_symlinks_that_apply_would_refuse_get_a_warning(box, root):
    script = (
        "ln -s /etc out; ln -s .git/hooks hooks; rm -r d a.txt; ln -s run.sh d; mkdir a.txt; touch a.txt/x"
    )
    box.run(f"{script}; git add .; git commit -qm Links").check()
    report = box.fetch("b")
    assert report.changed == ["a.txt", "a.txt/x", "d", "d/b.txt", "hooks", "out"]
    assert report.warnings == ["These symlinks may lead outside the folder, or into .git: 'hooks', 'out'"]


def test_a_box_that_hangs(box, root, monkeypatch):
    box.run(COMMIT).check()
    replace_git(box, "pack-objects", "printf PACK; sleep 1234")
    monkeypatch.setattr(channel, "SILENCE_TIMEOUT", 1.0)
    refused(box, root, SandlotError, "stopped answering")


async def test_a_cancellation_ends_the_command_and_leaves_nothing(box, root):
    box.run(f"{COMMIT}; mkfifo /tmp/began").check()
    replace_git(box, "pack-objects", "printf PACK; echo $$ > /tmp/began; exec sleep 1234")
    before = state_of(root)
    fetching = asyncio.create_task(box.aio.fetch("b"))
    pid = int((await box.aio.run("cat /tmp/began")).stdout)
    fetching.cancel()
    with pytest.raises(asyncio.CancelledError):
        await fetching
    assert (state_of(root), os.listdir(tempfile.tempdir)) == (before, [])
    assert (await box.aio.run(f"timeout 20 tail -s 0.05 --pid {pid} -f /dev/null")).exit_code == 0


def test_nothing_of_the_hosts_config_is_run(box, root, tmp_path):
    program = tmp_path / "program"
    program.write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\n")
    program.chmod(0o755)
    box.run(f"echo '* filter=f diff=f' > .gitattributes; git add .; {COMMIT}").check()
    keys = "core.fsmonitor filter.f.clean filter.f.smudge diff.f.textconv diff.external gpg.program"
    script = f"""for key in {keys} hook.h.command core.alternateRefsCommand
    do git config $key {program}; done
    git config hook.h.event reference-transaction; git config log.showSignature true; git config gc.auto 1
    git config gc.autoPackLimit 1; echo '* filter=f diff=f' > .gitattributes; mkdir -p .git/hooks
    for hook in reference-transaction post-index-change pre-auto-gc
    do ln -s {program} .git/hooks/$hook; done"""
    sh(root, script)
    box.fetch("b")
    box.run("git commit -q --allow-empty -m More; echo x > left").check()
    box.fetch("b", uncommitted=True)
    assert not (tmp_path / "ran").exists()
    assert len(list((root / ".git/objects/pack").glob("*.pack"))) == 2


@pytest.mark.slow
def test_the_boxs_text_stays_text_on_a_terminal(box, root):
    script = r"""echo x > $'\e[2J\nleft'; mkdir .vscode; echo x > $'.vscode/\e]0;x\a'; git add .vscode
    git commit -qm $'\e[31mRed\rover\xe2\x80\xae \xff'
    git branch $'b\xc2\x9b' $(git commit-tree HEAD: -m x)"""
    box.run(script).check()
    said = output("fetch", box.id, "--branch", "b")
    assert all(line.isprintable() for line in said.split("\n"))
    assert len(said.splitlines()) == 5
    assert r"\x1b[31mRed" in said
    assert json.loads(output("fetch", box.id, "--dry-run", "--json"))["uncommitted"] == ["\x1b[2J\nleft"]
