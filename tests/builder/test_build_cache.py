"""A build runs once, and its box is like any other."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import sandlot
from sandlot import AsyncSandbox, CommandFailed, InvalidArgument, Sandbox, Secret, Snapshot
from sandlot.builder import context
from support.kept import elsewhere
from support.projects_to_build import project

pytestmark = pytest.mark.needs("skopeo", "umoci")
MARK = "RUN cat /proc/sys/kernel/random/uuid > /mark\n"


def mark(box):
    return box.files.read_text("/mark")


def test_only_what_follows_a_change_runs_again(build, folder, steps_run, monkeypatch):
    monkeypatch.setattr(context, "_SETTLE_TIME_NS", 0)
    steps = ["COPY lock /", "RUN cat /lock > /installed", "COPY src /src", "RUN true"]
    dockerfile = "\n".join(steps)
    build(dockerfile, {"lock": "1", "src/a": "1", "src/a.log": "1", ".dockerignore": "**/*.log"})
    assert steps_run() == ["ADD rootfs.tar /", *steps]
    os.utime(folder / "lock", (1, 1))
    build(f"# A comment.\n{dockerfile}\nCMD other", {"src/a.log": "2", "unread": "2"})
    assert steps_run() == []
    build(dockerfile.replace("true", ":"))
    assert steps_run() == ["RUN :"]
    (folder / "src/a").chmod(0o755)
    build(dockerfile)
    assert steps_run() == steps[2:]
    (folder / "lock").write_text("2")
    os.utime(folder / "lock", (1, 1))
    assert build(dockerfile).files.read_text("/installed") == "2"
    assert steps_run() == steps


def test_an_argument_counts_from_its_declaration(build, steps_run):
    for value in ("1", "2", "1"):
        build("RUN true\nARG A\nRUN :\n", build_args={"A": value})
    assert steps_run() == ["ADD rootfs.tar /", "RUN true", "RUN :", "RUN :"]


def test_a_rebuild_replaces_the_build_and_gc_deletes_the_old_one(build, folder, own_state):
    old = build(MARK)
    marks = [mark(old), mark(build(MARK, rebuild=True)), mark(build(MARK))]
    assert marks[0] != marks[1] == marks[2]
    sandlot.gc()
    assert (len(Snapshot.list()), mark(old), mark(build(MARK))) == (2, marks[0], marks[1])
    for record in Sandbox.list():
        Sandbox.remove(record.id)
    (folder / "Dockerfile").unlink()
    sandlot.gc()
    assert not [
        name
        for each in ("snapshots", "layers", "images", "builds-1")
        for name in os.listdir(own_state / each)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("rebuild", [False, True])
def test_boxes_that_start_at_once_build_once(folder, steps_run, rebuild):
    image = project(folder, f"RUN sleep 1\n{MARK}")

    def start(_):
        with Sandbox.create("bubblewrap", image=image, rebuild=rebuild) as box:
            return mark(box)

    with ThreadPoolExecutor(20) as threads:
        assert len(set(threads.map(start, range(20)))) == 1
    assert len(steps_run()) == 3


@pytest.mark.slow
def test_so_do_processes(folder):
    image = project(folder, f"RUN sleep 2\n{MARK}")
    program = "print(Sandbox.create('bubblewrap', image=args[0]).files.read_text('/mark'))"
    with ThreadPoolExecutor(3) as threads:
        assert len(set(threads.map(lambda _: elsewhere(program, image), range(3)))) == 1


def test_a_failed_build_keeps_its_finished_steps(build, steps_run):
    with pytest.raises(CommandFailed):
        build("RUN true\nRUN touch /half; false\n")
    steps_run()
    assert not build("RUN true\nRUN :\n").files.exists("/half")
    assert steps_run() == ["RUN :"]


async def test_a_cancelled_build_leaves_nothing(folder, own_state, caplog):
    caplog.set_level("DEBUG", "sandlot.build")
    image = project(folder, "RUN echo begun; sleep 600\n")
    creating = asyncio.create_task(AsyncSandbox.create("bubblewrap", image=image))
    while "begun" not in caplog.messages and not creating.done():  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    await asyncio.to_thread(sandlot.gc)
    assert len(Snapshot.list()) == 1
    creating.cancel()
    with pytest.raises(asyncio.CancelledError):
        await creating
    assert (os.listdir(own_state / "boxes"), os.listdir(own_state / "build-work")) == ([], [])
    await asyncio.to_thread(sandlot.gc)
    assert (Snapshot.list(), os.listdir(own_state / "layers")) == ([], [])


@pytest.mark.slow
def test_the_box_stays_on_its_build(build, folder, sandlot_create):
    def state(box):
        return box.run("echo $BUILT $(id -u) $PWD $(cat /mark set-up pushed)").check().stdout

    dockerfile = f"{MARK}ENV BUILT=first\nWORKDIR /app\nUSER app\n"
    (folder.parent / "pushed").write_text("pushed")
    box = build(dockerfile, setup="echo $BUILT > set-up", push=folder.parent / "pushed", keep=True)
    expected, snapshot = state(box), box.snapshot()
    assert expected == f"first 1200 /app {mark(box).strip()} first pushed\n"
    assert (
        build(dockerfile.replace("first", "second"), setup="echo $BUILT > set-up").run("cat set-up").stdout
        == "second\n"
    )
    box.stop()
    sandlot.gc()
    with Sandbox.attach(box.id) as again, again.fork(1) as (fork,):
        again.rollback(snapshot)
        assert state(again) == state(fork) == expected
    for image in (None, str(folder)):
        assert state(sandlot_create("bubblewrap", snapshot=snapshot, image=image)) == expected
    with pytest.raises(InvalidArgument, match="snapshot is not of a box with image="):
        sandlot_create("bubblewrap", snapshot=snapshot, image=project(folder / "other", ""))


def test_a_box_can_start_from_a_step_but_not_roll_back_to_other_settings(build, sandlot_create):
    box = build("ENV A=step\nRUN true\nENV A=last\n")
    step = Snapshot.list()[-1]
    assert sandlot_create("bubblewrap", snapshot=step).run("echo $A").stdout == "step\n"
    with pytest.raises(InvalidArgument, match="another build"):
        box.rollback(step)


def test_the_working_folder_is_given_to_the_user_once(build, own_state):
    dockerfile = "WORKDIR /app\nRUN touch built\nUSER app\n"
    box = build(dockerfile)
    assert box.run("stat -c %U . built").stdout == "app\napp\n"
    assert not (own_state / "boxes" / box.id / "layer/root/app/built").exists()
    assert build(dockerfile, user="root").run("stat -c %U . built").stdout == "root\nroot\n"
    with pytest.raises(InvalidArgument, match=r"(?s)Dockerfile: USER bob.*has no 'bob'"):
        build("WORKDIR /app\nUSER bob\n")


@pytest.mark.slow
def test_a_long_dockerfile(build):
    box = build("".join(f"RUN echo {number} >> /count\n" for number in range(20)))
    assert box.files.read_text("/count").split() == list(map(str, range(20)))


def test_a_step_with_a_secret_is_not_shared_with_another_project(tmp_path, folder, sandlot_create):
    def stamps(name):
        (tmp_path / name).mkdir(exist_ok=True)
        new = "cat /proc/sys/kernel/random/uuid"
        image = project(tmp_path / name, f"RUN {new} >/a\nRUN --mount=type=secret,id=TOKEN {new} >/b\n")
        secrets = [Secret("TOKEN", f"the-dummy-token-of-{name}", ["a.test"])]
        return sandlot_create("bubblewrap", image=image, secrets=secrets).run("cat /a /b").stdout.split()

    ours, theirs = stamps("ours"), stamps("theirs")
    assert ours[0] == theirs[0] and ours[1] != theirs[1]
    assert stamps("ours") == ours
