"""With no flags, a user's CSV becomes a chart and a workbook on their machine, or else nothing is widened."""

import openpyxl
import pytest
from PIL import Image

from sandlot import Sandbox
from support import trees
from support.mcp_servers import MODES, User, over_stdio

pytestmark = pytest.mark.slow
SALES = "region,amount\nnorth,10\nsouth,5\nnorth,2.5\n"
ANALYSIS = """
%pip install -q pandas matplotlib openpyxl
import os, pandas
totals = pandas.read_csv("sales.csv").groupby("region").sum()
os.mkdir("out")
totals.to_excel("out/totals.xlsx")
totals.plot.bar().figure.savefig("out/totals.png")
"""


@pytest.fixture
def folder(own_state, tmp_path):
    return trees.write(tmp_path / "Documents", {"sales.csv": SALES})


async def test_a_user_who_agrees_gets_a_chart_and_a_workbook(folder):
    async with over_stdio(user=(user := User(True, True, True)), cwd="/") as mcp:
        await mcp.text("push", local=str(folder / "sales.csv"))
        result = await mcp.result("python", code=ANALYSIS)
        while (state := result.structured_content or {}).get("running"):
            result = await mcp.result("read_process", process=state["process"], wait=60)
        assert [block.type for block in result.content] == ["text", "image", "resource_link", "resource_link"]
        await mcp.text("pull", remote="out", local=str(folder))
    share, allow, save = user.asked
    assert "sales.csv" in share and "`@pip`" in allow and "`totals.png`, `totals.xlsx`" in save
    rows = openpyxl.load_workbook(folder / "totals.xlsx").active.values
    assert list(rows) == [("region", "amount"), ("north", 12.5), ("south", 5)]
    with Image.open(folder / "totals.png") as chart:
        assert (31, 119, 180) in dict(map(reversed, chart.convert("RGB").getcolors(1 << 16)))


@pytest.mark.parametrize("mode", MODES)
async def test_with_a_user_who_declines_nothing_is_widened(folder, mode):
    async with over_stdio(user=(user := User()), mode=mode, cwd=folder) as mcp:
        assert f"--root {folder}" in await mcp.error("push", local="sales.csv")
        assert "--allow @pip" in await mcp.error("python", code=ANALYSIS)
        await mcp.text("write_file", path="totals.csv", content="")
        assert f"--root {folder} --allow-write" in await mcp.error("pull", remote="totals.csv")
        assert await mcp.text("run", command="ls") == "totals.csv"
        with Sandbox.attach(Sandbox.list()[0].id) as box:
            assert (box.info.network, box.info.added) == ("none", ())
    assert len(user.asked) == 3 and [path.name for path in folder.iterdir()] == ["sales.csv"]
