"""Listing a user's boxes, and deleting what ended boxes left behind."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from ..audit import store as audit_store
from ..base.errors import SandlotError
from ..base.loop import in_thread, on_loop, run_sync
from ..model import arguments
from ..providers import discovery
from ..providers.base import Provider
from ..providers.labels import Listed
from ..state import box_records, snapshot_records
from ..state.home import state_folder, state_home


@dataclass(frozen=True, kw_only=True)
class SandboxRecord:
    """A box, as `Sandbox.list` found it."""

    id: str
    name: str | None
    provider: str
    labels: Mapping[str, str]
    keep: bool
    state: Literal["running", "stopped"]
    """A kept box is stopped after a reboot, or the death of its keeper. `attach` starts it again."""
    created: datetime
    expires: datetime | None
    secrets: Mapping[str, tuple[str, ...]]
    """Each secret's name, and its hosts."""


async def find(provider: object, labels: object) -> list[SandboxRecord]:
    """List the boxes in the records, and those that a named provider reports. Call it on the I/O thread."""
    wanted = arguments.labels(labels).items()
    names = [each.name for each in _named(provider)]
    found = await in_thread(lambda: list(map(_from_record, box_records.records())))
    for name in names:
        if (listed := await discovery.load(name).list(dict(wanted))) is not None:
            known = {box.id: box for box in found}
            found = [box for box in found if box.provider != name]
            found += (known.get(each.id) or _from_listed(each, name) for each in listed)
    found.sort(key=lambda box: box.created)
    return [box for box in found if wanted <= box.labels.items() and (not names or box.provider in names)]


def gc(provider: str | None = None) -> list[str]:
    """Delete what expired boxes and killed programs left behind, and return those boxes' ids.

    Running and kept boxes stay, as do snapshots and their images. If you name a `provider`, it is also
    searched for boxes that other machines abandoned. A failure is raised once all the rest is deleted.
    """
    return run_sync(on_loop(_collect(_named(provider or None)), cancellable=False))


def _named(provider: object) -> list[Provider]:
    """The providers that must be asked. "auto" makes only local boxes, which the records know."""
    return [] if provider is None or str(provider).strip().lower() == "auto" else discovery.choose(provider)


async def _collect(named: list[Provider]) -> list[str]:
    from ..builder import cache as builds
    from ..images import store
    from ..transfer.host import backup

    cleared = await in_thread(lambda: box_records.clear(box_records.leftovers()))
    await in_thread(audit_store.collect)
    await in_thread(backup.sweep)
    await in_thread(snapshot_records.clear_draft)
    await in_thread(builds.collect)
    # First, since what a killed export or load has left there may hold layers.
    await in_thread(store.collect)
    for name in ("bubblewrap", "qemu"):
        await discovery.load(name).collect()
    failures: list[SandlotError] = []
    for name in sorted(await in_thread(_providers_with_work) | {each.name for each in named}):
        try:
            provider = discovery.load(name)
            try:
                cleared += await provider.sweep(everywhere=provider in named)
            except SandlotError as error:
                failures.append(error)
            await provider.collect()
        except SandlotError as error:
            failures.append(error)
    if failures:
        failures[0].args = (" ".join(map(str, failures)),)
        raise failures[0]
    return sorted(set(cleared))


def _providers_with_work() -> set[str]:
    """Name the providers that have a box or a pending delete. Others' SDKs need not load."""
    claimed = {path.name.rpartition("-")[0] for path in state_folder("claims").iterdir()}
    pending = {name for name in discovery.installed() if any(state_home().glob(f"{name}-*/*"))}
    return claimed | pending


def _from_listed(box: Listed, provider: str) -> SandboxRecord:
    return SandboxRecord(
        id=box.id,
        name=box.name,
        provider=provider,
        labels=box.labels,
        keep=box.keep,
        state="running" if box.running else "stopped",
        created=datetime.fromtimestamp(box.created, UTC),
        expires=datetime.fromtimestamp(box.expires, UTC) if box.expires else None,
        secrets={},
    )


def _from_record(record: box_records.Record) -> SandboxRecord:
    return SandboxRecord(
        id=record["id"],
        name=record["name"],
        provider=record["provider"],
        labels=record["labels"],
        keep=record["keep"],
        state="running" if box_records.is_running(record) else "stopped",
        created=datetime.fromtimestamp(record["created"], UTC),
        expires=datetime.fromtimestamp(record["expires"], UTC) if record["expires"] else None,
        secrets={name: tuple(hosts) for name, hosts in record["secrets"].items()},
    )
