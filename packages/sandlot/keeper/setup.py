"""What `create` puts in a new box: pushed files, and a setup that runs once and is cached as a snapshot."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import posixpath
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable
from datetime import datetime

from ..audit.activity import internal
from ..base.errors import SandlotError, Unavailable, Unsupported
from ..base.loop import in_thread, uncancelled
from ..boxes.interface import Command
from ..model.results import CommandFailed, Result
from ..network.access import make_access
from ..network.registries import package_presets
from ..project import notes
from ..project.inputs import left_as_set_up
from ..project.notes import Note
from ..project.report import SetupReport
from ..project.requirements import FOLDER
from ..project.workspace import Workspace
from ..providers import discovery
from ..providers.base import Provider
from ..state import snapshot_records
from ..state.owned_folder import OwnedFolder
from ..state.snapshot_records import Record
from .interface import CreateRequest, Keeper
from .recipe import OWNERS, Recipe, unreachable_snapshots
from .snapshots import SnapshotManager, delete_snapshot

_Start = Callable[[CreateRequest], Awaitable[None]]
_Step = Callable[[], Awaitable[None]]

_TIMEOUT = 1800
_POLL_INTERVAL = 0.1
_MAX_OUTPUT = 1 << 20
_WRITE = 'mkdir -p "$1" && cat > "$2"'
_NO_PROXY = "It had no network, since that takes an image with Python. "
# One for each family of snapshots, so that twenty boxes that are created at once install once.
_locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
_log = logging.getLogger("sandlot")


async def create(
    keeper: Keeper, snapshots: SnapshotManager, request: CreateRequest, start_box: _Start, prepare_user: _Step
) -> None:
    """Start the keeper's box from the recipe's snapshot, which is built if need be, and push its files."""
    # Before the box is made, since the snapshot may be deleted at any time after that.
    baselines = await keeper.transfers.state_of(request.baselines_of) if request.baselines_of else None

    async def inherit() -> None:
        if baselines:
            await keeper.transfers.inherit(baselines)

    async def attempt(provider: Provider) -> list[list[str]]:
        try:
            return await _CachedSetup(keeper, snapshots, request, provider, prepare_user).start(
                start_box, inherit
            )
        except Unavailable as error:
            # A keeper adopts only one box, so it is too late to try another provider.
            if keeper.id and len(request.providers) > 1:
                raise SandlotError(str(error)) from error
            raise

    left: list[list[str]] = []
    if request.recipe:
        left = await discovery.first(request.providers, request.spec, attempt)
    else:
        await start_box(request)
    await inherit()
    for index, push in enumerate(request.pushes):
        keeper.pushed.append(await push.send(keeper.transfers, left[index] if left else None))


@contextlib.asynccontextmanager
async def _alone_on_this_machine(family: str) -> AsyncIterator[None]:
    """Wait for any other process that runs this setup, such as a kept box's keeper, and hold off the next."""
    claim = OwnedFolder.claim(f"running-{family}", parent=OWNERS)
    if claim is None:
        _log.info("Waiting for another process, which runs the same setup.")
        # It may have been suspended, and running a setup twice does no harm.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_TIMEOUT):
                while claim is None:
                    await asyncio.sleep(_POLL_INTERVAL)
                    claim = OwnedFolder.claim(f"running-{family}", parent=OWNERS)
    try:
        yield
    finally:
        if claim:
            claim.remove()


@contextlib.asynccontextmanager
async def _granted(keeper: Keeper, presets: Iterable[str]) -> AsyncIterator[None]:
    """Let the box reach `@pip` during the block, and those of `presets` that this machine can give."""
    async with contextlib.AsyncExitStack() as grants:

        async def grant(preset: str) -> None:
            grants.push_async_callback(keeper.revoke, preset)
            await keeper.grant(preset, make_access(preset, ()))

        # A setup that downloads nothing still works there.
        if not _lacks_proxy(keeper):
            await grant("@pip")
            for preset in (name for name in presets if name != "@pip"):
                with contextlib.suppress(Unsupported):
                    await grant(preset)
        yield


def _lacks_proxy(keeper: Keeper) -> bool:
    """Whether this box has no proxy although its provider's can, as when its image has no Python."""
    return "egress" in discovery.load(keeper.info.provider).capabilities - keeper.info.capabilities


