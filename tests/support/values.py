"""Values that cross into a box and back, and a strict comparison. A box may import this file too."""

import collections
import datetime as dt
import uuid
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

PARIS = ZoneInfo("Europe/Paris")
INDIA = dt.timezone(dt.timedelta(hours=5, minutes=30), "IST")


def plain():
    return {
        "constants": [None, True, False],
        "ints": [0, -1, 2**63 - 1, -(2**63), 2**63, -(2**64), 7**20000],
        "floats": [0.0, -0.0, float("nan"), float("inf"), -float("inf"), 5e-324, complex(1, float("nan"))],
        "text": ["", "é😀\0\n", "\ud800", "x" * 100_000],
        "binary": [b"", b"\xff" * 20_000, bytearray(b"ab")],
        "containers": [[], (), {}, set(), frozenset({1, (2, "a")}), ([(1,)], {2}), range(9, -9, -2)],
        "keys": {1: "a", "1": "b", (1, None): "c", 2.5: "d", None: "e", dt.date(2020, 2, 29): "f", b"": "g"},
        "dicts": [collections.Counter("banana"), collections.OrderedDict(b=1, a=2)],
        "long_mixed": ["a", 1, 2.0, None, True, "", b"x", [1], Decimal("1.0"), dt.date.max] * 10,
        "long_with_nul": ["a\0b", ""] * 20,
        "long_with_big": [1, 2**70] * 20,
        "one_string": [""] + [None] * 40,
        "times": [
            *(dt.date.min, dt.datetime.max, dt.time(1, 2, 3, 4), dt.time(1, tzinfo=INDIA), dt.timedelta.min),
            dt.datetime(2024, 10, 27, 2, 30, tzinfo=PARIS, fold=1),
            dt.datetime(2024, 1, 1, tzinfo=dt.timezone.utc),  # noqa: UP017
            dt.datetime(2024, 1, 1, tzinfo=INDIA),
        ],
        "decimals": [Decimal(text) for text in ("1.10", "-0", "NaN", "Infinity", "1e-999", "9" * 60)],
        "uuid": uuid.UUID(int=7),
    }


def arrays():
    grid = np.arange(24).reshape(2, 3, 4)
    people = np.array([("é", 1, (2, 3)), ("bc", 4, (5, 6))], [("n", "U2"), ("a", "i1"), ("v", "f4", (2,))])
    return {
        "dtypes": [grid.astype(code) for code in [*"?bBhHiIlLefdgFD", ">i4", "U3", "S3"]],
        "layouts": [grid.T, grid[:, ::2, ::-1], np.broadcast_to(1.5, (3, 2)), np.array(5), np.empty((0, 3))],
        "datetimes": [np.array(["2020-01-01", "NaT"], f"M8[{unit}]") for unit in ("D", "ns", "15m")],
        "durations": np.array([1, "NaT"], "m8[h]"),
        "objects": np.array([[1, "a"], [None, Decimal(1)]], object),
        "ragged": np.array([[1], np.arange(2), ()], object),
        "structured": [people, people[0], np.zeros(2, np.dtype("i1,f8", align=True))],
        "records": pd.DataFrame({"a": [1, 2], "b": ["x", None]}, dtype=object).to_records(),
        "scalars": [np.float64(1), np.float32("nan"), np.uint64(2**64 - 1), np.bool_(1), np.complex64(1j)],
        "more_scalars": [
            np.str_("é"),
            np.str_(""),
            np.bytes_(b"a"),
            np.datetime64("2020"),
            np.timedelta64(1, "s"),
        ],
    }


def columns():
    days = pd.to_datetime(["2024-03-31 01:00", None, "2024-10-27 05:00"])
    return {
        **{kind: np.array([1, 0, 3], kind) for kind in ("bool", "int8", "uint64", "float32", "complex128")},
        **{kind: pd.array([1, None, 0], kind) for kind in ("Int8", "UInt64", "Float32", "boolean")},
        "nan and NA": pd.arrays.FloatingArray(np.array([np.nan, 0, 1]), np.array([False, True, False])),
        "text": pd.Series(["é", None, ""]).array,
        "string": pd.array(["a\0b", None, "😀"], "string"),
        "no strings": pd.array([None] * 3, "string"),
        "text as objects": np.array(["a", None, np.nan], object),
        "dates as objects": np.array([dt.datetime(2020, 1, day) for day in (1, 2, 3)], object),
        "mixed": np.array([Decimal("1.5"), {"a": [1]}, pd.NA], object),
        "category": pd.Categorical(["b", None, "a"], ["z", "b", "a"], ordered=True),
        "bins": pd.cut([1, 5, np.nan], [0, 2, 10]),
        "date category": pd.Categorical(days.tz_localize(PARIS)),
        **{f"datetime {unit}": days.as_unit(unit).array for unit in ("s", "ns")},
        **{f"in {zone}": days.tz_localize(zone).array for zone in (PARIS, INDIA, "UTC")},
        "timedelta": (days - days[0]).array,
        **{
            f"period {unit}": days.to_period(unit).array for unit in ("D", "M", "Q-MAR", "Y", "W-TUE", "2min")
        },
        "interval": pd.arrays.IntervalArray.from_tuples([(0, 1), None, (2, 3)], closed="both"),
        "time interval": pd.interval_range(pd.Timestamp("2020", tz=INDIA), periods=3).array,
        "sparse": pd.arrays.SparseArray([0, 0, 7]),
    }


