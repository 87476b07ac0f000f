"""Making, finding and deleting what a box has on Daytona: its sandbox, and its secrets."""

import asyncio
import contextlib
import math
import os
from collections.abc import Iterable

from daytona import v2

from sandlot import InvalidArgument, Unsupported
from sandlot.providers import Credential, StreamProvider, finish

from ..cleanup import log_failure
from .client import Client, ask, find, said, translated
from .shape import Shape, domains, secret_name

GONE = ("destroying", "destroyed")
_BOOT_TIME = 300
# Search sees a sandbox only some time after it was made.
_WAITS_FOR_SEARCH = (0.25, 0.5, 1.0, 2.0)


class Belongings:
    """They are noted on disk before they are asked for, so that neither a failure nor a kill leaves any."""

    def __init__(self, provider: StreamProvider, box_id: str) -> None:
        self.box_id, self._provider = box_id, provider
        noted = provider.noted(box_id)
        self.foreign = noted.get("format") != 1
        """The box was made on another machine."""
        self.sandboxes: list[str] = noted.get("sandboxes", [])
        self.secrets: list[str] = noted.get("secrets", [])
        self.guest: str | None = noted.get("guest")
        """The process of this machine's latest keeper."""
        self.capture: str | None = noted.get("capture")
        """An image of the box that has not become a snapshot, or been given up, yet."""
        self._unanswered: bool = noted.get("unanswered", False)

    def __bool__(self) -> bool:
        return bool(self.foreign or self.sandboxes or self.secrets or self._unanswered)

    def begin(self) -> None:
        self.foreign = False
        self.note()

    def note(self) -> None:
        facts = {"sandboxes": self.sandboxes, "secrets": self.secrets, "unanswered": self._unanswered}
        self._provider.note(self.box_id, {"format": 1, "guest": self.guest, "capture": self.capture, **facts})

    def note_capture(self, image: str | None) -> None:
        self.capture = image
        self.note()

    async def hold(self, client: Client, name: str, credential: Credential) -> None:
        self.secrets.append(name)
        self.note()
        hosts, purpose = domains(credential.routes), f"For {self.box_id} alone."

        async def store() -> None:
            await client.secrets.set(name, credential.value, allowed_domains=hosts, description=purpose)

        try:
            await finish(ask(store, v2.BadRequestError))
        except v2.BadRequestError as error:
            why = "its value is not fit" if credential.value in error.message else said(error)
            raise InvalidArgument(f"Daytona won't hold the secret {credential.name}: {why}.") from None

    async def make(self, client: Client, shape: Shape, image: str | None, seconds: float) -> v2.AsyncSandbox:
        # A project's defaults may pause a box, which keeps it for ever, or end it when it seems idle.
        life: v2.LifecyclePolicyOptions = {
            "timeout_seconds": math.ceil(seconds),
            "on_timeout": "delete",
            "idle_expiry_seconds": v2.DISABLED,
        }
        # With the same key, a second try gives the sandbox of the first.
        key = f"{self.box_id}-{os.urandom(4).hex()}"

        async def create() -> v2.AsyncSandbox:
            before, self._unanswered = self._unanswered, True
            self.note()
            try:
                native = await client.create(
                    image,
                    lifecycle_policy=life,
                    idempotency_key=key,
                    wait_seconds=0,
                    create_timeout_seconds=_BOOT_TIME,
                    **shape.arguments(),
                )
                self.sandboxes.append(native.id)
                self._unanswered = False
                return native
            except v2.SandboxTerminalStateError as error:
                self.sandboxes.append(error.sandbox_id)
                self._unanswered = False
                raise
            except v2.DaytonaError as error:
                if 400 <= (error.status_code or 0) < 500 and error.status_code != 408:
                    self._unanswered = before
                raise
            finally:
                self.note()

        try:
            native = await finish(ask(create, v2.BadRequestError, v2.ImageNotFoundError))
        except v2.ImageNotFoundError:
            raise InvalidArgument("Daytona no longer has that snapshot. Delete it here too.") from None
        except v2.BadRequestError as error:
            raise Unsupported(f"Daytona won't make that box: {said(error)}.") from None
        if native.state != "started":
            with translated():
                await native.wait(timeout=_BOOT_TIME)
        return native

    async def look(self, client: Client) -> list[v2.AsyncSandbox]:
        """The sandboxes that are not deleted. A rollback on another machine may have made one."""
        waits = _WAITS_FOR_SEARCH if self.foreign or self._unanswered else ()
        for wait in (*waits, None):
            found = [native.id for native in await labelled(client, {"sandlot-id": self.box_id})]
            fresh = await refreshed(client, dict.fromkeys([*found, *reversed(self.sandboxes)]))
            if fresh or wait is None:
                break
            await asyncio.sleep(wait)
        self.sandboxes, self._unanswered = [native.id for native in reversed(fresh)], False
        return fresh

    async def delete(self, client: Client) -> None:
        try:
            if self._unanswered:
                await self.look(client)
            for sandbox in list(self.sandboxes):
                await self.drop(client, sandbox)
        finally:
            # Whatever became of the sandbox, it must lose the use of these.
            while self.secrets:
                await find(lambda: client.secrets.delete(self.secrets[-1]))
                self.secrets.pop()

    async def drop(self, client: Client, sandbox: str) -> None:
        await find(lambda: client.delete(sandbox))
        self.sandboxes.remove(sandbox)

    async def keep_only(self, client: Client, wanted: str) -> None:
        for sandbox in [each for each in self.sandboxes if each != wanted]:
            # If this fails, it goes with the box, or when its time is up.
            with log_failure("A sandbox at Daytona"):
                await ask(lambda: self.drop(client, sandbox))  # noqa: B023


async def labelled(client: Client, labels: dict[str, str]) -> list[v2.AsyncSandbox]:
    """sandlot's own sandboxes, newest first, as they were a moment ago."""
    with translated():
        found = client.search_iter(labels={**labels, "sandlot-box": "true"}, limit=200)
        return [native async for native in found if native.state not in GONE]


async def refreshed(client: Client, ids: Iterable[str]) -> list[v2.AsyncSandbox]:
    fresh = [await find(lambda: client.get(each)) for each in ids]  # noqa: B023
    return [native for native in fresh if native and native.state not in GONE]


async def held_secrets(client: Client, box_id: str | None) -> list[v2.Secret]:
    """Those of one box, or of all."""
    prefix = "SANDLOT_" if box_id is None else secret_name(box_id, "")
    found: list[v2.Secret] = []
    cursor = None
    # A key that may not read secrets has made none.
    with contextlib.suppress(v2.ForbiddenError), translated(v2.ForbiddenError):
        while True:
            page = await client.secrets.search(name_prefix=prefix, cursor=cursor)
            found += (secret for secret in page.items if owner_of(secret))
            if not (cursor := page.next_cursor):
                break
    return found


def owner_of(secret: v2.Secret) -> str | None:
    """The id of the box that sandlot made it for. The name alone might be somebody else's choice."""
    box_id = (secret.description or "").removeprefix("For ").removesuffix(" alone.")
    ours = box_id.startswith("daytona-") and secret.name.startswith(secret_name(box_id, ""))
    return box_id if ours else None
