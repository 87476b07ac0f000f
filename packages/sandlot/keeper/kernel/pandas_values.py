"""The records for pandas' frames, indexes, arrays and scalars, from pandas 2.0 on.

They hold nothing that differs between versions, such as a dtype's or a frequency's spelling. No text from the
other side is given to pandas as a dtype, since it would look that up among all registered extensions.
"""

from __future__ import annotations

import contextlib
import datetime as dt
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from . import pandas_strings
from .plain_values import NONE, ZONE
from .value_format import OBJECT_SIZE, Budget, CannotCross, Parts, key_place, require, unsupported

_VERSION = int(pd.__version__.partition(".")[0])
if _VERSION < 2:
    raise CannotCross(f"needs pandas 2 or later on both sides, and one of them has {pd.__version__}")

_COLUMN = (np.ndarray, pd.api.extensions.ExtensionArray)
_MASKED = {"b": pd.arrays.BooleanArray, "f": pd.arrays.FloatingArray}
_MASKED.update(dict.fromkeys("iu", pd.arrays.IntegerArray))
_COLUMN_KINDS = "biufcmMO"
_STRINGS = (pd.arrays.StringArray, pd.arrays.ArrowStringArray)
# Those that a few numbers describe. The others have a calendar of holidays, or opening hours.
_OFFSETS = {
    name: getattr(pd.offsets, name)
    for name in (
        *("Nano", "Micro", "Milli", "Second", "Minute", "Hour", "Day", "BusinessDay", "Week", "WeekOfMonth"),
        *(unit + end for unit in ("Month", "Quarter", "Year") for end in ("Begin", "End")),
        *("B" + unit + end for unit in ("Quarter", "Year") for end in ("Begin", "End")),
        *(unit + end for unit in ("BusinessMonth", "SemiMonth") for end in ("Begin", "End")),
    )
}
_FREQUENCY = (pd.offsets.BaseOffset, NONE)
_MAX_QUICK_LENGTH = 1000
# What pandas needs for a frame, a column or an index, whatever its length.
_CONTAINER_SIZE = 2000


def split(value: Any, budget: Budget) -> tuple[Any, ...]:
    kind = type(value)
    if kind is pd.DataFrame:
        return _split_frame(value, budget)
    if kind is pd.Series:
        return "Series", _values(value), _attributes(value, "index", "name", "attrs")
    if isinstance(value, pd.Index):
        return _split_index(value)
    if isinstance(value, pd.api.extensions.ExtensionArray):
        return _split_array(value, budget)
    if isinstance(value, pd.api.extensions.ExtensionDtype):
        return "dtype", pd.array([], value)
    if value is pd.NA or value is pd.NaT:
        return ("NA" if value is pd.NA else "NaT",)
    if kind is pd.Timestamp:
        return "Timestamp", value.asm8, *_zone(value)
    if kind is pd.Timedelta:
        return "Timedelta", value.asm8
    if kind is pd.Period:
        return "Period", value.ordinal, value.freq
    if kind is pd.Interval:
        return "Interval", value.left, value.right, value.closed
    if _is_simple_offset(value):
        return "offset", kind.__name__, value.n, value.normalize, _offset_options(value)
    raise unsupported(value)


def overhead(value: Any) -> int:
    if isinstance(value, pd.RangeIndex):
        return _CONTAINER_SIZE + 8 * len(value)
    if isinstance(value, pd.DataFrame):
        return _CONTAINER_SIZE + OBJECT_SIZE * len(value.columns)
    return _CONTAINER_SIZE if isinstance(value, (pd.Series, pd.Index, *_COLUMN)) else 0


def _attributes(value: Any, *names: str) -> Parts:
    return Parts([getattr(value, name) for name in names], lambda at: f".{names[at]}")


def _values(column: Any) -> Parts:
    """The array of a Series or an Index."""
    return Parts([_array_of(column)], lambda _: ".values")


def _array_of(column: Any) -> Any:
    is_plain = isinstance(column.dtype, np.dtype) and column.dtype.kind in _COLUMN_KINDS
    return np.asarray(column) if is_plain else column.array


def _split_frame(frame: Any, budget: Budget) -> tuple[Any, ...]:
    rest, dtypes = _attributes(frame, "index", "columns", "attrs"), set(frame.dtypes)
    if len(dtypes) == 1 and all(isinstance(each, np.dtype) and each.kind in "biufc" for each in dtypes):
        # As one array, since it may have thousands of columns.
        budget.check(frame.size * dtypes.pop().itemsize)
        return "matrix", frame.to_numpy(), rest
    columns = [_array_of(column) for _, column in frame.items()]
    return "DataFrame", Parts(columns, lambda at: f"{key_place(frame.columns[at])}.values"), rest


