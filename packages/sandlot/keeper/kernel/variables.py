"""The kernel's side of a cell's `inputs` and `outputs`."""

from __future__ import annotations

import json
import unicodedata
from typing import Any, BinaryIO

from . import values, wire
from .value_format import Budget, CannotCross, Stream

_HOW_TO_INSTALL = "Run `%pip install {0}` in an earlier cell"


class Variables:
    """The variables of one cell. Creating this reads the inputs' bytes, which follow the cell's code."""

    def __init__(self, manifest: bytes, requests: BinaryIO, sender: wire.Sender) -> None:
        self._sender = sender
        sizes, self._outputs = json.loads(manifest)
        self._inputs = {name: Stream() for name in sizes}
        self.is_complete = True
        for name, stream in self._inputs.items():
            while stream.size < sizes[name]:
                chunk = requests.read(int.from_bytes(requests.read(4), "big"))
                if not chunk:
                    # The cell was stopped.
                    self.is_complete = False
                    return
                stream.append(chunk)

    def set_inputs(self, namespace: dict[str, Any]) -> bool:
        """Set all of the inputs. If one can't be set, set none, tell the host why, and return False."""
        loaded = {}
        for name, stream in self._inputs.items():
            try:
                loaded[_as_in_code(name)] = values.load(stream, Budget(float("inf")), _HOW_TO_INSTALL)
            except CannotCross as error:
                self._report(f"The cell did not run. `{name}` can't go into the box: {error.describe(name)}.")
                return False
        namespace.update(loaded)
        return True

    def send_outputs(self, namespace: dict[str, Any]) -> None:
        """Send each output that can cross, and say why the others can't."""
        budget = Budget()
        for name in self._outputs:
            try:
                if _as_in_code(name) not in namespace:
                    raise CannotCross("is not defined there")
                stream = values.dump(namespace[_as_in_code(name)], budget)
            except CannotCross as error:
                self._report(f"`{name}` can't come out of the box: {error.describe(name)}.")
                continue
            self._sender.send(b"variable", name.encode(), stream.size.to_bytes(8, "big"))
            for chunk in stream.chunks():
                self._sender.send(b"chunk", chunk)

    def _report(self, problem: str) -> None:
        self._sender.send(b"problem", wire.encode(problem))


def _as_in_code(name: str) -> str:
    # Python does this to every name in its source, so the micro sign becomes a Greek letter.
    return unicodedata.normalize("NFKC", name)
