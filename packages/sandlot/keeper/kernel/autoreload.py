"""`%autoreload`: imports the user's own modules again when their files change."""

from __future__ import annotations

import importlib.util
import os
import sys
import sysconfig
from types import FunctionType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any


class Reloader:
    """Reloads changed modules, and updates the functions and classes that were taken from them."""

    def __init__(self) -> None:
        self._times: dict[str, int] = {}
        self._earlier: dict[tuple[str, str], list[Any]] = {}
        self._library = os.path.join(sysconfig.get_path("stdlib"), "")
        self.note_imports()

    def note_imports(self) -> None:
        for name, _, changed in self._modules():
            self._times.setdefault(name, changed)

    def reload_changed(self) -> None:
        for name, module, changed in self._modules():
            if self._times.get(name, changed) != changed:
                self._times[name] = changed
                try:
                    self._reload(name, module)
                except Exception as error:
                    print(f"[{name} could not be reloaded: {error!r}]", file=sys.stderr)

    def _modules(self) -> Iterator[tuple[str, Any, int]]:
        for name, module in list(sys.modules.items()):
            # A lazy module would load if it were asked for an attribute.
            file = str(vars(module).get("__file__")) if type(module) is type(sys) else ""
            is_installed = file.startswith(self._library) or "-packages/" in file
            if file.endswith(".py") and not is_installed and os.path.exists(file):
                yield name, module, os.stat(file).st_mtime_ns

    def _reload(self, name: str, module: Any) -> None:
        for key, value in vars(module).items():
            if isinstance(value, (type, FunctionType)) and value.__module__ == name:
                self._earlier.setdefault((name, key), []).append(value)
        try:
            # It passes for current after an edit within the same second that keeps the file's size.
            os.remove(importlib.util.cache_from_source(module.__file__))
        except OSError:
            pass
        importlib.reload(module)
        for key, new in list(vars(module).items()):
            for old in self._earlier.get((name, key), ()):
                _update(old, new)


def _update(old: Any, new: Any) -> bool:
    """Make `old` behave as `new` does, if that is possible."""
    if old is new:
        return True
    if isinstance(old, type) and isinstance(new, type):
        for key, value in list(vars(new).items()):
            # A method is changed in place, so that its `super()` still means the old class.
            if not _update(vars(old).get(key), value) and getattr(value, "__objclass__", None) is not new:
                try:
                    setattr(old, key, value)
                except (AttributeError, TypeError):
                    continue
        return True
    if not (isinstance(old, FunctionType) and isinstance(new, FunctionType)):
        return False
    if old.__code__.co_freevars != new.__code__.co_freevars:
        return False
    for key in ("__code__", "__defaults__", "__kwdefaults__", "__doc__"):
        setattr(old, key, getattr(new, key))
    for name, ours, theirs in zip(old.__code__.co_freevars, old.__closure__ or (), new.__closure__ or ()):
        # A decorator's wrapper holds the function that was edited.
        if name != "__class__":
            ours.cell_contents = theirs.cell_contents
    return True
