"""`query` and `SandboxClient`: the SDK's own API on the host, over a CLI that runs in a box."""

from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import AsyncExitStack, aclosing
from typing import Any, cast

from claude_agent_sdk import ClaudeAgentOptions, ClaudeSDKClient, Message

from sandlot import AsyncSandbox, Conflict, Sandbox

from ._sdk_internals import InternalClient
from ._start import start

Prompt = str | AsyncIterable[dict[str, Any]]


async def query(
    *,
    prompt: Prompt,
    sandbox: Sandbox | AsyncSandbox | None = None,
    options: ClaudeAgentOptions | None = None,
    api_key: str | None = None,
    base_url: str | None = None,
) -> AsyncGenerator[Message, None]:
    """Run an agent in a box, and yield the SDK's messages as they happen. Use it like the SDK's `query`.

    Args:
        prompt: A string, or an async iterable of user messages.
        sandbox: The box to run in. By default one with 4 GiB of memory is created, and destroyed afterwards.
        options: The SDK's options. Paths and stdio MCP servers are in the box. Hooks, `can_use_tool` and
            in-process MCP servers run on the host, with arguments that the box controls.
        api_key: By default from `options.env`, or else the environment. The box gets only a placeholder.
        base_url: The API's or a gateway's URL. By default `ANTHROPIC_BASE_URL`, or else Anthropic's.

    Raises:
        Unsupported: There is no key, or the box or the options don't allow the CLI to run.
        Unavailable: The box has less than 256 MiB of memory.

    Example:
        ```python
        async for message in sandlot_claude.query(prompt="Print the first 50 primes."):
            print(message)
        ```
    """
    async with AsyncExitStack() as stack:
        options, transport = await start(stack, sandbox, options, api_key, base_url)
        # The SDK's `query` is only a loop over this, and doesn't close it when it is closed itself.
        messages = cast(
            AsyncGenerator[Message, None], InternalClient().process_query(prompt, options, transport)
        )
        async with aclosing(messages):
            async for message in messages:
                yield message


class SandboxClient(ClaudeSDKClient):
    """A `ClaudeSDKClient`, for conversations of several turns, whose agent runs in a box.

    The arguments and errors are those of `query`.
    """

    def __init__(
        self,
        sandbox: Sandbox | AsyncSandbox | None,
        options: ClaudeAgentOptions | None = None,
        *,
        api_key: str | None = None,
        base_url: str | None = None,
    ) -> None:
        super().__init__(options)
        self._sandbox = sandbox
        self._api_key = api_key
        self._base_url = base_url
        self._cleanup: AsyncExitStack | None = None

    async def connect(self, prompt: Prompt | None = None) -> None:
        """Start the agent in the box, and send `prompt` if there is one."""
        if self._cleanup is not None:
            raise Conflict("This client is connected already. Call disconnect() first.")
        self._cleanup = stack = AsyncExitStack()
        stack.callback(setattr, self, "options", self.options)
        try:
            starting = start(stack, self._sandbox, self.options, self._api_key, self._base_url)
            self.options, self._custom_transport = await starting
            await super().connect(prompt)
        except BaseException:
            await self.disconnect()
            raise

    async def disconnect(self) -> None:
        """End the agent and all that it started. Destroy the box too, if this client created it."""
        cleanup, self._cleanup = self._cleanup, None
        async with cleanup or AsyncExitStack():
            await super().disconnect()

    async def __aenter__(self) -> "SandboxClient":
        await self.connect()
        return self
