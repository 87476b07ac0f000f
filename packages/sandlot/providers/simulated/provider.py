"""Making simulated boxes. bashkit is loaded only then."""

import importlib
import os
from collections.abc import Mapping
from typing import Any, ClassVar

from ...base.errors import Unavailable, Unsupported
from ...base.loop import in_thread
from ...boxes.interface import Box
from ...model.info import Limit
from ...model.results import Check
from ...model.spec import LimitName, Spec, format_limit
from ..base import Provider
from ..reporting import NotSetUp, box_info, failed_check
from . import snapshots

_LIMITS: dict[LimitName, Limit] = {
    "cpus": Limit(),
    "memory": Limit(how="no total; bashkit bounds variables, loops and recursion"),
    "disk": Limit(
        value=100_000_000, enforcement="enforced", how="bashkit; also 10 MB a file, and 10,000 files"
    ),
    "pids": Limit(how="there are no processes"),
}
_MISSING = "The simulated provider needs bashkit. In your sandlot clone: pip install '.[simulated]'"


class SimulatedProvider(Provider):
    """Makes boxes that have a shell and files, but no processes. It works on any system."""

    name = "simulated"
    isolation = "simulated"
    capabilities = frozenset({"sync", "snapshots"})
    waived: ClassVar[Mapping[int, str]] = {
        3: "Bytes that are not UTF-8 survive files and plain pipes, but not every tool or redirection. Names "
        "must be printable UTF-8.",
        4: "There are no processes and no programs, only bashkit's own commands. A command waits for what it "
        "starts with &, gets its input all at once, and does not wait at a FIFO.",
        5: "A jq filter that is stopped may keep computing for up to 10 s.",
        6: "Some tools cut their own output short, as yes and seq do, and each holds all of it in memory.",
        7: "There is no memory limit. A script that goes past one of bashkit's bounds fails, and says so.",
        8: "The shell runs in the owner's process, so a fault in bashkit could end that.",
        13: "It is a shell and its common tools, not a computer. Nothing can be installed or compiled.",
    }
    tested_on = "the real thing"

    async def create(self, spec: Spec) -> Box:
        if spec.mounts:
            raise Unsupported("The simulated provider has no mounts. Use box.push.")
        for name, value in spec.limits.items():
            if value != _LIMITS[name].value:
                asked = "unlimited" if value is None else format_limit(name, value)
                raise Unsupported(
                    f"The limit {name}={asked} can't be set: the simulated provider's are fixed. "
                    "Leave it out."
                )
        if not await in_thread(_has_bashkit):
            raise Unavailable(_MISSING)
        from .box import SimulatedBox

        info = box_info(self, _LIMITS)
        box = SimulatedBox(f"{self.name}-{os.urandom(6).hex()}", info, spec.env)
        box.workdir = spec.workdir or box.workdir
        if spec.snapshot is not None:
            await box.restore(spec.snapshot)
        box.fork_point = spec.fork_point
        return box

    async def delete_snapshot(self, state: Mapping[str, Any]) -> None:
        snapshots.delete(state)

    async def collect(self) -> None:
        await in_thread(snapshots.collect)

    async def check(self) -> list[Check]:
        if not await in_thread(_has_bashkit):
            return [failed_check("bashkit", NotSetUp(_MISSING))]
        return [Check(name="bashkit", status="ok", detail="a shell and files in memory, and only when named")]


def _has_bashkit() -> bool:
    try:
        importlib.import_module("bashkit")
    except ImportError:
        return False
    return True
