"""Snapshots that are exported from one provider and loaded by another, and by the engines' own tools."""

import json
import os
import subprocess
import tarfile

import pytest

from engines.cell import BUSYBOX, REGISTRY
from sandlot import Sandbox, Snapshot, TooLarge
from sandlot.providers.docker import snapshots
from sandlot.state import snapshot_records
from sandlot.state.home import state_folder
from support import images
from support.exports import BASE, WORK, forged, listing
from support.projects_to_build import write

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


def skopeo(*words):
    return subprocess.check_output(["skopeo", *words], text=True)


def image_named_in(archive):
    config = json.loads(skopeo("inspect", "--config", f"oci-archive:{archive}"))["config"]
    return json.loads(config["Labels"]["sandlot-snapshot"])["image"]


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
    # Its own image: Podman can't say which digest is the registry's, if another test loads it from a file.
    image, layout = f"{REGISTRY}/{first}-{second}", f"{tmp_path}/layout:a"
    skopeo("copy", "-q", f"docker://{BUSYBOX}", f"oci:{layout}")
    subprocess.run(["umoci", "config", "--image", layout, "--author", str(tmp_path)], check=True)
    skopeo("copy", "-q", f"oci:{layout}", f"docker://{image}")
    box = Sandbox.create(first, image=image, push=tmp_path / "project", env={"GIVEN": "1"})
    box.run(BASE).check()
    box.rollback(box.snapshot())
    box.run(f"{WORK} rm /bin/yes; echo two >> /workspace/a.txt").check()
    digest = skopeo("inspect", "--format={{.Digest}}", f"docker://{image}").strip()
    before, patch = listing(box), box.diff().patch
    for provider in (second, first):
        box = move(box, provider, tmp_path / "snapshot.tar")
        assert box.info.provider == provider
        assert listing(box) == before
        assert box.diff().patch == patch
        assert box.run("test ! -e /bin/yes && echo x$GIVEN").stdout == "x\n"
        assert image_named_in(tmp_path / "snapshot.tar") == f"{image}@{digest}"
    with box, box.fork(1) as (fork,):
        assert listing(fork) == before


@engines
def test_a_build_travels_and_the_engine_takes_its_archive(engine, tmp_path):
    dockerfile = f"FROM {BUSYBOX}\nRUN mkdir /app\nENV BUILT=yes\nWORKDIR /app\n"
    write(tmp_path / "project", {"Dockerfile": dockerfile})
    archive, show = tmp_path / "snapshot.tar", "echo $BUILT $(pwd) $(cat file) $(stat -c %s hole)"
    box = Sandbox.create(engine, image=tmp_path / "project")
    box.run("echo made > file; truncate -s 3M hole").check()
    for provider in ("bubblewrap", engine):
        box = move(box, provider, archive)
        assert box.run(show).stdout == "yes /app made 3145728\n"
        tag = cli(engine, "load", "-q", "-i", archive).split()[-1]
        assert cli(engine, "run", "--rm", "--network=none", tag, "sh", "-c", show) == box.run(show).stdout
        cli(engine, "rmi", tag)
    box.close()
    name = f"{REGISTRY}/exported-{engine}"
    skopeo("copy", f"oci-archive:{archive}", f"docker://{name}")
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


@engines
def test_settings_stay_behind_even_if_the_first_image_is_unknown(engine, tmp_path, monkeypatch, caplog):
    with Sandbox.create(engine, image=BUSYBOX) as box:
        box.run("mkdir -p /tmp/.sandlot; touch /tmp/.sandlot/own /setuid; chmod 4755 /setuid").check()
        snapshot = box.snapshot()
    # As in a snapshot from a release that wrote no such label.
    monkeypatch.setattr(snapshots, "ORIGIN", "absent")
    archive = snapshot.export(tmp_path / "snapshot.tar")
    assert "'/setuid'" in caplog.text
    assert image_named_in(archive) is None
    with Sandbox.create(snapshot=Snapshot.load(archive, provider="bubblewrap")) as box:
        assert box.files.exists("/setuid") and not box.files.exists("/tmp/.sandlot/own")
