"""Arrow datasets, which may be larger than memory."""

import io
import pickle
import shutil
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from torch import nn
from torch.utils.data import DataLoader

import recordable
from tests.bigframes_layer import run_with_bigframes
from tests.cli.commands import cli
from tests.processes import run_code

pa = pytest.importorskip("pyarrow")

import pyarrow.compute as pc  # noqa: E402
import pyarrow.dataset as ds  # noqa: E402
import pyarrow.parquet as pq  # noqa: E402

from recordable.integrations.pyarrow import parts  # noqa: E402

pytestmark = [pytest.mark.usefixtures("in_an_empty_folder"), pytest.mark.filterwarnings("error::UserWarning")]

NAN = float("nan")
KEPT = {
    "nulls": pa.nulls(3),
    "a.b $": pa.array(["x", None, ""]),
    "unsigned": pa.array([2**64 - 1, 0, None], pa.uint64()),
    "floats": pa.array([NAN, -0.0, None]),
    "seconds": pa.array([1, 2, None], pa.timestamp("s", "Europe/Paris")),
    "times": pa.array([1, 2, None], pa.time32("s")),
    "date64": pa.array([86_400_000, 0, None], pa.date64()),
    "decimals": pa.array([Decimal("1.50"), None, 1]),
    "lists": pa.array([[NAN, None], None, []], pa.large_list(pa.float32())),
    "structs": pa.array([{"a": NAN, "b": "x"}, None, {"a": None, "b": None}]),
    "maps": pa.array([[("a", NAN)], None, []], pa.map_(pa.string(), pa.float64())),
    "ordered": pa.DictionaryArray.from_arrays(
        pa.array([2, 0, None], pa.int8()), ["z", "u", "a"], ordered=True
    ),
    "tensors": pa.FixedShapeTensorArray.from_numpy_ndarray(np.full((3, 2, 2), NAN)),
}
REFUSED = {
    "time of day": pa.array([0, 5], pa.date64()),
    "overflow": pa.array([2**62], pa.timestamp("s")),
    "numbered": pa.array([5, 3]).dictionary_encode(),
    "runs": pc.run_end_encode(pa.array([1, 1])),
    "intervals": pa.array([(1, 2, 3)], pa.month_day_nano_interval()),
    "no fields": pa.array([{}], pa.struct([])),
}


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(parts, "GROUP_BYTES", 1600)
    monkeypatch.setattr(parts, "GROUPS_PER_PART", 2)


def numbers(count=1000, start=0):
    return ds.dataset(pa.table({"n": np.arange(start, start + count)}))


def values(dataset):
    return dataset.to_table()["n"].to_pylist()


def copied(obj):
    return recordable.loads(recordable.dumps(obj))


def damage(file):
    data = bytearray(Path(file).read_bytes())
    data[100] ^= 1
    Path(file).write_bytes(data)


def test_the_rows_come_back_in_order_from_any_store_and_can_be_saved_there_again(place, small_parts):
    recordable.save({"data": numbers()}, place.url, storage_options=place.options)
    loaded = recordable.load(place.url, at="data", storage_options=place.options)
    assert isinstance(loaded, ds.Dataset) and len(loaded.files) == 3
    assert values(loaded) == list(range(1000))
    for _ in range(2):
        recordable.save({"data": loaded, "more": 1}, place.url, storage_options=place.options)
    assert values(loaded) == values(recordable.load(place.url, storage_options=place.options)["data"])
    assert values(loaded) == list(range(1000))


def test_types_come_back_exactly_and_count_as_equal():
    table = pa.table(KEPT, metadata={"source": b"\xff"})
    recordable.save(ds.dataset(table), "exp")
    loaded = recordable.load("exp").to_table()
    assert loaded.schema.equals(table.schema) and loaded.schema.metadata == table.schema.metadata
    assert repr(loaded.to_pylist()) == repr(table.to_pylist())
    assert loaded["ordered"].chunk(0).dictionary.to_pylist() == ["z", "u", "a"]
    assert recordable.restore(ds.dataset(table.to_batches(1)), "exp") == recordable.RestoreReport()


@pytest.mark.parametrize("name", [name for name in KEPT if name != "nulls"])
def test_other_values_of_any_type_are_reported(name):
    table = pa.table({name: KEPT[name]})
    other = table.take([1, 0, 2])
    if name == "tensors":
        other = pa.table({name: pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((3, 2, 2)))})
    recordable.save({"data": ds.dataset(table)}, "exp")
    with pytest.warns(UserWarning, match="not as they were saved: data"):
        recordable.restore({"data": ds.dataset(other)}, "exp")


