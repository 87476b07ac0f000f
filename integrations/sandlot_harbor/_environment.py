"""`SandlotEnvironment`: a task's Compose project, with a box for each service."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from harbor.constants import MAIN_SERVICE_NAME as MAIN
from harbor.environments import definition
from harbor.environments.base import (
    BaseEnvironment,
    ExecResult,
    SandboxBuildFailedError,
    ServiceOperationsUnsupportedError,
)
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.docker.compose_env import ComposeInfraEnvVars, legacy_log_mount_env_vars
from harbor.models.task.config import NetworkMode, NetworkPolicy
from harbor.models.trial.config import ResourceMode
from harbor.models.trial.paths import EnvironmentPaths
from harbor.utils.path_filter import filter_paths_by_patterns

from sandlot import (
    AsyncSandbox,
    Compose,
    InvalidCwd,
    ProviderError,
    SandboxGone,
    SandlotError,
    Services,
    Unsupported,
)

from . import _patterns
from ._network import host_addresses, network_for
from ._options import SandlotOptions

_MAX_DOWNLOAD = 10 << 30


class RuntimeRequestError(SandlotError):
    """A box died, or its provider failed.

    Harbor classifies errors by name. After this one it may retry the trial, and it doesn't grade it.
    """


class SandlotEnvironment(BaseEnvironment):
    """Runs a Harbor task in sandlot: `harbor run -e sandlot_harbor:SandlotEnvironment`.

    As under Docker, every task is a Compose project whose service `main` is the agent's. `SandlotOptions`
    lists the options.
    """

    options_model = SandlotOptions
    options: SandlotOptions

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._services: Services[AsyncSandbox] | None = None
        self._running: dict[str, AsyncSandbox] = {}
        self._online: list[str] = []
        self._grants = contextlib.AsyncExitStack()
        super().__init__(*args, **kwargs)

    @staticmethod
    def type() -> str:
        return "sandlot"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv6_addresses=True,
            network_allowlist_ipv4_cidrs=True,
            network_allowlist_ipv6_cidrs=True,
            dynamic_network_policy=True,
            docker_compose=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    def _validate_definition(self) -> None:
        for mount in self._host_mounts:
            if mount["type"] != "bind" or not mount.get("read_only"):
                raise Unsupported(f"The mount at {mount['target']} must be a read-only bind in sandlot.")

    def _validate_gpu_support(self) -> None:
        """Leave it to `start`. An error in `__init__` would end all the other trials of the job too."""

    _validate_tpu_support = _validate_windows_support = _validate_gpu_support

    async def start(self, force_build: bool) -> None:
        base: Any = super()
        base._validate_gpu_support()
        base._validate_tpu_support()
        base._validate_windows_support()
        definition.require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )
        try:
            self._services = await self._up(force_build)
        except SandlotError as error:
            raise SandboxBuildFailedError(str(error)) from error
        with self._box(MAIN) as box:
            self.logger.debug(f"The box is {box.id}, on {box.info.provider}.")
            for name, limit in box.info.limits.items():
                if limit.enforcement == "approximate":
                    self.logger.debug(f"Its {name} limit is {box.info.describe_limit(name)}.")
            if self.task_env_config.workdir:
                await box.files.mkdir(self.task_env_config.workdir, user=_user(box, "root"))
        await self._upload_environment_dir_after_start()
        made = await self.ensure_dirs(self._log_folders())
        if made and made.return_code:
            raise SandboxBuildFailedError(f"The folders for the logs could not be made: {made.stderr}")

    async def stop(self, delete: bool) -> None:
        """End the boxes, whatever `delete` says: as under Docker, only an option keeps them."""
        services, self._services = self._services, None
        if services is None:
            return
        try:
            # This raises for a box that died unnoticed. Harbor ignores a download that fails, and would go
            # on to grade the missing files in a separate verifier.
            with self._watch():
                for name in [*self._running] if self.options.keep else ():
                    await self.stop_service(name)
        finally:
            self._running = {}
            await services.aclose()

    async def stop_service(self, service: str) -> None:
        with self._box(service) as box:
            await (box.stop() if self.options.keep else box.destroy())
            del self._running[service]
        if self.options.keep:
            self.logger.info(f"Kept {service!r} of {self.session_id}. To open it: sandlot shell {box.id}")

    async def attach(self) -> None:
        with self._box(MAIN) as box:
            shell = await asyncio.create_subprocess_exec(sys.executable, "-m", "sandlot", "shell", box.id)
            await shell.wait()

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        cwd = cwd or self.task_env_config.workdir
        return await self._run(
            MAIN, command, cwd, self._merge_env(env), timeout_sec, self._resolve_user(user)
        )

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if service is None or service == MAIN:
            return await self.exec(command, cwd, env, timeout_sec, user)
        return await self._run(service, ["sh", "-c", command], cwd, env, timeout_sec, user)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self.upload_dir(source_path, target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        with self._box(MAIN) as box:
            report = await box.push(
                source_dir, target_dir, verbatim=True, user=_user(box, "root"), progress=False
            )
        if report.refused:
            self.logger.warning(f"Left out of the upload to {target_dir}: {report.refused!r:.2000}")

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self._pull(MAIN, source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self._pull(MAIN, source_dir, target_dir)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        await self._pull(service, source_path, target_path)

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        await self._pull(service, source_dir, target_dir)

    # Harbor's own versions of the next two unpack a tar file from the box. A chain of symlinks in that can
    # lead out of the target.

    async def _download_dir_with_exclusions_impl(
        self, *, source_dir: str, target_dir: Path | str, exclude: list[str], service: str | None
    ) -> None:
        await self._pull(service, source_dir, target_dir, [*map(_patterns.from_tar, exclude)])

    async def download_dir_filtered(
        self,
        *,
        source_dir: str,
        target_dir: Path | str,
        include: Sequence[str] | None = None,
        exclude: Sequence[str] | None = None,
        protect: Sequence[str] | None = None,
    ) -> None:
        with self._box(MAIN) as box:
            find = ["find", ".", "!", "-type", "d", "-print0"]
            listed = await box.run(find, cwd=source_dir, user=_user(box, "root"), max_output=None)
        paths = [path.removeprefix("./") for path in listed.check().stdout.split("\0")[:-1]]
        wanted = {*filter_paths_by_patterns(paths, include=include, exclude=exclude), *(protect or ())}
        await self._pull(MAIN, source_dir, target_dir, [*map(_patterns.from_path, {*paths} - wanted)])

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        network = self._network(network_policy)
        deny = host_addresses() if network_policy.allowed_hosts else None
        # The old grants end last, so that a connection which both policies allow stays open.
        with self._watch():
            async with self._grants.pop_all():
                for name in self._running.keys() & self._online if network else ():
                    grant = self._running[name].grant(network=network, deny=deny)
                    await self._grants.enter_async_context(grant)

    def _log_folders(self) -> list[str]:
        usual = [EnvironmentPaths.agent_dir, EnvironmentPaths.verifier_dir, EnvironmentPaths.artifacts_dir]
        return self._mount_targets(writable_only=True) or [*map(str, usual)]

    def _network(self, policy: NetworkPolicy) -> list[str]:
        return network_for(policy, self.options.public_network)

    def _project(self, force_build: bool, *overrides: dict[str, Any]) -> Compose:
        """Merge the files that Harbor's Docker environment would, and check them."""
        folder, config = self.environment_dir.resolve(), self.task_env_config
        variables = ComposeInfraEnvVars(
            main_image_name=f"hb__{self.environment_id}",
            context_dir=str(folder),
            prebuilt_image_name=config.docker_image,
            cpus=self._effective_cpus,
            memory=f"{self._effective_memory_mb}M" if self._effective_memory_mb else None,
        )
        main: dict[str, Any] = {"command": ["sh", "-c", "sleep infinity"]}
        if definition.should_use_prebuilt_docker_image(
            folder, docker_image=config.docker_image, force_build=force_build
        ):
            main["image"] = "${PREBUILT_IMAGE_NAME}"
        else:
            main["build"] = {"context": "${CONTEXT_DIR}"}
        limits = {"cpus": variables.cpus, "mem_limit": variables.memory}
        main |= {key: value for key, value in limits.items() if value}
        # Older tasks mount the logs themselves. As volumes, they are refused if a second service does too.
        logs = {path.strip("/").replace("/", "-"): path for path in self._log_folders()}
        main["volumes"] = [f"{name}:{path}" for name, path in logs.items()]
        for_logs = legacy_log_mount_env_vars(
            [{"type": "bind", "source": name, "target": path} for name, path in logs.items()],
            host_value="source",
        )
        own = folder / definition.COMPOSE_FILE_NAME
        project = Compose(
            {"services": {MAIN: main}, "volumes": dict.fromkeys(logs)},
            *([own] if own.exists() else []),
            *self.extra_docker_compose_paths,
            *overrides,
            folder=folder,
            variables=self._startup_env() | variables.to_env_dict() | for_logs,
            host_paths=self.environment_dir.parent,
        )
        if withheld := sorted(project.unset_variables & os.environ.keys()):
            raise Unsupported(
                f"The Compose file uses {', '.join(withheld)} from your shell. To pass a variable, add "
                f'{withheld[0]} = "${{{withheld[0]}}}" to [environment.env]. To run without it, unset it.'
            )
        return project

    async def _up(self, force_build: bool) -> Services[AsyncSandbox]:
        project, options = self._project(force_build), self.options
        policies = [self.network_policy, *self._phase_network_policies]
        plain = [
            name for name, keys in project.services.items() if not {"network_mode", "networks"} & {*keys}
        ]
        if plain[1:] and any(policy.network_mode != NetworkMode.PUBLIC for policy in policies):
            # Under Docker these share their firewall's network, so tasks look for their servers on localhost.
            joined = {name: {"network_mode": f"service:{plain[0]}"} for name in plain[1:]}
            project = self._project(force_build, {"services": joined})
        networks = [self._network(policy) for policy in policies]
        self._online = [name for name in project.services if name not in project.offline]

        async def open_network(services: Services[AsyncSandbox]) -> None:
            self._running = dict(services)
            for name in self._online if any(networks) else ():
                if "egress" not in services[name].info.capabilities:
                    raise Unsupported(
                        f"The task needs a network, and on {services[name].info.provider} the image of "
                        f"{name!r} can have one only with Python 3.9 or later. Use --ek provider=bubblewrap."
                    )
            await self._apply_network_policy(self.network_policy)

        # Docker limits neither a build nor a service that names no limit.
        shared: dict[str, Any] = {"cpus": "unlimited", "memory": "unlimited"}
        shared |= options.model_dump(
            include={"provider", "min_isolation", "deny", "pids", "audit", "options"}
        )
        await project.abuild(network=options.public_network, **shared)

        main: dict[str, Any] = {"env": self._startup_env()}
        main["mounts"] = {mount["target"]: mount["source"] for mount in self._host_mounts}
        if self._effective_storage_mb:
            main["disk"] = self._effective_storage_mb << 20
        must_enforce = ResourceMode.LIMIT in (self._cpu_resource_mode, self._memory_resource_mode)
        return await project.aup(
            each={MAIN: main},
            before_start=open_network,
            # Harbor has its own.
            timeout=None,
            approximate_limits=not must_enforce,
            labels={"harbor.session": self.session_id},
            keep=options.keep,
            **shared,
        )

    @contextlib.contextmanager
    def _watch(self) -> Iterator[None]:
        """Fail the block if any service's box has died, since the task needs them all."""
        try:
            yield
        except (SandboxGone, ProviderError) as error:
            raise RuntimeRequestError(f"A box failed: {error}") from error
        for name, box in self._running.items():
            if box.closed:
                raise RuntimeRequestError(f"The box of the service {name!r} has died.")

    @contextlib.contextmanager
    def _box(self, service: str) -> Iterator[AsyncSandbox]:
        if service not in self._running:
            raise ServiceOperationsUnsupportedError(f"No service called {service!r} is running.")
        with self._watch():
            yield self._running[service]

    async def _run(
        self,
        service: str,
        command: str | list[str],
        cwd: str | None,
        env: dict[str, str] | None,
        timeout: int | None,
        user: str | int | None,
    ) -> ExecResult:
        callback = self._output_callback()
        with self._box(service) as box:
            user = _user(box, user)
            try:
                process = await box.spawn(command, cwd=cwd, env=env, user=user, max_output=None, keep=False)
            except InvalidCwd as error:
                return ExecResult(stderr=str(error), return_code=127)
            # A cancellation leaves it running, as under Docker: an agent that runs out of time is still
            # graded, with the servers that it has started.
            try:
                async with asyncio.timeout(timeout or None):
                    await process.close_stdin()
                    async for chunk in process:
                        if callback:
                            await callback(chunk.text, chunk.stream)
            except TimeoutError:
                await process.send_signal("SIGKILL")
                raise RuntimeError(f"Command timed out after {timeout} seconds") from None
            result = await process.wait()
        for note in result.notes:
            self.logger.debug(note)
        return ExecResult(stdout=result.stdout, stderr=result.stderr, return_code=result.exit_code)

    async def _pull(
        self, service: str | None, source: str, target: Path | str, exclude: Sequence[str] = ()
    ) -> None:
        with self._box(service or MAIN) as box:
            report = await box.pull(
                source,
                target,
                exclude=exclude,
                verbatim=True,
                user=_user(box, "root"),
                max_size=max((self._effective_storage_mb or 0) << 20, _MAX_DOWNLOAD),
                max_files=1_000_000,
                progress=False,
            )
        if report.refused:
            self.logger.warning(f"Left out of the download of {source}: {report.refused!r:.2000}")


def _user(box: AsyncSandbox, user: str | int | None) -> str | int | None:
    """A container whose image has no Python runs everything as root, and takes no `user`."""
    return None if box.info.users == "none" and user in ("root", "0", 0) else user
