"""Asks the user about the hosts that a box's network policy would refuse."""

import contextlib

from sandlot import Conflict, Refusal, RefusalWatch, Unsupported

from ._owner import ManagedBox
from ._questions import ANSWER_TIME, literal


async def watch(managed: ManagedBox) -> None:
    """From now on, hold such a connection until the user has answered."""
    box, owner = managed.box, managed.owner
    watcher: RefusalWatch | None = None

    async def decide(refusal: Refusal) -> bool:
        is_busy = managed.calls or any(job.running and job.box_id == box.id for job in owner.jobs.values())
        if managed.is_kept and watcher and not is_busy:
            # It may be another program's, which must not wait for this server's next call.
            managed.watching = None
            await watcher.aclose()
            return False
        preset = None if refusal.private else refusal.preset
        if preset in box.info.added:
            # It leads to a mirror, and the refusal says how to use that.
            return False
        if not await owner.questions.confirm(box.id, _message(refusal, preset), f"Allow {preset or 'it'}"):
            return False
        owner.notify(f"The user has allowed {preset or refusal}.")
        if preset:
            await box.allow(preset)
        return not preset

    try:
        with contextlib.suppress(Unsupported):
            watcher = await box.on_refusal(decide, timeout=ANSWER_TIME)
    except Conflict:
        # Another server, or `sandlot allow --ask`, has the questions for now. The next call tries again.
        managed.watching = None


def _message(refusal: Refusal, preset: str | None) -> str:
    where = ", which is on your own machine or a private network" * refusal.private
    what = f"all the hosts of {literal(preset)}, such as " if preset else ""
    return (
        f"Let the sandbox connect to {what}{literal(str(refusal))}{where}, for as long as it lasts? "
        "It could also send there any file that you have shared with it."
    )
