"""A `save` and a `load` that the user wrote."""

import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn

import recordable
from recordable import (
    CorruptError,
    MismatchError,
    RebuildError,
    Recordable,
    StorageError,
    UnsupportedError,
    full_classname,
)
from tests.processes import run_code
from tests.protocol.parts import Note, Scripted, Words, same_weights, tree

WRITTEN = [".count", "lists", "lists/empty", "lists/words.json"]


def test_own_methods_get_a_real_folder_on_every_store(place, tmp_path, monkeypatch):
    monkeypatch.chdir(working := Path(tempfile.mkdtemp(dir=tmp_path)))
    words = Words("a", "b")
    assert words.save(place.url, storage_options=place.options) is True
    loaded = Words.load(place.url, storage_options=place.options)
    assert (loaded.words, loaded.saw) == (["a", "b"], WRITTEN)
    assert not words.saved_in.parent.exists()
    assert tree(working) == []
    recordable.verify(place.url, storage_options=place.options)


def test_a_class_that_only_has_the_methods_is_a_record_too(place):
    with recordable.options(storage_options=place.options):
        recordable.save({"note": Note("hello"), "deep": [{"note": Note("again")}]}, place.url)
        loaded = recordable.load(place.url)
        files = recordable.inspect(place.url).files
    assert (loaded["note"].text, loaded["note"].saw) == ("hello", ["note.txt"])
    assert loaded["deep"][0]["note"].text == "again"
    assert f"builtins.dict/note/{full_classname(Note)}/note.txt" in files


def test_own_methods_work_through_a_stream():
    assert recordable.loads(recordable.dumps([Words("a"), Note("b")]))[0].saw == WRITTEN


def test_a_download_lasts_until_the_process_exits_and_no_longer(tmp_path):
    code = """
        import pathlib, recordable
        class Lazy(recordable.Recordable):
            def save(self, output_dir):
                (output_dir / "data").write_text("still here")
            @classmethod
            def load(cls, restore_dir):
                return restore_dir / "data"
        Lazy().save("memory://run/x")
        file = Lazy.load("memory://run/x")
        print(file.read_text(), file)
    """
    *text, file = run_code(code, TMPDIR=str(tmp_path)).split()
    assert text == ["still", "here"]
    assert Path(file).is_relative_to(tmp_path)
    assert tree(tmp_path) == []


def test_a_local_save_needs_no_temporary_folder_and_is_loaded_in_place(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    Words("a").save(tmp_path / "exp")
    assert Words.load(tmp_path / "exp").loaded_from == tmp_path / "exp" / full_classname(Words)


def test_load_sees_neither_stray_files_nor_those_of_an_earlier_save(tmp_path):
    Scripted(lambda folder: (folder / "old").write_text("1")).save(tmp_path)
    Scripted(lambda folder: (folder / "new").write_text("2")).save(tmp_path)
    (tmp_path / full_classname(Scripted) / ".DS_Store").write_text("")
    assert Scripted.load(tmp_path) == {"new": "2"}


def test_a_save_that_writes_nothing_loads(place):
    Scripted(lambda folder: True).save(place.url, storage_options=place.options)
    assert Scripted.load(place.url, storage_options=place.options) == {}


def test_files_named_like_the_librarys_own_are_just_files(tmp_path):
    names = ["manifest-000009-abcd.json", "record.json", "tensors-000.safetensors"]
    Scripted(lambda folder: [(folder / name).write_text(name) for name in names]).save(tmp_path)
    assert Scripted.load(tmp_path) == dict(zip(names, names, strict=True))


def _raise(folder):
    (folder / "half").write_text("")
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("write", "error", "message"),
    [
        (lambda folder: False, StorageError, "returned False"),
        (lambda folder: folder.with_suffix(".npz").write_text(""), UnsupportedError, "beside its directory"),
        (lambda folder: folder.write_text(""), UnsupportedError, "takes its directory for a file"),
        (shutil.rmtree, UnsupportedError, "removed its directory"),
        (_raise, ZeroDivisionError, None),
    ],
)
def test_a_failed_save_leaves_the_earlier_checkpoint_and_nothing_else(place, write, error, message):
    given = []
    with recordable.options(storage_options=place.options):
        Scripted(lambda folder: (folder / "good").write_text("1")).save(place.url)
        before = list(place.location.walk())
        with pytest.raises(error, match=message):
            Scripted(lambda folder: given.append(folder) or write(folder)).save(place.url)
        assert Scripted.load(place.url) == {"good": "1"}
    assert list(place.location.walk()) == before
    assert not given[0].parent.exists()


