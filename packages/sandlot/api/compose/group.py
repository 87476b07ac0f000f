"""One run of a project: creates its boxes, connects them, and starts the services in order."""

import asyncio
from collections.abc import Mapping
from typing import Any

from ...base.errors import InvalidArgument, SandlotError, Unsupported
from ...base.sizes import GIB, format_size
from ...keeper.interface import close_all, destroy_all
from ...keeper.local import LocalKeeper
from ...model.info import Info
from ...model.spec import is_root
from ...network.egress import EgressController
from ...network.loopback import LOCALHOST
from ...network.proxy.peers import PEER_ADDRESS
from ...network.proxy.streams import run_together
from ...providers import discovery
from ..async_sandbox import AsyncSandbox
from .images import Image, Images
from .plan import Plan
from .service import RunningService

Arguments = Mapping[str, Any]
_MERGED = ("env", "labels", "mounts")
_RELAY_ARGUMENTS = ("labels", "ttl", "approximate_limits", "min_isolation", "audit", "deny")


class Group:
    """The boxes of one `up`. Its methods run on the I/O thread."""

    def __init__(
        self, plans: Mapping[str, Plan], images: Images, shared: Arguments, each: Mapping[str, Arguments]
    ) -> None:
        self.services: dict[str, RunningService] = {}
        self._plans, self._images, self._shared, self._each = plans, images, shared, each
        self._boxes: list[AsyncSandbox] = []
        self._proxies: dict[str, EgressController] = {}

    async def build(self) -> dict[str, Image]:
        found = {}

        async def get(name: str) -> None:
            own = self._each.get(name, {})
            replaced = own.get("image") or own.get("snapshot")
            found[name] = (
                Image() if replaced else await self._images.get(self._plans[name], {**self._shared, **own})
            )

        await run_together(*map(get, self._plans))
        return found

    async def create(self) -> None:
        for name, plan in self._plans.items():
            if plan.reaches_others and {**self._shared, **self._each.get(name, {})}.get("keep"):
                raise Unsupported("Services that reach each other can't be kept. Leave out keep=True.")
        images = await self.build()
        await run_together(*(self._create(plan, images[name]) for name, plan in self._plans.items()))
        self.services = {name: self.services[name] for name in self._plans}
        boxes = {name: proxy.box for name, proxy in self._proxies.items()}
        sharing = {box: [boxes[n] for n in self._plans[name].sharing] for name, box in boxes.items()}
        for name, plan in self._plans.items():
            for other, needs in plan.service.depends_on.items():
                if needs.condition == "service_healthy" and not self.services[other].check:
                    raise InvalidArgument(
                        f"{name!r} waits for {other!r} to be healthy, which has no healthcheck."
                    )
            if proxy := self._proxies.get(name):
                if plan.peers.get(proxy.hostname or "", name) != name:
                    raise Unsupported(
                        f"No service can be called {proxy.hostname!r}, which is each box's own name."
                    )
                proxy.set_peers({host: boxes[to] for host, to in plan.peers.items()}, sharing)

    async def start(self, timeout: float | None) -> None:
        try:
            async with asyncio.timeout(timeout) as limit:
                await run_together(*map(self._start, self.services.values()))
        except TimeoutError:
            if not limit.expired():
                raise
            late = max(self.services.values(), key=lambda each: each.is_late)
            raise await late.failure(f"was not ready within {timeout:g} s") from None
        for service in self.services.values():
            await service.raise_if_failed()

    async def close(self, *, failed: bool = False) -> None:
        for service in self.services.values():
            service.stop_supervising()
        await (destroy_all if failed else close_all)([box._keeper for box in self._boxes])

    async def _create(self, plan: Plan, image: Image) -> None:
        defaults = {name: value for name, value in image.arguments.items() if name in ("user", "workdir")}
        given: dict[str, Any] = {}
        source = {name: value for name, value in image.arguments.items() if name not in defaults}
        for layer in (defaults, self._shared, plan.arguments, self._each.get(plan.name, {})):
            for name, value in layer.items():
                if value is not None:
                    given[name] = {**given.get(name, {}), **value} if name in _MERGED else value
        if source:
            # These have had their effect on the image.
            given |= source | {"build_args": None, "snapshot": None}
            given["options"] = {name: v for name, v in given.get("options", {}).items() if name != "pull"}
        if defaults.get("user", "unknown") is None and is_root(given.get("user")):
            # It is the default, and some boxes take no user at all.
            given["user"] = None
        if plan.offline:
            given |= {"network": None, "secrets": ()}
        # Another process keeps a kept box, and its proxy knows of no services.
        hosts = dict.fromkeys(plan.peers if given.get("keep") else (), PEER_ADDRESS) | plan.hosts
        if hosts:
            direct = dict.fromkeys(("NO_PROXY", "no_proxy"), ",".join([*LOCALHOST, *hosts]))
            given["env"] = direct | given.get("env", {})
        try:
            box = await self._new_box(given)
            _check_box(plan, box.info)
            service = self.services[plan.name] = RunningService(plan, box, image.settings)
            keeper = (await self._relay_for(box, given) if plan.reaches_others else box)._keeper
            if isinstance(keeper, LocalKeeper):
                service.network_box = keeper.box
                if keeper.context.egress and "names" in keeper.info.capabilities:
                    self._proxies[plan.name] = keeper.context.egress
            if (hosts or plan.reaches_others) and "names" in keeper.info.capabilities:
                await service.write_hosts(hosts)
            await service.make_volumes()
        except SandlotError as error:
            error.add_note(f"This was for the service {plan.name!r}.")
            raise

    async def _new_box(self, given: Arguments) -> AsyncSandbox:
        box = await AsyncSandbox.create(**given)
        self._boxes.append(box)
        return box

    async def _relay_for(self, box: AsyncSandbox, given: Arguments) -> AsyncSandbox:
        """The box whose guest carries the connections of `box`: itself, or if it has no guest a new one."""
        provider = box.info.provider
        if "names" not in box.info.capabilities and "network_of" in discovery.load(provider).options:
            options = {**given.get("options", {}), "network_of": box.id}
            shared = {name: given[name] for name in _RELAY_ARGUMENTS if name in given}
            box = await self._new_box(shared | {"provider": provider, "options": options})
        if "names" not in box.info.capabilities:
            raise Unsupported(
                f'Services can\'t reach each other in this {provider} box. Use "bubblewrap" or "docker".'
            )
        return box

    async def _start(self, service: RunningService) -> None:
        for name, needs in service.plan.service.depends_on.items():
            other = self.services[name]
            # Its healthcheck may be waiting for this very service.
            await (
                other.started if other.check and needs.condition != "service_healthy" else other.ready
            ).wait()
            if needs.condition == "service_completed_successfully":
                await other.completed()
            await other.raise_if_failed()
        await service.start()
        await service.raise_if_failed()


def _check_box(plan: Plan, info: Info) -> None:
    """Refuse a box that lacks something which the service's keys ask for."""
    if plan.offline and info.network != "none":
        raise Unsupported(f"This {info.provider} box can't be cut off from the network.")
    if plan.hosts and "names" not in info.capabilities:
        raise Unsupported(f"This {info.provider} box can't have extra_hosts.")
    if plan.service.volumes and info.isolation == "process":
        raise Unsupported(f"A {info.provider} box has no volumes or tmpfs: its paths are this machine's own.")
    has = (info.limits["memory"].value or 4 * GIB) // 4
    has = has if info.isolation in ("namespace", "vm") else min(has, GIB)
    if (plan.service.shm_size or 0) > has:
        raise Unsupported(
            f"shm_size is over the {format_size(has)} that this box has in /dev/shm: a quarter of its "
            "memory, and in a container at most 1 GiB. Lower it, or give the service more memory."
        )
