"""Deciding what a box's VM will be on this machine."""

import asyncio
import contextlib
import hashlib
import json
import math
import os
import shutil
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO

from ...base.errors import ProviderError, SandlotError, Unavailable, Unsupported
from ...base.loop import in_thread, uncancelled
from ...base.sizes import GIB, MIB, format_size
from ...boxes.interface import Box
from ...boxes.limits import settle_limit
from ...boxes.link.guest_box import GUEST_CAPABILITIES
from ...images import store
from ...images.export import export
from ...images.settings import ImageSettings
from ...model import arguments
from ...model.info import Info, Limit
from ...model.results import Check
from ...model.spec import LIMIT_NAMES, LimitName, Spec
from ...state.files import save_json
from ...state.home import state_folder
from ...state.owned_folder import OwnedFolder
from ..base import Provider
from ..reporting import box_info, failed_check
from . import disks, initrd
from .box import QemuBox
from .host import QemuHost, find_host, find_tool, require_platform
from .machine import QemuProcess, VmConfig

_KERNEL_MEMORY = 112 * MIB
_MAX_PROCESSORS = 64
_MAX_DISK = 4096 * GIB
_PRIVILEGED = "root in a privileged box could lift it. Leave out options['privileged']."
_GET_KVM = (
    "VMs are many times slower, and QEMU does not count emulation as a security boundary. Turn on "
    "virtualization, and join the group of /dev/kvm."
)
_KVM_CACHE_FORMAT = 1
_TRIAL_TIMEOUT = 15.0


class QemuProvider(Provider):
    """Makes each box a QEMU microvm, on KVM or emulated."""

    name = "qemu"
    isolation = "vm"
    options = frozenset({"kernel", "kvm", "privileged", "pull"})
    capabilities = GUEST_CAPABILITIES | {"limits", "egress", "names", "snapshots", "keep", "images", "builds"}
    enforces = frozenset(LIMIT_NAMES)
    tested_on = "the real thing"

    def __init__(self) -> None:
        self._kvm_lock = asyncio.Lock()

    async def create(self, spec: Spec) -> Box:
        prepared = await self._prepare(spec)
        box = QemuBox(OwnedFolder.create(self.name), spec, *prepared)
        try:
            await box.create_disks()
            await box.boot()
        except BaseException:
            await uncancelled(box.destroy("it failed to start"))
            raise
        return box

    async def revive(self, box_id: str, spec: Spec) -> Box:
        prepared = await self._prepare(spec)
        folder = await in_thread(lambda: OwnedFolder.reopen(box_id))
        box = QemuBox(folder, spec, *prepared)
        try:
            await in_thread(box.reopen)
            await box.boot()
        except BaseException:
            await uncancelled(box.stop("it failed to start"))
            raise
        folder.kept = False
        return box

    async def inspect_image(self, spec: Spec) -> ImageSettings:
        await self._prepare(spec)
        async with self._image(spec) as image:
            return ImageSettings(image.key, image.config)

    async def export_image(self, spec: Spec, into: IO[bytes]) -> bool:
        async with self._image(spec) as image:
            await in_thread(lambda: export(image, into))
        return True

    @contextlib.asynccontextmanager
    async def _image(self, spec: Spec) -> AsyncIterator[store.StoredImage]:
        """Fetch the image, and keep it during the block."""
        folder = OwnedFolder.create(self.name)
        try:
            yield await store.fetch(str(spec.image), folder.path, pull=spec.options.get("pull") is True)
        finally:
            await in_thread(folder.remove)

    async def collect(self) -> None:
        await in_thread(disks.LAYERS.collect)

    async def check(self) -> list[Check]:
        try:
            host = await in_thread(find_host)
            find_tool("mke2fs")
            why = await self._why_no_kvm(host, again=True)
            if why and (failure := await why_no_boot(host, kvm=False, timeout=QemuBox.boot_time)):
                raise Unavailable(f"No VM boots: {failure.replace('. ', '; ')}. Run `sandlot setup qemu`.")
        except SandlotError as error:
            return [failed_check("vm", error)]
        kvm = Check(name="kvm", status="ok", detail="a guest boots on it")
        if why:
            kvm = Check(name="kvm", status="warning", detail=f"emulated, since {why}", remedy=_GET_KVM)
        jail = Check(name="jail", status="ok", detail="QEMU runs under seccomp, in bubblewrap")
        if not host.jail:
            detail = "QEMU runs under seccomp alone, with this machine's files and network in its reach"
            jail = Check(name="jail", status="warning", detail=detail, remedy="Get bubblewrap to work.")
        return [
            Check(name="qemu", status="ok", detail=f"{host.version}, {host.qemu}"),
            Check(name="kernel", status="ok", detail=f"{host.kernel.version}, {host.kernel.path}"),
            kvm,
            jail,
        ]

    async def setup(self) -> str | None:
        from .setup import fetch_kernel

        require_platform()
        return await in_thread(fetch_kernel)

    async def _why_no_kvm(self, host: QemuHost, *, again: bool = False) -> str | None:
        """Return why KVM can't be used, or None.

        /dev/kvm can open where no guest boots, so one is booted to see. The answer is cached until a reboot,
        or a new QEMU or kernel.
        """
        if why := host.why_no_kvm():
            return why
        cache_file, stamp = state_folder("vm") / "kvm.json", _kvm_stamp(host)
        async with self._kvm_lock:
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                known = json.loads(cache_file.read_bytes())
                if not again and (known["format"], known["stamp"]) == (_KVM_CACHE_FORMAT, stamp):
                    return known["why_not"] and str(known["why_not"])
            why = await why_no_boot(host, kvm=True, timeout=_TRIAL_TIMEOUT)
            why = why and f"no guest boots on KVM here ({why[-300:]})"
            answer = {"format": _KVM_CACHE_FORMAT, "stamp": stamp, "why_not": why}
            save_json(cache_file, answer, durable=False, draft=f"draft-{os.getpid()}")
            return why

    async def _prepare(self, spec: Spec) -> tuple[Info, QemuHost, VmConfig, int]:
        for name in self.options - {"kernel"}:
            arguments.flag(f"options[{name!r}]", spec.options.get(name, False))
        if spec.mounts:
            raise Unsupported("A VM shares no folder with the host, so it has no mounts. Use box.push().")
        host = await in_thread(lambda: find_host(spec.options.get("kernel")))
        kvm = spec.options.get("kvm") is not False
        if kvm and (why := await self._why_no_kvm(host)):
            if spec.options.get("kvm"):
                raise Unsupported(f"options['kvm'] can't be met: {why}. Leave it out to accept emulation.")
            if spec.min_isolation:
                raise Unavailable(
                    f"min_isolation={spec.min_isolation!r} needs KVM, but {why}. QEMU does not count "
                    'emulation as a security boundary. To accept it, name "qemu" with options={"kvm": False}.'
                )
            kvm = False
        limits, config, disk = _plan_vm(spec, kvm=kvm)
        capabilities = self.capabilities | ({"kvm"} if kvm else set())
        waived = {8: "Root in a privileged box can stop its VM."} if config.settings.privileged else {}
        return box_info(self, limits, capabilities=capabilities, waived=waived), host, config, disk


