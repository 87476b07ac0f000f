"""Limits through cgroups, v1 or v2: beneath the caller's own group, or in a systemd user scope."""

import contextlib
import errno
import os
import re
import secrets
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ...model.info import Limit
from ...model.spec import LimitName

_CONTROLLERS: dict[LimitName, str] = {"memory": "memory", "cpus": "cpu", "pids": "pids"}
UNIFIED = ""
_PERIOD = 100_000
_PROC, _RUN = Path("/proc"), Path("/run")


@dataclass(frozen=True)
class Parents:
    """Where boxes' groups go, for each limit that a cgroup can enforce here."""

    version: int = 0
    folders: Mapping[LimitName, Path] = field(default_factory=dict)

    def method(self, name: LimitName) -> str | None:
        return f"cgroup v{self.version}" if name in self.folders else None


@dataclass(frozen=True)
class Scope:
    """How to start a program in a new systemd scope, whose groups are then the caller's to manage."""

    unit: str
    prefix: list[str]
    env: dict[str, str]


def own() -> Parents:
    """Find the caller's own groups, where it may make children that have limits."""
    groups = groups_of("self")
    if v1 := {name: groups[key] for name, key in _CONTROLLERS.items() if key in groups}:
        return Parents(1, {name: path for name, path in v1.items() if os.access(path, os.W_OK)})
    return _delegate(groups[UNIFIED]) if UNIFIED in groups else Parents()


def plan_scope() -> Scope | None:
    """The scope to ask for, if this is cgroup v2 and the caller has a systemd to ask.

    Under v2, only the root group can hold both processes and children with limits, and where systemd
    runs, that one is systemd's to manage.
    """
    groups, program = groups_of("self"), shutil.which("systemd-run")
    if not program or UNIFIED not in groups or any(key in groups for key in _CONTROLLERS.values()):
        return None
    # Cron jobs and services have no XDG_RUNTIME_DIR, and `su` can leave another user's.
    runtimes = filter(None, (os.environ.get("XDG_RUNTIME_DIR"), f"{_RUN}/user/{os.geteuid()}"))
    # Never the system's manager, even for root: a service's boxes would then escape that service's limits.
    if not (runtime := next(filter(_has_our_manager, runtimes), None)):
        return None
    unit = f"sandlot-{secrets.token_hex(6)}"
    delegate = f"--property=Delegate={' '.join(_CONTROLLERS.values())}"
    # All the boxes would share systemd's default cap on tasks, so a few full ones could starve the rest.
    uncapped = "--property=TasksMax=infinity"
    options = ["--user", "--scope", "--quiet", "--collect", delegate, uncapped, f"--unit={unit}"]
    return Scope(unit, [program, *options, "--"], {"XDG_RUNTIME_DIR": runtime})


def adopt_scope(unit: str, pid: int) -> Parents:
    """Move the scope's processes to a leaf, so that boxes can be their siblings."""
    scope = groups_of(str(pid)).get(UNIFIED)
    if scope is None or scope.name != f"{unit}.scope":
        return Parents()
    try:
        (scope / "launcher").mkdir()
        for member in (scope / "cgroup.procs").read_text().split():
            (scope / "launcher" / "cgroup.procs").write_text(member)
    except OSError:
        return Parents()
    return _delegate(scope)


