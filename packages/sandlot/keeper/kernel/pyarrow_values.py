"""The records for Arrow arrays, which pandas' `[pyarrow]` dtypes hold.

An array is rebuilt from its values. Arrow's own readers never get bytes from the other side.
"""

from __future__ import annotations

import re
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from .plain_values import NONE, ZONE_NAME
from .value_format import OBJECT_SIZE, Budget, CannotCross, require, unsupported

_ZONE = re.compile(rf"{ZONE_NAME.pattern}|[+-]\d\d:\d\d", re.ASCII)
_OBJECT_TYPES: dict[str, type] = {
    "string": str,
    "large_string": str,
    "binary": bytes,
    "large_binary": bytes,
    "null": NONE,
}
_TIME_TYPES = {"date32[day]", "date64[ms]", "time32[s]", "time32[ms]", "time64[us]", "time64[ns]"}
_TIME_TYPES |= {f"{kind}[{unit}]" for kind in ("timestamp", "duration") for unit in ("s", "ms", "us", "ns")}


def split(value: Any, budget: Budget) -> tuple[Any, ...]:
    if not isinstance(value, (pa.Array, pa.ChunkedArray)):
        raise unsupported(value, "Convert it with to_pandas" if hasattr(value, "to_pandas") else "")
    kind, types = value.type, pa.types
    budget.check(value.nbytes + len(value))
    if str(kind) in _OBJECT_TYPES or types.is_decimal128(kind):
        budget.check(len(value) * OBJECT_SIZE)
        if types.is_decimal128(kind):
            return "decimals", value.to_pylist(), kind.precision, kind.scale
        return "objects", value.to_pylist(), str(kind)
    zone = kind.tz if types.is_timestamp(kind) else None
    name = str(pa.timestamp(kind.unit) if zone else kind)
    if name in _TIME_TYPES:
        value = value.cast(pa.int32() if kind.bit_width == 32 else pa.int64())
    elif not (types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)):
        raise CannotCross(f"has the Arrow type {kind}, which can't cross. Convert it with astype(object)")
    numbers = np.asarray(value.fill_null(False if types.is_boolean(kind) else 0))
    return "numbers", numbers, np.asarray(value.is_null()), name if name in _TIME_TYPES else None, zone


def overhead(value: Any) -> int:
    return 1000


def _numbers(numbers: Any, missing: Any, time_type: str | None, zone: str | None) -> Any:
    require(numbers.dtype.kind in "biuf" and missing.dtype.kind == "b", "it has the wrong dtype")
    require(numbers.ndim == 1 and numbers.shape == missing.shape, "its mask has another length")
    array = pa.array(numbers, mask=missing)
    if time_type is None:
        return array
    require(time_type in _TIME_TYPES, "an unknown Arrow type")
    kind = pa.type_for_alias(time_type)
    if zone is not None:
        require(_ZONE.fullmatch(zone), "that is not a time zone's name")
        kind = pa.timestamp(kind.unit, zone)
    return array.cast(kind)


def _typed(items: list[Any], item_type: type, kind: Any) -> Any:
    require(set(map(type, items)) <= {item_type, NONE}, "an item has the wrong type")
    return pa.array(items, kind)


def _objects(items: list[Any], name: str) -> Any:
    require(name in _OBJECT_TYPES, "an unknown Arrow type")
    return _typed(items, _OBJECT_TYPES[name], pa.type_for_alias(name))


def _decimals(items: list[Any], precision: int, scale: int) -> Any:
    require(abs(scale) <= 38, "a scale is out of range")
    return _typed(items, Decimal, pa.decimal128(precision, scale))


BUILDERS: dict[str, tuple[Any, ...]] = {
    "numbers": (_numbers, np.ndarray, np.ndarray, (str, NONE), (str, NONE)),
    "objects": (_objects, list, str),
    "decimals": (_decimals, list, int, int),
}
