"""Finding and filling cgroups, on made-up trees, so that any machine tests both versions."""

import asyncio
import errno
import os
from pathlib import Path

import pytest

from sandlot.model.info import Limit
from sandlot.providers.bubblewrap import cgroups
from sandlot.providers.bubblewrap.launcher import Launcher

ALL = {"memory", "cpus", "pids"}
CONTROL = "cgroup.subtree_control"


class Machine:
    """A /proc, a /run and a cgroup tree, in plain files."""

    def __init__(self, top):
        self.proc, self.run, self.tree, self.bin = (top / name for name in ("proc", "run", "cgroup", "bin"))
        self.refused = set()
        put(self.bin / "systemd-run", "#!/bin/sh\nexit 1\n").chmod(0o755)

    def mount(self, *mounts):
        """Each is a root, a folder in the tree, and its v1 controllers or None for v2."""
        lines = ["20 1 8:1 / / rw - ext4 /dev/sda1 rw"]
        for root, name, controllers in mounts:
            point = self.tree / name
            point.mkdir(parents=True, exist_ok=True)
            kind = f"cgroup cgroup rw,{controllers}" if controllers else "cgroup2 cgroup2 rw,nsdelegate"
            escaped = str(point).replace(" ", r"\040")
            lines.append(f"30 20 0:25 {root} {escaped} rw,nosuid shared:9 - {kind}")
        put(self.proc / "self/mountinfo", "\n".join(lines))

    def join(self, *lines, process="self"):
        put(self.proc / process / "cgroup", "\n".join(lines))

    def unified(self, name, *, offered="cpu io memory pids", enabled="", members="", process="self"):
        self.mount(("/", "", None))
        self.join(f"0::/{name}", process=process)
        for file, text in {"cgroup.controllers": offered, CONTROL: enabled, "cgroup.procs": members}.items():
            put(self.tree / name / file, text)
        return self.tree / name

    def write(self, path, text):
        """The kernel's rules for the two files that don't just keep what they are given."""
        if path.name == CONTROL:
            keys = {word.removeprefix("+") for word in text.split()}
            if keys - set(words(path.with_name("cgroup.controllers"))):
                raise OSError(errno.ENOENT, "not offered")
            if keys & self.refused:
                raise OSError(errno.EINVAL, "refused")
            if "memory" in keys and path.parent != self.tree and words(path.with_name("cgroup.procs")):
                raise OSError(errno.EBUSY, "the group holds processes")
            text = " ".join(sorted({*words(path), *keys}))
        elif path.name == "cgroup.procs":
            above = path.parent.with_name("cgroup.procs")
            put(above, " ".join(pid for pid in words(above) if pid != text))
            text = " ".join([*words(path), text])
        put(path, text)


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(os.fsencode(text))
    return path


def words(path):
    return path.read_text().split() if path.exists() else []


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path)
    monkeypatch.setattr(cgroups, "_PROC", machine.proc)
    monkeypatch.setattr(cgroups, "_RUN", machine.run)
    monkeypatch.setenv("PATH", str(machine.bin))
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)

    def write_text(path, text):
        machine.write(path, text)

    monkeypatch.setattr(Path, "write_text", write_text)
    return machine


