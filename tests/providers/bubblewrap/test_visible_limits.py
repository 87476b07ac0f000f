"""Programs see a box's limits, and nothing else of the host through /sys."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from sandlot import InvalidArgument, Sandbox
from sandlot.state.cores import CoreLease
from sandlot_testing.conformance._base import eventually

MIB = 1 << 20
CORES = len(os.sched_getaffinity(0))


@pytest.fixture(scope="module", params=[True, False], ids=["cgroups", "no_cgroups"])
def small(request):
    options = {"cgroups": request.param}
    with Sandbox.create(cpus=1, memory="256MiB", approximate_limits=True, options=options) as box:
        yield box


def needs(program):
    if not shutil.which(program, path=os.defpath):
        pytest.skip(f"the host has no {program}")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("nproc", 1),
        ("getconf _NPROCESSORS_ONLN", 1),
        ("python -c 'import os; print(os.cpu_count() * len(os.sched_getaffinity(0)))'", 1),
        ("grep -c ^processor /proc/cpuinfo", 1),
        ("lscpu | awk '/^CPU.s.:/ { print $2 }'", 1),
        ("lscpu -p | grep -vc '#'", 1),
        ("free -m | awk '/^Mem/ { print $2 }'", 256),
        ("cat /sys/fs/cgroup/memory.max", 256 * MIB),
    ],
)
def test_what_programs_ask(small, command, expected):
    result = small.run(command)
    assert (result.stdout, result.stderr) == (f"{expected}\n", "")


def test_node_sizes_its_heap(small):
    needs("node")
    code = (
        "console.log(os.availableParallelism?.() ?? 1, os.totalmem(), v8.getHeapStatistics().heap_size_limit)"
    )
    cores, memory, heap = map(int, small.run(["node", "-e", code]).check().stdout.split())
    # V8 has a floor of about this size.
    assert (cores, memory) == (1, 256 * MIB) and heap < 270 * MIB


@pytest.mark.slow
def test_java_sizes_its_heap(small):
    needs("javac")
    small.files.write(
        "A.java",
        "class A { public static void main(String[] a) { var kept = new java.util.ArrayList<byte[]>();"
        "System.out.println(Runtime.getRuntime().availableProcessors());"
        "while (true) kept.add(new byte[1 << 20]); } }",
    )
    result = small.run("java A.java", timeout=300)
    assert (result.stdout, result.reason) == ("1\n", "exited") and "OutOfMemoryError" in result.stderr


def test_free_follows_what_is_used(small):
    def used():
        return int(small.run("free -m").stdout.splitlines()[1].split()[2])

    holder = small.spawn(["python", "-c", "kept = b'x' * (100 << 20); input()"])
    assert eventually(lambda: 100 <= used() < 150)
    holder.kill()
    assert eventually(lambda: used() < 50)


def test_sys_shows_nothing_else_and_cannot_be_changed(small):
    folders = small.run("find /sys -mindepth 1 -type d").check().stdout.split()
    allowed = (
        r"/sys/(sandlot|devices(/system(/cpu(/cpu\d+(/topology)?)?)?)?|fs(/cgroup(/(cpu\w*|memory|pids))?)?)"
    )
    assert [folder for folder in folders if not re.fullmatch(allowed, folder)] == []
    assert small.run("find /sys /proc/meminfo -writable").stdout == ""
    assert not small.run("chmod 666 /proc/meminfo").ok and not small.run("umount /sys/fs/cgroup").ok
    assert small.run("ls /proc/self/fd").stdout.split() == ["0", "1", "2", "3"]
    listed = small.run("cat /proc/self/mountinfo").stdout.splitlines()
    assert {line.split()[3] for line in listed if " - cgroup" in line} <= {"/"}


def test_a_fork_sees_its_own_limits(sandlot_create):
    snapshot = sandlot_create(memory="256MiB", approximate_limits=True).snapshot()
    fork = sandlot_create(snapshot=snapshot, memory="128MiB", approximate_limits=True)
    assert fork.run("head -1 /proc/meminfo").stdout.split()[1] == str(128 << 10)


def test_without_limits_it_is_the_host(sandlot_create):
    box = sandlot_create(cpus="unlimited", memory="unlimited")
    with open("/proc/meminfo") as host:
        assert box.run("nproc; head -1 /proc/meminfo").stdout == f"{CORES}\n{host.readline()}"


def test_nothing_can_be_mounted_in_sys(tmp_path):
    with pytest.raises(InvalidArgument, match="own /sys"):
        Sandbox.create(mounts={"/sys/data": tmp_path})


@pytest.mark.usefixtures("own_state")
class TestSharingCores:
    def test_boxes_take_different_cores(self, sandlot_create):
        boxes = [sandlot_create(cpus=1, approximate_limits=True) for _ in range(min(CORES, 3))]
        assert len({box.run("grep Cpus_allowed: /proc/self/status").stdout for box in boxes}) == len(boxes)

    def test_leases_fill_the_machine_evenly_across_processes(self):
        first, second = CoreLease(2.5, 8), CoreLease(2, 8)
        code = "from sandlot.state.cores import CoreLease; print(*CoreLease(3, 8).cores)"
        other = list(map(int, subprocess.check_output([sys.executable, "-c", code]).split()))
        assert sorted(first.cores + second.cores + other) == list(range(8))
        first.release()
        third = CoreLease(3, 8)
        assert third.cores == first.cores
        second.release()
        third.release()
