"""From a Dockerfile to the stages that its target needs. Nothing runs until all of them are planned."""

import logging
import platform
import posixpath
import re
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field

from e2b_dockerfile_utils import DockerfileInstruction, DockerfileSyntaxError, parse_dockerfile_ast

from ..base.architectures import ARCHITECTURES
from ..base.errors import InvalidArgument, Unsupported
from ..base.printable import printable
from ..images.settings import ImageSettings
from ..images.source import is_name
from ..model import users
from ..model.spec import unknown
from ..providers.local.python_runtime import SYSTEM_PATH
from . import run_config
from .context import BuildContext
from .copy_instruction import plan_copy
from .definition import Definition
from .run_instruction import plan_run
from .scope import Scope
from .steps import Copy, Origin, Stage, hashed

_DEFAULT_ENV = {"PATH": SYSTEM_PATH}
_log = logging.getLogger("sandlot.build")


@dataclass
class _Section:
    """A FROM, and the instructions up to the next one."""

    start: DockerfileInstruction
    name: str | None
    body: list[DockerfileInstruction] = field(default_factory=list)


class Planner:
    """Plans one build.

    Args:
        definition: What to build.
        context: Its files.
        inspect: Fetches an image by its name, and describes it.
        secrets: The names of the secrets that a step may ask for.
        seed: What every step's key depends on, besides the Dockerfile.
    """

    def __init__(
        self,
        definition: Definition,
        context: BuildContext,
        inspect: Callable[[str], Awaitable[ImageSettings]],
        secrets: Collection[str],
        seed: str,
    ) -> None:
        self.stages: dict[int | str, Stage] = {}
        """Those that are needed, by their number, and the images that are needed, by their name."""
        self._definition = definition
        self._context = context
        self._inspect = inspect
        self._secrets = secrets
        self._seed = seed
        self._escape = "\\"
        self._sections: list[_Section] = []
        self._globals = _platform_args()
        self._globals |= {name: value for name, value in definition.args.items() if name in self._globals}

    async def plan(self) -> Stage:
        """Return the target stage."""
        self._parse()
        names, target = self._names(len(self._sections)), self._definition.target
        if target and target.lower() not in names:
            raise unknown(f"stage in {self._definition.file}:", target, names)
        return await self._stage(names[target.lower()] if target else len(self._sections) - 1)

    def _parse(self) -> None:
        file = self._definition.file
        try:
            tree = parse_dockerfile_ast(self._definition.text)
        except DockerfileSyntaxError as error:
            reason = printable(str(error).partition(": ")[2][:300])
            raise InvalidArgument(f"{file}, line {error.line}: {reason}.") from None
        self._escape = tree.escape_token
        for instruction in tree.instructions:
            with self._origin(instruction).named_in_errors():
                if instruction.name == "FROM":
                    self._sections.append(_Section(instruction, _stage_name(instruction.args)))
                elif self._sections:
                    self._sections[-1].body.append(instruction)
                elif instruction.name == "ARG":
                    self._declare(instruction, self._globals, {})
                else:
                    raise InvalidArgument("Only ARG may come before the first FROM.")
        if not self._sections:
            raise InvalidArgument(f"{file} has no FROM instruction.")
        declared = {
            word.partition("=")[0] for each in tree.instructions if each.name == "ARG" for word in each.args
        }
        for name in sorted(self._definition.args.keys() - declared - self._globals.keys()):
            _log.warning("%s has no ARG %r, so that build argument is not used.", file, name)

    def _origin(self, instruction: DockerfileInstruction) -> Origin:
        return Origin(str(self._definition.file), instruction.start_line, instruction.original)

    def _names(self, before: int) -> dict[str, int]:
        return {each.name: index for index, each in enumerate(self._sections[:before]) if each.name}

    async def _stage(self, index: int) -> Stage:
        if index in self.stages:
            return self.stages[index]
        section = self._sections[index]
        origin = self._origin(section.start)
        with origin.named_in_errors():
            scope = Scope(self._escape, self._globals)
            _check_platform(scope.flags(section.start, {"platform"}).get("platform", [""])[-1])
            base = await self._base(scope.expand(section.start.args[0]), index)
            stage = base.child(printable(section.name or f"stage-{index}"))
            triggers, stage.triggers = stage.triggers, []
            for trigger in triggers:
                for instruction in parse_dockerfile_ast(trigger).instructions:
                    await self._apply(instruction, stage, index, Origin(origin.file, origin.line, trigger))
        for instruction in section.body:
            await self._apply(instruction, stage, index, self._origin(instruction))
        if stage.image is None and not stage.steps:
            # With no image, a box can start only from a step's snapshot.
            stage.add(origin, Copy(destination="/"))
        self.stages[index] = stage
        return stage

    async def _base(self, name: str, index: int) -> Stage:
        """Plan the earlier stage, or the image, that is called `name`."""
        if (earlier := self._names(index).get(name.lower())) is not None:
            return await self._stage(earlier)
        if name == "scratch":
            return Stage(
                name=name, image=None, key=self._seed, env=dict(_DEFAULT_ENV), image_env=_DEFAULT_ENV
            )
        if not is_name(name):
            raise InvalidArgument(
                f"{name!r:.200} is neither an earlier stage nor an image's name, such as python:3.12-slim. "
                "A build may not start from a path on this machine."
            )
        if name not in self.stages:
            image = await self._inspect(name)
            stage = Stage(name=name, image=name, key=hashed(self._seed, image.id), user=image.text("User"))
            stage.image_env = stage.env = _DEFAULT_ENV | image.env
            stage.workdir = None if image.text("WorkingDir") == "/" else image.text("WorkingDir")
            stage.shell, stage.triggers = image.texts("Shell") or stage.shell, image.texts("OnBuild")
            stage.config = run_config.inherited(image)
            self.stages[name] = stage
        return self.stages[name]

    async def _source_stage(self, name: str, index: int) -> Stage:
        """Plan what a `--from` names."""
        number = int(name) if name.isdecimal() else None
        if number is not None and number < index:
            return await self._stage(number)
        later = self._names(len(self._sections)).keys() - self._names(index).keys()
        if number is not None or name.lower() in later:
            raise InvalidArgument(f"The stage {name!r} must come before the stage that reads from it.")
        if name == "scratch":
            raise InvalidArgument("scratch is empty, so nothing can be read from it.")
        return await self._base(name, index)

    async def _apply(
        self, instruction: DockerfileInstruction, stage: Stage, index: int, origin: Origin
    ) -> None:
        scope = Scope(
            self._escape,
            stage.env | stage.args,
            workdir=stage.workdir or "/",
            context=self._context,
            find_stage=lambda name: self._source_stage(name, index),
        )
        with origin.named_in_errors():
            if not instruction.args and instruction.name not in ("ONBUILD", "CMD", "ENTRYPOINT"):
                raise InvalidArgument(f"{instruction.name} needs an argument.")
            if instruction.name == "RUN":
                project = str(self._definition.file)
                stage.add(origin, await plan_run(instruction, scope, stage, self._secrets, project))
            elif instruction.name in ("COPY", "ADD"):
                stage.add(origin, await plan_copy(instruction, scope))
            elif instruction.name == "WORKDIR":
                stage.workdir = scope.absolute(scope.expand(instruction.args[0]))
                stage.add(origin, Copy(destination=posixpath.join(stage.workdir, ""), owner=stage.user))
            else:
                self._configure(instruction, scope, stage)

    def _configure(self, instruction: DockerfileInstruction, scope: Scope, stage: Stage) -> None:
        """Apply an instruction that changes no file."""
        words = instruction.args
        if instruction.name == "ENV":
            for name, value in zip(map(scope.expand, words[::3]), words[1::3], strict=True):
                stage.env[_variable(name)] = scope.expand(value)
                stage.args.pop(name, None)
        elif instruction.name == "ARG":
            self._declare(instruction, stage.args, stage.env)
        elif instruction.name == "USER":
            stage.user = users.check_user(scope.expand(words[0]) or None)
        elif instruction.name == "SHELL":
            if not instruction.json:
                raise InvalidArgument('SHELL takes a JSON list, such as ["/bin/bash", "-c"].')
            stage.shell = words
        elif instruction.name in run_config.INSTRUCTIONS:
            run_config.apply(instruction, scope, stage)
        elif instruction.name == "ONBUILD":
            stage.triggers.append(re.sub(r"^\s*\w+\s*", "", instruction.original))

    def _declare(
        self, instruction: DockerfileInstruction, args: dict[str, str], env: Mapping[str, str]
    ) -> None:
        for word in instruction.args:
            scope = Scope(self._escape, {**env, **args})
            written, has_default, default = word.partition("=")
            name = _variable(scope.expand(written))
            if name in self._definition.args:
                args[name] = self._definition.args[name]
            elif has_default:
                args[name] = scope.expand(default)
            elif name in self._globals:
                args[name] = self._globals[name]


def _stage_name(words: list[str]) -> str | None:
    if len(words) == 3 and words[1].upper() == "AS":
        return words[2].lower()
    if len(words) != 1:
        raise InvalidArgument("FROM takes an image, and then perhaps AS and a name.")
    return None


def _variable(name: str) -> str:
    if not name or "=" in name:
        raise InvalidArgument(f"{name!r:.80} can't be the name of a variable.")
    return name


def _platform_args() -> dict[str, str]:
    machine = platform.machine().lower()
    architecture = ARCHITECTURES.get(machine, machine)
    values = {"PLATFORM": f"linux/{architecture}", "OS": "linux", "ARCH": architecture, "VARIANT": ""}
    return {side + name: value for side in ("BUILD", "TARGET") for name, value in values.items()}


def _check_platform(wanted: str) -> None:
    here = _platform_args()["BUILDARCH"]
    parts = {ARCHITECTURES.get(part, part) for part in wanted.lower().split("/")[:2]}
    if not parts <= {"", "linux", here}:
        raise Unsupported(f"This machine can build only for linux/{here}. Leave out --platform.")
