"""BoxLite's boxes, each of which has sandlot's id as its name, and the guest's process in one."""

import contextlib
import dataclasses
import math
from typing import Any
from urllib.parse import urlsplit

from ...base.errors import InvalidArgument, NotFound, ProviderError, SandlotError, Unsupported
from ...base.printable import printable
from ...base.retry import finish, retry
from ...base.sizes import GIB, MIB
from ...boxes.interface import Exit, Output, Running
from ...boxes.limits import settle_limit
from ...boxes.link.guest_box import GUEST_CAPABILITIES
from ...boxes.stream.stream_box import StreamBox
from ...images.source import DEFAULT_IMAGE
from ...model.info import Info, Limit
from ...model.results import Check
from ...model.spec import LimitName, Spec
from ..error_mapping import ResourceMissing
from ..reporting import box_info, failed_check
from ..stream_provider import StreamProvider
from . import sdk

_MIN_MEMORY = 128 * MIB
_PULL_TIMEOUT = 1800
# A box stops with its first process, and an image's own command may exit at once.
_IDLE = ["sh", "-c", "while :; do sleep 3600; done"]
_WAIVED = {
    8: "Nothing limits processes, and the VM's kernel shares its memory. Filling either may end the box."
}
_MAX_OUTPUT = 65536


async def _remove(runtime: Any, name: str) -> None:
    with contextlib.suppress(ResourceMissing):
        async with sdk.calls.once():
            await runtime.remove(name, force=True)


async def _output_of(native: Any, script: str) -> str:
    """Run a short script that must succeed, and return what it prints."""
    process, output = await ExecProcess.start(native, ["sh", "-c", script]), b""
    async with sdk.calls.once():
        event = await process.read()
        while isinstance(event, Output) and len(output) < _MAX_OUTPUT:
            output += event.data
            event = await process.read()
    text = output.decode(errors="replace")
    if event != Exit(status=0):
        raise ProviderError(f"`{script}` failed in the BoxLite box: {printable(text[-300:])}")
    return text


class ExecProcess(Running):
    """A process in the VM. The SDK gives output as text, which is all that the guest writes."""

    def __init__(self, execution: Any) -> None:
        self._execution = execution
        self._stdin, self._stdout, self._stderr = execution.stdin(), execution.stdout(), execution.stderr()
        self._ended = False

    @classmethod
    async def start(cls, native: Any, argv: list[str]) -> "ExecProcess":
        async with sdk.calls.within(120).once():
            return cls(await native.exec(argv[0], argv[1:], cwd="/"))

    async def read(self) -> Output | Exit:
        async with sdk.calls.within(None).once():
            if (text := await anext(self._stdout, None)) is not None:
                return Output("stdout", text.encode())
        # A guest writes to stderr only as it fails, so that needs no reader of its own until now.
        async with sdk.calls.once():
            if (text := await anext(self._stderr, None)) is not None:
                return Output("stderr", text.encode())
            result = await self._execution.wait()
        if result.error_message and result.exit_code == -1:
            raise ProviderError(f"BoxLite lost the process: {printable(result.error_message[:300])}")
        self._ended = True
        return Exit(status=result.exit_code)

    async def write(self, data: bytes) -> None:
        # It fails only once the process has ended, and `read` says how.
        with contextlib.suppress(RuntimeError):
            await self._stdin.send_input(data)

    async def kill(self) -> None:
        with contextlib.suppress(SandlotError):
            async with sdk.calls.once():
                await self._execution.kill()

    async def close(self) -> None:
        """Close its input, at which the guest exits, and the SDK closes its connection."""
        if not self._ended:
            with contextlib.suppress(RuntimeError):
                await self._stdin.close()


class BoxliteBox(StreamBox):
    """A BoxLite VM, on this machine or on a server."""

    adds_sudo = True
    max_write = 256 << 10

    def __init__(
        self, box_id: str, info: Info, spec: Spec, runtime: Any, native: Any, *, remote: bool
    ) -> None:
        super().__init__(box_id, info, spec)
        self._runtime = runtime
        self._native = native
        self._remote = remote

    async def execute(self, argv: list[str]) -> Running:
        return await ExecProcess.start(self._native, argv)

    async def why_gone(self) -> str | None:
        try:
            async with sdk.calls.once():
                found = await self._runtime.get_info(self._native.id)
        except ResourceMissing:
            found = None
        if found is None:
            return "it was deleted"
        return None if found.state.running else f"BoxLite says that it is {printable(found.state.status)}"

    async def renew(self, seconds: float) -> None:
        """Run an empty command, since a server stops a box that has been idle for a lease."""
        if self._remote:
            await _output_of(self._native, ":")

    async def free(self) -> None:
        await _remove(self._runtime, self._native.id)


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
        return BoxliteBox(box_id, info, spec, runtime, native, remote=server["url"] is not None)

    async def connect(self, box_id: str, spec: Spec) -> StreamBox:
        raise NotFound(f"There is no box {box_id}. A boxlite box ends with the process that made it.")

    async def remove(self, box_id: str) -> None:
        if server := self.noted(box_id).get("server"):
            await _remove(await self._runtimes.get(**server), box_id)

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
    routes = (await _output_of(native, "cat /proc/net/route")).splitlines()[1:]
    if any(route.split()[1:2] == ["00000000"] for route in routes):
        raise Unsupported("BoxLite gave the box a way out, though none was asked for. Update BoxLite.")
