"""sandlot beside other ways to run an agent's commands. None of the Python ones isolates anything.

python benchmarks/peers.py [--chart FILE.svg]

It installs them into a scratch folder, and runs them in a cell that has Docker and no network. That needs
root. For anyone else, Docker is left out.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import chart
from contenders import PEERS, Contender, DockerExec, Floor, SandboxRuntime, Sandlot, Stock
from harness import Row, clear_environment, ratio, report, timed

import cli

PACKAGES = ["swe-rex", "openai-agents"]
SCRIPTS = Path(__file__).absolute().parent.parent / "scripts"
SMALL = "a line of a small source file\n" * 100
LARGE = "a line of a large data file, 32\n" * (1 << 19)
FILES, BOXES = 1000, 20


def command(text: str, place: Contender) -> float:
    return timed(lambda: place.run(text))()


def both_ways(text: str, place: Contender) -> float:
    def work() -> None:
        place.write("a.txt", text)
        assert place.read("a.txt") == text

    return timed(work)()


def first_command(make: Callable[[], Contender]) -> float:
    start = time.perf_counter()
    with contextlib.closing(make()) as place:
        place.run("true")
        return time.perf_counter() - start


def copy_in(tree: Path, place: Contender) -> float:
    return timed(lambda: place.send(tree, os.urandom(4).hex()))()


def fork(tree: Path, place: Contender) -> float:
    with contextlib.closing(type(place)()) as parent:
        parent.send(tree, "tree")
        return first_command(lambda: parent.fork(tree, "tree"))


def many(place: Contender) -> float:
    with ThreadPoolExecutor(4) as threads:
        return timed(lambda: list(threads.map(first_command, [type(place)] * BOXES)))()


def rows(scratch: Path, picture: Path | None) -> Iterator[Row]:
    (tree := scratch / "tree").mkdir()
    for number in range(FILES):
        (tree / f"{number}.py").write_text(SMALL)
    # With each, how many rounds of how many samples.
    tasks: dict[str, tuple[Callable[[Contender], float], int, int]] = {
        "`true`": (partial(command, "true"), 30, 10),
        "`/bin/true`": (partial(command, "/bin/true"), 30, 10),
        "`echo a | cat`": (partial(command, "echo a | cat"), 30, 10),
        "write and read 3 KB": (partial(both_ways, SMALL), 8, 5),
        "write and read 16 MiB": (partial(both_ways, LARGE), 5, 1),
        "50 MB of output": (partial(command, "yes | head -c 50000000"), 5, 1),
        f"copy in {FILES:,} files": (partial(copy_in, tree), 3, 1),
        "create to first command": (lambda place: first_command(type(place)), 8, 1),
        f"fork with {FILES:,} files": (partial(fork, tree), 3, 1),
        f"finish {BOXES} boxes, 4 at a time": (many, 3, 1),
    }
    ratios: dict[str, dict[str, float]] = {name: {} for name in tasks}
    for peer in PEERS:
        if peer is DockerExec and "SANDLOT_TEST_REGISTRY" not in os.environ:
            continue
        with contextlib.closing(Sandlot()) as ours, contextlib.closing(peer()) as theirs:
            for name, (task, rounds, block) in tasks.items():
                # Stock runs its commands in a sandlot box, so there is nothing to beat.
                most = {Floor: 1.2, Stock: None}.get(peer, 1) if name == "`true`" else None
                # Their commands take a hundred times as long, and vary less.
                each = 1 if peer in (SandboxRuntime, DockerExec) else block
                sides = partial(task, ours), partial(task, theirs)
                row = ratio(f"{name}, against {peer.name}", *sides, most=most, rounds=rounds, block=each)
                ratios[name][peer.name] = row.value
                yield row
    if picture:
        chart.draw(ratios, picture)


def install_and_run() -> int:
    cell = ["test-engines", "docker"] if os.geteuid() == 0 else ["test-hosted"]
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "install", "-qq", "--target", f"{folder}/peers"]
        subprocess.run([*pip, *PACKAGES], check=True)
        srt, _ = cli.install(Path(folder))
        again = [sys.executable, os.path.abspath(__file__), *sys.argv[1:], "--installed", folder, srt]
        return subprocess.call([str(SCRIPTS / cell[0]), *cell[1:], "--exec", *again])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path, help="where to draw the results, from the top of the checkout")
    parser.add_argument("--installed", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    clear_environment()
    if not given.installed:
        sys.exit(install_and_run())
    scratch, SandboxRuntime.program = given.installed
    sys.path.append(f"{scratch}/peers")
    report(rows(Path(scratch), given.chart))
