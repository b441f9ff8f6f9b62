"""A URL that cannot be opened raises one of the library's errors, which is still what release 1.0 raised."""

import errno
import sys
import zipfile

import fsspec
import pytest
from fsspec.implementations.zip import ZipFileSystem

import recordable
from recordable.checkpoint.where import locate


def test_a_missing_archive_is_not_found_and_the_remedy_covers_saving_too(tmp_path):
    with pytest.raises(
        recordable.NotFoundError, match=r"new\.zip: no such file\. Check the path\."
    ) as raised:
        locate(f"zip://exp::{tmp_path}/new.zip")
    assert raised.value.errno == errno.ENOENT
    assert "save to a folder and pack that" in raised.value.remedy


def test_a_file_that_is_no_archive_is_a_storage_error(tmp_path):
    (tmp_path / "text.zip").write_text("text")
    with pytest.raises(recordable.StorageError, match="not a zip file"):
        locate(f"zip://exp::{tmp_path}/text.zip")


def test_an_archive_that_may_not_be_read_is_still_a_permission_error(tmp_path, monkeypatch):
    def refuse(*arguments, **keywords):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(ZipFileSystem, "__init__", refuse)
    with pytest.raises(PermissionError) as raised:
        locate(f"zip://exp::{tmp_path}/locked.zip")
    assert isinstance(raised.value, recordable.StorageError)


def test_a_missing_client_is_a_storage_error_that_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules[fsspec.get_filesystem_class.__module__]._registry, "s3", raising=False)
    with pytest.raises(recordable.StorageError, match="need a driver") as raised:
        locate("s3://bucket/exp")
    assert raised.value.remedy == "Run `pip install --upgrade s3fs`."


@pytest.mark.parametrize("name", ["old.zip", "new.zip"])
def test_saving_into_an_archive_raises_our_error_with_the_real_remedy(tmp_path, name):
    zipfile.ZipFile(tmp_path / "old.zip", "w").close()
    with pytest.raises(recordable.RecordableError) as raised:
        recordable.save({}, f"zip://exp::{tmp_path}/{name}")
    assert isinstance(raised.value, FileNotFoundError if name == "new.zip" else OSError)
    assert str(raised.value).endswith("make one file with `recordable.dumps`.")
    assert str(raised.value).count(raised.value.remedy) == 1


def test_a_full_disk_has_a_remedy_of_its_own(tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("stores.system.write_all", fail)
    with pytest.raises(recordable.StorageError, match=r"on device\. Free some disk space"):
        recordable.save({}, tmp_path / "exp")
