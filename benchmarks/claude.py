"""How long `sandlot claude` takes to reach the model, against Claude's CLI with no box."""

import contextlib
import os
import queue
import random
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from harness import Row, ratio, report

from sandlot import Sandbox
from sandlot_testing import Request, ScriptedModel

FILES = 2000
ROUNDS = 5
SANDLOT = str(Path(sysconfig.get_path("scripts"), "sandlot"))
CLI = str(Path(getattr(find_spec("claude_agent_sdk"), "origin", "")).with_name("_bundled") / "claude")
# The CLI on the host could reach the network, so all of this runs where there is none.
OFFLINE = [
    "unshare",
    "-n" if os.geteuid() == 0 else "-Urn",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "sh",
]

arrivals: queue.SimpleQueue[float] = queue.SimpleQueue()


def answer(request: Request) -> str:
    arrivals.put(time.perf_counter())
    return "Done."


def make_repository(folder: Path, env: dict[str, str]) -> None:
    """Source files of 1 to 12 KB, in one commit, packed as in a clone."""
    dice = random.Random(0)
    for number in range(FILES):
        file = folder / f"package{number % 40}" / f"module{number}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("".join(f"value{dice.random()} = 1\n" for _ in range(dice.randint(35, 420))))
    script = "git init -q; git add .; git -c user.name=A -c user.email=a@example.com commit -qm A; git gc -q"
    subprocess.run(["sh", "-ec", script], cwd=folder, env=env, check=True)


def first_request(command: list[str], folder: Path, env: dict[str, str]) -> float:
    start = time.perf_counter()
    done = subprocess.run(
        command, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, check=False
    )
    if done.returncode:
        raise RuntimeError(done.stderr.decode())
    return arrivals.get_nowait() - start


def remove_boxes() -> None:
    for record in Sandbox.list():
        Sandbox.remove(record.id)


def stop_boxes() -> None:
    for record in Sandbox.list():
        with Sandbox.attach(record.id) as box:
            box.stop()


def rows() -> Iterator[Row]:
    with (
        tempfile.TemporaryDirectory() as scratch,
        ScriptedModel([answer]) as model,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(remove_boxes)
        folder, home = Path(scratch, "project"), Path(scratch, "home")
        home.mkdir()
        env = {name: os.environ[name] for name in os.environ if name == "PATH" or name.startswith("SANDLOT_")}
        env |= {"HOME": str(home), "ANTHROPIC_API_KEY": model.api_key, "ANTHROPIC_BASE_URL": model.url}
        make_repository(folder, env)
        # The same mode and switches as in the box.
        same = {"IS_SANDBOX": "1", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
        bare = partial(
            first_request, [CLI, "--dangerously-skip-permissions", "-p", "Hi."], folder, env | same
        )

        def boxed(prepare: Callable[[], None]) -> float:
            prepare()
            time.sleep(0.5)
            return first_request([SANDLOT, "claude", "--new-conversation", "-p", "Hi."], folder, env)

        for name, prepare in (
            ("the project's first run, which makes its box", remove_boxes),
            ("a later run, whose box has stopped", stop_boxes),
            ("a later run, whose box is running", lambda: None),
        ):
            yield ratio(
                f"`sandlot claude` to the first request: {name}",
                partial(boxed, prepare),
                bare,
                most=2,
                rounds=ROUNDS,
            )


if __name__ == "__main__":
    if sys.argv[1:] != ["--offline"]:
        os.execvp("unshare", [*OFFLINE, sys.executable, __file__, "--offline"])
    report(rows())
