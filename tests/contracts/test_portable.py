"""The core, with what macOS and Windows lack taken away. This is Linux still: see docs/choosing.md."""

import subprocess

import pytest

from sandlot.state import locks
from support.portable import command, run

pytestmark = pytest.mark.usefixtures("own_state")
on_both = pytest.mark.parametrize("system", ["darwin", "win32"])


@on_both
def test_every_module_for_the_host_can_be_imported(system):
    program = """
        import importlib, pathlib, re
        top = pathlib.Path(sandlot.__file__).parent
        for path in top.rglob("*.py"):
            name = ".".join(path.relative_to(top.parent).with_suffix("").parts).removesuffix(".__init__")
            if not re.search(r"\\.guest\\.|\\.kernel\\.|\\.launch\\.|_main|\\.terminal", name):
                importlib.import_module(name)
        print(sandlot.state.home.sys.platform, hasattr(sandlot.state.locks.os, "memfd_create"))
    """
    assert run(system, program) == [f"{system} False"]


@on_both
def test_a_box_is_made_used_listed_and_cleared(system, own_state):
    program = """
        with Sandbox.create("simulated", name="one", ttl=600) as box:
            box.files.write("a.txt", "one\\n")
            box.files.edit("a.txt", "one", "two")
            print(box.run("cat a.txt").stdout + box.files.read_text("a.txt"), end="")
            print(len(box.files.grep("two")), len(box.files.glob("*.txt")), len(box.files.list(".")))
            print(gc(), [(each.name, each.state) for each in Sandbox.list()], len(box.audit().of("command")))
        print(gc(), Sandbox.list())
    """
    assert run(system, program) == ["two", "two", "1 1 1", "[] [('one', 'running')] 1", "[] []"]
    assert [*own_state.glob("keepers/*"), *own_state.glob("locks/keepers-*")] == []


@on_both
def test_a_killed_owners_box_is_a_leftover(system):
    program = 'box = Sandbox.create("simulated"); print(box.id, flush=True); input()'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command(system, program), **pipes) as owner:
        box_id = owner.stdout.readline().strip()
        assert run(system, "print(gc(), Sandbox.list()[0].id)") == [f"[] {box_id}"]
        owner.kill()
    assert run(system, "print(*gc(), Sandbox.list())") == [f"{box_id} []"]


@on_both
def test_auto_says_why_it_found_nothing(system, monkeypatch):
    # The engines' addresses lead nowhere in every test.
    monkeypatch.setenv("SANDLOT_AUTO", "bubblewrap docker podman qemu")
    said = run(system, "try: Sandbox.create()\nexcept Unavailable as error: print(error)")
    reasons = dict(line.strip().partition(": ")[::2] for line in said)
    assert "needs Linux" in reasons["bubblewrap"]
    assert "Linux" in reasons["qemu"]
    assert all("no-engine.sock" in reasons[name] for name in ("docker", "podman"))


@on_both
def test_the_command_line_runs_a_command(system):
    arguments = ["run", "--provider", "simulated", "--", "echo", "hello"]
    assert run(system, "from sandlot.cli import main; main()", *arguments) == ["hello"]


def test_on_macos_files_go_in_and_changes_come_back(tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "a").write_text("one\n")
    program = """
        with Sandbox.create("simulated") as box:
            box.push(sys.argv[1])
            box.run("echo two > a; echo new > b").check()
            box.diff().apply(["a"])
            box.pull("b", sys.argv[1] + "/")
    """
    run("darwin", program, project)
    assert [(project / name).read_text() for name in "ab"] == ["two\n", "new\n"]


def test_on_windows_what_cannot_work_says_so(tmp_path):
    program = """
        with Sandbox.create("simulated") as box:
            for call in (
                lambda: box.push(sys.argv[1]),
                lambda: box.pull(".", sys.argv[1]),
                box.diff,
                lambda: Sandbox.attach(box.id),
                lambda: Sandbox.create("simulated", keep=True),
            ):
                try:
                    call()
                except Unsupported as error:
                    print(error)
    """
    assert [line.startswith("On Windows") for line in run("win32", program, tmp_path)] == [True] * 5


@pytest.mark.parametrize("flock", [True, False])
def test_either_kind_of_lock_is_shared_or_exclusive(flock, own_state, monkeypatch):
    monkeypatch.setattr(locks, "_HAS_FLOCK", flock)
    (folder := own_state / "folder").mkdir()
    readers = [locks.take(folder, shared=True), locks.take(folder, shared=True)]
    for reader in readers:
        assert locks.take(folder) is None
        locks.release(reader)
    writer = locks.take(folder, wait=True)
    assert (locks.take(folder), locks.take(folder, shared=True)) == (None, None)
    folder.rmdir()
    locks.release(writer)
    assert locks.take(folder, wait=True) is None
