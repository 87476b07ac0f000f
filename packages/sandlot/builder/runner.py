"""Running the steps of a planned build that are not cached. Each gets a new box, and ends as a snapshot."""

import contextlib
import dataclasses
import hashlib
import logging
import posixpath
import urllib.parse
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path

from ..base.errors import InvalidArgument, SandlotError, Unsupported
from ..base.loop import in_thread, uncancelled
from ..boxes.interface import Command
from ..keeper.interface import CreateRequest
from ..keeper.local import LocalKeeper
from ..model import users
from ..model.results import CommandFailed
from ..model.spec import Spec, is_root
from ..network.access import AccessRequest, ResolvedAccess, make_access
from ..network.registries import package_presets
from ..providers.base import Provider
from . import cache, trees, wildcards
from .cache import Start
from .layer import Layer
from .mounts import MountPoint
from .packed_stage import PackedStage
from .spool import DEFAULT_LIMIT, Spool
from .step_box import StepBox
from .steps import (
    Action,
    ContextFiles,
    Copy,
    Download,
    Handover,
    InlineFile,
    Mount,
    Run,
    Source,
    Stage,
    StageFiles,
    Step,
)
from .trees import Tree

_NO_NETWORK = (
    "This provider gives a step a network only in an image that has Python 3.9 or later. If the step needs "
    'one, start from such an image, or use "bubblewrap".'
)
_log = logging.getLogger("sandlot.build")


