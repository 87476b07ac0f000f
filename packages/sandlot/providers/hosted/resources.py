"""Making, finding and deleting what a box has at a service: its machines, secrets and snapshots."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Iterator, Mapping

from ...base.errors import AuthFailed, InvalidArgument, QuotaExceeded, RateLimited, SandlotError, Unsupported
from ...base.retry import delete_each, finish, retry
from ...model.egress import Credential
from ...state.deletion_queue import DeletionQueue
from ..error_mapping import RequestRejected, ResourceMissing
from ..stream_provider import StreamProvider
from .service import Machine, MachineRequest, Service, SupportsSecrets, SupportsSnapshots

_REFUSALS = (AuthFailed, QuotaExceeded, RateLimited, ResourceMissing, InvalidArgument, Unsupported)
_log = logging.getLogger("sandlot")


class BoxResources:
    """One box's machines and secrets.

    Each is noted on disk before it is asked for, so that neither a failure nor a kill leaves it behind.
    """

    def __init__(self, provider: StreamProvider, service: Service, box_id: str) -> None:
        self.box_id = box_id
        self.service = service
        self._provider = provider
        service.notes = note = provider.noted(box_id)
        self.unknown = note.get("format") != 1
        """This computer has no note of the box, so only a search finds what it has."""
        self.machines: list[str] = note.get("sandboxes", [])
        self.secrets: list[str] = note.get("secrets", [])
        self._unanswered: bool = note.get("unanswered", False)
        """A create got no answer, so there may be a machine whose id is not known."""
        self._stored_count = 0

    @property
    def may_exist(self) -> bool:
        """Whether there may be anything to delete."""
        return bool(self.unknown or self.machines or self.secrets or self._unanswered)

    def save(self) -> None:
        """Write the note that goes with the box's claim."""
        facts = {"sandboxes": self.machines, "secrets": self.secrets, "unanswered": self._unanswered}
        self._provider.note(self.box_id, {**self.service.notes, "format": 1, **facts})

    async def launch(self, request: MachineRequest) -> Machine:
        """Make a machine. If this fails, `delete` or `keep_only` removes whatever was made."""
        async with self.service.calls.within(None).once():
            return await self.service.launch(request, self._create)

    async def find(self) -> list[Machine]:
        """The box's machines, newest first. A rollback on another computer may have made one."""
        delays = self.service.search_delays if self.unknown or self._unanswered else ()
        for delay in (*delays, None):
            found = await self._search()
            if found or delay is None:
                break
            await asyncio.sleep(delay)
        self.machines = [machine.id for machine in reversed(found)]
        self._unanswered = False
        return found

    async def keep_only(self, machine_id: str) -> None:
        """Delete every other machine. One that can't be deleted goes with the box, or when it expires."""
        with deferring_failure(f"A sandbox at {self.service.title}"):
            if self._unanswered:
                await self.find()
            for other in [each for each in reversed(self.machines) if each != machine_id]:
                await self._delete_machine(other)
        self.save()

    async def delete(self) -> None:
        """Delete all of the box's machines and secrets."""
        service = self.service
        try:
            if self._unanswered:
                await self.find()
            # Newest first, so that one which an earlier rollback could not delete keeps no other running.
            for machine_id in self.machines[::-1]:
                await self._delete_machine(machine_id)
        finally:
            # Whatever became of the machine, it must lose the use of these.
            while self.secrets and isinstance(service, SupportsSecrets):
                with contextlib.suppress(ResourceMissing):
                    await service.calls.call(lambda: service.delete_secret(self.secrets[-1]))
                self.secrets.pop()

    async def _create(self, request: MachineRequest) -> Machine:
        if isinstance(self.service, SupportsSecrets) and not request.replaces:
            # A service's `launch` may call this again.
            for credential in request.spec.egress.credentials[self._stored_count :]:
                await finish(retry(functools.partial(self._try_put_secret, credential)))
                self._stored_count += 1
        # A cancellation waits for the answer, or the machine could appear after the clean-up.
        return await retry(lambda: finish(self._try_create(request)))

    async def _try_create(self, request: MachineRequest) -> Machine:
        earlier = self._unanswered
        self._unanswered = True
        self.save()
        secrets = (each.value for each in request.spec.egress.credentials)
        try:
            async with self.service.calls.within(self.service.slow_timeout).hiding(*secrets).once():
                machine = await self.service.create(request)
            self.machines.append(machine.id)
            self._unanswered = False
            return machine
        except SandlotError as error:
            if _made_nothing(error):
                self._unanswered = earlier
            raise
        finally:
            self.save()

    async def _try_put_secret(self, credential: Credential) -> None:
        service = self.service
        assert isinstance(service, SupportsSecrets)
        name = service.secret_name(self.box_id, self._stored_count)
        noted = name in self.secrets
        if not noted:
            self.secrets.append(name)
            self.save()
        try:
            async with service.calls.hiding(credential.value).once():
                await service.put_secret(self.box_id, name, credential)
        except SandlotError as error:
            # An account that may not store secrets may not delete them either.
            if _made_nothing(error) and not noted:
                self.secrets.remove(name)
                self.save()
            raise

    async def _search(self) -> list[Machine]:
        listed = await list_machines(self.service, {"sandlot-id": self.box_id})
        # A list that lags may also be wrong about a machine's state.
        current = {} if self.service.search_delays else {machine.id: machine for machine in listed}
        ids = dict.fromkeys([*(machine.id for machine in listed), *reversed(self.machines)])
        found = [current.get(each) or await get_machine(self.service, each) for each in ids]
        return _newest_first([machine for machine in found if machine])

    async def _delete_machine(self, machine_id: str) -> None:
        with contextlib.suppress(ResourceMissing):
            await self.service.calls.call(lambda: self.service.delete(machine_id))
        self.machines = [each for each in self.machines if each != machine_id]


