import textwrap
import threading

import numpy as np
import pytest
import torch

import recordable
from tests.codecs.likeness import NOTHING_TO_REPORT, assert_same, copy_of, restored

DTYPES = [
    *(np.dtype(code) for code in "?bBhHiIlLefdgFDG"),
    *map(np.dtype, (">i4", ">f8", "S3", "U3", ">U2", "V4", "M8[ns]", "m8[2D]", "O", "i2,>f4", "O,i1")),
    *([np.dtype("T")] if hasattr(np.dtypes, "StringDType") else []),
    np.dtype([("a", "u1"), ("b", "f8", (2,)), ("c", [("d", "i2")])], align=True),
    np.dtype([(("title", "a"), "i4")]),
]
LAYOUTS = {
    "c": lambda a: a,
    "fortran": np.asfortranarray,
    "permuted": lambda a: a.transpose(1, 2, 0),
    "reversed": lambda a: a[::-1, :, ::-2],
    "broadcast": lambda a: np.broadcast_to(a[:1], a.shape),
    "empty": lambda a: a[:, :0],
    "no dimensions": lambda a: a[1, 1, 1, ...],
}


def numbers(dtype):
    return np.arange(24, dtype="i4").reshape(2, 3, 4).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_arrays_scalars_and_dtypes_come_back_in_every_layout(dtype, tmp_path):
    saved = {name: arrange(numbers(dtype)) for name, arrange in LAYOUTS.items()} | {"dtype": dtype}
    if not dtype.hasobject:
        saved["scalar"] = numbers(dtype)[1, 1, 1]
    live = {name: np.zeros(saved[name].shape, dtype) for name in LAYOUTS}
    restored(dict(live), saved, tmp_path, strict=False)
    for loaded in (recordable.load(tmp_path), recordable.load(tmp_path, mmap=True)):
        assert_same(saved, loaded)
    assert all(np.array_equal(live[name], saved[name]) for name in LAYOUTS)


def test_a_large_strided_array_is_written_in_pieces_without_being_scrambled():
    array = np.random.default_rng(0).random((1001, 1703)).T[:, 1:]
    assert np.array_equal(copy_of(array), array)


def test_an_array_that_warns_when_it_is_written_to_is_stored():
    (broadcast, _) = np.broadcast_arrays(0.5, np.ones(1))
    assert recordable.loads(recordable.dumps(broadcast)).tolist() == [0.5]


def test_loaded_arrays_are_writable_and_aligned():
    for array in copy_of([np.ones(3, "u1"), np.ones(3), np.ones((2, 3)).T, np.ones(2, "G")]):
        assert array.flags.writeable and array.flags.aligned


def test_views_of_one_array_and_a_tensor_over_it_still_share_memory():
    base = np.arange(12.0).reshape(3, 4)
    loaded, column, flipped, tensor = copy_of([base, base[:, 1], base[::-1], torch.from_numpy(base[1:])])
    loaded += 100
    assert np.array_equal(column, base[:, 1] + 100) and np.array_equal(flipped, base[::-1] + 100)
    assert np.array_equal(tensor.numpy(), base[1:] + 100)


def test_a_masked_array_keeps_its_mask_after_load_and_after_restore(tmp_path):
    saved, live = np.ma.array([1, 2, 3], mask=[0, 1, 0], fill_value=7), np.ma.array([0, 0, 0])
    restored({"array": live}, {"array": saved}, tmp_path)
    for array in (live, recordable.load(tmp_path)["array"]):
        assert array.filled().tolist() == [1, 7, 3] and array.data.tolist() == [1, 2, 3]


def test_an_object_array_keeps_the_identity_of_its_items():
    array = np.empty(3, object)
    array[0], array[2] = [1], array
    array[1] = array[0]
    loaded = copy_of(array)
    assert loaded[0] is loaded[1] and loaded[2] is loaded


@pytest.mark.parametrize("bits", ["MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"])
@pytest.mark.parametrize("kind", [np.random.Generator, np.random.RandomState])
def test_a_generator_continues_after_load_with_default_settings_and_after_restore(kind, bits, tmp_path):
    saved, live = (kind(getattr(np.random, bits)(seed)) for seed in (1, 2))
    saved.standard_normal(3)
    restored({"generator": live}, {"generator": saved}, tmp_path)
    draws = [
        each.standard_normal(5).tolist() for each in (saved, live, recordable.load(tmp_path, at="generator"))
    ]
    assert draws[0] == draws[1] == draws[2]


def test_a_loaded_generator_spawns_the_same_children():
    saved = np.random.default_rng(1)
    saved.spawn(2)
    assert copy_of(saved).spawn(1)[0].random() == saved.spawn(1)[0].random()


def test_a_generator_of_another_algorithm_is_a_mismatch(tmp_path):
    with pytest.raises(recordable.MismatchError, match=r"PCG64.*Philox"):
        restored(np.random.Generator(np.random.Philox(0)), np.random.default_rng(0), tmp_path)


@pytest.mark.parametrize(("stored", "live"), [("f8", "i8"), ("i8", "i1"), ("U9", "U2"), ("c8", "f8")])
def test_a_cast_that_would_change_values_is_a_mismatch(stored, live, tmp_path):
    with pytest.raises(recordable.MismatchError, match="stored as"):
        restored(np.zeros(2, live), np.ones(2, stored), tmp_path)


def test_an_array_of_another_precision_is_filled_and_reported(tmp_path):
    live = np.zeros(2, "f4")
    assert restored({"a": live}, {"a": np.ones(2)}, tmp_path).different == ["a"]
    assert live.tolist() == [1, 1]


