import collections
import copy
import json

import numpy as np
import pytest
import torch
from torch import nn

import recordable
from tests.codecs import kinds
from tests.codecs.likeness import NOTHING_TO_REPORT, assert_same, copy_of, restored


def job(classes=3):
    model = kinds.Net(classes)
    config = {"sizes": [1, {2: "two"}], "point": kinds.Point(1, 2), "settings": kinds.Settings(classes)}
    return {"model": model, "optimizer": kinds.stepped(model), "teacher": kinds.Net(), "config": config}


@pytest.fixture
def saved(tmp_path):
    recordable.save(state := job(), tmp_path)
    return state


def spoil(folder, *entries):
    """Any read of these entries' tensors now fails."""
    for entry in entries:
        files = list(folder.glob(f"*/{entry}/*/*.safetensors"))
        assert files
        for file in files:
            file.unlink()


@pytest.mark.parametrize(
    ("at", "part"),
    [
        ("model", lambda state: state["model"]),
        ("model/encoder/1", lambda state: state["model"].encoder[1]),
        (("model", "encoder", "1"), lambda state: state["model"].encoder[1]),
        ("model/head/weight", lambda state: state["model"].head.weight),
        ("model/head/in_features", lambda state: 4),
        ("config/sizes/1/2", lambda state: "two"),
        (("config", "sizes", 1, 2), lambda state: "two"),
        ("config/point/y", lambda state: 2),
        ("/config/settings/rate/", lambda state: 3),
    ],
)
def test_at_returns_that_part_and_reads_no_other_entry(at, part, saved, tmp_path):
    spoil(tmp_path, "optimizer", "teacher")
    assert_same(part(saved), recordable.load(tmp_path, at=at))


def test_only_returns_those_entries_in_their_saved_order_and_reads_no_other(saved, tmp_path):
    spoil(tmp_path, "optimizer", "teacher")
    loaded = recordable.load(tmp_path, only=["config/point", "model"])
    assert_same({"model": saved["model"], "config": {"point": kinds.Point(1, 2)}}, loaded)


def test_an_entry_brings_along_what_it_refers_to(saved, tmp_path):
    spoil(tmp_path, "teacher")
    optimizer = recordable.load(tmp_path, at="optimizer")
    assert_same(list(saved["model"].parameters()), optimizer.param_groups[0]["params"])


def test_a_small_entry_loads_without_parsing_its_large_siblings(tmp_path):
    def make(n):
        log, table = [n] * 1000, dict.fromkeys(range(1000), n)
        ordered = collections.OrderedDict(table, log=log)
        return {"step": n, "log": log, "table": table, "ordered": ordered, "again": [log]}

    live = make(0)
    restored(live, make(1), tmp_path)
    assert_same(make(1), live)
    assert_same(make(1), recordable.load(tmp_path))
    assert recordable.load(tmp_path, only=["table/7"]) == {"table": {7: 1}}
    records = list(tmp_path.glob("*/*/*/record.json"))
    for file in records:
        file.unlink()
    assert len(records) == 3 and recordable.load(tmp_path, at="step") == 1


def test_a_dict_recordable_stays_one_file_however_large_its_entries(tmp_path):
    recordable.save(recordable.DictRecordable({"log": [0] * 1000}), tmp_path)
    assert json.loads(next(tmp_path.rglob("state_dict.json")).read_text()) == {"log": [0] * 1000}


def test_only_keeps_the_class_of_the_mapping():
    assert_same(collections.OrderedDict(b=2), copy_of(collections.OrderedDict(a=1, b=2), only=["b"]))
    assert list(copy_of(nn.ModuleDict({"a": nn.ReLU(), "b": nn.Tanh()}), only=["b"])) == ["b"]


def test_what_is_left_out_needs_neither_trust_nor_its_class():
    class Local:
        pass

    assert copy_of({"a": 1, "local": Local(), "untrusted": torch.load}, only=["a"]) == {"a": 1}


