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
from .host import QemuHost
from .machine import QemuProcess, VmConfig

FORMAT = 1
_TRIAL_TIMEOUT = 15.0


async def why_no_boot(host: QemuHost, *, kvm: bool, timeout: float) -> str | None:
    """Boot a VM that runs nothing. Returns why that failed, or None."""
    machine = QemuProcess()
    try:
        await machine.start(host, VmConfig(kvm=kvm), timeout)
    except ProviderError as error:
        return str(error)
    finally:
        await uncancelled(machine.end())
    return None


class Accelerator:
    """Tries KVM, one boot at a time."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()

    async def why_no_kvm(self, host: QemuHost, *, again: bool = False) -> str | None:
        """Return why KVM can't be used, or None. That is cached until a reboot, or a new QEMU or kernel."""
        if why := host.why_no_kvm():
            return why
        cache_file, stamp = state_folder("vm") / "kvm.json", _stamp(host)
        async with self._lock:
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                known = json.loads(cache_file.read_bytes())
                if not again and (known["format"], known["stamp"]) == (FORMAT, stamp):
                    return known["why_not"] and str(known["why_not"])
            why = await why_no_boot(host, kvm=True, timeout=_TRIAL_TIMEOUT)
            why = why and f"no guest boots on KVM here ({why[-300:]})"
            answer = {"format": FORMAT, "stamp": stamp, "why_not": why}
            save_json(cache_file, answer, durable=False, draft=f"draft-{os.getpid()}")
            return why


def _stamp(host: QemuHost) -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    facts = boot, host.qemu, host.version, str(host.kernel.path), host.kernel.version, bool(host.jail)
    return hashlib.sha256(repr(facts).encode()).hexdigest()
