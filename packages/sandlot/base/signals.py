"""Linux's signal names, which a box uses. macOS numbers signals differently, and Windows lacks most."""

import signal

_NAMES = (
    "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP TTIN "
    "TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS"
)
LINUX_NAMES = {number: f"SIG{name}" for number, name in enumerate(_NAMES.split(), 1)}


def name_of(given: object) -> str | None:
    """Return a signal's name, or None. A number is read as this machine's, if it has that signal."""
    here = {each.value: each.name for each in signal.Signals}
    if isinstance(given, int):
        return here.get(given) or LINUX_NAMES.get(given)
    if isinstance(given, str) and given in signal.Signals.__members__:
        return signal.Signals[given].name
    return str(given) if given in LINUX_NAMES.values() else None
