"""`SandlotEnvironment`: one box behind Inspect's interface, and the hooks that start and end samples."""

import contextlib
import errno
import logging
import math
import os
import shlex
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Literal, overload

import anyio
from inspect_ai.solver._task_state import sample_state
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from inspect_ai.util import concurrency as limit_concurrency
from inspect_ai.util._subprocess import default_max_subprocesses, max_subprocesses_context_var

from sandlot import (
    AsyncSandbox,
    InvalidArgument,
    InvalidCwd,
    ProviderError,
    Result,
    SandboxGone,
    SandlotError,
    Unsupported,
)

from . import _kept
from ._config import SandlotConfig
from ._plan import CONFIG_FILES, Planner
from ._sample import Sample

_LOCAL_PROVIDERS = ("bubblewrap", "docker", "gvisor", "kata", "podman", "qemu", "subprocess")
logger = logging.getLogger("sandlot.inspect")


class _Run:
    """What the samples of one config share, from `task_init` to `task_cleanup`."""

    def __init__(self, config: SandboxEnvironmentConfigType | None) -> None:
        self.planner = Planner(config)
        self.samples: list[Sample] = []


# Inspect carries what `task_init` sets here to that config's samples, and to its `task_cleanup`.
_run: ContextVar[_Run] = ContextVar("sandlot_run")


