"""What a checkpoint with right checksums still cannot make the library do."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import recordable
from recordable.format import layout, strict_json
from recordable.format.manifest import BLOCK
from tests.checkpoint.forging import MANIFEST, Forgery
from tests.checkpoint.states import TwoFiles, state, stored_number

RECORD, TENSORS = "builtins.dict/record.json", "builtins.dict/tensors-000.safetensors"
WAYS_OUT = ["../secret", "a/../../secret", "{outside}", "..\\secret", "C:secret", "a/C:secret", "a//b", "a\0"]


class Lister:
    """Writes the files and empty folders that it is told to, and loads as the names that it finds."""

    def __init__(self, *names):
        self.names = sorted(names)

    def save(self, output_dir):
        for name in self.names:
            Path(output_dir, name).mkdir() if name.endswith("/") else Path(output_dir, name).touch()

    @classmethod
    def load(cls, restore_dir):
        return cls(*(name for *_, names in os.walk(restore_dir, followlinks=True) for name in names))


@pytest.fixture
def sound():
    return Forgery.of({"values": np.ones(4)})


@pytest.fixture
def outside(tmp_path):
    (tmp_path / "secret").write_bytes(b"")
    return tmp_path / "secret"


def assert_refused(forgery, folder, match):
    with pytest.raises(recordable.CorruptError, match=match):
        recordable.loads(forgery.stream())
    for mmap in (False, True):
        with pytest.raises(recordable.CorruptError, match=match):
            recordable.load(forgery.write(folder), mmap=mmap)


def test_a_forgery_with_no_change_loads(sound, tmp_path):
    assert recordable.load(sound.write(tmp_path))["values"].sum() == 4


@pytest.mark.parametrize(
    "path", [*WAYS_OUT, "a/" * layout.MAX_PATH + "a", "save-000002-abcd/x"], ids=range(10)
)
@pytest.mark.parametrize("field", ["files", "empty_folders"])
def test_a_manifest_cannot_list_a_path_outside_and_a_save_over_it_deletes_none(sound, outside, field, path):
    path, folder = path.format(outside=outside), outside.parent / "exp"
    listed = {"files": sound.manifest["files"] | {path: {"size": 0, "xxh3": ""}}, "empty_folders": [path]}
    assert_refused(sound.with_manifest(sound.manifest | {field: listed[field]}), folder, "leads out")
    with pytest.warns(UserWarning, match="no part of a checkpoint"):
        recordable.save(state(1), folder)
    assert outside.exists() and stored_number(folder) == 1


@pytest.mark.parametrize("field", ["tensor_files", "record", "fields"])
@pytest.mark.parametrize("path", ["../../secret", "{outside}", "../unlisted"])
def test_a_record_reaches_only_files_that_the_manifest_lists(sound, outside, field, path):
    path, folder = path.format(outside=outside), outside.parent / "exp"
    for file in (outside, sound.write(folder) / "unlisted"):
        file.write_bytes(sound.files[TENSORS if field == "tensor_files" else RECORD])
    change = {
        "tensor_files": {"tensor_files": [path]},
        "record": {"value": {"x": {"$": "record", "record": path}}},
        "fields": {"fields": {"x": path}},
    }[field]
    forgery = sound.with_file(RECORD, json.loads(sound.files[RECORD]) | change)
    assert_refused(forgery, folder, "not part of the checkpoint")


@pytest.mark.parametrize("name", [MANIFEST, RECORD, TENSORS, "builtins.dict"])
def test_a_link_out_of_the_checkpoint_is_neither_read_nor_deleted_through(sound, tmp_path, name):
    folder = sound.write(tmp_path / "exp")
    (folder / name).rename(tmp_path / "elsewhere")
    (folder / name).symlink_to(tmp_path / "elsewhere")
    for call in (recordable.load, recordable.verify, lambda where: recordable.load(where, mmap=True)):
        with pytest.raises(recordable.CorruptError, match="link out of the checkpoint"):
            call(folder)
    before = sorted((tmp_path / "elsewhere").rglob("*"))
    with pytest.warns() if name == "builtins.dict" else recordable.options():
        recordable.save(state(1), folder)
    assert (tmp_path / "elsewhere").exists() and sorted((tmp_path / "elsewhere").rglob("*")) == before
    assert stored_number(folder) == 1


def test_a_link_in_place_of_an_empty_folder_shows_a_users_load_nothing(outside):
    recordable.save(Lister("file", "empty/"), folder := outside.parent / "exp")
    (empty,) = folder.glob("*/empty")
    empty.rmdir()
    empty.symlink_to(outside.parent)
    assert recordable.load(folder).names == ["file"]


def test_a_link_in_place_of_a_whole_class_folder_is_refused(tmp_path):
    recordable.save(TwoFiles(1, 2), tmp_path / "exp")
    (own,) = (path for path in (tmp_path / "exp").iterdir() if path.is_dir())
    own.symlink_to(shutil.move(own, tmp_path))
    with pytest.raises(recordable.CorruptError, match="link out of the checkpoint"):
        recordable.load(tmp_path / "exp")


@pytest.mark.parametrize("name", [MANIFEST, RECORD, TENSORS])
def test_a_pipe_in_place_of_a_file_does_not_hang(sound, tmp_path, name):
    (sound.write(tmp_path) / name).unlink()
    os.mkfifo(tmp_path / name)
    with pytest.raises(recordable.CorruptError, match=name):
        recordable.load(tmp_path)


@pytest.mark.parametrize(
    "lie",
    [
        {"shape": [2**50]},
        {"shape": [2**32, 2**32]},
        {"shape": [-4]},
        {"at": [0, 2**50]},
        {"at": [0, -8]},
        {"strides": [2**50]},
        {"span": [0, 2**50]},
        {"span": [0, 8]},
    ],
    ids=str,
)
def test_an_arrays_size_is_held_against_its_file_before_anything_is_allocated(sound, tmp_path, lie):
    record = json.loads(sound.files[RECORD])
    record["value"]["values"] |= lie
    assert_refused(sound.with_file(RECORD, record), tmp_path, "record.json")


def test_many_arrays_cannot_claim_the_same_bytes(tmp_path):
    sound = Forgery.of({"values": np.ones(1000)})
    record = json.loads(sound.files[RECORD])
    record["value"]["values"] = [record["value"]["values"]] * 1000
    assert_refused(sound.with_file(RECORD, record), tmp_path, "more bytes than it has")


@pytest.mark.parametrize("name", [RECORD, TENSORS])
def test_a_manifests_sizes_are_held_against_the_real_ones(sound, tmp_path, name):
    files = sound.manifest["files"] | {name: {"size": 100_000 * BLOCK, "xxh3": "0" * 16 * 100_000}}
    forgery = sound.with_manifest(sound.manifest | {"files": files})
    assert_refused(forgery, tmp_path, "not as long as|too large|bytes instead of")


@pytest.mark.parametrize("depth", [50_000, 1_000_000])
def test_json_that_nests_without_end_is_refused(sound, tmp_path, depth):
    nest = b"[" * depth + b"]" * depth
    assert_refused(sound.with_file(RECORD, b'{"value": %s}' % nest), tmp_path, "nests too deeply")
    assert_refused(sound.with_manifest(b'{"metadata": %s}' % nest), tmp_path, "nests too deeply")


@pytest.mark.parametrize("part", ["manifest", "record"])
def test_a_later_format_asks_for_an_upgrade(sound, part):
    later = {
        "manifest": sound.with_manifest({"format": 2}),
        "record": sound.with_file(RECORD, {"recordable": 2}),
    }
    with pytest.raises(recordable.UnsupportedError, match="Upgrade"):
        recordable.loads(later[part].stream())


def nested(wrap, depth):
    value = 0
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: (x,), lambda x: {0: x}, lambda x: frozenset([x])])
def test_the_deepest_value_that_is_saved_loads_and_a_deeper_one_is_refused(tmp_path, wrap):
    recordable.save(deepest := nested(wrap, strict_json.MAX_DEPTH - 1), tmp_path)
    with pytest.raises(recordable.UnsupportedError, match="levels deep"):
        recordable.save(nested(wrap, strict_json.MAX_DEPTH + 2), tmp_path)
    assert recordable.load(tmp_path) == deepest


def test_the_same_holds_for_metadata(tmp_path):
    recordable.save(
        {}, tmp_path, metadata={"x": (deepest := nested(lambda x: [x], strict_json.MAX_DEPTH - 1))}
    )
    with pytest.raises(recordable.UnsupportedError, match="metadata/x"):
        recordable.save({}, tmp_path, metadata={"x": [deepest]})
    assert recordable.inspect(tmp_path).metadata == {"x": deepest}


@pytest.mark.parametrize("part", ["manifest", "record"])
def test_save_refuses_the_amount_of_json_that_load_would(tmp_path, monkeypatch, part):
    large = ({}, {"text": "x" * 5000}) if part == "manifest" else ({"flags": [True] * 5000}, None)
    recordable.save(large[0], tmp_path / "large", metadata=large[1])
    recordable.save(state(1), tmp_path / "old")
    monkeypatch.setattr(strict_json, "MAX_BYTES", 4000)
    with pytest.raises(recordable.CorruptError, match=f"too large to be a {part}"):
        recordable.load(tmp_path / "large")
    with pytest.raises(recordable.UnsupportedError, match="GiB of JSON"):
        recordable.save(large[0], tmp_path / "old", metadata=large[1])
    assert stored_number(tmp_path / "old") == 1


@pytest.mark.parametrize("name", ["back\\slash", "C:drive", "\udcff"], ids=ascii)
def test_save_refuses_the_file_names_that_load_would(tmp_path, name):
    with pytest.raises(recordable.UnsupportedError, match="Rename"):
        recordable.save(Lister(name), tmp_path / "exp")
    assert not (tmp_path / "exp").exists()
