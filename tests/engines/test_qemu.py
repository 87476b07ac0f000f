"""Emulated VMs: the contract, and what is their own."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import sandlot
from engines import engine_scenarios
from engines.cell import BUSYBOX
from engines.vm import EMULATED, OnQemu, is_alive, qemu_of, shared  # noqa: F401
from sandlot import InvalidArgument, Sandbox, Unavailable, Unsupported
from sandlot.base.loop import on_loop, run_sync
from sandlot.providers.qemu import QemuProvider, provider
from sandlot.providers.qemu import box as _box
from sandlot.providers.qemu import host as _host
from sandlot.state import box_records
from sandlot_testing import ProviderConformance
from sandlot_testing.conformance._base import eventually
from support import images

ROOT = Path(__file__).parents[2]


class TestConformance(OnQemu, ProviderConformance):
    @pytest.mark.parametrize(("processes", "each"), [(1, 400), (4, 90)])
    def test_rule_7_out_of_memory_says_so(self, create, box, guard, processes, each):
        """Fewer than the suite's, since an emulated Python takes a second to start."""
        super().test_rule_7_out_of_memory_says_so(create, box, guard, processes, each)


class TestScenarios(
    OnQemu,
    engine_scenarios.Everyday,
    engine_scenarios.Names,
    engine_scenarios.Images,
    engine_scenarios.Deleted,
):
    def delete(self, box):
        os.kill(int(qemu_of(box.info.native_id).name), signal.SIGKILL)


class TestWalls(OnQemu):
    def test_it_has_a_kernel_of_its_own_and_no_network_device(self, box):
        boot_id = "/proc/sys/kernel/random/boot_id"
        assert box.run(["cat", boot_id]).check().stdout != Path(boot_id).read_text()
        assert box.run("ls /sys/class/net").stdout == "lo\n"
        # Consoles and disks.
        assert set(box.run("cat /sys/bus/virtio/devices/*/device").stdout.split()) == {"0x0002", "0x0003"}
        assert (box.info.isolation, "kvm" in box.info.capabilities) == ("vm", False)

    def test_qemu_is_confined(self, box):
        qemu = qemu_of(box.info.native_id)
        status = dict(line.split(":\t", 1) for line in (qemu / "status").read_text().splitlines())
        assert "0" not in status["Uid"].split()
        assert (status["Seccomp"], status["NoNewPrivs"], int(status["CapEff"], 16)) == ("2", "1", 0)
        for kind in ("net", "pid", "mnt", "user"):
            assert os.readlink(qemu / "ns" / kind) != os.readlink(f"/proc/self/ns/{kind}")
        assert not {"home", "root", "tmp", "proc", "run", "var"} & set(os.listdir(qemu / "root"))

    def test_root_owns_the_box_but_cannot_lift_its_limits(self, box, guard):
        box.files.write("busybox", _host.find_host().busybox.read_bytes())
        box.run("chmod +x busybox && touch a /usr/a && chown 7:7 a && rm /usr/a").check()
        attempts = [
            "echo max > /sys/fs/cgroup/pids.max",
            "./busybox mount -o remount,bind,rw none /sys/fs/cgroup",
            "unshare -Cm sh -c './busybox mount -t cgroup2 none /mnt && echo max > /mnt/pids.max'",
            "echo 1 > /proc/sys/vm/overcommit_memory",
            "unshare -mpf sh -c './busybox mount -t proc none /mnt && echo 1 >/mnt/sys/vm/swappiness'",
            "mknod disk b 254 0",
        ]
        for attempt in attempts:
            assert box.run(guard + attempt).exit_code not in (0, 99, 127), attempt
        assert box.files.read_text("/sys/fs/cgroup/pids.max") == "1024\n"

    def test_an_images_files_keep_their_owners(self, create, tmp_path):
        hostile = 'a" uid 7\nquit\n'
        more = set(subprocess.check_output(["busybox", "--list"], text=True).split()) - {"busybox"}
        layer = [images.folder("my data", 0o2700, uid=999, gid=70), images.entry(hostile, uid=7)]
        layer += [
            images.entry("my data/rows", mode=0o4400, uid=999),
            *(images.link(f"bin/{name}", "busybox") for name in more),
        ]
        box = create(image=images.layout(tmp_path / "image", images.busybox(), layer))
        listing = box.run("stat -c '%u:%g %a' '/my data' '/my data/rows' /a*").check().stdout
        assert listing == "999:70 700\n999:0 400\n0:0 644\n"

    def test_a_users_vm_ends_with_its_killed_owner_even_if_its_guest_does_not(self):
        arguments = EMULATED | {"image": BUSYBOX, "cpus": 0.5}
        look = "stat -c %u:%g /bin /bin/busybox /tmp | sort -u; cat /sys/fs/cgroup/cpu.max"
        program = (
            f"from sandlot import Sandbox; box = Sandbox.create('qemu', **{arguments!r}); "
            f"import os; said = box.run({look!r}).stdout.split(); "
            "print(os.getpid(), box.info.native_id, *said, flush=True); input()"
        )
        command, pipe = ["scripts/as-user", "python", "-c", program], subprocess.PIPE
        env = {name: os.environ[name] for name in ("PATH", "SANDLOT_KERNEL")}
        with subprocess.Popen(command, cwd=ROOT, env=env, stdin=pipe, stdout=pipe, text=True) as owner:
            pid, group, *said = owner.stdout.readline().split()
            assert said == ["0:0", "50000", "100000"]
            qemu = qemu_of(group)
            os.kill(int(qemu.name), signal.SIGSTOP)
            os.kill(int(pid), signal.SIGKILL)
        assert eventually(lambda: not is_alive(qemu))


