"""The records for NumPy's arrays and scalars. Raw bytes only ever become numbers, times or text."""

from __future__ import annotations

import math
import re
import sys
from typing import Any

import numpy as np

from .value_format import OBJECT_SIZE, Budget, CannotCross, Parts, key_place, require, unsupported

# np.dtype takes much more, such as "O", whose bytes are pointers, and "M8[0s]", which divides by zero.
_RAW_DTYPE = re.compile(r"[<>|]([biufcSUV][1-9]\d{0,8}|[mM]8(\[([1-9]\d{0,5})?[A-Za-z]{1,2}\])?)", re.ASCII)
_ARRAY_SIZE = 200
_MAX_DIMENSIONS = 32


def split(value: Any, budget: Budget) -> tuple[Any, ...]:
    if isinstance(value, np.generic) and type(value).__module__ == "numpy":
        return "scalar", np.asarray(value)
    if isinstance(value, np.dtype) and value.itemsize and not value.shape:
        # As an array of it, so that no other way to make a dtype is needed.
        return "dtype", np.empty(0, value)
    if type(value) not in (np.ndarray, np.recarray, np.memmap):
        raise unsupported(value, "Convert it to a plain array" if isinstance(value, np.ndarray) else "")
    dtype, shape = value.dtype, list(value.shape)
    budget.check(value.nbytes)
    if dtype.names is not None:
        # Field by field, so that no padding crosses. It may hold other columns, or any old memory.
        fields = Parts(
            [np.asarray(value[name]) for name in dtype.names], lambda at: key_place(dtype.names[at])
        )
        titled = [(*dtype.fields[name][2:], name) for name in dtype.names]
        return "records", shape, titled, fields, dtype.isalignedstruct, type(value) is np.recarray
    if dtype.kind in "OT":
        budget.check(value.size * OBJECT_SIZE)
        items = Parts(value.ravel().tolist(), lambda at: str([*map(int, np.unravel_index(at, shape))]))
        if dtype.kind == "O":
            return "objects", shape, items
        return "strings", shape, items, [dtype.na_object] if hasattr(dtype, "na_object") else []
    if not _RAW_DTYPE.fullmatch(dtype.str) or not dtype.type.__module__.startswith("numpy"):
        raise CannotCross(f"has the dtype {dtype}, which can't cross")
    order: Any = "F" if value.flags.fnc else "C"
    return "array", shape, dtype.str, order, memoryview(np.asarray(value).ravel(order).view(np.uint8).data)


def overhead(value: Any) -> int:
    if not isinstance(value, np.ndarray):
        return 0
    # An array of the shape (10**12, 0) has no bytes, but `tolist` would make a list for each row.
    return _ARRAY_SIZE + (0 if value.nbytes else math.prod(size or 1 for size in value.shape))


def objects(items: list[Any]) -> Any:
    """Make an array of exactly these objects, even if they are lists or arrays."""
    return np.fromiter(items, object, len(items))


def _count(shape: list[Any]) -> int:
    fits = len(shape) <= _MAX_DIMENSIONS and all(type(size) is int and 0 <= size < 2**63 for size in shape)
    require(fits, "that is not a shape")
    return int(math.prod(shape))


def _array(shape: list[Any], spelling: str, order: Any, data: bytearray) -> Any:
    require(_RAW_DTYPE.fullmatch(spelling), "that dtype can't be made from bytes")
    dtype = np.dtype(spelling)
    require(_count(shape) * dtype.itemsize == len(data), "its shape does not fit its bytes")
    # C code takes these for granted.
    if dtype.kind == "b":
        raw = np.frombuffer(data, np.uint8)
        np.minimum(raw, 1, out=raw)
    elif dtype.kind == "U":
        require(np.frombuffer(data, f"{spelling[0]}u4").max(initial=0) <= sys.maxunicode, "it is not Unicode")
    return np.frombuffer(data, dtype).reshape(shape, order=order)


def _objects(shape: list[Any], items: list[Any]) -> Any:
    require(_count(shape) == len(items), "its shape does not fit its items")
    return objects(items).reshape(shape)


def _strings(shape: list[Any], items: list[Any], missing: list[Any]) -> Any:
    if int(np.__version__.partition(".")[0]) < 2:
        raise CannotCross(f"has a StringDType, which NumPy {np.__version__} lacks")
    require(all(type(item) in (str, float) or item is None for item in items), "an item is not text")
    require(all(type(item) in (str, float) or item is None for item in missing), "an item is not text")
    dtype = np.dtypes.StringDType(**dict(zip(["na_object"], missing)))
    return _objects(shape, items).astype(dtype)


def _records(shape: list[Any], names: list[Any], fields: list[Any], aligned: bool, by_attribute: bool) -> Any:
    _count(shape)
    are_text = all(type(name) is tuple and set(map(type, name)) == {str} for name in names)
    require(are_text and len(names) == len(fields), "its names are wrong")
    require(all(type(field) is np.ndarray for field in fields), "a field is not an array")
    require(all(list(field.shape[: len(shape)]) == shape for field in fields), "its fields' shapes differ")
    layout = [
        (name if len(name) > 1 else name[0], field.dtype, field.shape[len(shape) :])
        for name, field in zip(names, fields)
    ]
    # NumPy counts a record's bytes in a C int, and an empty field's dtype can claim any number.
    size = sum(dtype.itemsize * math.prod(size or 1 for size in inner) for _, dtype, inner in layout)
    require(size < 1 << 28, "one record is too large")
    array = np.zeros(shape, np.dtype(layout, align=aligned))
    for name, field in zip(names, fields):
        if field.nbytes:
            array[name[-1]] = field
    return array.view(np.recarray) if by_attribute else array


def _scalar(array: Any) -> Any:
    require(not array.shape, "a scalar has a shape")
    return array[()]


BUILDERS: dict[str, tuple[Any, ...]] = {
    "array": (_array, list, str, str, bytearray),
    "objects": (_objects, list, list),
    "strings": (_strings, list, list, list),
    "records": (_records, list, list, list, bool, bool),
    "dtype": (lambda array: array.dtype, np.ndarray),
    "scalar": (_scalar, np.ndarray),
}