class TestFinding:
    def test_v1_controllers_may_share_a_mount(self, machine):
        machine.mount(("/", "both", "cpu,cpuacct"), ("/", "set", "cpuset"), ("/", "the memory", "memory"))
        machine.join("4:cpuset:/", "3:cpu,cpuacct:/a:b", "2:memory:/c", "1:pids:/not-mounted", "0::/")
        folders = {"cpus": machine.tree / "both/a:b", "memory": machine.tree / "the memory/c"}
        for folder in folders.values():
            folder.mkdir()
        assert cgroups.own() == cgroups.Parents(1, folders)
        assert [cgroups.own().method(name) for name in ("cpus", "pids")] == ["cgroup v1", None]

    @pytest.mark.parametrize(
        ("root", "group", "found"),
        [
            ("/docker/abc", "/docker/abc", ""),
            ("/docker/abc", "/docker/abc/job", "job"),
            ("/docker/abc", "/docker/abcdef", None),
            ("/", "/../outside", None),
        ],
    )
    def test_a_container_sees_part_of_the_tree(self, machine, root, group, found):
        machine.mount((root, "", "memory"))
        machine.join(f"1:memory:{group}")
        assert cgroups.groups_of("self") == ({} if found is None else {"memory": machine.tree / found})

    def test_a_name_need_not_be_text(self, machine):
        machine.mount(("/", "", None))
        machine.join("0::/\udcff")
        assert cgroups.groups_of("self") == {"": machine.tree / "\udcff"}

    def test_without_proc_there_is_nothing(self, machine):
        assert (cgroups.own(), cgroups.plan_scope()) == (cgroups.Parents(), None)


class TestDelegation:
    @pytest.mark.parametrize("enabled", ["", "memory pids", "cpu memory pids"])
    def test_the_root_group_gets_what_it_lacks(self, machine, enabled):
        root = machine.unified("", enabled=enabled, members="1")
        assert cgroups.own() == cgroups.Parents(2, dict.fromkeys(ALL, root))
        assert words(root / CONTROL) == ["cpu", "memory", "pids"]

    @pytest.mark.parametrize("state", [{"members": "7"}, {"offered": "cpu pids"}])
    def test_a_group_that_cannot_limit_memory_is_left_alone(self, machine, state):
        group = machine.unified("session.scope", **state)
        assert cgroups.own() == cgroups.Parents()
        assert words(group / CONTROL) == []

    def test_a_refused_controller_does_not_cost_the_others(self, machine):
        machine.unified("")
        machine.refused = {"cpu"}
        assert set(cgroups.own().folders) == {"memory", "pids"}

    @pytest.mark.parametrize(("offered", "held"), [("cpu memory pids", ALL), ("memory pids", ALL - {"cpus"})])
    def test_a_scope_is_emptied_into_a_leaf(self, machine, offered, held):
        scope = machine.unified("app.slice/ours.scope", offered=offered, members="7 8", process="8")
        assert cgroups.adopt_scope("ours", 8) == cgroups.Parents(2, dict.fromkeys(held, scope))
        assert words(scope / "launcher/cgroup.procs") == ["7", "8"]

    def test_another_scope_is_not_adopted(self, machine):
        scope = machine.unified("theirs.scope", members="8", process="8")
        assert cgroups.adopt_scope("ours", 8) == cgroups.Parents()
        assert words(scope / "cgroup.procs") == ["8"]


