"""Which tools a server offers, and how it describes each."""

from typing import Any

from mcp import types

from sandlot.tools import TOOLS, Tool

from . import _box_tools, _diff_tools, _process_tools, _run_tools, _transfer_tools
from ._call import Action
from ._preview import BoxPreview
from ._settings import Settings

_READ_ONLY = {"read_process", "list_host_files", "diff", "list_sandboxes"}
_ONLY_ADD = {"create_sandbox", "snapshot", "fork", "expose_port"}
_RUN_CODE = {"run", "python", "start_process"}
_IDEMPOTENT = {"write_file", "stop_process", "delete_snapshot", "expose_port"}
_NEED_NO_BOX = {"create_sandbox", "list_sandboxes", "delete_snapshot", "list_host_files"}
# Every request to the model carries the list. The server checks these itself, and names what a call breaks.
_LEFT_OUT = {"anyOf", "minimum", "exclusiveMinimum", "maximum", "maxLength", "additionalProperties"}
_HANDLE = {"type": "string", "description": "Omit for default."}


def choose(settings: Settings, preview: BoxPreview) -> dict[str, Tool]:
    reads, writes = settings.root is not None or "read" in settings.ask, settings.may_write
    saves, several = "snapshots" in preview.capabilities, settings.max_boxes > 1
    ports = settings.allow_expose and "ports" in preview.capabilities
    own: list[tuple[str, type[Action], bool]] = [
        ("start_process", _process_tools.StartProcess, True),
        ("read_process", _process_tools.ReadProcess, True),
        ("stop_process", _process_tools.StopProcess, True),
        ("expose_port", _process_tools.ExposePort, ports),
        ("list_host_files", _transfer_tools.ListHostFiles, reads),
        ("push", _transfer_tools.Push, reads),
        ("pull", _transfer_tools.Pull, writes),
        ("diff", _diff_tools.Diff, reads),
        ("apply", _diff_tools.Apply, writes),
        ("snapshot", _box_tools.TakeSnapshot, saves),
        ("rollback", _box_tools.Rollback, saves),
        ("delete_snapshot", _box_tools.DeleteSnapshot, saves),
        ("fork", _box_tools.Fork, saves and several),
        ("create_sandbox", _box_tools.CreateSandbox, several),
        ("list_sandboxes", _box_tools.ListSandboxes, True),
        ("destroy_sandbox", _box_tools.DestroySandbox, True),
    ]
    offered = [Tool(name, action, read_only=name in _READ_ONLY) for name, action, usable in own if usable]
    run, python = (
        Tool("run", _run_tools.Run, read_only=False),
        Tool("python", _run_tools.Python, read_only=False),
    )
    tools = {tool.name: tool for tool in (*TOOLS, run, python, *offered)}
    if "python" not in preview.capabilities:
        del tools["python"]
    return tools


def describe(tool: Tool, settings: Settings, preview: BoxPreview) -> types.Tool:
    schema, description = tool.input_schema, tool.description
    properties = {name: _simplify(part) for name, part in schema["properties"].items()}
    if tool.name not in _NEED_NO_BOX:
        properties["sandbox"] = _HANDLE
    if tool.name == "push":
        # Not every client passes on the server's instructions.
        description += f" The shared folder is {settings.root}." * bool(settings.root)
        description += " The user is asked about any path that is not shared yet." * ("read" in settings.ask)
    is_online = preview.network != "none" or "network" in settings.ask
    hints = types.ToolAnnotations(
        read_only_hint=tool.read_only, open_world_hint=tool.name in _RUN_CODE and is_online
    )
    if not tool.read_only:
        hints.destructive_hint = tool.name not in _ONLY_ADD
        hints.idempotent_hint = tool.name in _IDEMPOTENT
    return types.Tool(
        name=tool.name,
        description=description,
        input_schema=_simplify(schema) | {"properties": properties},
        annotations=hints,
        execution=types.ToolExecution(task_support="optional") if tool.name in _RUN_CODE else None,
    )


def _simplify(part: dict[str, Any]) -> dict[str, Any]:
    """Reduce a schema to one type and no empty default. Some models' APIs refuse a union."""
    part = part | part.get("anyOf", [{}])[0]
    return {
        key: value
        for key, value in part.items()
        if key not in _LEFT_OUT and not (key == "default" and value in (None, "", [], 0))
    }
