"""Encodes values and errors for a keeper's socket: as JSON, with any bytes beside it.

A kept box's keeper may be older than its client. So within one version of the protocol, fields are only
added, with defaults, and unknown fields are dropped.
"""

import contextlib
import dataclasses
import functools
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...base import errors
from ...boxes.interface import Command, Exit, Output
from ...model.egress import Egress
from ...model.info import Info, Limit
from ...model.results import Result
from ...model.spec import Spec
from ...network.access import AccessRequest, ResolvedAccess
from ...network.hosts import HostRule
from ...network.policy import BoxSecret
from ...network.secret import Secret
from ...project.pushes import Push
from ...project.report import SetupReport
from ...project.requirements import Requirements
from ...transfer.report import TransferReport
from ..interface import ForkSource
from ..recipe import Recipe

# Tags are spelled out, so that renaming or moving a class does not change the protocol.
_RECORDS: dict[str, Any] = {
    "AccessRequest": AccessRequest,
    "BoxSecret": BoxSecret,
    "Command": Command,
    "Egress": Egress,
    "Exit": Exit,
    "ForkSource": ForkSource,
    "HostRule": HostRule,
    "Info": Info,
    "Limit": Limit,
    "Push": Push,
    "Recipe": Recipe,
    "Requirements": Requirements,
    "ResolvedAccess": ResolvedAccess,
    "Result": Result,
    "SetupReport": SetupReport,
    "Spec": Spec,
    "TransferReport": TransferReport,
}
_BUILTINS: dict[str, Any] = {"dict": dict, "path": Path, "tuple": tuple, "frozenset": frozenset}
_TAGS = {kind: tag for tag, kind in _RECORDS.items()}


def encode(value: object) -> tuple[bytes, list[bytes]]:
    blobs: list[bytes] = []
    return json.dumps([_pack(value, blobs), list(map(len, blobs))], separators=(",", ":")).encode(), blobs


def decode(head: bytes, body: bytes) -> Any:
    packed, sizes = json.loads(head)
    blobs, start = [], 0
    for size in sizes:
        blobs.append(body[start : start + size])
        start += size
    return _unpack(packed, blobs)


# These two are not closures. A recursive one is a reference cycle, which would keep the blobs in memory.
def _pack(value: Any, blobs: list[bytes]) -> object:
    # Every JSON object is a tag, so that a mapping from a box can't pass for one.
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [_pack(item, blobs) for item in value]
    if isinstance(value, bytes):
        blobs.append(value)
        return {"bytes": len(blobs) - 1}
    tag, content = _to_tagged(value)
    return {tag: _pack(content, blobs)}


def _unpack(value: Any, blobs: list[bytes]) -> Any:
    if isinstance(value, list):
        return [_unpack(item, blobs) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    return blobs[content] if tag == "bytes" else _from_tagged(tag, _unpack(content, blobs))


def _to_tagged(value: Any) -> tuple[str, object]:
    if isinstance(value, Mapping):
        return "dict", [list(item) for item in value.items()]
    if isinstance(value, Path):
        return "path", str(value)
    if isinstance(value, Output):
        return "Output", list(value)
    if isinstance(value, tuple | frozenset):
        return "tuple" if isinstance(value, tuple) else "frozenset", list(value)
    if isinstance(value, Secret):
        fields = [value.name, value._value, value._rules, value.paths, value.methods, value.exclusive]
        return "Secret", [*fields, value._signer]
    if tag := _TAGS.get(type(value)):
        return tag, {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if type(value) is errors.Unsupported and not vars(value):
        # Every version must be able to read this form, in which a keeper refuses a client of another one.
        return "error", ["Unsupported", str(value)]
    if isinstance(value, Exception):
        return "exception", _describe_error(value)
    name = type(value).__name__
    raise errors.InvalidArgument(f"A {name} can't be sent to a kept box's keeper. Use plain values.")


def _from_tagged(tag: str, content: Any) -> object:
    if tag in _RECORDS:
        known = {field.name for field in dataclasses.fields(_RECORDS[tag])}
        return _RECORDS[tag](**{name: value for name, value in content.items() if name in known})
    if tag == "Secret":
        secret = Secret.__new__(Secret)
        secret.name, secret._value, secret._rules, secret.paths, secret.methods = content[:5]
        secret.exclusive, secret._signer = content[5:]
        return secret
    if tag == "error":
        return errors.Unsupported(content[1])
    if tag == "exception":
        return _rebuild_error(*content)
    if tag == "Output":
        return Output(*content)
    return _BUILTINS[tag](content)


def _describe_error(error: Exception) -> list[object]:
    """Return an error's class and bases, its message, and the arguments and attributes that can be sent."""
    classes = [_import_path(kind) for kind in type(error).__mro__]
    # An OSError leaves its file names out of `args`.
    arguments = OSError.__reduce__(error)[1] if isinstance(error, OSError) else error.args
    attributes = {name: value for name, value in vars(error).items() if _can_send(value)}
    return [classes, str(error), arguments if _can_send(arguments) else (str(error),), attributes]


def _import_path(kind: type) -> list[str]:
    """A class's module and name. sandlot's own errors go by their public names, which never move."""
    is_public = getattr(sys.modules["sandlot"], kind.__name__, None) is kind
    return ["sandlot" if is_public else kind.__module__, kind.__qualname__]


def _rebuild_error(
    classes: list[list[str]], message: str, arguments: tuple[object, ...], attributes: dict[str, object]
) -> Exception:
    """Rebuild an error as the most specific of its classes that this process has imported."""
    for module, name in classes:
        with contextlib.suppress(AttributeError, KeyError, TypeError):
            kind = functools.reduce(getattr, name.split("."), sys.modules[module])
            if isinstance(kind, type) and issubclass(kind, Exception):
                # A subclass's constructor may take anything, so only the builtin one is called.
                builtin: Any = kind
                while builtin.__module__ != "builtins":
                    builtin = builtin.__base__
                for attempt in (arguments, (message,)):
                    error: Exception = builtin.__new__(kind, *attempt)
                    builtin.__init__(error, *attempt)
                    vars(error).update(attributes)
                    if str(error) == message:
                        return error
    return errors.SandlotError(message)


def _can_send(value: object) -> bool:
    try:
        encode(value)
    except (errors.InvalidArgument, RecursionError):
        return False
    return True
