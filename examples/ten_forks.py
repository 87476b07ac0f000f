"""Try ten fixes at once, each in a fork of one box, and keep the one that passes the tests.

    python examples/ten_forks.py

Here the fixes are a fixed list. In real use, an agent would propose them. The example works on a temporary
copy of a sample project.
"""

import asyncio
import shutil
import tempfile
from pathlib import Path

from sandlot import AsyncSandbox, printable

SAMPLE = Path(__file__).resolve().with_name("broken_project")
FIXES = [
    "ordered[middle - 1]",
    "ordered[middle + 1]",
    "sum(ordered) / len(ordered)",
    "(ordered[0] + ordered[-1]) / 2",
    "(ordered[middle] + ordered[middle - 1]) / 2",
    "ordered[middle] - 1",
    "(ordered[middle] + ordered[-middle - 1]) / 2",
    "values[middle]",
    "max(ordered) / 3",
    "median(values)",
]


async def passes(box: AsyncSandbox, fix: str) -> bool:
    await box.files.edit("stats.py", "ordered[middle]", fix)
    return (await box.run("python -m unittest", timeout=30)).ok


async def main(project: Path) -> None:
    async with await AsyncSandbox.create() as box:
        await box.push(project)
        async with await box.fork(len(FIXES)) as forks:
            verdicts = await asyncio.gather(*map(passes, forks, FIXES))
            for fix, passed in zip(FIXES, verdicts, strict=True):
                print("pass" if passed else "fail", fix)
            best = await forks[verdicts.index(True)].diff(since="fork")
        await asyncio.to_thread(best.apply, to=box)
        # The parent now has the fix, and could go on working. Its own diff is against your folder.
        changes = await box.diff()
    print(f"\n{printable(changes.patch.decode())}")
    print(changes.apply())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(shutil.copytree(SAMPLE, Path(scratch, "project")))))
