"""Making and removing BoxLite's boxes. Each has sandlot's id as its name."""

import dataclasses
import math
from typing import Any
from urllib.parse import urlsplit

from ...base.errors import InvalidArgument, NotFound, SandlotError, Unsupported
from ...base.retry import finish, retry
from ...base.sizes import GIB, MIB
from ...boxes.limits import settle_limit
from ...boxes.link.guest_box import GUEST_CAPABILITIES
from ...boxes.stream.stream_box import StreamBox
from ...model.info import Limit
from ...model.results import Check
from ...model.spec import LimitName, Spec
from ..reporting import box_info, failed_check
from ..stream_provider import StreamProvider
from . import box, sdk

DEFAULT_IMAGE = "python:3.12-slim"
_MIN_MEMORY = 128 * MIB
_PULL_TIMEOUT = 1800
# A box stops with its first process, and an image's own command may exit at once.
_IDLE = ["sh", "-c", "while :; do sleep 3600; done"]
_WAIVED = {
    8: "Nothing limits processes, and the VM's kernel shares its memory. Filling either may end the box."
}


class BoxliteProvider(StreamProvider):
    """Makes each box a BoxLite microVM, with no network device."""

    name = "boxlite"
    isolation = "vm"
    options = StreamProvider.options | {"url", "path_prefix"}
    capabilities = GUEST_CAPABILITIES | {"egress", "images", "limits"}
    enforces = frozenset({"cpus", "memory"})
    waived = _WAIVED
    tested_on = "a stand-in"

    def __init__(self) -> None:
        self._runtimes = sdk.Runtimes()

    async def provision(self, box_id: str, spec: Spec) -> StreamBox:
        if spec.mounts:
            raise Unsupported("The boxlite provider has no mounts. Use box.push().")
        if spec.keep:
            raise Unsupported('The boxlite provider can\'t keep a box. Leave out keep=True, or use "qemu".')
        server, limits = _server(spec), _limits(spec)
        runtime = await self._runtimes.get(**server)
        self.note(box_id, {"server": server})
        options = _options(spec, limits, lease=math.ceil(self.lease(spec)) if server["url"] else None)
        slow = sdk.calls.within(_PULL_TIMEOUT)

        async def create() -> Any:
            async with slow.once():
                # The name is what makes trying again safe.
                return (await runtime.get_or_create(options, name=box_id))[0]

        native = await retry(lambda: finish(create()))
        await slow.call(native.start)
        await _check_no_network(native)
        info = box_info(self, limits, native_id=native.id)
        return box.BoxliteBox(box_id, info, spec, runtime, native, remote=server["url"] is not None)

    async def connect(self, box_id: str, spec: Spec) -> StreamBox:
        raise NotFound(f"There is no box {box_id}. A boxlite box ends with the process that made it.")

    async def remove(self, box_id: str) -> None:
        if server := self.noted(box_id).get("server"):
            await box.remove(await self._runtimes.get(**server), box_id)

    async def check(self) -> list[Check]:
        try:
            sdk.require_sdk()
            sdk.require_hypervisor()
        except SandlotError as error:
            return [failed_check("vm", error)]
        remedy = "`sandlot run --provider boxlite -- true` tries it."
        return [Check(name="vm", status="warning", detail="installed, but no VM was booted", remedy=remedy)]


def _server(spec: Spec) -> dict[str, Any]:
    """Read the server from the options. Never from a variable, or `auto` could send files elsewhere."""
    url, prefix = spec.options.get("url"), spec.options.get("path_prefix")
    if url is not None:
        try:
            parts = urlsplit(url) if isinstance(url, str) else None
        except ValueError:
            parts = None
        if not parts or parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
            raise InvalidArgument(
                "options['url'] must be a BoxLite server's, such as \"https://boxes.example.com\", with no "
                "password. The key goes in BOXLITE_API_KEY."
            )
    if prefix is not None and (not isinstance(prefix, str) or url is None):
        raise InvalidArgument("options['path_prefix'] must be text, and goes with options['url'].")
    return {"url": url, "path_prefix": prefix}


def _limits(spec: Spec) -> dict[LimitName, Limit]:
    for name in ("cpus", "memory"):
        if spec.limits.get(name, 1) is None:
            raise Unsupported(f'A BoxLite VM has a size, so {name} can\'t be "unlimited". Give a number.')
    cpus, memory = spec.limits.get("cpus") or 2, spec.limits.get("memory") or 2 * GIB
    if cpus > 255 or not _MIN_MEMORY <= memory < 1 << 50:
        raise Unsupported("A BoxLite VM has at most 255 cpus, and at least 128 MiB of memory.")
    if cpus % 1 and not spec.approximate_limits:
        raise Unsupported(
            f"The limit cpus={cpus:g} can't be enforced: a BoxLite VM has whole processors. Ask for "
            f"{math.ceil(cpus)}, or pass approximate_limits=True to have it rounded up."
        )
    remedy = 'the boxlite provider has no such limit. Leave it out, or use "qemu".'
    disk = settle_limit("disk", spec, default=None, enforced_by=None, remedy=remedy)
    return {
        "cpus": Limit(value=math.ceil(cpus), enforcement="enforced", how="the VM's processors"),
        "memory": Limit(value=memory // MIB * MIB, enforcement="enforced", how="the VM's memory"),
        "disk": dataclasses.replace(disk, how="no one file can be larger") if disk.value else disk,
        "pids": settle_limit("pids", spec, default=None, enforced_by=None, remedy=remedy),
    }


def _options(spec: Spec, limits: dict[LimitName, Limit], *, lease: int | None) -> Any:
    """Build the SDK's options. Without a `lease`, the VM is a child of this process, and ends with it."""
    boxlite = sdk.load()
    # A box that woke by itself would have lost its processes unnoticed.
    lifetime = {"auto_stop": lease, "auto_delete": lease + 60, "auto_resume": False} if lease else {}
    return boxlite.BoxOptions(
        image=spec.image or DEFAULT_IMAGE,
        cpus=limits["cpus"].value,
        memory_mib=int(limits["memory"].value or 0) // MIB,
        # BoxLite's default leaves little room beside the image.
        disk_size_gb=10,
        network=boxlite.NetworkSpec(
            outbound=boxlite.OutboundNetworkSpec(mode="disabled"),
            inbound=boxlite.InboundNetworkSpec(mode="disabled"),
        ),
        entrypoint=_IDLE,
        cmd=[],
        user="0",
        detach=False,
        **lifetime,
    )


async def _check_no_network(native: Any) -> None:
    """Check that the box has no route out, since a server may ignore a setting that it doesn't know."""
    routes = (await box.output_of(native, "cat /proc/net/route")).splitlines()[1:]
    if any(route.split()[1:2] == ["00000000"] for route in routes):
        raise Unsupported("BoxLite gave the box a way out, though none was asked for. Update BoxLite.")
