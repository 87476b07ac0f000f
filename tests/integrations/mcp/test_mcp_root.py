"""The MCP server's tools that reach the host."""

import asyncio
import os

import pytest

from support.mcp_servers import in_process


@pytest.fixture
def root(tmp_path):
    (root := tmp_path / "root").mkdir()
    (root / "a.txt").write_text("one\n")
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside" / "private").write_text("private")
    return root


async def test_apply_writes_the_diff_that_was_shown(root):
    (root / ".env").write_text("KEY=1")
    async with in_process(root=root, allow_write=True) as mcp:
        pushed = await mcp.data("push")
        assert (pushed["copied"], pushed["left_out_as_secrets"]) == (["a.txt"], [".env"])
        assert "Call diff first" in await mcp.error("apply")
        await mcp.text("run", command="echo two > a.txt; cp /bin/ls binary; echo > $'\\xff'")
        stale, shown = await mcp.data("diff"), await mcp.data("diff")
        assert "-one\n+two\n" in shown["patch"] and "Binary file" in shown["patch"]
        assert (shown["added"], shown["modified"], shown["next_offset"]) == (2, 1, None)
        await mcp.text("run", command="echo three > a.txt; touch unseen")
        assert "Nothing was written" in await mcp.error("apply", diff=stale["diff"])
        assert (await mcp.data("apply", paths=["a.txt"]))["copied"] == ["a.txt"]
        assert (await mcp.data("apply", diff=shown["diff"]))["copied"] == ["binary", "\\udcff"]
    assert (root / "a.txt").read_text() == "two\n"
    assert not (root / "unseen").exists()


async def test_a_diffs_pages_are_of_one_moment(root):
    async with in_process(root=root) as mcp:
        await mcp.text("push")
        await mcp.text("run", command="seq 20000 > long")
        page = await mcp.data("diff")
        await mcp.text("run", command="rm long")
        patch = page["patch"]
        while page["next_offset"]:
            page = await mcp.data("diff", offset=page["next_offset"])
            patch += page["patch"]
    assert patch.endswith("".join(f"+{n}\n" for n in range(1, 20001)))


async def test_the_users_own_changes_are_kept(root):
    async with in_process(root=root, allow_write=True) as mcp:
        await mcp.text("push")
        await mcp.text("write_file", path="a.txt", content="box")
        await mcp.text("diff")
        (root / "a.txt").write_text("user")
        assert "changed since the push" in await mcp.error("apply")
        assert "overwrite" in await mcp.error("pull", remote="a.txt")
        assert (root / "a.txt").read_text() == "user"
        await mcp.text("pull", remote="a.txt", local="new/")
        await mcp.text("pull", remote="a.txt", local=str(root / "a.txt"), overwrite=True)
    assert (root / "a.txt").read_text() == (root / "new/a.txt").read_text() == "box"


async def test_no_path_leads_out_of_the_root(root, monkeypatch):
    outside = root.parent / "outside"
    monkeypatch.setenv("HOME", str(outside))
    (root / "out").symlink_to(outside)
    (root / "file").symlink_to(outside / "private")
    (root / "dangling").symlink_to(outside / "new")
    (root / "loop").symlink_to("loop")
    (root.parent / "root2").mkdir()
    paths = ["..", "../outside", str(outside), "~", "~/private", "out", "out/private", "out/new/", "file"]
    paths += ["dangling", "out/../outside", "missing/../out", "loop/../out", "../root2", "../missing"]
    async with in_process(root=root, allow_write=True) as mcp:
        await mcp.text("write_file", path="mine", content="box")
        for path in paths:
            assert "leads outside" in await mcp.error("push", local=path), path
            assert "leads outside" in await mcp.error("pull", remote="mine", local=path, overwrite=True), path
        assert "not a path" in await mcp.error("push", local="a\0")
        assert "No such file" in await mcp.error("push", local="missing")
        await mcp.text("push")
        assert "No such file" in await mcp.error("run", command="cat file")
        await mcp.text("run", command="mkdir -p d/out; touch d/out/x; ln -s .. d/up")
        assert len((await mcp.data("pull", remote="d", overwrite=True))["refused"]) == 2
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("private", "private")]