def series_of(values, **more):
    return pd.Series(values, dtype=values.dtype, **more)


def frames():
    wide = pd.DataFrame({name: series_of(values) for name, values in columns().items()})
    levels = pd.MultiIndex.from_arrays([["a", "a", None], pd.date_range("2020", periods=3)], names=["k", 0])
    noted = pd.DataFrame({"a": [1.0]})
    noted.attrs = {"unit": "kg"}
    offsets = pd.offsets.MonthEnd(2), pd.offsets.BDay(), pd.offsets.Week(weekday=1), pd.offsets.Hour()
    offsets += pd.offsets.QuarterBegin(startingMonth=2), pd.offsets.YearEnd(), pd.offsets.SemiMonthEnd()
    return {
        "every_dtype": wide,
        "column_types": wide.dtypes,
        "no_rows": wide.iloc[:0],
        "sliced": wide.iloc[::-2],
        "series": [series_of(values, name=(name, 1)) for name, values in columns().items()],
        "indexes": [pd.Index(values, values.dtype, name=name) for name, values in columns().items()],
        "empty": [pd.DataFrame(), pd.DataFrame(index=[3, 4]), pd.Series([], dtype=object)],
        "labels": pd.DataFrame([[1, "a", 2.5, 3]] * 2, ["r", "r"], [0, "x", "x", (1, 2)]),
        "levels": pd.DataFrame(np.eye(3), levels, levels),
        "tuples": pd.Index([(1, 2), (3, 4)], tupleize_cols=False),
        "range": pd.Series([1, 2], pd.RangeIndex(10, 0, -5, name="n")),
        "frequencies": [pd.date_range("2024-03-01", periods=3, freq=each, tz=PARIS) for each in offsets],
        "steps": pd.timedelta_range(0, periods=3, freq="5min"),
        "noted": noted,
        "pandas_scalars": [
            *(pd.NA, pd.NaT, pd.Timedelta(1, "ns"), pd.Period("2020Q1"), pd.Interval(0.5, 1, "left")),
            *(
                pd.Timestamp("2024-10-27 01:30:00.000000001", tz="UTC").tz_convert(PARIS),
                pd.Timestamp("2020"),
            ),
        ],
        "nested": {"parts": [(noted, np.arange(2))], "unique": wide["category"].unique()},
    }


def everything():
    return plain() | arrays() | frames()


def assert_same(got, expected):
    """Compare values, types and dtypes, at every depth."""
    assert type(got) is type(expected), (type(got), type(expected))
    if isinstance(expected, pd.DataFrame):
        assert_same([got.index, got.columns, got.attrs], [expected.index, expected.columns, expected.attrs])
        assert_same(*([column.array for _, column in each.items()] for each in (got, expected)))
    elif isinstance(expected, pd.Series):
        assert_same(*([each.index, each.name, each.attrs, each.array] for each in (got, expected)))
    elif isinstance(expected, pd.Index):
        pd.testing.assert_index_equal(got, expected, exact=True)
        assert_same(list(got), list(expected))
        assert getattr(got, "freq", None) == getattr(expected, "freq", None)
    elif isinstance(expected, pd.api.extensions.ExtensionArray):
        assert got.dtype == expected.dtype, (got.dtype, expected.dtype)
        assert_same(list(got), list(expected))
    elif isinstance(expected, (np.ndarray, np.void)):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        if expected.dtype.names:
            assert_same(*([np.asarray(each[name]) for name in each.dtype.names] for each in (got, expected)))
        else:
            assert_same(list(got.flat), list(expected.flat))
    elif isinstance(expected, dict):
        assert_same(list(got.items()), list(expected.items()))
    elif isinstance(expected, (list, tuple)):
        assert len(got) == len(expected)
        for at, item in enumerate(expected):
            assert_same(got[at], item)
    elif isinstance(expected, (int, set, frozenset, pd.api.extensions.ExtensionDtype)):
        assert got == expected
    else:
        assert repr(got) == repr(expected), (got, expected)
