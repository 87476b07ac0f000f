"""What the tests of VMs share. An emulated boot takes seconds, so most tests of a worker use one box."""

import os
from pathlib import Path
from typing import ClassVar

import pytest

from engines.cell import PYTHON
from sandlot import Sandbox, state_folder
from sandlot_testing.conformance._base import Base, guard

EMULATED = {"image": PYTHON, "options": {"kvm": False}, "audit": "off"}


@pytest.fixture(scope="session")
def shared(_clean_environment):
    with Sandbox.create("qemu", **EMULATED | {"audit": None}) as box:
        yield box


@pytest.mark.engine("qemu")
@pytest.mark.timeout(600)
class OnQemu(Base):
    provider = "qemu"
    create_args: ClassVar = EMULATED
    need_their_own_box = ("deleting_everything", "dead_box", "closing_twice", "deleted_from_outside")

    @pytest.fixture
    def box(self, request, create, shared, tmp_path):
        """With no process of an earlier test, and an empty workspace."""
        if any(name in request.node.name for name in self.need_their_own_box):
            return create()
        wipe = "kill -9 -1; rm -rf /workspace && mkdir /workspace"
        shared.run(guard(tmp_path) + wipe, cwd="/").check()
        return shared

    @pytest.fixture
    def own_state(self, shared, tmp_path, monkeypatch):
        """It shares the images, which `shared` keeps from being collected."""
        (home := tmp_path / "state").mkdir(0o700)
        for name in ("cache", "images", "image-names"):
            (home / name).symlink_to(state_folder(name))
        monkeypatch.setenv("SANDLOT_HOME", str(home))
        return home

    @pytest.fixture
    def boxes(self, own_state):
        return own_state / "boxes"


def processes(group):
    """The folders in /proc of the live processes in a VM's group, and of those below them."""
    parents, found = {}, set()
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            state, parent, its_group = (folder / "stat").read_text().rpartition(")")[2].split()[:3]
        except OSError:
            continue
        if state != "Z":
            parents[folder.name] = parent
            found |= {folder.name} if its_group == str(group) else set()
    while more := {pid for pid, parent in parents.items() if parent in found} - found:
        found |= more
    return [Path("/proc", pid) for pid in found]


def qemu_of(group):
    (qemu,) = [path for path in processes(group) if "qemu-system" in os.readlink(path / "exe")]
    return qemu


def is_alive(process):
    try:
        return (process / "stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
