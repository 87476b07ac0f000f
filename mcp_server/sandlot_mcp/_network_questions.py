"""Asks the user about the hosts that a box's network policy would refuse."""

import contextlib
from collections.abc import Callable

from sandlot import AsyncSandbox, Conflict, Refusal, Unsupported

from ._questions import ANSWER_TIME, Questions, literal


async def watch(box: AsyncSandbox, questions: Questions, notify: Callable[[str], None]) -> bool:
    """From now on, hold such a connection until the user has answered. `notify` tells the model of a yes.

    Returns False if another server, or `sandlot allow --ask`, has the questions for now.
    """

    async def decide(refusal: Refusal) -> bool:
        preset = None if refusal.private else refusal.preset
        if preset in box.info.added:
            # It leads to a mirror, and the refusal says how to use that.
            return False
        if not await questions.confirm(box.id, _message(refusal, preset), f"Allow {preset or 'it'}"):
            return False
        notify(f"The user has allowed {preset or refusal}.")
        if preset:
            await box.allow(preset)
        return not preset

    try:
        with contextlib.suppress(Unsupported):
            await box.on_refusal(decide, timeout=ANSWER_TIME)
    except Conflict:
        return False
    return True


def _message(refusal: Refusal, preset: str | None) -> str:
    where = ", which is on your own machine or a private network" * refusal.private
    what = f"all the hosts of {literal(preset)}, such as " if preset else ""
    return (
        f"Let the sandbox connect to {what}{literal(str(refusal))}{where}, for as long as it lasts? "
        "It could also send there any file that you have shared with it."
    )
