"""The format in which variables cross: round trips, and bytes that a hostile box could send."""

import datetime as dt
import subprocess
import sys
from decimal import Decimal

import dateutil.tz
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

from sandlot.keeper.kernel import values as codec
from sandlot.keeper.kernel.value_format import MAX_DEPTH, Budget, CannotCross, Stream
from support import values
from support.paths import ROOT
from support.value_bytes import dump, record
from support.values import PARIS, assert_same


def load(data, budget=1 << 30):
    return codec.load(Stream([data]), Budget(budget), "Install {0}")


def refusal(value):
    with pytest.raises(CannotCross) as raised:
        dump(value)
    return raised.value.describe("v")


TEXT = st.text(st.characters(exclude_categories=()), max_size=5)
ZONES = (
    st.none()
    | st.timezones()
    | st.builds(dt.timezone, st.timedeltas(*[dt.timedelta(hours=h) for h in (-23, 23)]))
)
KEYS = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.integers(-(2**200), 2**200), TEXT, st.binary(max_size=5)),
    *(st.floats(allow_nan=False), st.decimals(allow_nan=False), st.dates(), st.timedeltas()),
)
SCALARS = st.one_of(
    KEYS, st.floats(), st.complex_numbers(), st.datetimes(timezones=ZONES), st.times(timezones=ZONES)
)
ARRAYS = numpy_st.arrays(
    numpy_st.scalar_dtypes() | numpy_st.unicode_string_dtypes() | numpy_st.array_dtypes(),
    numpy_st.array_shapes(min_dims=0, min_side=0, max_side=3),
)
COLUMNS = list(values.columns().values())


@st.composite
def frames(draw):
    rows = draw(st.integers(0, 40))

    def column():
        if draw(st.booleans()):
            picked = draw(st.lists(st.integers(0, 2), min_size=rows, max_size=rows))
            return draw(st.sampled_from(COLUMNS))[np.array(picked, int)]
        return np.fromiter(draw(st.lists(KEYS, min_size=rows, max_size=rows)), object, rows)

    labels = draw(st.lists(KEYS, max_size=4))
    frame = pd.DataFrame({at: values.series_of(column()) for at in range(len(labels))}, pd.RangeIndex(rows))
    index = column()
    frame.index, frame.columns = pd.Index(index, index.dtype, name=draw(KEYS)), pd.Index(labels, object)
    return frame


def containers(inner):
    lists = st.lists(inner, max_size=4)
    return lists | lists.map(tuple) | st.dictionaries(KEYS | st.tuples(KEYS, KEYS), inner, max_size=4)


LEAVES = SCALARS | ARRAYS | frames() | st.sets(KEYS) | st.lists(SCALARS, min_size=32, max_size=40)


class TestRoundTrips:
    @pytest.mark.slow
    @settings(max_examples=300)
    @given(st.recursive(LEAVES, containers, max_leaves=5))
    def test_any_value_keeps_its_types(self, value):
        assert_same(load(dump(value)), value)

    def test_the_samples_do_with_pyarrow_on_both_sides(self):
        assert_same(load(dump(values.everything())), values.everything())

    @pytest.mark.parametrize(
        ("kind", "item"),
        [
            *[(pa.int64(), 2**62 + 1), (pa.float32(), 1.5), (pa.bool_(), True), (pa.string(), "é")],
            *[(pa.binary(), b"\0"), (pa.date32(), 5), (pa.timestamp("ns", "Europe/Paris"), 1)],
            *[
                (pa.duration("s"), 1),
                (pa.time64("us"), 1),
                (pa.decimal128(5, 2), Decimal("1.50")),
                (pa.null(), None),
            ],
        ],
    )
    def test_columns_with_arrow_dtypes(self, kind, item):
        series = pd.Series(pd.arrays.ArrowExtensionArray(pa.chunked_array([[item], [None, item]], kind)))
        assert_same(load(dump([series, series[:0]])), [series, series[:0]])

    def test_strings_that_arrow_stores_differently(self):
        series = pd.concat([pd.Series(["a", None, "bc"])[1:], pd.Series(["", "é"])])
        assert_same(load(dump(series)), series)
        half = pd.array(["\ud800", None], pd.StringDtype("python"))
        assert_same(load(dump(half)), half)

    def test_numpys_own_strings(self):
        array = np.array([["a", None]], np.dtypes.StringDType(na_object=None))
        assert_same(load(dump(array)), array)

    def test_dateutils_zones_become_the_standard_librarys(self):
        late = dt.datetime(2024, 10, 27, 2, 30, fold=1)
        assert_same(
            load(dump(late.replace(tzinfo=dateutil.tz.gettz("Europe/Paris")))), late.replace(tzinfo=PARIS)
        )
        assert_same(load(dump(late.replace(tzinfo=dateutil.tz.UTC))), late.replace(tzinfo=dt.UTC))

    def test_the_deepest_value_that_can_be_written_can_be_read(self):
        value = None
        for _ in range(MAX_DEPTH):
            value = {0: value}
        assert load(dump(value)) == value
        assert "nested more than 100 deep" in refusal([value])


