"""What every container provider does, beyond the contract."""

import json
import subprocess
import sys
from typing import ClassVar

import pytest

import sandlot
from engines.cell import BUSYBOX, IMAGES, PYTHON
from engines.docker_api import ask, containers
from engines.engine_scenarios import ClaudeCommand, Deleted, Everyday, Images, Kept, Names, Primes
from sandlot import Sandbox, SandboxGone, Secret, Unavailable, Unsupported
from sandlot_testing.conformance._base import Base, Sleep, eventually


class OnAnyRuntime(Everyday, Names, Images, Deleted, Kept):
    create_args: ClassVar = {"image": PYTHON}

    def delete(self, box):
        ask(self.provider, "DELETE", f"/containers/{box.info.native_id}?force=true").raise_for_status()

    def test_a_stopped_container_ends_a_box_but_a_kept_one_keeps_its_files(self, create, own_state):
        plain, kept = create(), create(keep=True)
        kept.files.write("a.txt", "kept")
        for box in (plain, kept):
            waiting = box.spawn(str(Sleep()))
            ask(self.provider, "POST", f"/containers/{box.info.native_id}/stop").raise_for_status()
            with pytest.raises(SandboxGone, match="container was stopped"):
                waiting.wait()
        assert eventually(lambda: [box.state for box in Sandbox.list()] == ["stopped"])
        assert Sandbox.attach(kept.id).files.read_text("a.txt") == "kept"
        Sandbox.remove(kept.id)
        assert not containers(self.provider, f"sandlot-id={kept.id}")

    def test_snapshots_and_forks_leave_no_image(self, create, serve, own_state):
        api = serve(name="api.test")
        box = create(labels={"a": "b"}, secrets=[Secret("KEY", "real-s3cr3t", [f"api.test:{api.port}"])])
        box.run(f"echo one > a.txt; rm /usr/bin/tac; {(sleep := Sleep())} &").check()
        snapshot = box.snapshot()
        assert sleep.count(box) == 1
        box.run("echo two > a.txt")
        with box.fork(1) as (child,):
            assert child.run("cat a.txt; echo three > a.txt; ! command -v tac").check().stdout == "two\n"
            box.rollback(snapshot)
            used = [containers(self.provider, f"sandlot-id={each.id}")[0]["ImageID"] for each in (box, child)]
            child.rollback(snapshot)
            snapshot.delete()
            assert (box.files.read_text("a.txt"), sleep.count(box)) == ("one\n", 0)
            for each in (box, child):
                each.run(f'curl -fsS -H "Key: $KEY" https://api.test:{api.port}').check()
                assert api.header("Key") == "real-s3cr3t"
                assert len(containers(self.provider, f"sandlot-id={each.id}")) == 1
        box.close()
        assert [ask(self.provider, "GET", f"/images/{image}/json").status_code for image in used] == [
            404,
            404,
        ]

    def test_it_is_hardened_and_the_engine_is_told_no_variable(self, create):
        box = create(env={"TOKEN": "plain-t0ken"})
        shown = ask(self.provider, "GET", f"/containers/{box.info.native_id}/json").json()
        assert "plain-t0ken" not in json.dumps(shown)
        assert (shown["HostConfig"]["LogConfig"]["Type"], shown["Mounts"]) == ("none", [])
        assert box.run("grep CapBnd /proc/self/status").stdout.split()[1] == "00000000800405fb"
        no_new_privileges = "import ctypes; print(ctypes.CDLL(None).prctl(39, 0, 0, 0, 0))"
        assert box.run(["python", "-c", no_new_privileges]).stdout == "1\n"
        names = box.run("cat /etc/hosts /etc/resolv.conf").stdout
        assert names == "127.0.0.1 localhost box\n::1 localhost\nnameserver 127.0.0.11\n"

    def test_root_has_a_containers_powers_and_none_over_the_guest(self, create):
        box = create()
        listen = """python -c 'import socket; socket.create_server(("", 80))'"""
        box.run(f"mkdir -p a/b && chmod -R 0 a && rm -r a && chroot / true && {listen}").check()
        assert box.run("setpriv --bounding-set -all --regid 7 --clear-groups id -g").stdout == "7\n"
        assert "Permission denied" in box.run(": < /proc/1/mem").stderr
        seize = "import ctypes; print(ctypes.CDLL(None).ptrace(0x4206, 1, 0, 0))"
        assert box.run(["python", "-c", seize]).stdout == "-1\n"


