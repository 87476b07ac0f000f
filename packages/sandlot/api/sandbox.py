"""`Sandbox`: the blocking API. It has no logic, and only runs the calls of `AsyncSandbox`."""

import builtins
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Self

from ..audit.timeline import Audit
from ..base.errors import InvalidArgument
from ..base.loop import run_sync
from ..model.arguments import CommandLike, Seconds, StrPath
from ..model.info import Info
from ..model.results import Chunk, Result
from ..model.users import User
from ..network.secret import Secret
from ..project.pushes import PushLike
from ..project.report import SetupReport
from ..transfer.changes import Changes
from ..transfer.fetch.report import FetchReport
from ..transfer.report import TransferReport
from ..transfer.transfers import MAX_FILES, MAX_SIZE
from .async_sandbox import MAX_OUTPUT, TIMEOUT, AsyncSandbox
from .cell import Cell, Display
from .files import Files
from .forks import Forks
from .grant import Granted
from .listing import SandboxRecord
from .network import ANSWER_TIME, RefusalCallback, RefusalWatch
from .process import Process, ProcessRecord
from .snapshot import Snapshot


class Sandbox:
    """A disposable computer, called a box. Start one with `Sandbox.create`.

    It works from any thread, also while an event loop runs there. Once the box has ended, calls raise
    `SandboxGone`.

    Example:
        ```python
        with Sandbox.create() as box:
            print(box.run("echo hello").stdout)
        ```
    """

    def __init__(self, aio: AsyncSandbox) -> None:
        if not isinstance(aio, AsyncSandbox):
            raise InvalidArgument("Make a box with Sandbox.create(...), rather than Sandbox(...).")
        self.aio = aio
        """The same box, for async code."""
        self.files = Files(aio.files)
        """Calls that read, write, edit and search the box's files."""

    @classmethod
    def create(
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
        """Start a box. Use it in a `with` block, or call `close` when you are done.

        Args:
            provider: Where it runs, such as `"docker"`. By default `SANDLOT_PROVIDER`, or else `"auto"`.
            image: Such as `"python:3.12-slim"`, or the path of a Dockerfile, a `devcontainer.json` or a
                folder that has one, which is built once. By default, one that has bash, Python and pip.
            build_args: Values for a Dockerfile's `ARG`s.
            build_target: The stage of a Dockerfile to build. By default, the last.
            build_context: The folder that a Dockerfile's `COPY` reads. By default, the file's own.
            tools: This machine's own toolchains to share, read-only and without their credentials: `"cargo"`,
                `"node"`, `"python"`, `"uv"`, `"go"`, `"java"`, `"maven"` or `"gradle"`. `"node@20"` chooses
                among the installed versions.
            push: A folder or file to push before the setup runs, or a list. For options, give a mapping with
                the `local`, `remote`, `include`, `exclude`, `git`, `delete`, `prune` and `overwrite` of
                `push`. `remote` is always a folder.
            requirements: A requirements file for pip, or a list. Of a `pyproject.toml`, its dependencies.
            packages: Packages for pip. They and `requirements` are installed once, and then cached.
            setup: A command to run after that. It can reach package registries, and is cached too.
                It runs again when a manifest, a lock file or any file that it read has changed.
            rebuild: Do not use what is cached. With a `datetime`, only what was cached before then.
            env: Environment variables for every command. The host's are not passed in. In the value of
                PATH, `$PATH` is the box's own.
            mounts: Host files or folders to show read-only, as `{box path: host path}`.
            user: Who commands and file calls act as: a name, a uid or `"user:group"`. By default root. The
                working folder becomes this user's. `setup` runs as root, and may add the user.
            workdir: The working folder, which is made if need be. By default `/workspace`.
            cpus: The number of cores, or `"unlimited"`. For every limit, None is the provider's default.
            memory: Bytes, a size such as `"512MiB"`, or `"unlimited"`.
            disk: How much the box may write, in the same forms as `memory`.
            pids: The maximum number of processes and threads, or `"unlimited"`.
            approximate_limits: Accept a limit that this machine can only approximate. See `info`.
            network: `"none"`, `"public"`, or a list such as `["*.example.com", "10.0.0.0/8:5432", "@pip"]`.
                By default the box reaches only the hosts of its secrets.
            deny: Hosts, wildcards, ranges and ports (`"*:25"`) that it can never reach. This overrides
                `network`, `secrets` and every grant.
            secrets: Keys that the box can send to certain hosts, but cannot read.
            snapshot: Start with the files of this `Snapshot`, or of the one with this id or name.
            name: A unique name, for `attach`.
            labels: Names and values, for `list`.
            keep: Let the box outlive this process, until it is destroyed or its `ttl` runs out.
            ttl: Seconds, or a timedelta, until the box is destroyed.
            idle_timeout: Stop a kept box that has been unused this long. `attach` starts it again.
            min_isolation: The weakest isolation level to accept: `"process"`, `"namespace"`,
                `"container"`, `"gvisor"` or `"vm"`.
            audit: `"processes"` also records every program that starts, and `"off"` records nothing.
            options: The provider's own settings.

        Raises:
            Unavailable: The provider does not work on this machine, and `sandlot doctor` says why. Or one
                of `tools` is not installed.
            Unsupported: The provider can't enforce something that you asked for.
            Conflict: Another box has that name.
            CommandFailed: A step of the build, `requirements`, `packages` or `setup` failed.
        """
        creating = AsyncSandbox.create(
            provider,
            image=image,
            build_args=build_args,
            build_target=build_target,
            build_context=build_context,
            tools=tools,
            push=push,
            requirements=requirements,
            packages=packages,
            rebuild=rebuild,
            setup=setup,
            snapshot=snapshot,
            env=env,
            mounts=mounts,
            user=user,
            workdir=workdir,
            cpus=cpus,
            memory=memory,
            disk=disk,
            pids=pids,
            approximate_limits=approximate_limits,
            network=network,
            deny=deny,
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
        """Open one of your boxes by `id_or_name`, from any process. `close` then leaves it running.

        A kept box that has stopped starts again with its files. Secrets are never stored, so it needs its
        `secrets` again. A running box takes them as new values. An unknown box raises `NotFound`.
        """
        return cls(run_sync(AsyncSandbox.attach(id_or_name, secrets=secrets)))

    @classmethod
    def wrap(cls, native: object) -> Self:
        """Use `native`, a sandbox that you made with its provider's SDK. `close` leaves it running."""
        return cls(run_sync(AsyncSandbox.wrap(native)))

    @classmethod
    def list(
        cls, *, provider: str | None = None, labels: Mapping[str, str] | None = None
    ) -> builtins.list[SandboxRecord]:
        """List your boxes that have all of `labels`, oldest first.

        An engine or a service is asked only if you name it as `provider`.
        """
        return run_sync(AsyncSandbox.list(provider=provider, labels=labels))

    @classmethod
    def remove(cls, id_or_name: str) -> None:
        """Destroy the box `id_or_name` without attaching, so that a stopped one needs no secrets."""
        run_sync(AsyncSandbox.remove(id_or_name))

    @property
    def id(self) -> str:
        """The box's unique id, for `attach` and the command line."""
        return self.aio.id

    @property
    def name(self) -> str | None:
        """The name that the box was created with, if any."""
        return self.aio.name

    @property
    def labels(self) -> Mapping[str, str]:
        """A copy of the labels that the box was created with."""
        return self.aio.labels

    @property
    def workdir(self) -> str:
        """The folder in the box where commands and relative paths start."""
        return self.aio.workdir

    @property
    def info(self) -> Info:
        """The box's provider, isolation level, network policy and limits."""
        return self.aio.info

    @property
    def setup(self) -> SetupReport | None:
        """Whether the box's setup ran or came from the cache. None if `create` had none for this handle."""
        return self.aio.setup

    @property
    def pushed(self) -> builtins.list[TransferReport]:
        """The report of each push that `create` made for this handle, with what it left out."""
        return self.aio.pushed

    @property
    def closed(self) -> bool:
        """Whether this handle was closed, or the box has ended."""
        return self.aio.closed

    def run(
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
        """Run a command, and wait for it. A failure or a timeout is a `Result`, not an exception.

        Each command gets a new shell, so `cd` and `export` do not carry over to the next.

        Args:
            command: A bash script, or a list of arguments.
            timeout: Seconds until the command and its children are killed. None is no limit.
            cwd: The folder to start in. By default `workdir`.
            env: Variables to add to the box's own.
            user: Who it runs as: a name, a uid or `"user:group"`. By default the box's own user.
            stdin: The command's whole input. By default it has none.
            max_output: Bytes to keep of each stream. Of longer output, the start and the end are kept.
                None keeps all: a stream of over 256 MiB then kills the command, and raises `TooLarge`.
            on_output: Called in this thread with every `Chunk` of output, as it arrives.
        """
        if inspect.iscoroutinefunction(on_output):
            raise InvalidArgument("on_output is async. Use a plain function, or await box.aio.run(...).")
        running = self.aio.run(
            command,
            timeout=timeout,
            cwd=cwd,
            env=env,
            user=user,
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
        user: User | None = None,
        pty: bool | tuple[int, int] = False,
        timeout: Seconds | None = None,
        max_output: int | None = MAX_OUTPUT,
        labels: Mapping[str, str] | None = None,
        grant: Granted | None = None,
        keep: bool = True,
    ) -> Process:
        """Start a command in the background, and return its `Process` at once.

        `command`, `cwd`, `env`, `user`, `timeout` and `max_output` are as in `run`. With `pty`, the command
        gets a terminal: 24 by 80, or `(rows, columns)`. It blocks once about 3 MiB of its output are unread,
        until you read them, call `wait` or drop the `Process`.

        `labels` are shown by `processes`. A `grant`, which is what `box.grant` returned for a block that you
        are in, lasts until the process ends. With `keep=False`, the process and its children are killed
        when this handle closes or this program dies.
        """
        spawning = self.aio.spawn(
            command,
            cwd=cwd,
            env=env,
            user=user,
            pty=pty,
            timeout=timeout,
            max_output=max_output,
            labels=labels,
            grant=grant,
            keep=keep,
        )
        return Process(run_sync(spawning))

    def processes(self, *, children: bool = False) -> builtins.list[ProcessRecord]:
        """List the box's running commands, the last 32 spawned ones that have ended, and background jobs.

        With `children`, every other process in the box is listed too.
        """
        return run_sync(self.aio.processes(children=children))

    def process(self, id: str | int, *, tail: int | None = None) -> Process:
        """Return the process with that `id` or PID, whichever handle started it.

        Iterating gives its last 1 MiB of output, or the last `tail` lines, and then the live output. Any
        number of readers may. Ctrl-C and the end of a `with` block leave it running. An unknown id raises
        `ProcessLookupError`. A process that another one in the box started can only be signalled or killed.
        """
        return Process(run_sync(self.aio.process(id, tail=tail)))

    def python(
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
        """Run Python `code` in the box, as in a notebook: variables and imports last between calls.

        An exception, a timeout or a crash is reported in the `Cell`. A `timeout` or Ctrl-C interrupts the
        code and keeps the variables. `max_output` and `on_output` are as in `run`, and `on_display` is called
        with every figure or table, as a `Display`. Calls run one at a time, as the box's own user.

        `inputs` are copied into the box as variables first, and the variables that `outputs` names come back
        in `Cell.outputs`. They may be plain values, NumPy arrays, and pandas' frames and series.
        """
        if inspect.iscoroutinefunction(on_output) or inspect.iscoroutinefunction(on_display):
            raise InvalidArgument("A callback is async. Use a plain function, or await box.aio.python(...).")
        return run_sync(
            self.aio.python(
                code,
                inputs=inputs,
                outputs=outputs,
                timeout=timeout,
                max_output=max_output,
                on_output=on_output,
                on_display=on_display,
            )
        )

    def grant(
        self,
        *,
        network: str | Sequence[str] | None = None,
        secrets: Iterable[Secret] = (),
        deny: str | Sequence[str] | None = None,
    ) -> Granted:
        """Allow more for one block: `with box.grant(network=["@pip"]) as env`.

        `network` and `secrets` are as in `create`. Every process in the box has the access while the block
        lasts, and connections that need it are closed at the end. `env` holds the secrets' placeholders.
        Commands that start in the block get those variables automatically. `deny` adds to the box's deny
        list for as long.
        """
        return self.aio.grant(network=network, secrets=secrets, deny=deny)

    def allow(self, network: str | Sequence[str]) -> None:
        """Let the box reach more from now on, without a restart: `box.allow(["@pip", "example.com"])`.

        `network` is as in `create`. It applies to processes that are running too. A kept box stores it, and
        later forks inherit it. An entry that `deny` rules out raises `InvalidArgument`.
        """
        run_sync(self.aio.allow(network))

    def disallow(self, network: str | Sequence[str]) -> None:
        """Take back entries of `network` that `allow` added, and close the connections that need them."""
        run_sync(self.aio.disallow(network))

    def on_refusal(self, callback: RefusalCallback, *, timeout: Seconds = ANSWER_TIME) -> RefusalWatch:
        """Ask `callback` before a connection is refused, until this handle or the result is closed.

        Args:
            callback: Gets a `Refusal`, and returns True to allow that host for good. Anything else, or an
                exception, refuses it. It runs in a thread of its own, one call at a time, and may be async.
            timeout: How long a connection waits for the answer, before it is refused.
        """
        return run_sync(self.aio.on_refusal(callback, timeout=timeout))

    def expose(self, port: int, *, public: bool = False) -> str:
        """Return a secret URL on this machine's loopback for the HTTP server on the box's `port`.

        With `public`, a hosted provider gives a URL that anyone can reach instead.
        """
        return run_sync(self.aio.expose(port, public=public))

    def share(self, path: StrPath) -> str:
        """Show the host file or folder `path` in the running box, read-only. Returns its path there.

        It uses hard links where it can, so it suits large files that don't change. For a view that follows
        changes, use `mounts`.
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
        prune: bool = False,
        overwrite: bool = False,
        verbatim: bool = False,
        user: User | None = None,
        dry_run: bool = False,
        progress: bool = True,
    ) -> TransferReport:
        """Copy a file, or a folder's contents, into the box. A later push sends only what changed.

        Files that git ignores and likely secrets, such as `.env`, are left out. The report lists them.

        Args:
            local: The file or folder on the host.
            remote: Where it goes in the box.
            include: Patterns, as in `.gitignore`, for files to send that would be left out.
            exclude: Patterns for more files to leave out.
            git: Also send the git history, so that `git status` and `git log` work in the box.
            delete: Make the box match the host: delete files that the host lacks, and undo the box's edits.
            prune: Delete files that you have deleted since the last push, unless the box has changed them.
            overwrite: Replace files that the box changed too.
            verbatim: Send every file as it is, even `.git`, ignored files and likely secrets, over what the
                box has. To `diff`, they are then the box's own changes.
            user: Who writes the files, and so owns them. By default the box's own user.
            dry_run: Report what would be sent, and send nothing.
            progress: Show a progress bar for a long transfer, if stderr is a terminal.

        Raises:
            Conflict: A file changed on both sides. Nothing was sent.
        """
        return run_sync(
            self.aio.push(
                local,
                remote,
                include=include,
                exclude=exclude,
                git=git,
                delete=delete,
                prune=prune,
                overwrite=overwrite,
                verbatim=verbatim,
                user=user,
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
        verbatim: bool = False,
        user: User | None = None,
        max_size: int | str = MAX_SIZE,
        max_files: int = MAX_FILES,
        dry_run: bool = False,
        progress: bool = True,
    ) -> TransferReport:
        """Copy a file, or a folder's contents, out of the box. The report's `undo` takes it back.

        Args:
            remote: The file or folder in the box.
            local: Where it goes on the host. Nothing is written outside it.
            include: Patterns for files that are otherwise held back because tools run them unprompted.
            exclude: Patterns, as in `.gitignore`, for files to leave out.
            overwrite: Replace local files even if they have changed since a pull wrote them.
            verbatim: Also write `.git` and what tools run unprompted, and replace local files. A symlink that
                leads outside `local` is still refused.
            user: Who reads the files in the box. By default the box's own user.
            max_size: The maximum total size, in bytes or as text such as `"1GiB"`.
            max_files: The maximum number of files.
            dry_run: Report what would be written, and write nothing.
            progress: Show a progress bar for a long transfer, if stderr is a terminal.

        Raises:
            Conflict: A local file is in the way. Nothing was written.
            TooLarge: There is more than `max_size` or `max_files`.
        """
        return run_sync(
            self.aio.pull(
                remote,
                local,
                include=include,
                exclude=exclude,
                overwrite=overwrite,
                verbatim=verbatim,
                user=user,
                max_size=max_size,
                max_files=max_files,
                dry_run=dry_run,
                progress=progress,
            )
        )

    def diff(
        self,
        remote: StrPath | None = None,
        *,
        since: Snapshot | str | None = None,
        max_size: int | str = MAX_SIZE,
        max_files: int = MAX_FILES,
    ) -> Changes:
        """Return what the box has changed in a pushed folder. Review it, then call its `apply`.

        `remote` is the folder, and may be left out if only one was pushed. The changes are copied to the
        host, so they outlive the box. More than `max_size` or `max_files` raises `TooLarge`.

        With `since`, the box is compared with that snapshot, or with "fork", the moment when this fork was
        made. Nothing need have been pushed. Those changes go into another box, with `apply(to=box)`.
        """
        return run_sync(self.aio.diff(remote, since=since, max_size=max_size, max_files=max_files))

    def fetch(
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
        """Bring the box's commits to a new branch of a repository that was pushed with `git=True`.

        The commits are checked as untrusted. Your files, index, other refs and config stay as they are.

        Args:
            branch: The branch to make. One that a fetch from this box made may be fast-forwarded.
            remote: The pushed folder, or a submodule in it. Leave it out if only one has a history.
            ref: The branch, tag or commit in the box.
            uncommitted: Add what the box has not committed, as one last commit. The box is not changed.
            max_size: The most bytes that the new objects, or a checkout of them, may take.
            max_files: The most new objects, and changed paths.
            dry_run: Only report what would be fetched. This needs no `branch`.

        Raises:
            Conflict: The branch exists, or the box has no new commits. Nothing was written.
            TooLarge: The commits are over a limit. Nothing was written.
        """
        fetching = self.aio.fetch(
            branch,
            remote=remote,
            ref=ref,
            uncommitted=uncommitted,
            max_size=max_size,
            max_files=max_files,
            dry_run=dry_run,
        )
        return run_sync(fetching)

    def snapshot(self, *, name: str | None = None) -> Snapshot:
        """Save the box's files as they are now. Processes go on running, and are not saved.

        The snapshot lasts until you delete it. Its `name`, if it has one, must be unique.
        """
        return run_sync(self.aio.snapshot(name=name))

    def rollback(self, snapshot: Snapshot | str) -> None:
        """End every process, and restore the files of `snapshot`: a `Snapshot`, or its id or name."""
        run_sync(self.aio.rollback(snapshot))

    def fork(
        self,
        n: int,
        *,
        network: str | Sequence[str] | None = None,
        labels: Mapping[str, str] | None = None,
        keep: bool = False,
        ttl: Seconds | None = None,
        fork_point: str | None = None,
    ) -> Forks[Self]:
        """Make `n` copies of this box, with its files and settings: `with box.fork(3) as forks`.

        Processes are not copied. The copies outlive this box, and `diff` works in each. `network` may narrow
        this box's policy. `labels`, `keep` and `ttl` are as in `create`, and are not inherited.

        `fork_point` is the id of a fork that the copies take over from. In them, `since="fork"` then means
        the moment when that one was made.
        """
        forks = run_sync(
            self.aio.fork(n, network=network, labels=labels, keep=keep, ttl=ttl, fork_point=fork_point)
        )
        return Forks([type(self)(fork) for fork in forks], forks._keepers)

    def audit(self) -> Audit:
        """Return what the box has done, as a timeline of `Event`s. It works after the box has ended."""
        return run_sync(self.aio.audit())

    def extend(self, ttl: Seconds | None, *, sliding: bool = False) -> None:
        """Set the box to be destroyed `ttl` seconds from now, or never if that is None.

        With `sliding`, a kept box ends `ttl` after its last use instead, and never while a handle is open.
        """
        run_sync(self.aio.extend(ttl, sliding=sliding))

    def stop(self, *, if_unused: bool = False) -> None:
        """Stop a kept box: its processes end, and its files stay. `attach` starts it again.

        With `if_unused`, this raises `Conflict` if another handle is open.
        """
        run_sync(self.aio.stop(if_unused=if_unused))

    def close(self) -> None:
        """Destroy the box, unless it is kept or this handle only attached to it. Safe to call twice."""
        run_sync(self.aio.close())

    def destroy(self) -> None:
        """End the box's processes and delete its files, even if it is kept. Safe to call twice."""
        run_sync(self.aio.destroy())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return repr(self.aio).replace("AsyncSandbox", "Sandbox")
