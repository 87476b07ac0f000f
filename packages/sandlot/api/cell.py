"""The caller's side of `box.python`, and its results."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ..base.errors import InvalidArgument, TooLarge
from ..base.loop import on_loop
from ..keeper.interface import Keeper, new_key
from ..model import arguments
from ..model.results import Chunk
from .process import stream_decoders


@dataclass(frozen=True, repr=False)
class Display:
    """Something that a cell showed, such as a figure or a table. Its HTML and SVG are untrusted."""

    data: dict[str, str | bytes]
    """Each form of it, by MIME type. PDF and images other than SVG are bytes, and the rest is text."""
    is_value: bool = False
    """Whether this is the rich form of the cell's `value`."""

    def __repr__(self) -> str:
        return f"<Display {', '.join(self.data)}>"


@dataclass(frozen=True, kw_only=True, repr=False)
class Cell:
    """The result of `box.python`: how the code ended, and what it printed and displayed."""

    value: str | None = None
    """The `repr` of the last expression. None if there is none, or it was None."""
    stdout: str = ""
    stderr: str = ""
    output: str = ""
    """Both streams, in the order they came."""
    error: str | None = None
    """None if all went well. Otherwise the traceback or, failing that, the explanation."""
    displays: list[Display] = field(default_factory=list)
    outputs: dict[str, Any] = field(default_factory=dict, compare=False)
    """The value of each variable in `outputs=`, by name. If one is missing, `error` says why."""
    reason: Literal["finished", "timeout", "memory", "disk", "crash", "rollback"] = "finished"
    """Why it ended. A cell that raised an exception has `"finished"` too."""
    restarted: bool = False
    """Whether earlier cells' variables were lost, during this cell or since the last one."""
    explanation: str = ""
    """After a restart, or for any reason but "finished": what happened, and what is left."""
    refusals: tuple[str, ...] = ()
    """What the network policy refused while it ran, and how to allow that."""
    hint: str = ""
    """If it tried something that can't work in a box: a sentence that says why, and what to do instead."""
    truncated: bool = False
    duration: float = 0.0

    @property
    def notes(self) -> tuple[str, ...]:
        """All that a model should be told beside the output: `refusals`, `explanation` and `hint`."""
        return tuple(filter(None, (*self.refusals, self.explanation, self.hint)))

    @property
    def ok(self) -> bool:
        """Whether the code ran to its end without an exception, and all of its variables crossed."""
        return self.error is None

    def __repr__(self) -> str:
        texts = {name: getattr(self, name) for name in ("value", "output", "error", "explanation", "hint")}
        parts = [
            f"{name}={text if len(text) <= 400 else f'{text[:200]}...{text[-200:]}'!r}"
            for name, text in texts.items()
            if text
        ]
        parts += [f"displays={self.displays!r}"] if self.displays else []
        parts += [f"outputs=<{', '.join(self.outputs)}>"] if self.outputs else []
        return f"Cell({', '.join([f'reason={self.reason!r}', *parts])})"


async def run(
    keeper: Keeper,
    code: str,
    inputs: Mapping[str, object] | None,
    outputs: str | Iterable[str],
    timeout: arguments.Seconds | None,
    max_output: int,
    on_output: Callable[[Chunk], object] | None,
    on_display: Callable[[Display], object] | None,
) -> Cell:
    """Run one cell, and call the callbacks in the caller's thread or task as its output arrives."""
    if not isinstance(code, str):
        raise InvalidArgument(f"code must be a string, not {type(code).__name__}.")
    if len(code) > arguments.MAX_COMMAND_SIZE:
        raise TooLarge("code is over 16 MiB. Write the data in it to a file in the box, and read that.")
    arguments.text("code", code)
    arguments.callback("on_output", on_output, "Chunk")
    arguments.callback("on_display", on_display, "Display")
    seconds, max_bytes = arguments.timeout(timeout), arguments.count("max_output", max_output)
    decoders = stream_decoders()
    live = on_output is not None or on_display is not None
    variables = None
    if inputs is not None or not (isinstance(outputs, tuple | list) and len(outputs) == 0):
        from .variables import Variables

        variables = Variables(inputs, outputs)
        keeper.check()
        await variables.encode(keeper.info.limits["memory"].value)
    interpreter, key = keeper.interpreter, new_key()
    try:
        await on_loop(interpreter.begin(key, code, seconds, max_bytes, live))
        if variables:
            await variables.send(interpreter, key)
        while "cell" not in (update := await on_loop(interpreter.next(key))):
            for kind, content in update["output"]:
                if kind == "display":
                    await notify(on_display, Display(**content))
                elif variables and kind == "variable":
                    variables.receive(*content)
                else:
                    await notify(on_output, Chunk(kind, content, decoders[kind].decode(content)))
    except BaseException:
        await on_loop(interpreter.cancel(key), cancellable=False)
        raise
    for stream, decoder in decoders.items():
        if rest := decoder.decode(b"", final=True):
            await notify(on_output, Chunk(stream, b"", rest))
    fields = update["cell"]
    if variables:
        fields |= await variables.decode(fields["error"], seconds)
    displays = [Display(**display) for display in fields["displays"]]
    return Cell(**fields | {"displays": displays})


async def notify(callback: Callable[[Any], object] | None, update: object) -> None:
    """Call a user's callback, which may be async or missing."""
    handled = None if callback is None else callback(update)
    if inspect.isawaitable(handled):
        await handled
