"""Errors that every kind of box words in the same way."""

from ..base.errors import InvalidCwd, ProviderError, TooLarge
from ..base.sizes import format_size


def cwd_error(cwd: str | None, workdir: str, why: str) -> InvalidCwd:
    """The error for a command that can't start in `cwd`, where None means the working folder."""
    if cwd is None:
        return InvalidCwd(
            f"The working folder {workdir} can't be entered in the box: {why}. "
            'Repair it with a command that has cwd="/", or with the file calls.'
        )
    return InvalidCwd(f"cwd={cwd!r} can't be entered in the box: {why}. Relative paths start at {workdir}.")


def check_reply_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise TooLarge(f"The answer is over {format_size(max_bytes)}. Ask for a smaller part.")


def interrupted(box_id: str, why: str, *, command: bool) -> ProviderError:
    """The error for a command or a file call that was under way when the box had to be reconnected."""
    consequence = (
        "The command was stopped, its output is incomplete, and it has not been run again."
        if command
        else "It is not known whether this call took effect. Try it again."
    )
    return ProviderError(f"The connection to {box_id} was lost, since {why}, and is back. {consequence}")
