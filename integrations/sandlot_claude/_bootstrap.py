"""Getting Claude's CLI, and the SDK, into a box: shared from the host where that works, else installed."""

import json
import runpy
import sys
import sysconfig
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TextIO

from sandlot import AsyncSandbox, Chunk, CommandFailed, Unsupported, internal, printable

OnOutput = Callable[[Chunk], object]

# Found without importing the SDK, which takes longer than the CLI takes to start.
_SDK = Path(getattr(find_spec("claude_agent_sdk"), "origin", "")).parent
_VERSION: str = runpy.run_path(str(_SDK / "_version.py"))["__version__"]
_PINNED = f"claude-agent-sdk=={_VERSION}"
_CLI = "claude_agent_sdk/_bundled/claude"
_HOST_CLI = _SDK.parent / _CLI
# WebFetch would first ask Anthropic about each domain, on a path that the box can't reach.
SETTINGS = json.dumps({"skipWebFetchPreflight": True})
# The CLI reads this whatever `settings` and `setting_sources` say, and so in a user's own script too.
_SETTINGS_FILE = "/etc/claude-code/managed-settings.d/sandlot.json"
_INSTALL_TIMEOUT = 1800
_GLIBC_LOADERS = ("/lib64/ld-linux-x86-64.so.2", "/lib/ld-linux-aarch64.so.1")
_PYTHON_INFO = """
import json, sysconfig
print(json.dumps([sysconfig.get_config_var("SOABI"), sysconfig.get_path("purelib")]))
"""


def print_chunk(chunk: Chunk, file: TextIO | None = None) -> None:
    print(printable(chunk.text), end="", file=file or getattr(sys, chunk.stream), flush=True)


async def provide_cli(box: AsyncSandbox, home: str) -> str:
    """Make the CLI that matches the host's SDK available in the box, and return its path there."""
    with internal("provide Claude's CLI"):
        await _require_glibc(box)
        if _can_share(box):
            return await box.share(_HOST_CLI)
        folder = f"{home}/.cache/sandlot/claude-{_VERSION}"
        if not await box.files.exists(f"{folder}/{_CLI}"):
            _, packages = await _python_info(box)
            # An image, or `create(packages=...)`, may have brought it, which saves 158 MB in each box.
            if await _has_sdk(box, packages) and await box.files.exists(f"{packages}/{_CLI}"):
                return f"{packages}/{_CLI}"
            # pip fills a --target only once it has everything.
            arguments = ["--no-deps", "--upgrade", "--target", folder, _PINNED]
            await _pip(box, arguments, partial(print_chunk, file=sys.stderr))
        return f"{folder}/{_CLI}"


async def write_settings(box: AsyncSandbox) -> bool:
    """Apply `SETTINGS` to every CLI in the box. Returns False if they can't be written there."""
    if box.info.isolation == "process":
        # Its /etc is the host's.
        return False
    try:
        with internal("write Claude's settings"):
            await box.files.write(_SETTINGS_FILE, SETTINGS)
    except OSError:
        return False
    return True


async def provide_sdk(box: AsyncSandbox, requirements: Sequence[str], on_output: OnOutput) -> None:
    """Make the SDK importable in the box, and install `requirements`, which are arguments for pip."""
    from ._sdk_bundle import sdk_bundle

    await _require_glibc(box)
    abi, packages = await _python_info(box)
    if _can_share(box) and abi == sysconfig.get_config_var("SOABI") and (bundle := sdk_bundle()):
        await box.files.write(f"{packages}/sandlot-claude.pth", f"{await box.share(bundle)}\n")
        if not requirements:
            return
    elif not requirements and await _has_sdk(box, packages):
        return
    await _pip(box, [_PINNED, *requirements], on_output)


async def _python_info(box: AsyncSandbox) -> tuple[str, str]:
    """Return the ABI and the site-packages folder of the box's Python."""
    try:
        abi, packages = json.loads((await box.run(["python", "-I", "-c", _PYTHON_INFO])).check().stdout)
    except (CommandFailed, ValueError, TypeError):
        raise Unsupported(
            "The box needs a `python`, with pip, to install Claude's SDK. Choose an image that has both. "
            "If it has the CLI already, use query with options.cli_path."
        ) from None
    return str(abi), str(packages)


async def _has_sdk(box: AsyncSandbox, packages: str) -> bool:
    return await box.files.exists(f"{packages}/claude_agent_sdk-{_VERSION}.dist-info")


def _can_share(box: AsyncSandbox) -> bool:
    return "share" in box.info.capabilities and _HOST_CLI.is_file()


async def _require_glibc(box: AsyncSandbox) -> None:
    for loader in _GLIBC_LOADERS:
        if await box.files.exists(loader):
            return
    raise Unsupported(
        "Claude's CLI needs glibc, and this box has none: it may be built on musl, as Alpine is. "
        "Use a system such as Debian, or keep the agent on the host with with_sandbox_tools."
    )


async def _pip(box: AsyncSandbox, arguments: Sequence[str], on_output: OnOutput) -> None:
    command = ["python", "-I", "-m", "pip", "install", "--no-cache-dir", *arguments]
    async with box.grant(network=["@pip"]):
        result = await box.run(command, timeout=_INSTALL_TIMEOUT, on_output=on_output)
    try:
        result.check()
    except CommandFailed as error:
        raise CommandFailed(f"pip could not install in the box. {error}", result) from None
