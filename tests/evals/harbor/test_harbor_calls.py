"""The calls that an agent or Harbor makes on a running environment."""

import asyncio
import os

import pytest
from harbor.models.task.config import NetworkPolicy

from sandlot import Sandbox
from sandlot_harbor._network import network_for
from support.harbor_tasks import dockerfile, started
from support.projects_to_build import write

pytestmark = [pytest.mark.slow, pytest.mark.needs("skopeo", "umoci", "busybox")]
OFFLINE = NetworkPolicy(network_mode="no-network")


def allowing(*hosts):
    return NetworkPolicy(network_mode="allowlist", allowed_hosts=list(hosts))


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


async def test_a_users_commands(task, tmp_path):
    write(tmp_path, {"data/file": "mounted"})
    mounts = [{"type": "bind", "source": str(tmp_path / "data"), "target": "/data", "read_only": True}]
    config, chunks = {"cpus": 0.5, "memory_mb": 256, "storage_mb": 64}, []

    async def collect(text, stream):
        chunks.append((stream, text))

    async with started(task(), config, mounts=mounts) as environment:
        limits = environment._running["main"].info.limits
        assert [limits[name].value for name in ("cpus", "memory", "disk")] == [0.5, 256 << 20, 64 << 20]
        with environment.scoped_output_callback(collect):
            result = await environment.exec("cat - /data/file; printf $A >&2; exit 3", env={"A": "a"})
        assert (result.stdout, result.stderr, result.return_code) == ("mounted", "a", 3)
        assert sorted(chunks) == [("stderr", "a"), ("stdout", "mounted")]
        assert (await environment.exec("id -u; pwd", user=1200, cwd="/tmp")).stdout == "1200\n/tmp\n"
        assert len((await environment.exec("yes | head -c 5000000")).stdout) == 5_000_000
        assert (await environment.exec("true", cwd="/missing")).return_code == 127
        with pytest.raises(RuntimeError, match="timed out after 1 seconds"):
            await environment.exec("sleep 600", timeout_sec=1)


async def test_an_agent_that_runs_out_of_time_leaves_its_server_and_a_command_that_does_is_killed(task):
    async def time_out(*_):
        agent.cancel()

    async with started(task()) as environment:
        server = "sh -c 'echo $$ >/server; echo up; exec sleep 600' &"
        with environment.scoped_output_callback(time_out):
            agent = asyncio.create_task(environment.exec(f"{server} sleep 600"))
        with pytest.raises(asyncio.CancelledError):
            await agent
        with pytest.raises(RuntimeError, match="timed out after 2 seconds"):
            await environment.exec("echo $$ >/slow; sleep 600", timeout_sec=2)
        ended = "while kill -0 $(cat /slow); do sleep 0.05; done; kill -0 $(cat /server)"
        assert (await environment.exec(ended, timeout_sec=60)).return_code == 0


async def test_folders_are_copied_as_they_are_whoever_the_user_is(task, tmp_path):
    files = {".env": "KEY=1", ".git/HEAD": "ref", ".gitignore": "*", ".envrc": "a", "id_rsa": "key"}
    write(tmp_path / "up", files)
    async with started(task("", {"environment/Dockerfile": dockerfile("USER app")})) as environment:
        await environment.upload_dir(tmp_path / "up", "/private/files")
        await environment.upload_file(tmp_path / "up/.env", "/private/files/new/name")
        await environment.exec("chmod 700 /private", user="root")
        write(tmp_path / "down", {".env": "old"})
        await environment.download_dir("/private/files", tmp_path / "down")
        await environment.download_file("/private/files/.envrc", tmp_path / "down/a/b")
    found = {name: (tmp_path / "down" / name).read_text() for name in files_in(tmp_path / "down")}
    assert found == files | {"new/name": "KEY=1", "a/b": "a"}