def test_numpys_functions_are_stored_by_name():
    assert recordable.loads(recordable.dumps([np.tanh, np.mean])) == [
        np.tanh,
        np.mean,
    ]
    with pytest.raises(recordable.UnsupportedError, match="cannot be imported"):
        recordable.dumps([np.frompyfunc(abs, 1, 1)])


ENUM = np.dtype("i1", metadata={"enum": {"cat": 0, "dog": np.int8(1)}})
TEXT = np.dtype("O", metadata={"vlen": str})
ANNOTATED = {
    "an enum": ENUM,
    "strings": TEXT,
    "ragged rows": np.dtype("O", metadata={"vlen": np.dtype(ENUM), "of": np.float32}),
    "bytes": np.dtype("S3", metadata={"h5py_encoding": "utf-8"}),
    "dates": np.dtype("M8[s]", metadata={"zone": "UTC"}),
    "fields": np.dtype([("a", "f8"), ("b", [("c", ENUM, (2,))])], align=True, metadata={"version": 2}),
    "fields with objects": np.dtype([("a", ENUM), ("b", TEXT)]),
}


def annotations(dtype):
    parts = [dtype.base] if dtype.subdtype else [dtype[name] for name in dtype.names or ()]
    return repr([dtype, dtype.metadata and dict(dtype.metadata), *map(annotations, parts)])


@pytest.mark.parametrize("name", ANNOTATED)
def test_a_dtype_keeps_its_metadata(name, tmp_path):
    array = np.zeros((2, 3), dtype := ANNOTATED[name])
    recordable.save([dtype, array, array.T, np.ma.array(array)], tmp_path)
    for options in ({}, {"mmap": True}):
        bare, *arrays = recordable.load(tmp_path, **options)
        assert {*map(annotations, (bare, *(each.dtype for each in arrays)))} == {annotations(dtype)}
        assert np.shares_memory(*arrays[:2]) or dtype.hasobject
    assert recordable.load(tmp_path, plain=True)[1].dtype == dtype
    live = [dtype, np.ones((2, 3), dtype), np.ones((3, 2), dtype), np.ma.array(np.ones((2, 3), dtype))]
    assert recordable.restore(list(live), tmp_path) == NOTHING_TO_REPORT
    assert np.array_equal(live[1], array)


def test_so_does_a_row_and_one_of_a_record_array_stays_a_record():
    rows = np.zeros(2, ANNOTATED["fields"])
    plain, record = copy_of([rows[0], rows.view(np.recarray)[0]])
    assert annotations(plain.dtype) == annotations(rows.dtype) and type(plain) is np.void
    assert record.a == 0 and record.dtype["b"]["c"].base.metadata == ENUM.metadata


@pytest.mark.parametrize("wrap", [np.asarray, np.ma.array])
def test_an_array_with_other_metadata_is_filled_and_reported(wrap, tmp_path):
    live = wrap(np.zeros(2, np.dtype("i1", metadata={"enum": {"dog": 0}})))
    with pytest.warns(UserWarning):
        assert restored({"labels": live}, {"labels": wrap(np.ones(2, ENUM))}, tmp_path).different == [
            "labels"
        ]
    assert live.tolist() == [1, 1]


def test_what_metadata_shares_with_the_state_is_restored(tmp_path):
    def state(names):
        return {"labels": np.zeros(2, np.dtype("i1", metadata={"enum": names})), "names": names}

    restored(state(names := {"cat": 1}), state({"cat": 0}), tmp_path)
    assert names == {"cat": 0}


@pytest.mark.parametrize("value", [threading.Lock(), textwrap.TextWrapper, np.ones(2), {1, 2}])
def test_metadata_that_is_not_plain_is_left_out_with_a_warning(value):
    with pytest.warns(UserWarning, match="without its metadata"):
        assert copy_of(np.ones(2, np.dtype("f4", metadata={"note": value}))).tolist() == [1, 1]


@pytest.mark.parametrize(
    "make",
    [lambda n: np.rec.array([(n, 2.0), (3, n)], names="a,b"), lambda n: np.full((1, 2), n).view(np.matrix)],
    ids=["records", "a matrix"],
)
def test_a_masked_array_keeps_the_class_of_its_data(make, tmp_path):
    saved, live = np.ma.array(make(1), hard_mask=True), np.ma.array(make(5))
    saved[..., 1] = np.ma.masked
    assert restored([live], [saved], tmp_path) == NOTHING_TO_REPORT
    for array in (live, recordable.load(tmp_path)[0]):
        assert type(array.data) is type(saved.data) and array.hardmask
        assert (array.mask.tolist(), array.data.tolist()) == (saved.mask.tolist(), saved.data.tolist())


def test_a_masked_array_with_another_class_of_data_is_filled_and_reported(tmp_path):
    live = np.ma.array(np.zeros(1, "i8,f8"))
    saved = np.ma.array(np.ones(1, "i8,f8").view(np.recarray), mask=[(0, 1)])
    with pytest.warns(UserWarning, match="not as they were saved"):
        assert restored({"rows": live}, {"rows": saved}, tmp_path).different == ["rows"]
    assert live.tolist() == [(1, None)]


class Measured(np.ndarray):
    pass


def test_any_other_class_under_a_mask_is_left_out_with_a_warning():
    with pytest.warns(UserWarning, match="masked Measured"):
        assert copy_of(np.ma.array(np.ones(2).view(Measured), mask=[0, 1])).tolist() == [1, None]
