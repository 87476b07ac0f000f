"""The tools that an agent gets, in a form that any framework can use.

Example:
    ```python
    for tool in TOOLS:
        register(tool.name, tool.description, tool.input_schema)  # With your framework.
    result = await TOOLS[0].call(box, {"command": "ls"})
    ```
"""

from ..keeper.hints import hint_for
from .execution import MAX_OUTPUT, PYTHON, RUN, describe_cell, describe_result
from .files import EDIT_FILE, READ_FILE, WRITE_FILE
from .host_paths import likely_secret, runs_unprompted
from .recording import RecordedCall, record_call
from .search import LIST_FILES, SEARCH, describe_skipped
from .tool import MOST_TEXT, Arguments, Image, Tool, ToolResult

TOOLS: tuple[Tool, ...] = (RUN, READ_FILE, WRITE_FILE, EDIT_FILE, LIST_FILES, SEARCH, PYTHON)
"""`run`, `read_file`, `write_file`, `edit_file`, `list_files`, `search` and `python`."""

__all__ = [
    "MAX_OUTPUT",
    "MOST_TEXT",
    "TOOLS",
    "Arguments",
    "Image",
    "RecordedCall",
    "Tool",
    "ToolResult",
    "describe_cell",
    "describe_result",
    "describe_skipped",
    "hint_for",
    "likely_secret",
    "record_call",
    "runs_unprompted",
]
