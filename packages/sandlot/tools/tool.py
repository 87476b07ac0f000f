"""What a tool is, and how its failures reach the model."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from ..api.async_sandbox import AsyncSandbox
from ..api.sandbox import Sandbox
from ..base.errors import InvalidArgument, SandboxGone, SandlotError
from .recording import record_call

MOST_TEXT = 30_000
"""The maximum length of a result's text: about 8,000 tokens, which every framework passes on whole."""


@dataclass(frozen=True, kw_only=True)
class Image:
    """An image for the model: its bytes, and a media type such as `"image/png"`."""

    data: bytes = field(repr=False)
    media_type: str


@dataclass(frozen=True, kw_only=True)
class ToolResult:
    """What a tool call returns: text, any images, and whether the call failed."""

    text: str
    """The text for the model. It is at most `MOST_TEXT` long, and says how to get what was left out."""
    is_error: bool = False
    images: tuple[Image, ...] = ()
    data: Mapping[str, Any] = field(default_factory=dict)
    """The same information as JSON values. It is empty if the call could not be made."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", cut_middle(_sendable(self.text), MOST_TEXT))
        object.__setattr__(self, "data", _sendable(self.data))

    @property
    def error(self) -> str | None:
        """Why the call failed, in one line and without its output. None if it succeeded."""
        last_line = self.text.strip().rpartition("\n")[2]
        return last_line.removeprefix("[").removesuffix(".]") if self.is_error else None


def cut_middle(text: str, max_length: int) -> str:
    """`text` in at most `max_length` characters, with its middle removed if need be."""
    if len(text) <= max_length:
        return text
    note = "\n[... {:,} characters left out ...]\n"
    half = (max_length - len(note.format(len(text)))) // 2
    return text[:half] + note.format(len(text) - 2 * half) + text[-half:]


def _sendable(value: Any) -> Any:
    # A name that isn't UTF-8 can't be sent to a model as it is.
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_sendable(key): _sendable(item) for key, item in value.items()}
    return [_sendable(item) for item in value] if isinstance(value, list) else value


class Arguments(BaseModel):
    """The base class of a tool's arguments. A subclass's docstring is the tool's description."""

    model_config = ConfigDict(extra="forbid")

    async def do(self, box: AsyncSandbox) -> ToolResult:
        """Carry out the call in `box`. Each subclass implements this."""
        raise NotImplementedError


class Tool:
    """A tool that a model can call.

    Args:
        name: The name that the model uses.
        arguments: The class that defines its arguments, its `description` and what it does.
        read_only: Whether it leaves the box unchanged.
    """

    def __init__(self, name: str, arguments: type[Arguments], *, read_only: bool) -> None:
        self.name = name
        self.description = " ".join(inspect.cleandoc(arguments.__doc__ or "").split())
        self.read_only = read_only
        self._arguments = arguments

    @property
    def input_schema(self) -> dict[str, Any]:
        """A JSON Schema for the arguments."""
        schema = self._arguments.model_json_schema()
        for part in (schema, *schema["properties"].values()):
            part.pop("title", None)
        del schema["description"]
        return schema

    def parse(self, arguments: Mapping[str, Any]) -> Arguments:
        """Check a model's `arguments`. Raises `InvalidArgument`, with a message for the model."""
        try:
            return self._arguments.model_validate(arguments)
        except ValidationError as error:
            wrong = (f"{'.'.join(map(str, e['loc'])) or 'arguments'}: {e['msg']}" for e in error.errors())
            raise InvalidArgument(f"Wrong arguments. {'; '.join(wrong)}.") from None

    async def call(self, sandbox: Sandbox | AsyncSandbox, arguments: Mapping[str, Any]) -> ToolResult:
        """Run the tool with a model's `arguments`. In sync code, wrap this in `sandlot.run_sync`.

        The box's audit gets one `tool` event for it.

        Returns:
            The result. Wrong arguments and failures give one with `is_error` set, for the model to read.

        Raises:
            SandboxGone: The box has ended.
        """
        with record_call(sandbox, self.name, arguments) as call:
            result = await self._answer(sandbox, arguments)
            call.error = result.error
        return result

    async def _answer(self, sandbox: Sandbox | AsyncSandbox, arguments: Mapping[str, Any]) -> ToolResult:
        try:
            return await self.parse(arguments).do(sandbox.aio)
        except SandboxGone:
            raise
        except SandlotError as error:
            return ToolResult(text=str(error), is_error=True)
        except OSError as error:
            where = f"Relative paths start at {sandbox.workdir}."
            return ToolResult(text=f"{error.filename}: {error.strerror}. {where}", is_error=True)

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"