async def test_a_download_leaves_no_way_to_a_host_file(task, tmp_path):
    write(tmp_path, {"secret": "the host's"})
    links = f"ln -s {tmp_path}/secret absolute; ln -s ../secret up; ln -s dot/../secret chain; ln -s . dot"
    async with started(task()) as environment:
        await environment.exec(f"{links}; echo 1 >file; ln -s file inside; mkfifo pipe", cwd="/logs/agent")
        await environment.download_dir("/logs/agent", tmp_path / "whole")
        source = {"source_dir": "/logs/agent", "exclude": ["*.log"]}
        await environment.download_dir_filtered(target_dir=tmp_path / "filtered", **source)
        await environment.download_dir_with_exclusions(target_dir=tmp_path / "excluded", **source)
        await environment.download_file("/logs/agent/inside", tmp_path / "one")
        with pytest.raises(FileNotFoundError):
            await environment.download_file("/logs/agent/absolute", tmp_path / "two")
    for name in ("whole", "filtered", "excluded"):
        assert sorted(os.listdir(tmp_path / name)) == ["dot", "file", "inside"]
    assert not (tmp_path / "one").is_symlink()
    assert (tmp_path / "one").read_text() == "1\n"


async def test_downloads_leave_out_what_harbor_says(task, tmp_path):
    names = ["a.log", "odd [1]*.txt ", "reward.txt", "sub/a.log", "sub/cache/x", "sub/top", "top"]
    write(tmp_path / "up", dict.fromkeys(names, ""))
    async with started(task()) as environment:
        await environment.upload_dir(tmp_path / "up", "/d")
        await environment.download_dir_filtered(
            source_dir="/d",
            target_dir=tmp_path / "a",
            include=["*.log"],
            exclude=["sub/*"],
            protect=["reward.txt"],
        )
        await environment.download_dir_with_exclusions(
            source_dir="/d", target_dir=tmp_path / "b", exclude=["*.log", "sub/cache", "./top"]
        )
    assert files_in(tmp_path / "a") == ["a.log", "reward.txt"]
    assert files_in(tmp_path / "b") == ["odd [1]*.txt ", "reward.txt", "sub/top"]


async def test_each_phase_has_its_network_and_a_build_has_the_public_one(task, serve):
    port = serve().port
    fetch = f"wget -qO- http://127.0.0.1:{port}/"
    compose = "services:\n  side:\n    build: .\n    command: sleep infinity\n"
    compose += "  cut:\n    build: .\n    command: sleep infinity\n    network_mode: none\n"
    files = {"environment/Dockerfile": dockerfile(f"RUN {fetch}"), "environment/docker-compose.yaml": compose}
    everything = allowing("0.0.0.0/0")
    arguments = {"network_policy": OFFLINE, "phase_network_policies": [NetworkPolicy(), everything]}

    async def online():
        names = ("main", "side", "cut")
        return [
            name for name in names if not (await environment.service_exec(fetch, service=name)).return_code
        ]

    async with started(task("", files), public_network=f"127.0.0.1:{port}", **arguments) as environment:
        assert await online() == []
        await environment.set_network_policy(NetworkPolicy())
        assert await online() == ["main", "side"]
        for policy in (everything, OFFLINE):
            await environment.set_network_policy(policy)
            assert await online() == []


@pytest.mark.parametrize(
    "policy", [NetworkPolicy(), allowing("localhost", "127.0.0.1", "::1", "0.0.0.0/0", "own.test")]
)
async def test_a_task_does_not_reach_the_hosts_services(task, serve, policy):
    server = serve()
    with Sandbox.create(network=["own.test"]) as box:
        box.run(f"curl -fsS http://own.test:{server.port}/").check()
    async with started(task(), network_policy=policy) as environment:
        for host in ("localhost", "127.0.0.1", "host.docker.internal", "own.test"):
            result = await environment.exec(f"wget -qO- http://{host}:{server.port}/")
            assert result.return_code == 1, host


def test_an_allowlist_means_only_its_hosts():
    hosts = ["*.example.com", "192.0.2.0/24", "2001:db8::1"]
    with Sandbox.create(network=network_for(allowing("public", "pip", *hosts), ["public"])) as box:
        assert "403" in box.run("curl -sI http://other.invalid").stdout
        assert len(box.info.network) == 5
