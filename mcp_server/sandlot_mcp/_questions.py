"""Questions for the user, which wait here until a request of their client can carry them."""

import asyncio
import hashlib
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from mcp import types

ANSWER_TIME = 3600
_MAX_NAME = 300


@dataclass(eq=False)
class Question:
    """A form with one field. Its `answer` is that field's value, or None unless the user accepted."""

    subject: str
    """The job or the box that waits for it."""
    message: str
    form_field: Mapping[str, Any]
    answer: asyncio.Future[Any] = field(default_factory=asyncio.Future)
    sent: float | None = None
    sessions: set[str] = field(default_factory=set)
    """The sessions of older clients in which it has been sent."""

    @property
    def key(self) -> str:
        # Made from the message, so that an answer can only ever count for the words that the user read.
        return hashlib.sha256(self.message.encode()).hexdigest()[:32]

    def send(self) -> types.ElicitRequest:
        """Note that the user is being asked, and return the request for that."""
        self.sent = time.monotonic()
        # Never a form without fields, which some clients accept by themselves.
        schema = {"type": "object", "properties": {"answer": dict(self.form_field)}}
        return types.ElicitRequest(
            params=types.ElicitRequestFormParams(message=self.message, requested_schema=schema)
        )

    def settle(self, reply: object) -> None:
        """Take the client's `reply`. Anything but an acceptance is a no, and only the first one counts."""
        if self.answer.done():
            return
        if isinstance(reply, types.ElicitResult) and reply.action == "accept":
            self.answer.set_result((reply.content or {}).get("answer", self.form_field.get("default")))
        else:
            self.answer.set_result(None)


class Questions:
    """One caller's open questions."""

    def __init__(self) -> None:
        self._open: list[Question] = []
        self.changed: asyncio.Future[None] = asyncio.Future()
        """Is done, and replaced, when a request may have a new question to carry."""

    def about(self, subjects: Collection[str]) -> list[Question]:
        return [each for each in self._open if each.subject in subjects and not each.answer.done()]

    def wake(self) -> None:
        if self._open:
            self.changed.set_result(None)
            self.changed = asyncio.Future()

    async def confirm(self, subject: str, message: str, title: str) -> bool:
        """Ask for a yes or a no. `title` labels the box that the user ticks."""
        return (
            await self._ask(Question(subject, message, {"type": "boolean", "title": title, "default": True}))
            is True
        )

    async def prompt(self, subject: str, message: str, title: str) -> str:
        """Ask for a line of text. It is empty if the user gives none."""
        answer = await self._ask(Question(subject, message, {"type": "string", "title": title}))
        return answer.strip() if isinstance(answer, str) else ""

    async def _ask(self, question: Question) -> object:
        self._open.append(question)
        self.wake()
        try:
            return await asyncio.wait_for(question.answer, ANSWER_TIME)
        except TimeoutError:
            return None
        finally:
            self._open.remove(question)


def literal(name: str) -> str:
    """Quote a name for a question, so that it can't pass for more lines of it, or for Markdown."""
    escaped = "".join(char if char.isprintable() and char != "`" else f"\\u{ord(char):04x}" for char in name)
    if len(escaped) > _MAX_NAME:
        escaped = f"{escaped[: _MAX_NAME // 2]}[...]{escaped[-_MAX_NAME // 2 :]}"
    return f"`{escaped}`"
