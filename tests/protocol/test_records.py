"""The built-in records and functions."""

import abc
import collections
import copy
import dataclasses
import json
import os.path
import pickle
import typing

import pytest
import torch
from torch import nn

import recordable
from recordable import (
    CorruptError,
    DictRecordable,
    MismatchError,
    NoneRecordable,
    NotFoundError,
    RebuildError,
    Recordable,
    RecordableMapping,
    RecordableTorchModuleMapping,
    full_classname,
    instance_full_classname,
    runtime_import,
    runtime_load_recordable,
    runtime_load_recordable_mapping,
    runtime_load_recordable_module,
    save_recordable_mapping,
)
from tests.processes import ROOT, run, run_code
from tests.protocol.parts import Branches, Encoder, Note, OwnNet, Session, Words, same_weights


def session(epoch=3, word="a"):
    return Session({"progress": DictRecordable({"epoch": epoch}), "vocabulary": Words(word)})


def test_a_dict_is_readable_json_and_keeps_its_types(tmp_path):
    DictRecordable(state := {"epoch": 3, "loss": float("inf"), "shape": (2, 3)}).save(tmp_path)
    loaded = DictRecordable.load(tmp_path)
    assert (type(loaded), loaded) == (DictRecordable, state)
    assert json.loads((tmp_path / "recordable.DictRecordable/state_dict.json").read_text())["epoch"] == 3


@pytest.mark.parametrize("state", [{}, {0: "a", "0": "b"}, {"$": "ref", "$id": 1}, {"w": [[1], {"x": None}]}])
def test_a_dict_holds_any_keys(state):
    assert recordable.loads(recordable.dumps(DictRecordable(state))) == state


def test_a_mapping_keeps_its_order_its_empty_entries_and_only_the_keys_last_saved(place):
    with recordable.options(storage_options=place.options):
        RecordableMapping({"gone": Words("a"), "z": NoneRecordable()}).save(place.url)
        RecordableMapping({"z": NoneRecordable(), "../a": Words("b"), "e": RecordableMapping({})}).save(
            place.url
        )
        loaded = RecordableMapping.load(place.url)
    assert list(loaded) == ["z", "../a", "e"]
    assert list(map(type, loaded.values())) == [NoneRecordable, Words, RecordableMapping]


def test_a_mapping_subclass_is_rebuilt_by_its_constructor(tmp_path):
    (saved := session()).save(tmp_path)
    saved["progress"]["epoch"] = 4
    saved.save(tmp_path)
    generator = torch.get_rng_state()
    loaded = RecordableMapping.load(tmp_path)
    assert (type(loaded), loaded.epoch) == (Session, 4)
    assert loaded.vocabulary is loaded["vocabulary"]
    assert torch.equal(torch.get_rng_state(), generator)


def test_restoring_a_mapping_subclass_leaves_no_attribute_stale(tmp_path):
    session(epoch=9, word="saved").save(tmp_path)
    live = session()
    progress = live["progress"]
    recordable.restore(live, tmp_path)
    assert (live.epoch, live.vocabulary.words) == (9, ["saved"])
    assert live["progress"] is progress


class Sized(RecordableMapping):
    def __init__(self, width, height):
        super().__init__({"size": DictRecordable({"width": width, "height": height})})
        self.size = self["size"]


def test_a_mapping_with_another_constructor_can_only_be_restored(tmp_path):
    Sized(1, 2).save(tmp_path)
    with pytest.raises(RebuildError, match=r"rebuilt as cls\(records\)"):
        Sized.load(tmp_path)
    recordable.restore(live := Sized(0, 0), tmp_path)
    assert live.size == {"width": 1, "height": 2}


class Rebuilding(RecordableMapping):
    def __init__(self, config):
        super().__init__({"model": Encoder(config.get("width", 3))})
        self.config = config


