"""What a box is told of its size: a made-up /sys, and files that lie over some in /proc.

Programs read these to choose how many threads and how much heap to use. Of the host they show only how many
cores it may have, and what /proc/cpuinfo says of them. The box's cores are numbered from 0.
"""

import functools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ...guest.meminfo import render as render_meminfo
from ...model.info import Limit
from ...model.spec import LimitName
from ..local import python_runtime
from . import cgroups
from .launch import STAGE

_CGROUPS = "/sys/fs/cgroup"
_CPUS = "devices/system/cpu"
# Java trusts no limit of cgroup v1 unless all of these are mounted.
_NEEDED_BY_JAVA = ("memory", "cpu", "cpuacct", "cpuset")
_V1_UNLIMITED = 0x7FFFFFFFFFFFF000
_PERIOD = 100_000


@dataclass(frozen=True)
class _Size:
    cores: int
    cpus: float | None
    memory: int | None
    pids: int | None
    unified: bool
    """Whether the host has only cgroup v2."""


@dataclass(frozen=True)
class SystemView:
    """One box's part of the launcher's plan, and of bubblewrap's command."""

    shares: list[dict[str, object]]
    meminfo: bytes
    """What /proc/meminfo says until the guest updates it. Empty if the host's own is right."""
    binds: list[str]


async def prepare(
    limits: Mapping[LimitName, Limit], cores: int, own: Mapping[str, Path], inherited: Mapping[str, Path]
) -> SystemView:
    """Build the files, unless a box of this size has had them before.

    Args:
        limits: The box's limits.
        cores: How many cores it runs on.
        own: The groups that were made for it, by controller.
        inherited: The groups that it is in otherwise.
    """
    memory, pids = (int(limits[name].value or 0) or None for name in ("memory", "pids"))
    size = _Size(cores, limits["cpus"].value, memory, pids, unified=set(inherited) == {cgroups.UNIFIED})
    tree = await python_runtime.cached("sys", (size, _host()), functools.partial(_build, size))
    mounts = [("/sys", tree / "sys")]
    covers = {}
    if memory:
        mounts += _cgroup_mounts(size, tree, own, inherited)
        covers["meminfo"] = f"{STAGE}/meminfo"
    if cores < (os.cpu_count() or 0):
        covers["cpuinfo"] = f"{STAGE}/root/sys/sandlot/cpuinfo"
    if memory and size.unified and _host().omits_controllers:
        covers["cgroups"] = f"{STAGE}/root/sys/sandlot/cgroups"
    return SystemView(
        shares=[{"target": to, "source": str(path), "owner": None, "cover": False} for to, path in mounts],
        meminfo=render_meminfo(memory, 0, 0) if memory else b"",
        binds=[word for name, path in covers.items() for word in ("--ro-bind", path, f"/proc/{name}")],
    )


def _cgroup_mounts(
    size: _Size, tree: Path, own: Mapping[str, Path], inherited: Mapping[str, Path]
) -> list[tuple[str, Path]]:
    """The box's own group shows as it is, if it has one for memory. Any other is covered by made-up files.

    Those are mounted only to be listed, since Java looks for its limits where mountinfo has a cgroup.
    """
    if size.unified and "memory" in own:
        return [(_CGROUPS, own["memory"])]
    if size.unified:
        listed = {next(iter(own.values()), inherited[cgroups.UNIFIED]): _CGROUPS}
    else:
        listed = {}
        # Controllers that share a hierarchy are mounted once.
        for name in filter(inherited.__contains__, _NEEDED_BY_JAVA):
            same = next((key for key in own if inherited.get(key) == inherited[name]), name)
            listed.setdefault(own.get(same, inherited[name]), f"{_CGROUPS}/{name}")
    mounts = [(to, path) for path, to in listed.items() if path in own.values() or os.access(path, os.X_OK)]
    if mounts:
        mounts.append((_CGROUPS, tree / _CGROUPS[1:]))
    if "memory" in own:
        mounts.append((f"{_CGROUPS}/memory", own["memory"]))
    return mounts


@dataclass(frozen=True)
class _Host:
    possible: int
    """How many core numbers the kernel may use. Programs size tables by it, and index them by real core."""
    model: str
    omits_controllers: bool
    """From Linux 6.12, /proc/cgroups may leave out those that v1 lacks, and older Javas then give up."""
    stamp: int