class Runner:
    """Builds stages on one provider.

    Args:
        provider: What makes the steps' boxes.
        spec: Their limits and options.
        access: The user's `network` and `secrets`.
        mount_files: Where the content of each cache mount is kept, by the mount's name.
    """

    def __init__(
        self, provider: Provider, spec: Spec, access: AccessRequest, mount_files: Mapping[str, Path]
    ) -> None:
        self._provider = provider
        self._spec = spec
        self._access = access
        self._mount_files = mount_files
        self._registries: dict[tuple[str, ...], ResolvedAccess] = {}

    async def build(self, stage: Stage) -> Start:
        """Run those of the stage's steps that are not cached, and those of the stages that they read."""
        done, start = cache.progress(stage)
        while done < len(stage.steps):
            batch = _next_batch(stage.steps[done:], from_scratch=start == Start())
            await self._build_sources(batch)
            async with cache.exclusive(batch[0].snapshot_id) as scratch:
                # Another caller may have run them meanwhile.
                if cache.progress(stage)[0] <= done:
                    await self._run_batch(stage, batch, start, scratch)
            done, start = cache.progress(stage)
        return start

    async def _build_sources(self, steps: Sequence[Step]) -> None:
        """Build the stages that the steps read from. No step's lock is held meanwhile."""
        for stage in (stage for step in steps for stage in step.needs):
            await (self._build_sources(stage.steps) if _is_only_files(stage) else self.build(stage))

    async def _run_batch(self, stage: Stage, batch: list[Step], start: Start, scratch: Path) -> None:
        if start == Start():
            start, last = await self._make_image(stage, batch, scratch)
            last, batch = (last, []) if last else (batch[-1], batch)
        else:
            last = batch[-1]
        with last.origin.named_in_errors():
            async with self._box(start, scratch, last.action if batch else None) as box:
                for step in batch:
                    _announce(stage, step)
                    with step.origin.named_in_errors():
                        await self._run_step(box, step.action, scratch)
                await uncancelled(box.keeper.snapshot(last.snapshot_id, None))

    async def _make_image(self, stage: Stage, batch: list[Step], scratch: Path) -> tuple[Start, Step | None]:
        """Make an image of the first copies onto `scratch`, since most providers need a shell to start.

        Returns the image, and the last step that is in it.
        """
        last = None
        with self._spool(scratch) as spool:
            layer = Layer(spool, None)
            # This also tells the file from a saved image, whatever else is in it.
            await layer.make_folder("/etc")
            for step in batch:
                if layer.has_shell or not _is_local_copy(step):
                    break
                _announce(stage, step)
                await self._copy_without_box(step, layer, scratch)
                last = step
            await layer.finish()
        # An engine refuses a layer that has a path twice.
        files = await (await in_thread(lambda: PackedStage(spool.path))).tree("")
        assert files is not None
        with self._spool(scratch) as image:
            layer = Layer(image, None)
            await layer.copy(Copy(destination="/"), [[files]])
            await layer.finish()
        return Start(image=str(image.path)), last

    @contextlib.asynccontextmanager
    async def _box(self, start: Start, scratch: Path, action: Action | None) -> AsyncIterator[StepBox]:
        """Start a box that has the network and the secrets which `action` may use, and no more."""
        spec = self._spec_for(start)
        online, asked = False, set()
        if isinstance(action, Run):
            spec = dataclasses.replace(
                spec, built={"file": None, "env": action.env, "user": None, "workdir": None}
            )
            online, asked = action.network, {each.name for each in action.mounts if each.kind == "secret"}
        elif isinstance(action, Handover):
            # The keeper does it, as for any box that has a user.
            spec = dataclasses.replace(spec, user=action.user, workdir=action.workdir)
        elif action:
            online = any(isinstance(source, Download) for source in action.sources)
        secrets = tuple(secret for secret in self._access.secrets if secret.name in asked)
        access = dataclasses.replace(self._access, secrets=secrets)
        resolved = await access.resolve(on_image=True) if online and access.asked else None
        keeper = LocalKeeper()
        try:
            await keeper.create(CreateRequest([self._provider], spec, resolved))
            if online and keeper.context.egress:
                presets = package_presets(action.script if isinstance(action, Run) else "")
                # Once for all steps, since it takes longer than most of them.
                if presets not in self._registries:
                    self._registries[presets] = await _resolve_registries(presets)
                await keeper.context.egress.grant(self._registries[presets].copy())
            yield StepBox(keeper, scratch)
        finally:
            await uncancelled(keeper.destroy())

    async def _run_step(self, box: StepBox, action: Action, scratch: Path) -> None:
        if isinstance(action, Run):
            await self._run_command(box, action, scratch)
        elif isinstance(action, Copy):
            with box.spool() as spool:
                layer = Layer(spool, box)
                await layer.copy(action, await self._sources(action, box, scratch))
                await layer.finish()

    async def _run_command(self, box: StepBox, run: Run, scratch: Path) -> None:
        env, points = dict(run.args), []
        for mount in run.mounts:
            if mount.variable:
                env[mount.variable] = _placeholder(box, mount)
            if mount.target:
                points.append((mount, MountPoint(box, mount.target)))
                await points[-1][1].mount(*await self._content(box, mount, scratch))
        await box.make_folder(run.workdir)
        user = None if is_root(run.user) else users.for_call(run.user, box.keeper.info)
        result = await box.run(Command(command=run.argv, cwd=run.workdir, env=env, user=user))
        try:
            # A build tool may explain a failure on either stream.
            dataclasses.replace(result, stderr=result.output).check()
        except CommandFailed as error:
            offline = run.network and "egress" not in box.keeper.info.capabilities
            raise CommandFailed(f"{error}\n{_NO_NETWORK}" if offline else str(error), result) from None
        for mount, point in reversed(points):
            if mount.kind == "cache":
                await point.save(self._mount_files[mount.name])
            await point.unmount()

    async def _content(self, box: StepBox, mount: Mount, scratch: Path) -> tuple[Tree, str | None]:
        """Return what a mount shows, and the owner to give it, if any."""
        if mount.kind == "secret":
            return trees.from_text(mount.name, _placeholder(box, mount), mount.mode), mount.owner
        if mount.kind == "cache" and (saved := self._mount_files[mount.name]).exists():
            return await in_thread(lambda: trees.from_box(str(mount.target), saved)), None
        if mount.source is None:
            return trees.empty_folder(mount.mode), mount.owner
        found = await self._trees(mount.source, Copy(destination="/"), box, scratch)
        if len(found) != 1:
            raise InvalidArgument("A mount's source must be one file or folder.")
        return found[0], None

    async def _sources(self, copy: Copy, box: StepBox | None, scratch: Path) -> list[list[Tree]]:
        return [await self._trees(source, copy, box, scratch) for source in copy.sources]

    async def _trees(self, source: Source, copy: Copy, box: StepBox | None, scratch: Path) -> list[Tree]:
        if isinstance(source, InlineFile):
            return [trees.from_text(source.name, source.content, source.mode)]
        if isinstance(source, ContextFiles):
            return await in_thread(lambda: _context_trees(source, unpack=copy.unpack is not False))
        if isinstance(source, StageFiles):
            return await self._stage_trees(source, scratch, recursive=copy.parents is not None)
        assert box is not None
        file = await box.download(source.url)
        return [await in_thread(lambda: _downloaded_tree(source, file, unpack=bool(copy.unpack)))]

    async def _stage_trees(self, source: StageFiles, scratch: Path, *, recursive: bool) -> list[Tree]:
        found = []
        async with self._reader(source.stage, scratch) as reader:
            for path in await wildcards.expand(source.pattern, reader.list_folder, recursive=recursive):
                if (tree := await reader.tree(path)) is None:
                    raise InvalidArgument(f"There is no {f'/{path}'!r} in {source.stage.name}.")
                found.append(tree)
        return found

    @contextlib.asynccontextmanager
    async def _reader(self, stage: Stage, scratch: Path) -> AsyncIterator[StepBox | PackedStage]:
        """Open a stage's files. A stage that has no shell can't be a box on most providers."""
        if _is_only_files(stage):
            with self._spool(scratch) as spool:
                layer = Layer(spool, None)
                for step in stage.steps:
                    await self._copy_without_box(step, layer, scratch)
                await layer.finish()
            yield await in_thread(lambda: PackedStage(spool.path))
            return
        start = await self.build(stage)
        if start.image:
            with self._spool(scratch) as spool:
                exported = await self._provider.export_image(self._spec_for(start), spool)
            if exported:
                yield await in_thread(lambda: PackedStage(spool.path))
                return
        async with self._box(start, scratch, None) as box:
            yield box

    async def _copy_without_box(self, step: Step, layer: Layer, scratch: Path) -> None:
        assert isinstance(step.action, Copy)
        with step.origin.named_in_errors():
            await layer.copy(step.action, await self._sources(step.action, None, scratch))

    def _spool(self, scratch: Path) -> Spool:
        return Spool(scratch, self._spec.limits.get("disk") or DEFAULT_LIMIT)

    def _spec_for(self, start: Start) -> Spec:
        return dataclasses.replace(self._spec, image=start.image, snapshot=start.snapshot)


