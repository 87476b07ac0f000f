"""Runs in a VM whose only cgroups are v2. It tries a bubblewrap box's limits, and prints what happened."""

import json
from pathlib import Path

from sandlot import Sandbox

# The marker is on the VM's disk, which a box can't see.
Path("/outside-the-box").touch()
GUARD = "[ ! -e /outside-the-box ] || exit 99; exec "
HOG = "python -I -S -c 'held = b\"x\" * (200 << 20)'"
FILL = """python -I -S -c 'import os, time
try:
    for n in range(60): os.fork() or (time.sleep(60), os._exit(0))
except OSError: print(n)'"""
SEEN = """cd /sys/fs/cgroup; cat memory.max cpu.max; head -1 /proc/meminfo; find . -mindepth 1 -type d
grep -c ' / /sys/fs/cgroup ro.* - cgroup2 ' /proc/self/mountinfo"""
SPIN = """python -I -S -c 'import time
wall, own = time.monotonic(), time.process_time()
while time.monotonic() < wall + 3: pass
print((time.process_time() - own) / (time.monotonic() - wall))'"""


def counts(path):
    return {name: int(value) for name, value in map(str.split, path.read_text().splitlines())}


with Sandbox.create("bubblewrap", memory="64MiB", pids=20, cpus=0.5, audit="off") as box:
    group = Path("/sys/fs/cgroup", f"sandlot-{box.id}")
    found = {"how": {name: box.info.describe_limit(name) for name in ("memory", "pids", "cpus")}}

    found["seen"] = box.run(SEEN).check().stdout.split()

    hog = box.run(GUARD + HOG)
    found["memory"] = [hog.reason, hog.exit_code, counts(group / "memory.events")["oom_kill"]]

    before = counts(group / "cpu.stat")["nr_throttled"]
    found["cpu_share"] = float(box.run(GUARD + SPIN).check().stdout)
    found["throttled"] = counts(group / "cpu.stat")["nr_throttled"] - before

    # A command's RLIMIT_NPROC stops it just short of the group's limit. So that is lowered, to be met first.
    found["pids_max"] = int((group / "pids.max").read_text())
    (group / "pids.max").write_text("12")
    found["forks"] = int(box.run(GUARD + FILL).check().stdout)
    found["forks_refused"] = counts(group / "pids.events")["max"]
    found["alive"] = box.run("echo alive").stdout
found["group_is_left"] = group.exists()
approximate = {"options": {"cgroups": False}, "approximate_limits": True}
with Sandbox.create("bubblewrap", memory="64MiB", cpus=0.5, audit="off", **approximate) as box:
    found["seen_without_a_group"] = box.run(SEEN).check().stdout.split()
print(json.dumps(found))