def _split_index(index: Any) -> tuple[Any, ...]:
    if isinstance(index, pd.RangeIndex):
        return "RangeIndex", range(index.start, index.stop, index.step), _attributes(index, "name")
    if isinstance(index, pd.MultiIndex):
        # A slice of a frame has the labels of all the rows that were left out.
        used = index.remove_unused_levels()
        levels = Parts(list(used.levels), ".levels[{}]".format)
        return (
            "MultiIndex",
            levels,
            list(map(np.asarray, used.codes)),
            Parts(index.names, ".names[{}]".format),
        )
    frequency = index.freq if isinstance(index, (pd.DatetimeIndex, pd.TimedeltaIndex)) else None
    frequency = frequency if _is_simple_offset(frequency) else None
    return "Index", _values(index), frequency, _attributes(index, "name")


def _split_array(array: Any, budget: Budget) -> tuple[Any, ...]:
    dtype = array.dtype
    budget.check(len(array))
    if isinstance(array, _STRINGS):
        return pandas_strings.split(array, budget)
    if type(array) in _MASKED.values():
        return "masked", array.to_numpy(dtype.numpy_dtype, na_value=dtype.type(0)), np.asarray(array.isna())
    if type(array) is pd.Categorical:
        return "Categorical", array.codes, _attributes(array, "categories"), bool(array.ordered)
    if type(array) is pd.arrays.DatetimeArray:
        return "datetimes", np.asarray(array if array.tz is None else array.tz_convert(None)), *_zone(array)
    if type(array) is pd.arrays.PeriodArray:
        return "periods", array.asi8, array.freq
    if type(array) is pd.arrays.IntervalArray:
        return "intervals", array.left, array.right, array.closed
    if type(array) is pd.arrays.SparseArray:
        budget.check(len(array) * dtype.subtype.itemsize)
        return "sparse", np.asarray(array), array.fill_value, str(array.kind)
    if type(array) is pd.arrays.ArrowExtensionArray:
        return "arrow", array.__arrow_array__()
    is_wrapped = type(dtype).__name__ in ("NumpyEADtype", "PandasDtype") and dtype.kind in _COLUMN_KINDS
    if is_wrapped or type(array) is pd.arrays.TimedeltaArray:
        return "wrapped", np.asarray(array)
    raise CannotCross(f"has the dtype {dtype}, which can't cross. Convert it with astype")


def _zone(times: Any) -> tuple[dt.tzinfo | None, bool]:
    """The time zone, and whether the other side should use its pandas' usual library for it."""
    return times.tz, _VERSION > 2 or not isinstance(times.tz, ZoneInfo)


def _is_simple_offset(value: Any) -> bool:
    return type(value) in _OFFSETS.values() and not value.kwds.get("offset")


def _offset_options(offset: Any) -> dict[str, int]:
    return {name: int(value) for name, value in offset.kwds.items() if name != "offset" and value is not None}


def _column(values: Any, kinds: str = _COLUMN_KINDS) -> Any:
    """Check that `values` can be a column. If it is a NumPy array, its dtype must be of one of `kinds`."""
    require(isinstance(values, _COLUMN) and values.ndim == 1, "a column is not an array")
    require(not isinstance(values, np.ndarray) or values.dtype.kind in kinds, "a column has the wrong dtype")
    return values


def _index(index: Any) -> Any:
    require(isinstance(index, pd.Index), "an index is not one")
    return index


def _flat_index(index: Any) -> Any:
    require(_index(index).nlevels == 1, "an index has levels")
    return index


def _bare_series(values: Any) -> Any:
    # Without the dtype, pandas would turn objects into strings or datetimes.
    return pd.Series(_column(values), dtype=object if values.dtype == object else None, copy=False)


def _with_attrs(value: Any, attrs: Any) -> Any:
    require(type(attrs) is dict, "attrs is not a dict")
    value.attrs = attrs
    return value


def _series(values: list[Any], rest: list[Any]) -> Any:
    series, (index, name, attrs) = _bare_series(*values), rest
    series.index, series.name = _index(index), name
    return _with_attrs(series, attrs)


def _frame(columns: list[Any], rest: list[Any]) -> Any:
    index, labels, attrs = rest
    require(all(len(_column(each)) == len(_index(index)) for each in columns), "its columns' lengths differ")
    frame = pd.DataFrame(dict(enumerate(map(_bare_series, columns))), pd.RangeIndex(len(_index(index))))
    frame.index, frame.columns = index, _index(labels)
    return _with_attrs(frame, attrs)


def _matrix(values: Any, rest: list[Any]) -> Any:
    index, labels, attrs = rest
    require(values.dtype.kind in "biufc", "a column has the wrong dtype")
    require(values.shape == (len(_index(index)), len(_index(labels))), "its shape does not fit its labels")
    return _with_attrs(pd.DataFrame(values, index, labels, copy=False), attrs)


def _plain_index(budget: Budget, values: list[Any], frequency: Any, name: list[Any]) -> Any:
    (array,) = values
    index = pd.Index(_column(array), dtype=array.dtype, name=name[0], tupleize_cols=False)
    if frequency is not None and isinstance(index, (pd.DatetimeIndex, pd.TimedeltaIndex)):
        is_even = (
            isinstance(frequency, (pd.offsets.Tick, pd.offsets.Day)) and not np.diff(index.asi8, 2).any()
        )
        if len(index) > _MAX_QUICK_LENGTH and not is_even:
            # pandas hashes the steps between the times.
            budget.before_slow_step()
        # pandas checks it, and its versions differ on what a day is when the clocks change.
        with contextlib.suppress(ValueError, TypeError):
            index.freq = frequency
    return index


