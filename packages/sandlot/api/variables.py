"""The caller's side of a cell's `inputs` and `outputs`. Only this side decodes what a box has sent."""

import asyncio
import contextlib
import functools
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
from . import trial_decode

T = TypeVar("T")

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
        self._received: dict[str, list[bytes]] = {}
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
        self._received.setdefault(name, []).append(chunk)

    async def decode(self, error: str | None, timeout: float | None) -> dict[str, Any]:
        """Return the cell's `outputs`, and its `error` with a line for each output that is missing."""
        whole = [name for name, size in self._sizes.items() if sum(map(len, self._received[name])) == size]
        outputs: dict[str, Any] = {}
        # If there is an error, it says why.
        problems = {name: "it was not sent" for name in self._outputs if name not in whole and error is None}
        if whole:
            with contextlib.suppress(TimeoutError):
                await _in_thread(functools.partial(self._decode, whole, outputs, problems), timeout)
        # Copies, since after a timeout the thread may still be at work.
        outputs, problems = outputs.copy(), problems.copy()
        late = {name: "decoding it took longer than the timeout" for name in whole if name not in outputs}
        lines = [f"`{name}` can't come out of the box: {why}." for name, why in (late | problems).items()]
        return {"outputs": outputs, "error": "\n".join(filter(None, [error, *map(printable, lines)])) or None}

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

    def _decode(
        self, names: list[str], outputs: dict[str, Any], problems: dict[str, str], budget: Budget
    ) -> None:
        for name in names:
            chunks = self._received.pop(name)
            budget.trial = functools.partial(trial_decode.check, chunks, budget.left, budget)
            try:
                outputs[name] = values.load(Stream(chunks), budget, values.INSTALL_ON_HOST)
            except CannotCross as error:
                if budget.cancelled:
                    return
                problems[name] = error.describe(name)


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


async def _in_thread(work: Callable[[Budget], T], timeout: float | None = None) -> T:
    """Do seconds of work without blocking an event loop. If the caller is cancelled, the work ends soon."""
    budget = Budget()

    async def wait() -> T:
        async with asyncio.timeout(timeout):
            return await shielded(run_in_own_thread(lambda: work(budget), "sandlot-variables"))

    try:
        return await on_loop(wait())
    finally:
        # The trial refers to the budget, and would keep its bytes until the next garbage collection.
        budget.cancelled, budget.trial = True, None
