"""A fresh box's work that was not applied or pulled is saved, and the commands that are printed fetch it."""

import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from sandlot import Sandbox, Snapshot, Unavailable, save_unapplied
from sandlot.api import unapplied
from sandlot.providers.bubblewrap import BubblewrapProvider
from support.command_line import PIPES, SANDLOT, output, sandlot
from support.mcp_servers import in_process, until

_MODEL = "mkdir models; echo weights > models/m.pkl"


@pytest.fixture(autouse=True)
def project(own_state, tmp_path, monkeypatch):
    (folder := tmp_path / "my project").mkdir()
    (folder / "a.txt").write_text("old\n")
    (folder / ".gitignore").write_text("models/\n")
    monkeypatch.chdir(folder)
    return folder


def run(*arguments, code=0):
    done = sandlot("run", "--push", ".", *arguments)
    assert done.returncode == code, done.stderr.decode()
    return done.stderr.decode()


def follow(said, purpose):
    """Type the command that was printed for this purpose into a shell."""
    command = re.search(rf"^ *{purpose}: (.*?)\]?$", said, re.MULTILINE)[1]
    path = os.pathsep.join([os.path.dirname(SANDLOT), os.environ["PATH"]])
    done = subprocess.run(
        command, shell=True, env=os.environ | {"PATH": path}, capture_output=True, check=False
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def _fail(*_, **__):
    raise Unavailable("The engine is full.")


def fetched(path):
    (found,) = Path().glob(f"unapplied-*/{path}")
    return found.read_text()


class TestRun:
    def test_an_ignored_file(self, project):
        said = run("--apply", f"{_MODEL}; echo new > a.txt")
        assert "Ignored: 'models/'" in said and "for 7 days" in said and "Changed" not in said
        assert Sandbox.list() == []
        assert (project / "a.txt").read_text() == "new\n"
        follow(said, "To take it back")
        follow(said, "Fetch an ignored path")
        assert (fetched("models/m.pkl"), (project / "a.txt").read_text()) == ("weights\n", "old\n")

    def test_a_file_that_is_too_large(self):
        said = run("--apply", "echo new > a.txt; truncate -s 5G 'big [1].bin'", code=125)
        assert "Large files: 'big [1].bin'" in said
        follow(said, "Copy all but the large files")
        assert fetched("a.txt") == "new\n"

    def test_a_conflict(self, project):
        command = [SANDLOT, "run", "--push", ".", "--apply", "echo new > a.txt; echo; read"]
        with subprocess.Popen(command, **PIPES) as process:
            process.stdout.readline()
            (project / "a.txt").write_text("mine\n")
            said = process.communicate(b"\n")[1].decode()
        follow(said, "Copy the whole folder")
        assert (process.returncode, fetched("a.txt"), Path("a.txt").read_text()) == (125, "new\n", "mine\n")

    def test_a_flagged_file(self, project):
        said = run("--apply", "echo new | tee a.txt .envrc")
        assert not (project / ".envrc").exists()
        assert "+++ b/.envrc" in follow(said, "Review the changes")
        follow(said, "Apply those that tools run")
        assert (project / ".envrc").read_text() == "new\n"

    def test_a_folder_without_permissions_is_applied(self, project):
        run("--apply", "mkdir d; echo new | tee a.txt d/b.txt; chmod 0 d .")
        assert (project / "a.txt").read_text() == (project / "d/b.txt").read_text() == "new\n"

    @pytest.mark.parametrize("on_interrupt", ["exit 0", "echo"], ids=["once", "twice"])
    def test_ctrl_c(self, project, on_interrupt):
        script = f"trap '{on_interrupt}' INT; echo half > a.txt; echo; while :; do sleep 0.05; done"
        with subprocess.Popen([SANDLOT, "run", "--push", ".", "--apply", script], **PIPES) as process:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            if process.stdout.readline():
                process.send_signal(signal.SIGINT)
            said = process.communicate()[1].decode()
        assert (project / "a.txt").read_text() == "old\n"
        follow(said, "Apply them")
        assert (project / "a.txt").read_text() == "half\n"

    def test_without_apply(self, project):
        follow(run("echo new > a.txt; exit 3", code=3), "Apply them")
        assert (project / "a.txt").read_text() == "new\n"

    def test_a_provider_without_snapshots(self):
        follow(run("--provider", "subprocess", "--apply", _MODEL), "Copy it here")
        assert fetched("models/m.pkl") == "weights\n"

    def test_a_copy_that_cannot_hold_a_file_saves_the_rest(self, box, monkeypatch):
        box.push(".")
        box.run("echo new > a.txt; truncate -s 300M sparse").check()
        monkeypatch.setattr(Sandbox, "snapshot", _fail)
        monkeypatch.setattr(unapplied.shutil, "disk_usage", lambda _: SimpleNamespace(free=100 << 20))
        said = str(save_unapplied(box))
        assert "lost with the box: 'sparse'" in said
        follow(said, "Copy it here")
        assert fetched("a.txt") == "new\n"

    @pytest.mark.parametrize(
        "arguments",
        [
            ["--apply", "echo > m.py; python -c 'import m'"],
            ["--diff", "echo new > a.txt"],
            ["--discard", _MODEL],
        ],
    )
    def test_nothing_is_saved_without_need(self, arguments):
        assert "not applied or pulled" not in run(*arguments)
        assert Snapshot.list() == []


def test_diff_and_apply_name_what_they_left_out(box):
    box.push(".")
    box.run(f"{_MODEL}; mkdir __pycache__; touch __pycache__/a.pyc").check()
    assert sandlot("diff", box.id).stderr.endswith(b"fetches them: 'models/'\n")
    assert json.loads(output("diff", box.id, "--json"))["ignored"] == ["__pycache__/", "models/"]
    said = output("apply", box.id)
    assert "'models/'" in said and "pycache" not in said


class TestSaving:
    @pytest.fixture
    def worked(self, box):
        box.push(".")
        box.run(_MODEL).check()
        return box

    def test_what_was_pulled_is_home(self, worked):
        worked.pull("models", "models")
        assert save_unapplied(worked) is None
        worked.run("echo better > models/m.pkl").check()
        assert save_unapplied(worked).left == ["Ignored: 'models/'"]

    def test_nothing_stays_at_a_service_that_bills(self, worked, monkeypatch):
        monkeypatch.setattr(BubblewrapProvider, "billed", True)
        assert (save_unapplied(worked).folder / "models/m.pkl").read_text() == "weights\n"
        assert Snapshot.list() == []

    def test_a_copy_stands_in_for_a_snapshot_that_fails(self, worked, monkeypatch):
        monkeypatch.setattr(Sandbox, "snapshot", _fail)
        assert (save_unapplied(worked).folder / "models/m.pkl").read_text() == "weights\n"

    def test_names_from_the_box_stay_text(self, worked):
        worked.run(r"""printf '*.o\n' >> .gitignore; echo x > '-a; touch $(b).o'""").check()
        saved = save_unapplied(worked)
        follow(str(saved), "Fetch an ignored path")
        assert fetched("-a; touch $(b).o") == "x\n"
        worked.run(r"touch $'\e[2J\n.o'").check()
        assert all(line.isprintable() for line in str(save_unapplied(worked)).split("\n"))

    def test_it_does_not_pile_up(self, worked, own_state, monkeypatch):
        monkeypatch.setattr(unapplied, "_MAX_SAVED", 2)
        own = worked.snapshot(name="unapplied-of-my-own").name
        names = [save_unapplied(worked).name for _ in range(3)]
        assert [each.name for each in Snapshot.list()] == [own, *names[1:]]
        monkeypatch.setattr(BubblewrapProvider, "billed", True)
        copy = save_unapplied(worked).folder
        now = time.time()
        for days, left in [(6, [own, names[2], copy]), (8, [own])]:
            monkeypatch.setattr(time, "time", lambda days=days: now + days * 86400)
            unapplied.remove_expired()
            assert [*(each.name for each in Snapshot.list()), *(own_state / "unapplied").iterdir()] == left


class TestMcp:
    async def test_what_is_left_out_is_named_and_undo_takes_back(self, project):
        async with in_process(root=project, allow_write=True) as mcp:
            await mcp.text("push")
            await mcp.text(
                "run", command=f"{_MODEL}; echo new > a.txt; mkdir __pycache__; touch __pycache__/a"
            )
            assert (await mcp.data("diff"))["ignored"] == ["models/"]
            applied = await mcp.text("apply")
        assert "ignore rules: models/" in applied and (project / "a.txt").read_text() == "new\n"
        follow(applied, "The user can take it back")
        assert (project / "a.txt").read_text() == "old\n"

    @pytest.mark.parametrize("end", ["destroyed", "idle", "server"])
    async def test_the_end_of_a_box(self, project, caplog, end):
        async with in_process(root=project, idle_timeout=2 if end == "idle" else 600) as mcp:
            await mcp.text("push")
            await mcp.text("write_file", path="a.txt", content="new\n")
            if end == "destroyed":
                assert "Apply them" in await mcp.text("destroy_sandbox")
            elif end == "idle":
                await until(lambda: caplog.messages)
                assert "Apply them" in await mcp.text("list_sandboxes")
        follow(caplog.messages[-1], "Apply them")
        assert ((project / "a.txt").read_text(), Sandbox.list()) == ("new\n", [])
