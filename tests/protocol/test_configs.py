"""HOCON configs, from `save` to `load` and `restore`."""

import shutil
import socket
from pathlib import Path

import pytest
from pyhocon import ConfigFactory, ConfigParser, ConfigTree

import recordable
from recordable import (
    ConfigFileRecordable,
    HoconConfigRecordable,
    RebuildError,
    UnsupportedError,
    UntrustedError,
)
from tests.trust.projects import rewrite

AWKWARD = r"""
timeouts { long = 36 hours, short = 1500ms, lease = 3 months, odd = 90 minutes }
texts = ["a\tb", "\"\"\"", "", "inf"]
"keys(a),%" { nested = [{ x = 1 }, null, true, 1e-8] }
derived = ${timeouts.short}
"""


def awkward():
    tree = ConfigFactory.parse_string(AWKWARD)
    tree["escape"], tree['quo"te'] = "\x1b[0m", float("inf")
    return tree


@pytest.mark.parametrize("wrap", [HoconConfigRecordable, lambda tree: tree], ids=["record", "bare"])
def test_a_tree_comes_back_identical(place, wrap):
    recordable.save({"config": wrap(awkward())}, place.url, storage_options=place.options)
    loaded = recordable.load(place.url, storage_options=place.options)["config"]
    assert type(loaded) is type(wrap(awkward()))
    assert repr(vars(loaded).get("config", loaded)) == repr(awkward())


def test_a_stored_tree_is_resolved_hocon_and_is_loaded_without_the_slow_parser(tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_TOKEN", "hunter2")
    HoconConfigRecordable(tree := ConfigFactory.parse_string("a { token = ${TEST_TOKEN} }")).save(tmp_path)
    stored = ConfigFactory.parse_file(tmp_path / "recordable.HoconConfigRecordable/config.conf")
    assert stored["a.token"] == "hunter2"
    monkeypatch.delattr(ConfigParser, "parse")
    assert HoconConfigRecordable.load(tmp_path).config == tree


def test_an_unresolved_substitution_is_refused_by_its_key(tmp_path):
    tree = ConfigFactory.parse_string("model { width = ${size} }", resolve=False)
    with pytest.raises(UnsupportedError, match=r"(?s)settings.*model.width"):
        recordable.save({"settings": HoconConfigRecordable(tree)}, tmp_path / "exp")
    assert not (tmp_path / "exp").exists()


@pytest.mark.parametrize("saved_as", [HoconConfigRecordable, lambda tree: tree], ids=["record", "bare"])
@pytest.mark.parametrize("live_as", [HoconConfigRecordable, lambda tree: tree], ids=["record", "bare"])
def test_a_tree_is_restored_in_place(tmp_path, saved_as, live_as):
    recordable.save({"config": saved_as(ConfigFactory.parse_string("a { b = 1 }, c = 2"))}, tmp_path)
    tree = ConfigFactory.parse_string("a { b = 0 }, gone = 3")
    section, held = tree["a"], live_as(tree)
    recordable.restore(state := {"config": held}, tmp_path)
    assert state["config"] is held
    assert (tree, section["b"]) == ({"a": {"b": 1}, "c": 2}, 1)


class Named(HoconConfigRecordable):
    def __init__(self, name):
        super().__init__(ConfigTree(size=1))
        self.name = name


def test_a_subclass_keeps_its_attributes():
    loaded = recordable.loads(recordable.dumps(Named("small")))
    assert (type(loaded), loaded.name, loaded.config) == (Named, "small", {"size": 1})


@pytest.fixture
def conf_file(tmp_path):
    (folder := tmp_path / "confs" / "runs").mkdir(parents=True)
    (folder.parent / "base.conf").write_text("rate = 1\nlayers = 2\n")
    text = '\ufeff# why\r\ninclude "../base.conf"\r\nrate = 2\r\ntoken = ${TEST_TOKEN}\r\n'
    (folder / "exp.conf").write_bytes(text.encode())
    return folder / "exp.conf"


def test_a_file_is_stored_as_written_with_its_includes_and_no_secret(place, conf_file, monkeypatch):
    monkeypatch.setenv("TEST_TOKEN", "hunter2")
    written, record = conf_file.read_bytes(), ConfigFileRecordable(conf_file)
    assert b"hunter2" not in recordable.dumps(record)
    with recordable.options(storage_options=place.options):
        record.save(place.url)
        shutil.rmtree(conf_file.parents[1])
        ConfigFileRecordable.load(place.url).save(place.url)  # A loaded one outlives its checkpoint.
        loaded = ConfigFileRecordable.load(place.url)
    monkeypatch.setenv("TEST_TOKEN", "other")
    assert (Path(loaded.conf_file).name, Path(loaded.conf_file).read_bytes()) == ("exp.conf", written)
    assert loaded.get_config() == {"rate": 2, "layers": 2, "token": "other"}


def test_restoring_a_file_record_points_it_at_the_stored_copy(tmp_path):
    (file := tmp_path / "exp.conf").write_text("rate = 1")
    (record := ConfigFileRecordable(file)).save(tmp_path / "exp")
    file.write_text("rate = 2")
    recordable.restore(record, tmp_path / "exp")
    assert (record.get_config()["rate"], file.read_text()) == (1, "rate = 2")


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield f"http://127.0.0.1:{server.getsockname()[1]}/a.conf"
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    "include", ['url("{url}")', '"{url}"', 'package("json:tool.py")', 'file("{outside}")']
)
def test_a_stored_file_includes_nothing_from_outside(tmp_path, listener, include):
    (file := tmp_path / "exp.conf").write_text("rate = 1")
    ConfigFileRecordable(file).save(tmp_path / "exp")
    line = "include " + include.format(url=listener, outside=file)
    rewrite(tmp_path / "exp", "exp.conf", "rate = 1", line)
    with pytest.raises(UntrustedError, match="includes"):
        ConfigFileRecordable.load(tmp_path / "exp").get_config()
    if not include.startswith("file"):
        file.write_text(line)
        with pytest.raises(UnsupportedError, match="never follows"):
            ConfigFileRecordable(file).save(tmp_path / "exp")


class Impostor:
    pass


def test_a_record_cannot_point_a_file_record_at_a_local_file(tmp_path):
    (private := tmp_path / "private.conf").write_text("token = hunter2")
    vars(impostor := Impostor()).update(conf_file=str(private), _origin={"file": str(private)})
    recordable.save(impostor, tmp_path / "exp")
    rewrite(
        tmp_path / "exp",
        "record.json",
        recordable.full_classname(Impostor),
        "recordable.ConfigFileRecordable",
    )
    with pytest.raises(RebuildError, match="without its file"):
        recordable.load(tmp_path / "exp").get_config()