@sandboxenv(name="sandlot")
class SandlotEnvironment(SandboxEnvironment):
    """A box as an Inspect sandbox. Inspect makes these: name it with `Task(sandbox="sandlot")`.

    In a solver or a scorer, `sandbox().as_type(SandlotEnvironment).box` is the `AsyncSandbox`.
    """

    def __init__(self, sample: Sample, service: str) -> None:
        super().__init__()
        self.box: AsyncSandbox = sample.boxes[service]
        self._sample, self._service = sample, service
        self._has_changed_user = False

    @classmethod
    def config_files(cls) -> list[str]:
        # Under `--sandbox sandlot`, Inspect prefers a file from this list to the one that the task names for
        # Docker. It passes that on only if the list finds nothing, and doesn't say which task it asks for.
        named = getattr(sys._getframe(1).f_locals.get("task"), "sandbox", None)
        return [] if named and named.type == "docker" and named.config else list(CONFIG_FILES)

    @classmethod
    def is_docker_compatible(cls) -> bool:
        return True

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> SandlotConfig:
        return SandlotConfig.model_validate(config)

    @classmethod
    def default_concurrency(cls) -> int:
        # As for Docker: a task's services and time limits were chosen with that many samples in mind.
        return 2 * default_max_subprocesses()

    def default_polling_interval(self) -> float:
        return 0.2

    @classmethod
    async def task_init_environment(
        cls, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, str]:
        """Refuse what can't be honoured. No other hook sees a sample's metadata before any sample runs."""
        planner = await anyio.to_thread.run_sync(Planner, config)
        if planner.needs_metadata:
            await anyio.to_thread.run_sync(planner.plan, metadata)
        return {}

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        """Start the boxes once, so that pulls, builds and their failures come before the first sample."""
        run = await anyio.to_thread.run_sync(_Run, config)
        if not run.planner.needs_metadata:
            trial = await Sample.start(await anyio.to_thread.run_sync(run.planner.plan, {}), {})
            await trial.close()
        _run.set(run)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        run = _run.get(None)
        if run is None or run.planner.config != config:
            # A tool may start a sandbox of its own, without `task_init`.
            run = await anyio.to_thread.run_sync(_Run, config)
        labels = _kept.make_labels(task_name, metadata.get("__sample_id__", ""))
        plan = await anyio.to_thread.run_sync(run.planner.plan, metadata)
        sample = await Sample.start(plan, labels, run.samples)
        return {service: cls(sample, service) for service in sample.boxes}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        """End the sample's boxes. If one failed, raise, since a solver or scorer may have hidden that."""
        sample = next(iter(environments.values())).as_type(cls)._sample
        failure = sample.failure()
        await sample.close()
        if failure and not interrupted:
            # Scoring is over, and Inspect would count these beside the error. It leaves out a NaN.
            state = sample_state()
            for score in ((state and state.scores) or {}).values():
                score.value = math.nan
            raise failure

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool
    ) -> None:
        samples = list(_run.get().samples)
        async with contextlib.AsyncExitStack() as stack:
            for sample in samples:
                stack.push_async_callback(sample.close)
            if not cleanup:
                await _kept.keep([box for sample in samples for box in sample.boxes.values()])

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        await _kept.remove(id)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        _refuse_null(*cmd, cwd or "", *(env or {}), *(env or {}).values())
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        slot: contextlib.AbstractAsyncContextManager[object] = contextlib.nullcontext()
        if concurrency and self.box.info.provider in _LOCAL_PROVIDERS:
            slot = limit_concurrency("subprocesses", max_subprocesses_context_var.get(), resizable=True)
        try:
            async with slot:
                with self._call(user or None):
                    if user not in (None, "", "root", "0") and not self._has_changed_user:
                        # The sample's own setup has run by now.
                        self._has_changed_user = True
                        await self._sample.check_setuid(self._service)
                    result = await self.box.run(
                        cmd,
                        stdin=input,
                        cwd=cwd or None,
                        env=env,
                        user=user or None,
                        timeout=timeout or None,
                        # Docker's sandbox keeps the end of long output, and sandlot keeps half from each end.
                        max_output=2 * limit,
                    )
        except InvalidCwd as error:
            return ExecResult(False, 126, "", str(error))
        self._check(result)
        stdout, stderr = (
            data[-limit:].decode(errors="replace") for data in (result.stdout_bytes, result.stderr_bytes)
        )
        if result.reason == "timeout":
            message = f"Command timed out after {timeout} seconds"
            raise SandboxTimeoutError(message, stdout + stderr or None, reason="command")
        if result.start_error == "EACCES":
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        return ExecResult(result.exit_code == 0, result.exit_code, stdout, stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        _refuse_null(file)
        with self._call(user):
            await self.box.files.write(file or ".", contents, user=user)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        _refuse_null(file)
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        with self._call(user):
            data = await self.box.files.read(file or ".", length=limit + 1, user=user)
        if len(data) > limit:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return data.decode() if text else data

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        if self.box.closed:
            raise ConnectionError(f"The box of the service {self._service!r} has ended.")
        command = ["sandlot", "shell", self.box.id, *(["--user", user] if user else [])]
        return SandboxConnection(type="sandlot", command=shlex.join(command), container=self.box.id)

    @contextlib.contextmanager
    def _call(self, user: str | None) -> Iterator[None]:
        """Translate the errors of a call to the box.

        A dead box is not a `SandboxUnavailableError`: Inspect shows that to the model, and scores the sample.
        """
        if failure := self._sample.failure():
            raise failure
        try:
            yield
        except (SandboxGone, ProviderError) as error:
            self._sample.fail(error)
            raise
        except (InvalidArgument, Unsupported) as error:
            if user is not None and (self.box.info.users == "none" or str(error).startswith("user")):
                raise SandboxUserUnsupportedError(str(error)) from error
            raise

    def _check(self, result: Result) -> None:
        """Log what sandlot has to say of a command, and fail the sample if a default limit stopped it."""
        for note in result.notes:
            logger.info("%s", note)
        if result.hint.startswith("Set-uid"):
            logger.warning("A command failed that might work under Docker. %s", result.hint)
        if result.reason in ("memory", "disk") and not self._sample.plan.sets(self._service, result.reason):
            error = SandlotError(
                f"A command reached sandlot's default {result.reason} limit, which the task did not set, "
                f"so the sample is not scored. Set {result.reason} in a SandlotConfig, or in the file that "
                f"SANDLOT_INSPECT_SETTINGS names. {result.explanation}"
            )
            self._sample.fail(error)
            raise error


def _refuse_null(*texts: str) -> None:
    # Inspect knows this error by its words, and lets the model try again.
    if any("\0" in text for text in texts):
        raise ValueError("embedded null byte")
