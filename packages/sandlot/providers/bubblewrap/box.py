"""One bubblewrap box, from its cgroups to its last process, and its snapshots."""

import asyncio
import contextlib
import errno
import json
import logging
import os
import re
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...base.errors import InvalidArgument, SandlotError, Unavailable, Unsupported
from ...base.loop import background, in_thread, readable, shielded
from ...base.printable import printable
from ...boxes.interface import Connection, Written
from ...boxes.sockets import Listener
from ...guest import linux
from ...images import store
from ...images.store import StoredImage
from ...model.info import Info
from ...model.spec import Spec
from ...state.files import remove_tree
from ...state.owned_folder import OwnedFolder
from ..local import python_runtime
from ..local.local_box import LocalBox, Pidfd
from . import base_layer, cgroups, disk, host, image_overlays, layout, seccomp, shared, stand_ins, system_view
from .launch import CAPABILITIES, GUEST_CAPABILITY, LISTENER_FD, MEMINFO_FD
from .launcher import Launcher, LaunchFailed
from .layers import LAYERS, LayerStack, flush, new_name
from .nested_users import NestedUsers
from .network.box_network import BoxNetwork

# Every look-up of a missing file tries each layer, and the kernel takes only so many.
_MAX_LAYERS = 16
# Read now, because a kept box's keeper may outlive the file.
_SCRIPT = Path(__file__).with_name("layers_main.py").read_text("utf-8")
_log = logging.getLogger("sandlot")


@dataclass(frozen=True, kw_only=True)
class BoxSetup:
    """What the provider has found on this machine to make a box with."""

    bwrap: str
    uid: int | None
    """The host's id of the box's root, if that is not the caller."""
    ids: int
    """How many user ids the box has: 65536, or only root's."""
    base: Path
    usr_mirror: Path | None
    """None for a box with an image."""
    launcher: Launcher
    cgroup_parents: cgroups.Parents
    disk_kind: disk.DiskKind
    image: StoredImage | None = None


def start_failure(bwrap: str, errors: str) -> Unavailable:
    return Unavailable(f"bubblewrap could not start a box: {errors}. {host.remedy(bwrap, errors)}")


