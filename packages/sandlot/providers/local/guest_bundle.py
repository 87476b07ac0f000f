"""Compiles the guest, and bundles the modules that it starts with.

Finding and opening each of those takes longer than running it. Importing the bundle loads them all at once.
"""

import ast
import graphlib
import marshal
import py_compile
import threading
from pathlib import Path

# Of a .pyc file.
_HEADER_SIZE = 16
# In Python 3.11, two threads in `ast.parse` can fail with a SystemError, as when a first two boxes start.
_parsing = threading.Lock()
_LOADER = """
import marshal, sys

def add(name):
    module = sys.modules[name] = type(sys)(name)
    module.__spec__ = type(sys.__spec__)(name, None, is_package=name == "guest")
    module.__package__ = "guest"
    return module

package = add("guest")
package.__path__ = [__file__.rpartition("/")[0] + "/guest"]
for name, code in marshal.loads({modules!r}):
    setattr(package, name, add("guest." + name))
    exec(code, vars(getattr(package, name)))
"""


def write(sources: list[Path], folder: Path) -> None:
    """Put the package `guest` and the bundle in `folder`, compiled."""
    for source in sources:
        compiled = folder / "guest" / f"{source.stem}.pyc"
        py_compile.compile(str(source), str(compiled), f"guest/{source.name}", doraise=True, optimize=2)
    modules = [
        (name, marshal.loads((folder / "guest" / f"{name}.pyc").read_bytes()[_HEADER_SIZE:]))
        for name in _start_order(sources[0].parent)
    ]
    loader = folder / "guest_bundle.py"
    loader.write_text(_LOADER.format(modules=marshal.dumps(modules)))
    py_compile.compile(str(loader), f"{loader}c", loader.name, doraise=True)
    loader.unlink()


def _start_order(package: Path) -> list[str]:
    """List `main` and what it imports at once, each after the modules that it needs."""
    needs: dict[str, list[str]] = {}
    pending = ["main"]
    while pending:
        name = pending.pop()
        with _parsing:
            tree = ast.parse((package / f"{name}.py").read_bytes())
        imports = [node for node in tree.body if isinstance(node, ast.ImportFrom) and node.level]
        needs[name] = [node.module or alias.name for node in imports for alias in node.names]
        pending += set(needs[name]) - needs.keys()
    return list(graphlib.TopologicalSorter(needs).static_order())
