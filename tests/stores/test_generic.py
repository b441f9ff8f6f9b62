"""File systems that have no driver of their own."""

import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest
from fsspec.implementations.local import LocalFileOpener

import recordable
from stores import locate
from stores.remote import faults
from stores.remote.driver import Address
from tests.stores.places import like_hdfs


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


@pytest.fixture
def arrays():
    generator = np.random.default_rng(0)
    return {str(number): generator.integers(256, size=9 << 20, dtype=np.uint8) for number in range(3)}


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_a_large_checkpoint_loads_from_an_archive(tmp_path, arrays, kind):
    recordable.save(arrays, tmp_path / "exp")
    archive = shutil.make_archive(tmp_path / "packed", kind, tmp_path, "exp")
    np.testing.assert_equal(recordable.load(f"{kind}://exp::{archive}"), arrays)


@pytest.mark.parametrize("cache", ["blockcache", "filecache", "simplecache"])
def test_a_large_checkpoint_loads_through_a_cache(s3_place, tmp_path, arrays, cache):
    recordable.save(arrays, s3_place.location)
    options = {"s3": s3_place.options, cache: {"cache_storage": str(tmp_path)}}
    np.testing.assert_equal(recordable.load(f"{cache}::{s3_place.url}", storage_options=options), arrays)


def test_hdfs_reads_what_it_wrote(tmp_path, arrays):
    url = like_hdfs(tmp_path).url
    for _ in range(2):
        recordable.save(arrays, url)
    np.testing.assert_equal(recordable.load(url), arrays)


@pytest.mark.parametrize(
    ("url", "options", "is_safe"),
    [
        ("memory://exp", {}, True),
        ("http://127.0.0.1/exp", {}, True),
        ("dir://exp", {"path": "/", "target_protocol": "file"}, True),
        ("ftp://127.0.0.1/exp", {}, False),
        ("webhdfs://127.0.0.1/exp", {}, False),
        ("blockcache::memory://exp", {}, False),
        ("dir://exp", {"path": "/", "target_protocol": "ftp"}, False),
        ("dir://exp", {"path": "/", "fs": fsspec.filesystem("simplecache", target_protocol="memory")}, False),
    ],
)
def test_only_file_systems_known_to_bear_it_get_several_threads(url, options, is_safe):
    assert (locate(url, options).store.threads > 1) == is_safe


def test_stores_that_share_an_unsafe_file_system_take_turns(tmp_path):
    data = random.Random(0).randbytes(1 << 20)
    (tmp_path / "file").write_bytes(data)
    archive = fsspec.filesystem("tar", fo=shutil.make_archive(tmp_path / "packed", "gztar", tmp_path, "file"))

    def read(start):
        file, part = locate("dir://file", {"path": "/", "fs": archive}), bytearray(1 << 18)
        file.store.read(file.path, start, [memoryview(part)])
        return part == data[start : start + len(part)]

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(read, range(0, 1 << 19, 1 << 13)))


@pytest.mark.parametrize("options", [{}, {"zip": {"mode": "w"}}, {"mode": "a"}], ids=str)
@pytest.mark.parametrize("name", ["old.zip", "new.zip"])
def test_saving_into_an_archive_says_what_to_use_and_changes_nothing(tmp_path, name, options):
    recordable.save({"a": 1}, tmp_path / "exp")
    shutil.make_archive(tmp_path / "archives/old", "zip", tmp_path, "exp")
    with pytest.raises((OSError, ValueError), match="can only be read: save to a folder and pack that"):
        recordable.save({"a": 2}, f"zip://exp::{tmp_path}/archives/{name}", storage_options=options)
    assert os.listdir(tmp_path / "archives") == ["old.zip"]
    assert recordable.load(f"zip://exp::{tmp_path}/archives/old.zip") == {"a": 1}


def test_a_download_over_http_has_no_limit_on_its_whole_time():
    fs, _ = Address("http://127.0.0.1/exp", {}).open()
    assert fsspec.asyn.sync(fs.loop, fs.set_session).timeout.total is None
