"""Reads and changes the network policy in the record of a stopped box, which needs none of its secrets."""

import dataclasses
from functools import partial

from ..base.loop import in_thread
from ..model.spec import restore_spec
from ..network import additions, stored
from ..network.access import AccessRequest, ResolvedAccess
from ..network.policy import Policy
from ..network.provider_egress import enforced_by_service
from ..providers import discovery
from ..state import box_records
from ..state.locks import locked


def find(box_id: str) -> box_records.Record | None:
    """The record of a box that has stopped, and was created with a network. This blocks.

    Any other box starts without secrets, and only then is it known whether it can enforce a policy.
    """
    record = box_records.look_up(box_id)
    access = record.get("access")
    has_network = access and (access["rules"] or access["secrets"])
    return record if has_network and not box_records.is_running(record) else None


async def read_access(record: box_records.Record) -> ResolvedAccess:
    """What the box may reach when it starts again, apart from the hosts of its secrets."""
    access = record.get("access")
    return await stored.restore({**access, "secrets": []}, ()) if access else ResolvedAccess()


async def change(record: box_records.Record, request: AccessRequest, *, allow: bool) -> list[str] | None:
    """Allow or disallow for a box that `find` gave, and return the warnings.

    Returns None, and changes nothing, if the box has started or its record has changed meanwhile.
    """
    spec = restore_spec(record["spec"], name=record["name"], labels=record["labels"])
    if discovery.load(record["provider"]).own_egress and spec.options.get("egress") != "host":
        raise enforced_by_service(record["provider"])
    access = await read_access(record)
    if allow:
        new = await additions.resolve_new(access, request)
        added, warnings = [*access.added, *new], additions.still_denied(access, new)
    else:
        added = additions.without(access, request)
        rules = [rule for each in (access, *added) for rule in each.rules]
        warnings = additions.still_allowed(Policy(rules), request)
    entries = stored.store(dataclasses.replace(access, added=added))["added"]
    return warnings if await in_thread(partial(_replace_added, record, entries)) else None


def _replace_added(record: box_records.Record, entries: list[stored.Stored]) -> bool:
    # A keeper takes this lock to start the box.
    with locked("records"):
        if box_records.look_up(record["id"]) != record or box_records.is_running(record):
            return False
        box_records.save(record | {"access": {**(record["access"] or {}), "added": entries}})
    return True