class TestAskingForAScope:
    @pytest.fixture
    def runtime(self, machine):
        machine.unified("session.scope", members="7")
        runtime = machine.run / f"user/{os.geteuid()}"
        put(runtime / "systemd/private", "")
        return runtime

    def test_a_session_asks_the_manager_that_it_names(self, machine, runtime, monkeypatch):
        put(machine.run / "elsewhere/systemd/private", "")
        monkeypatch.setenv("XDG_RUNTIME_DIR", str(machine.run / "elsewhere"))
        scope = cgroups.plan_scope()
        assert scope.env == {"XDG_RUNTIME_DIR": str(machine.run / "elsewhere")}
        properties = {"--property=Delegate=memory cpu pids", "--property=TasksMax=infinity"}
        assert {"--user", "--scope", f"--unit={scope.unit}", *properties} <= set(scope.prefix)

    @pytest.mark.parametrize("named", [None, "", "/nowhere"])
    def test_a_manager_is_found_without_the_variable(self, runtime, monkeypatch, named):
        if named is not None:
            monkeypatch.setenv("XDG_RUNTIME_DIR", named)
        assert cgroups.plan_scope().env == {"XDG_RUNTIME_DIR": str(runtime)}

    def test_the_systems_manager_is_never_asked(self, machine, runtime):
        put(machine.run / "systemd/private", "")
        (runtime / "systemd/private").unlink()
        assert cgroups.plan_scope() is None

    def test_another_users_manager_is_not_asked(self, machine, runtime, monkeypatch):
        put(machine.run / "systemd/private", "")
        monkeypatch.setenv("XDG_RUNTIME_DIR", str(runtime))
        other = os.geteuid() + 1
        with monkeypatch.context() as patch:
            patch.setattr(os, "geteuid", lambda: other)
            assert cgroups.plan_scope() is None

    def test_it_takes_a_manager(self, runtime):
        (runtime / "systemd/private").unlink()
        assert cgroups.plan_scope() is None

    def test_it_takes_systemd_run(self, machine, runtime):
        (machine.bin / "systemd-run").unlink()
        assert cgroups.plan_scope() is None

    @pytest.mark.parametrize("controller", ["memory", "pids"])
    def test_not_where_v1_has_the_controllers(self, machine, runtime, controller):
        machine.mount(("/", "unified", None), ("/", controller, controller))
        machine.join(f"1:{controller}:/", "0::/session.scope")
        assert cgroups.plan_scope() is None

    async def test_the_launcher_starts_though_the_scope_is_refused(self, machine, runtime):
        root = machine.unified("", members="7")
        put(machine.bin / "systemd-run", f"#!/bin/sh\n: > '{runtime}/asked'\nexit 1\n")
        launcher = Launcher("bwrap", privileged=True)
        await launcher.ready()
        launcher._disconnect()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
        assert (runtime / "asked").exists()
        assert launcher.cgroups == cgroups.Parents(2, dict.fromkeys(ALL, root))


class TestFilesOfV2:
    @pytest.fixture
    def make(self, tmp_path, monkeypatch):
        mkdir, groups = Path.mkdir, []

        def make(*, swap=True, **values):
            def mkdir_as_the_kernel(path):
                mkdir(path)
                for name in ("memory.events", "memory.swap.max")[: 1 + swap]:
                    (path / name).touch()

            limits = {name: Limit(value=values.get(name)) for name in ALL}
            groups.append(cgroups.Group(cgroups.Parents(2, dict.fromkeys(ALL, tmp_path)), "box", limits))
            with monkeypatch.context() as patch:
                patch.setattr(Path, "mkdir", mkdir_as_the_kernel)
                groups[-1].create()
            return groups[-1]

        yield make
        for group in groups:
            group.close()

    def test_one_group_holds_every_limit(self, make, tmp_path):
        group = make(memory=1 << 27, cpus=0.25, pids=20)
        assert group.join_files == [str(tmp_path / "sandlot-box/cgroup.procs")]
        assert {path.name: path.read_text() for path in group.folders[0].iterdir()} == {
            "memory.max": "134217728",
            "memory.swap.max": "0",
            "memory.events": "",
            "cpu.max": "25000 100000",
            "pids.max": "21",
        }

    def test_a_kernel_may_not_count_swap(self, make):
        (folder,) = make(memory=1 << 27, swap=False).folders
        assert sorted(os.listdir(folder)) == ["memory.events", "memory.max"]

    def test_no_limit_needs_no_group(self, make):
        group = make()
        assert (group.folders, group.join_files, group.memory_kills()) == ([], [], 0)

    def test_kills_are_counted(self, make):
        group = make(memory=1 << 27)
        put(group.folders[0] / "memory.events", "low 0\nhigh 0\nmax 9\noom 5\noom_kill 3\noom_group_kill 1\n")
        assert group.memory_kills() == 3

    @pytest.mark.parametrize("own", [0, 1])
    def test_a_kill_for_the_machines_memory_is_told_apart(self, make, own):
        group = make(memory=1 << 27)
        put(group.folders[0] / "memory.events", f"low 0\nhigh 0\nmax 9\noom {own}\noom_kill 1\n")
        assert (group.stayed_below_memory_limit(), make().stayed_below_memory_limit()) == (not own, False)