class Group:
    """One box's cgroups. Whoever holds the box's folder removes them."""

    def __init__(self, parents: Parents, box_id: str, limits: Mapping[LimitName, Limit]) -> None:
        self._version = parents.version
        self._values = {name: value for name in parents.folders if (value := limits[name].value)}
        self._folders = {name: parents.folders[name] / f"sandlot-{box_id}" for name in self._values}
        self.folders = sorted(set(self._folders.values()))
        self._events = -1

    @property
    def by_controller(self) -> dict[str, Path]:
        return {_CONTROLLERS[name]: path for name, path in self._folders.items()}

    @property
    def join_files(self) -> list[str]:
        """The files that a process writes "0" to, to join.

        Under v1 that is `tasks`: moving a whole process takes a global lock, and about 10 ms.
        """
        return [str(path / ("tasks" if self._version == 1 else "cgroup.procs")) for path in self.folders]

    def create(self) -> None:
        for path in self.folders:
            path.mkdir()
        for name, value in self._values.items():
            path = self._folders[name]
            if name == "memory":
                self._limit_memory(path, int(value))
            elif name == "cpus":
                self._limit_cpu(path, int(value * _PERIOD))
            else:
                # One more for bubblewrap's own process, which waits outside the box.
                (path / "pids.max").write_text(str(int(value) + 1))

    def memory_kills(self) -> int:
        if self._events < 0:
            return 0
        try:
            return int(os.pread(self._events, 512, 0).partition(b"\noom_kill ")[2].split()[0])
        except (OSError, IndexError):
            return 0

    def stayed_below_memory_limit(self) -> bool:
        """`memory_kills` also counts those for the machine's memory, or for the limit of a group above."""
        try:
            if self._version == 2:
                return b"\noom 0\n" in os.pread(self._events, 512, 0)
            peak = int((self._folders["memory"] / "memory.max_usage_in_bytes").read_text())
        except (OSError, KeyError):
            return False
        return peak < 0.9 * self._values["memory"]

    def close(self) -> None:
        if self._events >= 0:
            os.close(self._events)
            self._events = -1

    def _limit_memory(self, path: Path, size: int) -> None:
        if self._version == 1:
            (path / "memory.limit_in_bytes").write_text(str(size))
            optional = {"memory.memsw.limit_in_bytes": size, "memory.swappiness": 0, "memory.oom_control": 0}
        else:
            (path / "memory.max").write_text(str(size))
            optional = {"memory.swap.max": 0}
        # Swap would stretch the limit. These files are missing where the kernel doesn't count it.
        for name, value in optional.items():
            if (path / name).exists():
                (path / name).write_text(str(value))
        events = "memory.oom_control" if self._version == 1 else "memory.events"
        self._events = os.open(path / events, os.O_RDONLY)

    def _limit_cpu(self, path: Path, quota: int) -> None:
        if self._version == 2:
            (path / "cpu.max").write_text(f"{quota} {_PERIOD}")
            return
        try:
            (path / "cpu.cfs_quota_us").write_text(str(quota))
        except OSError as error:
            # v1 refuses a quota above an ancestor's, and then the ancestor's holds.
            if error.errno != errno.EINVAL:
                raise


def _has_our_manager(runtime: Path | str) -> bool:
    try:
        return os.stat(f"{runtime}/systemd/private").st_uid == os.geteuid()
    except OSError:
        return False


def _delegate(group: Path) -> Parents:
    """Enable a v2 group's controllers for its children, as far as that is allowed."""
    control = group / "cgroup.subtree_control"
    try:
        offered = (group / "cgroup.controllers").read_text().split()
        # Only after memory, which fails cleanly in a group that holds processes. The others alone would
        # succeed there, and turn it into a threaded group.
        if "memory" not in control.read_text().split():
            control.write_text("+memory")
        # One at a time, because a write is all or nothing, and real-time processes make cpu fail.
        for key in ("cpu", "pids"):
            if key in offered:
                with contextlib.suppress(OSError):
                    control.write_text(f"+{key}")
        enabled = control.read_text().split()
    except OSError:
        return Parents()
    if not os.access(group / "cgroup.procs", os.W_OK):
        return Parents()
    return Parents(2, {name: group for name, key in _CONTROLLERS.items() if key in enabled})


def groups_of(process: str) -> dict[str, Path]:
    """The folder of a process's group, for each controller that is mounted."""
    try:
        lines = (_PROC / process / "cgroup").read_text(errors="surrogateescape").splitlines()
        mounts = (_PROC / "self/mountinfo").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return {}
    paths = {key: line.split(":", 2)[2] for line in lines for key in line.split(":")[1].split(",")}
    groups = {}
    for mount in mounts:
        where, _, what = mount.partition(" - ")
        kind, options = what.split(" ")[0], what.split(" ")[-1]
        keys = {"cgroup": options.split(","), "cgroup2": [UNIFIED]}.get(kind, [])
        for key in keys:
            root, point = map(_unescape, where.split(" ")[3:5])
            if key in paths and Path(paths[key]).is_relative_to(root) and ".." not in Path(paths[key]).parts:
                groups[key] = Path(point) / Path(paths[key]).relative_to(root)
    return groups


def _unescape(text: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), text)