def _plan_vm(spec: Spec, *, kvm: bool) -> tuple[dict[LimitName, Limit], VmConfig, int]:
    """Size the VM and its disk. Limits that are not its hardware, such as pids, are a cgroup in it."""
    privileged = spec.options.get("privileged") is True
    cores = min(len(os.sched_getaffinity(0)), _MAX_PROCESSORS)
    host_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    free_disk = shutil.disk_usage(state_folder("boxes")).free
    defaults: dict[LimitName, float | None] = {
        # Emulated processors spend much of their time waiting for each other.
        "cpus": min(2, cores) if kvm else 1,
        "memory": min(2 * GIB, host_memory // 2 // MIB * MIB),
        "disk": max(64 * MIB, min(10 * GIB, free_disk // 2 // MIB * MIB)),
        "pids": None if privileged else 1024,
    }
    values = defaults | dict(spec.limits)
    cpus, memory = values["cpus"] or cores, int(values["memory"] or host_memory * 3 // 4)
    if memory > host_memory:
        raise Unsupported(f"memory is more than the {format_size(host_memory)} that this machine has.")
    processors = min(math.ceil(cpus), cores)
    quota = cpus if cpus < processors else None
    in_the_vm = None if privileged else "cgroup v2 in the VM"
    methods: dict[LimitName, str | None] = {
        "cpus": in_the_vm if quota else f"the VM's {'' if kvm else 'emulated '}processors",
        "memory": "the VM's memory, with some more for its kernel",
        "disk": "the size of the VM's disk",
        "pids": in_the_vm,
    }
    limits = {
        name: settle_limit(name, spec, default=defaults[name], enforced_by=methods[name], remedy=_PRIVILEGED)
        for name in LIMIT_NAMES
    }
    pids = int(values["pids"]) if values["pids"] else None
    config = VmConfig(
        settings=initrd.InitSettings(memory=memory, pids=pids, cpus=quota, privileged=privileged),
        kvm=kvm,
        processors=processors,
        # A fiftieth goes on keeping track of the rest.
        ram=memory + memory // 50 + _KERNEL_MEMORY + processors * 2 * MIB,
        keep=spec.keep,
    )
    return limits, config, min(int(values["disk"] or max(free_disk, 64 * MIB)), _MAX_DISK)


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


def _kvm_stamp(host: QemuHost) -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    facts = boot, host.qemu, host.version, str(host.kernel.path), host.kernel.version, bool(host.jail)
    return hashlib.sha256(repr(facts).encode()).hexdigest()
