import asyncio
import errno
import os
import sys
import time

import pytest

from sandlot import Conflict, InvalidArgument, SandboxGone, Secret, keep_out
from sandlot.base import progress as _progress
from sandlot.guest.sync_ignore import Patterns
from sandlot.transfer.box import channel
from support import trees

KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\nnot a real one\n"


@pytest.fixture(params=["bubblewrap", "subprocess"])
def box(request, sandlot_create):
    return sandlot_create(request.param)


@pytest.fixture
def home(tmp_path):
    return trees.write(tmp_path / "home", {"a": "one", "d/b": "two"})


def listing(box):
    return sorted(box.run("find . ! -type d -printf '%P\\n'").check().stdout.splitlines())


def test_only_what_changed_is_sent(box, home):
    assert box.push(home).copied == ["a", "d/b"]
    (home / "a").write_text("ONE")
    (home / "d/b").touch()
    report = box.push(home)
    assert (report.copied, report.unchanged, report.size) == (["a"], 1, 3)
    assert box.files.read("a") == b"ONE"


def test_an_edit_of_the_same_size_and_time_is_seen(box, home):
    for number in range(20):
        (home / "a").write_text(f"{number:03}")
        os.utime(home / "a", (1, 1))
        assert "a" in box.push(home).copied


def test_links_are_not_followed_on_either_side(box, home, tmp_path):
    trees.write(tmp_path / "private", {"x": "private"})
    trees.write(home, {"l": "-> d", "out": f"-> {tmp_path}/private"})
    os.mkfifo(home / "pipe")
    assert list(box.push(home).refused) == ["pipe"]
    assert listing(box) == ["a", "d/b", "l", "out"]
    assert box.run("readlink l").stdout == "d\n"
    box.run("mv d e && ln -s e d").check()
    (home / "d/b").write_text("new")
    with pytest.raises(Conflict):
        box.push(home)
    box.push(home, overwrite=True)
    assert box.run("cat e/b d/b").stdout == "twonew"


def test_a_change_on_both_sides_is_a_conflict_and_nothing_is_sent(box, home):
    box.push(home)
    box.run("printf box > a").check()
    assert box.push(home).kept == ["a"]
    trees.write(home, {"a": "host", "new": ""})
    with pytest.raises(Conflict, match=r"'a' changed both.*overwrite=True"):
        box.push(home)
    assert (box.files.read("a"), listing(box)) == (b"box", ["a", "d/b"])
    assert box.push(home, overwrite=True).copied == ["a", "new"]


def test_a_folder_that_the_box_has_lost_is_sent_again(box, home):
    box.push(home, "p")
    box.files.remove("p", recursive=True)
    assert box.push(home, "p").copied == ["a", "d/b"]


def test_delete_mirrors_but_spares_what_a_push_leaves_out(box, home, tmp_path):
    trees.write(home, {".gitignore": "*.log\n"})
    box.push(home)
    box.push(trees.write(tmp_path / "data", {"x": ""}), "data")
    box.run("touch extra run.log .env; echo box > a").check()
    (home / "d/b").unlink()
    assert box.push(home).deleted == []
    planned = box.push(home, delete=True, dry_run=True)
    assert "extra" in listing(box)
    report = box.push(home, delete=True)
    assert (report.copied, report.deleted) == (planned.copied, planned.deleted) == (["a"], ["d/b", "extra"])
    assert listing(box) == [".env", ".gitignore", "a", "data/x", "run.log"]


def test_deleting_what_the_box_has_changed_is_a_conflict(box, home):
    box.push(home)
    box.run("echo work > a").check()
    (home / "a").unlink()
    with pytest.raises(Conflict, match="'a'"):
        box.push(home, delete=True)


def test_a_dry_run_leaves_no_trace(box, home):
    assert box.push(home, "new/place", dry_run=True).copied == ["a", "d/b"]
    assert not box.files.exists("new")
    with pytest.raises(InvalidArgument, match="No folder has been pushed"):
        box.diff()


