"""A planned build: its stages and their steps, with every variable expanded."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ..base.errors import InvalidArgument, SandlotError
from ..base.printable import printable
from .context import ContextTree


@dataclass(frozen=True)
class Origin:
    """Where an instruction is written."""

    file: str
    line: int | None
    text: str

    @property
    def summary(self) -> str:
        words = printable(" ".join(self.text.split()))
        return words if len(words) <= 100 else f"{words[:97]}..."

    def __str__(self) -> str:
        return f"{self.file}{f', line {self.line}' if self.line else ''}: {self.summary}"

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Put this instruction at the start of an error's message, unless another is named there."""
        try:
            yield
        except SandlotError as error:
            if not str(error).startswith((f"{self.file}, line ", f"{self.file}: ")):
                error.args = (f"{self}\n{error}",)
            raise
        except ValueError as error:
            raise InvalidArgument(f"{self}\n{printable(str(error))}") from None
        except OSError as error:
            raise SandlotError(f"{self}\n{printable(str(error))}") from None


@dataclass(frozen=True)
class ContextFiles:
    """What one source of a COPY matches in the build context."""

    trees: list[ContextTree]
    digest: str

    @property
    def key(self) -> object:
        return self.digest


@dataclass(frozen=True)
class StageFiles:
    """A path or a wildcard in another stage, or in an image."""

    stage: Stage
    pattern: str

    @property
    def key(self) -> object:
        return [self.stage.key, self.pattern]


@dataclass(frozen=True)
class InlineFile:
    """A heredoc, or a secret's placeholder."""

    name: str
    content: str
    mode: int = 0o644

    @property
    def key(self) -> object:
        return [self.name, self.content, self.mode]


@dataclass(frozen=True)
class Download:
    """The URL of an ADD."""

    url: str
    checksum: str | None

    @property
    def key(self) -> object:
        return [self.url, self.checksum]


Source = ContextFiles | StageFiles | InlineFile | Download


@dataclass(frozen=True, kw_only=True)
class Copy:
    """A COPY or an ADD. With no sources it only makes its destination, as WORKDIR does."""

    sources: tuple[Source, ...] = ()
    destination: str
    """An absolute path, which ends in a slash if it must be a folder."""
    owner: str | None = None
    mode: str | None = None
    unpack: bool | None = False
    """Whether a source that is a tar file is unpacked. None, as for ADD, unpacks those in the context."""
    parents: tuple[int, ...] | None = None
    """For `--parents`: how many leading folders to drop from the paths of each source."""
    exclude: tuple[str, ...] = ()

    @property
    def key(self) -> object:
        return vars(self) | {"sources": [source.key for source in self.sources]}


@dataclass(frozen=True, kw_only=True)
class Mount:
    """One `--mount` of a RUN."""

    kind: Literal["bind", "cache", "tmpfs", "secret"]
    target: str | None
    """None for a secret that is only a variable."""
    source: Source | None = None
    name: str = ""
    """A cache's id, or a secret's name."""
    project: str = ""
    """The Dockerfile of a step that has a secret. No other may use what the step fetched with it."""
    variable: str | None = None
    owner: str = "0:0"
    mode: int = 0o755

    @property
    def key(self) -> object:
        return vars(self) | {"source": self.source and self.source.key}


@dataclass(frozen=True, kw_only=True)
class Run:
    """A RUN."""

    argv: list[str]
    env: Mapping[str, str]
    args: Mapping[str, str]
    user: str | None
    workdir: str
    mounts: tuple[Mount, ...]
    network: bool

    @property
    def script(self) -> str:
        """All that it runs, to look for the names of programs in."""
        heredocs = (each.source.content for each in self.mounts if isinstance(each.source, InlineFile))
        return " ".join([*self.argv, *heredocs])

    @property
    def key(self) -> object:
        return vars(self) | {"mounts": [mount.key for mount in self.mounts]}


@dataclass(frozen=True)
class Handover:
    """Giving the working folder to the box's user, which each box would otherwise do as it starts."""

    user: str
    workdir: str

    @property
    def key(self) -> object:
        return vars(self)


Action = Copy | Run | Handover


@dataclass(frozen=True)
class Step:
    """An instruction that changes files."""

    origin: Origin
    action: Action
    key: str
    """A hash of this step, of what it reads, and of all that came before it."""

    @property
    def snapshot_id(self) -> str:
        return f"build-{self.key[:32]}"

    @property
    def needs(self) -> list[Stage]:
        """The other stages that it reads from."""
        action = self.action
        if isinstance(action, Handover):
            return []
        sources = action.sources if isinstance(action, Copy) else [mount.source for mount in action.mounts]
        return [source.stage for source in sources if isinstance(source, StageFiles)]


@dataclass(kw_only=True)
class Stage:
    """An image, the steps on top of it, and the settings that they lead to."""

    name: str
    image: str | None
    """None for `scratch`."""
    key: str
    steps: list[Step] = field(default_factory=list)
    """Those of the stages that it starts from too."""
    env: dict[str, str] = field(default_factory=dict)
    image_env: Mapping[str, str] = field(default_factory=dict)
    args: dict[str, str] = field(default_factory=dict)
    user: str | None = None
    workdir: str | None = None
    shell: list[str] = field(default_factory=lambda: ["/bin/sh", "-c"])
    triggers: list[str] = field(default_factory=list)
    """Its ONBUILD instructions."""
    config: dict[str, Any] = field(default_factory=dict)
    """How to run it: those of Entrypoint, Cmd, Healthcheck, ExposedPorts and Volumes that it has."""
    has_own_cmd: bool = False
    """Whether its Cmd is not inherited, and so outlasts an ENTRYPOINT."""

    @property
    def own_env(self) -> dict[str, str]:
        """The variables that a box of its image would not have anyway."""
        return {name: value for name, value in self.env.items() if self.image_env.get(name) != value}

    def add(self, origin: Origin, action: Action) -> None:
        self.key = hashed(self.key, action.key)
        self.steps.append(Step(origin, action, self.key))

    def child(self, name: str) -> Stage:
        stage = replace(self, name=name, steps=list(self.steps), env=dict(self.env), args=dict(self.args))
        stage.config, stage.has_own_cmd = dict(self.config), False
        return stage


def hashed(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
