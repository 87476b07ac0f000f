"""How long `sandlot claude` takes to reach the model, against Claude's CLI with no box."""

import contextlib
import json
import os
import queue
import random
import select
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
ROUNDS = 9
SANDLOT = str(Path(sysconfig.get_path("scripts"), "sandlot"))
CLI = str(Path(getattr(find_spec("claude_agent_sdk"), "origin", "")).with_name("_bundled") / "claude")
# The CLI on the host could reach the network, so all of this runs where there is none.
OFFLINE = ["-n" if os.geteuid() == 0 else "-Urn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
# The same switches as in the box.
SWITCHES = (
    "IS_SANDBOX",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL",
    "CLAUDE_CODE_DISABLE_AGENT_VIEW",
)

Start = Callable[[list[str], Path, dict[str, str]], float]
arrivals: queue.SimpleQueue[float] = queue.SimpleQueue()


def answer(request: Request) -> str:
    # A request with no tools only asks for a title.
    if request.body.get("tools"):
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


def answer_dialogs(home: Path, folder: Path, key: str) -> None:
    """As if the CLI on the host had been used in `folder` before."""
    state = {
        "hasCompletedOnboarding": True,
        "customApiKeyResponses": {"approved": [key[-20:]]},
        "projects": {str(folder): {"hasTrustDialogAccepted": True}},
    }
    (home / ".claude").mkdir(parents=True)
    (home / ".claude.json").write_text(json.dumps(state))
    (home / ".claude/settings.json").write_text(json.dumps({"skipDangerousModePermissionPrompt": True}))


def printing(command: list[str], folder: Path, env: dict[str, str]) -> float:
    start = time.perf_counter()
    done = subprocess.run(
        [*command, "-p", "Hi."],
        cwd=folder,
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=False,
    )
    if done.returncode:
        raise RuntimeError(done.stderr.decode())
    return arrivals.get_nowait() - start


def on_a_terminal(command: list[str], folder: Path, env: dict[str, str]) -> float:
    ours, theirs = os.openpty()
    shown, start = b"", time.perf_counter()
    words = ["setsid", "--ctty", *command, "Hi."]
    with subprocess.Popen(words, cwd=folder, env=env, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        while process.poll() is None:
            if select.select([ours], [], [], 0.1)[0]:
                shown += os.read(ours, 1 << 16)
            elif b"Done." in shown:
                # Twice in a row, this exits.
                os.write(ours, b"\x04")
            if time.perf_counter() - start > 60:
                process.kill()
                raise RuntimeError(shown.decode(errors="replace"))
    os.close(ours)
    os.close(theirs)
    return arrivals.get_nowait() - start


def remove_boxes() -> None:
    for record in Sandbox.list():
        Sandbox.remove(record.id)


def stop_boxes() -> None:
    for record in Sandbox.list():
        with Sandbox.attach(record.id) as box:
            box.stop()


def rows() -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = stack.enter_context(ScriptedModel([answer]))
        stack.callback(remove_boxes)
        folder, home = scratch / "project", scratch / "home"
        env = {name: os.environ[name] for name in os.environ if name == "PATH" or name.startswith("SANDLOT_")}
        env |= {"HOME": str(home), "ANTHROPIC_API_KEY": model.api_key, "ANTHROPIC_BASE_URL": model.url}
        env |= {"TERM": "xterm-256color"}
        answer_dialogs(home, folder, model.api_key)
        make_repository(folder, env)

        def bare(start: Start) -> float:
            time.sleep(0.5)
            return start([CLI, "--dangerously-skip-permissions"], folder, env | dict.fromkeys(SWITCHES, "1"))

        def boxed(start: Start, prepare: Callable[[], None]) -> float:
            prepare()
            time.sleep(0.5)
            return start([SANDLOT, "claude", "--new-conversation", "--"], folder, env)

        states: dict[str, Callable[[], None]] = {
            "is new": remove_boxes,
            "has stopped": stop_boxes,
            "is running": lambda: None,
        }
        for mode, start in (("on a terminal", on_a_terminal), ("with `-p`", printing)):
            for state, prepare in states.items():
                name = f"To the first request, {mode}, when the box {state}"
                yield ratio(name, partial(boxed, start, prepare), partial(bare, start), most=2, rounds=ROUNDS)


if __name__ == "__main__":
    if sys.argv[1:] != ["--offline"]:
        os.execvp("unshare", ["unshare", *OFFLINE, sys.executable, __file__, "--offline"])
    report(rows())
