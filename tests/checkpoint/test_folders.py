"""Folders as people really have them."""

import os
import shutil
import stat
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import recordable
from stores import locate
from tests.checkpoint.states import (
    USERS_FILES,
    Part,
    TwoFiles,
    add_users_files,
    assert_tidy,
    content,
    put,
    state,
    stored_files,
    stored_number,
)


def save(number, where):
    recordable.save(state(number) | {"own": TwoFiles(number, number)}, where)


def copy(source, target):
    """As `gsutil cp -r` or `aws s3 sync` would: files only."""
    for name, is_folder in source.walk():
        if not is_folder:
            put(target / name, content(source / name))


def assert_usable(folder):
    assert stored_number(folder) == 1
    recordable.verify(folder)
    save(2, folder)
    assert stored_number(folder) == 2
    assert_tidy(locate(folder))


@pytest.mark.parametrize("flags", ["-r", "-a", "-rl"])
def test_a_copy_opens_and_saving_over_it_leaves_the_original(tmp_path, flags):
    save(1, tmp_path / "exp")
    subprocess.run(["cp", flags, tmp_path / "exp", tmp_path / "copy"], check=True)
    assert_usable(tmp_path / "copy")
    assert stored_number(tmp_path / "exp") == 1


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_unpacked_archive_opens(tmp_path, kind):
    save(1, tmp_path / "exp")
    shutil.unpack_archive(shutil.make_archive(tmp_path / "packed", kind, tmp_path / "exp"), tmp_path / "out")
    shutil.rmtree(tmp_path / "exp")
    assert_usable(tmp_path / "out")


def test_a_zip_archive_opens_without_unpacking(tmp_path):
    save(1, tmp_path / "exp")
    archive = shutil.make_archive(tmp_path / "packed", "zip", tmp_path, "exp")
    assert stored_number(f"zip://exp::{archive}") == 1


def test_a_download_opens_and_so_does_an_upload(place, tmp_path):
    save(1, place.location / "saved")
    copy(place.location / "saved", locate(tmp_path / "download"))
    assert_usable(tmp_path / "download")
    save(1, tmp_path / "saved")
    copy(locate(tmp_path / "saved"), place.location / "upload")
    assert_usable(place.location / "upload")


def test_a_copy_that_stopped_after_any_file_is_refused(tmp_path):
    save(1, source := locate(tmp_path / "exp"))
    manifest, *names = stored_files(source)
    for order, arrived in enumerate([[manifest, *names], [*names, manifest], [*names[::-1], manifest]]):
        for name in arrived[:-1]:
            put(locate(tmp_path / str(order) / name), content(source / name))
            is_telling = any((tmp_path / str(order)).glob("*/record.json")) or order == 0
            with pytest.raises(recordable.CorruptError if is_telling else recordable.RecordableError):
                recordable.load(tmp_path / str(order))


def test_a_folder_behind_a_link_stays_there(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    save(1, tmp_path / "link")
    assert_usable(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and stored_number(tmp_path / "real") == 2


@pytest.mark.parametrize(
    "where", ["~/exp", "my runs/a b", "эксперимент/実験 é", "w[0]*?/{x}%20#", "./a/../b/", "."]
)
def test_any_spelling_of_a_path_works(tmp_path, monkeypatch, where):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    save(1, where)
    assert_usable(where)
    assert stored_number(Path(where).expanduser().resolve()) == 2 and not (tmp_path / "~").exists()


@pytest.mark.parametrize("name", ["a b/実験", "w[0]*/%20+#1?x"])
def test_odd_names_work_on_every_store(place, name):
    url = f"{place.url}/{name}/"
    with recordable.options(storage_options=place.options):
        save(1, url)
        save(2, url)
        assert stored_number(url) == 2
    assert_tidy(place.location / name)


def test_stray_files_are_ignored_and_outlive_every_save(place):
    save(1, folder := place.location)
    beside = {os.path.dirname(name) for name in stored_files(folder)}
    strays = [os.path.join(name, ".DS_Store") for name in beside if not name.startswith("save-")]
    strays += [
        "manifest-old.json",
        "save-me/x",
        "manifest-000009-abcd.json.bak",
        "._manifest-000009-abcd.json",
    ]
    for name in strays:
        put(folder / name, b"mine")
    assert stored_number(folder) == 1
    recordable.verify(folder)
    save(2, folder)
    recordable.save([], folder, replace=True)
    files = {entry.name for entry in folder.walk() if not entry.is_folder}
    assert files == {*strays, *stored_files(folder)}


def test_a_users_file_with_the_name_of_one_of_ours_is_never_overwritten(tmp_path):
    put(mine := locate(tmp_path / "builtins.dict/record.json"), b"mine")
    for number in (1, 2):
        with pytest.warns(UserWarning, match="record.json is no part of a checkpoint"):
            save(number, tmp_path)
        assert stored_number(tmp_path) == number and content(mine) == b"mine"
    mine.local_path.unlink()
    save(1, tmp_path)
    assert_usable(tmp_path)


def test_a_checkpoint_inside_another_ones_folder_is_its_own(tmp_path):
    save(1, tmp_path / "best")
    save(2, tmp_path)
    save(3, tmp_path)
    assert (stored_number(tmp_path / "best"), stored_number(tmp_path)) == (1, 3)
    assert stored_number(tmp_path / "missing") is None


def test_saving_a_smaller_mapping_leaves_nothing_of_the_larger(place):
    recordable.save({"a": Part(np.ones(1)), "b": TwoFiles(1, 2)}, folder := place.location)
    add_users_files(folder)
    recordable.save({}, folder)
    assert recordable.load(folder) == {}
    assert_tidy(folder, USERS_FILES)


def test_a_records_subfolder_opens_through_the_enclosing_manifest(place):
    recordable.save({"part": Part(np.ones(2))}, place.location)
    assert (recordable.load(place.location / "builtins.dict/part").values == 1).all()


@pytest.mark.parametrize("mask", [0o022, 0o077, 0o002])
def test_new_files_and_folders_respect_the_umask(tmp_path, mask):
    before = os.umask(mask)
    try:
        recordable.Run(tmp_path / "run").save(1, state(1) | {"own": TwoFiles(1, 1)})
    finally:
        os.umask(before)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o777 & ~mask), (False, 0o666 & ~mask)}


@contextmanager
def read_only_checkpoint():
    """Permissions do not bind root, who therefore acts as `nobody` meanwhile."""
    with tempfile.TemporaryDirectory() as name:
        save(1, folder := Path(name))
        stored_number(folder)  # Imports all that it takes, while that is still allowed.
        for path in [folder, *folder.rglob("*")]:
            path.chmod(0o555 if path.is_dir() else 0o444)
        user = os.geteuid()
        os.seteuid(user or 65534)
        try:
            yield folder
        finally:
            os.seteuid(user)


def test_a_read_only_folder_loads_and_a_save_into_it_names_the_cause():
    with read_only_checkpoint() as folder:
        with pytest.raises(recordable.StorageError, match="Permission denied"):
            save(2, folder)
        assert stored_number(folder) == stored_number(folder, mmap=True) == 1
        recordable.verify(folder)


def test_a_local_save_and_load_use_no_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    save(1, tmp_path / "exp")
    assert_usable(tmp_path / "exp")


def test_a_file_where_the_folder_should_be_is_left_alone(tmp_path):
    (file := tmp_path / "model.pt").write_bytes(b"mine")
    with pytest.raises(recordable.StorageError, match=r"model\.pt"):
        save(1, file)
    with pytest.raises(recordable.NotFoundError, match="is a file"):
        recordable.load(file)
    assert file.read_bytes() == b"mine"
