"""Snapshots that are exported from one provider and loaded by another, and by the engines' own tools."""

import os
import subprocess
import tarfile

import pytest

from engines.cell import BUSYBOX, PYTHON, REGISTRY
from sandlot import Sandbox, Snapshot, TooLarge
from sandlot.state import snapshot_records
from sandlot.state.home import state_folder
from support import images
from support.exports import BASE, WORK, forged, listing
from support.projects_to_build import write
from support.wheels import make_wheel

pytestmark = [pytest.mark.usefixtures("kept_state"), pytest.mark.timeout(600)]
engines = pytest.mark.parametrize(
    "engine", [pytest.param(name, marks=pytest.mark.engine(name)) for name in ("docker", "podman")]
)


@pytest.fixture(autouse=True)
def _delete_snapshots(kept_state):
    yield
    for snapshot in Snapshot.list():
        snapshot.delete()


def cli(engine, *words):
    command = ["podman", "--remote"] if engine == "podman" else ["docker"]
    return subprocess.run([*command, *map(str, words)], check=True, capture_output=True, text=True).stdout


def move(box, provider, archive):
    with box:
        snapshot = box.snapshot()
    snapshot.export(archive, overwrite=True)
    snapshot.delete()
    return Sandbox.create(snapshot=Snapshot.load(archive, provider=provider))


@engines
@pytest.mark.parametrize("starts_in_engine", [False, True])
def test_there_and_back(engine, starts_in_engine, tmp_path):
    first, second = (engine, "bubblewrap") if starts_in_engine else ("bubblewrap", engine)
    write(tmp_path / "project", {"a.txt": "one\n"})
    wheel = make_wheel(tmp_path)
    box = Sandbox.create(first, image=PYTHON, push=tmp_path / "project", env={"GIVEN": "1"})
    box.push(wheel, "/tmp/")
    box.run(f"{BASE} python3 -m zipfile -e /tmp/{wheel.name} /opt/lib").check()
    box.rollback(box.snapshot())
    box.run(f"{WORK} rm /usr/bin/yes; echo two >> /workspace/a.txt").check()
    before, patch = listing(box), box.diff().patch
    for provider in (second, first):
        box = move(box, provider, tmp_path / "snapshot.tar")
        assert box.info.provider == provider
        assert listing(box) == before
        assert box.diff().patch == patch
        check = "test ! -e /usr/bin/yes && PYTHONPATH=/opt/lib python3 -c 'import greeter' && echo x$GIVEN"
        assert box.run(check).stdout == "x\n"
    with box, box.fork(1) as (fork,):
        assert listing(fork) == before


@engines
def test_a_build_travels_and_the_engine_takes_its_archive(engine, tmp_path):
    dockerfile = f"FROM {PYTHON}\nRUN useradd -u 1200 app\nENV BUILT=yes\nWORKDIR /app\nUSER app\n"
    write(tmp_path / "project", {"Dockerfile": dockerfile})
    archive, show = tmp_path / "snapshot.tar", "echo $BUILT $(id -u) $(pwd) $(cat file) $(stat -c %s hole)"
    box = Sandbox.create(engine, image=tmp_path / "project")
    box.run("echo made > file; truncate -s 3M hole").check()
    for provider in ("bubblewrap", engine):
        box = move(box, provider, archive)
        assert box.run(show).stdout == "yes 1200 /app made 3145728\n"
        tag = cli(engine, "load", "-q", "-i", archive).split()[-1]
        assert cli(engine, "run", "--rm", "--network=none", tag, "sh", "-c", show) == box.run(show).stdout
        cli(engine, "rmi", tag)
    box.close()
    name = f"{REGISTRY}/exported-{engine}"
    command = [
        "skopeo",
        "copy",
        "-q",
        "--dest-tls-verify=false",
        f"oci-archive:{archive}",
        f"docker://{name}",
    ]
    subprocess.run(command, check=True)
    for image in (archive, name):
        with Sandbox.create(engine, image=image) as box:
            assert box.run("echo $BUILT; cat /app/file").stdout == "yes\nmade\n"


@engines
def test_a_volume_travels(engine, tmp_path):
    files = [images.folder("data"), images.entry("data/old", b"old"), images.entry("data/kept", b"kept\n")]
    layout, layer = tmp_path / "layout", tmp_path / "layer.tar"
    layer.write_bytes(images.tar([*images.busybox(), *files]))
    subprocess.run(["umoci", "init", "--layout", layout], check=True)
    for verb, more in (("new", []), ("raw add-layer", [layer]), ("config", ["--config.volume=/data"])):
        subprocess.run(["umoci", *verb.split(), "--image", f"{layout}:latest", *more], check=True)
    box = Sandbox.create(engine, image=layout)
    box.run("rm /data/old; echo new > /data/new; ln /data/new /data/twin").check()
    for provider in (engine, "bubblewrap"):
        box = move(box, provider, tmp_path / "snapshot.tar")
        assert box.run("cd /data; ls; cat kept twin").stdout == "kept\nnew\ntwin\nkept\nnew\n"
    box.close()


@engines
def test_an_engine_gets_nothing_hostile_and_keeps_nothing(engine, tmp_path):
    def stored():
        return cli(engine, "images", "--format={{.Repository}}:{{.Tag}}").split()

    hostile = [
        images.entry("bad/setuid", mode=0o6755),
        images.entry("bad/disk", kind=tarfile.BLKTYPE, devmajor=7, mode=0o666),
    ]
    config = {"Volumes": {"/bad": {}}, "Entrypoint": ["false"], "Env": ["OWN=1", 5]}
    archive = forged(tmp_path / "bad.tar", images.busybox(), hostile, config=config)
    loaded = Snapshot.load(archive, provider=engine)
    tag = snapshot_records.find(loaded.id)["state"]["tag"]
    with Sandbox.create(snapshot=loaded) as box:
        assert box.run("ls /bad; stat -c %a /bad/setuid; echo $OWN").stdout == "setuid\n755\n1\n"
    assert any(tag in name for name in stored())
    loaded.delete()
    assert not any(tag in name for name in stored())
    with Sandbox.create("bubblewrap", image=BUSYBOX, disk="unlimited") as box:
        box.run("truncate -s 500G big").check()
        box.snapshot().export(archive, overwrite=True)
    with pytest.raises(TooLarge, match="500 GiB"):
        Snapshot.load(archive, provider=engine)
    assert os.listdir(state_folder("image-work")) == []
