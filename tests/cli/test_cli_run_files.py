"""The flags of `run` and `create` that push files in and pull them back."""

import json
import re
import shlex
import signal
import subprocess
from pathlib import Path

import pytest
import typer

from sandlot import InvalidArgument, Sandbox, Snapshot
from sandlot.cli.app import make_app
from support.command_line import PIPES, SANDLOT
from support.trees import contents, git, write


@pytest.mark.parametrize("name", ["run", "create"])
def test_they_have_every_flag_of_push(name):
    def options(name):
        command = typer.main.get_command(make_app(name)).commands[name]
        return {word for each in command.params for word in each.opts if word.startswith("--")}

    assert options("push") - options(name) == set()


def test_include_exclude_and_git(cli):
    project = write(Path("p"), {".gitignore": "dist/", "dist/a": "", "big": ""})
    git(project, "init")
    git(project, "commit", "--allow-empty", "-m", "First")
    flags = ["--push", "p", "--include", "dist", "--exclude", "big", "--git"]
    assert cli("run", *flags, "ls; git log --format=%s")[:2] == (0, "dist\nFirst\n")


def test_delete_and_overwrite_on_top_of_a_snapshot(cli):
    write(Path("p"), {"a": "old"})
    with Sandbox.create(push="p") as box:
        box.run("echo box >a; touch extra").check()
        box.snapshot(name="then")
    write(Path("p"), {"a": "host"})
    flags = ["--snapshot", "then", "--push", "p"]
    assert "--overwrite" in cli("run", *flags, "true")[2]
    assert "delete\textra" in cli("create", *flags, "--overwrite", "--delete", "--dry-run")[1]
    code, printed, _ = cli("create", *flags, "--overwrite", "--delete", "--json", "--ttl", "600")
    described = json.loads(printed)
    assert (code, described["pushed"][0]["deleted"]) == (0, ["extra"])
    assert cli("exec", described["id"], "ls; cat a")[1] == "a\nhost"


def test_prune_keeps_the_snapshots_own_work(cli):
    write(Path("p"), {"gone": "", "stays": ""})
    with Sandbox.create(push="p") as box:
        box.run("touch work").check()
        box.snapshot(name="then")
    Path("p/gone").unlink()
    assert cli("run", "--snapshot", "then", "--push", "p", "--prune", "ls")[1] == "stays\nwork\n"


def test_delete_spares_a_setup_and_another_push(cli):
    write(Path(), {"p/a": "", "q/b": ""})
    assert "--setup" in cli("run", "--push", "p", "--delete", "--setup", "touch made", "true")[2]
    assert "'/workspace/a'" in cli("run", "--push", "p", "--push", "q", "--delete", "true")[2]
    with pytest.raises(InvalidArgument, match="setup"):
        Sandbox.create(push={"local": "p", "delete": True}, setup="touch made")


def test_a_dry_run_runs_nothing_and_leaves_nothing(cli):
    write(Path("p"), {"a": "", ".env": "KEY=dummy"})
    code, printed, _ = cli("run", "-d", "--push", "p", "--setup", "false", "--dry-run", "echo ran")
    assert (code, printed.splitlines()[0], "'.env'" in printed) == (0, "copy\ta", True)
    assert ("ran" in printed, Sandbox.list()) == (False, [])


def test_files_come_back_even_after_a_failure(cli):
    pulls = [f"--pull={each}" for each in ("absent", "dist", "logs/a", "/tmp/b", "dist:elsewhere")]
    script = "mkdir dist logs; echo -n x | tee dist/c logs/a /tmp/b; exit 3"
    code, printed, said = cli("run", *pulls, "--json", script)
    assert (code, json.loads(printed)["exit_code"], "--pull absent: No such" in said) == (3, 3, True)
    assert contents(Path()) == dict.fromkeys(["dist/c", "logs/a", "b", "elsewhere/c"], "x")
    assert Snapshot.list() == []


def test_files_come_back_after_a_second_ctrl_c(cli):
    script = "trap 'echo no' INT; echo half >out; echo; while :; do sleep 0.05; done"
    with subprocess.Popen([SANDLOT, "run", "--pull", "out", script], **PIPES) as process:
        for line in (b"\n", b"no\n"):
            assert process.stdout.readline() == line
            process.send_signal(signal.SIGINT)
        assert (process.wait(), Path("out").read_text()) == (130, "half\n")


def test_what_would_replace_your_file_is_saved_instead(cli):
    Path("out").write_text("mine")
    code, _, said = cli("run", "--pull", "out", "echo -n box >out")
    assert (code, Path("out").read_text()) == (125, "mine")
    assert cli(*shlex.split(re.search("Fetch it: sandlot (.+)", said)[1]))[0] == 0
    assert contents(Path()) == {"out": "mine", f"{Snapshot.list()[0].name}/out": "box"}
    assert (cli("run", "--pull", "out", "--overwrite", "echo -n box >out")[0], Path("out").read_text()) == (
        0,
        "box",
    )


def test_a_mistyped_path_does_not_cost_the_work(cli):
    assert cli("run", "--pull", "out.cvs", "echo -n work >out.csv")[0] == 125
    assert cli("run", "--snapshot", Snapshot.list()[0].name, "cat out.csv")[1] == "work"


@pytest.mark.parametrize("more", [[], ["--apply"]])
def test_what_was_pulled_is_not_unapplied_work(cli, more):
    write(Path(), {".gitignore": "models/"})
    script = "mkdir models; echo a | tee out models/m"
    code, _, said = cli("run", "--push", ".", "--pull", "out", "--pull", "models", *more, script)
    assert (code, Snapshot.list()) == (0, []), said
    assert contents(Path()).keys() == {".gitignore", "out", "models/m"}


def test_a_pull_does_not_follow_a_symlink_that_apply_has_just_made(cli):
    write(Path(), {"src/a": "mine"})
    code, _, said = cli(
        "run",
        "--push",
        ".",
        "--apply",
        "--pull",
        "/tmp/out",
        "ln -s src out; mkdir /tmp/out; touch /tmp/out/b",
    )
    assert (code, "symlink" in said, contents(Path("src"))) == (125, True, {"a": "mine"})


def test_pull_in_the_settings_is_relative_to_them(cli):
    write(Path("project"), {"c.toml": 'pull = "out"'})
    assert cli("run", "--config", "project/c.toml", "--pull", "more", "touch out more")[0] == 0
    assert contents(Path()).keys() == {"project/c.toml", "project/out", "more"}


def test_create_pulls_what_the_setup_made(cli):
    code, printed, said = cli(
        "create", "--ttl", "600", "--setup", "touch made", "--pull", "made", "--pull", "later"
    )
    assert (code, contents(Path()), "sandlot cp" in said) == (1, {"made": ""}, True)
    assert [each.id for each in Sandbox.list()] == [printed.strip()]


@pytest.mark.parametrize("flags", ["--pull *.csv", "--pull :out", "--pull /", "--exclude a", "--dry-run"])
def test_a_mistake_is_found_before_the_command_runs(cli, flags):
    code, printed, said = cli("run", *flags.split(), "echo ran")
    assert (code, printed, said.count("\n")) == (125, "", 1)
