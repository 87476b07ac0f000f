import os

import pytest

from sandlot import Conflict, InvalidArgument, TooLarge
from support import trees


@pytest.fixture(params=["bubblewrap", "subprocess"])
def box(request, sandlot_create):
    return sandlot_create(request.param)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_a_file_takes_the_new_path_unless_that_is_a_folder(box, out):
    box.run("echo x > f; ln -s f link").check()
    for local in (out / "deep/renamed", out, f"{out}/made/"):
        box.pull("f", local)
    assert box.pull("link", out).copied == ["link"]
    assert trees.contents(out) == dict.fromkeys(["deep/renamed", "f", "made/f", "link"], "x\n")


def test_only_what_a_pull_wrote_is_replaced(box, sandlot_create, out):
    box.run("echo 1 > a; echo 1 > b").check()
    box.pull(".", out)
    box.run("echo 2 > a").check()
    report = box.pull(".", out)
    assert (report.copied, report.unchanged) == (["a"], 1)
    other = sandlot_create("bubblewrap")
    other.run("echo 3 > a; echo 3 > b; echo 3 > c").check()
    assert other.pull("a", out).copied == ["a"]
    times = (out / "b").stat()
    (out / "b").write_text("m\n")
    os.utime(out / "b", ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(Conflict, match=r"'b'.*overwrite=True"):
        other.pull(".", out)
    assert trees.contents(out) == {"a": "3\n", "b": "m\n"}
    assert other.pull(".", out, overwrite=True).copied == ["b", "c"]


def test_links_that_leave_the_target_are_reported(box, out, tmp_path):
    trees.write(out, {"theirs": f"-> {tmp_path}", "sub/exit": "-> ../.."})
    box.run(
        "mkdir d; ln -s ../../x l; ln -s /etc abs; ln -s .. d/up; ln -s d/up/.. sly; ln -s theirs/x via;"
        "ln -s sub alias; ln -s alias/exit chain; ln -s .git/hooks hooks; ln -s ../d d/fine"
    ).check()
    report = box.pull(".", out)
    assert report.copied == ["alias", "d/fine", "d/up"]
    assert list(report.refused) == ["abs", "chain", "hooks", "l", "sly", "via"]
    assert "points outside the folder" in report.refused["l"]


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_link_already_in_the_target_is_not_followed(box, out, tmp_path, overwrite):
    outside = trees.write(tmp_path / "outside", {"f": "mine"})
    trees.write(out, {"d": "-> ../outside", "f": "-> ../outside/f"})
    box.run("mkdir d; echo box > d/f; echo box > f").check()
    if overwrite:
        assert list(box.pull(".", out, overwrite=True).refused) == ["d"]
        assert trees.contents(out)["f"] == "box\n"
    else:
        with pytest.raises(Conflict):
            box.pull(".", out)
    assert trees.contents(outside) == {"f": "mine"}


def test_special_files_and_bits_stay_in_the_box(box, out):
    box.run("mkfifo pipe; touch tool; chmod 6755 tool; mkdir -m 3755 d").check()
    assert list(box.pull(".", out).refused) == ["pipe"]
    assert {name: facts[0] & 0o7777 for name, facts in trees.read(out).items()} == {"tool": 0o755, "d": 0o755}
    with pytest.raises(InvalidArgument, match="FIFO"):
        box.pull("pipe", out)


def test_git_and_sandlots_own_folders_are_never_written(box, out, monkeypatch):
    box.run(
        "mkdir -p .git/hooks s/.GiT state config/sandlot; touch .git/hooks/x s/.GiT/x s/.git state/x f"
    ).check()
    box.run("touch config/sandlot/sandlot.toml").check()
    monkeypatch.setenv("SANDLOT_HOME", str(out / "state"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(out / "config"))
    report = box.pull(".", out, overwrite=True, include=[".git", "state"])
    assert report.copied == ["f"]
    assert list(report.refused) == [".git", "config/sandlot", "s/.GiT", "s/.git", "state"]
    for remote, local in ((".git", out / ".git"), ("f", out / ".git/config"), ("f", out / "state")):
        with pytest.raises(InvalidArgument, match="Nothing can be pulled to"):
            box.pull(remote, local)


def test_a_link_cant_redirect_sandlots_config(box, out, monkeypatch):
    box.run("mkdir -p x/sandlot; touch x/sandlot/sandlot.toml; ln -s x config").check()
    monkeypatch.setenv("XDG_CONFIG_HOME", str(out / "config"))
    assert list(box.pull(".", out).refused) == ["config"]


def test_what_tools_run_unprompted_is_written_only_when_named(box, out):
    box.run("mkdir -p s/.claude .VSCode; touch .envrc .mcp.json s/.claude/x .VSCode/tasks.json f").check()
    report = box.pull(".", out, include="s")
    assert (report.copied, report.flagged) == (
        ["f"],
        [".VSCode/tasks.json", ".envrc", ".mcp.json", "s/.claude/x"],
    )
    assert box.pull(".", out, include="s/.claude/").copied == ["s/.claude/x"]
    assert box.pull(".envrc", out).copied == [".envrc"]


def test_limits_refuse_before_anything_is_written(box, out):
    box.run("mkdir many; touch many/{1..20}; truncate -s 900M sparse").check()
    with pytest.raises(TooLarge, match="max_size"):
        box.pull(".", out, max_size="100MB")
    with pytest.raises(TooLarge, match="max_files"):
        box.pull("many", out, max_files=19)
    assert len(box.pull(".", out, exclude="sparse", dry_run=True).copied) == 20
    assert not out.exists()


def test_a_missing_path_is_an_error(box, out):
    with pytest.raises(FileNotFoundError, match="nope"):
        box.pull("nope", out)
    assert not out.exists()