def test_what_a_slice_leaves_out_does_not_cross():
    people = pd.DataFrame(
        {"name": ["Public", "Secret"], "n": [1, 2], "age": pd.array([3, 0x5EC5EC], "Int64")}
    )
    people.loc[1, "age"] = None
    record = np.array([(b"Public", b"Secret", b"")], "S6,S6,S6")[["f0", "f2"]]
    data = dump([people.set_index(["name", "n"])[:1], people[:1], people.age, record])
    assert (b"Public" in data, b"Secret" in data, b"\xec\xc5\x5e" in data) == (True, False, False)


@pytest.mark.parametrize(
    ("value", "said"),
    [
        ({"a": [1] * 40 + [(0, len)]}, "`v['a'][40][1]` has the type builtin_function_or_method"),
        ({len: 1}, "`v.keys()[0]` has the type"),
        (np.array([[1, len]]), "`v[0, 1]` has the type"),
        (np.ma.array([1]), "it has the type numpy.ma.MaskedArray, which can't cross. Convert it"),
        (pd.Series([1], [len]), "`v.index.values[0]` has the type"),
        (
            pd.DataFrame({"a": pd.array([[1]], pd.ArrowDtype(pa.list_(pa.int8())))}),
            "`v['a'].values` has the Arrow",
        ),
        (pd.Series([1]).groupby([1]), "it has the type pandas."),
        (dt.datetime(2020, 1, 1, tzinfo=dateutil.tz.tzstr("EST5EDT")), "it has a time zone with no name"),
        (pd.Series(np.array([b"a"])), "`v.values` has the dtype"),
        (pd.RangeIndex(10**12), "it is too large"),
    ],
)
def test_a_refusal_names_the_part(value, said):
    assert said in refusal(value)


def test_a_list_that_contains_itself_is_refused_in_a_short_message():
    value = []
    value.append(value)
    assert "contains itself" in refusal(value)
    assert len(refusal(value)) < 300


def array(shape, dtype, data=b""):
    return record("numpy.array", shape, dtype, "C", bytearray(data))