class OnAnyEngine(OnAnyRuntime):
    def test_the_limits_are_in_the_boxs_cgroup(self, create):
        box = create(memory="256MiB", cpus=0.5, pids=50)
        files = (
            "{memory/memory.limit_in_bytes,memory.max,cpu/cpu.cfs_quota_us,cpu.max,pids/pids.max,pids.max}"
        )
        found = box.run(f"cut -d' ' -f1 /sys/fs/cgroup/{files}").stdout.split()
        assert found == [str(256 << 20), "50000", "50"]

    def test_programs_see_as_many_cores_as_they_may_use(self, create):
        assert create(cpus=1).run("nproc").stdout == "1\n"

    def test_a_folder_from_a_snapshot_or_the_image_can_be_renamed(self, create):
        box = create()
        box.run("mkdir -p d/sub; echo x > d/sub/f; ln d/sub/f d/g; chown -R nobody .").check()
        # As in the official images. The guest must then compile what it imports.
        box.run("find /usr/lib/python3* -name '*.pyc' -delete").check()
        rename = "import os, sys; os.rename(*sys.argv[1:])"
        with box.fork(1) as (fork,):
            fork.run(["python", "-c", rename, "d", "e"], user="nobody").check()
            fork.run(["python", "-c", rename, "/etc/apt", "/etc/moved"]).check()
            assert fork.run("cat e/g; stat -c '%U %h' e/g; ls -A").stdout == "x\nnobody 2\ne\n"

    def test_a_timeout_ends_a_daemon_that_became_another_user(self, box):
        sleep = Sleep()
        daemon = box.spawn(f"(setpriv --reuid 1000 setsid {sleep} &); sleep 60")
        assert eventually(lambda: sleep.count(box) == 1)
        assert daemon.wait(0.1).reason == "timeout"
        assert sleep.count(box) == 0

    def test_what_is_mounted_below_a_mount_cannot_be_written(self, create, tmp_path):
        (below := tmp_path / "below").mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "none", below], check=True)
        try:
            with create(mounts={"/data": tmp_path}) as box:
                assert "Read-only" in box.run("touch /data/below/a").stderr
        finally:
            subprocess.run(["umount", below], check=True)

    def test_a_killed_owners_container_stops_and_gc_deletes_it(self, own_state):
        owner = f"""
import os, sandlot
print(sandlot.Sandbox.create({self.provider!r}, image={PYTHON!r}).id, flush=True)
os.kill(os.getpid(), 9)"""
        box_id = subprocess.run(
            [sys.executable, "-c", owner], capture_output=True, check=False
        ).stdout.decode()
        label = f"sandlot-id={box_id.strip()}"
        assert eventually(lambda: [each["State"] for each in containers(self.provider, label)] == ["exited"])
        assert sandlot.gc() == [box_id.strip()]
        assert not containers(self.provider, label)

    def test_gc_deletes_the_image_that_a_killed_owner_was_making(self, own_state):
        owner = f"""
import os, sandlot
from sandlot.providers.docker import snapshots
async def commit_and_die(*arguments, commit=snapshots.commit):
    print((await commit(*arguments))["tag"], flush=True)
    os.kill(os.getpid(), 9)
snapshots.commit = commit_and_die
sandlot.Sandbox.create({self.provider!r}, image={PYTHON!r}).snapshot()"""
        tag = subprocess.run(
            [sys.executable, "-c", owner], capture_output=True, text=True, check=False
        ).stdout
        image = f"/images/localhost/sandlot-snapshot:{tag.strip()}/json"
        assert ask(self.provider, "GET", image).status_code == 200
        sandlot.gc()
        assert ask(self.provider, "GET", image).status_code == 404

    def test_an_images_volume_is_in_its_snapshots(self, create, tmp_path, own_state):
        (tmp_path / "data").mkdir()
        (tmp_path / "data/seed").touch()
        image = f"{tmp_path}/oci:busybox"
        for command in (
            ["skopeo", "copy", "-q", f"oci:{IMAGES}/oci:busybox", f"oci:{image}"],
            ["umoci", "insert", "--image", image, tmp_path / "data", "/data"],
            ["umoci", "config", "--image", image, "--config.volume", "/data"],
        ):
            subprocess.run(command, check=True)
        # Podman's archives have no owners.
        show, wanted = "cd /data; ls; cat rows; stat -c %a rows", "rows\none\n600\n"
        if self.provider == "docker":
            show, wanted = f"{show}; stat -c '%u %a' . rows", f"{wanted}99 700\n99 600\n"
        box = create(image=image)
        box.run("cd /data; rm seed; echo one > rows; chmod 600 rows; chmod 700 .; chown 99 . rows").check()
        snapshot = box.snapshot()
        with box.fork(1) as (fork,):
            assert fork.run(show).stdout == wanted
        box.run("echo two > /data/rows").check()
        box.rollback(snapshot)
        assert box.run(show).stdout == wanted
        snapshot.delete()
        box.close()
        assert list(own_state.glob("docker-volumes-1/*")) == []

    def test_a_project_its_tools_and_its_path(self, create, own_state, tmp_path):
        (project := tmp_path / "project").mkdir()
        (project / "read").write_text("1")
        arguments = {"push": project, "tools": ["node"], "env": {"PATH": "/x:$PATH"}}
        for cached in (False, True):
            (project / "source").write_text(str(cached))
            box = create(**arguments, setup="node -p $(cat read)+1 > made")
            assert box.run("cat made source; echo ${PATH%%:*}").stdout == f"2\n{cached}/x\n"
            assert (box.setup.cached, bool(box.diff())) == (cached, False)
        sandlot.Snapshot.list()[0].delete()

    def test_set_up_is_done_once(self, create, own_state):
        first, second = (create(setup="head -c 9 /dev/urandom > /made").files.read("/made") for _ in "12")
        assert first == second
        sandlot.Snapshot.list()[0].delete()

    @pytest.mark.parametrize("kind", ["layout", "saved", "tar", "compressed tar", "folder"])
    def test_an_image_on_disk(self, create, tmp_path, kind):
        image = {
            "layout": f"{IMAGES}/oci:busybox",
            "tar": IMAGES / "busybox.tar",
            "folder": IMAGES / "busybox",
        }
        made = tmp_path / "image.tar"
        if kind == "saved":
            # Its name is one that the engine must not take from it.
            copy = ["skopeo", "copy", "-q", f"oci:{image['layout']}", f"docker-archive:{made}:theirs:latest"]
            subprocess.run(copy, check=True)
        elif kind == "compressed tar":
            subprocess.run(["tar", "-C", image["folder"], "-czf", made, "."], check=True)
        assert create(image=image.get(kind, made)).run("readlink /bin/sh").check().stdout == "busybox\n"
        assert ask(self.provider, "GET", "/images/theirs:latest/json").status_code == 404

    def test_an_image_without_a_shell_is_refused(self, create, tmp_path):
        (tmp_path / "etc").mkdir()
        with pytest.raises(Unsupported, match="no `sh`"):
            create(image=tmp_path, labels={"test": "no-shell"})
        assert not containers(self.provider, "test=no-shell")


