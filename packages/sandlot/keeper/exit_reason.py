"""Why a command ended, in a word and in a sentence that a model can act on."""

from ..base import signals
from ..base.sizes import format_size
from ..boxes.interface import Exit
from ..model.info import Info
from ..model.results import Reason
from ..model.spec import LimitName

_TIMEOUT_EXIT_CODE = 124
_USE_LESS = "Work on less data at a time or with fewer processes, or use a box with more memory."


def explain_exit(end: Exit, info: Info, timed_out_after: float | None) -> tuple[int, Reason, str]:
    """Return a result's `exit_code`, `reason` and `explanation`."""
    code = end.status if end.status >= 0 else 128 - end.status
    if end.stopped_for == "asked" and timed_out_after is not None:
        what = f"The command timed out after {timed_out_after:g} s, and was stopped with all that it started."
        advice = "Give it a longer timeout, or run it in the background with its output sent to a file."
        if end.short_of_memory:
            limit = _limit(info, "memory")
            advice = f"Before that, a process was killed for lack of memory ({limit}). {_USE_LESS}"
        return _TIMEOUT_EXIT_CODE, "timeout", f"{what} {advice}"
    if end.stopped_for == "memory":
        what = f"The command ran out of memory ({_limit(info, 'memory')})"
        return code, "memory", f"{what}, and it or one of its processes was killed. {_USE_LESS}"
    if end.stopped_for == "disk":
        what = f"The command was stopped because disk space ran out ({_limit(info, 'disk')})."
        return code, "disk", f"{what} Delete files, or use a box with more disk."
    if end.status < 0:
        name = signals.LINUX_NAMES.get(-end.status, f"signal {-end.status}")
        return code, "signal", f"The command was ended by {name}."
    if end.output_cut:
        what = f"The command exited with code {code}, but a process that it started had more to write."
        return code, "exited", f"{what} That output is missing: send it to a file, or `wait` for the process."
    return code, "exited", ""


def _limit(info: Info, name: LimitName) -> str:
    size = info.limits[name].value
    return f"the box's {name} limit is {format_size(size)}" if size else "the host has no more"
