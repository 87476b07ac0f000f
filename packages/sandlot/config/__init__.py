"""`sandlot.toml`, and the flags that describe a box. The CLI and the MCP server share both.

@with_box_flags
def command(box: BoxFlags, port: int | None = None) -> None:
    config = load(box.config)
    Sandbox.create(**box.create_arguments(config))
"""

from ..base.durations import parse_duration
from .box_flags import BoxFlags, parse_secret, with_box_flags
from .flags import refuse_repeats
from .settings import Config, McpSettings, SecretReference, default_path, load

__all__ = [
    "BoxFlags",
    "Config",
    "McpSettings",
    "SecretReference",
    "default_path",
    "load",
    "parse_duration",
    "parse_secret",
    "refuse_repeats",
    "with_box_flags",
]
