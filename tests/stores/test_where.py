import subprocess
import sys
from pathlib import Path

import fsspec
import pytest

from stores import locate


def test_local_paths_become_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    wanted = tmp_path / "my runs" / "é"
    for where in ["my runs/é", "./my runs//é/", "~/my runs/é", wanted, wanted.as_uri(), f"file:{wanted}"]:
        assert locate(where).local_path == wanted
        assert locate(where) == locate(wanted)


def test_two_dots_after_a_link_mean_what_they_do_to_the_system(tmp_path):
    (tmp_path / "real/inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "real/inner")
    assert locate(tmp_path / "link/../exp").local_path == tmp_path / "real/exp"


def test_a_location_prints_as_its_url_and_is_its_own_location(place):
    location = place.location
    assert str(location / "a") == place.url + "/a"
    assert locate(location) is location
    assert {locate(place.url + "/", place.options)} == {location}


def test_a_chain_of_file_systems_prints_as_its_url():
    assert str(locate("simplecache::memory://a/b") / "c") == "simplecache::memory://a/b/c"


@pytest.mark.parametrize("where", [Path("gs://bucket/x"), "s3:/bucket/x", Path("gs://bucket/x").absolute()])
def test_a_url_that_pathlib_mangled_is_refused(where):
    with pytest.raises(ValueError, match="as a string"):
        locate(where)


def test_a_cloud_path_object_keeps_its_url_and_options(tmp_path):
    class CloudPath:
        @property
        def storage_options(self):
            return {"path": str(tmp_path), "target_protocol": "file"}

        def __str__(self):
            return "dir://exp"

    location = locate(CloudPath())
    location.store.make_folder(location.path)
    assert (tmp_path / "exp").is_dir()


@pytest.mark.parametrize("where", ["", "file://", "a\0b", "gs://", "nosuch://x"])
def test_text_that_names_no_place_is_a_value_error(where):
    with pytest.raises(ValueError):
        locate(where)


@pytest.mark.parametrize("arguments", [(None,), (3,), (b"x",), ("x", "anon")])
def test_a_wrong_type_is_a_type_error(arguments):
    with pytest.raises(TypeError, match="not"):
        locate(*arguments)


def test_a_missing_driver_says_what_to_install():
    fsspec.register_implementation("absent", "absent_driver.FileSystem", errtxt="Install absent-driver")
    with pytest.raises(OSError, match="Install absent-driver"):
        locate("absent://x")


def test_local_paths_import_nothing_heavy():
    code = "import sys, stores; stores.locate('x'); assert not {'fsspec', 'torch'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])
