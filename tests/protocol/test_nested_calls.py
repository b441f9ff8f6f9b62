"""Saves inside a `save`, and what refers into a module that saved itself."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import recordable
from recordable import (
    DictRecordable,
    RebuildError,
    Recordable,
    RecordableTorchModuleMapping,
    full_classname,
    runtime_load_recordable,
    runtime_load_recordable_mapping,
    save_recordable_mapping,
)
from tests.protocol.parts import (
    Branches,
    Encoder,
    Labelled,
    OwnNet,
    Scripted,
    Words,
    same_weights,
    train,
    tree,
)


def manifests(place):
    return [entry.name for entry in place.location.walk() if "manifest" in entry.name]


def test_nested_saves_are_one_commit(place):
    model = Branches(Branches(Encoder(), OwnNet()), Labelled())
    model.save(place.url, storage_options=place.options)
    loaded = Branches.load(place.url, storage_options=place.options)
    assert same_weights(loaded, model)
    assert len(manifests(place)) == 1


def test_the_files_of_super_save_exist_when_it_returns(tmp_path):
    (model := Labelled(5)).save(tmp_path)
    loaded = Labelled.load(tmp_path)
    assert same_weights(loaded, model)
    assert loaded.label == "beside 2 files"


def test_a_child_that_fails_fails_the_whole_save(tmp_path):
    Scripted(lambda folder: Words("a").save(folder / "child")).save(tmp_path)
    before = Scripted.load(tmp_path)
    with pytest.raises(recordable.StorageError, match="returned False"):
        Scripted(lambda folder: Scripted(lambda _: False).save(folder / "child")).save(tmp_path)
    assert Scripted.load(tmp_path) == before != {}


def test_a_save_elsewhere_is_a_checkpoint_of_its_own(tmp_path):
    Scripted(lambda folder: Words("a").save(tmp_path / "other")).save(tmp_path / "exp")
    assert Words.load(tmp_path / "other").words == ["a"]
    assert Scripted.load(tmp_path / "exp") == {}


class OnlySave(Encoder):
    def save(self, output_dir):
        self.saves = getattr(self, "saves", 0) + 1
        return super().save(output_dir)


class OnlyLoad(Encoder):
    @classmethod
    def load(cls, restore_dir):
        return super().load(restore_dir).eval()


def test_either_method_may_be_overridden_alone(place):
    with recordable.options(storage_options=place.options):
        recordable.save([OnlySave(), OnlyLoad()], place.url)
        counted, evaluating = recordable.load(place.url)
    assert (counted.saves, evaluating.training) == (1, False)


class Crowded(Recordable):
    """Several records, two mappings and a file of its own, all in one folder."""

    def save(self, output_dir):
        Words("a").save(output_dir / "both")
        DictRecordable({"n": 1}).save(output_dir / "both")
        save_recordable_mapping(output_dir / "many", {"x": Words("x"), "plain": 1})
        save_recordable_mapping(output_dir / "many", {"y": Words("y"), "plain": 2})
        Words("z").save(output_dir / "many" / "z")
        (output_dir / "many" / "readme.txt").write_text("")

    @classmethod
    def load(cls, restore_dir):
        with pytest.raises(recordable.MismatchError, match="several records"):
            runtime_load_recordable(restore_dir / "both")
        both = Words.load(restore_dir / "both"), DictRecordable.load(restore_dir / "both")
        return *both, runtime_load_recordable_mapping(restore_dir / "many")


def test_records_may_share_a_folder_inside_a_save(place):
    with recordable.options(storage_options=place.options):
        Crowded().save(place.url)
        words, numbers, many = Crowded.load(place.url)
        directly = runtime_load_recordable_mapping(f"{place.url}/{full_classname(Crowded)}/many", ["y", "z"])
        assert DictRecordable.load(f"{place.url}/{full_classname(Crowded)}/both") == numbers == {"n": 1}
    assert words.words == ["a"]
    assert many.pop("plain") == 2
    assert {key: each.words for key, each in many.items()} == {"x": ["x"], "y": ["y"], "z": ["z"]}
    assert list(directly) == ["y", "z"]


class Threaded(Recordable):
    def save(self, output_dir):
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda name: Words(name).save(output_dir / name), "ab"))

    @classmethod
    def load(cls, restore_dir):
        with ThreadPoolExecutor() as pool:
            in_threads = pool.map(
                Words.load, [restore_dir / name for name in sorted(os.listdir(restore_dir))]
            )
        return [
            *in_threads,
            Words.load(restore_dir / "a"),
            *runtime_load_recordable_mapping(restore_dir).values(),
        ]


def test_children_may_be_saved_and_loaded_on_other_threads(place):
    Threaded().save(place.url, storage_options=place.options)
    loaded = Threaded.load(place.url, storage_options=place.options)
    assert [each.words[0] for each in loaded] == list("abaab")


def test_a_gap_inside_a_joined_save_warns_once_and_can_be_provided(tmp_path):
    model = Branches(Encoder(), Encoder())
    model.left.activation = lambda x: x
    with pytest.warns(UserWarning, match="model/left/activation") as caught:
        recordable.save({"model": model}, tmp_path)
    assert len(caught) == 1
    with pytest.raises(RebuildError, match="model/left/activation"):
        recordable.load(tmp_path)
    assert recordable.load(tmp_path, provide={"model/left/activation": abs})["model"].left.activation is abs


MODELS = {
    "own files": OwnNet,
    "super": Labelled,
    "children": lambda: Branches(Encoder(), OwnNet()),
    "inside a plain module": lambda: nn.Sequential(nn.Linear(3, 3), OwnNet()),
    "inside a mapping": lambda: nn.Sequential(Branches(OwnNet(), Labelled()), Encoder()),
}


def trained(make):
    model = make()
    state = {"optimizer": torch.optim.Adam(model.parameters(), lr=0.1), "model": model}
    train(model, state["optimizer"])
    return state


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_an_optimizer_goes_on_training_a_module_that_saved_itself(tmp_path, make):
    recordable.save(state := trained(make), tmp_path)
    loaded, live = recordable.load(tmp_path), trained(make)
    held = live["model"]
    recordable.restore(live, tmp_path)
    for each in (state, loaded, live):
        train(each["model"], each["optimizer"])
    assert same_weights(loaded["model"], state["model"])
    assert same_weights(held, state["model"])


def test_an_optimizer_alone_brings_the_parameters_that_it_needs(tmp_path):
    recordable.save(state := trained(OwnNet), tmp_path)
    parameters = recordable.load(tmp_path, at="optimizer").param_groups[0]["params"]
    assert all(map(torch.equal, parameters, state["model"].parameters()))


def test_a_load_that_loses_a_parameter_is_refused(tmp_path):
    class Forgetful(OwnNet):
        @classmethod
        def load(cls, restore_dir):
            return Encoder()

    recordable.save(trained(OwnNet), tmp_path)
    with pytest.raises(RebuildError, match=r"has no layers\.0\.weight"):
        recordable.load(tmp_path, aliases={full_classname(OwnNet): Forgetful})


def test_a_load_that_changes_a_dtype_under_an_optimizer_warns(tmp_path):
    model = OwnNet().double()
    recordable.save([model, torch.optim.Adam(model.parameters())], tmp_path)
    with pytest.warns(UserWarning, match="float32, and it was float64"):
        recordable.load(tmp_path)


class Counting(recordable.RecordableMapping):
    def save(self, output_dir):
        self["saves"] += 1
        return super().save(output_dir)


def test_a_mapping_that_only_overrides_save_resumes_in_place(tmp_path):
    saved, live = (Counting({"saves": 0, **trained(OwnNet)}) for _ in range(2))
    held = dict(live)
    with recordable.Run(tmp_path) as run:
        run.save(1, saved)
        assert run.resume(live) == live["saves"] == 1
    for each in (saved, held):
        train(each["model"], each["optimizer"])
    assert same_weights(held["model"], saved["model"])


class OneByOne(Branches):
    def save(self, output_dir):
        return self.left.save(output_dir / "left") and self.right.save(output_dir / "right")

    @classmethod
    def load(cls, restore_dir):
        return cls(
            runtime_load_recordable(restore_dir / "left"), runtime_load_recordable(restore_dir / "right")
        )


@pytest.mark.parametrize("cls", [Branches, OneByOne])
def test_a_weight_tied_between_children_stays_one_parameter(tmp_path, cls):
    model = cls(Encoder(), Encoder())
    model.right.layer.weight = model.left.layer.weight
    model.save(tmp_path)
    loaded = cls.load(tmp_path)
    assert loaded.right.layer.weight is loaded.left.layer.weight
    assert loaded.right.layer.bias is not loaded.left.layer.bias


@pytest.mark.parametrize(
    "pair", [lambda a, b: RecordableTorchModuleMapping({"a": a, "b": b}), Branches, OneByOne]
)
def test_a_weight_tied_between_modules_with_their_own_files_stays_one_parameter(tmp_path, pair):
    one, other = OwnNet(), OwnNet()
    other.layers[0].weight = one.layers[0].weight
    pair(one, other).save(tmp_path)
    one, other = recordable.load(tmp_path).children()
    assert other.layers[0].weight is one.layers[0].weight


def test_a_part_of_a_module_that_saved_itself_can_be_loaded_or_restored(tmp_path):
    recordable.save({"model": (model := Branches(Encoder(), OwnNet()))}, tmp_path)
    assert same_weights(recordable.load(tmp_path, at="model/right"), model.right)
    live = Branches(Encoder(), OwnNet())
    left = copy.deepcopy(live.left)
    recordable.restore(live, tmp_path, at="model", exclude=["left"])
    assert same_weights(live.right, model.right)
    assert same_weights(live.left, left)


def test_a_background_save_holds_the_files_as_they_were_when_it_was_called(tmp_path):
    state = {"words": Words("early"), "model": OwnNet()}
    with recordable.Run(tmp_path, background=True) as run:
        run.save(1, state)
        state["words"].words = ["late"]
    with recordable.Run(tmp_path) as run:
        assert run.resume(state) == 1
    assert state["words"].words == ["early"]
    assert not [name for name in tree(tmp_path) if ".recordable-" in name]