@pytest.mark.parametrize(
    ("table", "words"),
    [
        *((pa.table({name: column}), f"its column '{name}'") for name, column in REFUSED.items()),
        (pa.table([[1], [2]], ["a", "a"]), "several columns named 'a'"),
        (pa.table({"a": [1]}).select([]), "no columns"),
        (pa.table([[1, None]], pa.schema([pa.field("a", pa.int64(), False)])), "has nulls"),
    ],
)
def test_what_parquet_would_change_is_refused_and_the_checkpoint_stays(table, words):
    recordable.save({"data": numbers(3)}, "exp")
    before = sorted(Path("exp").rglob("*"))
    with pytest.raises(recordable.UnsupportedError, match=f"Cannot store data: .*{words}"):
        recordable.save({"data": ds.dataset(table)}, "exp")
    assert sorted(Path("exp").rglob("*")) == before


@pytest.mark.parametrize("kind", ["parquet", "csv", "ipc"])
def test_partition_keys_filters_unions_and_empty_results_are_as_a_scan_gives_them(kind):
    table = pa.table({"n": range(12), "year": [2024, 2025] * 6, "shop": list("abc") * 4})
    ds.write_dataset(table, "in", format=kind, partitioning=["year", "shop"], partitioning_flavor="hive")
    whole = ds.dataset("in", format=kind, partitioning="hive")
    datasets = [
        whole,
        whole.filter(ds.field("n") > 2).filter(ds.field("year") == 2025),
        whole.filter(ds.field("n") < 0),
        ds.dataset(
            "in", pa.schema({"shop": pa.string(), "n": pa.float32(), "new": pa.int8()}), kind, None, "hive"
        ),
        ds.dataset([whole, ds.dataset(pa.table({"n": [99], "extra": ["x"]}))]),
        ds.dataset([]),
        copied(whole).filter(ds.field("n") > 9),
    ]
    tables = [each.to_table() for each in copied(datasets)]
    assert tables == [each.to_table() for each in datasets]
    assert [each.num_rows for each in tables] == [12, 5, 0, 12, 13, 0, 2]


def test_neither_saving_nor_comparing_holds_the_rows_in_memory():
    code = """
        import pyarrow as pa, pyarrow.dataset as ds, recordable
        from recordable.integrations.pyarrow import parts

        parts.GROUP_BYTES, parts.GROUPS_PER_PART = 1 << 20, 2
        dataset = ds.dataset("wide.parquet")
        recordable.save(dataset, "exp")
        assert not recordable.restore(dataset, "exp").different
        print(recordable.load("exp").count_rows(), pa.default_memory_pool().max_memory() >> 20)
    """
    data = pa.py_buffer(np.random.default_rng(0).bytes(128 << 20))
    images = pa.Array.from_buffers(pa.binary(64 << 10), 2048, [None, data])
    pq.write_table(pa.table({"image": images}), "wide.parquet", row_group_size=32, use_dictionary=False)
    count, mebibytes = map(int, run_code(code).split())
    assert count == 2048 and mebibytes < 64


def test_damage_is_found_by_load_and_afterwards_by_reading_and_by_saving_again(small_parts):
    recordable.save({"data": numbers()}, "exp")
    loaded = recordable.load("exp")["data"]
    damage(loaded.files[1])
    for keywords in ({}, {"at": "data"}, {"mmap": True}):
        with pytest.raises(recordable.CorruptError, match=r"000001-\w+\.parquet fails its checksum"):
            recordable.load("exp", **keywords)
    with pytest.raises(recordable.CorruptError):
        recordable.restore({"data": numbers()}, "exp", only=["data"])
    with pytest.raises(OSError, match="CRC"):
        loaded.to_table()
    with pytest.raises(recordable.CorruptError, match="has changed since"):
        recordable.save(loaded, "other")
    with pytest.raises(OSError, match="CRC"):
        recordable.save(loaded.filter(ds.field("n") > 0), "other")


def test_a_dataset_whose_checkpoint_got_other_rows_fails_to_read():
    recordable.save(numbers(), "exp")
    loaded = recordable.load("exp")
    recordable.save(loaded.filter(ds.field("n") < 3), "exp")
    assert values(recordable.load("exp")) == [0, 1, 2]
    with pytest.raises(FileNotFoundError):
        loaded.to_table()


@pytest.mark.parametrize("has_links", [True, False])
def test_a_dataset_outlives_its_step(has_links, monkeypatch):
    def refuse(*_):
        raise OSError("another file system")

    if not has_links:
        monkeypatch.setattr("os.link", refuse)
    with recordable.Run("run", keep_last=1, background=True) as run:
        run.save(1, {"data": numbers(10_000)})
        state = {"data": None}
        run.resume(state)
        run.save(2, state)
        run.save(3, {"data": numbers(start=5)})
    assert run.steps() == [3] and values(state["data"]) == list(range(10_000))


