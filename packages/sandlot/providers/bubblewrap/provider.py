"""Choosing the bubblewrap, user, cgroups and disk that a box gets on this machine."""

import dataclasses
import os
import shutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ...base.errors import InvalidArgument, SandlotError, Unavailable
from ...base.loop import in_thread, shielded
from ...base.sizes import GIB, MIB
from ...boxes.interface import Box
from ...boxes.limits import settle_limit
from ...boxes.link.guest_box import GUEST_CAPABILITIES
from ...images import store
from ...images.owners import Owners
from ...images.settings import ImageSettings
from ...model import arguments
from ...model.info import Info, Limit
from ...model.results import Check
from ...model.spec import LIMIT_NAMES, LimitName, Spec
from ...state.home import state_folder
from ...state.owned_folder import OwnedFolder
from ..base import Provider
from ..local import jail
from ..reporting import box_info, failed_check
from . import base_layer, cgroups, disk, host, layout, seccomp, users_on_host, usr_mirror
from .box import BoxSetup, BubblewrapBox, start_failure
from .launcher import Launcher, LaunchFailed
from .layers import LAYERS

if TYPE_CHECKING:
    from ...images.snapshot_content import SnapshotContent
    from .exports import SnapshotCopier

_DEFAULT_MEMORY = 2 * GIB
_DEFAULT_DISK = 10 * GIB
_DEFAULT_PIDS = 1024
_DEFAULT_SHARE_OF_CORES = 0.75
_NO_CGROUP = (
    "no cgroup with that controller is writable here. Under systemd, run from a login session (or after "
    "`loginctl enable-linger`), with `Delegate=cpu memory pids` set for user@.service. Without systemd, "
    "cgroup v2 needs root in the root group, and v1 a group that you may write to."
)
_NO_DISK = (
    "without root, a disk limit is held in memory, so it can be at most half of the memory limit, and a "
    "quarter of the host's memory. Ask for less disk or more memory."
)
_NO_KEPT_DISK = "without root, a disk limit is held in memory, where a kept box's files would not last."


class BubblewrapProvider(Provider):
    """Makes boxes of Linux namespaces, on the host's own tools or on an image."""

    name = "bubblewrap"
    isolation = "namespace"
    options = frozenset({"bwrap", "cgroups", "pull"})
    capabilities = GUEST_CAPABILITIES | {
        "mounts",
        "limits",
        "egress",
        "names",
        "tcp",
        "share",
        "snapshots",
        "keep",
        "images",
        "builds",
    }
    enforces = frozenset(LIMIT_NAMES)
    tested_on = "the real thing"

    def __init__(self) -> None:
        self._launchers: dict[tuple[str, int], Launcher] = {}

    async def create(self, spec: Spec) -> Box:
        info, setup = await self._prepare(spec, disk_images=True)
        return await _boot(OwnedFolder.create(self.name), info, spec, setup)

    async def revive(self, box_id: str, spec: Spec) -> Box:
        image = disk.image_of(state_folder("boxes") / box_id).exists()
        # A rollback that was cut short leaves no image, but only an image can have enforced a disk limit.
        info, setup = await self._prepare(spec, disk_images=image or not spec.approximate_limits)
        if image and setup.disk_kind != "image":
            raise Unavailable(
                f"The files of {box_id} are in a disk image, which needs root and loop devices."
            )
        return await _boot(await in_thread(lambda: OwnedFolder.reopen(box_id)), info, spec, setup)

    async def _prepare(self, spec: Spec, *, disk_images: bool) -> tuple[Info, BoxSetup]:
        host.require_linux()
        seccomp.architecture()
        layout.check_mounts(spec.mounts)
        for name in ("cgroups", "pull"):
            arguments.flag(f"options[{name!r}]", spec.options.get(name, False))
        bwrap, uid = jail.find_bwrap(spec.options.get("bwrap")), jail.box_uid()
        launcher = await self._launcher(bwrap, uid)
        parents = launcher.cgroups if spec.options.get("cgroups", True) else cgroups.Parents()
        disk_kind, limits = _plan_limits(spec, parents, privileged=disk_images and uid is not None)
        on_image = spec.image is not None or "image" in (spec.snapshot or {})
        # The first time, another process builds the mirror while this one builds the base.
        mirroring = None if on_image else usr_mirror.start(uid, one_id=launcher.ids == 1)
        base = await base_layer.get(uid)
        setup = BoxSetup(
            bwrap=bwrap,
            uid=uid,
            ids=launcher.ids,
            base=base,
            usr_mirror=await shielded(mirroring) if mirroring else None,
            launcher=launcher,
            cgroup_parents=parents,
            disk_kind=disk_kind,
        )
        return box_info(self, limits, users="approximate" if launcher.ids == 1 else "enforced"), setup

    async def inspect_image(self, spec: Spec) -> ImageSettings:
        _, setup = await self._prepare(spec, disk_images=True)
        folder = OwnedFolder.create(self.name)
        try:
            image = await _image_for(folder, spec, Owners(setup.uid, setup.launcher.host_ids.name))
        finally:
            await in_thread(folder.remove)
        assert image is not None
        return ImageSettings(image.key, image.config)

    async def export_snapshot(self, state: Mapping[str, Any], content: "SnapshotContent") -> None:
        await (await self._copier(content, {})).export(state)

    async def load_snapshot(
        self, content: "SnapshotContent", options: Mapping[str, object]
    ) -> dict[str, Any]:
        return await (await self._copier(content, options)).load()

    async def _copier(self, content: "SnapshotContent", options: Mapping[str, object]) -> "SnapshotCopier":
        host.require_linux()
        from .exports import SnapshotCopier

        uid = jail.box_uid()
        return SnapshotCopier(content, await self._launcher(jail.find_bwrap(options.get("bwrap")), uid), uid)

    async def collect(self) -> None:
        await in_thread(LAYERS.collect)

    async def check(self) -> list[Check]:
        try:
            box = await self.create(Spec())
        except SandlotError as error:
            return [failed_check("box", error)]
        await box.destroy("it was only a check")
        bwrap = jail.find_bwrap()
        version = await in_thread(lambda: host.version(bwrap))
        checks = [Check(name="bwrap", status="ok", detail=f"{'.'.join(map(str, version))}, {bwrap}")]
        for name in LIMIT_NAMES:
            # The default disk limit is approximate everywhere, for the sake of a fast start.
            weak = box.info.limits[name].enforcement != "enforced" and name != "disk"
            remedy = f"This is because {_NO_CGROUP}" if weak else ""
            detail = box.info.describe_limit(name)
            checks.append(Check(name=name, status="warning" if weak else "ok", detail=detail, remedy=remedy))
        checks.append(_users_check(await self._launcher(bwrap, jail.box_uid())))
        if not layout.usr_can_be_overlaid():
            detail = "read-only in boxes, because something is mounted below it"
            checks.append(
                Check(name="/usr", status="warning", detail=detail, remedy="Install tools in /opt.")
            )
        missing = " and ".join(tool for tool in store.TOOLS if not shutil.which(tool))
        detail = f"for image=, install {missing}" if missing else "skopeo and umoci are installed"
        return [*checks, Check(name="images", status="ok", detail=detail)]

    async def setup(self) -> str | None:
        host.require_linux()
        try:
            jail.find_bwrap()
        except Unavailable:
            from .setup import install_bubblewrap

            return await in_thread(install_bubblewrap)
        return None

    async def _launcher(self, bwrap: str, uid: int | None) -> Launcher:
        key = ("" if uid else bwrap, os.geteuid())
        if key not in self._launchers:
            self._launchers[key] = Launcher(bwrap, privileged=uid is not None)
        try:
            await self._launchers[key].ready()
        except LaunchFailed as error:
            raise start_failure(bwrap, str(error)) from None
        return self._launchers[key]


