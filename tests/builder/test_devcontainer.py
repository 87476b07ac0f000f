"""devcontainer.json as `image=`, and which file a path leads to."""

import json
import os

import pytest
from mcp import Client, StdioServerParameters

from sandlot import CommandFailed, InvalidArgument, Sandbox, Snapshot, Unsupported
from sandlot.images.build_file import find_build_file
from sandlot.images.source import absolute
from support.mcp_servers import COMMAND, Caller
from support.projects_to_build import BASE, rootfs, write

pytestmark = pytest.mark.needs("skopeo", "umoci")
BUILD = {"build": {"dockerfile": "Dockerfile", "context": ".."}}


@pytest.fixture
def create(folder, sandlot_create):
    def create(settings, dockerfile="", **arguments):
        text = settings if isinstance(settings, str) else json.dumps(settings)
        write(folder, {"rootfs.tar": rootfs()})
        write(folder / ".devcontainer", {"devcontainer.json": text, "Dockerfile": BASE + dockerfile})
        return sandlot_create("bubblewrap", image=str(folder), **arguments)

    return create


def test_its_settings_and_create_commands(create, folder):
    settings = """\ufeff// Comments and trailing commas are allowed.
    {
      "build": {"dockerfile": "Dockerfile", "context": "..", "args": {"A": "a//b"}, "target": "base",},
      "containerEnv": {"C": "${containerWorkspaceFolder}"}, /* and so is this */
      "remoteEnv": {"PATH": "${containerEnv:PATH}:/last", "R": "${containerEnv:C} ${containerEnv:X:none}"},
      "containerUser": "root",
      "remoteUser": "app",
      "workspaceFolder": "/workspaces/${localWorkspaceFolderBasename}",
      "postCreateCommand": {"one": "cat pushed >> log", "two": ["sh", "-c", "echo $R >> log"]},
      "onCreateCommand": "echo $(id -u) $HOME > log",
      "features": {},
      "customizations": {"vscode": {}},
    }"""
    write(folder, {"pushed": "pushed\n"})
    dockerfile = "ARG A\nENV FROM_ARG=$A\nFROM base AS unused\nRUN false\n"
    box = create(settings, dockerfile, push=folder, setup="echo setup >> log")
    assert box.files.read_text("log") == "1200 /home/app\npushed\n/workspaces/project none\nsetup\n"
    seen = box.run("echo $FROM_ARG $(id -u) $PWD ${PATH##*:}").check().stdout
    assert seen == "a//b 1200 /workspaces/project /last\n"


@pytest.mark.slow
async def test_the_mcp_server_builds_it_at_the_first_call(folder):
    settings = {**BUILD, "postCreateCommand": "cp pushed made"}
    write(folder, {"rootfs.tar": rootfs(), "pushed": "text"})
    write(folder / ".devcontainer", {"devcontainer.json": json.dumps(settings), "Dockerfile": BASE})
    arguments = [*COMMAND[1:], "--image", str(folder), "--push", str(folder)]
    server = StdioServerParameters(command=COMMAND[0], args=arguments, env=dict(os.environ))
    async with Client(server) as client:
        assert Snapshot.list() == []
        assert (await Caller(client).text("run", command="cat made")).strip() == "text"


def test_a_create_command_that_fails_is_named(create):
    with pytest.raises(CommandFailed, match=r"(?s)devcontainer.json: 'postCreateCommand'.* failed.*broken"):
        create({**BUILD, "postCreateCommand": "echo broken; false"})


def test_what_would_reach_the_host_is_left_out_with_a_warning(create, tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("OF_THE_HOST", "host-value")
    powers = {
        "initializeCommand": f"touch {tmp_path}/ran",
        "mounts": [f"source={tmp_path},target=/host,type=bind"],
        "workspaceMount": f"source={tmp_path},target=/host,type=bind",
        "runArgs": ["-v", f"{tmp_path}:/host"],
        "privileged": True,
        "capAdd": ["SYS_ADMIN"],
    }
    env = {"A": "${localEnv:OF_THE_HOST}", "B": "${env:OF_THE_HOST:default}", "C": "${localWorkspaceFolder}"}
    box = create({**BUILD, **powers, "containerEnv": env})
    assert box.run('echo "$A|$B|$C"').stdout == "|default|/workspace\n"
    assert not box.files.exists("/host") and not (tmp_path / "ran").exists()
    assert [key for key in (*powers, "OF_THE_HOST") if key not in caplog.text] == []


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({**BUILD, "features": {"ghcr.io/x/node:1": {}}}, Unsupported, "features.*ghcr.io/x/node:1"),
        ({"dockerComposeFile": "compose.yml"}, Unsupported, "Docker Compose"),
        ({"build": {"dockerfile": "Dockerfile", "context": "../.."}}, InvalidArgument, "outside the project"),
        ({"build": {"dockerfile": "/etc/passwd"}}, InvalidArgument, "outside the project"),
        ({"build": {"dockerfile": "absent"}}, InvalidArgument, "There is no file"),
        ({"image": "../rootfs.tar"}, InvalidArgument, "an image that is a name"),
        ({}, InvalidArgument, "needs build.dockerfile"),
        ({**BUILD, "remoteEnv": ["A"]}, InvalidArgument, "remoteEnv must be an object"),
        ({**BUILD, "onCreateCommand": 3}, InvalidArgument, "must be a string"),
        ('{"image": "a"\n"name": "b"}', InvalidArgument, "is not JSON.*name"),
        ("[]", InvalidArgument, "one JSON object"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(create, steps_run, settings, error, words):
    with pytest.raises(error, match=words):
        create(settings)
    assert (steps_run(), Sandbox.list()) == ([], [])


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["Dockerfile", "Dockerfile.dev", ".devcontainer/devcontainer.json", "bin/run"], "Dockerfile"),
        (["Containerfile"], "Containerfile"),
        (["x.Dockerfile", "x.Dockerfile.dockerignore"], "x.Dockerfile"),
        (["Dockerfile.dev", ".devcontainer/devcontainer.json"], ".devcontainer/devcontainer.json"),
        ([".devcontainer.json"], ".devcontainer.json"),
        ([".devcontainer/gpu/devcontainer.json"], ".devcontainer/gpu/devcontainer.json"),
        (["Dockerfile", "bin/sh"], None),
        (["Dockerfile", "oci-layout"], None),
        (["program"], None),
    ],
)
def test_which_file_a_folder_leads_to(folder, names, chosen):
    write(folder, dict.fromkeys(names, ""))
    assert find_build_file(str(folder)) == (chosen and folder / chosen)


def test_a_file_is_known_by_its_name_or_its_start(folder, monkeypatch):
    monkeypatch.chdir(folder)
    write(folder, {"Dockerfile.a": "", "b.Dockerfile": "", "recipe": "# Hi\nfrom x\n", "Dockerfile.tar": ""})
    for name in ("Dockerfile.a", "b.Dockerfile", "./recipe"):
        assert find_build_file(absolute(name)) == folder / name
    assert find_build_file(absolute("Dockerfile.tar")) is None
    with pytest.raises(InvalidArgument, match=r"several files to build: 'Dockerfile.a', 'b.Dockerfile'"):
        find_build_file(str(folder))
