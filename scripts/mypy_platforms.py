"""For `mypy --platform darwin` or `win32`: pass over the modules whose code never runs there.

mypy's settings can't depend on the platform, and turning checks off for all would weaken Linux's own.
tests/contracts/test_portable.py shows that the core does without these.
"""

from mypy.options import Options
from mypy.plugin import Plugin

# In a box, or for a provider that needs Linux.
_LINUX = (
    *("sandlot.guest.*", "sandlot.keeper.kernel.*", "sandlot.providers.bubblewrap.*"),
    *("sandlot.providers.qemu.*", "sandlot.providers.subprocess", "sandlot.providers.local.local_box"),
    *(
        "sandlot.providers.local.disk_watch",
        "sandlot.providers.local.folder_size",
        "sandlot.providers.local.jail",
        "sandlot.state.subordinate_ids",
        "sandlot.audit.file_scan",
        "sandlot.audit.file_watch",
    ),
)
# Behind an `Unsupported` on Windows.
_UNIX = (
    *(
        "sandlot.transfer.baselines.content_pack",
        "sandlot.transfer.fetch.host_repository",
        "sandlot.transfer.push.git_history",
        "sandlot.transfer.push.send",
        "sandlot.cli.allow",
        "sandlot.transfer.box.channel",
    ),
    *("sandlot.transfer.host.tree", "sandlot.keeper.daemon", "sandlot.keeper.rpc.connect"),
    *("sandlot.keeper.rpc.protocol", "sandlot.cli.terminal"),
    *(
        "sandlot.images.owners_main",
        "sandlot.images.unpack",
        "sandlot_mcp._server",
        "sandlot_mcp._snapshots",
        "sandlot_mcp._stdio",
    ),
    *("sandlot_deepagents._thread_boxes", "sandlot_notebook._cleaner"),
    # The benchmarks.
    *("harness", "network", "peers", "scale", "transfer"),
)


class Platforms(Plugin):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        for module in {"darwin": _LINUX, "win32": _LINUX + _UNIX}.get(options.platform, ()):
            settings = options.per_module_options.setdefault(
                module, {"disable_error_code": [], "enable_error_code": []}
            )
            settings["ignore_errors"] = True
        options.build_per_module_cache()


def plugin(version: str) -> type[Plugin]:
    return Platforms
