"""The steps by which a fork of the launcher becomes a box."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os

from . import LISTENER_FD, MEMINFO_FD, PASSED_FDS, devices, mounts, namespaces, network
from .root import Root

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from .kernel import Plan


def become_box(plan: Plan, link: int, passed: tuple[int, ...]) -> NoReturn:
    """Join the cgroups, make the box's root and network, and execute bubblewrap."""
    os.setsid()
    os.umask(0o022)
    for join_file in plan["cgroups"]:
        os.write(os.open(join_file, os.O_WRONLY), b"0")
    bwrap = os.open(plan["argv"][0], os.O_PATH)

    mounts.enter_namespace()
    root = Root(plan)

    namespaces.enter_outer(plan)
    mounts.enter_namespace()
    network.set_up(passed[PASSED_FDS.index(LISTENER_FD)])
    root.mount()
    devices.make(plan["shared_memory"])
    if plan["meminfo"]:
        os.dup2(os.open("meminfo", os.O_WRONLY | os.O_CREAT, 0o444), MEMINFO_FD)
        os.write(MEMINFO_FD, plan["meminfo"])
    else:
        os.close(MEMINFO_FD)

    namespaces.enter_inner(plan)
    for source, target in ((link, 0), (link, 1), *zip(passed, PASSED_FDS, strict=True)):
        os.dup2(source, target)
    _signal.signal(_signal.SIGPIPE, _signal.SIG_DFL)
    os.execve(bwrap, plan["argv"], {})
