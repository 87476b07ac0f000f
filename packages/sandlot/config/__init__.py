"""`sandlot.toml` and the command-line flags that describe a box, for use in commands of your own.

Example:
    ```python
    @with_box_flags
    def command(box: BoxFlags, port: int | None = None) -> None:
        with Sandbox.create(**box.create_arguments()) as sandbox:
            ...
    ```
"""

from ..base.durations import parse_duration
from .box_flags import BoxFlags, needs_building, parse_secret, with_box_flags
from .create_flags import FileFlags, IdentityFlags
from .docker_flags import DockerFlags
from .flags import flag, refuse_repeats
from .loader import default_path, load
from .settings import Config, McpSettings, SecretReference

__all__ = [
    "BoxFlags",
    "Config",
    "DockerFlags",
    "FileFlags",
    "IdentityFlags",
    "McpSettings",
    "SecretReference",
    "default_path",
    "flag",
    "load",
    "needs_building",
    "parse_duration",
    "parse_secret",
    "refuse_repeats",
    "with_box_flags",
]
