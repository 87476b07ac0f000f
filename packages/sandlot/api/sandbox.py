"""The blocking face of `AsyncSandbox`."""

import builtins
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self

from ..audit.event import Audit
from ..base.errors import InvalidArgument
from ..base.loop import run_sync
from ..model.arguments import CommandLike, Seconds, StrPath
from ..model.info import Info
from ..model.results import Chunk, Result
from ..network.secret import Secret
from ..transfer.changes import Changes
from ..transfer.report import TransferReport
from ..transfer.transfers import MAX_FILES, MAX_SIZE
from .async_sandbox import MAX_OUTPUT, TIMEOUT, AsyncSandbox
from .cell import Cell, Display
from .files import Files
from .forks import Forks
from .grant import Granted
from .listing import SandboxRecord
from .process import Process
from .snapshot import Snapshot


class Sandbox:
    """A disposable computer: `with Sandbox.create() as box`.

    It may be used from any thread, also while an event loop is running there.
    """

    def __init__(self, aio: AsyncSandbox) -> None:
        if not isinstance(aio, AsyncSandbox):
            raise InvalidArgument("Make a box with Sandbox.create(...), rather than Sandbox(...).")
        self.aio = aio
        """The same box, for async code."""
        self.files = Files(aio.files)

    @classmethod
    def create(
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
        """Start a box.

        Args:
            provider: A provider's name. By default `SANDLOT_PROVIDER`, or else `"auto"`.
            image: Such as `"python:3.12-slim"`. By default, one that has bash, Python and pip.
            packages: Packages for pip. They are installed once, and kept as a snapshot for next time.
            setup: A command that is run after that, with package access, and kept in the same way.
            env: Variables for every command. None of the host's go in.
            mounts: `{box path: host path}`, read-only.
            cpus: Cores, or `"unlimited"`. None, here and below, is the provider's default.
            memory: Bytes, a size such as `"512MiB"`, or `"unlimited"`.
            disk: The same, for what the box writes.
            pids: The most processes and threads at once, or `"unlimited"`.
            approximate_limits: Accept a limit that can only be approximated here, where the default
                is to raise `Unsupported`. `box.info` says how each is held.
            network: `"none"`, `"public"`, or a list such as `["*.example.com", "127.0.0.1:8000", "@pip"]`.
                By default the box reaches only its secrets' hosts.
            secrets: Values that the box may send to certain hosts, but never see.
            snapshot: Start with the files of a `Snapshot`, or of the one with this id or name.
            name: What `attach` may call it. If another box has that name, this raises `Conflict`.
            labels: What `list` may find it by.
            keep: Let it outlive this process, until it is destroyed or its `ttl` runs out.
            ttl: Seconds, or a timedelta, from its creation until it is destroyed.
            idle_timeout: Stop a kept box that has had no open handle and no work for this long. It keeps
                its files, and `attach` starts it again.
            min_isolation: `"process"`, `"namespace"`, `"container"`, `"gvisor"` or `"vm"`. `"auto"` passes
                over weaker providers, and a weaker one that is named is refused.
            audit: `"processes"` also records every program that is started, and `"off"` nothing.
            options: The provider's own settings.
        """
        creating = AsyncSandbox.create(
            provider,
            image=image,
            packages=packages,
            setup=setup,
            snapshot=snapshot,
            env=env,
            mounts=mounts,
            cpus=cpus,
            memory=memory,
            disk=disk,
            pids=pids,
            approximate_limits=approximate_limits,
            network=network,
            secrets=secrets,
            name=name,
            labels=labels,
            keep=keep,
            ttl=ttl,
            idle_timeout=idle_timeout,
            min_isolation=min_isolation,
            audit=audit,
            options=options,
        )
        return cls(run_sync(creating))

    @classmethod
    def attach(cls, id_or_name: str, *, secrets: Iterable[Secret] = ()) -> Self:
        """A handle on one of this user's boxes, from any process. Closing it only detaches.

        A kept box that has stopped, as after a reboot, is started again with its files. That takes its
        `secrets`, which are never stored. A running box takes their values in place of the old ones.
        """
        return cls(run_sync(AsyncSandbox.attach(id_or_name, secrets=secrets)))

    @classmethod
    def wrap(cls, native: object) -> Self:
        """Use a sandbox that you made with its provider's own SDK. `close` leaves it running."""
        return cls(run_sync(AsyncSandbox.wrap(native)))

    @classmethod
    def list(
        cls, *, provider: str | None = None, labels: Mapping[str, str] | None = None
    ) -> builtins.list[SandboxRecord]:
        """This user's boxes that have all of `labels`, oldest first."""
        return run_sync(AsyncSandbox.list(provider=provider, labels=labels))

    @classmethod
    def remove(cls, id_or_name: str) -> None:
        """Destroy a box without attaching, so that a stopped one needs no secrets."""
        run_sync(AsyncSandbox.remove(id_or_name))

    @property
    def id(self) -> str:
        return self.aio.id

    @property
    def name(self) -> str | None:
        return self.aio.name

    @property
    def labels(self) -> Mapping[str, str]:
        return self.aio.labels

    @property
    def workdir(self) -> str:
        """Where commands start, and relative paths too."""
        return self.aio.workdir

    @property
    def info(self) -> Info:
        """The provider, the isolation, and how each limit is enforced."""
        return self.aio.info

    @property
    def closed(self) -> bool:
        """Whether this handle is of no more use: it was closed, or the box has ended."""
        return self.aio.closed

    def run(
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
        """Run a command to its end. A failure or a timeout is a `Result`, not an exception.

        Args:
            command: A script for bash, or a list of arguments.
            timeout: Seconds until the command and all that it started are killed. None is for ever.
            cwd: Where it starts. By default `workdir`.
            env: Added to the box's variables.
            stdin: Its whole input. By default it has none.
            max_output: The most bytes kept of each stream. Past that, the head and the tail are kept.
            on_output: Called in this thread with every `Chunk`, however much there is.
        """
        if inspect.iscoroutinefunction(on_output):
            raise InvalidArgument("on_output is async. Use a plain function, or await box.aio.run(...).")
        running = self.aio.run(
            command,
            timeout=timeout,
            cwd=cwd,
            env=env,
            stdin=stdin,
            max_output=max_output,
            on_output=on_output,
        )
        return run_sync(running)

    def spawn(
        self,
        command: CommandLike,
        *,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        pty: bool | tuple[int, int] = False,
        timeout: Seconds | None = None,
        max_output: int = MAX_OUTPUT,
    ) -> Process:
        """Start a command, and return at once. With `pty` it gets a terminal: 24 by 80, or `(rows, columns)`.

        A process is held up once a few MiB of its output are neither read nor waited for.
        """
        return Process(
            run_sync(
                self.aio.spawn(command, cwd=cwd, env=env, pty=pty, timeout=timeout, max_output=max_output)
            )
        )

    def python(
        self,
        code: str,
        *,
        timeout: Seconds | None = TIMEOUT,
        max_output: int = MAX_OUTPUT,
        on_output: Callable[[Chunk], object] | None = None,
        on_display: Callable[[Display], object] | None = None,
    ) -> Cell:
        """Run Python code in the box. Variables and imports last between calls, and calls take turns.

        An exception, a timeout and a crash are each a `Cell`. A timeout or Ctrl-C interrupts the code and
        keeps the state. `on_output` gets every `Chunk`, and `on_display` every `Display`, as they come.
        """
        if inspect.iscoroutinefunction(on_output) or inspect.iscoroutinefunction(on_display):
            raise InvalidArgument("A callback is async. Use a plain function, or await box.aio.python(...).")
        return run_sync(
            self.aio.python(
                code, timeout=timeout, max_output=max_output, on_output=on_output, on_display=on_display
            )
        )

    def grant(self, *, network: str | Sequence[str] | None = None, secrets: Iterable[Secret] = ()) -> Granted:
        """Widen the policy for a block: `with box.grant(network=["@pip"]) as env`.

        Commands that start in the block get `env`, which has the placeholders, by themselves. All that
        runs in the box has the wider access meanwhile. At the end, connections that need it are cut.
        """
        return self.aio.grant(network=network, secrets=secrets)

    def expose(self, port: int, *, public: bool = False) -> str:
        """A secret URL on this machine's loopback for the web server on that port of the box."""
        return run_sync(self.aio.expose(port, public=public))

    def share(self, path: StrPath) -> str:
        """Show a host file or folder in the running box, read-only, and return its path there.

        It is for large things that don't change, such as a program: nothing is copied, where hard
        links are possible. For a view that follows changes, use `mounts`.
        """
        return run_sync(self.aio.share(path))

    def push(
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
        """Copy a file, or a folder's contents, into the box. Only what has changed is sent.

        Ignored files and likely secrets stay behind, and the report says which. See docs/transfer.md.
        """
        return run_sync(
            self.aio.push(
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
        )

    def pull(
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
        """Copy a file, or a folder's contents, out of the box. Nothing outside `local` is touched."""
        return run_sync(
            self.aio.pull(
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
        )

    def diff(
        self, remote: StrPath | None = None, *, max_size: int | str = MAX_SIZE, max_files: int = MAX_FILES
    ) -> Changes:
        """What has changed in a pushed folder since the push. Review it, then call its `apply`."""
        return run_sync(self.aio.diff(remote, max_size=max_size, max_files=max_files))

    def snapshot(self, *, name: str | None = None) -> Snapshot:
        """Save the box's files as they are at one moment. Its processes go on, and are not saved."""
        return run_sync(self.aio.snapshot(name=name))

    def rollback(self, snapshot: Snapshot | str) -> None:
        """End every process, and put the files back as they are in `snapshot`."""
        run_sync(self.aio.rollback(snapshot))

    def fork(
        self,
        n: int,
        *,
        network: str | Sequence[str] | None = None,
        labels: Mapping[str, str] | None = None,
        keep: bool = False,
        ttl: Seconds | None = None,
    ) -> Forks[Self]:
        """`n` new boxes with this one's files, settings and diff baselines: `with box.fork(3) as forks`.

        They outlive this box. `network` may narrow the policy that it was created with. They have no name,
        and `labels`, `keep` and `ttl` are as in `create`, whatever this box has.
        """
        forks = run_sync(self.aio.fork(n, network=network, labels=labels, keep=keep, ttl=ttl))
        return Forks([type(self)(fork) for fork in forks], forks._keepers)

    def audit(self) -> Audit:
        """What the box has done, as one timeline of `Event`s. It also works once the box has ended."""
        return run_sync(self.aio.audit())

    def extend(self, ttl: Seconds | None, *, sliding: bool = False) -> None:
        """Have the box end `ttl` from now, in place of its present end. None is never.

        With `sliding`, a kept box ends `ttl` after its last use instead, and never while a handle is open.
        """
        run_sync(self.aio.extend(ttl, sliding=sliding))

    def stop(self, *, if_unused: bool = False) -> None:
        """End a kept box's processes and handles, and keep its files. `attach` starts it again.

        With `if_unused`, this raises `Conflict` instead if another handle is open.
        """
        run_sync(self.aio.stop(if_unused=if_unused))

    def close(self) -> None:
        """Be done with this handle, which ends an unkept box that it created. It may be called twice."""
        run_sync(self.aio.close())

    def destroy(self) -> None:
        """End the box's processes, and delete its files. It may be called twice."""
        run_sync(self.aio.destroy())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return repr(self.aio).replace("AsyncSandbox", "Sandbox")
