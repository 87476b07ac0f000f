"""One request of a client: what that client can do, and how the request waits for a call."""

import asyncio
import base64
import contextlib
import dataclasses
import math
import time
from typing import Any

from mcp import MCPError, types
from mcp.server import ServerRequestContext
from mcp.shared.message import ServerMessageMetadata
from mcp.types.version import is_version_at_least
from pydantic import ValidationError

from ._boxes import BoxManager
from ._jobs import Reply, RunningCall
from ._questions import Question

_PROGRESS_EVERY = 1
# LangChain connects under this name, and passes a link on to the model's API, which can't fetch it.
_CLIENTS_WITHOUT_LINKS = {"fastmcp"}


class Exchange:
    """A request that is being answered."""

    def __init__(self, context: ServerRequestContext[Any], manager: BoxManager) -> None:
        self._context = context
        self._manager = manager
        # By token and never by connection, since current clients keep none. Over stdio there is one caller.
        self.owner = manager.owner(context.request.user.username if context.request else None)
        self.capabilities = context.session.client_capabilities or types.ClientCapabilities()
        self.is_stateless = is_version_at_least(context.protocol_version, "2026-07-28")

    @property
    def can_ask(self) -> bool:
        """Whether the client can show its user a form."""
        forms = self.capabilities.elicitation
        return forms is not None and (forms.form is not None or forms.url is None)

    async def follow(self, call: RunningCall, seconds: float) -> Question | None:
        """Wait up to `seconds` for `call` to end. Returns early with a question that must be the result."""
        start, reported = time.monotonic(), 0
        while call.running:
            if question := self._put_questions(call):
                return question
            if (elapsed := time.monotonic() - start) >= seconds:
                break
            if math.floor(elapsed) >= reported + _PROGRESS_EVERY:
                reported = math.floor(elapsed)
                await self._context.session.report_progress(
                    reported, None, f"{call.tool}: {reported} s so far"
                )
                continue
            await asyncio.wait(
                [call.task, self.owner.questions.changed],
                timeout=min(seconds, reported + _PROGRESS_EVERY) - elapsed,
                return_when=asyncio.FIRST_COMPLETED,
            )
        return None

    def result(self, call: RunningCall) -> types.CallToolResult:
        """Return the call's result or, if it has none yet, its output so far and its handle."""
        if call.running:
            self.owner.keep(call)
            reply = call.read()
        elif call.task.cancelled() and self._manager.closed:
            reply = Reply(text="The server is stopping.", is_error=True)
        else:
            reply = call.result
        if self.owner.questions.about(call.subjects):
            self.owner.notify("The user has a question to answer, and some of your work waits for that.")
        if notice := "\n".join(self.owner.take_notices()):
            data = reply.data and {"warning": notice, **reply.data}
            reply = dataclasses.replace(reply, text=f"[{notice}]\n{reply.text}", data=data)
        return self._to_protocol(reply)

    def _put_questions(self, call: RunningCall) -> Question | None:
        for question in self.owner.questions.about(call.subjects):
            if not self.can_ask:
                if question.sent is None:
                    question.settle(None)
            elif not self.is_stateless:
                # Over HTTP, nothing says that the client which was asked first has gone.
                request = self._context.request
                session = request.headers.get("mcp-session-id", "") if request else ""
                if session not in question.sessions:
                    question.sessions.add(session)
                    # It outlives this request, since a user may take longer than a client waits.
                    asking = self._manager.start(self._elicit(question, question.send()))
                    question.answer.add_done_callback(lambda _, asking=asking: asking.cancel())  # type: ignore[misc]
            # A call that began later asks again, since the client may have dropped the first one.
            elif question.sent is None or question.sent < call.started or question in call.questions:
                return question
        return None

    async def _elicit(self, question: Question, request: types.ElicitRequest) -> None:
        reply, related = None, ServerMessageMetadata(related_request_id=self._context.request_id)
        with contextlib.suppress(MCPError, ValidationError):
            reply = await self._context.session.send_request(request, types.ElicitResult, metadata=related)
        question.settle(reply)

    def _to_protocol(self, reply: Reply) -> types.CallToolResult:
        content: list[types.ContentBlock] = [types.TextContent(text=reply.text)]
        for image in reply.images:
            encoded = base64.b64encode(image.data).decode()
            content.append(types.ImageContent(data=encoded, mime_type=image.media_type))
        if reply.links and self._takes_links():
            content += reply.links
        answer = types.CallToolResult(content=content, is_error=reply.is_error)
        # Some clients show the model the structured result alone, if there is one. That would lose an image.
        if reply.data and not reply.images:
            answer.structured_content = reply.data
        return answer

    def _takes_links(self) -> bool:
        client = self._context.session.client_params
        known = is_version_at_least(self._context.protocol_version, "2025-06-18")
        return known and not (client and client.client_info.name in _CLIENTS_WITHOUT_LINKS)
