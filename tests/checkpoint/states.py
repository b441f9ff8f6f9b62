"""Numbered states whose every part tells its number, so that a mix of two cannot pass for either."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import recordable
from recordable.format import layout
from recordable.format.manifest import Manifest

THOROUGH = bool(os.environ.get("RECORDABLE_TEST_THOROUGH"))

USERS_FILES = {"notes.txt": b"mine", "builtins.dict/plot.png": b"mine too"}


@dataclass
class Part(recordable.Recordable):
    """Gets a record, and so files, of its own."""

    values: np.ndarray


@dataclass
class TwoFiles:
    """Saves itself."""

    first: int
    second: int

    def save(self, output_dir):
        for name, value in vars(self).items():
            Path(output_dir, name).write_text(str(value))
        return True

    @classmethod
    def load(cls, restore_dir):
        return cls(*(int(Path(restore_dir, name).read_text()) for name in ("first", "second")))


def state(number, size=100):
    """Neighbouring numbers have some file names in common, and some not. One part never changes."""
    return {
        "number": number,
        "values": np.full(size, number),
        "odd" if number % 2 else "even": Part(np.arange(4000)),
    }


def number_of(loaded):
    """The number of a state, which must be whole."""
    number = loaded["number"]
    expected = state(number, len(loaded["values"]))
    assert list(loaded)[:3] == list(expected)
    _, values, part = list(loaded.values())[:3]
    assert (values == number).all() and (part.values == np.arange(4000)).all()
    assert loaded.get("own", TwoFiles(number, number)) == TwoFiles(number, number)
    return number


def stored_number(where, **keywords):
    try:
        return number_of(recordable.load(where, **keywords))
    except recordable.NotFoundError:
        return None


def put(file, data):
    file.store.write(file.path, len(data), [memoryview(data)])


def content(file):
    return bytes(file.read_bytes(file.store.stat(file.path).size))


def add_users_files(folder):
    for name, data in USERS_FILES.items():
        put(folder / name, data)


def stored_files(folder):
    """Where each file of the checkpoint lies, relative to its folder. The manifest comes first."""
    rank = layout.committed_save(entries := folder.list())
    prefix = f"{rank.staging}/" if any(entry.name == rank.staging for entry in entries) else ""
    return [rank.manifest, *(prefix + path for path in Manifest.read(folder / rank.manifest).files)]


def assert_tidy(folder, users_files=()):
    """The folder holds one checkpoint, the user's files as they were, and nothing else."""
    files = {*stored_files(folder), *users_files}
    assert {entry.name for entry in folder.walk()} == files | layout.folders_above(files)
    for name in users_files:
        assert content(folder / name) == USERS_FILES[name]