def test_likely_secrets_stay_behind_and_are_reported(box, tmp_path):
    secrets = {".env": "", "s/.env.local": "", "id_rsa": "", "deploy": KEY, "k.pem": f"Bag\n{KEY}"}
    secrets |= {"g.json": '{"private_key": "-----BEGIN PRIVATE KEY-----"}', ".npmrc": "//h/:_authToken=abc"}
    harmless = {
        ".env.example": "",
        "id_rsa.pub": "",
        "cert.pem": "-----BEGIN CERTIFICATE-----",
        "t.py": f"'{KEY}'",
    }
    home = trees.write(tmp_path / "home", secrets | harmless | {".aws/credentials": "", ".aws/config": ""})
    report = box.push(home)
    assert report.secrets == sorted([*secrets, ".aws/"])
    assert report.copied == listing(box) == sorted(harmless)
    assert "likely secrets: '.aws/', '.env'" in str(report)
    assert box.push(home, include=[".env", "deploy", ".aws/config"]).copied == [
        ".aws/config",
        ".env",
        "deploy",
    ]
    assert box.push(home / "id_rsa").copied == ["id_rsa"]


def test_the_order_of_the_rules(box, tmp_path):
    files = dict.fromkeys(["a.log", "b.log", "c.log", "big.csv", "x.py", "build/keep/k", "build/drop"], "")
    rules = {".gitignore": "*.log\nbuild/\n", ".sandlotignore": "!a.log\r\n*.csv\r\n".encode("utf-16")}
    home = trees.write(tmp_path / "home", files | rules)
    report = box.push(home, include=["b.log", "x.py", "build/keep/"], exclude=["x.py", ".*"])
    assert report.copied == ["a.log", "b.log", "build/keep/k"]
    assert {"c.log", "big.csv", "x.py", "build/drop"} < set(report.ignored)
    box.run("touch build/keep/new build/other").check()
    assert box.diff().added == ["build/keep/new"]


def test_an_ignore_file_whose_lines_end_in_cr_is_read(box, home):
    assert box.push(trees.write(home, {".gitignore": "a\r.*\r"})).copied == ["d/b"]


def test_no_name_makes_a_pattern_take_for_ever():
    assert Patterns([b"*a" * 30 + b"*b"]).verdict(b"a" * 250, b"a" * 250) is None


@pytest.mark.parametrize("checkout", ["plain", "worktree", "shared"])
def test_history_comes_without_credentials(box, home, checkout):
    trees.write(home, {".gitignore": "*.log\n", "tracked.log": "", "other.log": ""})
    trees.git(home, "init", "-q")
    trees.git(home, "add", "-f", "a", "d", ".gitignore", "tracked.log")
    trees.git(home, "commit", "-qm", "First")
    if checkout != "plain":
        trees.git(
            home, *(["worktree", "add"] if checkout == "worktree" else ["clone", "-s", "."]), "../second"
        )
    trees.git(home, "remote", "add", "up", "https://me:hunter2@example.com/r")
    trees.write(home, {".git/hooks/pre-push": "hunter2", ".git/FETCH_HEAD": "hunter2"})
    source = home if checkout == "plain" else home.with_name("second")
    assert box.push(source).copied == [".gitignore", "a", "d/b", "tracked.log"]
    box.push(source, git=True)
    assert box.run("git log --format=%s && git status -s && git fsck").check().stdout == "First\n"
    assert box.run("grep -r hunter2 .").exit_code == 1
    assert box.push(source, git=True).copied == []
    box.run("echo more >> a && git -c user.name=A -c user.email=a@b.c commit -qam Second").check()
    changes = box.diff()
    assert (changes.added, changes.modified, changes.refused) == ([], ["a"], {})


def test_a_single_file(box, home):
    box.run("mkdir there").check()
    for remote in (".", "there", "made/", "deep/renamed"):
        box.push(home / "a", remote)
    assert listing(box) == ["a", "deep/renamed", "made/a", "there/a"]
    assert box.push(home / "a").unchanged == 1
    box.run("echo box > a").check()
    (home / "a").write_text("host")
    with pytest.raises(Conflict):
        box.push(home / "a")


def test_bad_input_is_named(box, home):
    box.run("touch file").check()
    with pytest.raises(FileNotFoundError, match="nope"):
        box.push(home / "nope")
    with pytest.raises(NotADirectoryError, match="file"):
        box.push(home, "file")
    with pytest.raises(InvalidArgument, match="not the top of a repository"):
        box.push(home, git=True)
    with pytest.raises(InvalidArgument, match="exclude"):
        box.push(home, exclude=3)
    box.close()
    with pytest.raises(SandboxGone):
        box.push(home)


def test_what_the_user_may_not_read_is_reported(box, home):
    (home / "a").chmod(0)
    (home / "d").chmod(0)
    expected = [] if os.access(home / "a", os.R_OK) else ["a", "d"]
    try:
        assert list(box.push(home).refused) == expected
    finally:
        (home / "d").chmod(0o700)


