"""A stand-in for `IPython.display`, in a box that has no IPython.

Only a cell's own `import` statements lead here. A library that found an `IPython` would expect all of it.
"""

from __future__ import annotations

import ast
import builtins
import os
from types import SimpleNamespace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SIGNATURES = {
    b"\x89PNG": "image/png",
    b"\xff\xd8": "image/jpeg",
    b"GIF8": "image/gif",
    b"RIFF": "image/webp",
}


class _Content:
    """Content of one MIME type, which is given itself or as the name of a file."""

    _mime = "text/plain"

    def __init__(self, data: Any = None, url: Any = None, filename: Any = None, **_: object) -> None:
        if url or (isinstance(data, str) and data.startswith(("http://", "https://")) and " " not in data):
            raise ValueError("What a box shows can't be loaded from a URL. Download it, and give the file.")
        if filename or isinstance(data, os.PathLike) or (isinstance(data, str) and self._is_path(data)):
            with open(filename or data, "rb") as file:
                data = file.read()
        self.data = data

    def _is_path(self, data: str) -> bool:
        return os.path.isfile(data)

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        return {self._mime: self.data}

    def __repr__(self) -> str:
        return f"<IPython.core.display.{type(self).__name__} object>"


class _Image(_Content):
    def _is_path(self, data: str) -> bool:
        return True

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        return {mime: self.data for start, mime in _SIGNATURES.items() if self.data.startswith(start)}


def _nothing(*_: object, **__: object) -> None:
    return None


_TYPES = {
    "HTML": "text/html",
    "Markdown": "text/markdown",
    "SVG": "image/svg+xml",
    "JSON": "application/json",
}
_TYPES |= {"Latex": "text/latex", "Math": "text/latex"}
_DISPLAY: dict[str, Any] = {name: type(name, (_Content,), {"_mime": mime}) for name, mime in _TYPES.items()}
_DISPLAY |= {"Image": type("Image", (_Image,), {}), "clear_output": _nothing}
_DISPLAY["display"] = vars(builtins)["display"]

IPython = SimpleNamespace(display=SimpleNamespace(**_DISPLAY), get_ipython=_nothing)


def find(module: str, name: str) -> Any:
    """What `from module import name` gives."""
    known = vars(IPython) if module == "IPython" else _DISPLAY
    if name not in known:
        raise ModuleNotFoundError(
            f"{module}.{name} needs IPython. Run `%pip install ipython`.", name="IPython"
        )
    return known[name]


class ReplaceImports(ast.NodeTransformer):
    """Turns imports from `IPython` and `IPython.display` into assignments from the stand-in."""

    def visit_ImportFrom(self, node: ast.ImportFrom) -> Any:
        if node.level or node.module not in ("IPython", "IPython.display", "IPython.core.display"):
            return node
        names = [(each.asname or each.name, each.name) for each in node.names]
        if names == [("*", "*")]:
            names = [(name, name) for name in _DISPLAY]
        return [_assign(node, target, f"find({node.module!r}, {name!r})") for target, name in names]

    def visit_Import(self, node: ast.Import) -> Any:
        return [
            _assign(node, each.asname or "IPython", each.name if each.asname else "IPython")
            if each.name in ("IPython", "IPython.display")
            else ast.copy_location(ast.Import([each]), node)
            for each in node.names
        ]


def _assign(place: ast.stmt, target: str, attribute: str) -> ast.stmt:
    statement = ast.parse(f"{target} = __import__({__name__!r}).ipython.{attribute}").body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, place)
    return statement