def _users_check(launcher: Launcher) -> Check:
    ids = launcher.host_ids
    if ids.name:
        return Check(name="users", status="ok", detail=f"real, with the host's ids {ids.name}")
    remedy = users_on_host.REMEDY if os.geteuid() else "Run sandlot outside this container or user namespace."
    detail = f"not kept apart from each other in a box, since {ids.why_none}"
    return Check(name="users", status="warning", detail=detail, remedy=remedy)


async def _boot(folder: OwnedFolder, info: Info, spec: Spec, setup: BoxSetup) -> Box:
    try:
        image = await _image_for(folder, spec, Owners(setup.uid, setup.launcher.host_ids.name))
        box = BubblewrapBox(folder, info, spec, dataclasses.replace(setup, image=image))
    except BaseException:
        await in_thread(folder.remove)
        raise
    await box.boot()
    return box


async def _image_for(folder: OwnedFolder, spec: Spec, owners: Owners) -> store.StoredImage | None:
    """Fetch or hold the box's image. A kept box or a snapshot stays on the one that it began with."""
    state = spec.snapshot or {}
    key = next(iter(store.IMAGES.held(folder.path)), None) if folder.kept else state.get("image")
    if spec.image is not None and not folder.kept and spec.image != state.get("image_name"):
        image = await store.fetch(spec.image, folder.path, owners=owners, pull=bool(spec.options.get("pull")))
        if state and store.digest_of(image.key) != store.digest_of(key):
            raise InvalidArgument(f"snapshot is not of a box with image={spec.image!r}. Leave out image.")
        return image
    if key is None and spec.image is None:
        return None
    return await in_thread(lambda: store.hold(str(key), folder.path))


def _plan_limits(
    spec: Spec, parents: cgroups.Parents, *, privileged: bool
) -> tuple[disk.DiskKind, dict[LimitName, Limit]]:
    """Decide where the box's writes go, and how each limit is enforced."""
    host_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    free_disk = shutil.disk_usage(state_folder("boxes")).free
    defaults: dict[LimitName, float] = {
        "cpus": max(1, len(os.sched_getaffinity(0)) * _DEFAULT_SHARE_OF_CORES),
        "memory": min(_DEFAULT_MEMORY, host_memory // 2 // MIB * MIB),
        "disk": max(64 * MIB, min(_DEFAULT_DISK, free_disk // 2 // MIB * MIB)),
        "pids": _DEFAULT_PIDS,
    }
    kind: disk.DiskKind = "folder"
    if size := spec.limits.get("disk"):
        # Files in memory can't be killed, so they must leave room for processes.
        with_disk = max(defaults["memory"] + size, 2 * size)
        memory = spec.limits.get("memory", with_disk)
        if privileged and disk.images_work():
            kind = "image"
        elif not spec.keep and size <= min((memory or host_memory) / 2, host_memory / 4):
            kind, defaults["memory"] = "tmpfs", with_disk
    methods: dict[LimitName, str | None] = {
        "cpus": parents.method("cpus"),
        "memory": parents.method("memory"),
        "disk": disk.METHODS[kind],
        "pids": parents.method("pids") or "RLIMIT_NPROC in the box's user namespace",
    }
    remedies = {"disk": _NO_KEPT_DISK if spec.keep else _NO_DISK}
    return kind, {
        name: settle_limit(
            name,
            spec,
            default=defaults[name],
            enforced_by=methods[name],
            remedy=remedies.get(name, _NO_CGROUP),
        )
        for name in LIMIT_NAMES
    }
