"""Why a command ended, in a word and in a sentence that a model can act on."""

from ..base import signals
from ..base.sizes import format_size
from ..boxes.interface import Exit
from ..model.info import Info
from ..model.results import Reason
from ..model.spec import LimitName

_TIMED_OUT = 124
_LESS = "Work on less data at a time or with fewer processes, or use a box with more memory."


def verdict(end: Exit, info: Info, timed_out_after: float | None) -> tuple[int, Reason, str]:
    code = end.status if end.status >= 0 else 128 - end.status
    if end.stopped_for == "asked" and timed_out_after is not None:
        what = f"The command timed out after {timed_out_after:g} s, and was stopped with all that it started."
        advice = "Give it a longer timeout, or run it in the background with its output sent to a file."
        if end.short_of_memory:
            advice = (
                f"Before that, a process was killed for lack of memory ({_limit(info, 'memory')}). {_LESS}"
            )
        return _TIMED_OUT, "timeout", f"{what} {advice}"
    if end.stopped_for == "memory":
        what = f"The command ran out of memory ({_limit(info, 'memory')})"
        return code, "memory", f"{what}, and it or one of its processes was killed. {_LESS}"
    if end.stopped_for == "disk":
        what = f"The command was stopped because disk space ran out ({_limit(info, 'disk')})."
        return code, "disk", f"{what} Delete files, or use a box with more disk."
    if end.status < 0:
        return code, "signal", f"The command was ended by {_signal_name(-end.status)}."
    if end.output_cut:
        what = f"The command exited with code {code}, but a process that it started had more to write."
        return code, "exited", f"{what} That output is missing: send it to a file, or `wait` for the process."
    return code, "exited", ""


def _limit(info: Info, name: LimitName) -> str:
    size = info.limits[name].value
    return f"the box's {name} limit is {format_size(size)}" if size else "the host has no more"


def _signal_name(number: int) -> str:
    return signals.LINUX_NAMES.get(number, f"signal {number}")
