"""polars frames. The golden checkpoints have one that release 1.0 stored."""

import datetime as dt
from decimal import Decimal

import pytest
from torch import nn

import recordable

pl = pytest.importorskip("polars")

from polars.testing import assert_frame_equal  # noqa: E402

NAN = float("nan")


def every_column():
    columns = {
        "floats": [NAN, None],
        "category": pl.Series(["b", None], dtype=pl.Categorical),
        "enum": pl.Series(["b", None], dtype=pl.Enum(["z", "b"])),
        "huge": pl.Series([2**100, None], dtype=pl.Int128),
        "nulls": [None, None],
        "arrays": pl.Series([[NAN, 1], None], dtype=pl.Array(pl.Float32, 2)),
        "structs": [{"a": NAN}, None],
        "zoned": pl.Series([dt.datetime(2020, 1, 1), None]).dt.replace_time_zone("Asia/Tokyo"),
        "decimals": [Decimal("1.50"), None],
        "*": [[1], None],
    }
    return pl.DataFrame(columns)


@pytest.mark.parametrize("frame", [every_column(), every_column().clear(), pl.DataFrame()])
def test_a_frame_is_parquet_and_comes_back_exactly_with_default_trust(frame, tmp_path):
    recordable.save(frame, tmp_path)
    assert_frame_equal(recordable.load(tmp_path), frame, check_exact=True)
    assert_frame_equal(pl.read_parquet(next(tmp_path.rglob("data.parquet"))), frame, check_exact=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [pl.Int8, pl.Struct([])], ids=["parquet", "its own serialization"])
def test_restore_fills_an_entry_and_compares_an_attribute(dtype, tmp_path):
    def state(count):
        frames = [
            pl.DataFrame({"a": pl.Series([None] * count, dtype=dtype), "n": range(count)}) for _ in "ab"
        ]
        (model := nn.Linear(1, 1)).frame = frames[0]
        return {"frame": frames[1], "model": model}

    recordable.save(state(2), tmp_path)
    assert bool(list(tmp_path.rglob("*.parquet"))) == (dtype == pl.Int8)
    assert recordable.load(tmp_path, trusted=["polars"])["frame"].equals(state(2)["frame"])
    assert recordable.restore(state(2), tmp_path) == recordable.RestoreReport()
    held = (target := state(3))["frame"]
    with pytest.warns(UserWarning, match="not as they were saved: model/frame"):
        recordable.restore(target, tmp_path)
    assert target["frame"] is held and held.equals(state(2)["frame"])


def test_a_column_of_objects_is_refused():
    with pytest.raises(recordable.UnsupportedError, match="Cannot store frame"):
        recordable.dumps({"frame": pl.DataFrame({"a": pl.Series([object()], dtype=pl.Object)})})
