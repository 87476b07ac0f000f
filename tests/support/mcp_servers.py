"""Starting the MCP server, and calling it with the SDK's client."""

import asyncio
import contextlib
import os
import subprocess
import sys

from mcp import Client
from mcp.client.oauth import BearerAuth

from sandlot_mcp._server import open_server
from sandlot_mcp._settings import Settings

COMMAND = [sys.executable, "-m", "sandlot", "mcp"]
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


@contextlib.asynccontextmanager
async def in_process(**settings):
    """The real server and client with no pipe between them, which saves a second of imports."""
    settings = Settings(**{"max_boxes": 16, "idle_timeout": float("inf"), **settings})
    async with open_server(settings) as server, Client(server) as client:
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
async def over_http(url, token=TOKENS[0], mode="auto"):
    async with Client(url, auth=BearerAuth(token), mode=mode) as client:
        yield Caller(client)


async def until(condition):
    """As `eventually`, but the loop runs meanwhile."""
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.02)
