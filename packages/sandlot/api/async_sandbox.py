"""`AsyncSandbox`: the one implementation of a box's API. It checks arguments, and calls the keeper."""

import builtins
import dataclasses
import inspect
import os
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from ..audit.recorder import check_level
from ..audit.timeline import Audit
from ..audit.timeline import read as read_audit
from ..base.errors import InvalidArgument
from ..base.loop import in_thread, on_loop
from ..boxes.interface import Command
from ..keeper.interface import CreateRequest, JobHandle, Keeper, SpawnOptions, destroy_all
from ..keeper.local import LocalKeeper
from ..keeper.recipe import make_recipe
from ..model import arguments, users
from ..model.arguments import CommandLike, Seconds, StrPath
from ..model.info import Info
from ..model.results import Chunk, Result
from ..model.spec import Spec, make_spec, unknown, with_identity
from ..model.users import User
from ..network.access import is_on_image, make_access
from ..network.secret import Secret
from ..project.pushes import PushLike, check_sources, make_pushes
from ..project.report import SetupReport
from ..providers import discovery
from ..transfer.changes import Changes
from ..transfer.fetch.report import FetchReport
from ..transfer.report import TransferReport
from ..transfer.transfers import MAX_FILES, MAX_SIZE
from . import cell, listing
from .async_files import AsyncFiles
from .cell import Cell, Display
from .finished_build import FinishedBuild
from .forks import Forks
from .grant import Granted, key_of
from .listing import SandboxRecord
from .network import ANSWER_TIME, RefusalCallback, RefusalWatch, change_policy, watch_refusals
from .process import AsyncProcess, ProcessRecord, check_id, make_record
from .since import earlier_box, fork_point_of, resolve_since
from .snapshot import Snapshot, from_record, look_up

TIMEOUT = 600
MAX_OUTPUT = 2**20
_TERMINAL_SIZE = (24, 80)
_MAX_FORKS = 1000
_Work = Coroutine[Any, Any, None]


