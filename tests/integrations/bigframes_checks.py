"""A program that checks BigFrames frames in the current folder. They run on polars, not on BigQuery."""

import functools
import warnings
from decimal import Decimal
from unittest import mock

import bigframes
import geopandas
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import shapely
from bigframes.dataframe import DataFrame
from bigframes.testing.polars_session import TestSession
from torch import nn

import recordable

SESSION = TestSession()
TYPED = pa.table(
    {
        "lists": [[1.5], [], [2.0]],
        "structs": [{"a": 1}, None, {"a": None}],
        "decimals": pa.array([Decimal("1.5"), None, 2], pa.decimal128(38, 9)),
        "instants": pa.array([1, None, 2], pa.timestamp("us", "UTC")),
        "bytes": [b"a", None, b""],
    }
)


def people():
    floats = pd.arrays.FloatingArray(np.array([np.nan, 0, 1]), np.array([False, True, False]))
    big = pd.array([3, None, 2**62 + 1], "Int64")
    return SESSION.read_pandas(pd.DataFrame({"name": ["a", "b", "c"], "big": big, "float": floats}))


def stored(frame):
    return recordable.loads(recordable.dumps(frame)).to_table()


def check_values():
    assert str(stored(people()).to_pydict()) == str(
        {
            "name": ["a", "b", "c"],
            "big": [3, None, 2**62 + 1],
            "float": [np.nan, None, 1.0],
            "__index_level_0__": [0, 1, 2],
        }
    )
    table = stored(SESSION.read_pandas(TYPED.to_pandas(types_mapper=pd.ArrowDtype)))
    assert table.select(TYPED.column_names).to_pydict() == TYPED.to_pydict()
    assert list(table.to_pandas()) == TYPED.column_names
    points = [None, shapely.Point(0.1, 1 / 3)]
    table = stored(SESSION.read_pandas(pd.DataFrame({"place": geopandas.GeoSeries(points)})))
    assert list(geopandas.GeoSeries.from_wkb(table["place"].to_pylist())) == points


def check_indexes_and_labels():
    frame = people().drop(columns="float").assign(rank=1)
    levels = pd.MultiIndex.from_tuples([("a", "x"), ("a", "y")])
    for each in (
        frame.sort_values("name", ascending=False),
        frame.set_index("name", drop=False),
        frame.set_index(["name", "rank"]),
        frame[frame["rank"] < 0],
        frame[[]],
        SESSION.read_pandas(pd.DataFrame([[1, 2]])),
        SESSION.read_pandas(pd.DataFrame([[1, 2]], columns=levels)),
    ):
        loaded, expected = stored(each).to_pandas(), each.to_pandas()
        assert (list(loaded.index), loaded.index.names) == (list(expected.index), expected.index.names)
        assert loaded.to_dict("list") == expected.to_dict("list")
    unindexed = DataFrame(frame._block.reset_index(replacement=bigframes.enums.DefaultIndexKind.NULL))
    assert stored(unindexed).column_names == ["name", "big", "rank"]
    numbered = SESSION.read_pandas(pd.DataFrame([[1, 2]])).set_index(0)
    for each in (frame[["big", "big"]], frame.rename(columns={"big": 1}), numbered):
        with pytest.raises(recordable.UnsupportedError, match="rename them"):
            recordable.dumps(each)


def check_restore():
    def state(frame):
        (model := nn.Linear(1, 1)).frame = frame.copy()
        return {"frame": frame, "model": model}

    frame = people().set_index("name").dropna(subset=["big"]).sort_values("big", ascending=False)
    recordable.save(state(frame), "sorted")
    assert recordable.restore(state(frame), "sorted") == recordable.RestoreReport()
    with pytest.warns(UserWarning, match="not as they were saved"):
        report = recordable.restore(target := state(other := frame.sort_index()), "sorted")
    assert target["frame"] is other and sorted(report.different) == ["frame", "model/frame"]


if __name__ == "__main__":
    warnings.filterwarnings("error", module="recordable")
    # BigQuery sends many pages, and this session only one.
    row_by_row = functools.partialmethod(DataFrame.to_pandas_batches, page_size=1)
    with mock.patch.object(DataFrame, "to_pandas_batches", row_by_row):
        check_values()
        check_indexes_and_labels()
    check_restore()
    print("kept")