ONE, NO = np.array([0]), np.array([False])
INDEX = pd.Index([1])
HOSTILE = {
    "a pickle": (b"\x80\x04cos\nsystem\n.", "unknown tag"),
    "a module": (record("os.system", "true"), "unknown kind"),
    "a module of the kernel": (record("pandas_strings.build"), "unknown kind"),
    "a function of a library": (record("pandas.read_pickle", "x"), "unknown kind"),
    "pointers": (array([1], "|O8", b"A" * 8), "can't be made from bytes"),
    "pointers in a record": (array([1], "<i4,O", b"A" * 12), "can't be made from bytes"),
    "pointers to strings": (array([1], "|T16", b"A" * 16), "can't be made from bytes"),
    "a unit of zero": (array([1], "<M8[0s]", b"A" * 8), "can't be made from bytes"),
    "items of no size": (array([10**12], "|V0"), "can't be made from bytes"),
    "a shape past its bytes": (array([10**6], "<f8", b"A" * 8), "does not fit"),
    "a negative shape": (array([-1, -1], "<f8", b"A" * 8), "not a shape"),
    "a shape that overflows": (array([2**32, 2**32], "<f8"), "does not fit"),
    "endless empty rows": (array([10**15, 0], "<f8"), "too large"),
    "endless empty records": (record("numpy.records", [10**15], [], [], False, False), "too large"),
    "characters past Unicode": (array([1], "<U1", b"\xff" * 4), "not Unicode"),
    "a range for items": (record("numpy.objects", [10**15], range(10**15)), "wrong type"),
    "a range for a column": (record("pandas.Series", [range(10**15)], [INDEX, None, {}]), "not an array"),
    "an endless index": (record("pandas.RangeIndex", range(10**15), [None]), "too large"),
    "a short column": (record("pandas.DataFrame", [ONE], [pd.RangeIndex(9), INDEX, {}]), "lengths differ"),
    "too few labels": (record("pandas.DataFrame", [ONE, ONE], [INDEX, INDEX, {}]), "Length mismatch"),
    "a code past its level": (record("pandas.MultiIndex", [INDEX], [ONE + 256], [None]), "out of range"),
    "a code past its categories": (record("pandas.Categorical", ONE + 256, [INDEX], False), "codes need"),
    "a short mask": (record("pandas.masked", np.arange(9), NO), "another length"),
    "more strings than rows": (record("pandas.strings", b"a\0b", NO, False), "another length"),
    "strings that are not UTF-8": (record("pandas.strings", b"\xff", NO, False), "UnicodeDecodeError"),
    "a class for a frequency": (record("pandas.offset", "__class__", 1, False, {}), "unknown frequency"),
    "an extension of Arrow": (record("pyarrow.objects", [], "arrow.py_extension_type"), "unknown Arrow type"),
    "a path for a zone": (record("plain.ZoneInfo", "../../../etc/passwd"), "not a time zone"),
    "a path for Arrow's zone": (
        record("pyarrow.numbers", ONE, NO, "timestamp[s]", "dateutil//a"),
        "not a time",
    ),
    "a long list with no items": (b"l\xff\xff\xff\xff", "ends early"),
    "long bytes with none": (b"B\xff\xff\xff\x3f", "ends early"),
    "deep lists": (b"l\1\0\0\0" * 100_000, "nested too deeply"),
    "deep records": (b"r\1\x0bplain.tuple" * 100_000, "nested too deeply"),
    "more strings than items": (b"g\1\0\0\0\1\2\0\0\0\0\0\0\0\0\0", "bad counts"),
    "bytes after the end": (b"NN", "follow its end"),
}


class TestHostileBytes:
    @pytest.mark.parametrize("name", HOSTILE)
    def test_they_are_refused(self, name):
        data, said = HOSTILE[name]
        with pytest.raises(CannotCross, match=said):
            load(data)

    @pytest.mark.parametrize(
        "value", [[None] * 20_000, [set()] * 4000, [np.zeros(0)] * 2800, pd.array([""] * 20_000, "string")]
    )
    def test_small_bytes_pay_for_the_objects_that_they_make(self, value):
        data = dump(value)
        assert len(data) < 150_000
        with pytest.raises(CannotCross, match="too large"):
            load(data, budget=1_000_000)

    def test_a_bool_is_zero_or_one(self):
        assert load(array([2], "|b1", b"\0\x7f")).tobytes() == b"\0\1"

    @pytest.mark.slow
    def test_changed_bytes_and_swapped_fields_give_a_value_or_a_refusal(self):
        done = subprocess.run(
            [sys.executable, "-m", "support.value_mutations", "0", "4000"],
            cwd=ROOT / "tests",
            capture_output=True,
            check=False,
        )
        assert (done.returncode, done.stderr) == (0, b"")
        loaded, refused = map(int, done.stdout.split())
        assert min(loaded, refused) > 200
