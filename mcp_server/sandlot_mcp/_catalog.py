"""Which tools a server offers, and what it tells clients and models about them."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

from mcp import types

from sandlot import AsyncSandbox
from sandlot.config import needs_building
from sandlot.tools import TOOLS, Tool

from . import _box_tools, _process_tools, _transfer_tools
from ._call import Action
from ._settings import Settings

_READ_ONLY = {"read_process", "diff", "list_sandboxes"}
_ONLY_ADD = {"create_sandbox", "snapshot", "fork", "expose_port"}
_RUN_CODE = {"run", "python", "start_process"}
_IDEMPOTENT = {"write_file", "stop_process", "delete_snapshot", "expose_port"}
_NEED_NO_BOX = {"create_sandbox", "list_sandboxes", "delete_snapshot"}
_HANDLE = {"type": "string", "description": "Omit for the default."}
_NETWORK_WORDS = {
    "none": "no network",
    "public": "the public internet",
    "host": "the host's network",
    "unknown": "whatever its provider allows",
}


@dataclass(frozen=True)
class BoxPreview:
    """The fields of a box's `Info` that matter here. Clients list the tools before any box exists."""

    isolation: str
    capabilities: frozenset[str]
    network: str | tuple[str, ...]
    secrets: tuple[str, ...]


async def predict_box(create: Mapping[str, Any]) -> BoxPreview:
    """Create a trial box, which also shows bad settings at start-up. A billed provider is only inspected."""
    if provider := _billed(create.get("provider") or os.environ.get("SANDLOT_PROVIDER", "")):
        names = tuple(secret.name for secret in create.get("secrets", ()))
        return BoxPreview(provider.isolation, provider.capabilities, _network(create), names)
    # A set-up is left for the first call, since clients give up on a server that is slow to start.
    slow = ["push", "requirements", "packages", "setup"]
    if create.get("image") and needs_building(create["image"]):
        slow += ["image", "build_args", "build_target", "build_context", "user"]
    bare = {name: value for name, value in create.items() if name not in slow}
    async with await AsyncSandbox.create(**bare) as trial:
        info = trial.info
    return BoxPreview(info.isolation, info.capabilities, info.network, tuple(info.secrets))


def _billed(name: str) -> Any:
    """Return the provider's class if its boxes cost money, or else None."""
    for entry in entry_points(group="sandlot.providers", name=name.strip().lower()) if name else ():
        try:
            provider = entry.load()
        except ImportError:
            # The trial fails too, and says what to install.
            return None
        return provider if provider.billed else None
    return None


def _network(create: Mapping[str, Any]) -> str | tuple[str, ...]:
    given = create.get("network") or ()
    hosts = [given] if isinstance(given, str) else list(given)
    hosts += [host for secret in create.get("secrets", ()) for host in secret.hosts]
    if "public" in hosts:
        return "public"
    return tuple(dict.fromkeys(host for host in hosts if host != "none")) or "none"


def choose(settings: Settings, preview: BoxPreview) -> dict[str, Tool]:
    reads, writes = settings.root is not None, settings.allow_write
    saves, several = "snapshots" in preview.capabilities, settings.max_boxes > 1
    ports = settings.allow_expose and "ports" in preview.capabilities
    own: list[tuple[str, type[Action], bool]] = [
        ("start_process", _process_tools.StartProcess, True),
        ("read_process", _process_tools.ReadProcess, True),
        ("stop_process", _process_tools.StopProcess, True),
        ("expose_port", _process_tools.ExposePort, ports),
        ("push", _transfer_tools.Push, reads),
        ("pull", _transfer_tools.Pull, writes),
        ("diff", _transfer_tools.Diff, reads),
        ("apply", _transfer_tools.Apply, writes),
        ("snapshot", _box_tools.TakeSnapshot, saves),
        ("rollback", _box_tools.Rollback, saves),
        ("delete_snapshot", _box_tools.DeleteSnapshot, saves),
        ("fork", _box_tools.Fork, saves and several),
        ("create_sandbox", _box_tools.CreateSandbox, several),
        ("list_sandboxes", _box_tools.ListSandboxes, True),
        ("destroy_sandbox", _box_tools.DestroySandbox, True),
    ]
    offered = [Tool(name, action, read_only=name in _READ_ONLY) for name, action, usable in own if usable]
    common = [tool for tool in TOOLS if tool.name != "python" or "python" in preview.capabilities]
    return {tool.name: tool for tool in (*common, *offered)}


def describe(tool: Tool, settings: Settings, preview: BoxPreview) -> types.Tool:
    schema, description = tool.input_schema, tool.description
    properties = {name: _simplify(part) for name, part in schema["properties"].items()}
    if tool.name not in _NEED_NO_BOX:
        properties["sandbox"] = _HANDLE
    if tool.name == "push":
        # Not every client passes on the server's instructions.
        description += f" The shared folder is {settings.root}."
    hints = types.ToolAnnotations(
        read_only_hint=tool.read_only, open_world_hint=tool.name in _RUN_CODE and preview.network != "none"
    )
    if not tool.read_only:
        hints.destructive_hint = tool.name not in _ONLY_ADD
        hints.idempotent_hint = tool.name in _IDEMPOTENT
    return types.Tool(
        name=tool.name,
        description=description,
        input_schema=schema | {"properties": properties},
        annotations=hints,
    )


def instructions(settings: Settings, preview: BoxPreview) -> str:
    network = (
        _NETWORK_WORDS[preview.network]
        if isinstance(preview.network, str)
        else f"only {', '.join(preview.network)}"
    )
    programs = " with bash and Python" * ("python" in preview.capabilities)
    lines = [
        f"These tools work in a sandbox: a disposable Linux computer{programs}. Your default one "
        "starts on first use, and keeps its files between calls.",
        "It has no isolation: commands can read and change the user's own files."
        if preview.isolation == "process"
        else "It is isolated from the user's machine, so paths there mean nothing in it.",
        f"It can reach {network}. Only the user can change that, with the server's --allow flag.",
    ]
    if preview.secrets:
        lines.append(
            f"These variables hold placeholders that work as the real keys: {', '.join(preview.secrets)}."
        )
    if pushed := [str(each["local"]) for each in settings.create.get("push", ())]:
        lines.append(f"Each sandbox starts with a copy of the user's {', '.join(pushed)}.")
    if settings.root:
        back = "diff and apply, or pull, bring work back" if settings.allow_write else "it is read-only"
        lines.append(f"push copies files in from the user's folder {settings.root}; {back}.")
    if settings.idle_timeout < math.inf:
        lines.append(f"A sandbox ends after {settings.idle_timeout:g} s without a call.")
    return " ".join(lines)


def _simplify(part: dict[str, Any]) -> dict[str, Any]:
    """Reduce an argument's schema to one type and no empty default. Some models' APIs refuse a union."""
    part = part | part.get("anyOf", [{}])[0]
    return {
        key: value
        for key, value in part.items()
        if key != "anyOf" and not (key == "default" and value in (None, "", [], 0))
    }
