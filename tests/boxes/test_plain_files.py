"""Files and transfers in boxes without a guest, which must answer as the guest does."""

import asyncio
import random
import subprocess
import sys
import threading
import time

import pytest

from sandlot import FileInfo, SandboxGone, SandlotError, TooLarge
from sandlot.api import async_files
from sandlot_testing.conformance._base import eventually
from support import trees
from support.bare import registered  # noqa: F401
from support.programs import require

KINDS = {"simulated": ("simulated", None), "busybox": ("bare", "busybox"), "debian": ("bare", "debian")}
PATHS = ["a", "b", "a/a", "a/b", "b/a", "a/b/c", "f", "f/x", "d", "d/g", "d/../f", "d/.."]
PATHS += ["to-f", "to-d", "to-d/g", "to-d/new", "broken", "broken/x", "loop", "pipe", "/fresh/x", "n" * 300]
SCENE = "mkdir d; echo one > f; echo two one > d/g; mkfifo pipe; "
SCENE += "ln -s f to-f; ln -s /workspace/d to-d; ln -s gone broken; ln -s loop loop"


@pytest.fixture(params=KINDS)
def plain(request, sandlot_create):
    provider, image = KINDS[request.param]
    if image:
        require("busybox" if image == "busybox" else "dash")
    return sandlot_create(provider, image=image)


@pytest.fixture
def simulated(sandlot_create):
    return sandlot_create("simulated")


def shown(value):
    if isinstance(value, FileInfo):
        return value.path, value.is_dir, value.is_file and value.size, value.link_target
    return [shown(each) for each in value] if isinstance(value, list) else value


def outcome(files, name, arguments, options):
    try:
        return shown(getattr(files, name)(*arguments, **options))
    except (OSError, SandlotError) as error:
        return type(error), str(error)


def calls(seed, count):
    pick = random.Random(seed).choice
    for _ in range(count):
        path = pick(PATHS)
        yield pick(
            [
                ("read", [path], pick([{}, {"offset": 2, "length": 3}, {"offset": 99}])),
                ("read_lines", [path], {}),
                ("write", [path + pick(["", "", "", "/"]), pick(["", "one\r\none", b"\0\xff"])], {}),
                ("edit", [path, "one", "three"], {"replace_all": pick([True, False])}),
                ("list", [path.removesuffix("/..")], {}),
                ("stat", [path], {}),
                ("mkdir", [path], {}),
                ("move", [pick(PATHS[:10]), path.removesuffix("/..")], {}),
                ("remove", [path], {"recursive": pick([True, False])}),
                ("glob", [pick(["**", "*/g", "to-d/*", "[ab]"])], {}),
                ("grep", ["t.*e", path.removesuffix("/..")], {"regex": pick([True, False])}),
            ]
        )


@pytest.mark.slow
def test_every_answer_and_error_is_the_guests(plain, box, request):
    for seed in range({"simulated": 12, "busybox": 2, "debian": 1}[request.node.callspec.id]):
        views = []
        for each in (box, plain):
            each.files.remove(each.workdir, recursive=True)
            each.run(f"rm -rf /fresh; {SCENE}").check()
            views.append(each.files.rerooted() if seed % 2 else each.files)
        for call in calls(f"{seed} {plain.info.provider}", 50):
            assert outcome(views[1], *call) == outcome(views[0], *call), (seed, call)


def test_a_write_keeps_permissions_and_links(plain):
    plain.run("echo old > tool; chmod 750 tool; ln -s tool link").check()
    plain.files.write("link", "new")
    assert [(each.name, each.mode & 0o777, each.link_target) for each in plain.files.list()] == [
        ("link", 0o750, "tool"),
        ("tool", 0o750, None),
    ]
    assert plain.files.read("tool") == b"new"


def test_a_project_goes_in_and_its_changes_come_back(plain, tmp_path):
    files = {"a.txt": "aaa\n", "sub/b.bin": random.Random(0).randbytes(1_500_000), "empty/": "", "gone": "x"}
    project = trees.write(
        tmp_path / "p", {**files, "link": "-> a.txt", ".sandlotignore": "*.log", "x.log": ""}
    )
    (project / "a.txt").chmod(0o755)
    assert "x.log" not in plain.push(project).copied
    assert not plain.push(project).copied
    plain.pull(".", tmp_path / "copy")
    (project / "x.log").unlink()
    assert trees.read(tmp_path / "copy") == trees.read(project)

    # The same size and time, so that only its content tells.
    same = f"echo bbb > a.txt; touch -d @{int(plain.files.stat('a.txt').mtime)} a.txt"
    plain.run(f"{same}; rm gone; echo new > sub/new; echo > y.log").check()
    changes = plain.diff()
    assert [list(each) for each in (changes.added, changes.modified, changes.deleted)] == [
        ["sub/new"],
        ["a.txt"],
        ["gone"],
    ]
    changes.apply()
    assert [(project / name).read_text() for name in ("a.txt", "sub/new")] == ["bbb\n", "new\n"]
    assert not (project / "gone").exists()
    with pytest.raises(FileNotFoundError):
        plain.pull("nope", tmp_path / "nope")


@pytest.mark.parametrize(
    "search",
    [lambda files: files.grep("(a+)+b", regex=True), lambda files: files.glob("**/a/" * 15 + "b")],
    ids=["grep", "glob"],
)
def test_a_pattern_that_takes_for_ever_is_stopped(simulated, monkeypatch, search):
    monkeypatch.setattr(async_files, "SEARCH_SECONDS", 0.3)
    simulated.files.write("a/" * 60 + "x", "a" * 200)
    with pytest.raises(TooLarge, match="went past"):
        search(simulated.files)


def file_threads():
    return [thread for thread in threading.enumerate() if thread.name == "sandlot-files"]


async def test_such_a_search_holds_up_nothing_and_can_be_cancelled(simulated, monkeypatch):
    monkeypatch.setattr(async_files, "SEARCH_SECONDS", 170)
    files = simulated.aio.files
    await files.write("a", "a" * 200)
    search = asyncio.create_task(files.grep("(a+)+b", regex=True))
    for _ in range(20):
        assert (await simulated.aio.run("sleep 0.01; echo alive")).stdout == "alive\n"
    began = time.monotonic()
    assert search.cancel()
    await asyncio.wait([search])
    assert time.monotonic() - began < 100
    assert eventually(lambda: not file_threads())


async def test_calls_under_way_end_with_the_box(plain, tmp_path):
    project = trees.write(tmp_path / "p", {f"{n}": "x" for n in range(3000)})
    push = asyncio.create_task(plain.aio.push(project))
    while not await plain.aio.files.list():
        assert not push.done()
    await plain.aio.destroy()
    with pytest.raises(SandboxGone):
        await push
    assert eventually(lambda: not file_threads())


def test_none_of_it_needs_what_only_linux_has():
    script = """
import asyncio, os, select, signal, sys
for name in ("fcntl", "resource", "termios", "pwd"):
    sys.modules[name] = None
for module, names in {select: "epoll EPOLLIN EPOLLOUT", os: "O_NONBLOCK", signal: "SIGALRM"}.items():
    for name in names.split():
        delattr(module, name)
from sandlot.boxes.plain import files, sync
from sandlot.boxes.shell import executor
from sandlot.providers.simulated import box
"""
    subprocess.run([sys.executable, "-c", script], check=True)