def test_a_place_that_cant_be_written_is_an_error(sandlot_create, home):
    box = sandlot_create("bubblewrap", mounts={"/data": home})
    with pytest.raises(OSError, match="/data/new") as raised:
        box.push(trees.write(home.with_name("other"), {"new": "x" * 2_000_000}), "/data")
    assert raised.value.errno in (errno.EROFS, errno.EACCES)


@pytest.mark.parametrize("socket", [True, False])
def test_a_large_file_makes_the_round_trip(box, tmp_path, socket):
    if not socket:
        box.aio._keeper.box.shared_folder = None
    home = trees.write(tmp_path / "home", {"large": os.urandom(9_000_001)})
    box.push(home)
    box.pull("large", tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == (home / "large").read_bytes()
    box.run("touch large").check()
    assert not box.diff()


@pytest.mark.parametrize("socket", [True, False])
@pytest.mark.parametrize("op", ["push", "pull"])
async def test_a_cancelled_transfer_leaves_nothing_half_written(box, tmp_path, monkeypatch, op, socket):
    shared = box.aio._keeper.box.shared_folder[0]
    before, loop, under_way = os.listdir(shared), asyncio.get_running_loop(), asyncio.Event()
    if not socket:
        box.aio._keeper.box.shared_folder = None
    home = trees.write(tmp_path / "home", {"large": bytes(30_000_000)})
    await box.aio.run("head -c 30000000 /dev/zero > theirs; mkdir into")

    def advance(progress, n):
        progress.done += n
        if progress.done > 5_000_000:
            loop.call_soon_threadsafe(under_way.set)
            time.sleep(0.05)

    monkeypatch.setattr(_progress.Progress, "advance", advance)
    task = asyncio.create_task(box.aio.push(home, "into") if op == "push" else box.aio.pull("theirs", home))
    await under_way.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (listing(box), os.listdir(home), os.listdir(shared)) == (["theirs"], ["large"], before)


def test_a_large_file_that_changes_under_the_push_does_not_land(box, tmp_path, monkeypatch):
    home = trees.write(tmp_path / "home", {"large": bytes(9_000_000)})
    monkeypatch.setattr(_progress.Progress, "advance", lambda *_: os.truncate(home / "large", 9_000_001))
    with pytest.raises(Conflict, match="changed while it was being pushed"):
        box.push(home)
    assert listing(box) == []


def test_a_thousand_files_take_few_round_trips(box, tmp_path, monkeypatch):
    box.aio._keeper.box.shared_folder = None
    asked, request = [], channel.TransferChannel.request
    monkeypatch.setattr(
        channel.TransferChannel, "request", lambda *call: (asked.append(call[1]), request(*call))
    )
    home = trees.write(tmp_path / "home", {f"{n % 30}/{n}": "text" for n in range(1000)})
    assert len(box.push(home).copied) == 1000
    assert len(asked) <= 4


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(monkeypatch, capsys, terminal):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(_progress, "_QUIET_FOR", 0.01)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    shown = ""
    with _progress.Progress("[copying]", 10, unit="items") as bar:
        bar.advance(3)
        while bar._thread and "3/10" not in shown:
            time.sleep(0.01)
            shown += capsys.readouterr().err
    assert ("[copying]" in shown + capsys.readouterr().err) == terminal


def test_prune_deletes_only_what_the_host_deleted_and_the_box_left_alone(box, tmp_path):
    home = trees.write(tmp_path / "home", dict.fromkeys(["gone", "d/gone", "edited", "stays", "hidden"], "x"))
    box.push(home)
    box.run("echo work | tee edited stays d/new").check()
    for name in ("gone", "d/gone", "edited"):
        (home / name).unlink()
    (home / "d").rmdir()
    report = box.push(home, prune=True, exclude=["hidden"])
    assert (report.deleted, report.kept) == (["d/gone", "gone"], ["edited", "stays"])
    assert listing(box) == ["d/new", "edited", "hidden", "stays"]
    assert box.diff().deleted == []


def test_keep_out_refuses_a_file_that_holds_a_secret_only_in_its_block(box, home):
    trees.write(home, {"d/client.py": "x = 1\n" * 20_000 + "key = 'real-0123456789'\n"})
    with keep_out([Secret("KEY", "real-0123456789", ["a.test"])]):
        with pytest.raises(InvalidArgument, match=r"'d/client\.py' holds the value of KEY"):
            box.push(home)
        assert not box.run("grep -rq real-01234 .").ok
        box.push(home, exclude=["client.py"])
    assert box.push(home).copied == ["d/client.py"]
