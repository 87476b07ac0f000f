"""`sandlot mcp --push`: each box starts with the project, set up."""

import os

import pytest

from support import trees
from support.mcp_servers import over_stdio


@pytest.mark.slow
async def test_it_is_pushed_before_the_setup_without_the_file_of_secrets(own_state, tmp_path):
    project = trees.write(tmp_path / "project", {"a": "one\n", "keys": "KEY=a-dummy-value-of-usual-length\n"})
    flags = ["--push", project, "--setup", "cp a copy", "--root", project, "--allow-write"]
    flags += ["--secret", "KEY@a.test", "--env-file", project / "keys"]
    async with over_stdio(*flags) as mcp:
        assert (await mcp.text("run", command="ls; echo two > a")).split() == ["a", "copy"]
        await mcp.text("diff")
        await mcp.text("apply")
    assert (sorted(os.listdir(project)), (project / "a").read_text()) == (["a", "keys"], "two\n")
