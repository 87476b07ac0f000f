"""Turns a cell's variables into bytes and back, on the host and in the box.

Each library has a module with three names: `split`, which takes a value apart, `BUILDERS`, which puts one
together, and `overhead`, which says how much memory it stands for beyond its fields. A library is imported
only when a value needs it.
"""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any

from .value_format import Budget, CannotCross, Reader, Stream, Writer, require

LIBRARIES = ("numpy", "pandas", "pyarrow")
INSTALL_ON_HOST = "Install it on the host, outside the box, with `pip install {0}`"
_MAX_REASON = 300
# For each kind whose builder hashes or compares the items of a field: which field that is.
_COMPARED = dict.fromkeys(("set", "frozenset", "dict", "OrderedDict", "Counter"), 0)
_COMPARED |= {"Categorical": 1, "sparse": 1, "MultiIndex": 2}
# About 1,000 objects, which are compared quickly even if each is compared with all.
_MAX_QUICK_COST = 1 << 16


def dump(value: object, budget: Budget) -> Stream:
    """Encode `value`, or raise `CannotCross`, which leaves the budget as it was."""
    return _attempt(lambda: Writer(budget, _split).write(value), budget)  # type: ignore[no-any-return]


def load(source: Stream, budget: Budget, how_to_install: str) -> Any:
    """Decode a value that is not trusted, or raise `CannotCross`, which leaves the budget as it was.

    `how_to_install` ends the message about a missing package, whose name takes the place of `{0}`.
    """
    return _attempt(Reader(budget, _builder, source).read, budget, how_to_install)


def _attempt(work: Callable[[], Any], budget: Budget, how_to_install: str = "") -> Any:
    before = budget.left
    try:
        return work()
    except CannotCross as error:
        failure = error.with_traceback(None)
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        what = package if error.msg.startswith("No module") else error.msg
        failure = CannotCross(f"needs {what}. {how_to_install.format(package)}".rstrip(". "))
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error)[:_MAX_REASON]}"
        failure = CannotCross(f"could not be converted ({reason})")
    budget.left = before
    raise failure


@functools.cache
def _module(library: str) -> Any:
    if library in LIBRARIES:
        # First, so that an error names this library, and not NumPy, which it would bring along.
        importlib.import_module(library)
    return importlib.import_module(f".{library}_values", __package__)


def _split(value: Any, budget: Budget) -> tuple[Any, ...]:
    library = str(type(value).__module__).partition(".")[0]
    library = library if library in LIBRARIES else "plain"
    name, *fields = _module(library).split(value, budget)
    budget.spend(_module(library).overhead(value))
    return (f"{library}.{name}", *fields)


def _builder(kind: str) -> Callable[..., Any]:
    library, _, name = kind.partition(".")
    known = (library == "plain" or library in LIBRARIES) and name in _module(library).BUILDERS
    require(known, "it has an unknown kind of value, perhaps from another version of sandlot")
    return functools.partial(_build, _module(library), name)


def _build(module: Any, name: str, fields: list[Any], costs: list[float], budget: Budget) -> Any:
    build, *types = module.BUILDERS[name]
    if Budget in types:
        fields.insert(0, budget)
    require(len(fields) == len(types) and all(map(isinstance, fields, types)), "a field has the wrong type")
    at = _COMPARED.get(name)
    if budget.trial and at is not None and costs[at] > _MAX_QUICK_COST and not _has_secret_hashes(fields[at]):
        budget.before_slow_step()
    value = build(*fields)
    budget.spend(module.overhead(value))
    return value


def _has_secret_hashes(keys: Any) -> bool:
    return type(keys) is list and set(map(type, keys)) <= {str} and "PYTHONHASHSEED" not in os.environ
