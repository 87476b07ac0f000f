"""The settings that `sandlot mcp config` prints for each client. They never hold a secret or a token."""

import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sandlot import InvalidArgument

from ._settings import TOKEN_VARIABLE

# Clients start a server with few of the user's variables, so its settings must name those that it needs.
# These are written as absolute paths, since the server starts in another folder.
_PATHS = (
    *("SANDLOT_HOME", "SANDLOT_BWRAP", "SANDLOT_KERNEL"),
    *("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_RUNTIME_DIR"),
    *("DOCKER_CONFIG", "DOCKER_CERT_PATH", "KUBECONFIG"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    *("NODE_EXTRA_CA_CERTS", "GIT_SSL_CAINFO", "NETRC"),
)
_SETTINGS = (
    *("SANDLOT_PROVIDER", "SANDLOT_AUTO", "SANDLOT_KUBERNETES_CONTEXT", "SANDLOT_KUBERNETES_NAMESPACE"),
    *("DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_TLS", "DOCKER_TLS_VERIFY", "CONTAINER_HOST"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"),
    *("http_proxy", "https_proxy", "all_proxy", "no_proxy"),
)
# A provider's own variables start with its name. These are for the login plugins of a kubeconfig.
_PREFIXES = {
    "kubernetes": ("AWS_", "AZURE_", "CLOUDSDK_", "GOOGLE_APPLICATION_CREDENTIALS"),
    "@pip": ("PIP_", "UV_DEFAULT_INDEX", "UV_INDEX_URL"),
    "@npm": ("NPM_CONFIG_", "COREPACK_NPM_REGISTRY", "COREPACK_INTEGRITY_KEYS"),
    "@cargo": ("CARGO_HOME", "CARGO_REGISTRIES_"),
    "@go": ("GOENV", "GOPROXY", "GOSUMDB", "GOPRIVATE", "GONOPROXY", "GONOSUMDB"),
    "@conda": (
        "CONDARC",
        "MAMBARC",
        "CONDA_CHANNEL",
        "CONDA_DEFAULT_CHANNELS",
        "CONDA_EXE",
        "MAMBA_ROOT_PREFIX",
    ),
    "@github": ("GH_HOST",),
    "@huggingface": ("HF_ENDPOINT", "HF_HUB_DISABLE_XET", "HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT"),
}
_REQUIRED = {"e2b": "E2B_API_KEY", "daytona": "DAYTONA_API_KEY"}
# A login or a query in a URL, or what a client would take for one of its own variables.
_UNSAFE_TO_WRITE = re.compile(r"[@?$]")
_SSH_USER = re.compile(r"^ssh://[\w.-]+@")


def needed_variables(provider: str | None, presets: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Return the variables whose values may be written down, and the names of those that may be secret."""
    chosen = (provider or os.environ.get("SANDLOT_PROVIDER", "")).strip().lower()
    if chosen in ("", "auto"):
        chosen = os.environ.get("SANDLOT_AUTO", "").lower()
    providers = chosen.replace(",", " ").split()
    prefixes = [f"{name.upper().replace('-', '_')}_" for name in providers]
    prefixes += [prefix for name in (*providers, *presets) for prefix in _PREFIXES.get(name, ())]
    written: dict[str, str] = {}
    named = [_REQUIRED[name] for name in providers if name in _REQUIRED]
    for name, value in sorted(os.environ.items()):
        if not value:
            continue
        if name in _PATHS:
            paths = map(os.path.expanduser, filter(None, value.split(os.pathsep)))
            written[name] = os.pathsep.join(map(os.path.abspath, paths))
        elif name in _SETTINGS and not _UNSAFE_TO_WRITE.search(_SSH_USER.sub("", value)):
            written[name] = value
        elif name in _SETTINGS or name.upper().startswith(tuple(prefixes)):
            named.append(name)
    over_ssh = any(os.environ.get(name, "").startswith("ssh:") for name in ("DOCKER_HOST", "CONTAINER_HOST"))
    if over_ssh and os.environ.get("SSH_AUTH_SOCK"):
        # It is no secret, but changes with each login.
        named.append("SSH_AUTH_SOCK")
    return written, named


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