@pytest.mark.parametrize(
    "keywords",
    [
        *({"at": at} for at in ("modle", "model/hed", "config/sizes/5", "model/head/weight/nope")),
        *({"only": [each]} for each in ("modle", "config/nope", "config/sizes/0/nope", "model/nope")),
    ],
    ids=str,
)
def test_a_selector_that_matches_nothing_raises(keywords, saved, tmp_path):
    with pytest.raises(recordable.NotFoundError):
        recordable.load(tmp_path, **keywords)
    with pytest.raises(recordable.NotFoundError):
        recordable.restore(job(), tmp_path, **keywords)


@pytest.mark.parametrize("exclude", ["modle", "model/hed", "optimizer/state"])
def test_an_exclusion_that_would_not_be_honoured_raises_before_any_change(exclude, saved, tmp_path):
    live = job()
    before = copy.deepcopy(live["model"].state_dict())
    with pytest.raises(recordable.NotFoundError, match=exclude):
        recordable.restore(live, tmp_path, exclude=[exclude])
    assert_same(before, live["model"].state_dict())


def test_fine_tuning_restores_all_but_the_head_and_reads_only_the_model(saved, tmp_path):
    spoil(tmp_path, "optimizer", "teacher")
    live = kinds.Net(classes=10)
    head = copy.deepcopy(live.head)
    assert recordable.restore(live, tmp_path, at="model", exclude=["head"]) == NOTHING_TO_REPORT
    assert_same(saved["model"].encoder.state_dict(), live.encoder.state_dict())
    assert_same(head, live.head)


def test_a_submodule_restores_by_itself(saved, tmp_path):
    live = kinds.Net().encoder
    recordable.restore(live, tmp_path, at="model/encoder")
    assert_same(saved["model"].encoder.state_dict(), live.state_dict())


@pytest.mark.parametrize("keywords", [{"only": ["model"]}, {"exclude": ["optimizer", "teacher", "config"]}])
def test_restore_leaves_the_other_entries_unchanged_and_unread(keywords, saved, tmp_path):
    spoil(tmp_path, "optimizer", "teacher")
    live = job() | {"config": "mine"}
    teacher = copy.deepcopy(live["teacher"])
    recordable.restore(live, tmp_path, **keywords)
    assert_same(saved["model"].state_dict(), live["model"].state_dict())
    assert_same(teacher, live["teacher"])
    assert live["config"] == "mine"


def test_an_excluded_head_stays_tied_to_a_restored_embedding(tmp_path):
    saved, live = kinds.Tied(), kinds.Tied()
    restored(live, saved, tmp_path, exclude=["head"])
    assert live.head.weight is live.embedding.weight and torch.equal(live.head.weight, saved.embedding.weight)


def test_selectors_reach_into_lists_and_dataclasses(tmp_path):
    live = {"items": [0, 0, 0], "settings": kinds.Settings(0, [])}
    saved = {"items": [1, 2, 3], "settings": kinds.Settings(1, ["a"])}
    restored(live, saved, tmp_path, exclude=["items/1", "settings/rate"])
    assert live == {"items": [1, 0, 3], "settings": kinds.Settings(0, ["a"])}


def test_a_selector_inside_something_that_is_replaced_whole_raises(tmp_path):
    with pytest.raises(recordable.NotFoundError, match="extra/a"):
        restored({"extra": None}, {"extra": {"a": 1, "b": 2}}, tmp_path, only=["extra/a"])


def test_leaving_out_an_item_that_the_target_lacks_never_shifts_the_others(tmp_path):
    with pytest.raises(recordable.MismatchError, match="items/0"):
        restored({"items": []}, {"items": [1, 2]}, tmp_path, only=["items/1"])


def test_excluded_data_is_not_read(tmp_path):
    np.savez(tmp_path / "data.npz", rows=np.ones(2))
    with np.load(tmp_path / "data.npz") as closed:
        live = {"step": 1, "data": closed}
    assert restored(live, {"step": 2, "data": {}}, tmp_path / "exp", exclude=["data"]) == NOTHING_TO_REPORT
    assert live["step"] == 2


def test_a_generator_is_restored_although_excluded_settings_hold_it_too(tmp_path):
    generators = [torch.Generator().manual_seed(seed) for seed in (1, 2)]
    live, saved = ({"settings": {"generator": each}, "generator": each} for each in generators)
    assert restored(live, saved, tmp_path, exclude=["settings"]) == NOTHING_TO_REPORT
    assert generators[0].initial_seed() == 2
