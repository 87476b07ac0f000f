"""The caller's side of a cell's `inputs` and `outputs`. Only this side decodes what a box has sent."""

import keyword
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from ..base.errors import InvalidArgument, TooLarge
from ..base.loop import on_loop, run_in_own_thread, shielded
from ..base.printable import printable
from ..base.sizes import format_size
from ..keeper.interface import InterpreterHandle
from ..keeper.kernel import values
from ..keeper.kernel.value_format import Budget, CannotCross, OverLimit, Stream

T = TypeVar("T")

_HOW_TO_INSTALL = "Install it on the host, outside the box, with `pip install {0}`"
_MAX_VARIABLES = 1000


class Variables:
    """The variables of one call of `box.python`. Call the methods in the order in which they are defined."""

    def __init__(self, inputs: Mapping[str, object] | None, outputs: str | Iterable[str]) -> None:
        if not isinstance(inputs, Mapping | None):
            raise InvalidArgument(
                f'inputs must be a dict, such as {{"df": df}}, not {type(inputs).__name__}.'
            )
        if not isinstance(outputs, Iterable) or isinstance(outputs, Mapping | bytes):
            raise InvalidArgument(f"outputs must be a list of names, not {type(outputs).__name__}.")
        self._inputs = dict(inputs or {})
        _check_names("inputs", self._inputs)
        self._outputs = _check_names("outputs", [outputs] if isinstance(outputs, str) else outputs)
        self._encoded: dict[str, Stream] = {}
        self._received: dict[str, Stream] = {}
        self._sizes: dict[str, int] = {}

    async def encode(self, box_memory: float | None) -> None:
        """Raise if an input can't cross, before the box hears of the cell."""
        if not self._inputs:
            return
        size = await _in_thread(self._encode)
        if box_memory and size > box_memory:
            # Python would be killed, and lose its other variables.
            raise TooLarge(
                f"The inputs ({', '.join(self._inputs)}) take {format_size(size)}, and the box has "
                f"{format_size(box_memory)} of memory. Create a box with more."
            )

    async def send(self, interpreter: InterpreterHandle, key: str) -> None:
        sizes = {name: stream.size for name, stream in self._encoded.items()}
        if sizes or self._outputs:
            await on_loop(interpreter.declare(key, sizes, self._outputs))
        for stream in self._encoded.values():
            for chunk in stream.chunks():
                if not await on_loop(interpreter.write(key, chunk)):
                    return

    def receive(self, name: str, size: int, chunk: bytes) -> None:
        self._sizes[name] = size
        self._received.setdefault(name, Stream()).append(chunk)

    async def decode(self, error: str | None) -> dict[str, Any]:
        """Return the cell's `outputs`, and its `error` with a line for each output that is missing."""
        outputs, problems = await _in_thread(self._decode) if self._received else ({}, [])
        if error is None:
            # Otherwise the error says why.
            absent = (name for name in self._outputs if not self._is_whole(name))
            problems += [f"`{name}` can't come out of the box: it was not sent." for name in absent]
        return {"outputs": outputs, "error": "\n".join(filter(None, [error, *problems])) or None}

    def _is_whole(self, name: str) -> bool:
        return name in self._received and self._received[name].size == self._sizes[name]

    def _encode(self, budget: Budget) -> float:
        """Return about how much memory the inputs will take in the box."""
        before = budget.left
        for name, value in self._inputs.items():
            try:
                self._encoded[name] = values.dump(value, budget)
            except CannotCross as error:
                kind = TooLarge if isinstance(error, OverLimit) else InvalidArgument
                raise kind(f"`{name}` can't go into the box: {error.describe(name)}.") from None
        return before - budget.left

    def _decode(self, budget: Budget) -> tuple[dict[str, Any], list[str]]:
        outputs, problems = {}, []
        for name in filter(self._is_whole, self._outputs):
            try:
                outputs[name] = values.load(self._received[name], budget, _HOW_TO_INSTALL)
            except CannotCross as error:
                problems.append(printable(f"`{name}` can't come out of the box: {error.describe(name)}."))
        return outputs, problems


def _check_names(argument: str, given: Iterable[str]) -> list[str]:
    names = list(given)
    for name in names:
        if not isinstance(name, str):
            raise InvalidArgument(f"{argument} takes the names of variables, not a {type(name).__name__}.")
        if not name.isidentifier() or keyword.iskeyword(name):
            raise InvalidArgument(f"{name!r:.100} in {argument} can't be a variable's name.")
    if len(names) > _MAX_VARIABLES:
        raise TooLarge(f"{argument} has more than {_MAX_VARIABLES:,} variables. Put them in a dict.")
    return list(dict.fromkeys(names))


async def _in_thread(work: Callable[[Budget], T]) -> T:
    """Do seconds of work without blocking an event loop. If the caller is cancelled, the work ends soon."""
    budget = Budget()

    async def wait() -> T:
        return await shielded(run_in_own_thread(lambda: work(budget), "sandlot-variables"))

    try:
        return await on_loop(wait())
    finally:
        budget.cancelled = True
