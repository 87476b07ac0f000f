"""What a user of Docker types: it works, or one line names the equivalent."""

import re
from pathlib import Path

import pytest

from sandlot import Sandbox
from sandlot.cli import habits
from sandlot.cli.app import make_app
from sandlot.config.docker_flags import is_image
from support import images
from support.programs import require
from support.trees import write


@pytest.mark.parametrize(
    ("typed", "named"),
    [
        ("run -v .:/app true", "--push .:/app with --apply. To only read it, use -v .:/app:ro"),
        ("run -v .:/app:rw,z true", "--apply"),
        ("create --volume /etc/passwd:/a", "--push its folder"),
        ("run -v cache:/data true", "no volumes"),
        ("run -v /data true", "no volumes"),
        ("run --network host true", "--allow"),
        ("shell --net=bridge", "--allow"),
        ("run --network none --allow a.test true", "contradicts"),
        ("run -itp 80:80 true", "sandlot expose"),
        ("create -p 80:80", "sandlot expose"),
        ("run --entrypoint sh ubuntu", "--image IMAGE -- PROGRAM"),
        ("run --gpus all true", "GPUs"),
        ("run --privileged true", "qemu"),
        ("run --env-file .env true", "-e NAME"),
        ("run --pull never true", "./never"),
        ("run --pull always true", "--image"),
        ("run --rm ubuntu", "-it"),
        ("run -d --rm true", "--ttl"),
        ("run -d --pull out true", "cp"),
        ("create --rm", "--ttl"),
        ("create dev", "--name dev"),
        ("create ubuntu sleep 5", "run -d"),
        ("container exec --privileged dev true", "--user root"),
        ("ls --filter name=a", "--label"),
        ("images", "--image"),
        ("image ls", "--image"),
        ("build -t a .", "--image ."),
        ("pull ubuntu:24.04", "--image"),
        ("container inspect dev", "ls --json"),
        ("restart dev", "stop"),
        ("commit dev a", "snapshot"),
    ],
)
def test_one_line_names_the_equivalent(cli, typed, named):
    code, printed, said = cli(*typed.split())
    assert (code != 0, printed, said.count("\n")) == (True, "", 1)
    assert named in said
    assert Sandbox.list() == []


@pytest.mark.slow
def test_the_answers_name_real_commands_and_hide_none():
    app = make_app()
    commands = {each.name for each in (*app.registered_commands, *app.registered_groups)}
    answers = " ".join(
        each for table in (habits._COMMANDS, *habits._OPTIONS.values()) for each in table.values()
    )
    assert set(re.findall(r"(?:`|: )sandlot (\w+)", answers)) - commands == set()
    assert commands & habits._COMMANDS.keys() == set()


def test_a_plug_in_may_have_the_name_of_one_of_dockers_commands(cli, tmp_path, monkeypatch):
    plug_in = {
        "builds.py": "def main(): print('built')",
        "builds-1.dist-info/METADATA": "Name: builds\nVersion: 1\n",
        "builds-1.dist-info/entry_points.txt": "[sandlot.commands]\nbuild = builds:main\n",
    }
    monkeypatch.syspath_prepend(write(tmp_path / "site", plug_in))
    assert cli("build") == (0, "built\n", "")


def test_a_read_only_volume_and_a_working_folder(cli):
    write(Path("data"), {"a": "read"})
    code, printed, said = cli("run", "--rm", "-v", "data:/app:ro,z", "-w", "/app", "cat a; touch b")
    assert (code, printed, "Read-only" in said) == (1, "read", True)


def test_m_is_the_memory_limit(cli):
    with Sandbox.attach(cli("create", "-m", "512m", "--approximate-limits", "--ttl", "600")[1]) as box:
        assert box.info.limits["memory"].value == 512 << 20


def test_network_none_drops_what_the_settings_allow(cli):
    Path("c.toml").write_text('network = ["a.test"]')
    with Sandbox.attach(cli("create", "--config", "c.toml", "--network", "none", "--ttl", "600")[1]) as box:
        assert box.info.network == "none"


@pytest.mark.parametrize("word", ["ubuntu", "python:3.12-slim", "localhost:5000/a", "a/b@sha256:" + "0" * 64])
def test_what_is_surely_an_image(word):
    assert is_image(word)


@pytest.mark.parametrize("word", ["python", "busybox", "echo a:b", "./run:all", "bin/tool", "A=b:c", ":"])
def test_what_may_be_a_program(word):
    assert not is_image(word)


def test_an_image_comes_before_the_command(cli, monkeypatch):
    require("umoci")
    image, create, asked = images.layout(Path("image").absolute(), images.busybox()), Sandbox.create, []

    def without_a_registry(**arguments):
        asked.append((arguments["image"], arguments.get("options")))
        return create(**arguments | {"image": image})

    monkeypatch.setattr(Sandbox, "create", without_a_registry)
    assert cli("run", "--rm", "tiny:1", "ls", "/bin/busybox")[:2] == (0, "/bin/busybox\n")
    assert cli("run", "--pull=always", "alpine", "--", "true")[0] == 0
    assert cli("create", "--ttl", "600", "--pull", "missing", "tiny:1")[0] == 0
    assert asked == [("tiny:1", None), ("alpine", {"pull": True}), ("tiny:1", None)]


def test_an_image_that_was_run_as_a_program_is_pointed_out(cli):
    assert "--image python" in cli("run", "--rm", "python", "bash")[2]
    assert "--image some/server" in cli("run", "some/server")[2]
    assert "--image" not in cli("run", "--", "ubuntu")[2] + cli("run", "bash", "-c", "missing")[2]


def test_a_detached_command_runs_on_in_a_kept_box(cli):
    code, printed, _ = cli("run", "-d", "--name", "web", "-l", "a=b", "--ttl", "600", "mkfifo f; echo on >f")
    assert (code, printed) == (0, cli("container", "ls", "-aq", "--label", "a=b")[1])
    assert cli("exec", "web", "until [ -e f ]; do sleep 0.02; done; cat f")[1] == "on\n"
    assert (cli("container", "rm", "-f", "web", "gone")[0], Sandbox.list()) == (0, [])


def test_a_named_box_stays_unless_rm_is_given(cli):
    assert (cli("run", "--name", "job", "--rm", "true")[0], Sandbox.list()) == (0, [])
    assert cli("run", "--name", "job", "--ttl", "600", "echo work >out; exit 3")[0] == 3
    assert [each.state for each in Sandbox.list()] == ["stopped"]
    assert (cli("cp", "job:out", ".")[0], Path("out").read_text()) == (0, "work\n")


def test_a_detached_command_can_be_typed_to_and_read(cli):
    box_id = cli("run", "-dit", "--ttl", "600")[1].strip()
    process = cli("exec", "-di", box_id, "head", "-n1")[1].strip()
    with Sandbox.attach(box_id) as box:
        box.process(process).write("typed\n")
        assert cli("logs", "-f", box_id, process)[:2] == (0, "typed\n")
        (shell,) = (box.process(each.id) for each in box.processes() if each.pty)
        shell.write("exit 7\n")
        assert shell.wait().exit_code == 7
