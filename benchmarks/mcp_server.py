"""The MCP server: the size of its tool list, what a call costs over stdio, and many HTTP clients at once.

python benchmarks/mcp_server.py
"""

import asyncio
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from anyio.from_thread import BlockingPortal, start_blocking_portal
from harness import Row, clear_environment, ratio, report, timed
from mcp import Client, StdioServerParameters
from mcp.client.oauth import BearerAuth

SERVER = ["-m", "sandlot", "mcp"]
EMPTY_SERVER = """
from mcp.server import MCPServer

server = MCPServer("empty", log_level="WARNING")

@server.tool()
async def run(command: str) -> str:
    return ""

server.run()
"""
BASH = ["bash", "-c", "true"]
CLIENTS = 50
ROUNDS = 10


def connect(portal: BlockingPortal, arguments: list[str], mode: str) -> AbstractContextManager[Client]:
    server = StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))
    return portal.wrap_async_context_manager(Client(server, mode=mode))


def calling(portal: BlockingPortal, client: Client, tool: str, **arguments: str) -> Callable[[], float]:
    async def call() -> float:
        start = time.perf_counter()
        result = await client.call_tool(tool, arguments)
        assert not result.is_error, result
        return time.perf_counter() - start

    return lambda: portal.call(call)


def over_stdio(mode: str) -> Iterator[Row]:
    """The last two rows are the parts of a `run`: the protocol, and bash."""
    with (
        start_blocking_portal() as portal,
        connect(portal, SERVER, mode) as ours,
        connect(portal, ["-c", EMPTY_SERVER], mode) as other,
    ):
        empty = calling(portal, other, "run", command="true")
        for name, measure, most in [
            ("`run` over stdio", calling(portal, ours, "run", command="true"), 2),
            ("`list_sandboxes`, which needs no box", calling(portal, ours, "list_sandboxes"), None),
            ("`bash -c true`, with no box or server", timed(lambda: subprocess.call(BASH)), None),
        ]:
            named = f"{name}, against an empty tool ({other.protocol_version})"
            yield ratio(named, measure, empty, most=most, rounds=30, block=20)


async def work(url: str, token: str, number: int, together: asyncio.Barrier) -> None:
    """Half of the clients are of each protocol generation. Each must get its own file back."""
    async with Client(url, auth=BearerAuth(token), mode="legacy" if number % 2 else "auto") as client:
        await together.wait()
        for turn in range(ROUNDS):
            await client.call_tool("write_file", {"path": "mine", "content": f"{number} {turn}"})
            result = await client.call_tool("run", {"command": "cat mine"})
            assert result.structured_content["stdout"] == f"{number} {turn}", result


async def crowd(url: str, tokens: list[str]) -> list[BaseException]:
    together = asyncio.Barrier(len(tokens))
    clients = (asyncio.wait_for(work(url, token, n, together), 300) for n, token in enumerate(tokens))
    return [error for error in await asyncio.gather(*clients, return_exceptions=True) if error]


def over_http() -> Row:
    tokens = [secrets.token_hex(16) for _ in range(CLIENTS)]
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "tokens")).write_text("\n".join(tokens))
        flags = ["--http", "--port", "0", "--token-file", str(file), "--max-boxes", str(CLIENTS)]
        with subprocess.Popen([sys.executable, *SERVER, *flags], stderr=subprocess.PIPE, text=True) as server:
            try:
                assert server.stderr
                url, start = server.stderr.readline().split()[-1], time.perf_counter()
                errors = asyncio.run(crowd(url, tokens))
            finally:
                server.terminate()
            detail = f"{CLIENTS * ROUNDS * 2} calls in {time.perf_counter() - start:.1f} s"
    for error in errors[:3]:
        print(repr(error), file=sys.stderr)
    return Row(f"{CLIENTS} HTTP clients at once, each with a box", detail, len(errors), 0, "errors")


def tool_list() -> Row:
    """With every tool, as the JSON that goes to the client."""
    with tempfile.TemporaryDirectory() as folder, start_blocking_portal() as portal:
        flags = ["--root", folder, "--allow-write", "--allow-expose"]
        with connect(portal, [*SERVER, *flags], "legacy") as client:
            listed = portal.call(client.list_tools)
    size = len(listed.model_dump_json(by_alias=True, exclude_none=True))
    return Row("The list of tools", f"{len(listed.tools)} tools", size, 16_000, "characters")


def rows() -> Iterator[Row]:
    yield tool_list()
    yield from over_stdio("auto")
    yield from over_stdio("legacy")
    yield over_http()


if __name__ == "__main__":
    clear_environment()
    report(rows())
