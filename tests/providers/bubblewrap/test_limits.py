"""Limits on a bubblewrap box: that they hold, and that `info` tells the truth about them."""

import os
from pathlib import Path

import pytest

from sandlot import Sandbox, Unsupported
from sandlot.providers.bubblewrap import cgroups, disk
from sandlot.providers.local import disk_watch
from sandlot_testing.conformance._base import eventually

MIB = 1 << 20
NO_CGROUPS = {"cgroups": False}


@pytest.fixture
def with_cgroups(box):
    if box.info.limits["memory"].enforcement != "enforced":
        assert not (os.environ.get("CI") and os.geteuid() == 0), "root has cgroups in CI"
        pytest.skip("no cgroup is writable for this user")


def test_every_limit_has_a_default(box):
    assert all(limit.value and limit.enforcement != "none" for limit in box.info.limits.values())
    assert box.info.limits["memory"].value <= 2048 * MIB


def test_unlimited_lifts_them(sandlot_create):
    box = sandlot_create(cpus="unlimited", memory="Unlimited", disk="unlimited", pids="unlimited")
    assert {limit.enforcement for limit in box.info.limits.values()} == {"none"}
    assert box.run("ulimit -f").stdout == "unlimited\n"


@pytest.mark.parametrize("limit", [{"memory": "256MiB"}, {"cpus": 1}])
def test_without_cgroups_a_limit_is_refused_unless_it_may_be_approximate(sandlot_create, limit):
    (name,) = limit
    with pytest.raises(Unsupported, match=rf"{name}=.*approximate_limits=True"):
        Sandbox.create(**limit, options=NO_CGROUPS)
    box = sandlot_create(**limit, options=NO_CGROUPS, approximate_limits=True)
    assert box.info.limits[name].enforcement == "approximate"


def test_approximate_cpus_are_whole_cores(sandlot_create):
    assert sandlot_create(cpus=0.5, options=NO_CGROUPS, approximate_limits=True).run("nproc").stdout == "1\n"


def test_the_process_limit_cannot_be_raised_from_inside(sandlot_create):
    box = sandlot_create(pids=30, options=NO_CGROUPS)
    assert "not permitted" in box.run("ulimit -u 31").stderr


@pytest.mark.usefixtures("with_cgroups")
class TestCgroups:
    def test_they_lie_beneath_our_own_and_go_with_the_box(self, sandlot_create):
        box = sandlot_create(memory="64MiB", cpus=0.25, pids=20)
        found = [
            Path(top, name) for top, names, _ in os.walk("/sys/fs/cgroup") for name in names if box.id in name
        ]
        own = set(cgroups.own().folders.values())
        assert found
        assert all(path.parent in own or path.parent.name.startswith("sandlot-") for path in found)
        box.close()
        assert not any(path.exists() for path in found)

    def test_cpu_time_is_capped(self, sandlot_create, guard):
        # An upper bound on CPU time for each second that passes: a slow machine can only lower it.
        spin = "import time as t\ns = t.time()\nwhile t.time() - s < 2: pass\nprint(t.process_time() / 2)"
        box = sandlot_create(cpus=0.2)
        box.files.write("spin.py", spin)
        assert float(box.run(guard + "python -S spin.py").check().stdout) < 0.4

    def test_a_busy_bystander_is_not_blamed(self, sandlot_create, guard):
        box = sandlot_create(memory="64MiB")
        busy = box.spawn("for _ in {1..400}; do /bin/true; done; read")
        assert box.run(guard + """python -c 'b"x" * (200 << 20)'""").reason == "memory"
        busy.write("\n")
        assert busy.wait().ok

    def test_a_hang_that_follows_a_kill_says_so(self, sandlot_create, guard):
        box = sandlot_create(memory="64MiB")
        process = box.spawn(guard + """python -c 'b"x" * (200 << 20)'; echo; sleep 50""")
        next(chunk for chunk in process if chunk.stream == "stdout")
        result = process.wait(0.1)
        assert (result.reason, "memory limit is 64 MiB" in result.explanation) == ("timeout", True)

    def test_shared_memory_cannot_fill_the_box(self, sandlot_create, guard):
        box = sandlot_create(memory="64MiB")
        assert "No space left" in box.run(guard + "head -c 200000000 /dev/zero > /dev/shm/a").stderr
        assert box.run("python -c 'print(1)'").stdout == "1\n"

    def test_files_do_not_count_as_memory(self, sandlot_create, guard):
        box = sandlot_create(memory="64MiB")
        assert box.run(guard + "head -c 200000000 /dev/zero > /tmp/a").ok
        box.files.write("b", bytes(100 * MIB))
        assert len(box.files.read("b")) == 100 * MIB


class TestDisk:
    @pytest.mark.parametrize("images", [True, False])
    def test_a_full_disk_loses_no_file(self, sandlot_create, monkeypatch, images):
        if not images:
            monkeypatch.setattr(disk, "images_work", lambda: False)
        box = sandlot_create(disk="16MiB")
        assert box.info.limits["disk"].enforcement == "enforced"
        box.files.write("a.txt", "precious")
        for path in ("a.txt", "/tmp/b", "/usr/local/bin/c"):
            with pytest.raises(OSError, match="No space left"):
                box.files.write(path, bytes(20 * MIB))
        assert box.run("ls -A; cat a.txt").stdout == "a.txt\nprecious"
        assert "16 MiB" in box.run("head -c 20000000 /dev/zero > b").explanation

    def test_a_disk_in_memory_must_leave_room(self, monkeypatch):
        monkeypatch.setattr(disk, "images_work", lambda: False)
        with pytest.raises(Unsupported, match=r"disk=100000 GiB.*held in memory"):
            Sandbox.create(disk="100000GiB")

    @pytest.fixture
    def watched(self, sandlot_create, monkeypatch):
        monkeypatch.setattr("sandlot.providers.bubblewrap.provider._DEFAULT_DISK", 64 * MIB)
        box = sandlot_create()
        assert (box.info.limits["disk"].value, box.info.limits["disk"].enforcement) == (
            64 * MIB,
            "approximate",
        )
        return box

    def test_the_default_stops_one_endless_file(self, watched, guard):
        result = watched.run(guard + "head -c 300000000 /dev/zero > a")
        assert (result.reason, "64 MiB" in result.explanation) == ("disk", True)
        assert watched.files.stat("a").size <= 64 * MIB

    def test_the_default_stops_many_files(self, watched, guard):
        fill = "for n in $(seq 100); do head -c 8000000 /dev/zero > f$n; sleep 0.05; done"
        bystander = watched.spawn("read")
        assert watched.run(guard + fill).reason == "disk"
        assert bystander.result is None
        assert len(watched.files.list()) < 100
        assert watched.run(guard + "rm f*; head -c 8000000 /dev/zero > a; sleep 0.3").ok

    def test_a_host_disk_that_is_about_to_fill_stops_commands(self, watched, monkeypatch):
        process = watched.spawn("sleep 50")
        free = iter(range(400 * MIB, 0, -20 * MIB))
        monkeypatch.setattr(disk_watch, "_free", lambda _: (next(free, 0), 10**9))
        assert eventually(lambda: process.result)
        assert process.result.reason == "disk"
