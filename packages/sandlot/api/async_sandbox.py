"""The handle on a box. `Sandbox` is a facade over this."""

import builtins
import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

from ..audit.event import Audit
from ..audit.recorder import check_level
from ..audit.report.timeline import read as read_audit
from ..base.errors import InvalidArgument
from ..base.loop import in_thread, on_loop
from ..boxes.interface import Command
from ..keeper import create_request
from ..keeper import setup as _setup
from ..keeper.interface import JobHandle, Keeper
from ..keeper.local import destroy_all
from ..model import arguments as _arguments
from ..model.arguments import CommandLike, Seconds, StrPath
from ..model.info import Info
from ..model.results import Chunk, Result
from ..model.spec import Spec, make_spec, unknown, with_identity
from ..network.access import make_access
from ..network.secret import Secret
from ..providers import discovery
from ..transfer.changes import Changes
from ..transfer.report import TransferReport
from ..transfer.transfers import MAX_FILES, MAX_SIZE
from . import cell, listing
from .async_files import AsyncFiles
from .cell import Cell, Display
from .forks import Forks
from .grant import Granted
from .listing import SandboxRecord
from .process import AsyncProcess
from .snapshot import Snapshot, from_record, look_up

TIMEOUT = 600
MAX_OUTPUT = 2**20
_TERMINAL_SIZE = (24, 80)
_MOST_FORKS = 1000


