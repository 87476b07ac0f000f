"""Stopping a kept box whose keeper speaks another version of the protocol, so that this one can start it."""

import asyncio
import contextlib
import logging
import os
import signal
from collections.abc import Sequence

from ...base.errors import InvalidArgument, Unsupported
from ...base.loop import clock
from ...network import stored
from ...network.secret import Secret
from ...state import box_records

_STOP_TIME = 120.0
_log = logging.getLogger("sandlot")


async def stop_keeper(record: box_records.Record, secrets: Sequence[Secret] | None) -> None:
    """`secrets` are what the box will be started with, or None if it is to be removed."""
    box_id, pid = record["id"], record["pid"]
    if not record["keep"]:
        raise Unsupported(
            f"The box {box_id} belongs to process {pid}, which runs another version of sandlot. "
            "Use that version, or restart that program."
        )
    if secrets is not None:
        what = f"The box {box_id} was started by another version of sandlot"
        if missing := sorted(record["secrets"].keys() - {secret.name for secret in secrets}):
            raise InvalidArgument(
                f"{what}, and must be restarted. Secrets are never stored, so attach it with "
                f"secrets=[...] for {', '.join(missing)}. Until then it goes on as it is."
            )
        stored.check_secrets(record["access"], secrets, complete=True)
        _log.warning("%s, so it is restarted. It keeps its files, but its processes end.", what)
    # At this signal a keeper of any version stops its box, and leaves the files.
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGTERM)
    deadline = clock() + _STOP_TIME
    while box_records.is_running(record):
        if clock() > deadline:
            raise Unsupported(f"The keeper of {box_id}, process {pid}, did not stop. End it, and try again.")
        await asyncio.sleep(0.02)