@pytest.mark.engine("docker")
class TestDocker(OnAnyEngine, Primes, ClaudeCommand):
    provider = "docker"


@pytest.mark.engine("podman")
class TestPodman(OnAnyEngine):
    provider = "podman"


@pytest.mark.engine("gvisor")
class TestGvisor(OnAnyRuntime):
    provider = "gvisor"

    def test_the_kernel_is_gvisor(self, box):
        assert box.info.isolation == "gvisor"
        assert "gVisor" in box.run("dmesg").stdout

    def test_an_overlay_that_hides_the_files_means_no_snapshots(self, create):
        box = create(options={"runtime": "runsc-overlay"})
        assert not {"snapshots", "keep"} & box.info.capabilities
        with pytest.raises(Unsupported, match="snapshots"):
            box.snapshot()


@pytest.mark.engine("gvisor")
class TestARuntimeThatIsNotInForce(Base):
    """Kata needs KVM, so this is all that is tested of it."""

    @pytest.mark.parametrize(
        ("provider", "runtime", "words"),
        [
            ("kata", None, "has no runtime 'kata'"),
            ("kata", "runc", "did not put the box in a virtual machine"),
            ("kata", "runsc", "did not put the box in a virtual machine"),
            ("gvisor", "runc", "did not put the box in gVisor"),
        ],
    )
    def test_is_refused(self, sandlot_create, provider, runtime, words):
        options, test = {"runtime": runtime} if runtime else {}, f"{provider}-{runtime}"
        with pytest.raises(Unavailable, match=words):
            sandlot_create(provider, image=BUSYBOX, options=options, labels={"test": test})
        assert not containers(provider, f"test={test}")