class AsyncSandbox:
    """A disposable computer: `async with await AsyncSandbox.create() as box`.

    It may be used from any event loop, and from several at once.
    """

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self.files = AsyncFiles(keeper)

    @classmethod
    async def create(
        cls,
        provider: str | None = None,
        *,
        image: str | None = None,
        packages: Sequence[str] = (),
        setup: CommandLike | None = None,
        env: Mapping[str, str] | None = None,
        mounts: Mapping[str, StrPath] | None = None,
        cpus: float | str | None = None,
        memory: int | str | None = None,
        disk: int | str | None = None,
        pids: int | str | None = None,
        approximate_limits: bool = False,
        network: str | Sequence[str] | None = None,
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
        """Start a box. See `Sandbox.create`."""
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
        if image is not None:
            from ..images.source import absolute

            spec = dataclasses.replace(spec, image=absolute(image))
        spec = with_identity(spec, name=name, labels=labels, keep=keep, ttl=ttl, idle_timeout=idle_timeout)
        access = make_access(network, secrets)
        recipe = _setup.make_recipe(packages, setup, access)
        if clash := [secret.name for secret in access.secrets if secret.name in spec.env]:
            raise InvalidArgument(f"{clash[0]} is in both env and secrets. With env, the box sees the value.")
        if record:
            if providers[0].name != record["provider"]:
                raise InvalidArgument(f"snapshot is of a {record['provider']} box. Leave out provider.")
            spec = dataclasses.replace(spec, snapshot=record["state"])
        box = cls(keeper := create_request.new_keeper(keep=spec.keep))
        # Before the box is made, since the snapshot may be deleted at any time after that.
        baselines = await on_loop(keeper.transfers.state_of(record["id"])) if record else None
        try:
            await on_loop(
                create_request.fulfil(keeper, create_request.Order(providers, spec, access, recipe=recipe))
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
        """A handle on a box that is there already. See `Sandbox.attach`."""
        from ..keeper.rpc import daemon

        given = make_access(None, secrets).secrets
        box = cls(keeper := create_request.new_keeper(keep=True))
        try:
            await on_loop(daemon.attach(keeper, id_or_name, given))
        except BaseException:
            await on_loop(keeper.close(), cancellable=False)
            raise
        return box

    @classmethod
    async def wrap(cls, native: object) -> Self:
        """Use a sandbox that you made with its provider's own SDK. See `Sandbox.wrap`."""
        box = cls(keeper := create_request.new_keeper(keep=False))
        try:
            await on_loop(create_request.wrap(keeper, discovery.owner_of(native), native))
        except BaseException:
            await on_loop(keeper.close(), cancellable=False)
            raise
        return box

    @classmethod
    async def list(
        cls, *, provider: str | None = None, labels: Mapping[str, str] | None = None
    ) -> builtins.list[SandboxRecord]:
        """This user's boxes that have all of `labels`, oldest first."""
        return await on_loop(listing.find(provider, labels))

    @classmethod
    async def remove(cls, id_or_name: str) -> None:
        """Destroy a box without attaching, so that a stopped one needs no secrets."""
        from ..keeper.rpc.client import remove

        await on_loop(remove(id_or_name), cancellable=False)

    @property
    def id(self) -> str:
        return self._keeper.id

    @property
    def name(self) -> str | None:
        return self._keeper.name

    @property
    def labels(self) -> Mapping[str, str]:
        return dict(self._keeper.labels)

    @property
    def workdir(self) -> str:
        """Where commands start, and relative paths too."""
        return self._keeper.workdir

    @property
    def info(self) -> Info:
        """The provider, the isolation, and how each limit is enforced."""
        return self._keeper.info

    @property
    def closed(self) -> bool:
        """Whether this handle is of no more use: it was closed, or the box has ended."""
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
        stdin: bytes | str | None = None,
        max_output: int = MAX_OUTPUT,
        on_output: Callable[[Chunk], object] | None = None,
    ) -> Result:
        """Run a command to its end. See `Sandbox.run`. Here `on_output` may also be async."""
        seconds = _arguments.timeout(timeout)
        data = None if stdin is None else _arguments.encoded("stdin", stdin)
        if on_output is not None and not callable(on_output):
            raise InvalidArgument(f"on_output must be a function that takes a Chunk, not {on_output!r:.80}.")
        job = self._job(command, cwd, env, max_output, stdin=bool(data), pty=False)
        if on_output is None:
            return await on_loop(job.run(seconds, data))
        process = AsyncProcess(job)
        try:
            await on_loop(job.start(seconds, data))
            while chunk := await process._next():
                if inspect.isawaitable(handled := on_output(chunk)):
                    await handled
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
        pty: bool | tuple[int, int] = False,
        timeout: Seconds | None = None,
        max_output: int = MAX_OUTPUT,
    ) -> AsyncProcess:
        """Start a command, and return at once. See `Sandbox.spawn`."""
        seconds = _arguments.timeout(timeout)
        job = self._job(command, cwd, env, max_output, stdin=True, pty=pty)
        try:
            await on_loop(job.start(seconds, None))
        except BaseException:
            await on_loop(job.abandon(), cancellable=False)
            raise
        return AsyncProcess(job)

    async def python(
        self,
        code: str,
        *,
        timeout: Seconds | None = TIMEOUT,
        max_output: int = MAX_OUTPUT,
        on_output: Callable[[Chunk], object] | None = None,
        on_display: Callable[[Display], object] | None = None,
    ) -> Cell:
        """Run Python code, whose state lasts. See `Sandbox.python`. Here the callbacks may also be async."""
        return await cell.run(
            self._keeper.interpreter,
            code,
            timeout=timeout,
            max_output=max_output,
            on_output=on_output,
            on_display=on_display,
        )

    def grant(self, *, network: str | Sequence[str] | None = None, secrets: Iterable[Secret] = ()) -> Granted:
        """Widen the policy for a block: `async with box.grant(...) as env`. See `Sandbox.grant`."""
        return Granted(self._keeper, make_access(network, secrets))

    async def expose(self, port: int, *, public: bool = False) -> str:
        """A URL on the host for a server in the box. See `Sandbox.expose`."""
        checked = _arguments.count("port", port, 1, 65535), _arguments.flag("public", public)
        return await on_loop(self._keeper.expose(*checked))

    async def share(self, path: StrPath) -> str:
        """Show a host file or folder in the running box, read-only. See `Sandbox.share`."""
        source = Path(_arguments.path("path", path)).expanduser().resolve()  # noqa: ASYNC240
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
        overwrite: bool = False,
        dry_run: bool = False,
        progress: bool = True,
    ) -> TransferReport:
        """Copy a file, or a folder's contents, into the box. See `Sandbox.push`."""
        return await self._keeper.transfers.push(
            local,
            remote,
            include=include,
            exclude=exclude,
            git=git,
            delete=delete,
            overwrite=overwrite,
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
        max_size: int | str = MAX_SIZE,
        max_files: int = MAX_FILES,
        dry_run: bool = False,
        progress: bool = True,
    ) -> TransferReport:
        """Copy a file, or a folder's contents, out of the box. See `Sandbox.pull`."""
        return await self._keeper.transfers.pull(
            remote,
            local,
            include=include,
            exclude=exclude,
            overwrite=overwrite,
            max_size=max_size,
            max_files=max_files,
            dry_run=dry_run,
            progress=progress,
        )

    async def diff(
        self, remote: StrPath | None = None, *, max_size: int | str = MAX_SIZE, max_files: int = MAX_FILES
    ) -> Changes:
        """What has changed in a pushed folder since the push."""
        return await self._keeper.transfers.diff(remote, max_size=max_size, max_files=max_files)

    async def snapshot(self, *, name: str | None = None) -> Snapshot:
        """Save the box's files. See `Sandbox.snapshot`."""
        saving = self._keeper.snapshot(f"snapshot-{os.urandom(6).hex()}", name)
        return from_record(await on_loop(saving, cancellable=False))

    async def rollback(self, snapshot: Snapshot | str) -> None:
        """End every process, and put the files back as they are in `snapshot`."""
        await on_loop(self._keeper.rollback(look_up(snapshot)), cancellable=False)

    async def fork(
        self,
        n: int,
        *,
        network: str | Sequence[str] | None = None,
        labels: Mapping[str, str] | None = None,
        keep: bool = False,
        ttl: Seconds | None = None,
    ) -> Forks[Self]:
        """`n` new boxes with this one's files. See `Sandbox.fork`."""
        access = None if network is None else make_access(network, ())
        terms = functools.partial(with_identity, name=None, labels=labels, keep=keep, ttl=ttl)
        kept = terms(Spec()).keep
        keepers = [
            create_request.new_keeper(keep=kept) for _ in range(_arguments.count("n", n, 1, _MOST_FORKS))
        ]
        try:
            await on_loop(create_request.fork(self._keeper, keepers, access, terms), cancellable=False)
        except BaseException:
            await on_loop(destroy_all(keepers), cancellable=False)
            raise
        return Forks([type(self)(keeper) for keeper in keepers], keepers)

    async def audit(self) -> Audit:
        """What the box has done, as one timeline. See `Sandbox.audit`."""
        await on_loop(self._keeper.settle())
        return await on_loop(in_thread(lambda: read_audit(self.id)))

    async def extend(self, ttl: Seconds | None, *, sliding: bool = False) -> None:
        """Have the box end `ttl` from now. See `Sandbox.extend`."""
        await on_loop(
            self._keeper.extend(_arguments.timeout(ttl, "ttl"), _arguments.flag("sliding", sliding))
        )

    async def stop(self, *, if_unused: bool = False) -> None:
        """End a kept box's processes, and keep its files. See `Sandbox.stop`."""
        await on_loop(self._keeper.stop(_arguments.flag("if_unused", if_unused)), cancellable=False)

    async def close(self) -> None:
        """Be done with this handle, which ends an unkept box that it created. It may be called twice."""
        await on_loop(self._keeper.close(), cancellable=False)

    async def destroy(self) -> None:
        """End the box's processes, and delete its files. It may be called twice."""
        await on_loop(self._keeper.destroy(), cancellable=False)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"<AsyncSandbox {self.id}{' (gone)' if self._keeper.closed else ''}>"

    def _job(
        self, command: object, cwd: object, env: object, most: object, *, stdin: bool, pty: object
    ) -> JobHandle:
        checked = Command(
            command=_arguments.command(command),
            cwd=None if cwd is None else _arguments.path("cwd", cwd),
            env=({"TERM": "xterm-256color"} if pty else {}) | _arguments.env(env),
            stdin=stdin,
            pty=_arguments.terminal(*pty) if isinstance(pty, tuple) else _TERMINAL_SIZE if pty else None,
        )
        return self._keeper.job(checked, _arguments.count("max_output", most))


def check_create_arguments(arguments: Mapping[str, object]) -> None:
    known = inspect.signature(AsyncSandbox.create).parameters
    for name in arguments.keys() - known:
        raise unknown("argument for Sandbox.create:", name, known)