class _CachedSetup:
    """One recipe on one provider: finds its snapshot, or builds it."""

    def __init__(
        self,
        keeper: Keeper,
        snapshots: SnapshotManager,
        request: CreateRequest,
        provider: Provider,
        prepare_user: _Step,
    ) -> None:
        self._prepare_user = prepare_user
        assert request.recipe is not None
        self._keeper, self._snapshots, self._request, self._provider = keeper, snapshots, request, provider
        self._recipe = recipe = request.recipe
        self._requirements = recipe.requirements.sources if recipe.requirements else {}
        self._pushes = request.pushes if recipe.sees_files else ()

    async def start(self, start_box: _Start, inherit: _Step) -> list[list[str]]:
        """Start the box, set up. Returns for each push the paths that the setup has changed."""
        keeper, provider, spec = self._keeper, self._provider, self._request.spec
        family = await in_thread(lambda: self._recipe.family(provider, spec, self._pushes))
        access = self._request.access and self._request.access.with_seed(family)
        while True:
            async with _locks.setdefault(family, asyncio.Lock()), contextlib.AsyncExitStack() as stack:
                found = await in_thread(lambda: self._find(family))
                if isinstance(found, str):
                    await stack.enter_async_context(_alone_on_this_machine(family))
                    found = await in_thread(lambda: self._find(family))
                if isinstance(found, str):
                    await in_thread(lambda: _delete(provider.name, unreachable_snapshots(provider.name)))
                    await start_box(CreateRequest([provider], spec, access))
                    await inherit()
                    note = await self._build(family, found)
                    break
            record, note = found
            try:
                cached = dataclasses.replace(spec, snapshot=record["state"])
                await start_box(CreateRequest([provider], cached, access))
            except (SandlotError, OSError):
                # Another process may just have replaced it.
                if keeper.id or snapshot_records.find(record["id"]):
                    raise
            else:
                keeper.setup = SetupReport(cached=True, snapshot=record["id"])
                break
        assert keeper.setup is not None
        keeper.event("setup", id=keeper.setup.snapshot, cached=keeper.setup.cached)
        _log.info("%s", keeper.setup)
        return [left_as_set_up(inputs) for inputs in note["inputs"][: len(self._pushes)]]

    def _workspace(self) -> Workspace:
        return Workspace(self._pushes, self._request.spec.mounts, self._recipe.text())

    def _is_too_old(self, record: Record) -> bool:
        return datetime.fromisoformat(record["created"]).timestamp() < self._recipe.not_before

    def _find(self, family: str) -> tuple[Record, Note] | str:
        """Return a cached setup that is up to date, or else why there is none. This blocks."""
        if self._request.spec.options.get("pull"):
            return "an image that is pulled again may be another"
        workspace, reasons = self._workspace(), []
        for record, note in notes.of_family(family):
            edited = sorted(note["requirements"].items() ^ self._requirements.items())
            if self._is_too_old(record):
                reasons.append("a rebuild was asked for")
            elif edited:
                reasons.append(f"{edited[0][0]!r} has changed")
            elif change := workspace.find_change(note["inputs"]):
                reasons.append(change)
            else:
                notes.mark_used(record["id"])
                return record, note
        return reasons[0] if reasons else "it was not in the cache"

    async def _build(self, family: str, reason: str) -> Note:
        keeper, name, workspace = self._keeper, self._provider.name, await in_thread(self._workspace)
        self._snapshots.require_support()
        _log.info("Running the setup, because %s.", reason)
        async with workspace.present(keeper):
            # A devcontainer's commands run as its own user. Any other may not exist until the setup has run.
            spec = self._request.spec
            user = (
                spec.user if self._recipe.before and spec.built and spec.built["user"] == spec.user else None
            )
            if user:
                await self._prepare_user()
            output = await _run_recipe(keeper, self._recipe, user, spec.tools)
        # Before the snapshot, or each box would copy every file that the setup made, to change its owner.
        await self._prepare_user()
        snapshot_id, note = (
            notes.new_id(family),
            Note(requirements=self._requirements, inputs=workspace.inputs),
        )

        async def store() -> None:
            pulled = self._request.spec.options.get("pull")
            earlier = await in_thread(lambda: [record for record, _ in notes.of_family(family)])
            await self._snapshots.snapshot(snapshot_id, None, restart=True)
            await in_thread(lambda: notes.save(snapshot_id, self._recipe.project(self._pushes), note))
            replaced = [record["id"] for record in earlier if pulled or self._is_too_old(record)]
            await in_thread(lambda: _delete(name, replaced))
            await in_thread(lambda: _delete(name, notes.superseded(name)))

        await uncancelled(store())
        keeper.setup = SetupReport(cached=False, snapshot=snapshot_id, reason=reason, output=output)
        return note


async def _run_recipe(keeper: Keeper, recipe: Recipe, first_user: str | None, tools: Collection[str]) -> str:
    """Run the recipe's steps, and return what they printed. Those in `before` run as `first_user`."""

    async def run(name: str, command: str | list[str], stdin: bytes | None = None) -> Result:
        user = first_user if name in dict(recipe.before) else None
        job = keeper.job(Command(command=command, stdin=bool(stdin), user=user), _MAX_OUTPUT)
        result = await job.run(_TIMEOUT, stdin)
        try:
            # A build tool may give its error on stdout, and only a warning on stderr.
            dataclasses.replace(result, stderr=result.output).check()
        except CommandFailed as error:
            note = _NO_PROXY if _lacks_proxy(keeper) and keeper.info.network == "none" else ""
            raise CommandFailed(f"{name} failed, so no box was made. {note}{error}", result) from None
        return result

    files = recipe.requirements.texts(keeper.workdir) if recipe.requirements else {}
    for path, text in files.items():
        # With a BOM, pip takes it for UTF-8 in any locale.
        content = text.encode("utf-8-sig", "surrogateescape")
        with internal("write the requirements"):
            await run("requirements", ["sh", "-c", _WRITE, "sh", posixpath.dirname(path), path], content)
    async with _granted(keeper, package_presets(recipe.text(), tools) if recipe.runs_commands else ()):
        results = [await run(name, command) for name, command in recipe.steps()]
    if files:
        with internal("remove the requirements"):
            await run("requirements", ["rm", "-rf", FOLDER])
    return "".join(result.output for result in results)


def _delete(provider: str, snapshot_ids: Iterable[str]) -> None:
    for snapshot_id in snapshot_ids:
        try:
            delete_snapshot(provider, snapshot_id)
        except SandlotError as error:
            _log.warning("The setup %s was not deleted: %s", snapshot_id, error)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_locks.clear)
