"""The keeper's account of the variables that cross for one cell. It passes their bytes on, unread."""

import json

from ..kernel import wire

_MAX_PROBLEM = 1000


class CellVariables:
    """What the caller has declared, and what has crossed. The kernel may send only what was asked for."""

    def __init__(self, inputs: dict[str, int], outputs: list[str]) -> None:
        self.inputs = inputs
        """The size of each input."""
        self.outputs: dict[str, int] = {}
        """The size of each output that has come in full."""
        self.problems: list[str] = []
        """What the kernel says about the variables that can't cross."""
        self.manifest = json.dumps([inputs, outputs]) if inputs or outputs else ""
        self.pending: bytes | None = None
        """The chunk of an input that the kernel gets next."""
        self._wanted = set(outputs)
        self._max_problems = len(outputs) + bool(inputs)
        self._name, self._size, self._left = "", 0, 0

    def accept(self, message: list[bytes]) -> tuple[str, int, bytes] | None:
        """Check a message from the kernel. For a chunk, return its variable's name and size, and it."""
        match message:
            case [b"problem", text] if len(self.problems) < self._max_problems:
                self.problems.append(text[:_MAX_PROBLEM].decode(errors="replace"))
            case [b"variable", name, size] if not self._left and len(size) == 8:
                self._name = name.decode(errors="replace")
                self._size = self._left = int.from_bytes(size)
                room = wire.MAX_VARIABLE_BYTES - sum(self.outputs.values())
                if self._name not in self._wanted or not 0 < self._size <= room:
                    raise wire.BadMessage
                self._wanted.remove(self._name)
            case [b"chunk", data] if 0 < len(data) == min(self._left, wire.VARIABLE_CHUNK):
                self._left -= len(data)
                if not self._left:
                    self.outputs[self._name] = self._size
                return self._name, self._size, data
            case _:
                raise wire.BadMessage
        return None