def test_a_changed_file_never_reaches_the_users_load(tmp_path):
    Words("a").save(tmp_path)
    next(tmp_path.rglob("words.json")).write_text('["b"]')
    with pytest.raises(CorruptError, match=r"words\.json"):
        Words.load(tmp_path)


@pytest.mark.parametrize("read", ["load", "method", "subfolder", "restore"])
def test_a_load_that_reads_in_place_starts_again_if_the_checkpoint_is_replaced(tmp_path, read):
    between = []

    class Pair(Recordable):
        def __init__(self, first, second):
            self.halves = first, second

        def save(self, output_dir):
            for name, half in zip("ab", self.halves, strict=True):
                (output_dir / name).write_text(half)

        @classmethod
        def load(cls, restore_dir):
            first = (restore_dir / "a").read_text()
            while between:
                between.pop()()
            return cls(first, (restore_dir / "b").read_text())

    Pair.__qualname__ = "Pair"  # A folder of the very name is read in place.
    recordable.save(target := {"pair": Pair("old", "old")}, tmp_path)
    between.append(lambda: recordable.save({"pair": Pair("new", "new")}, tmp_path))
    with recordable.options(aliases={full_classname(Pair): Pair}):
        reads = {
            "load": lambda: recordable.load(tmp_path)["pair"],
            "method": lambda: Pair.load(tmp_path / "builtins.dict/pair"),
            "subfolder": lambda: recordable.runtime_load_recordable_mapping(tmp_path / "builtins.dict")[
                "pair"
            ],
            "restore": lambda: recordable.restore(target, tmp_path) and target["pair"],
        }
        assert reads[read]().halves == ("new", "new")


def test_an_exception_from_the_users_load_comes_out_as_it_is(tmp_path):
    class Broken(Words):
        @classmethod
        def load(cls, restore_dir):
            return {}["missing"]

    Broken().save(tmp_path)
    with pytest.raises(KeyError, match="missing"):
        Broken.load(tmp_path)


def test_further_arguments_reach_the_methods_also_of_a_subclass(tmp_path):
    class Base(Recordable):
        def save(self, path, mark="."):
            (path / "text").write_text(mark)

        @classmethod
        def load(cls, path, *, times=1):
            return (path / "text").read_text() * times

    class Sub(Base):
        pass

    Sub().save(path=tmp_path, mark="!")
    with recordable.options(aliases={full_classname(Sub): Sub}):
        assert Sub.load(path=tmp_path, times=2) == Base.load(tmp_path, times=2) == "!!"


def test_a_record_from_before_its_class_had_methods_still_loads_but_drops_no_argument(tmp_path):
    class Item(Recordable):
        pass

    (item := Item()).size = 3
    item.save(tmp_path)

    class Item(Recordable):
        @classmethod
        def load(cls, restore_dir, scale=1):
            raise NotImplementedError

    assert Item.load(tmp_path).size == 3
    with pytest.raises(MismatchError, match="nothing would get these arguments"):
        Item.load(tmp_path, scale=2)


def test_a_renamed_class_finds_its_files_under_its_new_name(tmp_path):
    class Terms(Words):
        pass

    Words("a").save(tmp_path)
    loaded = recordable.load(tmp_path, aliases={full_classname(Words): Terms})
    assert (type(loaded), loaded.words) == (Terms, ["a"])
    with pytest.raises(RebuildError, match="has no `save` and classmethod `load` now"):
        recordable.load(tmp_path, aliases={full_classname(Words): dict})


def test_the_load_of_a_class_refuses_another_classs_folder(tmp_path):
    Words("a").save(tmp_path)
    assert Recordable.load(tmp_path).words == ["a"]
    with pytest.raises(MismatchError, match="Words, not a Scripted"):
        Scripted.load(tmp_path)
    with pytest.raises(MismatchError, match="replace=True"):
        Scripted(print).save(tmp_path)


class Exporter(nn.Linear):
    def save(self, path):
        raise NotImplementedError

    @classmethod
    def load(cls, path):
        raise NotImplementedError


class Row:
    def save(self):
        raise NotImplementedError

    @classmethod
    def load(cls, database, key):
        raise NotImplementedError


def test_unrelated_methods_of_these_names_are_left_alone():
    (row := Row()).key = 7
    module, loaded_row = recordable.loads(recordable.dumps([exporter := Exporter(2, 2), row]))
    assert same_weights(module, exporter)
    assert loaded_row.key == 7


def test_what_the_methods_draw_leaves_the_generators_as_they_were(tmp_path):
    before = torch.get_rng_state()
    Scripted(lambda folder: torch.rand(3)).save(tmp_path)
    assert torch.equal(torch.get_rng_state(), before)
