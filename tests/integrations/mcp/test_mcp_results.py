"""What the model is told of its box, and how files in it reach the user."""

import base64

import pytest
from mcp import MCPError

from support import trees
from support.mcp_servers import EVERYTHING, MODES, in_process
from support.pictures import PNG


def links(result):
    return {block.name: block for block in result.content if block.type == "resource_link"}


async def test_the_instructions_describe_this_box(tmp_path):
    create = {"mounts": {"/data": tmp_path}, "memory": "300MiB", "network": ["a.test"], "deny": ["b.test"]}
    create["approximate_limits"] = True
    async with in_process(create=create, ask=EVERYTHING) as mcp:
        told = mcp.client.instructions
        version = await mcp.text(
            "run", command="python -c 'import sys; print(*sys.version_info[:2], sep=\".\")'"
        )
    for part in (
        "at /data.",
        "memory 300 MiB",
        "only a.test",
        "never reach b.test",
        f"Python {version}.",
        "are pip",
    ):
        assert part in told
    assert len(told) < 2048


@pytest.mark.parametrize("mode", MODES)
async def test_new_files_are_linked_once_and_can_be_read(mode):
    script = f"import os; os.makedirs('out/a b'); open('out/a b/é#?.png', 'wb').write({PNG!r})"
    async with in_process(mode=mode) as mcp:
        assert (await mcp.client.list_resources()).resources == []
        assert list(links(await mcp.result("write_file", path="make.py", content=script))) == ["make.py"]
        (chart,) = links(await mcp.result("run", command="python make.py; sleep 0.05")).values()
        assert (chart.name, chart.mime_type, chart.size) == ("out/a b/é#?.png", "image/png", len(PNG))
        assert base64.b64decode((await mcp.client.read_resource(chart.uri)).contents[0].blob) == PNG
        assert not links(await mcp.result("run", command="sleep 0.05"))
        table = links(await mcp.result("python", code="open('/tmp/t.csv', 'w').write('é\\r\\n');"))[
            "/tmp/t.csv"
        ]
        assert (await mcp.client.read_resource(table.uri)).contents[0].text == "é\r\n"
        assert not links(await mcp.result("read_file", path="/tmp/t.csv"))
        listed = (await mcp.client.list_resources(cache_mode="bypass")).resources
        assert [each.name for each in listed] == ["/tmp/t.csv", chart.name, "make.py"]


async def test_a_pdf_is_linked_for_the_user_and_described_to_the_model():
    async with in_process() as mcp:
        await mcp.text("write_file", path="a.pdf", content="%PDF-1.4\n1 0 obj\n")
        result = await mcp.result("read_file", path="a.pdf")
    assert "pypdf" in result.content[0].text and links(result)["a.pdf"].mime_type == "application/pdf"


async def test_neither_an_encoding_nor_a_diff_gives_a_documents_bytes(tmp_path):
    async with in_process(root=trees.write(tmp_path / "root", {"z": ""})) as mcp:
        await mcp.text("push")
        await mcp.text(
            "run", command="echo '%PDF-1.4' > 'my report.pdf'; echo text > z; python -m zipfile -c a.xlsx z"
        )
        assert "is a workbook" in await mcp.error("read_file", path="a.xlsx", encoding="cp1252")
        patch = await mcp.text("diff")
    assert "%PDF" not in patch and "A my report.pdf" in patch and patch.endswith("+text")


async def test_a_resource_is_exact_bounded_and_never_a_page():
    async def read(path):
        return (await mcp.client.read_resource(f"sandlot://default/workspace/{path}")).contents[0]

    async with in_process() as mcp:
        await mcp.text(
            "run", command="printf '\\x80' > a.csv; touch a.html a.svg; truncate -s 8M big; mkfifo pipe"
        )
        assert base64.b64decode((await read("a.csv")).blob) == b"\x80"
        assert [(await read(path)).mime_type for path in ("a.html", "a.svg")] == ["text/plain"] * 2
        for path, said in (
            ("big", "pull"),
            ("no", "No such file"),
            ("", "directory"),
            ("pipe", "can't be read"),
        ):
            with pytest.raises(MCPError, match=said):
                await read(path)
        for uri, said in (
            ("file:///etc/hostname", "has the form"),
            ("sandlot://other/etc/hosts", "no sandbox"),
        ):
            with pytest.raises(MCPError, match=said):
                await mcp.client.read_resource(uri)


async def test_transfers_say_where_files_landed_and_a_diff_starts_with_its_files(tmp_path):
    root = trees.write(tmp_path / "root", {".gitignore": "data/\n", "data/a.csv": "1", "old": "", "z": "1\n"})
    async with in_process(root=root, allow_write=True) as mcp:
        pushed = await mcp.text("push", remote="project")
        assert f"{root} is at /workspace/project" in pushed and "Left out by ignore rules: data/" in pushed
        assert (await mcp.data("push", local="data/a.csv", remote="/tmp/b.csv"))["to"] == "/tmp/b.csv"
        await mcp.text("run", command="cd project; seq 20000 > a; rm old; echo 2 > z")
        assert (await mcp.text("diff")).split("\n")[1:4] == ["D old", "M z", "A a"]
        assert f"is at {root}/out/z on" in await mcp.text("pull", remote="project/z", local="out/")
        pulled = await mcp.text("pull", remote="project", local="all", exclude=["a"])
        assert f"is at {root}/all on" in pulled and "Left out, as you asked: a" in pulled
        assert (await mcp.data("apply"))["to"] == str(root)
