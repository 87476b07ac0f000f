"""Finding an engine, reaching it, and losing it. Every socket and setting here is the test's own."""

import base64
import hashlib
import json
import os
import shutil
import socket
import subprocess
import tarfile
import tempfile
from pathlib import Path

import httpx
import pytest

import sandlot
from engines.cell import BUSYBOX, IMAGES, PYTHON, REGISTRY
from engines.docker_api import another_docker, ask
from sandlot import AuthFailed, Conflict, InvalidArgument, Sandbox, SandboxGone, Unavailable, Unsupported
from sandlot.providers.docker import address, options
from sandlot_testing.conformance._base import Sleep, eventually

pytestmark = pytest.mark.engine("docker")


@pytest.fixture
def short():
    """A folder in which a socket's path is short enough."""
    folder = Path(tempfile.mkdtemp())
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def settings(tmp_path, monkeypatch):
    (folder := tmp_path / "docker").mkdir()
    monkeypatch.setenv("DOCKER_CONFIG", str(folder))
    return folder


def add_context(settings, name, host):
    key = hashlib.sha256(name.encode()).hexdigest()
    (meta := settings / "contexts/meta" / key).mkdir(parents=True)
    (meta / "meta.json").write_text(json.dumps({"Name": name, "Endpoints": {"docker": {"Host": host}}}))
    return settings / "contexts/tls" / key / "docker"


def program(folder, name, script, monkeypatch):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


class TestFinding:
    def test_the_order_is_the_command_lines(self, settings, monkeypatch):
        for name in ("colima", "other"):
            add_context(settings, name, f"unix:///{name}.sock")
        (settings / "config.json").write_text('\ufeff{"currentContext": "colima"}')
        monkeypatch.setenv("DOCKER_CONTEXT", "other")
        monkeypatch.setenv("DOCKER_HOST", "unix:///variable.sock")
        assert address.find("docker", "/option.sock").url == "unix:///option.sock"
        for name, found in (("DOCKER_HOST", "variable"), ("DOCKER_CONTEXT", "other")):
            assert address.find("docker").url == f"unix:///{found}.sock"
            monkeypatch.delenv(name)
        assert address.find("docker").url == "unix:///colima.sock"
        monkeypatch.setenv("DOCKER_CONTEXT", "absent")
        with pytest.raises(Unavailable, match="no Docker context 'absent'"):
            address.find("docker")

    def test_a_rootless_socket_is_found(self, short, monkeypatch):
        monkeypatch.delenv("CONTAINER_HOST")
        monkeypatch.setenv("XDG_RUNTIME_DIR", str(short))
        (short / "podman").mkdir()
        (short / "podman/podman.sock").touch()
        assert address.find("podman").url == f"unix://{short}/podman/podman.sock"

    @pytest.mark.parametrize(
        "host", ["", 7, "ftp://a", "tcp://a:port", "ssh://-oProxyCommand=a", "ssh://a:pw@b"]
    )
    def test_a_bad_address_is_named(self, host):
        with pytest.raises(InvalidArgument, match="host") as raised:
            Sandbox.create("docker", options={"host": host})
        assert "pw" not in str(raised.value)


