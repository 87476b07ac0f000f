"""What the host's git would run from the working tree is flagged, and written only when it is named."""

import pytest

from support import trees
from support.git_repositories import SUBMODULE, make, sh
from support.mcp_servers import in_process

# The host's set-up, and a path that it makes git run or obey.
CASES = {
    "hooksPath": ("git config core.hooksPath scripts/hooks", "scripts/hooks/post-index-change"),
    "other spelling": ("git config core.hooksPath ./scripts/../hooks/", "Hooks/pre-commit"),
    "absolute": ('git config core.hooksPath "$PWD/hooks"', "hooks/lib/shared.sh"),
    "the top itself": ("git config core.hooksPath .", "pre-commit"),
    "global": ("git config --global core.hooksPath hooks", "hooks/pre-push"),
    "included": ("git config include.path ../shared; git config -f shared core.hooksPath h", "h/pre-push"),
    "the included file": ("git config includeIf.onbranch:later.path ../tools/config", "tools/config"),
    "linked folder": ("mkdir real; ln -s real hooks; git config core.hooksPath hooks", "real/pre-commit"),
    "linked hook": ("ln -s ../../run.sh .git/hooks/pre-commit", "run.sh"),
    "linked .git/hooks": ("rm -r .git/hooks; ln -s ../hooks .git/hooks", "hooks/pre-commit"),
    "nested": ("git init -q d/e/inner; git -C d/e/inner config core.hooksPath h", "d/e/inner/h/pre-commit"),
    "submodule": (SUBMODULE + "git -C d/sub/deep config core.hooksPath ../../../h", "h/pre-commit"),
    "fsmonitor": ("git config core.fsmonitor tools/watch", "tools/watch"),
    "filter": (
        """git config filter.x.clean "sh -c 'python3 \\"my tools/clean.py\\" %f'" """,
        "my tools/clean.py",
    ),
    "textconv": ("git config diff.x.textconv 'python3 -m tools.show'", "tools/show.py"),
    "merge driver": ("git config merge.x.driver '$(git rev-parse --show-toplevel)/run.sh %A'", "run.sh"),
    "bare repository": ("git init -q --bare d/bare", "d/bare/config"),
    "new bare repository": ("", "d/HEAD"),
    "linked .envrc": ("ln -s d/b.txt .envrc", "d/b.txt"),
}

pytestmark = pytest.mark.usefixtures("git_home")


@pytest.fixture
def box(sandlot_create):
    return sandlot_create("bubblewrap")


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_it_is_held_back_until_it_is_named(box, tmp_path, case):
    script, path = CASES[case]
    root = make(tmp_path / "r", script)
    box.push(root)
    for each in (path, "a.txt", "scripts/build.sh"):
        box.files.write(each, "from the box")
    changes = box.diff()
    assert changes.flagged == [path]
    report = changes.apply()
    assert (report.copied, report.flagged) == (["a.txt", "scripts/build.sh"], [path])
    assert path in box.pull(".", root, overwrite=True).flagged
    assert not (root / path).exists() or (root / path).read_text() != "from the box"
    assert changes.apply([path]).copied == [path]


def test_git_runs_no_hook_of_the_boxs_even_through_a_link_above_the_folder(box, tmp_path):
    root = make(tmp_path / "r", "git config core.hooksPath d/scripts/hooks")
    box.push(root / "d")
    box.files.write("other/hooks/post-commit", f"#!/bin/sh\ntouch {tmp_path}/ran\n")
    box.run("chmod +x other/hooks/*; ln -s other scripts").check()
    changes = box.diff()
    assert changes.apply().flagged == ["scripts"]
    sh(root, "git commit -q --allow-empty -m Third")
    assert not (tmp_path / "ran").exists()
    changes.apply(["scripts"])
    sh(root, "git commit -q --allow-empty -m Fourth")
    assert (tmp_path / "ran").exists()


def test_a_folder_that_a_command_only_mentions_is_not_flagged(box, tmp_path):
    root = make(tmp_path / "r", "git config alias.t '!make -C d'; git config alias.l 'log a.txt'")
    box.push(root)
    box.run("echo x | tee d/b.txt a.txt").check()
    assert box.diff().flagged == []


async def test_a_model_cannot_name_the_hooks(tmp_path):
    root = make(tmp_path / "r", "git config core.hooksPath scripts/hooks")
    async with in_process(root=root, allow_write=True) as mcp:
        await mcp.text("push")
        await mcp.text("run", command="mkdir -p scripts/hooks; touch scripts/hooks/pre-commit")
        await mcp.text("diff")
        assert "unprompted" in await mcp.error("apply", paths=["scripts/hooks"])
        assert "unprompted" in await mcp.error("pull", remote="scripts/hooks", local="scripts/hooks")
    assert "scripts/hooks/pre-commit" not in trees.read(root)
