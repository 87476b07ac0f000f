"""How many round trips each call costs on the hosted providers, against their stand-ins.

    python benchmarks/hosted.py [PROVIDER ...]

Each call is timed with 50 ms added to every round trip, and without. The difference, in units of 50 ms, is
the figure. It says nothing of how fast the real services are.
"""

import importlib
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

from harness import Row, clear_environment, report, timed

from sandlot import Sandbox, run_sync
from sandlot.tools import TOOLS

ROOT = Path(__file__).resolve().parent.parent
PROVIDERS = ("daytona", "e2b", "modal")
LATENCY = 0.05


def trips(name: str, service: Any, work: Callable[[], object], *, most: int | None, rounds: int) -> Row:
    samples: dict[float, list[float]] = {0: [], LATENCY: []}
    requests = []
    work()
    for _ in range(rounds):
        for latency, times in samples.items():
            service.latency(latency)
            service.calls()
            times.append(timed(work)())
        requests.append(len(service.calls()))
    service.latency(0)
    # The quickest of each, since noise only adds, and a difference would double it.
    near, far = map(min, samples.values())
    detail = f"{far * 1000:.0f} ms against {near * 1000:.0f} ms; requests: {statistics.median(requests):g}"
    return Row(name, detail, (far - near) / LATENCY, most, "round trips")


def rows(provider: str, service: Any, project: Path) -> Iterator[Row]:
    tools, numbers = {tool.name: tool for tool in TOOLS}, count()
    with Sandbox.create(provider) as box:

        def tool(name: str, **arguments: object) -> Callable[[], None]:
            def call() -> None:
                result = run_sync(tools[name].call(box.aio, arguments))
                assert not result.is_error, result.text

            return call

        for name, work in {
            "`run`": lambda: box.run("echo hello").check(),
            "the tool `write_file`": tool("write_file", path="a.txt", content="the end\n"),
            "the tool `read_file`": tool("read_file", path="a.txt"),
            "the tool `edit_file`": tool("edit_file", path="a.txt", old="end", new="x end"),
            "the tool `list_files`": tool("list_files"),
            "the tool `search`": tool("search", pattern="end"),
            "`python`": lambda: box.python("1 + 1"),
        }.items():
            yield trips(f"{provider}: {name}", service, work, most=2, rounds=9)
        yield trips(
            f"{provider}: `push` of 1,000 small files",
            service,
            lambda: box.push(project, f"copy-{next(numbers)}"),
            most=10,
            rounds=5,
        )
    yield trips(
        f"{provider}: create and close",
        service,
        lambda: Sandbox.create(provider).close(),
        most=None,
        rounds=5,
    )


def all_rows(providers: list[str], stand_in: Any) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(1000):
            (folder := Path(scratch, f"folder{number % 30}")).mkdir(exist_ok=True)
            (folder / f"file{number}.txt").write_text(os.urandom(200).hex())
        for provider in providers:
            with stand_in(provider) as service:
                yield from rows(provider, service, Path(scratch))


def main() -> None:
    if unknown := set(sys.argv[1:]) - set(PROVIDERS):
        sys.exit(f"There is no stand-in for {unknown.pop()}. Choose from: {', '.join(PROVIDERS)}.")
    sys.path.append(str(ROOT / "tests"))
    control = importlib.import_module("hosted.control")
    if not control.is_offline():
        # So that no SDK can reach its real service, or find a real key.
        script = str(ROOT / "scripts" / "test-hosted")
        os.execv(script, [script, "--exec", sys.executable, os.path.abspath(__file__), *sys.argv[1:]])
    clear_environment()
    report(all_rows(sys.argv[1:] or list(PROVIDERS), control.StandIn))


if __name__ == "__main__":
    main()
