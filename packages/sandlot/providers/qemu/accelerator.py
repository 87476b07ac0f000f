"""Whether VMs run on KVM. `/dev/kvm` can open where no guest boots, so one is booted to see."""

import asyncio
import contextlib
import hashlib
import json
import os
from pathlib import Path

from ...base.errors import ProviderError
from ...base.loop import uncancelled
from ...state.files import save_json
from ...state.home import state_folder
from .host import Host
from .machine import Machine, Plan

FORMAT = 1
TRIAL_TIME = 15.0


async def why_no_boot(host: Host, *, kvm: bool, patience: float) -> str | None:
    machine = Machine()
    try:
        await machine.start(host, Plan(kvm=kvm), patience)
    except ProviderError as error:
        return str(error)
    finally:
        await uncancelled(machine.end())
    return None


class Accelerator:
    def __init__(self) -> None:
        self._turn = asyncio.Lock()

    async def why_no_kvm(self, host: Host, *, again: bool = False) -> str | None:
        """The answer is remembered until this machine restarts, or QEMU or the kernel changes."""
        if why := host.why_no_kvm():
            return why
        note, stamp = state_folder("vm") / "kvm.json", _stamp(host)
        async with self._turn:
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                known = json.loads(note.read_bytes())
                if not again and (known["format"], known["stamp"]) == (FORMAT, stamp):
                    return known["why_not"] and str(known["why_not"])
            why = await why_no_boot(host, kvm=True, patience=TRIAL_TIME)
            why = why and f"no guest boots on KVM here ({why[-300:]})"
            answer = {"format": FORMAT, "stamp": stamp, "why_not": why}
            save_json(note, answer, durable=False, draft=f"draft-{os.getpid()}")
            return why


def _stamp(host: Host) -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    facts = boot, host.qemu, host.version, str(host.kernel.path), host.kernel.version, bool(host.jail)
    return hashlib.sha256(repr(facts).encode()).hexdigest()
