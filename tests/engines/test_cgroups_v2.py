"""bubblewrap's limits under cgroup v2, whatever this machine has: sandlot itself runs in a VM."""

import compileall
import importlib.util
import json
import py_compile
import shutil
import tarfile
from pathlib import Path

from engines.vm import OnQemu
from sandlot.providers.local.jail import find_bwrap

# What it takes to make a box that has no network.
_PACKAGES = ("sandlot", "platformdirs")
# The box's root is an overlay, which can't hold another's changes. Its disk can.
_RUN = """
tar -xf kit.tar
echo $$ > /sys/fs/cgroup/cgroup.procs
disk=$(basename "$(dirname "$(grep -lx own /sys/block/*/serial)")")
kit/busybox mount -t ext4 /dev/$disk /mnt
SANDLOT_HOME=/mnt/state SANDLOT_BWRAP=$PWD/kit/bwrap exec python kit/cgroups_in_a_vm.py
"""


def _kit(folder):
    for name in _PACKAGES:
        (source,) = importlib.util.find_spec(name).submodule_search_locations
        shutil.copytree(source, folder / "kit" / name, ignore=shutil.ignore_patterns("__pycache__"))
    # Compiling is slow when it is emulated.
    compileall.compile_dir(
        folder / "kit", quiet=1, invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH
    )
    shutil.copy(find_bwrap(), folder / "kit/bwrap")
    shutil.copy("/bin/busybox", folder / "kit")
    shutil.copy(Path(__file__).with_name("cgroups_in_a_vm.py"), folder / "kit")
    with tarfile.open(folder / "kit.tar", "w") as archive:
        archive.add(folder / "kit", "kit")
    return (folder / "kit.tar").read_bytes()


class TestCgroupsV2(OnQemu):
    def test_bubblewraps_limits_hold(self, create, tmp_path):
        vm = create(options={"kvm": False, "privileged": True})
        assert vm.run("cut -d: -f1 /proc/self/cgroup").stdout == "0\n"
        vm.files.write("kit.tar", _kit(tmp_path))
        found = json.loads(vm.run(["bash", "-ec", _RUN], timeout=500).check().stdout)

        assert found["how"] == {
            "memory": "64 MiB (enforced: cgroup v2)",
            "pids": "20 (enforced: cgroup v2)",
            "cpus": "0.5 (enforced: cgroup v2)",
        }
        seen = [str(64 << 20), "50000", "100000", "MemTotal:", str(64 << 10), "kB", "1"]
        assert found["seen"] == found["seen_without_a_group"] == seen
        assert found["memory"] == ["memory", 137, 1]
        assert found["cpu_share"] < 0.65
        assert found["throttled"] > 0
        # One is for bubblewrap itself.
        assert found["pids_max"] == 21
        assert 0 < found["forks"] < 12
        assert found["forks_refused"] > 0
        assert (found["alive"], found["group_is_left"]) == ("alive\n", False)
