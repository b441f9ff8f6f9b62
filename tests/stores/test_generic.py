"""File systems that have no driver of their own."""

import os

import fsspec
import pytest
from fsspec.implementations.local import LocalFileOpener

from stores import locate
from stores.remote import faults


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(faults, "PAUSES", (0,))
    return locate("dir://exp", {"path": str(tmp_path), "target_protocol": "file"})


def test_publishing_into_a_real_folder_is_all_or_nothing(root, tmp_path, monkeypatch):
    def write_half(file, data):
        file.f.write(data[:1])
        raise ConnectionResetError

    root.store.make_folder(root.path)
    monkeypatch.setattr(LocalFileOpener, "write", write_half)
    with pytest.raises(OSError, match="still failing"):
        root.store.publish((root / "manifest").path, b"{}")
    assert os.listdir(tmp_path / "exp") == ["manifest.tmp"]


def test_a_file_system_that_cannot_copy_says_so(root, monkeypatch):
    monkeypatch.delattr(fsspec.get_filesystem_class("file"), "cp_file")
    root.store.write("exp/a", 0, [])
    assert not root.store.duplicate("exp/a", "exp/b")


def test_a_wrapped_object_store_gets_no_new_bucket(s3_place, monkeypatch):
    monkeypatch.setattr(faults, "PAUSES", ())
    file = locate("dir://exp/file", {"path": "typo", "fs": fsspec.filesystem("s3", **s3_place.options)})
    with pytest.raises(OSError):
        file.store.write(file.path, 1, [memoryview(b"x")])
    with pytest.raises(OSError, match="does not exist"):
        locate("s3://typo", s3_place.options).list()
