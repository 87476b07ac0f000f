"""`diff(since=...)` and `fork(fork_point=...)`: finding the earlier files, and a box to read them in."""

import contextlib
import dataclasses
from collections.abc import AsyncIterator, Mapping
from typing import Any

from ..base.errors import InvalidArgument
from ..base.loop import on_loop
from ..keeper.interface import CreateRequest, Keeper
from ..keeper.local import LocalKeeper
from ..model.spec import with_identity
from ..providers import discovery
from ..state import box_records
from .snapshot import look_up


def fork_point_of(id_or_name: object, provider: str) -> Mapping[str, Any]:
    """Return the state of the files that a fork was made with."""
    record = box_records.look_up(id_or_name)
    if "fork_point" not in record:
        raise InvalidArgument(
            f"{record['name'] or record['id']} is not a fork, or an earlier sandlot made it. "
            "To compare it with a snapshot, give the snapshot's id."
        )
    if record["provider"] != provider:
        raise InvalidArgument(f"That fork is a {record['provider']} box, and this is not one.")
    return record["fork_point"]


def resolve_since(keeper: Keeper, since: object) -> tuple[str, Mapping[str, Any]]:
    """Return "fork" or a snapshot's id, and the state of those files."""
    keeper.check()
    provider = keeper.info.provider
    if since == "fork":
        return "fork", fork_point_of(keeper.id, provider)
    record = look_up(since)
    if record["provider"] != provider:
        raise InvalidArgument(f"That snapshot is of a {record['provider']} box, and this is not one.")
    return record["id"], record["state"]


@contextlib.asynccontextmanager
async def earlier_box(keeper: Keeper, state: Mapping[str, Any]) -> AsyncIterator[Keeper]:
    """A temporary box like `keeper`'s, which has the files of `state`, and no network or secrets."""
    spec = with_identity(await on_loop(keeper.spec()), name=None, labels=None, keep=False, ttl=None)
    spec = dataclasses.replace(spec, snapshot=state, fork_point=None, audit="off")
    earlier = LocalKeeper()
    try:
        await on_loop(earlier.create(CreateRequest([discovery.load(keeper.info.provider)], spec, None)))
        yield earlier
    finally:
        await on_loop(earlier.destroy(), cancellable=False)
