import gc
import io
import json
import random

import numpy as np
import pytest
import torch
from safetensors import safe_open
from torch import nn

import recordable
from recordable.engine import pack as packing
from tests.codecs import kinds, trainers
from tests.codecs.likeness import assert_same

AWKWARD_KEYS = [
    *("..", ".", "a/b", "a\\b", "w[0]", "*", "", " ", "x" * 500, "x" * 501, "Key", "key", "KEY", "con", "é"),
    *(
        "e\u0301",
        "\0",
        "\udc80",
        "$",
        "__metadata__",
        "record.json",
        "tensors-000.safetensors",
        "key~2",
        "C:",
    ),
    *("manifest-000001-abcd.json", "0", 0, 1.5, None, (1, 2), b"k", kinds.Colour.RED, kinds.Colour.BLUE),
]


@pytest.mark.parametrize("store", ["local", "memory"])
def test_any_key_is_safe_as_a_folder_name(store, request):
    place = request.getfixturevalue(f"{store}_place")
    saved = {key: nn.Linear(1, 1) for key in AWKWARD_KEYS}
    recordable.save(saved, place.url, storage_options=place.options)
    assert_same(saved, recordable.load(place.url, storage_options=place.options))


def test_no_two_keys_share_a_folder_where_case_is_ignored_and_none_leaves_the_checkpoint(tmp_path):
    recordable.save({key: nn.Identity() for key in AWKWARD_KEYS}, tmp_path / "exp")
    folders = {
        each.name.casefold() for each in (tmp_path / "exp" / "builtins.dict").iterdir() if each.is_dir()
    }
    assert len(folders) == len(AWKWARD_KEYS) and all(name.isascii() for name in folders)
    assert [each.name for each in tmp_path.iterdir()] == ["exp"]


def test_any_key_can_be_selected_as_a_tuple(tmp_path):
    recordable.save({key: [number] for number, key in enumerate(AWKWARD_KEYS)}, tmp_path)
    for number, key in enumerate(AWKWARD_KEYS):
        assert recordable.load(tmp_path, at=(key,)) == [number]
        assert recordable.load(tmp_path, only=[(key,)]) == {key: [number]}


def test_the_files_are_strict_json_and_valid_safetensors_whatever_they_hold(tmp_path):
    base = torch.rand(9)
    odd = [float("nan"), np.ones(3, "M8[s]"), torch.ones(3, dtype=torch.complex128), base[:5], base[3:]]
    recordable.save({key: torch.ones(3, dtype=torch.uint8) for key in AWKWARD_KEYS} | {"odd": odd}, tmp_path)
    for file in tmp_path.rglob("*.json"):
        json.loads(file.read_bytes(), parse_constant=pytest.fail)
    (file,) = tmp_path.rglob("*.safetensors")
    with safe_open(file, "pt") as opened:
        assert len([opened.get_tensor(name) for name in opened.keys()]) == len(AWKWARD_KEYS) + 3  # noqa: SIM118


def test_each_record_has_a_folder_named_after_its_class_that_loads_by_itself(tmp_path):
    recordable.save({"job": trainers.with_scheduler("StepLR"), "plain": [1, torch.ones(1)]}, tmp_path)
    folders = {str(file.parent.relative_to(tmp_path)) for file in tmp_path.rglob("record.json")}
    assert folders == {
        "builtins.dict",
        "builtins.dict/job/model/torch.nn.modules.container.Sequential",
        "builtins.dict/job/optimizer/torch.optim.sgd.SGD",
        "builtins.dict/job/scheduler/torch.optim.lr_scheduler.StepLR",
    }
    assert type(recordable.load(tmp_path / "builtins.dict/job/optimizer")) is torch.optim.SGD


def test_many_tensors_are_a_few_files_of_bounded_size(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "FILE_BYTES", 20_000)
    saved = {f"t{number}": torch.rand(25) for number in range(600)}
    recordable.save(saved, tmp_path)
    assert len(list(tmp_path.rglob("*.safetensors"))) == 3
    assert_same(saved, recordable.load(tmp_path))


@pytest.mark.parametrize("keys", ["ac", ""], ids=["one key fewer", "empty"])
def test_a_mapping_saved_again_has_exactly_the_keys_last_saved(keys, tmp_path):
    recordable.save({key: nn.Identity() for key in "abc"}, tmp_path)
    recordable.save({key: nn.Identity() for key in keys}, tmp_path)
    assert list(recordable.load(tmp_path)) == list(keys)
    assert not (tmp_path / "builtins.dict" / "b").exists()


def test_saving_and_loading_leave_the_global_generators_untouched(tmp_path):
    state = trainers.with_scheduler("OneCycleLR") | {"rng": recordable.RngState(), "lazy": nn.LazyLinear(2)}
    state["own"] = [random.Random(), np.random.default_rng(), np.random.RandomState(), torch.Generator()]

    def draws(between):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        between()
        return random.random(), np.random.rand(), torch.rand(1).item()

    expected = draws(lambda: None)
    assert draws(lambda: recordable.save(state, tmp_path)) == expected
    assert draws(lambda: recordable.load(tmp_path)) == expected
    assert draws(lambda: recordable.loads(recordable.dumps(state))) == expected
    assert draws(lambda: recordable.restore(state, tmp_path, exclude=["rng"])) == expected


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_cycle_collector_is_left_as_it_was_even_after_a_failure(is_enabled):
    try:
        gc.enable() if is_enabled else gc.disable()
        recordable.loads(recordable.dumps([torch.ones(1)]))
        with pytest.raises(recordable.UnsupportedError):
            recordable.dumps([lambda: 0])
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()


class Pipe(io.RawIOBase):
    """Cannot seek, and moves a few bytes at a time."""

    def __init__(self):
        self.data = bytearray()

    def write(self, data):
        self.data += data[:1000]
        return min(len(data), 1000)

    def readinto(self, buffer):
        count = min(len(buffer), len(self.data), 1000)
        buffer[:count], self.data = self.data[:count], self.data[count:]
        return count


@pytest.mark.parametrize("kind", [io.BytesIO, Pipe])
def test_dumps_can_follow_one_another_in_a_stream(kind):
    stream, values = kind(), [{"a": torch.rand(999)}, kinds.Net()]
    for value in values:
        recordable.dump(value, stream)
    if stream.seekable():
        stream.seek(0)
    assert_same(values, [recordable.loads(stream), recordable.loads(stream)])


def test_a_flipped_or_missing_byte_of_a_stream_never_gives_another_value():
    saved = {"a": torch.rand(30), "b": nn.Linear(2, 2)}
    data = recordable.dumps(saved)
    for position in range(0, len(data), 13):
        for damaged in (
            data[:position],
            data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :],
        ):
            with pytest.raises(recordable.RecordableError):
                recordable.loads(damaged)


def test_a_path_given_to_the_stream_calls_points_to_save_and_load():
    with pytest.raises(TypeError, match="use `save`"):
        recordable.dump({}, "file.bin")
    with pytest.raises(TypeError, match="use `load`"):
        recordable.loads("file.bin")