async def get_machine(service: Service, machine_id: str) -> Machine | None:
    """Look a machine up. None if the service does not know it."""
    try:
        return await service.calls.call(lambda: service.get(machine_id))
    except ResourceMissing:
        return None


async def list_machines(service: Service, labels: Mapping[str, str]) -> list[Machine]:
    """sandlot's own machines that have these labels and have not ended, newest first."""
    wanted = {**labels, "sandlot-box": "true"}
    found = await service.calls.within(service.slow_timeout).call(lambda: service.list(wanted))
    # A service that ignores the filter must not get other machines deleted.
    return _newest_first([machine for machine in found if wanted.items() <= machine.labels.items()])


async def delete_snapshots(service: Service, queue: DeletionQueue) -> None:
    """Delete the queue's snapshots that are ready and not in use. Failures are raised after all are tried."""
    assert isinstance(service, SupportsSnapshots)
    ready = {entry.name: entry for entry in queue.ready()}

    async def delete(name: str) -> None:
        try:
            async with service.calls.once():
                done = await service.delete_snapshot(name)
        except ResourceMissing:
            done = ready[name].is_due
        if done:
            queue.cancel(name)

    await delete_each(ready, delete, "snapshots")


def _made_nothing(error: SandlotError) -> bool:
    """Whether this error rules out that its request made a machine or a secret all the same."""
    if isinstance(error, RequestRejected):
        return 400 <= (error.status or 0) < 500 and error.status != 408
    return isinstance(error, _REFUSALS)


def _newest_first(machines: list[Machine]) -> list[Machine]:
    return sorted((each for each in machines if each.state != "ended"), key=lambda each: -each.created)


@contextlib.contextmanager
def deferring_failure(what: str) -> Iterator[None]:
    """Log a failure to delete `what`, in a call that must not fail because of it."""
    try:
        yield
    except SandlotError as error:
        _log.warning("%s is left for a later clean-up. %s", what, error)