@functools.cache
def _host() -> _Host:
    numbers = [*map(int, re.findall(r"\d+", _read(f"/sys/{_CPUS}/possible"))), *os.sched_getaffinity(0)]
    # Reading it all takes a while on a large machine.
    first = _read("/proc/cpuinfo", 1024)
    listed = _read("/proc/cgroups").split()
    return _Host(
        possible=max(numbers) + 1,
        model="".join(re.findall(r"^(?:model name|CPU part)\s*:.*", first, re.MULTILINE)[:1])
        + os.uname().release,
        omits_controllers=bool(listed) and not set(_NEEDED_BY_JAVA) <= set(listed),
        stamp=os.stat(__file__).st_mtime_ns,
    )


def _build(size: _Size, top: Path) -> None:
    files = {
        **{f"{_CPUS}/{name}": text for name, text in _cpu_files(size.cores).items()},
        **{f"fs/cgroup/{name}": text for name, text in _cgroup_files(size).items()},
        "sandlot/cpuinfo": _cpuinfo(size.cores),
        "sandlot/cgroups": "#subsys_name\thierarchy\tnum_cgroups\tenabled"
        + "".join(f"\n{name}\t0\t1\t1" for name in (*_NEEDED_BY_JAVA, "blkio", "pids")),
    }
    root = top / "sys"
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
        (root / name).chmod(0o444)
    # An older C library counts these.
    for number in range(_host().possible):
        (root / _CPUS / f"cpu{number}").mkdir(exist_ok=True)
    if not size.unified:
        (root / "fs/cgroup/cpuacct").mkdir()
    for folder, _, _ in os.walk(top):
        os.chmod(folder, 0o755)


def _cpu_files(cores: int) -> dict[str, object]:
    possible = _host().possible
    files: dict[str, object] = {
        "online": _span(cores),
        "present": _span(cores),
        "possible": _span(possible),
        "kernel_max": possible - 1,
    }
    for number in range(cores):
        topology = {
            "core_id": number,
            "physical_package_id": 0,
            "core_cpus_list": number,
            "thread_siblings_list": number,
            "thread_siblings": _mask(1 << number),
            "core_siblings_list": _span(cores),
            "core_siblings": _mask((1 << cores) - 1),
        }
        files |= {f"cpu{number}/topology/{name}": value for name, value in topology.items()}
    return files


def _cgroup_files(size: _Size) -> dict[str, object]:
    quota = size.cpus and round(size.cpus * _PERIOD)
    files: dict[str, object] = {
        "memory.max": size.memory or "max",
        "memory.high": "max",
        "memory.swap.max": 0,
        "cpu.max": f"{quota or 'max'} {_PERIOD}",
        "cpu.weight": 100,
        "pids.max": size.pids or "max",
    }
    if size.unified:
        return files | {"cgroup.controllers": "cpu memory pids"}
    return files | {
        "memory/memory.limit_in_bytes": size.memory or _V1_UNLIMITED,
        "memory/memory.memsw.limit_in_bytes": size.memory or _V1_UNLIMITED,
        "memory/memory.soft_limit_in_bytes": _V1_UNLIMITED,
        "cpu/cpu.cfs_quota_us": quota or -1,
        "cpu/cpu.cfs_period_us": _PERIOD,
        "cpu/cpu.shares": 1024,
        "cpuset/cpuset.cpus": _span(size.cores),
        "pids/pids.max": size.pids or "max",
    }


def _cpuinfo(cores: int) -> str:
    """The host's first `cores` entries, as the cores of one processor."""
    blocks = _read("/proc/cpuinfo").strip("\n").split("\n\n")
    entries = [block for block in blocks if block.startswith("processor")][:cores]
    for number in range(len(entries)):
        values = {
            "processor": number,
            "core id": number,
            "physical id": 0,
            "siblings": cores,
            "cpu cores": cores,
        }
        for name, value in values.items():
            entries[number] = re.sub(rf"(?m)^({name}\s*:).*", rf"\1 {value}", entries[number])
    return "\n\n".join(entries + [block for block in blocks if not block.startswith("processor")]) + "\n"


def _span(count: int) -> str:
    return f"0-{count - 1}" if count > 1 else "0"


def _mask(bits: int) -> str:
    """A set of cores as the kernel writes it: hexadecimal, with a comma after every 32."""
    return ",".join(f"{bits >> at & 0xFFFFFFFF:08x}" for at in reversed(range(0, _host().possible, 32)))


def _read(path: str, most: int = -1) -> str:
    try:
        with open(path, encoding="ascii", errors="ignore") as file:
            return file.read(most)
    except OSError:
        return ""
