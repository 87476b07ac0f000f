"""`create(user=..., workdir=...)`: checking that a box can do as they ask, and preparing it."""

from collections.abc import Sequence

from ..base.errors import Unsupported
from ..model import file_replies, users
from ..toolchains.names import VENV
from .context import BoxContext

_TIMEOUT = 300.0


def check(context: BoxContext) -> None:
    """Raise `Unsupported` if the box can't have the user or the working folder that were asked for."""
    box, spec = context.box, context.spec
    if spec.workdir not in (None, box.workdir):
        raise Unsupported(
            f"This {box.info.provider} box chooses its own working folder. Leave out workdir, and pass cwd "
            "to each command."
        )
    if spec.user is not None:
        users.require(box.info)


async def prepare(context: BoxContext, pushed: Sequence[str] = ()) -> None:
    """Give the box's user the folders that it works in. Raises `InvalidArgument` if it has no such user."""
    box, user = context.box, context.spec.user
    if user is None or ((context.spec.built or {}).get("keep_owners") and not pushed):
        return
    venv = box.venv[0] if box.venv else VENV if "python" in context.spec.tools else None
    also = [venv] if venv else []
    request = {"path": box.workdir, "apart": None, "owner": user, "also": also, "pushed": list(pushed)}
    outcome, _ = await context.with_watchdog(box.file_call("adopt", request, None, 0), _TIMEOUT)
    file_replies.raise_for("prepare", request, outcome)
