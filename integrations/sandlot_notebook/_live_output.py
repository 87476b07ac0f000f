"""A box's output, shown as it comes."""

import re
import sys

from sandlot import Chunk, printable

from ._advice import for_notebook

# A notebook keeps all that it is shown, in the page and in its file.
MAX_SHOWN = 1 << 20
_TAIL = 4000
_CONTROL = re.compile(r"(\x1b\[[0-?]{0,40}[@-~]|[\r\b])")
_UNFINISHED = re.compile(r"\x1b(\[[0-?]{0,40})?\Z")
_HARMLESS = re.compile(r"\x1b\[[0-9;]*m|[\r\b]")


class LiveOutput:
    """Prints output with its colours and progress bars. It drops other escapes, as a terminal obeys them."""

    def __init__(self) -> None:
        self._unfinished = {"stdout": "", "stderr": ""}
        self._count = 0
        self._tail = ""

    def show(self, chunk: Chunk) -> None:
        text = self._unfinished[chunk.stream] + chunk.text
        whole = found.start() if (found := _UNFINISHED.search(text)) else len(text)
        text, self._unfinished[chunk.stream] = text[:whole], text[whole:]
        room = max(0, MAX_SHOWN - self._count)
        self._count += len(text)
        self._tail = (self._tail + text[room:])[-_TAIL:]
        # A kernel sends this on several times a second by itself. A flush for each chunk would flood it.
        getattr(sys, chunk.stream).write(_drop_unsafe_escapes(for_notebook(text[:room])))

    def close(self) -> None:
        if (left_out := self._count - MAX_SHOWN - len(self._tail)) > 0:
            print(f"\n[... {left_out:,} characters left out ...]")
        print(_drop_unsafe_escapes(self._tail), end="")
        flush()


def flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


def _drop_unsafe_escapes(text: str) -> str:
    parts = _CONTROL.split(text)
    parts[::2] = map(printable, parts[::2])
    parts[1::2] = (part if _HARMLESS.fullmatch(part) else "" for part in parts[1::2])
    return "".join(parts)