class BubblewrapBox(LocalBox):
    """A box whose guest is PID 1 of its own namespaces. Its root is its own changes, over stored layers."""

    def __init__(self, folder: OwnedFolder, info: Info, spec: Spec, setup: BoxSetup) -> None:
        self._overlays_usr = not setup.image and layout.usr_can_be_overlaid()
        env = {"USER": "root", "LOGNAME": "root"}
        if setup.image:
            env |= image_overlays.environment(setup.image, spec.built_env, _built_layers(folder, spec))
        else:
            env |= python_runtime.environment(home=base_layer.HOME, venv=base_layer.VENV)
            env["SHELL"] = "/bin/bash"
            if not self._overlays_usr:
                env["PATH"] = env["PATH"].replace(":", f":{stand_ins.folder_for(setup.ids == 1)}:", 1)
            self.venv = base_layer.VENV, python_runtime.VERSION
        memory = info.limits["memory"].value
        super().__init__(
            folder,
            info,
            workdir=spec.workdir or base_layer.WORKDIR,
            env=env | dict(spec.env),
            sudo=setup.ids > 1,
            hand_over=LISTENER_FD,
            hold_renames=True,
            respect_modes=True,
            meminfo=memory and [MEMINFO_FD, int(memory)],
            capabilities=sum(1 << number for number in (*CAPABILITIES.values(), GUEST_CAPABILITY[1])),
        )
        self.shared_folder = shared.folder_of(folder.path), shared.BOX_PATH
        self._spec = spec
        self._setup = setup
        self._group = cgroups.Group(setup.cgroup_parents, self.id, info.limits)
        self._launching: asyncio.Task[Pidfd] | None = None
        self._report = -1
        self._guest: Pidfd | None = None
        self._listener_socket: socket.socket | None = None
        self._listener: Listener | None = None
        self.direct_network = self._network = BoxNetwork(base_layer.HOSTNAME)
        self._accept: Callable[[Connection], None] | None = None
        self._nested_users: NestedUsers | None = None
        self._restarting: asyncio.Task[None] | None = None
        self._layers = LayerStack(folder.path, keep=spec.keep, ids=setup.launcher.host_ids.name)
        self._bottom = (
            image_overlays.layers(setup.image, one_id=setup.ids == 1) if setup.image else ["base/root"]
        )

    def memory_kills(self) -> int:
        return self._group.memory_kills()

    def stayed_below_memory_limit(self) -> bool:
        return self._group.stayed_below_memory_limit()

    def relay(self, accept: Callable[[Connection], None]) -> str:
        self._accept = accept
        if self._listener:
            self._listener.serve(accept)
        return super().relay(accept)

    async def put(self, name: str, content: bytes) -> str:
        return shared.put(self._folder.path, name, content)

    async def share(self, source: Path) -> str:
        return await in_thread(lambda: shared.share(self._folder.path, source))

    async def greeting(self, timeout: float) -> bool:
        assert self._listener_socket is not None
        await readable(self._listener_socket.fileno(), timeout)
        self._network.open(self._listener_socket)
        greeted = await super().greeting(timeout)
        if greeted:
            with contextlib.suppress(ProcessLookupError):
                pid = json.loads(os.pread(self._report, 4096, 0))["child-pid"]
                self._guest = Pidfd(linux.pidfd_open(pid), pid)
            if self._guest and self._nested_users:
                self._nested_users.serve(self._guest.pid)
            self._take_listener()
            self._close_boot_fds()
            if self._spec.keep:
                guest_pid = self._guest.pid if self._guest else None
                await in_thread(lambda: self._layers.write_journal(self._layers.names, guest_pid=guest_pid))
        return greeted

    async def destroy(self, why: str) -> None:
        if self._restarting:
            await self._restarting
        self._group.close()
        await super().destroy(why)
        if self._layers.names:
            await in_thread(LAYERS.collect)

    async def capture(self) -> dict[str, Any]:
        """Make a layer of the box's changes.

        An idle box is halted, its changes are renamed, and it starts again on top of them. Any other is
        paused while they are copied.
        """
        await self._wait_for_restart()
        stack = self._layers
        async with self.paused() as idle:
            # A tmpfs or a disk image is unmounted when the box halts.
            if idle and self._setup.disk_kind == "folder":
                await self._halt()
                try:
                    await in_thread(lambda: stack.switch("freeze", [new_name(), *stack.names]))
                    layers = await self._merge_if_too_many(stack.names)
                    if layers is not stack.names:
                        await in_thread(lambda: stack.switch(None, layers))
                finally:
                    # Not awaited: forks can start meanwhile, and calls wait on the new link.
                    self._restarting = background(self._start_again())
                return self._snapshot_state(layers)
            copied = await self._build_layer("copy", [self._changes_folder()])
        return self._snapshot_state(await self._merge_if_too_many([copied, *stack.names]))

    async def make_durable(self, state: Mapping[str, Any]) -> None:
        await in_thread(flush)

    async def release(self) -> None:
        await in_thread(self._layers.release_unused)

    async def restore(self, state: Mapping[str, Any]) -> None:
        await self._wait_for_restart()
        layers = _layers_of(state)
        image = self._setup.image
        if store.digest_of(state.get("image")) != store.digest_of(image and image.key):
            raise InvalidArgument(
                "That snapshot is of a box with another image. Start a new box from it, with snapshot=."
            )
        await self._hold(layers, state)
        await self._kill_all()
        await self._halt()
        try:
            await in_thread(lambda: self._layers.switch("discard", layers))
        finally:
            self._restarting = background(self._start_again())
        await self._wait_for_restart()
        await self.release()

    def written(self) -> list[Written]:
        if self._guest is None:
            return []
        stored = [LAYERS.path_of(layer) for layer in self._layers.names]
        base, image = self._setup.base, self._setup.image
        if image is None:
            top, root = self._changes_folder(), [layer / "root" for layer in (*stored, base)]
            usr = [*(layer / "usr" for layer in stored), *filter(None, [self._setup.usr_mirror])]
            return [
                Written("/", top / "root", root, self._restarts),
                Written("/usr", top / "usr", [*usr, Path("/usr")], self._restarts),
            ]
        bottom = [image.root if name == "image" else base / Path(name).name for name in self._bottom]
        below = [*(layer / "root" for layer in stored), *bottom]
        return [Written("/", self._changes_folder() / "root", below, self._restarts)]

    def _take_listener(self) -> None:
        """Receive the guest's listening socket for the proxy, so that connections bypass the link."""
        assert self._listener_socket is not None
        with contextlib.suppress(BlockingIOError):
            for fd in socket.recv_fds(self._listener_socket, 1, 1)[1]:
                self._listener = Listener.adopt(fd)
        if self._listener and self._accept:
            self._listener.serve(self._accept)

    async def _prepare(self) -> None:
        if self._folder.kept:
            await in_thread(lambda: self._layers.recover(self._check_ids))
        elif self._spec.snapshot is not None:
            self._layers.names = _layers_of(self._spec.snapshot)
            await self._hold(self._layers.names, self._spec.snapshot)
        try:
            self._folder.record(cgroups=self._group.folders)
            shared.folder_of(self._folder.path).mkdir(exist_ok=True)
            shared.folder_of(self._folder.path).chmod(0o755)
            self._group.create()
        except OSError as error:
            if error.errno == errno.EMFILE:
                raise
            hint = "" if error.errno == errno.ENOSPC else " options={'cgroups': False} uses no cgroup."
            raise Unsupported(f"The box's folder or cgroup could not be made: {error}.{hint}") from None

    async def _hold(self, layers: list[str], state: Mapping[str, Any]) -> None:
        """Keep a snapshot's layers for this box, if it can use them."""

        def hold() -> None:
            LAYERS.hold(self._folder.path, layers)
            self._check_ids(state.get("ids"), [LAYERS.path_of(layer) for layer in layers])

        await in_thread(hold)

    def _check_ids(self, made_with: object, layers: list[Path]) -> None:
        setup = self._setup
        folders = [layer / name for layer in layers for name in ("root", "usr")]
        folders += [setup.image.root] if setup.image else []
        setup.launcher.host_ids.check_stored(made_with, folders, setup.uid)

    async def _launch(self, link: int, errors: int) -> None:
        plan = await self._plan()
        if self._setup.ids == 1:
            self._nested_users = NestedUsers(shared.folder_of(self._folder.path), self._setup.launcher)
        self._report = linux.memfd_create("report")
        self._listener_socket, theirs = socket.socketpair()
        self._listener_socket.setblocking(False)
        with theirs, os.fdopen(linux.memfd_create("seccomp"), "wb") as filter_file:
            os.pwrite(filter_file.fileno(), seccomp.program(one_id=self._setup.ids == 1), 0)
            fds = [link, errors, filter_file.fileno(), self._report, theirs.fileno()]
            self._launching = background(self._setup.launcher.launch(plan, fds))
            try:
                await shielded(self._launching)
            except LaunchFailed as error:
                raise self._boot_failure(str(error)) from None
            finally:
                # Even if cancelled: the descriptors must stay open until they have been sent.
                if not self._launching.done():
                    await asyncio.wait([self._launching])

    @property
    def _starter(self) -> str:
        return self._setup.bwrap

    async def _plan(self) -> dict[str, object]:
        """Describe the box for the launcher."""
        setup, limits, image = self._setup, self.info.limits, self._setup.image

        mirror = setup.usr_mirror if self._overlays_usr else None

        def find_unreadable() -> list[dict[str, object]]:
            ids, as_owner = setup.launcher.host_ids, setup.uid is not None
            found = {to: ids.unreadable(path, as_owner=as_owner) for to, path in self._spec.mounts.items()}
            return layout.covers(setup.base, found)

        covers = await in_thread(find_unreadable) if self._spec.mounts else []

        groups = self._group.by_controller, setup.launcher.own_cgroups
        view = await system_view.prepare(limits, self._cores.count, *groups)

        def prepare_disk() -> dict[str, object]:
            return disk.prepare(setup.disk_kind, self._folder.path, limits["disk"].value, setup.uid)

        return {
            **(await in_thread(prepare_disk) if setup.disk_kind == "image" else prepare_disk()),
            "uid": setup.uid,
            "ids": setup.ids,
            "cgroups": self._group.join_files,
            "base": str(setup.base),
            "image": image and str(image.root),
            "bottom": self._bottom,
            "lowers": [str(LAYERS.path_of(layer)) for layer in self._layers.names],
            "keep": self._spec.keep,
            "used": bool(self._layers.names or image) or self._folder.kept,
            "pids": limits["pids"].value,
            "overlay_usr": bool(mirror),
            "usr_mirror": mirror and str(mirror),
            "shares": layout.shares(
                setup.base,
                self._folder.path,
                self._spec.mounts,
                privileged=setup.uid is not None,
                on_image=bool(image),
                mirror=mirror,
            )
            + covers
            + view.shares,
            "meminfo": view.meminfo,
            "shared_memory": layout.shared_memory(limits["memory"].value),
            "argv": layout.command(setup.bwrap, view.binds),
        }

    async def _stop(self) -> None:
        self._close_boot_fds()
        launching, guest, listener = self._launching, self._guest, self._listener
        self._launching = self._guest = self._listener = None
        if listener:
            listener.close()
        self._network.close()
        nested_users, self._nested_users = self._nested_users, None
        if nested_users:
            await nested_users.close()
        if launching is None or launching.exception():
            return
        # The guest is the box's PID 1: it can't finish dying until all the others have.
        (guest or launching.result()).kill()
        for process in filter(None, (guest, launching.result())):
            await process.exited()
            process.close()
        for work in self._folder.path.glob("layer/*-work/work"):
            # The kernel makes it with no permissions, which would send its removal the slow way.
            work.chmod(0o700)

    def _close_boot_fds(self) -> None:
        if self._listener_socket:
            self._listener_socket.close()
        if self._report >= 0:
            os.close(self._report)
            self._report = -1

    def _boot_failure(self, errors: str) -> SandlotError:
        for target, source in self._spec.mounts.items():
            if errors.startswith((f"{target}: ", f"{source}: ")):
                why = errors.rpartition(": ")[2]
                return InvalidArgument(f"mounts: {str(source)!r} can't be mounted at {target!r}: {why}.")
        if self._setup.image and not errors.startswith(("bwrap:", "mounting ", "making ")):
            return SandlotError(f"The box could not start on its image: {errors}. Try another image.")
        return start_failure(self._setup.bwrap, errors)

    def _snapshot_state(self, layers: list[str]) -> dict[str, Any]:
        ids = self._setup.launcher.host_ids.name
        state = {"layers": layers, **({"ids": ids} if ids else {})}
        if image := self._setup.image:
            first = self._spec.snapshot or {}
            name, pinned = self._spec.image or first.get("image_name"), image.pinned or first.get("pinned")
            return {**state, "image": image.key, "image_name": name, "pinned": pinned}
        return {**state, "python": python_runtime.VERSION}

    async def _wait_for_restart(self) -> None:
        if self._restarting:
            await self._restarting
        self._link.end_state.check()

    async def _start_again(self) -> None:
        try:
            if self._layers.switch_failed:
                raise SandlotError("the host's disk failed, or is full")
            await self._start()
        except (SandlotError, OSError) as error:
            self._link.fail(f"it could not start again ({str(error).rstrip('.')})")

    def _changes_folder(self) -> Path:
        if self._setup.disk_kind == "folder":
            return self._folder.path / "layer"
        # It is mounted only where bubblewrap's own process can see it.
        assert self._launching is not None
        return Path(f"/proc/{self._launching.result().pid}/root/tmp/layer")

    async def _merge_if_too_many(self, layers: list[str]) -> list[str]:
        if len(layers) <= _MAX_LAYERS:
            return layers
        # The bottom one is left as it is, since it is often by far the largest.
        *upper, bottom = layers
        return [await self._build_layer("merge", [LAYERS.path_of(layer) for layer in upper]), bottom]

    async def _build_layer(self, how: str, sources: list[Path]) -> str:
        target = self._layers.draft()
        output = await self._setup.launcher.run_python("-c", _SCRIPT, how, *map(str, (target, *sources)))
        if output != "done":
            await in_thread(lambda: remove_tree(target))
            raise SandlotError(
                f"The snapshot could not be made: {output or 'it was killed'}. The box is unchanged."
            )
        layer = new_name()
        await in_thread(lambda: self._layers.store(target, layer))
        return layer


def _built_layers(folder: OwnedFolder, spec: Spec) -> list[Path]:
    """Return the roots of the layers that a built box starts on, in which its Python may have come."""
    if not spec.built or not (folder.kept or spec.snapshot):
        return []
    names = LAYERS.held(folder.path) if folder.kept else _layers_of(spec.snapshot or {})
    return [LAYERS.path_of(name) / "root" for name in names]


def _layers_of(state: Mapping[str, Any]) -> list[str]:
    """Return a snapshot's layers, and warn if it was made with another Python."""
    layers = state.get("layers")
    if not isinstance(layers, list) or not all(re.fullmatch(r"[0-9a-f]{16}", str(name)) for name in layers):
        raise SandlotError("The snapshot's record is damaged. Delete the snapshot.")
    if "image" not in state and state.get("python") != python_runtime.VERSION:
        made_with = printable(str(state.get("python")))
        _log.warning(
            "This snapshot was made with Python %s. Its pip packages must be installed again.", made_with
        )
    return layers
