"""Abuse, for long enough to find what is rare. `scripts/soak` runs the long form."""

import contextlib
import gc
import json
import os
import random
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest

import sandlot
from sandlot import Sandbox, Snapshot
from sandlot_testing.conformance._base import eventually, host_command_lines

LONG = bool(os.environ.get("SANDLOT_SOAK"))
SEED = int(os.environ.get("SANDLOT_SOAK") or 1)
CYCLES, KILLS, INTERRUPTS = (5000, 60, 1000) if LONG else (50, 2, 40)
FILES = 40
pytestmark = pytest.mark.timeout(3600 if LONG else 180)

# Each step is named before it starts, and each finished one reports what must last from then on.
_WORK = """
import json, sys
from sandlot import Sandbox

def say(*news):
    print(json.dumps(news), flush=True)

say("create")
box = Sandbox.create(keep=sys.argv[2] == "kept")
say("made", box.id)
say("push")
box.push(sys.argv[1])
box.run("for name in *; do echo new > $name; done").check()
say("written")
say("snapshot")
say("saved", box.snapshot().id)
say("apply")
box.diff().apply()
say("destroy")
box.destroy()
say("end")
"""
# About as long as each takes, so that a kill may land anywhere in it.
_STEPS = {"create": 0.4, "push": 0.05, "snapshot": 0.1, "apply": 0.05, "destroy": 0.05}


@pytest.fixture(autouse=True)
def home(own_state):
    yield own_state
    for record in Sandbox.list():
        Sandbox.remove(record.id)


def left_in(home):
    # Audit logs and what undo needs are meant to outlive their boxes, and the cache is shared.
    folders = [path for path in home.glob("*/") if path.name not in ("audit", "cache", "pulled", "undo-1")]
    return [path for folder in folders for path in folder.iterdir()]


def descendants(pid):
    children = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            children += map(int, path.read_text().split())
    return children + [pid for child in children for pid in descendants(child)]


def held():
    gc.collect()
    return {
        "processes": len(descendants(os.getpid())),
        "descriptors": len(os.listdir("/proc/self/fd")),
        # The pool's threads come as they are needed, up to a fixed number.
        "threads": sum(not thread.name.startswith("asyncio") for thread in threading.enumerate()),
        "mounts": Path("/proc/self/mountinfo").read_text().count("\n"),
    }


def no_more_than(before):
    return eventually(lambda: all(count <= before[name] for name, count in held().items()))


def python(program, *arguments, prefix=(), **more):
    command = [*prefix, sys.executable, "-c", textwrap.dedent(program), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=3000 if LONG else 150, **more)  # noqa: PLW1510
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_cycles_leave_nothing(home):
    Sandbox.create().close()
    before, cgroups = held(), []
    for _ in range(CYCLES):
        with Sandbox.create() as box:
            cgroups += json.loads((home / "boxes" / box.id / "box.json").read_text())["cgroups"]
            box.run("echo a > a; sleep 99 &").check()
    assert no_more_than(before), (before, held())
    assert (left_in(home), list(filter(os.path.exists, cgroups))) == ([], [])


@pytest.mark.parametrize("step", _STEPS)
@pytest.mark.parametrize(("kind", "victim"), [("unkept", "owner"), ("kept", "keeper"), ("kept", "guest")])
def test_a_kill_at_any_moment_loses_nothing(step, kind, victim, home, tmp_path):
    chance = random.Random(f"{SEED} {step} {victim}")
    for attempt in range(KILLS):
        (project := tmp_path / f"project-{attempt}").mkdir()
        for number in range(FILES):
            (project / str(number)).write_text("old\n")
        command, pipe = [sys.executable, "-c", _WORK, project, kind], subprocess.PIPE
        errors = tmp_path / "errors"
        with errors.open("w") as stderr, subprocess.Popen(command, stdout=pipe, stderr=stderr) as owner:
            news = {}
            for name, *value in map(json.loads, owner.stdout):
                news[name] = value
                if name == step:
                    time.sleep(chance.uniform(0, _STEPS[step]))
                    kill(owner.pid if victim == "owner" else pid_of(victim, home))

        # It got as far as the kill. Then it finished, or was killed, or was told by sandlot of the kill.
        assert step in news, errors.read_text()
        told = victim != "owner" and re.search(r"^sandlot\.\S+: ", errors.read_text(), re.M)
        assert "end" in news or owner.returncode == -signal.SIGKILL or told, errors.read_text()
        assert {(project / str(number)).read_text() for number in range(FILES)} <= {"old\n", "new\n"}
        if kind == "kept" and "made" in news and "destroy" not in news:
            box = Sandbox.attach(*news["made"])
            assert "written" not in news or box.run("cat *").stdout == "new\n" * FILES
        assert "saved" not in news or news["saved"][0] in [snapshot.id for snapshot in Snapshot.list()]
        for snapshot in Snapshot.list():
            with Sandbox.create(snapshot=snapshot) as box:
                assert box.run("cat *").stdout == "new\n" * FILES
            snapshot.delete()
        for record in Sandbox.list():
            Sandbox.remove(record.id)
        assert eventually(lambda: sandlot.gc() is not None and not left_in(home)), left_in(home)


