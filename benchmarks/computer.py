"""Everyday work in a box against the same work outside one, and a box's start against an earlier commit's.

python benchmarks/computer.py [COMMIT]
"""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from harness import Row, clear_environment, ratio, report, timed

from sandlot import Sandbox

ROOT = Path(__file__).parents[1]
# The last commit whose boxes had one user, no apt, and only the proxy's variables.
BASELINE = "180b5cb"
PACKAGES = "pytest rich toolz"
HEADERS = "".join(f"#include <{name}.h>\\n" for name in ("math", "pthread", "stdio", "stdlib", "unistd"))
PREPARE = f"""
set -e
python3 -m venv venv
venv/bin/pip install -q --no-index -f "$WHEELS" {PACKAGES}
mkdir c repository
for n in $(seq 30); do printf '{HEADERS}int f%d(int x) {{ return printf("%%d", x); }}' $n > c/f$n.c; done
echo 'int main(void) {{}}' > c/main.c
printf 'a: $(patsubst %%.c,%%.o,$(wildcard *.c))\\n\\tcc -o $@ $^\\n' > c/Makefile
cd repository
for n in $(seq 200); do mkdir $n; (cd $n; seq 100 | split -l 1); done
sleep 1; git init -q; git add .; git -c user.name=a -c user.email=a@example.com -c gc.auto=0 commit -qm all
"""
WORK = {
    "`pip install`": f'venv/bin/pip install -q --no-index -f "$WHEELS" --force-reinstall {PACKAGES}',
    "a test run": "venv/bin/pytest -q -p no:cacheprovider --pyargs toolz.tests -k 'not inspect_args'",
    "`git status` in 20,000 files": "cd repository; git status --short",
    "a C build": "cd c; make -sB CFLAGS=-O2",
}
# Prints the time from `create` to the end of a first command, for each line that it reads.
STARTER = """
import sys, time
from sandlot import Sandbox
for _ in sys.stdin:
    start = time.perf_counter()
    with Sandbox.create("bubblewrap") as box:
        box.run("true").check()
        took = time.perf_counter() - start
    print(took, flush=True)
"""


@contextlib.contextmanager
def starter(packages: Path, home: Path) -> Iterator[Callable[[], float]]:
    """Run the sandlot in `packages` in a process of its own, and yield a function that times one start."""
    env = os.environ | {"PYTHONPATH": str(packages), "SANDLOT_HOME": str(home)}
    command = [sys.executable, "-c", STARTER]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def measure() -> float:
            assert process.stdin and process.stdout
            process.stdin.write(b"\n")
            process.stdin.flush()
            return float(process.stdout.readline())

        yield measure


def start(commit: str, scratch: Path) -> Row:
    archive = subprocess.run(
        ["git", "archive", commit, "packages"], cwd=ROOT, capture_output=True, check=True
    )
    subprocess.run(["tar", "x"], cwd=scratch, input=archive.stdout, check=True)
    with (
        starter(ROOT / "packages", scratch / "home-now") as now,
        starter(scratch / "packages", scratch / "home-then") as then,
    ):
        return ratio(f"create to first command, against {commit}", now, then, most=1, rounds=40, block=5)


def work(scratch: Path) -> Iterator[Row]:
    wheels = scratch / "wheels"
    subprocess.run([sys.executable, "-m", "pip", "download", "-qd", wheels, *PACKAGES.split()], check=True)
    # The interpreter that boxes get, and none of the user's settings.
    path = f"{sys.base_prefix}/bin:/usr/local/bin:/usr/bin:/bin"
    env = {"PATH": path, "HOME": str(scratch), "LANG": "C.UTF-8", "WHEELS": str(wheels)}

    def inside(box: Sandbox, script: str) -> None:
        box.run(script).check()

    def outside(script: str) -> None:
        subprocess.run(["bash", "-c", script], cwd=scratch, env=env, capture_output=True, check=True)

    def rows(box: Sandbox, where: str) -> Iterator[Row]:
        for name, script in WORK.items():
            ours, theirs = timed(partial(inside, box, script)), timed(partial(outside, script))
            rounds = 40 if "git" in name else 7
            yield ratio(f"{name} in {where}, against outside", ours, theirs, most=1.15, rounds=rounds)

    outside(PREPARE)
    with Sandbox.create("bubblewrap", mounts={"/wheels": wheels}, env={"WHEELS": "/wheels"}) as box:
        box.run(PREPARE).check()
        yield from rows(box, "a box")
        with box.fork(1) as (fork,):
            yield from rows(fork, "a fork")


def all_rows(commit: str) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        yield start(commit, Path(scratch))
        yield from work(Path(scratch))


if __name__ == "__main__":
    clear_environment()
    report(all_rows(sys.argv[1] if sys.argv[1:] else BASELINE))