def _multi_index(levels: list[Any], codes: list[Any], names: list[Any]) -> Any:
    require(len(levels) == len(codes) == len(names), "its counts differ")
    for level, code in zip(map(_flat_index, levels), codes):
        require(type(code) is np.ndarray and len(_column(code, "i")) == len(codes[0]), "its codes are wrong")
        require(code.min(initial=-1) >= -1 and code.max(initial=-1) < len(level), "a code is out of range")
    # pandas' own check would also hash the levels, which may be chosen to collide.
    return pd.MultiIndex(levels, codes, names=names, verify_integrity=False)


def _categorical(codes: Any, categories: list[Any], ordered: bool) -> Any:
    dtype = pd.CategoricalDtype(_index(*categories), ordered)
    return pd.Categorical.from_codes(_column(codes, "i"), dtype=dtype)


def _masked(values: Any, missing: Any) -> Any:
    require(len(_column(missing, "b")) == len(_column(values, "biuf")), "its mask has another length")
    return _MASKED[values.dtype.kind](values, missing)


def _in_zone(naive: Any, zone: dt.tzinfo | None, is_usual: bool) -> Any:
    if _VERSION == 2 and is_usual and isinstance(zone, ZoneInfo):
        # It takes a name for a zone of pytz, and would join such a column and one of zoneinfo as objects.
        with contextlib.suppress(KeyError):
            return naive.tz_localize("UTC").tz_convert(zone.key)
    return naive if zone is None else naive.tz_localize("UTC").tz_convert(zone)


def _datetimes(values: Any, zone: dt.tzinfo | None, is_usual: bool) -> Any:
    return _in_zone(pd.array(_column(values, "M"), copy=False), zone, is_usual)


def _periods(ordinals: Any, frequency: Any) -> Any:
    require(ordinals.itemsize == 8, "a column has the wrong dtype")
    return pd.arrays.PeriodArray(_column(ordinals, "i"), dtype=pd.PeriodDtype(frequency))


def _intervals(left: Any, right: Any, closed: str) -> Any:
    return pd.arrays.IntervalArray.from_arrays(_flat_index(left), _flat_index(right), closed)


def _sparse(dense: Any, fill: Any, kind: str) -> Any:
    return pd.arrays.SparseArray(_column(dense), dtype=pd.SparseDtype(dense.dtype, fill), kind=kind)


def _arrow(array: Any) -> Any:
    require(type(array).__module__ == "pyarrow.lib", "it is not an Arrow array")
    return pd.arrays.ArrowExtensionArray(array)


def _timestamp(instant: Any, zone: dt.tzinfo | None, is_usual: bool) -> Any:
    return _in_zone(pd.Timestamp(instant), zone, is_usual)


def _offset(name: str, n: int, normalize: bool, options: dict[Any, Any]) -> Any:
    require(name in _OFFSETS and all(type(each) is int for each in options.values()), "an unknown frequency")
    require(0 < abs(n) < 2**63, "a frequency is out of range")
    return _OFFSETS[name](n, normalize=normalize, **options) if normalize else _OFFSETS[name](n, **options)


_END = (int, float, np.number, pd.Timestamp, pd.Timedelta)
BUILDERS: dict[str, tuple[Any, ...]] = {
    "DataFrame": (_frame, list, list),
    "matrix": (_matrix, np.ndarray, list),
    "Series": (_series, list, list),
    "Index": (_plain_index, Budget, list, _FREQUENCY, list),
    "RangeIndex": (lambda span, name: pd.RangeIndex.from_range(span, name=name[0]), range, list),
    "MultiIndex": (_multi_index, list, list, list),
    "Categorical": (_categorical, np.ndarray, list, bool),
    "strings": (pandas_strings.build, Budget, (bytes, bytearray, list), np.ndarray, bool),
    "masked": (_masked, np.ndarray, np.ndarray),
    "datetimes": (_datetimes, np.ndarray, ZONE, bool),
    "periods": (_periods, np.ndarray, pd.offsets.BaseOffset),
    "intervals": (_intervals, pd.Index, pd.Index, str),
    "sparse": (_sparse, np.ndarray, object, str),
    "arrow": (_arrow, object),
    "wrapped": (lambda values: _bare_series(values).array, np.ndarray),
    "dtype": (lambda array: array.dtype, _COLUMN),
    "NA": (lambda: pd.NA,),
    "NaT": (lambda: pd.NaT,),
    "Timestamp": (_timestamp, np.datetime64, ZONE, bool),
    "Timedelta": (pd.Timedelta, np.timedelta64),
    "Period": (
        lambda ordinal, frequency: pd.Period(ordinal=ordinal, freq=frequency),
        int,
        pd.offsets.BaseOffset,
    ),
    "Interval": (pd.Interval, _END, _END, str),
    "offset": (_offset, str, int, bool, dict),
}
