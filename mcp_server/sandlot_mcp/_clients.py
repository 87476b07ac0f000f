"""The settings that `sandlot mcp config` prints for each client. They never hold a secret or a token."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sandlot import InvalidArgument

from ._settings import TOKEN_VARIABLE


@dataclass(frozen=True)
class _Client:
    """Where and how one client configures its MCP servers."""

    file: str
    reference: str | None
    """How its file names one of the client's own variables."""
    table: str = "mcpServers"
    typed: bool = False


CLIENTS = {
    "claude-code": _Client(".mcp.json in your project", "${%s}", typed=True),
    "claude-desktop": _Client("claude_desktop_config.json (Settings, Developer, Edit Config)", None),
    "cursor": _Client("~/.cursor/mcp.json", "${env:%s}"),
    "vscode": _Client(".vscode/mcp.json in your project", "${env:%s}", table="servers", typed=True),
    "codex": _Client("~/.codex/config.toml", None, table="mcp_servers"),
}


def find(given: str) -> str:
    names = {name.replace("-", ""): name for name in CLIENTS} | {"claude": "claude-code", "code": "vscode"}
    if name := names.get("".join(filter(str.isalnum, given.lower()))):
        return name
    raise InvalidArgument(f"There are no settings for {given!r:.80}. Choose from: {', '.join(CLIENTS)}.")


def over_stdio(
    name: str, flags: Sequence[str], values: Mapping[str, str], variables: Sequence[str]
) -> tuple[str, str]:
    """Return a client's settings, and where to put them. `variables` are named, and their values left out."""
    client, advice = CLIENTS[name], ""
    variables = list(dict.fromkeys(variables))
    env = {each: value for each, value in values.items() if each not in variables}
    # Clients start it in the project's folder. Without -P, a module there could stand in for one of ours.
    entry: dict[str, object] = {"command": sys.executable, "args": ["-P", "-m", "sandlot", "mcp", *flags]}
    if variables:
        advice = f" Start the client with these set: {', '.join(variables)}."
        if name == "codex":
            entry["env_vars"] = list(variables)
        elif client.reference:
            env |= {variable: client.reference % variable for variable in variables}
        else:
            env |= dict.fromkeys(variables, "")
            advice = (
                f" It passes on no variables: fill in {', '.join(variables)}, or use --env-file for --secret."
            )
    if env:
        entry["env"] = env
    return _format_entry(name, "stdio", entry), f"Add this to {client.file}.{advice}"


def over_http(name: str, url: str, command: str) -> tuple[str, str]:
    client = CLIENTS[name]
    entry: dict[str, object] = {"url": url}
    if name == "codex":
        entry["bearer_token_env_var"] = TOKEN_VARIABLE
    elif client.reference:
        entry["headers"] = {"Authorization": f"Bearer {client.reference % TOKEN_VARIABLE}"}
    else:
        raise InvalidArgument(
            f"The settings file of {name} can only start a server itself. Leave out --http."
        )
    advice = (
        f"Add this to {client.file}. Start the client with a token in {TOKEN_VARIABLE}, and the server with:"
    )
    return _format_entry(name, "http", entry), f"{advice}\n  {command}"


def _format_entry(name: str, transport: str, entry: dict[str, object]) -> str:
    client = CLIENTS[name]
    if name == "codex":
        return "\n".join([f"[{client.table}.sandlot]", *(f"{key} = {_toml(v)}" for key, v in entry.items())])
    entry = {"type": transport, **entry} if client.typed else entry
    return json.dumps({client.table: {"sandlot": entry}}, indent=2)


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{key} = {_toml(item)}' for key, item in value.items())} }}"
    # JSON's strings and lists are TOML's too, but for surrogate pairs and a bare DEL.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
