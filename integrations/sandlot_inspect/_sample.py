"""`Sample`: the running boxes of one sample."""

from collections.abc import Mapping
from typing import Self

from sandlot import AsyncSandbox, SandboxGone, SandlotError, Services, Unsupported

from ._plan import Plan
from ._setuid import refuse_setuid


class Sample:
    """A sample's boxes, with the default service's first, and the first failure of any of them."""

    def __init__(self, plan: Plan, services: Services[AsyncSandbox], running: list["Sample"]) -> None:
        self.plan = plan
        self.boxes = {plan.default: services[plan.default], **services}
        self._services, self._running = services, running
        self._failure: SandlotError | None = None
        running.append(self)

    @classmethod
    async def start(
        cls, plan: Plan, labels: Mapping[str, str], running: list["Sample"] | None = None
    ) -> Self:
        """Start the boxes. The sample is in `running` until it is closed."""
        sample = cls(plan, await plan.up(labels), [] if running is None else running)
        try:
            for service in sample.boxes.keys() - plan.checked:
                await sample.check_setuid(service)
                plan.checked.add(service)
        except BaseException:
            await sample.close()
            raise
        return sample

    async def check_setuid(self, service: str) -> None:
        """Fail the sample if that service's box needs set-uid programs to work."""
        try:
            await refuse_setuid(self.boxes[service], service, has_image=self.plan.has_image(service))
        except Unsupported as error:
            self.fail(error)
            raise

    def fail(self, error: SandlotError) -> None:
        """Record that the sample's score would say more about its box than about the model."""
        self._failure = self._failure or error

    def failure(self) -> SandlotError | None:
        """Return why the sample must not be scored, if there is a reason."""
        for service, box in self.boxes.items():
            if box.closed:
                self.fail(SandboxGone(f"The box of the service {service!r} died while the sample ran."))
        return self._failure

    async def close(self) -> None:
        if self in self._running:
            self._running.remove(self)
        await self._services.aclose()
