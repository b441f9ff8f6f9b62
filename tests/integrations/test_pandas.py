"""pandas and Arrow."""

import json

import numpy as np
import pytest
from torch import nn

import recordable
from tests.processes import run_code

pd = pytest.importorskip("pandas")
pa = pytest.importorskip("pyarrow")

from tests.integrations import pandas_parts as parts  # noqa: E402
from tests.integrations.pandas_parts import assert_same  # noqa: E402

FRAMES, UNTOUCHED = parts.frames(), parts.frames()


def copied(obj):
    return recordable.loads(recordable.dumps(obj))


@pytest.mark.parametrize("name", FRAMES)
def test_a_frame_comes_back_exactly_and_is_not_changed_by_saving(name):
    assert_same(copied(FRAMES[name]), UNTOUCHED[name])
    assert_same(FRAMES[name], UNTOUCHED[name])


@pytest.mark.parametrize("name", parts.columns())
def test_every_kind_of_array_comes_back_alone_and_in_a_series(name):
    values = parts.columns()[name]
    series = parts.series_of(values)
    loaded_values, loaded_series = copied([values, series])
    assert type(loaded_values) is type(values)
    assert_same(parts.series_of(loaded_values), series)
    assert_same(loaded_series, series)


def test_indexes_offsets_and_scalars_come_back_alone():
    offsets = [getattr(pd.offsets, name) for name in pd.offsets.__all__ if name not in ("BaseOffset", "Tick")]
    values = [
        *parts.indexes().values(),
        *(offset(2) for offset in offsets),
        pd.DateOffset(months=2, day=3),
        pd.Timestamp("2024-10-27 00:30", tz="UTC").tz_convert("Europe/Paris") + pd.Timedelta("1h"),
        *(pd.Timedelta(3, "s").as_unit("s"), pd.NA, pd.NaT, pd.CategoricalDtype(), pd.Int8Dtype()),
    ]
    assert list(map(repr, copied(values))) == list(map(repr, values))


@pytest.mark.parametrize("name", parts.tables())
def test_an_arrow_table_comes_back_exactly(name):
    table = parts.tables()[name]
    loaded = copied(table)
    assert (type(loaded), loaded.num_rows) == (type(table), table.num_rows)
    assert loaded.equals(table, check_metadata=True)


def test_they_load_in_a_new_process_as_root_entry_and_attribute(gcs_place, tmp_path):
    module = nn.Linear(1, 1)
    module.frame, module.table = parts.frames()["every column"], parts.tables()["every column"]
    state = {"frames": parts.frames(), "tables": parts.tables(), "module": module}
    recordable.save(state, gcs_place.url, storage_options=gcs_place.options)
    recordable.save(module.frame, tmp_path / "frame")
    recordable.save(module.table, tmp_path / "table")
    code = """
        import json, sys, recordable
        frame, table = (recordable.load(f"{sys.argv[3]}/{name}") for name in ("frame", "table"))
        state = recordable.load(sys.argv[1], storage_options=json.loads(sys.argv[2]))
        from tests.integrations.pandas_parts import assert_same, frames, tables
        for name, original in frames().items():
            assert_same(state["frames"][name], original)
        for each in (frame, state["module"].frame):
            assert_same(each, frames()["every column"])
        assert state["tables"] == tables() and table == state["module"].table == tables()["every column"]
    """
    run_code(code, gcs_place.url, json.dumps(gcs_place.options), tmp_path)


def test_other_tools_read_the_parquet_file(tmp_path):
    frame = pd.DataFrame(
        {"n": [1, 2], "x": [0.5, None], "text": ["a", None], "kind": pd.Categorical(["u", "v"])},
        pd.MultiIndex.from_arrays([["a", "b"], pd.to_datetime(["2020", "2021"])], names=["key", None]),
    )
    table = pa.table({"a": [1, 2], "b": [[1.5], None]})
    recordable.save({"frame": frame, "table": table}, tmp_path)
    pd.testing.assert_frame_equal(pd.read_parquet(next(tmp_path.rglob("data.parquet"))), frame)
    assert pa.parquet.read_table(next(tmp_path.rglob("table.parquet"))).to_pydict() == table.to_pydict()


def test_common_columns_are_stored_in_the_parquet_file_alone(tmp_path):
    common = [
        "floats",
        "large",
        "str",
        "category",
        "int category",
        "zone Europe/Paris",
        "time in s",
        "period",
    ]
    common += ["object ints", "object text", "object lists", "object arrays", "object dates"]
    recordable.save(parts.frames()["every column"][common], tmp_path)
    record = json.loads(next(tmp_path.rglob("record.json")).read_text())
    assert [recipe.get("column") for recipe in record["value"]["data"]["columns"]] == common


def test_a_loaded_frame_can_be_edited():
    frame = copied(parts.frames()["every column"])
    for name in ("int8", "Int8", "category", "time in ns", "zone UTC", "period", "str"):
        frame.loc[0, name] = frame.loc[2, name]
        assert frame.loc[0, name] == frame.loc[2, name]
    assert frame.loc[2, "object arrays"].flags.writeable


@pytest.mark.parametrize("name", ["every column", "attrs", "subclass", "series", "rows: month ends"])
def test_restore_fills_the_callers_own_frame(name, tmp_path):
    saved = parts.frames()[name]
    live = type(saved)({"other": [0]})
    view = live.iloc[:]
    recordable.save(saved, tmp_path)
    recordable.restore(live, tmp_path)
    assert_same(live, saved)
    assert view.to_dict() == type(saved)({"other": [0]}).to_dict()


def test_a_run_resumes_a_frame_as_it_was_when_a_background_save_began(tmp_path):
    log = pd.DataFrame({"loss": [1.0], "z": [1j]})
    with recordable.Run(tmp_path, background=True) as run:
        run.save(1, {"log": log, "table": pa.table({"a": [1]})})
        log.iloc[0] = 0
    state = {"log": log, "table": pa.table({})}
    recordable.Run(tmp_path).resume(state)
    assert log.to_dict("list") == {"loss": [1.0], "z": [1j]}
    assert state["table"].to_pydict() == {"a": [1]}


@pytest.mark.parametrize("make", [pd.DataFrame, pa.table, pa.record_batch, lambda data: pa.array(data["a"])])
def test_restore_reports_a_modules_frame_only_if_it_differs(make, tmp_path):
    module = nn.Linear(1, 1)
    module.labels = make({"a": [1.0, np.nan]})
    recordable.save(module, tmp_path)
    assert recordable.restore(module, tmp_path).different == []
    for module.labels in (make({"a": [2.0, np.nan]}), make({"a": [1.0, 2.0]}), make({"a": [1.0]}), None):
        assert recordable.restore(module, tmp_path).different == ["labels"]


@pytest.mark.parametrize("name", parts.tables())
def test_a_modules_table_of_any_type_is_found_equal(name, tmp_path):
    module = nn.Linear(1, 1)
    module.table = parts.tables()[name]
    recordable.save(module, tmp_path)
    assert recordable.restore(module, tmp_path).different == []


def test_an_unstorable_cell_fails_the_save(tmp_path):
    with pytest.raises(recordable.UnsupportedError, match=r"frame/.*lambda"):
        recordable.save({"frame": pd.DataFrame({"f": [lambda: 0, np.nan]})}, tmp_path)