def test_an_asynchronous_save_has_read_its_source_when_it_returns_and_links_unchanged_parts():
    Path("in").mkdir()
    pq.write_table(numbers(10_000).to_table(), "in/a.parquet")
    state = {"data": ds.dataset("in")}
    with recordable.Run("run", background=True) as run:
        run.save(1, state)
        run.save(2, state)
        shutil.rmtree("in")
    first, second = sorted(Path("run").rglob("*.parquet"))
    assert first.samefile(second) and values(run.load()["data"]) == list(range(10_000))
    with pytest.warns(UserWarning, match="not as they were saved: data"):
        assert run.resume(state) == 2


@pytest.mark.parametrize("other", [numbers(start=1), numbers(999), numbers(1001), numbers(0)])
def test_restore_keeps_a_live_dataset_and_reports_other_rows(other, small_parts):
    def state(dataset):
        (model := nn.Linear(1, 1)).data = ds.dataset(dataset.to_table().to_batches(7), dataset.schema)
        return {"data": dataset, "model": model}

    recordable.save(state(numbers()), "exp")
    assert recordable.restore(state(numbers()), "exp") == recordable.RestoreReport()
    for attributes in (False, True):
        with pytest.warns(UserWarning, match="not as they were saved"):
            report = recordable.restore(target := state(other), "exp", attributes=attributes)
        assert target["data"] is other and sorted(report.different) == ["data", "model/data"]


def test_a_refused_attribute_of_a_module_is_a_gap():
    (model := nn.Linear(1, 1)).data = ds.dataset(pa.table({"a": REFUSED["runs"]}))
    with pytest.warns(UserWarning, match="Saved without data"):
        recordable.save(model, "exp")
    assert recordable.inspect("exp").gaps and not list(Path("exp").rglob("*.parquet"))


class Corpus(recordable.Recordable):
    def __init__(self, rows):
        self.rows = rows

    def save(self, folder):
        recordable.save(self.rows, Path(folder, "rows"))

    @classmethod
    def load(cls, folder):
        return cls(recordable.load(Path(folder, "rows")))


def test_a_class_may_save_one_itself():
    recordable.save(Corpus(numbers(3)), "exp")
    loaded = recordable.load("exp", trusted=[__name__])
    assert values(loaded.rows) == [0, 1, 2]
    recordable.save(Corpus(numbers(3, start=1)), "exp")
    with pytest.raises(FileNotFoundError):
        values(loaded.rows)


def test_a_dataset_outlives_its_stream_and_works_in_forked_workers(small_parts):
    recordable.dump(numbers(), file := io.BytesIO())
    with file:
        file.seek(0)
        loaded = recordable.loads(file)
    assert values(loaded) == list(range(1000))
    loader = DataLoader([loaded] * 2, None, num_workers=2, collate_fn=values, multiprocessing_context="fork")
    assert list(loader) == [list(range(1000))] * 2


def test_another_process_can_be_sent_one_and_exits_in_the_middle_of_a_scan(small_parts):
    recordable.save(numbers(), "exp")
    Path("sent").write_bytes(pickle.dumps(loaded := recordable.load("exp")))
    damage(loaded.files[2])
    code = """
        import pickle, pyarrow.dataset as ds
        dataset = pickle.load(open("sent", "rb"))
        try:
            dataset.to_table()
        except OSError as error:
            print("CRC" in str(error))
        batches = dataset.filter(ds.field("n") < 700).to_batches()
        print(next(batches)["n"][0])
    """
    assert run_code(code).split() == ["True", "0"]


def test_show_and_diff_name_rows_columns_and_parts(small_parts):
    recordable.save({"data": numbers()}, "a")
    recordable.save({"data": numbers(500)}, "b")
    shown = cli("show", "a").out
    assert "rows  1000" in shown and "{n: 'int64'}" in shown and "part 2" in shown
    differences = cli("diff", "a", "b", "--json", code=None).json["differences"]
    assert [(each["change"], each["path"][-1]) for each in differences] == [
        ("changed", "rows"),
        ("changed", "part 1"),
        ("removed", "part 2"),
    ]


def test_bigframes_frames_keep_their_promises_and_load_without_it():
    assert "kept" in run_with_bigframes("-m", "tests.integrations.bigframes_checks").stdout
    frame = recordable.load("sorted")["frame"].to_table().to_pandas()
    assert frame["big"].to_dict() == {"c": 2**62 + 1, "a": 3}