async def _resolve_registries(presets: Sequence[str]) -> ResolvedAccess:
    """Resolve the presets, without those that this machine's settings leave empty."""
    with contextlib.suppress(Unsupported):
        return await make_access(presets, ()).resolve(on_image=True)
    usable = []
    for preset in presets:
        with contextlib.suppress(Unsupported):
            await make_access(preset, ()).resolve(on_image=True)
            usable.append(preset)
    return await make_access(usable, ()).resolve(on_image=True)


def _next_batch(steps: Sequence[Step], *, from_scratch: bool) -> list[Step]:
    """Take the steps that share one box. A WORKDIR is too small for a snapshot of its own."""
    for count, step in enumerate(steps):
        if from_scratch and not _is_local_copy(step):
            return list(steps[: count or 1])
        if isinstance(step.action, Handover) and count:
            # It happens as its box starts, so no other step can come before it there.
            return list(steps[:count])
        if not from_scratch and (not isinstance(step.action, Copy) or step.action.sources):
            return list(steps[: count + 1])
    return list(steps)


def _is_local_copy(step: Step) -> bool:
    action = step.action
    return isinstance(action, Copy) and not any(isinstance(source, Download) for source in action.sources)


def _is_only_files(stage: Stage) -> bool:
    return stage.image is None and all(map(_is_local_copy, stage.steps))


def _announce(stage: Stage, step: Step) -> None:
    written = [each.key for each in stage.steps if not isinstance(each.action, Handover)]
    if step.key in written:
        _log.info("[%s %d/%d] %s", stage.name, written.index(step.key) + 1, len(written), step.origin.summary)


def _placeholder(box: StepBox, mount: Mount) -> str:
    """Return what stands for a secret in the box. It is empty in a step that has no network to use it on."""
    access = box.keeper.context.access
    return access.env[mount.name] if access else ""


def _context_trees(source: ContextFiles, *, unpack: bool) -> list[Tree]:
    found = []
    for listed in source.trees:
        tree = trees.from_context(listed)
        unpacked = (
            trees.from_archive(tree.path, listed.files[0].open) if unpack and not tree.is_folder else None
        )
        found.append(unpacked or tree)
    return found


def _downloaded_tree(source: Download, file: Path, *, unpack: bool) -> Tree:
    if source.checksum:
        algorithm, _, expected = source.checksum.partition(":")
        with file.open("rb") as opened:
            if (actual := hashlib.file_digest(opened, algorithm).hexdigest()) != expected:
                raise SandlotError(f"The download does not match --checksum. It is {algorithm}:{actual}.")
    name = posixpath.basename(urllib.parse.unquote(urllib.parse.urlsplit(source.url).path)).strip(".")
    unpacked = trees.from_archive(name, lambda: file.open("rb")) if unpack else None
    return unpacked or trees.from_file(name or "download", lambda: file.open("rb"), 0o600)