def test_a_constructor_that_throws_the_stored_weights_away_is_an_error(tmp_path):
    Rebuilding({}).save(tmp_path)
    with pytest.raises(RebuildError, match=r"new objects in place of \['model'\]"):
        Rebuilding.load(tmp_path)
    with pytest.raises(RebuildError, match="new objects"):
        recordable.restore(Rebuilding({}), tmp_path)


def test_a_module_saves_itself_whatever_its_constructor_takes(tmp_path):
    assert (model := Encoder(width=7).eval()).save(tmp_path) is True
    loaded = Encoder.load(tmp_path)
    assert same_weights(loaded, model)
    assert not loaded.training


def test_a_module_mapping_gives_each_module_a_folder(tmp_path):
    modules = RecordableTorchModuleMapping({"python": Encoder(2), "go": OwnNet(), "plain": nn.Linear(1, 1)})
    modules.save(tmp_path)
    loaded = runtime_load_recordable_module(tmp_path)
    folder = tmp_path / "recordable.RecordableTorchModuleMapping"
    assert same_weights(loaded, modules)
    assert dict(loaded.records) == dict(loaded.items())
    assert same_weights(Encoder.load(folder / "python"), modules["python"])
    assert list(runtime_load_recordable_mapping(folder)) == ["python", "go", "plain"]


def test_the_loaders_check_the_kind_of_record(tmp_path):
    recordable.save({"note": Note("a"), "layer": nn.Linear(1, 1)}, tmp_path)
    assert runtime_load_recordable(tmp_path / "builtins.dict/note").text == "a"
    assert type(runtime_load_recordable_module(tmp_path / "builtins.dict/layer")) is nn.Linear
    with pytest.raises(MismatchError, match=r"Note, not a torch\.nn\.Module"):
        runtime_load_recordable_module(tmp_path / "builtins.dict/note")
    with pytest.raises(MismatchError, match="not a Recordable"):
        runtime_load_recordable(tmp_path)
    with pytest.raises(MismatchError, match="holds no mapping"):
        Words().save(tmp_path / "words") and runtime_load_recordable_mapping(tmp_path / "words")


def test_a_bare_mapping_is_one_commit_with_a_subfolder_for_each_key(place):
    with recordable.options(storage_options=place.options):
        save_recordable_mapping(place.url, {"old": Words("old")})
        assert save_recordable_mapping(place.url, {"b": Words("b"), "a": Encoder(), (1, 2): NoneRecordable()})
        assert list(runtime_load_recordable_mapping(place.url)) == ["b", "a", (1, 2)]
        assert list(runtime_load_recordable_mapping(place.url, ["a", (1, 2), "absent"])) == ["a", (1, 2)]
        assert Words.load(f"{place.url}/b").words == recordable.load(place.url)["b"].words == ["b"]
        assert f"a/{full_classname(Encoder)}/record.json" in recordable.inspect(place.url).files


def test_accepted_keys_spare_the_other_entries_and_the_constructor(tmp_path):
    session().save(tmp_path)
    next(tmp_path.rglob("words.json")).unlink()
    assert runtime_load_recordable_mapping(tmp_path, accepted_keys=["progress"]) == {"progress": {"epoch": 3}}
    with pytest.raises(CorruptError, match=r"words\.json"):
        runtime_load_recordable_mapping(tmp_path)


def test_separate_saves_in_one_folder_load_as_a_mapping(place):
    with recordable.options(storage_options=place.options):
        with pytest.raises(NotFoundError):
            runtime_load_recordable_mapping(place.url)
        for name in "ba":
            Words(name).save(f"{place.url}/{name}")
        loaded = runtime_load_recordable_mapping(place.url)
    assert {key: each.words for key, each in loaded.items()} == {"a": ["a"], "b": ["b"]}


def test_an_empty_mapping_and_an_empty_folder_have_no_entries(tmp_path):
    assert runtime_load_recordable_mapping(tmp_path) == {}
    save_recordable_mapping(tmp_path, {})
    assert runtime_load_recordable_mapping(tmp_path) == {}


