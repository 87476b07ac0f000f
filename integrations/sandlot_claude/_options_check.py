"""Finds what in the SDK's options was meant for the host, and would fail or be ignored in a box."""

import logging
import os
import posixpath
import shutil
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from claude_agent_sdk import ClaudeAgentOptions

from sandlot import AsyncSandbox, InvalidArgument, internal, printable

from ._mcp_check import blocked_servers, parse_servers, read_servers

COPY_IT = "Copy it in with box.push, or show it with box.share or mounts=, and give its path in the box."
_INSTALL_IT = "Give a program that the box has, or add it with packages= or tools= in Sandbox.create."
_FILE_FLAGS = ("append-system-prompt-file", "mcp-config", "settings", "system-prompt-file")
_FOLDER_FLAGS = ("add-dir", "plugin-dir")
_log = logging.getLogger("sandlot")


class _Path(NamedTuple):
    option: str
    path: str
    is_program: bool = False
    is_needed: bool = True
    """Whether the CLI would fail without it."""
    search_path: str | None = None

    @property
    def is_searched_for(self) -> bool:
        return self.is_program and "/" not in self.path

    @property
    def is_on_host(self) -> bool:
        if self.is_searched_for:
            return shutil.which(self.path) is not None
        return os.path.exists(os.path.expanduser(self.path))


async def check(box: AsyncSandbox, options: ClaudeAgentOptions, *, home: str, cwd: str, path: str) -> None:
    """Warn of blocked MCP servers, and of paths that only the host has. Raise if the CLI needs such a path.

    `home`, `cwd` and `path` are the CLI's home folder, working folder and `PATH` in the box.
    """
    given = options.mcp_servers
    servers = dict(given) if isinstance(given, Mapping) else parse_servers(str(given))
    for each in (*_paths(options), *_server_paths(servers)):
        if each.is_on_host and not await _is_in_box(box, each, home, cwd, path):
            message = printable(
                f"options.{each.option}={each.path!r:.200} is on the host, but not in the box, where Claude "
                f"runs. Paths in the options are the box's. {_INSTALL_IT if each.is_program else COPY_IT}"
            )
            if each.is_needed:
                raise InvalidArgument(message)
            _log.warning("%s", message)
    if not isinstance(given, Mapping) and not _is_json(given):
        servers = await read_servers(box, posixpath.join(cwd, given))
    sources = options.setting_sources
    if not options.strict_mcp_config and (sources is None or "project" in sources):
        servers = await read_servers(box, posixpath.join(cwd, ".mcp.json")) | servers
    for message in await blocked_servers(box, servers, options.env):
        _log.warning("%s", message)


def _paths(options: ClaudeAgentOptions) -> Iterator[_Path]:
    prompt: Any = options.system_prompt
    flags = {flag: (f"extra_args[{flag!r}]", value) for flag, value in options.extra_args.items()}
    files: list[tuple[str, Any]] = [
        ("settings", options.settings),
        ("mcp_servers", options.mcp_servers),
        ("system_prompt", isinstance(prompt, Mapping) and prompt.get("path")),
        *(flags[flag] for flag in _FILE_FLAGS if flag in flags),
    ]
    folders: list[tuple[str, Any]] = [
        *(("add_dirs", each) for each in options.add_dirs),
        *(("plugins", each.get("path")) for each in options.plugins),
        *(flags[flag] for flag in _FOLDER_FLAGS if flag in flags),
    ]
    for option, value in (*files, *folders):
        if isinstance(value, str | os.PathLike) and value and not _is_json(value):
            yield _Path(option, os.fspath(value), is_needed=(option, value) in files)
    if options.cli_path:
        yield _Path("cli_path", os.fspath(options.cli_path), is_program=True)
    if folder := options.env.get("CLAUDE_CONFIG_DIR"):
        yield _Path("env['CLAUDE_CONFIG_DIR']", folder, is_needed=False)


def _server_paths(servers: Mapping[str, Any]) -> Iterator[_Path]:
    for name, server in servers.items():
        if isinstance(server, Mapping) and isinstance(server.get("command"), str):
            option, search_path = f"mcp_servers[{name!r}]", (server.get("env") or {}).get("PATH")
            yield _Path(
                f"{option}['command']",
                server["command"],
                is_program=True,
                is_needed=False,
                search_path=search_path,
            )
            for word in server.get("args") or ():
                if isinstance(word, str) and ("/" in word or "." in word):
                    yield _Path(f"{option}['args']", word, is_needed=False)


def _is_json(value: object) -> bool:
    return str(value).lstrip().startswith("{")


async def _is_in_box(box: AsyncSandbox, wanted: _Path, home: str, cwd: str, search_path: str) -> bool:
    path = home + wanted.path[1:] if wanted.path.partition("/")[0] == "~" else wanted.path
    folders = (wanted.search_path or search_path).split(":") if wanted.is_searched_for else [""]
    with internal("check the paths in Claude's options"):
        for folder in folders:
            try:
                if await box.files.exists(posixpath.join(cwd, folder, path)):
                    return True
            except PermissionError:
                continue
    return False