async def test_a_link_cannot_be_put_in_place_between_check_and_use(root):
    """Each link is harmless when it is written. Together they lead to one of the user's, and so out."""
    (root / "out").symlink_to(root.parent / "outside")
    async with in_process(root=root, allow_write=True) as mcp:
        for n in range(10):
            await mcp.text("run", command=f"mkdir {n}a {n}b; ln -s n{n}/out {n}a/m{n}; ln -s . {n}b/n{n}")
            await mcp.text("pull", remote=f"{n}a")
            _, pushed = await asyncio.gather(
                mcp.text("pull", remote=f"{n}b"), mcp.error("push", local=f"m{n}", remote="got")
            )
            assert "leads outside" in pushed or "No such file" in pushed


async def test_apply_does_not_follow_a_link_that_took_the_pushed_folders_place(root):
    for folder in "sub", "other":
        (root / folder).mkdir()
    async with in_process(root=root, allow_write=True) as mcp:
        await mcp.text("push", local="sub/")
        await mcp.text("write_file", path="new", content="box")
        await mcp.text("diff")
        (root / "sub").rmdir()
        for target in root.parent / "outside", root / "other":
            (root / "sub").symlink_to(target)
            assert "another folder" in await mcp.error("apply")
            assert not (target / "new").exists()
            (root / "sub").unlink()
        (root / "sub").mkdir()
        assert (await mcp.data("apply"))["copied"] == ["new"]


async def test_a_model_cannot_name_what_the_host_runs_unprompted(root):
    (root / ".claude").mkdir()
    (root / "alias").symlink_to(".claude")
    async with in_process(root=root, allow_write=True) as mcp:
        await mcp.text("push")
        await mcp.text("run", command="echo {} | tee .mcp.json .claude/settings.json plain")
        assert (await mcp.data("diff"))["never_applied"] == [".claude/settings.json", ".mcp.json"]
        for tool, arguments in [
            ("pull", {"remote": ".mcp.json"}),
            ("pull", {"remote": "x/../.mcp.json/.", "local": "new/"}),
            ("pull", {"remote": "plain", "local": ".MCP.json"}),
            ("pull", {"remote": "plain", "local": "alias/settings.json"}),
            ("pull", {"remote": ".", "local": ".claude"}),
            ("push", {"local": ".claude", "remote": "c"}),
            ("apply", {"paths": ["./.mcp.json"]}),
            ("apply", {"paths": ["plain", ".claude"]}),
        ]:
            assert "unprompted" in await mcp.error(tool, **arguments), arguments
        assert len((await mcp.data("apply", paths=["."]))["refused"]) == 2
        assert len((await mcp.data("pull", remote="."))["refused"]) == 2
    assert sorted(os.listdir(root)) == [".claude", "a.txt", "alias", "plain"]
    assert os.listdir(root / ".claude") == []


async def test_sandlots_own_state_is_not_part_of_the_root(own_state):
    async with in_process(root=own_state.parent) as mcp:
        assert "own state" in await mcp.error("push", local="state/boxes")
        assert (await mcp.data("push"))["count"] == 0


async def test_a_model_cannot_get_secrets_by_naming_them(root):
    keys = "sub/my [k]eys *"
    files = [".env", ".aws/config", ".config/gh/hosts.yml", ".git/config", "deploy.pem", keys]
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("-----BEGIN PRIVATE KEY-----" if name == "deploy.pem" else "KEY=real")
    (root / "alias").symlink_to(".env")
    async with in_process(root=root, private=(root / keys,), allow_write=True) as mcp:
        for path in *files, ".aws", ".config", ".config/gh/", ".git", "alias":
            assert "secrets" in await mcp.error("push", local=path), path
        await mcp.text("push", exclude=["!*"])
        await mcp.text("push", local="sub", remote="again")
        assert await mcp.text("run", command="find -type f") == "./a.txt"
        await mcp.text("write_file", path=keys, content="KEY=other")
        assert (await mcp.data("diff", remote="."))["added"] == 0
        await mcp.text("pull", remote=".", overwrite=True)
    assert (root / keys).read_text() == "KEY=real"