def test_a_records_subfolder_loads_directly(place):
    model = Branches(Encoder(), OwnNet())
    with recordable.options(storage_options=place.options):
        RecordableMapping({"model": model, "words": Words("a")}).save(place.url)
        entries = f"{place.url}/recordable.RecordableMapping"
        assert Words.load(f"{entries}/words").words == ["a"]
        assert recordable.load(f"{entries}/words/{full_classname(Words)}").words == ["a"]
        assert same_weights(OwnNet.load(f"{entries}/model/{full_classname(Branches)}/right"), model.right)
        with pytest.raises(NotFoundError, match="not a record"):
            recordable.load(f"{entries}/words/{full_classname(Words)}/lists")


class Outer:
    class Inner(Recordable):
        pass


def test_names_lead_back_to_their_classes():
    assert full_classname(Outer.Inner) == instance_full_classname(Outer.Inner()) == f"{__name__}.Outer.Inner"
    for each in (Outer.Inner, nn.Linear, DictRecordable, collections.OrderedDict):
        assert runtime_import(full_classname(each)) is each
    assert runtime_import("os.path.join") is os.path.join
    assert runtime_import("codenets.recordable.DictRecordable") is DictRecordable
    with pytest.raises(RebuildError, match="has no Absent"):
        runtime_import("collections.Absent")


T = typing.TypeVar("T")


class Table(Recordable, typing.Dict):  # noqa: UP006
    def __init__(self, state):
        super().__init__(state)


class Wrapper(typing.Generic[T], recordable.RecordableTorchModule):
    pass


@dataclasses.dataclass(frozen=True, slots=True)
class Point(Recordable):
    x: int


def test_recordable_mixes_with_other_bases(tmp_path):
    class Abstract(Recordable, abc.ABC):
        @abc.abstractmethod
        def save(self, output_dir): ...

    with pytest.raises(TypeError, match="abstract"):
        Abstract()
    table, wrapper, point = recordable.loads(recordable.dumps([Table({"a": 1}), Wrapper[int](), Point(2)]))
    assert (table, type(table), type(wrapper), point) == ({"a": 1}, Table, Wrapper, Point(2))


def test_records_can_be_copied_and_pickled():
    for each in (DictRecordable({"a": 1}), RecordableMapping({"a": DictRecordable({})})):
        assert copy.deepcopy(each) == pickle.loads(pickle.dumps(each)) == each


def test_records_without_tensors_need_no_torch(tmp_path):
    code = """
        import sys, recordable
        records = {"a": recordable.DictRecordable({"n": 1}), "b": recordable.NoneRecordable()}
        recordable.RecordableMapping(records).save(sys.argv[1])
        print(recordable.runtime_load_recordable(sys.argv[1]), {"torch", "gcsfs"} & {*sys.modules})
    """
    assert run_code(code, tmp_path).strip() == "{'a': {'n': 1}, 'b': NoneRecordable()} set()"


def test_a_type_checker_accepts_structural_use_and_nothing_less(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nstrict = True\nignore_missing_imports = True\nfollow_imports = skip\n"
        "[mypy-recordable,recordable.protocol.base]\nfollow_imports = silent\n"
    )
    (tmp_path / "use.py").write_text(
        """\
from pathlib import Path
from recordable import Recordable
class Shaped:
    def save(self, output_dir: Path | str) -> bool: return True
    @classmethod
    def load(cls, restore_dir: Path | str) -> "Shaped": return cls()
class Heir(Recordable): ...
records: list[Recordable] = [Shaped(), Heir()]
heir: Heir = Heir.load("exp")
print(isinstance(heir, Recordable))
wrong: Recordable = object()
"""
    )
    report = run("-m", "mypy", "use.py", cwd=tmp_path, check=False, MYPYPATH=str(ROOT)).stdout
    assert [line.split(":")[1] for line in report.splitlines() if ": error" in line] == ["11"], report