class TestHistory(OnQemu):
    def test_a_snapshot_a_rollback_and_a_fork(self, create, own_state, monkeypatch):
        # So the rollback stacks a new disk on its snapshot, and the fork copies one.
        monkeypatch.setattr(_box, "_COPY_FROM_DEPTH", 2)
        box = create(disk="64MiB")
        box.run("echo one > a; rm /usr/bin/yes; rm -r /etc/apt; mkdir /etc/apt; sleep 99 &").check()
        snapshot = box.snapshot()
        box.run("pgrep -x sleep && echo two > a").check()
        box.rollback(snapshot)
        look = "cat a; ls /etc/apt; command -v yes; pgrep -x sleep; echo three >> a"
        assert box.run(look).stdout == "one\n"
        snapshot.delete()
        with box.fork(1) as (fork,):
            box.close()
            assert fork.run(look).stdout == "one\nthree\n"
        assert list((own_state / "vm-layers").iterdir()) == []

    def test_a_kept_box_keeps_its_files_when_its_keeper_or_its_vm_is_killed(self, create, own_state):
        with create(keep=True, name="research") as box:
            box.files.write("a.txt", "kept")
            qemu = qemu_of(box.info.native_id)
        os.kill(box_records.look_up(box.id)["pid"], signal.SIGKILL)
        assert eventually(lambda: Sandbox.list()[0].state == "stopped")
        assert sandlot.gc() == []
        with Sandbox.attach("research") as again:
            assert not is_alive(qemu)
            assert again.files.read_text("a.txt") == "kept"
            os.kill(int(qemu_of(again.info.native_id).name), signal.SIGKILL)
            assert eventually(lambda: [each.state for each in Sandbox.list()] == ["stopped"], 60)
        assert list(own_state.glob("boxes/*/own-*"))
        Sandbox.remove("research")
        assert list((own_state / "boxes").iterdir()) == []


class TestMachine(OnQemu):
    @pytest.fixture
    def trials(self, own_state, monkeypatch):
        """KVM can be opened, and each boot that is tried on it is listed, and fails."""
        tried = []

        async def why_no_boot(host, *, kvm, timeout):
            tried.append(kvm)
            return "it was silent"

        monkeypatch.setattr(_host.QemuHost, "why_no_kvm", lambda _: None)
        monkeypatch.setattr(provider, "why_no_boot", why_no_boot)
        return tried

    def test_kvm_is_not_used_where_no_guest_boots_and_that_is_remembered(self, create, trials, own_state):
        for _ in range(2):
            with pytest.raises(Unsupported, match=r"no guest boots on KVM here \(it was silent"):
                create(options={"kvm": True})
        assert trials == [True]
        note = own_state / "vm/kvm.json"
        note.write_text(json.dumps(json.loads(note.read_text()) | {"stamp": "of an earlier boot"}))
        info, *_ = run_sync(on_loop(QemuProvider()._prepare(sandlot.providers.Spec())))
        assert ("kvm" in info.capabilities, trials) == (False, [True, True])

    def test_a_vm_that_is_silent_is_given_up(self, shared):  # noqa: F811
        why = run_sync(on_loop(provider.why_no_boot(_host.find_host(), kvm=False, timeout=0)))
        assert "silent" in why

    def test_doctor_boots_a_vm_and_says_that_it_is_emulated(self, monkeypatch, tmp_path):
        monkeypatch.setattr(_host, "KVM", tmp_path / "kvm")
        checks = {check.name: check for check in run_sync(on_loop(QemuProvider().check()))}
        assert {name: check.status for name, check in checks.items()} == {
            "qemu": "ok",
            "kernel": "ok",
            "kvm": "warning",
            "jail": "ok",
        }
        assert "security boundary" in checks["kvm"].remedy

    def test_without_a_kernel_it_says_how_to_get_one(self, create, monkeypatch):
        monkeypatch.delenv("SANDLOT_KERNEL")
        monkeypatch.setattr("platform.release", lambda: "none")
        with pytest.raises(Unavailable, match="sandlot setup qemu"):
            create()

    @pytest.mark.parametrize(
        ("asked", "error", "said"),
        [
            ({"options": {"kernel": sys.executable}}, InvalidArgument, "not a Linux kernel"),
            ({"options": {"kvm": "yes"}}, InvalidArgument, "True or False"),
            ({"options": {"kvm": False, "privileged": True}, "pids": 64}, Unsupported, "could lift it"),
            ({"options": {"kvm": False, "privileged": True}, "cpus": 0.5}, Unsupported, "could lift it"),
            ({"memory": "1000TiB"}, Unsupported, "this machine has"),
        ],
    )
    def test_what_cannot_be_had_is_refused(self, create, asked, error, said):
        with pytest.raises(error, match=said):
            create(**asked)
