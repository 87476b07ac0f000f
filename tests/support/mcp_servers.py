"""Starting the MCP server, and calling it with the SDK's client."""

import asyncio
import contextlib
import os
import subprocess
import sys

from mcp import Client, StdioServerParameters, types
from mcp.client.oauth import BearerAuth

from sandlot_mcp._server import open_server
from sandlot_mcp._settings import Settings

COMMAND = [sys.executable, "-m", "sandlot", "mcp"]
EVERYTHING = frozenset({"read", "write", "network"})
MODES = ("auto", "legacy")
TOKENS = ("first-0123456789abcdef", "second-0123456789abcdef")


class Caller:
    def __init__(self, client):
        self.client = client

    async def result(self, tool, /, **arguments):
        return await self.client.call_tool(tool, arguments)

    async def text(self, tool, /, **arguments):
        result = await self.result(tool, **arguments)
        assert not result.is_error, result.content
        return result.content[0].text

    async def data(self, tool, /, **arguments):
        result = await self.result(tool, **arguments)
        assert not result.is_error, result.content
        return result.structured_content

    async def error(self, tool, /, **arguments):
        result = await self.result(tool, **arguments)
        assert result.is_error, result.content
        return result.content[0].text

    async def names(self):
        return {tool.name for tool in (await self.client.list_tools()).tools}


class User:
    """Answers a client's questions with these in turn, and then declines. An answer may be a function."""

    def __init__(self, *answers):
        self.answers = list(answers)
        self.asked = []

    async def __call__(self, _, question):
        self.asked.append(question.message)
        answer = self.answers.pop(0) if self.answers else None
        answer = await answer() if callable(answer) else answer
        if isinstance(answer, bool | str):
            return types.ElicitResult(action="accept", content={"answer": answer})
        return answer or types.ElicitResult(action="decline")


@contextlib.asynccontextmanager
async def in_process(user=None, mode="auto", **settings):
    """The real server and client with no pipe between them, which saves a second of imports."""
    usual = {"max_boxes": 16, "idle_timeout": float("inf"), "ask": EVERYTHING if user else frozenset()}
    async with (
        open_server(Settings(**usual | settings)) as server,
        Client(server, mode=mode, elicitation_callback=user) as client,
    ):
        yield Caller(client)


@contextlib.asynccontextmanager
async def over_stdio(*flags, user=None, mode="auto", cwd=None):
    words = [*COMMAND[1:], *map(str, flags)]
    server = StdioServerParameters(command=COMMAND[0], args=words, env=dict(os.environ), cwd=cwd)
    async with Client(server, mode=mode, elicitation_callback=user) as client:
        yield Caller(client)


@contextlib.contextmanager
def started(*flags, env=(), **pipes):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **pipes}
    with subprocess.Popen([*COMMAND, *flags], env={**os.environ, **dict(env)}, text=True, **pipes) as server:
        try:
            yield server
        finally:
            server.terminate()


def address(server):
    line = server.stderr.readline()
    assert "serving MCP at" in line, line
    return line.split()[-1]


@contextlib.asynccontextmanager
async def over_http(url, token=TOKENS[0], mode="auto", user=None):
    async with Client(url, auth=BearerAuth(token), mode=mode, elicitation_callback=user) as client:
        yield Caller(client)


async def until(condition):
    """As `eventually`, but the loop runs meanwhile."""
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.02)
