"""pandas' string arrays, as UTF-8 with a NUL between the strings, which both of its storages convert quickly.

Each side keeps strings in its own default storage: Arrow if pyarrow is installed, and else Python's objects.
"""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import pandas as pd

from .numpy_values import objects
from .value_format import OBJECT_SIZE, Budget, require


def split(array: Any, budget: Budget) -> tuple[Any, ...]:
    budget.spend(len(array) * OBJECT_SIZE)
    missing = np.asarray(array.isna())
    join = _join_objects if isinstance(array, pd.arrays.StringArray) else _join_arrow
    texts: Any = join(array, missing, budget)
    if _count_strings(texts) != len(array):
        # A string has a NUL of its own, or there are none.
        texts = array.to_numpy(object, na_value="").tolist()
    return "strings", texts, missing, array.dtype.na_value is pd.NA


def build(budget: Budget, texts: bytes | bytearray | list[Any], missing: Any, nullable: bool) -> Any:
    count = len(texts) if isinstance(texts, list) else _count_strings(texts)
    require(missing.dtype == bool and missing.shape == (count,), "its mask has another length")
    budget.spend(count * OBJECT_SIZE)
    options = {} if nullable else {"na_value": np.nan}
    try:
        dtype = pd.StringDtype(**options)
    except TypeError:
        # Before pandas 2.3 there is no `str` dtype, and text is kept as objects.
        return _as_objects(texts, missing, np.nan)
    if dtype.storage != "python":
        # Arrow refuses half of a surrogate pair, which Python allows.
        with contextlib.suppress(ValueError):
            listed = isinstance(texts, list)
            return pd.array(_as_objects(texts, missing, None) if listed else _as_arrow(texts, missing), dtype)
    dtype = pd.StringDtype("python", **options)
    return pd.array(_as_objects(texts, missing, dtype.na_value), dtype, copy=False)


def _count_strings(texts: Any) -> int:
    return len(texts) - int(np.count_nonzero(np.frombuffer(texts, np.uint8))) + 1


def _join_objects(array: Any, missing: Any, budget: Budget) -> bytes:
    texts = np.where(missing, "", np.asarray(array)).tolist()
    budget.check(sum(map(len, texts)))
    return "\0".join(texts).encode("utf-8", "surrogatepass")


def _join_arrow(array: Any, missing: Any, budget: Budget) -> memoryview:
    import pyarrow as pa
    import pyarrow.compute as pc

    budget.check(array.nbytes)
    texts = array.__arrow_array__().cast(pa.large_string()).fill_null("").combine_chunks()
    row = pa.LargeListArray.from_arrays([0, len(texts)], texts)
    return memoryview(pc.binary_join(row, pa.scalar("\0", pa.large_string()))[0].as_buffer()).cast("B")


def _as_objects(texts: Any, missing: Any, blank: object) -> Any:
    if isinstance(texts, list):
        require(set(map(type, texts)) <= {str}, "an item is not text")
    values = objects(texts if isinstance(texts, list) else texts.decode("utf-8", "surrogatepass").split("\0"))
    values[missing] = blank
    return values


def _as_arrow(texts: Any, missing: Any) -> Any:
    import pyarrow as pa

    # The offsets are worked out here, so Arrow gets nothing from the other side but the characters.
    ends = np.append(np.flatnonzero(np.frombuffer(texts, np.uint8) == 0), len(texts))
    offsets = np.append(0, ends - np.arange(len(ends))).astype(np.int64)
    buffers = [np.packbits(~missing, bitorder="little"), offsets, texts.replace(b"\0", b"")]
    array = pa.Array.from_buffers(pa.large_string(), len(ends), list(map(pa.py_buffer, buffers)))
    array.validate(full=True)
    return array
