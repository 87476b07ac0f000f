"""One bubblewrap box, from its cgroups to its last process."""

import asyncio
import contextlib
import errno
import json
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ...base.errors import InvalidArgument, SandlotError, Unavailable, Unsupported
from ...base.loop import background, in_thread, shielded
from ...boxes.interface import Connection
from ...boxes.sockets import Listener
from ...guest import linux
from ...images.store import StoredImage
from ...model.info import Info
from ...model.spec import Spec
from ...state.owned_folder import OwnedFolder
from ..local import python_runtime
from ..local.local_box import LocalBox, Pidfd
from . import base_layer, cgroups, disk, host, image_overlays, layer_store, layout, seccomp, shared
from .launcher import Launcher, LaunchFailed


@dataclass(frozen=True, kw_only=True)
class BoxSetup:
    """What the provider has found on this machine to make a box with."""

    bwrap: str
    uid: int | None
    base: Path
    launcher: Launcher
    cgroup_parents: cgroups.Parents
    disk_kind: disk.DiskKind
    image: StoredImage | None = None


def start_failure(bwrap: str, errors: str) -> Unavailable:
    return Unavailable(f"bubblewrap could not start a box: {errors}. {host.remedy(bwrap, errors)}")


class BubblewrapBox(LocalBox):
    """A box whose guest is PID 1 of its own namespaces. `LayeredBox` adds snapshots."""

    def __init__(self, folder: OwnedFolder, info: Info, spec: Spec, setup: BoxSetup) -> None:
        env = {"USER": "root", "LOGNAME": "root"}
        if setup.image:
            env |= image_overlays.environment(setup.image)
        else:
            env |= python_runtime.environment(
                home=base_layer.HOME, venv=base_layer.VENV, path=image_overlays.PATH
            )
            env["SHELL"] = "/bin/bash"
            self.venv = base_layer.VENV, python_runtime.VERSION
        super().__init__(
            folder, info, workdir=base_layer.WORKDIR, env=env | dict(spec.env), hand_over=layout.LISTENER_FD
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
        self._accept: Callable[[Connection], None] | None = None
        self._lowers: list[str] = []
        """The stored layers under the box's own changes, from the top down."""
        self._bottom = image_overlays.layers(setup.image) if setup.image else ["base/root"]

    def memory_kills(self) -> int:
        return self._group.memory_kills()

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
        greeted = await super().greeting(timeout)
        if greeted:
            with contextlib.suppress(ProcessLookupError):
                pid = json.loads(os.pread(self._report, 4096, 0))["child-pid"]
                self._guest = Pidfd(linux.pidfd_open(pid), pid)
            self._take_listener()
            self._close_boot_fds()
        return greeted

    async def destroy(self, why: str) -> None:
        self._group.close()
        await super().destroy(why)

    def _take_listener(self) -> None:
        """Receive the guest's listening socket for the proxy, so that connections bypass the link."""
        assert self._listener_socket is not None
        with contextlib.suppress(BlockingIOError):
            for fd in socket.recv_fds(self._listener_socket, 1, 1)[1]:
                self._listener = Listener.adopt(fd)
        if self._listener and self._accept:
            self._listener.serve(self._accept)

    async def boot(self) -> None:
        try:
            self._folder.record(cgroups=self._group.folders)
            shared.folder_of(self._folder.path).mkdir(exist_ok=True)
            shared.folder_of(self._folder.path).chmod(0o755)
            self._group.create()
        except OSError as error:
            await self.destroy("it failed to start")
            if error.errno == errno.EMFILE:
                raise
            hint = "" if error.errno == errno.ENOSPC else " options={'cgroups': False} uses no cgroup."
            raise Unsupported(f"The box's folder or cgroup could not be made: {error}.{hint}") from None
        await super().boot()

    async def _launch(self, link: int, errors: int) -> None:
        plan = await self._plan()
        self._report = linux.memfd_create("report")
        self._listener_socket, theirs = socket.socketpair()
        self._listener_socket.setblocking(False)
        with theirs, os.fdopen(linux.memfd_create("seccomp"), "wb") as filter_file:
            os.pwrite(filter_file.fileno(), seccomp.program(), 0)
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

    async def _plan(self) -> dict[str, object]:
        """Describe the box for `launcher_main.py`."""
        setup, limits, image = self._setup, self.info.limits, self._setup.image

        def prepare_disk() -> dict[str, object]:
            return disk.prepare(setup.disk_kind, self._folder.path, limits["disk"].value, setup.uid)

        return {
            **(await in_thread(prepare_disk) if setup.disk_kind == "image" else prepare_disk()),
            "uid": setup.uid,
            "cgroups": self._group.join_files,
            "base": str(setup.base),
            "image": image and str(image.root),
            "bottom": self._bottom,
            "lowers": [str(layer_store.path_of(layer)) for layer in self._lowers],
            "keep": self._spec.keep,
            "used": bool(self._lowers or image) or self._folder.kept,
            "pids": limits["pids"].value,
            "overlay_usr": not image and layout.usr_can_be_overlaid(),
            "shares": layout.shares(
                setup.base,
                self._folder.path,
                self._spec.mounts,
                privileged=setup.uid is not None,
                on_image=bool(image),
            ),
            "argv": layout.command(setup.bwrap, limits["memory"].value),
        }

    async def _stop(self) -> None:
        self._close_boot_fds()
        launching, guest, listener = self._launching, self._guest, self._listener
        self._launching = self._guest = self._listener = None
        if listener:
            listener.close()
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
