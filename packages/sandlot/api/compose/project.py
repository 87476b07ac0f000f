"""`Compose` and `Services`. The modules that do their work are slow to import, and are imported late."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from ...base.errors import InvalidArgument, TooLarge, Unsupported
from ...base.loop import on_loop, run_sync
from ...base.printable import printable
from ...model import arguments
from ...model.arguments import Seconds, StrPath
from ...model.spec import unknown
from ..async_sandbox import AsyncSandbox, check_create_arguments, rebuilding_once
from ..process import AsyncProcess, Process
from ..sandbox import Sandbox

if TYPE_CHECKING:
    from .group import Group

B = TypeVar("B", Sandbox, AsyncSandbox)
Source = StrPath | Mapping[str, Any]
PerService = Mapping[str, Mapping[str, Any]]
TIMEOUT = 600


class Services(Mapping[str, B]):
    """The box of each service, by its name. A `with` or `async with` block closes them all at its end."""

    def __init__(self, group: Group, handle: Callable[[AsyncSandbox], B]) -> None:
        self._group = group
        self._boxes: dict[str, B] = {name: handle(each.box) for name, each in group.services.items()}

    @property
    def processes(self) -> Mapping[str, Any]:
        """The `Process` or `AsyncProcess` of each service that has a command. After a restart, the latest."""
        found: dict[str, Process | AsyncProcess] = {}
        for name, service in self._group.services.items():
            if process := service.process:
                found[name] = Process(process) if isinstance(self[name], Sandbox) else process
        return found

    def close(self) -> None:
        """Close every box. Safe to call twice."""
        run_sync(self.aclose())

    async def aclose(self) -> None:
        """Close every box, from async code."""
        await on_loop(self._group.close(), cancellable=False)

    def __getitem__(self, name: str) -> B:
        return self._boxes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._boxes)

    def __len__(self) -> int:
        return len(self._boxes)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<Services {', '.join(self)}>"


class Compose:
    """A Compose project, read and checked. `up` starts a box for each service, as often as you like.

    Example:
        ```python
        with Compose("compose.yaml").up() as boxes:
            print(boxes["main"].run("curl -s http://web:8000").stdout)
        ```

    Args:
        source: The path of a Compose file, or its content as a mapping.
        overrides: More of them. Each overrides those before it.
        folder: Where relative paths start. The project can read no file outside it. By default, the first
            file's folder, or else the current one.
        variables: Values for `${NAME}`, which override those in the folder's `.env`. This process's own
            variables are not used.
        host_paths: More folders that the project may build from, include and mount.

    Raises:
        Unsupported: Some keys can't be honoured. It names them all.
        InvalidArgument: The file is malformed.
    """

    def __init__(
        self,
        source: Source,
        *overrides: Source,
        folder: StrPath | None = None,
        variables: Mapping[str, str] | None = None,
        host_paths: StrPath | Sequence[StrPath] = (),
    ) -> None:
        from .files import Folders
        from .images import Images
        from .merging import Merger
        from .plan import Planner

        sources = [
            each if isinstance(each, Mapping) else _path("source", each) for each in (source, *overrides)
        ]
        first = next((each.parent for each in sources if isinstance(each, Path)), ".")
        base = _path("folder", first if folder is None else folder)
        more = [host_paths] if isinstance(host_paths, str | os.PathLike) else host_paths
        folders = Folders([base, *(_path("host_paths", each) for each in more)])
        if not isinstance(variables := variables or {}, Mapping) or not all(
            isinstance(v, str) for v in variables.values()
        ):
            raise InvalidArgument("variables must map names to strings.")
        self.unset_variables: set[str] = set()
        """The variables that the files use with no default, and that have no value."""
        try:
            document = Merger(folders, self.unset_variables).load(sources, base, variables)
        except RecursionError:
            raise TooLarge("The Compose file is nested too deeply, or an alias contains itself.") from None
        except Unsupported as error:
            raise Unsupported(printable(f"sandlot can't run this Compose file: {error}.")) from None
        self._plans = Planner(document, folders, variables, self.unset_variables).plan()
        self._images = Images()
        self.services: Mapping[str, Mapping[str, Any]] = {
            name: document["services"][name] for name in self._plans
        }
        """Each service's keys, merged, interpolated and in their long form. Numbers are text."""
        self.offline = frozenset(name for name, plan in self._plans.items() if plan.offline)
        """The services that the file cuts off from the outside, and that `network` does not apply to."""

    def build(self, provider: str | None = None, **create_args: Any) -> None:
        """Build or pull the images now, with the `network`, limits and so on in `create_args`.

        Otherwise the first `up` on that `provider` does. Later ones don't read a build's files again.
        """
        run_sync(self.abuild(provider, **create_args))

    async def abuild(self, provider: str | None = None, **create_args: Any) -> None:
        """Build or pull the images now, from async code. See `build`."""
        await on_loop(self._group(provider, create_args, {}).build())

    def up(
        self,
        provider: str | None = None,
        *,
        each: PerService | None = None,
        timeout: Seconds | None = TIMEOUT,
        before_start: Callable[[Services[Sandbox]], object] | None = None,
        **create_args: Any,
    ) -> Services[Sandbox]:
        """Start the services, and return when all are ready. If that fails, no box is left.

        Args:
            provider: Where they run.
            each: Arguments of `Sandbox.create` for single services, by name. They override the file.
            timeout: How long the services have to get ready, once their boxes exist.
            before_start: Is called with the boxes when they reach each other, and no command has started.
            create_args: Arguments of `Sandbox.create` for every box. The file overrides them, except that
                it can only narrow `network` and `secrets`.

        Raises:
            CommandFailed: A service exited with an error, or is unhealthy. The message has its output.
            Unsupported: The provider can't do what the file needs.
        """
        return run_sync(self._up(Sandbox, provider, each, timeout, before_start, create_args))

    async def aup(
        self,
        provider: str | None = None,
        *,
        each: PerService | None = None,
        timeout: Seconds | None = TIMEOUT,
        before_start: Callable[[Services[AsyncSandbox]], object] | None = None,
        **create_args: Any,
    ) -> Services[AsyncSandbox]:
        """Start the services from async code. `before_start` may be async. `up` describes each argument."""
        return await self._up(lambda box: box, provider, each, timeout, before_start, create_args)

    async def _up(
        self,
        handle: Callable[[AsyncSandbox], B],
        provider: str | None,
        each: PerService | None,
        timeout: Seconds | None,
        before_start: Callable[[Services[B]], object] | None,
        shared: dict[str, Any],
    ) -> Services[B]:
        seconds = arguments.timeout(timeout)
        arguments.callback("before_start", before_start, "Services")
        group = self._group(provider, shared, each or {})
        try:
            await on_loop(group.create())
            services = Services(group, handle)
            if before_start and inspect.isawaitable(called := before_start(services)):
                await called
            await on_loop(group.start(seconds))
            return services
        except BaseException:
            await on_loop(group.close(failed=True), cancellable=False)
            raise

    def _group(self, provider: str | None, shared: dict[str, Any], each: PerService) -> Group:
        from .group import Group

        for name in each.keys() - self._plans.keys():
            raise unknown("service in each:", name, self._plans)
        for given in (shared, *each.values()):
            check_create_arguments(given)
        # An iterator would be used up by the first box.
        shared = rebuilding_once(shared) | {"provider": provider, "secrets": [*(shared.get("secrets") or ())]}
        return Group(self._plans, self._images, shared, each)


def _path(name: str, value: object) -> Path:
    return Path(os.path.abspath(os.path.expanduser(arguments.path(name, value))))