class AsyncSandbox:
    """A disposable computer, for async code: `async with await AsyncSandbox.create() as box`.

    It has the calls of `Sandbox`, with the same arguments, results and errors. It works under asyncio
    and trio, and from several event loops at once.
    """

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self.files = AsyncFiles(keeper)

    @classmethod
    async def create(
        cls,
        provider: str | None = None,
        *,
        image: StrPath | None = None,
        build_args: Mapping[str, str] | None = None,
        build_target: str | None = None,
        build_context: StrPath | None = None,
        tools: str | Sequence[str] = (),
        push: PushLike | Sequence[PushLike] | None = None,
        requirements: StrPath | Sequence[StrPath] | None = None,
        packages: Sequence[str] = (),
        setup: CommandLike | None = None,
        rebuild: bool | datetime = False,
        env: Mapping[str, str] | None = None,
        mounts: Mapping[str, StrPath] | None = None,
        user: User | None = None,
        workdir: StrPath | None = None,
        cpus: float | str | None = None,
        memory: int | str | None = None,
        disk: int | str | None = None,
        pids: int | str | None = None,
        approximate_limits: bool = False,
        network: str | Sequence[str] | None = None,
        deny: str | Sequence[str] | None = None,
        secrets: Iterable[Secret] = (),
        snapshot: Snapshot | str | None = None,
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
        keep: bool = False,
        ttl: Seconds | None = None,
        idle_timeout: Seconds | None = None,
        min_isolation: str | None = None,
        audit: str | None = None,
        options: Mapping[str, object] | None = None,
    ) -> Self:
        """Start a box. Use it in an `async with` block, or await `close` when you are done.

        With no arguments it is local, has bash, Python and pip, and has no network. `Sandbox.create`
        describes each argument.
        """
        record = None if snapshot is None else look_up(snapshot)
        providers = discovery.choose(
            record["provider"] if record and provider in (None, "auto") else provider, min_isolation
        )
        spec = make_spec(
            env=env,
            mounts=mounts,
            limits={"cpus": cpus, "memory": memory, "disk": disk, "pids": pids},
            approximate=approximate_limits,
            options=options,
        )
        spec = dataclasses.replace(spec, audit=check_level(audit), min_isolation=min_isolation)
        spec = dataclasses.replace(spec, user=users.check_user(user), workdir=users.check_workdir(workdir))
        if isinstance(image, FinishedBuild):
            spec = image.apply(spec)
        elif image is not None:
            from ..images.source import absolute

            spec = dataclasses.replace(spec, image=absolute(image))
        spec = with_identity(spec, name=name, labels=labels, keep=keep, ttl=ttl, idle_timeout=idle_timeout)
        access = make_access(network, secrets, deny)
        pushes, files = make_pushes(push), None
        check_sources(pushes)
        if requirements is not None:
            from ..project.requirements import read_requirements

            files = await on_loop(in_thread(lambda: read_requirements(requirements, pushes)))
        if tools not in (None, (), []):
            from ..toolchains.find import find_tools
            from ..toolchains.settings import with_tools

            spec = with_tools(spec, await on_loop(in_thread(lambda: find_tools(tools))))
        recipe = make_recipe(packages, setup, access, requirements=files, rebuild=rebuild)
        if clash := [secret.name for secret in access.secrets if secret.name in spec.env]:
            raise InvalidArgument(f"{clash[0]} is in both env and secrets. With env, the box sees the value.")
        if record:
            if providers[0].name != record["provider"]:
                raise InvalidArgument(f"snapshot is of a {record['provider']} box. Leave out provider.")
            spec = dataclasses.replace(spec, snapshot=record["state"])
        if spec.image or record or build_args or build_target or build_context:
            from ..images.build_file import continue_from_snapshot, make_request

            since = arguments.rebuild(rebuild)
            wanted = make_request(
                spec.image, args=build_args, target=build_target, context=build_context, rebuild=since
            )
            if record:
                spec = continue_from_snapshot(spec, wanted)
            elif wanted:
                from ..builder.build import build

                built = await on_loop(build(wanted, providers, spec, access))
                providers, spec = [built.provider], built.spec
                recipe = make_recipe(
                    recipe and recipe.packages,
                    setup,
                    access,
                    requirements=files,
                    before=built.commands,
                    rebuild=since or False,
                )
        keeper = _new_keeper(keep=spec.keep)
        box = cls(keeper)
        # Before the box is made, since the snapshot may be deleted at any time after that.
        baselines = await on_loop(keeper.transfers.state_of(record["id"])) if record and not pushes else None
        pushed_onto = record["id"] if record and pushes else None
        on_image = is_on_image(providers[0].name, spec)
        resolved = await on_loop(access.resolve(on_image=on_image)) if access.asked else None
        try:
            await on_loop(
                keeper.create(CreateRequest(providers, spec, resolved, recipe, pushes, pushed_onto))
            )
            if baselines:
                await on_loop(keeper.transfers.inherit(baselines))
        except BaseException:
            # A cancellation may have come just after the box was made.
            await on_loop(keeper.destroy(), cancellable=False)
            raise
        return box

    @classmethod
    async def attach(cls, id_or_name: str, *, secrets: Iterable[Secret] = ()) -> Self:
        """Open a box by `id_or_name`. A stopped one starts again, and needs its `secrets`."""
        from ..keeper.rpc.client import RemoteKeeper

        given = make_access(None, secrets).secrets
        keeper = RemoteKeeper()
        box = cls(keeper)
        await _run_or_undo(keeper.attach(id_or_name, given), keeper.close)
        return box

    @classmethod
    async def wrap(cls, native: object) -> Self:
        """Use `native`, a sandbox that you made with its provider's SDK. `close` leaves it running."""
        keeper = LocalKeeper()
        box = cls(keeper)
        await _run_or_undo(keeper.wrap(discovery.owner_of(native), native), keeper.close)
        return box

    @classmethod
    async def list(
        cls, *, provider: str | None = None, labels: Mapping[str, str] | None = None
    ) -> builtins.list[SandboxRecord]:
        """List your boxes that have all of `labels`, oldest first. Name a `provider` to ask it too."""
        return await on_loop(listing.find(provider, labels))

    @classmethod
    async def remove(cls, id_or_name: str) -> None:
        """Destroy the box `id_or_name` without attaching, so that a stopped one needs no secrets."""
        from ..keeper.rpc.client import remove

        await on_loop(remove(id_or_name), cancellable=False)

    @property
    def id(self) -> str:
        """The box's unique id, for `attach` and the command line."""
        return self._keeper.id

    @property
    def name(self) -> str | None:
        """The name that the box was created with, if any."""
        return self._keeper.name

    @property
    def labels(self) -> Mapping[str, str]:
        """A copy of the labels that the box was created with."""
        return dict(self._keeper.labels)

    @property
    def workdir(self) -> str:
        """The folder in the box where commands and relative paths start."""
        return self._keeper.workdir

    @property
    def info(self) -> Info:
        """The box's provider, isolation level, network policy and limits."""
        return self._keeper.info

    @property
    def setup(self) -> SetupReport | None:
        """Whether the box's setup ran or came from the cache. See `Sandbox.setup`."""
        return self._keeper.setup

    @property
    def pushed(self) -> builtins.list[TransferReport]:
        """The report of each push that `create` made. See `Sandbox.pushed`."""
        return [*self._keeper.pushed]

    @property
    def closed(self) -> bool:
        """Whether this handle was closed, or the box has ended."""
        return self._keeper.closed

    @property
    def aio(self) -> Self:
        """This handle, so that `box.aio` works on either kind of box."""
        return self

    async def run(
        self,
        command: CommandLike,
        *,
        timeout: Seconds | None = TIMEOUT,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        user: User | None = None,
        stdin: bytes | str | None = None,
        max_output: int | None = MAX_OUTPUT,
        on_output: Callable[[Chunk], object] | None = None,
    ) -> Result:
        """Run a bash script or a list of arguments. A failure or a timeout is a `Result`.

        Cancelling kills the command. `on_output` may be async. `Sandbox.run` describes each argument.
        """
        seconds = arguments.timeout(timeout)
        data = None if stdin is None else arguments.encoded("stdin", stdin)
        arguments.callback("on_output", on_output, "Chunk")
        job = self._job(command, cwd, env, user, max_output, stdin=bool(data), pty=False)
        if on_output is None:
            return await on_loop(job.run(seconds, data))
        process = AsyncProcess(job)
        try:
            await on_loop(job.start(seconds, data))
            while chunk := await process._next():
                await cell.notify(on_output, chunk)
        except BaseException:
            await on_loop(job.abandon(), cancellable=False)
            raise
        assert job.result is not None
        return job.result

    async def spawn(
        self,
        command: CommandLike,
        *,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        user: User | None = None,
        pty: bool | tuple[int, int] = False,
        timeout: Seconds | None = None,
        max_output: int | None = MAX_OUTPUT,
        labels: Mapping[str, str] | None = None,
        grant: Granted | None = None,
        keep: bool = True,
    ) -> AsyncProcess:
        """Start a command, and return at once. Read its output with `async for`. See `Sandbox.spawn`."""
        seconds = arguments.timeout(timeout)
        options = SpawnOptions(arguments.labels(labels), key_of(grant, self.id), arguments.flag("keep", keep))
        job = self._job(command, cwd, env, user, max_output, stdin=True, pty=pty)
        process = AsyncProcess(job)
        await _run_or_undo(job.spawn(seconds, options), job.abandon)
        return process

    async def processes(self, *, children: bool = False) -> builtins.list[ProcessRecord]:
        """List the box's processes, with `children` all of them. See `Sandbox.processes`."""
        found = await on_loop(self._keeper.processes(arguments.flag("children", children)))
        return [make_record(each) for each in found]

    async def process(self, id: str | int, *, tail: int | None = None) -> AsyncProcess:
        """Return the process with that `id`, from its last `tail` lines on. See `Sandbox.process`."""
        lines = None if tail is None else arguments.count("tail", tail)
        return AsyncProcess(await on_loop(self._keeper.process(check_id(id), lines)))

    async def python(
        self,
        code: str,
        *,
        inputs: Mapping[str, object] | None = None,
        outputs: str | Iterable[str] = (),
        timeout: Seconds | None = TIMEOUT,
        max_output: int = MAX_OUTPUT,
        on_output: Callable[[Chunk], object] | None = None,
        on_display: Callable[[Display], object] | None = None,
    ) -> Cell:
        """Run Python code whose variables last between calls. An exception is reported in the `Cell`.

        The callbacks may be async. `Sandbox.python` describes each argument.
        """
        return await cell.run(self._keeper, code, inputs, outputs, timeout, max_output, on_output, on_display)

    def grant(
        self,
        *,
        network: str | Sequence[str] | None = None,
        secrets: Iterable[Secret] = (),
        deny: str | Sequence[str] | None = None,
    ) -> Granted:
        """Allow more `network` and `secrets` for one block: `async with box.grant(...) as env`."""
        return Granted(self._keeper, make_access(network, secrets, deny))

    async def allow(self, network: str | Sequence[str]) -> None:
        """Let the box reach more of the `network` from now on, without a restart. See `Sandbox.allow`."""
        await change_policy(self._keeper, network, allow=True)

    async def disallow(self, network: str | Sequence[str]) -> None:
        """Take back entries of `network` that `allow` added, and close the connections that need them."""
        await change_policy(self._keeper, network, allow=False)

    async def on_refusal(self, callback: RefusalCallback, *, timeout: Seconds = ANSWER_TIME) -> RefusalWatch:
        """Ask `callback` before a connection is refused. It runs in this event loop, and may be async.

        `Sandbox.on_refusal` describes each argument.
        """
        return await watch_refusals(self._keeper, callback, timeout)

    async def expose(self, port: int, *, public: bool = False) -> str:
        """Return a secret loopback URL for the HTTP server on `port`, or a `public` one if hosted."""
        checked = arguments.count("port", port, 1, 65535), arguments.flag("public", public)
        return await on_loop(self._keeper.expose(*checked))

    async def share(self, path: StrPath) -> str:
        """Show the host file or folder `path` in the box, read-only. Returns its path there."""
        source = Path(arguments.path("path", path)).expanduser().resolve()  # noqa: ASYNC240
        return await on_loop(self._keeper.share(source))

    async def push(
        self,
        local: StrPath,
        remote: StrPath = ".",
        *,
        include: str | Iterable[str] = (),
        exclude: str | Iterable[str] = (),
        git: bool = False,
        delete: bool = False,
        prune: bool = False,
        overwrite: bool = False,
        verbatim: bool = False,
        user: User | None = None,
        dry_run: bool = False,
        progress: bool = True,
    ) -> TransferReport:
        """Copy `local`, a file or a folder's contents, to `remote` in the box.

        Ignored files and likely secrets are left out. `Sandbox.push` describes each argument.
        """
        return await self._keeper.transfers.push(
            local,
            remote,
            include=include,
            exclude=exclude,
            git=git,
            delete=delete,
            prune=prune,
            overwrite=overwrite,
            verbatim=verbatim,
            user=self._user(user),
            dry_run=dry_run,
            progress=progress,
        )

    async def pull(
        self,
        remote: StrPath,
        local: StrPath = ".",
        *,
        include: str | Iterable[str] = (),
        exclude: str | Iterable[str] = (),
        overwrite: bool = False,
        verbatim: bool = False,
        user: User | None = None,
        max_size: int | str = MAX_SIZE,
        max_files: int = MAX_FILES,
        dry_run: bool = False,
        progress: bool = True,
    ) -> TransferReport:
        """Copy `remote`, a file or a folder's contents, to `local` on the host.

        A local file that is in the way raises `Conflict`. `Sandbox.pull` describes each argument.
        """
        return await self._keeper.transfers.pull(
            remote,
            local,
            include=include,
            exclude=exclude,
            overwrite=overwrite,
            verbatim=verbatim,
            user=self._user(user),
            max_size=max_size,
            max_files=max_files,
            dry_run=dry_run,
            progress=progress,
        )

    async def diff(
        self,
        remote: StrPath | None = None,
        *,
        since: Snapshot | str | None = None,
        max_size: int | str = MAX_SIZE,
        max_files: int = MAX_FILES,
    ) -> Changes:
        """Return what the box has changed in a pushed folder, to review and apply. See `Sandbox.diff`."""
        transfers = self._keeper.transfers
        if since is None:
            return await transfers.diff(remote, max_size=max_size, max_files=max_files)
        name, state = resolve_since(self._keeper, since)
        earlier = earlier_box(self._keeper, state)
        return await transfers.diff_since(name, earlier, remote, max_size=max_size, max_files=max_files)

    async def fetch(
        self,
        branch: str | None = None,
        *,
        remote: StrPath | None = None,
        ref: str = "HEAD",
        uncommitted: bool = False,
        max_size: int | str = MAX_SIZE,
        max_files: int = MAX_FILES,
        dry_run: bool = False,
    ) -> FetchReport:
        """Bring the box's commits to a new `branch` of the pushed repository. See `Sandbox.fetch`."""
        return await self._keeper.transfers.fetch(
            branch=branch,
            remote=remote,
            ref=ref,
            uncommitted=uncommitted,
            max_size=max_size,
            max_files=max_files,
            dry_run=dry_run,
        )

    async def snapshot(self, *, name: str | None = None) -> Snapshot:
        """Save the box's files, under a unique `name` if you give one. Processes are not saved."""
        saving = self._keeper.snapshot(f"snapshot-{os.urandom(6).hex()}", name)
        return from_record(await on_loop(saving, cancellable=False))

    async def rollback(self, snapshot: Snapshot | str) -> None:
        """End every process, and restore the files of `snapshot`: a `Snapshot`, or its id or name."""
        await on_loop(self._keeper.rollback(look_up(snapshot)), cancellable=False)

    async def fork(
        self,
        n: int,
        *,
        network: str | Sequence[str] | None = None,
        labels: Mapping[str, str] | None = None,
        keep: bool = False,
        ttl: Seconds | None = None,
        fork_point: str | None = None,
    ) -> Forks[Self]:
        """Make `n` copies of this box: `async with await box.fork(3) as forks`. See `Sandbox.fork`."""
        access = None if network is None else make_access(network, ())
        point = None if fork_point is None else fork_point_of(fork_point, self.info.provider)

        def identify(spec: Spec) -> Spec:
            spec = dataclasses.replace(spec, fork_point=point or spec.snapshot)
            return with_identity(spec, name=None, labels=labels, keep=keep, ttl=ttl)

        kept = identify(Spec()).keep
        keepers = [_new_keeper(keep=kept) for _ in range(arguments.count("n", n, 1, _MAX_FORKS))]
        forking = self._keeper.fork(keepers, access, identify)
        await _run_or_undo(forking, lambda: destroy_all(keepers), cancellable=False)
        return Forks([type(self)(keeper) for keeper in keepers], keepers)

    async def audit(self) -> Audit:
        """Return what the box has done, as a timeline of `Event`s. It works after the box has ended."""
        await on_loop(self._keeper.flush_audit())
        return await on_loop(in_thread(lambda: read_audit(self.id)))

    async def extend(self, ttl: Seconds | None, *, sliding: bool = False) -> None:
        """Set the box to end `ttl` from now, or with `sliding` from its last use. None is never."""
        await on_loop(self._keeper.extend(arguments.timeout(ttl, "ttl"), arguments.flag("sliding", sliding)))

    async def stop(self, *, if_unused: bool = False) -> None:
        """Stop a kept box, and keep its files. With `if_unused`, another handle raises `Conflict`."""
        await on_loop(self._keeper.stop(arguments.flag("if_unused", if_unused)), cancellable=False)

    async def close(self) -> None:
        """Destroy the box, unless it is kept or this handle only attached to it. Safe to call twice."""
        await on_loop(self._keeper.close(), cancellable=False)

    async def destroy(self) -> None:
        """End the box's processes and delete its files, even if it is kept. Safe to call twice."""
        await on_loop(self._keeper.destroy(), cancellable=False)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"<AsyncSandbox {self.id}{' (gone)' if self._keeper.closed else ''}>"

    def _user(self, user: object) -> str | None:
        return None if user is None else users.for_call(user, self.info)

    def _job(
        self,
        command: object,
        cwd: object,
        env: object,
        user: object,
        max_output: object,
        *,
        stdin: bool,
        pty: object,
    ) -> JobHandle:
        checked = Command(
            command=arguments.command(command),
            cwd=None if cwd is None else arguments.path("cwd", cwd),
            env=({"TERM": "xterm-256color"} if pty else {}) | arguments.env(env),
            user=self._user(user),
            stdin=stdin,
            pty=arguments.terminal(*pty) if isinstance(pty, tuple) else _TERMINAL_SIZE if pty else None,
        )
        limit = None if max_output is None else arguments.count("max_output", max_output)
        return self._keeper.job(checked, limit)


async def _run_or_undo(work: _Work, undo: Callable[[], _Work], *, cancellable: bool = True) -> None:
    """Run `work` on the I/O thread. If it fails or is cancelled, even just as it ends, run `undo`."""
    try:
        await on_loop(work, cancellable=cancellable)
    except BaseException:
        await on_loop(undo(), cancellable=False)
        raise


def _new_keeper(*, keep: bool) -> Keeper:
    if not keep:
        return LocalKeeper()
    from ..keeper.rpc.client import RemoteKeeper

    return RemoteKeeper()


def rebuilding_once(given: dict[str, Any]) -> dict[str, Any]:
    """Return arguments for many boxes, of which only the first does what `rebuild` asks."""
    return given | {"rebuild": arguments.rebuild(True)} if given.get("rebuild") is True else given


def check_create_arguments(given: Mapping[str, object]) -> None:
    """Refuse a name that `create` does not take, before any box is started."""
    known = inspect.signature(AsyncSandbox.create).parameters
    for name in given.keys() - known:
        raise unknown("argument for Sandbox.create:", name, known)
