"""Any changed, cut, swapped or missing file is a `CorruptError` that names it."""

import itertools
import re

import numpy as np
import pytest
import torch

import recordable
from recordable.format.manifest import BLOCK
from tests.checkpoint.states import THOROUGH, Part, TwoFiles, content, put, stored_files


def experiment():
    torch.manual_seed(0)
    return {
        "model": torch.nn.Linear(2, 2),
        "settings": recordable.DictRecordable({"rate": 0.1}),
        "own": TwoFiles(1, 2),
        "a": Part(np.zeros(2)),
        "b": Part(np.ones(2)),
    }


def flipped(data, bit):
    changed = bytearray(data)
    changed[bit // 8] ^= 1 << bit % 8
    return bytes(changed)


def assert_noticed(folder, name, calls=(recordable.load, recordable.verify)):
    for call in calls:
        with pytest.raises(recordable.CorruptError, match=re.escape(name)):
            call(folder)


def restore(folder):
    recordable.restore(experiment(), folder)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: flipped(data, len(data) * 4),
        lambda data: data[:-1],
        lambda data: data + b"\n",
        lambda _: b"",
    ],
    ids=["changed", "cut", "longer", "empty"],
)
@pytest.mark.parametrize("store", ["local_place", "memory_place"])
def test_damage_to_any_file_is_named(request, store, damage):
    recordable.save(experiment(), folder := request.getfixturevalue(store).location)
    for name in stored_files(folder):
        sound = content(folder / name)
        put(folder / name, damage(sound))
        assert_noticed(folder, name, (recordable.load, recordable.verify, restore))
        put(folder / name, sound)
    recordable.verify(folder)


def test_every_store_names_a_changed_or_missing_file(place):
    recordable.save({"part": Part(np.ones(2))}, folder := place.location)
    manifest, *names = stored_files(folder)
    for name in [manifest, *names]:
        sound = content(folder / name)
        put(folder / name, flipped(sound, 100))
        assert_noticed(folder, name)
        folder.store.delete((folder / name).path)
        assert_noticed(folder, "manifest-*.json" if name == manifest else name)
        put(folder / name, sound)


def test_swapped_files_are_both_named(local_place):
    recordable.save(experiment(), folder := local_place.location)
    sound = {name: content(folder / name) for name in stored_files(folder)[1:]}
    for first, second in itertools.combinations(sound, 2):
        if sound[first] != sound[second]:
            put(folder / first, sound[second])
            put(folder / second, sound[first])
            assert_noticed(folder, first, [recordable.verify])
            assert_noticed(folder, second, [recordable.verify])
            with pytest.raises(recordable.CorruptError, match=f"{re.escape(first)}|{re.escape(second)}"):
                recordable.load(folder)
            put(folder / first, sound[first])
            put(folder / second, sound[second])


def test_the_manifest_of_another_save_does_not_fit(tmp_path):
    for number in (0, 1):
        recordable.save({"values": np.full(3, number)}, tmp_path / str(number))
    (ours,), (theirs,) = ((tmp_path / name).glob("manifest-*") for name in "01")
    theirs.replace(ours)
    assert_noticed(tmp_path / "0", "tensors-000.safetensors")


def test_a_flipped_bit_in_any_byte_of_any_file_is_noticed(local_place):
    recordable.save({"weight": torch.ones(2), "own": TwoFiles(1, 2)}, folder := local_place.location)
    flips = 0
    for name in stored_files(folder):
        sound = (file := (folder / name).local_path).read_bytes()
        for bit in range(0, 8 * len(sound), 1 if THOROUGH else 7):
            file.write_bytes(flipped(sound, bit))
            assert_noticed(folder, name, [recordable.load])
            flips += 1
        file.write_bytes(sound)
    print(f"{flips} flips")


def test_a_stream_with_a_flipped_bit_or_cut_anywhere_is_refused():
    sound = recordable.dumps({"weight": torch.ones(2), "step": 1})
    flips = [flipped(sound, bit) for bit in range(0, 8 * len(sound), 1 if THOROUGH else 7)]
    for data in [*flips, *(sound[:length] for length in range(len(sound)))]:
        with pytest.raises(recordable.CorruptError):
            recordable.loads(data)
    print(f"{len(flips)} flips, {len(sound)} cuts")


def test_each_block_of_a_large_file_is_checked(local_place):
    recordable.save({"values": np.zeros(9 * BLOCK + 5, np.uint8)}, folder := local_place.location)
    (name,) = (name for name in stored_files(folder) if name.endswith(".safetensors"))
    sound = (file := (folder / name).local_path).read_bytes()
    for byte in [0, BLOCK - 1, BLOCK, 8 * BLOCK - 1, 8 * BLOCK, len(sound) - 1]:
        file.write_bytes(flipped(sound, 8 * byte))
        assert_noticed(folder, name)


def test_a_partial_load_is_checked_and_untouched_by_damage_elsewhere(local_place):
    recordable.save(experiment(), folder := local_place.location)
    (name,) = (name for name in stored_files(folder) if "/a/" in name and name.endswith(".safetensors"))
    put(folder / name, flipped(content(folder / name), -1))
    assert (recordable.load(folder, at="b").values == 1).all()
    assert_noticed(folder, name, [lambda folder: recordable.load(folder, at="a")])


def test_a_mapped_load_still_notices_a_file_that_was_cut(local_place):
    recordable.save({"values": torch.ones(5000)}, folder := local_place.location)
    (name,) = (name for name in stored_files(folder) if name.endswith(".safetensors"))
    put(folder / name, content(folder / name)[:4096])
    assert_noticed(folder, name, [lambda folder: recordable.load(folder, mmap=True)])
