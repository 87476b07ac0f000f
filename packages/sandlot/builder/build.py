"""`create(image=DOCKERFILE)`: from the file to the spec of a box that starts from its build."""

import contextlib
import dataclasses
import os
import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from ..base.errors import InvalidArgument, Unsupported
from ..base.loop import in_thread
from ..images.build_file import BuildRequest, is_devcontainer
from ..images.settings import ImageSettings
from ..model import users
from ..model.spec import Spec, is_root, with_build
from ..network.access import AccessRequest
from ..providers import discovery
from ..providers.base import Provider
from . import cache
from .context import BuildContext, read_text
from .definition import Definition
from .devcontainer import Devcontainer
from .plan import Planner
from .steps import Handover, Origin, Run, Stage, hashed


@dataclass(frozen=True)
class Built:
    """A finished build."""

    provider: Provider
    spec: Spec
    """The caller's, changed to start from the build."""
    commands: list[tuple[str, list[str]]]
    """A devcontainer's create commands, with their names."""


async def build(
    request: BuildRequest,
    providers: list[Provider],
    spec: Spec,
    access: AccessRequest,
    *,
    keep_owners: bool = False,
) -> Built:
    """Build on the first of `providers` that works here, or find the build in the cache.

    With `keep_owners`, as in Docker, a box's user is not given root's files in the working folder.
    """
    definition, devcontainer = await in_thread(lambda: _read(request))

    async def attempt(provider: Provider) -> Built:
        if "builds" not in provider.capabilities:
            raise Unsupported(
                f'The {provider.name} provider can\'t build {request.file}. Use "bubblewrap", "docker", '
                '"podman" or "qemu", or build it with `docker build`, push it, and pass its name as image.'
            )
        async with cache.building():
            job = _Build(definition, devcontainer, provider, spec, access)
            stage = await job.run(request.rebuild, keep_owners=keep_owners)
            start = cache.progress(stage)[1]
        commands = []
        if devcontainer:
            workdir = spec.workdir or stage.workdir
            stage.env = devcontainer.environment(stage.env, workdir)
            commands = devcontainer.commands(stage.env, workdir)
        built = {
            "file": str(request.file),
            "env": stage.own_env,
            "user": stage.user,
            "workdir": stage.workdir,
            "config": stage.config,
        } | ({"keep_owners": True} if keep_owners else {})
        started = dataclasses.replace(spec, image=start.image, snapshot=start.snapshot)
        return Built(provider, with_build(started, built), commands)

    return await discovery.first(providers, spec, attempt)


class _Build:
    """One Dockerfile's build on one provider."""

    def __init__(
        self,
        definition: Definition,
        devcontainer: Devcontainer | None,
        provider: Provider,
        spec: Spec,
        access: AccessRequest,
    ) -> None:
        self._definition = definition
        self._devcontainer = devcontainer
        self._provider = provider
        self._spec = spec
        self._access = access

    async def run(self, rebuild: datetime | None, *, keep_owners: bool) -> Stage:
        """Make sure that the target stage is cached, by a build that ended after `rebuild`, and return it."""
        definition, provider = self._definition, self._provider
        scope = hashed(
            cache.FORMAT, provider.name, await in_thread(lambda: provider.snapshot_scope(self._spec))
        )
        variant = str(definition.file), str(definition.context), dict(definition.args), definition.target
        stored = cache.BuildCache(hashed(scope, variant)[:32])
        async with contextlib.AsyncExitStack() as stack:
            if rebuild:
                # So that boxes which ask for it at the same time share one rebuild.
                await stack.enter_async_context(cache.exclusive(stored.name))
            last = stored.read()
            generation, finished = (last["generation"], last["finished"]) if last else ("", None)
            if rebuild and (finished is None or finished < rebuild.timestamp()):
                generation, finished = os.urandom(8).hex(), None
            known = last["digests"] if last else {}
            context = await in_thread(lambda: BuildContext(definition.context, definition.file, known))
            secrets = [secret.name for secret in self._access.secrets]
            planner = Planner(definition, context, self._inspect, secrets, hashed(scope, generation))
            target = await planner.plan()
            self._settle_user(target)
            if not keep_owners:
                self._hand_over(target)
            steps = {step.snapshot_id: step for stage in planner.stages.values() for step in stage.steps}
            runs = [step.action for step in steps.values() if isinstance(step.action, Run)]
            caches = {each.name for run in runs for each in run.mounts if each.kind == "cache"}
            files = {name: f"{name}{generation}.tar" for name in sorted(caches)}
            if cache.progress(target)[0] < len(target.steps):
                await self._run_steps(target, {name: stored.mount_file(files[name]) for name in files})
            record = cache.BuildRecord(
                file=str(definition.file),
                generation=generation,
                finished=finished or time.time(),
                steps=sorted(steps),
                mounts=list(files.values()),
                digests=context.digests,
            )
            # A rebuild that has ended meanwhile is the newer one.
            if rebuild or (stored.read() or record)["generation"] == generation:
                await in_thread(lambda: stored.save(record))
        return target

    def _settle_user(self, stage: Stage) -> None:
        """Choose the default user and working folder."""
        if self._devcontainer:
            stage.user = self._devcontainer.user or stage.user
            stage.workdir = self._devcontainer.workdir or stage.workdir
        stage.user, stage.workdir = users.check_user(stage.user), users.check_workdir(stage.workdir)

    def _hand_over(self, stage: Stage) -> None:
        """Add the step that gives the working folder to the default user."""
        user, workdir = stage.user, self._spec.workdir or stage.workdir
        if stage.steps and workdir and user and not is_root(user) and self._spec.user in (None, user):
            stage.add(Origin(str(self._definition.file), None, f"USER {user}"), Handover(user, workdir))

    async def _inspect(self, image: str) -> ImageSettings:
        try:
            return await self._provider.inspect_image(dataclasses.replace(self._spec, image=image))
        except OSError as error:
            raise discovery.failure(self._provider.name, error) from error

    async def _run_steps(self, target: Stage, mount_files: dict[str, Path]) -> None:
        from .runner import Runner

        given = self._spec
        # Nothing else of the user's reaches a step: no variable, no mount and no toolchain.
        spec = Spec(
            limits=given.limits,
            approximate_limits=given.approximate_limits,
            options={name: value for name, value in given.options.items() if name != "pull"},
            audit=given.audit,
            min_isolation=given.min_isolation,
        )
        await Runner(self._provider, spec, self._access, mount_files).build(target)


def _read(request: BuildRequest) -> tuple[Definition, Devcontainer | None]:
    file, devcontainer = request.file, None
    if is_devcontainer(file):
        devcontainer = Devcontainer(file)
        definition = devcontainer.definition()
    else:
        within = request.context if request.context and not _leads_into(file, file.parent) else file.parent
        definition = Definition(file=file, text=read_text(file, within), context=file.parent)
    if request.context and not request.context.is_dir():
        raise InvalidArgument(f"build_context={str(request.context)!r} is not a folder.")
    return dataclasses.replace(
        definition,
        context=request.context or definition.context,
        args={**definition.args, **request.args},
        target=request.target or definition.target,
    ), devcontainer


def _leads_into(file: Path, folder: Path) -> bool:
    return file.resolve().is_relative_to(folder.resolve())