def pid_of(victim, home):
    with contextlib.suppress(OSError, ValueError, TypeError):
        if victim == "keeper":
            return next((json.loads(path.read_text())["pid"] for path in home.glob("records/*.json")), None)
        return next(
            (json.loads(path.read_text())["guest"][0] for path in home.glob("boxes/*/layers.json")), None
        )
    return None


def kill(pid):
    with contextlib.suppress(ProcessLookupError):
        if pid:
            os.kill(pid, signal.SIGKILL)


def test_ctrl_c_anywhere(home, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "a").write_text("old\n")
    program = """
        import random, signal, sys
        from sandlot import Sandbox

        def work():
            with Sandbox.create() as box:
                box.push(sys.argv[1])
                box.run("echo $RANDOM > a; sleep 99.5 &")
                list(box.spawn("seq 1000"))
                with box.fork(1) as (fork,):
                    fork.diff().apply()

        # Once whole, since Python itself can't take an interrupt cleanly in the middle of an import.
        work()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        chance, interrupted = random.Random(sys.argv[2]), 0
        for _ in range(int(sys.argv[3])):
            try:
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(0.0001, 0.25))
                work()
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupted += 1
        work()
        print(interrupted)
    """
    assert int(python(program, project, SEED, INTERRUPTS)) > 0
    assert (left_in(home), os.listdir(project)) == ([], ["a"])


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing(method, home, tmp_path):
    (tmp_path / "main.py").write_text(
        textwrap.dedent("""
            import multiprocessing, sys, warnings
            from sandlot import Sandbox

            def work(parent):
                with Sandbox.create() as own, Sandbox.attach(parent) as shared:
                    shared.run("echo a >> log").check()
                    return own.run("echo b").stdout

            if __name__ == "__main__":
                warnings.simplefilter("ignore", DeprecationWarning)
                with Sandbox.create() as box:
                    with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
                        print(*pool.map(work, [box.id] * 4), box.files.read_text("log"))
        """)
    )
    done = subprocess.run([sys.executable, tmp_path / "main.py", method], capture_output=True, check=True)
    assert (done.stdout.split(), done.stderr, left_in(home)) == ([b"b"] * 4 + [b"a"] * 4, b"", [])


def test_an_exit_with_work_under_way(home):
    program = """
        import contextlib, threading
        from sandlot import Pool, Sandbox, SandlotError

        def work(box):
            with contextlib.suppress(SandlotError):
                box.run("sleep 99." + "25")

        boxes, pool = [Sandbox.create() for _ in range(3)], Pool(2)
        threading.Thread(target=work, args=boxes[:1], daemon=True).start()
        boxes[1].spawn("yes")
        boxes[2].python("x = 1")
        boxes[2].expose(3000)
    """
    python(program)
    assert not any(b"sleep\x0099.25\x00" in line for line in host_command_lines())
    assert left_in(home) == []


def test_a_full_disk(tmp_path):
    (small := tmp_path / "small").mkdir()
    (project := tmp_path / "project").mkdir()
    (project / "a").write_text("text\n" * 100_000)
    program = """
        import contextlib, logging, os, subprocess, sys
        from sandlot import Sandbox, SandlotError, Snapshot, gc

        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=48m,mode=700", "small", sys.argv[1]], check=True)
        os.environ["SANDLOT_HOME"] = sys.argv[1]
        # The audit warns that it has no room.
        logging.disable()
        kept = Sandbox.create(keep=True)
        try:
            kept.files.write("mine", "precious")
            snapshot = kept.snapshot()
            with Sandbox.create() as box:
                with contextlib.suppress(OSError), open(sys.argv[1] + "/filler", "wb", buffering=0) as filler:
                    for _ in range(20000):
                        filler.write(bytes(4096))
                attempts = [
                    Sandbox.create,
                    lambda: Sandbox.create(keep=True),
                    lambda: box.files.write("a", "text"),
                    lambda: box.push(sys.argv[2]),
                    lambda: kept.push(sys.argv[2]),
                    box.snapshot,
                    kept.snapshot,
                ]
                for attempt in attempts:
                    try:
                        print("worked:", attempt, attempt())
                    except (SandlotError, OSError) as error:
                        print("refused:", error)
            os.remove(sys.argv[1] + "/filler")
            assert Sandbox.attach(kept.id).files.read("mine") == b"precious"
            with Sandbox.create(snapshot=snapshot) as again:
                assert again.files.read("mine") == b"precious"
        finally:
            kept.destroy()
        for snapshot in Snapshot.list():
            snapshot.delete()
        gc()
        os.chdir(sys.argv[1])
        print(*os.listdir("boxes"), *os.listdir("records"), *os.listdir("layers"))
    """
    *answers, left = python(
        program, small, project, prefix=["unshare", "-Urm" if os.geteuid() else "-m"]
    ).split("\n")[:-1]
    assert left == ""
    assert all(answer.startswith("refused:") and "space" in answer for answer in answers), answers


def test_no_bytes_from_a_guest_can_harm_the_host():
    runs = 3_000_000 if LONG else 20_000
    command = [sys.executable, Path(__file__).with_name("fuzz_link.py"), f"-runs={runs}", f"-seed={SEED}"]
    # Through a shell that forks, or libFuzzer would take this process's peak memory for its own.
    command = ["sh", "-c", '"$@"; exit $?', "sh", *command]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    assert f"Done {runs} runs" in done.stderr, done.stderr[-3000:]
