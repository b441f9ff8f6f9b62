"""Frames, series and tables that Parquet alone would change or refuse."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa


class Labelled(pd.DataFrame):
    _metadata = ["source"]  # noqa: RUF012

    @property
    def _constructor(self):
        return Labelled


def objects(*cells):
    return np.fromiter(cells, object)


def columns():
    """Three values of every kind."""
    days = pd.to_datetime(["2024-03-31 00:30", None, "1950-10-27 12:00"])
    numbers = ("bool", "int8", "uint32", "uint64", "float16", "float32", "longdouble", "complex64")
    return {
        **{name: np.array([0, 1, 2], name) for name in numbers},
        **{name: pd.array([1, None, 0], name) for name in ("Int8", "UInt64", "Float32", "boolean")},
        **{f"time in {unit}": days.as_unit(unit).array for unit in ("s", "ms", "us", "ns")},
        **{f"span in {unit}": np.array([1, "NaT", -3], f"m8[{unit}]") for unit in ("s", "ns")},
        **{
            f"zone {zone}": days.as_unit("s").tz_localize(zone).array
            for zone in ("UTC", "+05:30", "Europe/Paris")
        },
        "dateutil zone": days.tz_localize("dateutil/Asia/Tokyo").array,
        "far time": np.array([2**60, 0, 1], "M8[s]"),
        "floats": np.array([np.nan, -0.0, np.inf]),
        "large": pd.array([2**62 + 1, None, 0], "Int64"),
        "nan and NA": pd.arrays.FloatingArray(np.array([np.nan, 1, 2]), np.array([False, True, False])),
        "str": pd.array(["a", None, "é"], "str"),
        "python string": pd.array(["a", None, ""], "string[python]"),
        "arrow string": pd.array(["a", None, ""], "string[pyarrow]"),
        "surrogate": pd.array(["\ud800", None, ""], "string[python]"),
        "arrow list": pd.array([[1], None, []], pd.ArrowDtype(pa.list_(pa.int8()))),
        "arrow seconds": pd.array([1, None, 2], pd.ArrowDtype(pa.timestamp("s"))),
        "category": pd.Categorical(["b", None, "a"], ["c", "b", "a"], ordered=True),
        "int category": pd.Categorical([3, None, 1], [3, 2, 1]),
        "mixed category": pd.Categorical([1, "a", None]),
        "no category": pd.Categorical([None] * 3),
        "bins": pd.cut([1, 5, 9], [0, 4, 8]),
        "period": pd.array(["2020Q1", None, "1999Q4"], "period[Q-NOV]"),
        "interval": pd.arrays.IntervalArray.from_tuples([(0, 1), None, (2, 5)], closed="left"),
        "sparse": pd.arrays.SparseArray([np.nan, 2, np.nan]),
        "sparse blocks": pd.arrays.SparseArray([7, 7, 1], fill_value=7, kind="block"),
        "object ints": objects(1, None, 3),
        "object huge": objects(1, 2**80, 3),
        "object numbers": objects(1, 2.0, True),
        "object ints and floats": objects(1, 2.5, 3),
        "object text": objects("a", np.nan, "b"),
        "object text and bytes": objects("a", b"b", "c"),
        "object missing": objects(None, pd.NA, pd.NaT),
        "object lists": objects([1, 2], [], None),
        "object tuples": objects((1, 2), (3,), ()),
        "object sets": objects({1}, {2}, set()),
        "object dicts": objects({"a": 1}, {"b": "x"}, {}),
        "object like dicts": objects({"a": 1, "b": 2}, {"b": 3, "a": 4}, None),
        "object arrays": objects(np.ones(2, "f4"), None, np.zeros(3, "f4")),
        "object matrices": objects(np.eye(2), np.eye(3), np.eye(1)),
        "object decimals": objects(Decimal("1.0"), Decimal("2.50"), None),
        "object dates": objects(dt.date(2020, 1, 1), None, dt.date(1, 1, 1)),
        "object stamps": objects(pd.Timestamp(1), pd.Timestamp("2020-01-01", tz="Asia/Tokyo"), None),
        "object scalars": objects(np.float32(1), pd.Period("2020-01"), pd.Interval(0, 1)),
    }


def indexes():
    pairs = pd.MultiIndex.from_product([["a", "b"], [2, 1]], names=["k", None])
    holidays = pd.offsets.CustomBusinessDay(holidays=["2024-01-02"])
    return {
        "range": pd.RangeIndex(9, 0, -3, name="r"),
        "repeated": pd.Index(["a", "a", "b"], name=0),
        "mixed": pd.Index([1, "1", None]),
        "flags": pd.Index([True, False, True]),
        "tuples": pd.Index(objects((1, 2), (3,), ()), tupleize_cols=False),
        "unused levels": pairs[:3],
        "missing in a level": pd.MultiIndex.from_arrays([[1, None, 2], pd.Categorical(["x", "y", "x"])]),
        "one level": pd.MultiIndex.from_arrays([[1, 2, 3]]),
        "month ends": pd.date_range("2024-01-31", periods=3, freq="ME", tz="America/New_York", unit="s"),
        "holidays": pd.date_range("2024-01-01", periods=3, freq=holidays),
        "backwards": pd.date_range("2024-01-01", periods=3, freq="W-TUE")[::-1],
        "spans": pd.timedelta_range("1h", periods=3, freq="90min"),
        "periods": pd.period_range("2020", periods=3, freq="Y"),
        "intervals": pd.interval_range(0, 3),
        "categories": pd.CategoricalIndex(["b", "a", "b"], ["b", "a", "z"], name="value"),
    }


def series_of(values, **keywords):
    return pd.Series(values, dtype=values.dtype, **keywords)


def frames():
    wide = pd.DataFrame({name: series_of(values) for name, values in columns().items()})
    noted = pd.DataFrame({"a": [1]}).set_flags(allows_duplicate_labels=False)
    noted.attrs = {"unit": ("m", 2), 3: pd.Timestamp("2020")}
    labelled = Labelled({"a": [1, 2]})
    labelled.source = "survey"
    return {
        "every column": wide,
        "no rows": wide.iloc[:0],
        "no columns": pd.DataFrame(index=["a", "b"]),
        "nothing": pd.DataFrame(),
        "strided": pd.DataFrame(np.arange(24.0).reshape(6, 4)).iloc[::2, ::-1],
        "attrs": noted,
        "subclass": labelled,
        "series": pd.Series([1.5, None], index=["a", "b"], name=("x", 1)),
        "unnamed series": pd.Series([[1], "a"]),
        **{f"rows: {name}": pd.DataFrame({"value": [1, 2, 3]}, index) for name, index in indexes().items()},
        **{
            f"labels: {name}": pd.DataFrame([[1, "a", 2.5]], columns=index)
            for name, index in indexes().items()
        },
    }


def tables():
    union = pa.UnionArray.from_sparse(pa.array([0, 1], pa.int8()), [pa.array([1, 2]), pa.array(["a", "b"])])
    kinds = {
        "ints": pa.chunked_array([[1], [None]], pa.uint32()),
        "seconds": pa.array([1, None], pa.timestamp("s", "Asia/Tokyo")),
        "date64": pa.array([0, 86_400_000], pa.date64()),
        "dictionary": pa.DictionaryArray.from_arrays(pa.array([2, None], pa.int8()), pa.array([7, 8, 9])),
        "lists": pa.array([[1.5], None], pa.large_list(pa.float32())),
        "map": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8())),
        "empty struct": pa.array([{}, None], pa.struct([])),
        "interval": pa.array([(1, 2, 3), None], pa.month_day_nano_interval()),
        "nulls": pa.nulls(2),
        "union": union,
    }
    table = pa.table(kinds, metadata={"source": b"\xff"})
    field = pa.field("a", pa.int8(), nullable=False, metadata={"unit": "m"})
    return {
        "every column": table,
        "no rows": table.slice(0, 0),
        "no columns": table.select([]),
        "repeated names": pa.table([[1], [2]], schema=pa.schema([field, field])),
        "batch": pa.record_batch({"a": [1, 2], "b": union}),
    }


def assert_same(loaded, original):
    """Stricter than pandas's own check, which takes 1 for 1.0 and None for nan in an object column."""
    assert type(loaded) is type(original)
    strictly = {"check_exact": True, "check_index_type": True}
    if isinstance(original, pd.Series):
        pd.testing.assert_series_equal(loaded, original, **strictly)
    else:
        pd.testing.assert_frame_equal(loaded, original, check_column_type=True, **strictly)
    assert repr(loaded.to_numpy(object).tolist()) == repr(original.to_numpy(object).tolist())
    assert repr(loaded.axes) == repr(original.axes)
    assert loaded.attrs == original.attrs
    assert getattr(loaded, "source", None) == getattr(original, "source", None)