class TestReaching:
    @pytest.mark.parametrize(
        ("provider", "remedy"), [("docker", "Start Docker"), ("podman", "podman.socket")]
    )
    def test_no_engine(self, short, own_state, provider, remedy):
        with pytest.raises(Unavailable, match=f"not running.*{remedy}"):
            Sandbox.create(provider, options={"host": short / "absent"})
        assert sandlot.gc() == []

    def test_an_engine_that_never_answers(self, short, monkeypatch):
        monkeypatch.setattr(options, "_INFO_TIMEOUT", 0.2)
        mute = socket.create_server(str(short / "mute"), family=socket.AF_UNIX)
        with mute, pytest.raises(Unavailable, match="did not answer"):
            Sandbox.create("docker", options={"host": short / "mute"})

    def test_something_that_is_no_engine(self, serve):
        server = serve(lambda request: request.answer(b"<html>"))
        with pytest.raises(Unavailable, match="no proper answer"):
            Sandbox.create("docker", options={"host": server.host})

    def test_over_ssh(self, sandlot_create, tmp_path, monkeypatch):
        script = f'echo "$@" > {tmp_path}/said; for last; do :; done; PATH=/usr/bin exec sh -c "exec $last"'
        program(tmp_path, "ssh", script, monkeypatch)
        box = sandlot_create("docker", image=PYTHON, options={"host": "ssh://me@far.test:22/run/docker.sock"})
        assert box.run("echo there").stdout == "there\n"
        assert (
            "-l me -p 22 -- far.test docker --host=unix:///run/docker.sock" in (tmp_path / "said").read_text()
        )
        box.close()

    def test_over_tls_until_the_engine_stops(self, sandlot_create, short, settings, own_state, monkeypatch):
        with socket.create_server(("127.0.0.1", 0)) as free:
            url = f"tcp://127.0.0.1:{free.getsockname()[1]}"
        (keys := add_context(settings, "far", url)).mkdir(parents=True)
        make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=far -addext subjectAltName=IP:127.0.0.1"
        subprocess.run(
            f"{make} -keyout key.pem -out cert.pem; cp cert.pem ca.pem", shell=True, cwd=keys, check=True
        )
        tls = {"tlscacert": f"{keys}/ca.pem", "tlscert": f"{keys}/cert.pem", "tlskey": f"{keys}/key.pem"}
        monkeypatch.delenv("DOCKER_HOST")
        monkeypatch.setenv("DOCKER_CONTEXT", "far")
        with another_docker(short, hosts=[url], tlsverify=True, **tls) as (daemon, _):
            with pytest.raises(Unsupported, match="another machine"):
                sandlot_create("docker", mounts={"/data": short})
            box = sandlot_create("docker", image=IMAGES / "busybox.tar")
            assert box.run("cat", stdin="there").stdout == "there"
            waiting = box.spawn(str(Sleep()))
            daemon.terminate()
            for call in (waiting.wait, lambda: box.run("true")):
                with pytest.raises(SandboxGone, match=r"not running|stopped"):
                    call()
        box.close()
        with pytest.raises(Unavailable, match="not running"):
            sandlot_create("docker", image=BUSYBOX)
        with another_docker(short, hosts=[url], tlsverify=True, **tls) as (_, host):
            sandlot.gc()
            assert ask("docker", "GET", "/containers/json?all=true", host=host).json() == []

    def test_a_kept_box_from_another_machine(self, sandlot_create, own_state, tmp_path, monkeypatch):
        box = sandlot_create("docker", image=PYTHON, keep=True, memory="300MiB")
        box.files.write("a.txt", "kept")
        with monkeypatch.context() as elsewhere:
            elsewhere.setenv("SANDLOT_HOME", str(tmp_path / "elsewhere"))
            with pytest.raises(Conflict, match="in use from another machine"):
                Sandbox.attach(box.id)
            ask("docker", "POST", f"/containers/{box.info.native_id}/stop")
            assert eventually(lambda: box.closed)
            again = Sandbox.attach(box.id)
            assert (again.files.read_text("a.txt"), again.info.limits["memory"].value) == ("kept", 300 << 20)
            again.destroy()


class TestImages:
    def test_a_private_registry(self, sandlot_create, serve, settings, monkeypatch):
        def guarded(request):
            if request.login != "me:dummy":
                return request.answer(b"", 401, WWW_Authenticate='Basic realm="test"')
            found = httpx.get(f"http://{REGISTRY}{request.path}", headers={"Accept": manifest})
            return request.answer(
                found.content, found.status_code, Content_Type=found.headers["Content-Type"]
            )

        def create():
            return sandlot_create("docker", image=f"{host}/busybox", options={"pull": True})

        manifest, host = "application/vnd.oci.image.manifest.v1+json", serve(guarded).host
        auths = {f"https://{host}": {"auth": base64.b64encode(b"me:dummy").decode()}}
        program(
            settings, "docker-credential-own", """echo '{"Username":"me","Secret":"dummy"}'""", monkeypatch
        )
        for stored in ({"auths": auths}, {"credHelpers": {host: "own"}}):
            (settings / "config.json").write_text("{}")
            with pytest.raises(AuthFailed, match="docker login"):
                create()
            (settings / "config.json").write_text(json.dumps(stored))
            assert create().run("true").ok

    def test_a_layout_of_several_images_needs_a_tag(self):
        with pytest.raises(InvalidArgument, match=r"fits 2 images.*'busybox'"):
            Sandbox.create("docker", image=IMAGES / "oci")

    def test_a_damaged_archive(self, tmp_path):
        (tmp_path / "manifest.json").write_text('[{"Config": "../absent", "Layers": []}]')
        with tarfile.open(tmp_path / "image.tar", "w") as archive:
            archive.add(tmp_path / "manifest.json", "manifest.json")
        with pytest.raises(InvalidArgument, match="damaged"):
            Sandbox.create("docker", image=tmp_path / "image.tar")
