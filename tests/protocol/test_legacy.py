"""Programs in the style of the `codenets` project, and the folders that they left."""

import json
import shutil
import sys
import types

import pytest
import torch
from pyhocon import ConfigFactory
from torch import nn

import recordable
from recordable import (
    ConfigFileRecordable,
    CorruptError,
    DictRecordable,
    HoconConfigRecordable,
    MismatchError,
    NotFoundError,
    RebuildError,
    Recordable,
    RecordableMapping,
    RecordableTorchModule,
    RecordableTorchModuleMapping,
    UntrustedError,
    full_classname,
    instance_full_classname,
    runtime_import,
    runtime_load_recordable,
    runtime_load_recordable_mapping,
)
from tests.protocol.parts import Branches, Encoder, Session, Words, same_weights, train

pytestmark = pytest.mark.filterwarnings("ignore:.*older program")


class Wrapped(RecordableTorchModule):
    """Names a folder after the class of what it wraps, and finds that class again by listing."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)

    def save(self, output_dir):
        folder = output_dir / instance_full_classname(self) / instance_full_classname(self.inner)
        folder.mkdir(parents=True)
        torch.save(self.inner.state_dict(), folder / "weights.bin")
        return True

    @classmethod
    def load(cls, restore_dir):
        (folder,) = (restore_dir / full_classname(cls)).iterdir()
        inner = runtime_import(folder.name)(3, 3)
        inner.load_state_dict(torch.load(folder / "weights.bin"))
        return cls(inner)


class Trainee(Recordable):
    """A model, saved straight into this one's class folder, and its optimizer's file beside it."""

    def __init__(self, model):
        self.model, self.optimizer = model, torch.optim.AdamW(model.parameters())

    def save(self, output_dir):
        (folder := output_dir / instance_full_classname(self)).mkdir()
        self.model.save(folder)
        torch.save(self.optimizer.state_dict(), folder / "moments.pth")
        return True

    @classmethod
    def load(cls, restore_dir):
        loaded = cls(Branches.load(folder := restore_dir / full_classname(cls)))
        loaded.optimizer.load_state_dict(torch.load(folder / "moments.pth"))
        return loaded


@pytest.fixture
def context():
    trainee = Trainee(Branches(Wrapped(nn.Linear(3, 3)), Encoder()))
    train(trainee.model, trainee.optimizer)
    return Session(
        {
            "config": HoconConfigRecordable(ConfigFactory.parse_string("training { rate = 0.5 }")),
            "progress": DictRecordable({"epoch": 2, "best": float("inf")}),
            "trainee": trainee,
            "vocabulary": Words("def"),
        }
    )


def check_continues(loaded, context):
    for each in (loaded["trainee"], context["trainee"]):
        train(each.model, each.optimizer)
    assert same_weights(loaded["trainee"].model, context["trainee"].model)
    assert (type(loaded), loaded.epoch, loaded.vocabulary.words) == (Session, 2, ["def"])
    assert (loaded["config"].config["training.rate"], loaded["progress"]["best"]) == (0.5, float("inf"))


def put(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(content) if isinstance(content, str) else torch.save(content, file)
    return file


def write_as_an_older_program(context, folder):
    entries, trainee = folder / full_classname(Session), context["trainee"]
    put(
        entries / "config/codenets.recordable.HoconConfigRecordable/config.conf",
        "training {\n  rate = 0.5\n}",
    )
    put(
        entries / "progress/codenets.recordable.DictRecordable/state_dict.json",
        json.dumps(context["progress"]),
    )
    put(entries / "vocabulary" / full_classname(Words) / "lists/words.json", '["def"]')
    inside = entries / "trainee" / full_classname(Trainee)
    put(inside / "moments.pth", trainee.optimizer.state_dict())
    left, right = (inside / full_classname(Branches) / name for name in ("left", "right"))
    put(
        left / full_classname(Wrapped) / full_classname(nn.Linear) / "weights.bin",
        trainee.model.left.inner.state_dict(),
    )
    put(right / full_classname(Encoder) / "state_dict.pth", trainee.model.right.state_dict())


def test_such_a_program_saves_and_continues_on_every_store(place, context):
    with recordable.options(storage_options=place.options):
        assert context.save(place.url)
        check_continues(runtime_load_recordable(place.url), context)


def test_its_checkpoints_can_be_rotated_by_renaming(tmp_path, context):
    (tmp_path / "last_1").mkdir()
    context.save(tmp_path / "last_1")
    (tmp_path / "last_1").rename(tmp_path / "last_0")
    check_continues(Session.load(tmp_path / "last_0"), context)


def test_an_older_folder_opens_on_every_store_with_one_warning(place, context, tmp_path):
    write_as_an_older_program(context, older := tmp_path / "older")
    for file in filter(lambda path: path.is_file(), older.rglob("*")):
        target = place.location / file.relative_to(older).as_posix()
        target.store.make_folder(target.parent.path)
        target.store.publish(target.path, file.read_bytes())
    with pytest.warns(UserWarning, match="unverified") as caught:
        loaded = recordable.load(place.url, storage_options=place.options)
    assert len(caught) == 1
    check_continues(loaded, context)


def test_an_older_folder_can_be_saved_over(tmp_path, context):
    write_as_an_older_program(context, tmp_path)
    loaded = Session.load(tmp_path)
    with pytest.warns(UserWarning, match="no part of a checkpoint"):
        loaded.save(tmp_path)
    recordable.verify(tmp_path)
    check_continues(Session.load(tmp_path), context)


def test_parts_of_an_older_folder_load_and_restore(tmp_path, context):
    write_as_an_older_program(context, tmp_path)
    entries = tmp_path / full_classname(Session)
    assert DictRecordable.load(entries / "progress")["epoch"] == 2
    assert recordable.load(tmp_path, at="progress/epoch") == 2
    assert list(runtime_load_recordable_mapping(entries, ["config", "progress"])) == ["config", "progress"]
    recordable.restore(live := Encoder(), tmp_path, at="trainee/model/right")
    assert same_weights(live, context["trainee"].model.right)


def test_the_other_older_records_open(tmp_path):
    entries = tmp_path / "codenets.recordable.RecordableMapping"
    put(entries / "file/codenets.recordable.ConfigFileRecordable/exp.conf", "# why\nrate = 2")
    modules = entries / "modules/codenets.recordable.RecordableTorchModuleMapping"
    put(modules / "go" / full_classname(Encoder) / "state_dict.pth", (encoder := Encoder()).state_dict())
    put(entries / ".ipynb_checkpoints/stray.json", "{}")
    (entries / "none/codenets.recordable.NoneRecordable").mkdir(parents=True)
    loaded = RecordableMapping.load(tmp_path)
    kinds = [ConfigFileRecordable, RecordableTorchModuleMapping, recordable.NoneRecordable]
    assert list(map(type, loaded.values())) == kinds
    assert loaded["file"].get_config()["rate"] == 2
    assert same_weights(loaded["modules"].records["go"], encoder)


def test_of_several_classes_in_an_older_folder_each_loads_its_own(tmp_path):
    put(tmp_path / "codenets.recordable.DictRecordable/state_dict.json", '{"a": 1}')
    put(tmp_path / full_classname(Words) / "lists/words.json", '["b"]')
    assert (DictRecordable.load(tmp_path), Words.load(tmp_path).words) == ({"a": 1}, ["b"])
    with pytest.raises(MismatchError, match="several records"):
        recordable.load(tmp_path)


def test_a_whole_module_pickle_needs_permission_and_follows_aliases(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "bygone", bygone := types.ModuleType("bygone"))
    bygone.Encoder = type("Encoder", (Encoder,), {"__module__": "bygone"})
    put(tmp_path / "bygone.Encoder/model.bin", model := bygone.Encoder(5))
    monkeypatch.delitem(sys.modules, "bygone")
    with recordable.options(aliases={"bygone": Encoder.__module__}):
        with pytest.raises(UntrustedError, match="allow_pickle=True"):
            recordable.load(tmp_path)
        loaded = recordable.load(tmp_path, allow_pickle=True)
    assert type(loaded) is Encoder
    assert same_weights(loaded, model)


@pytest.mark.parametrize(
    ("cls", "name", "content", "error", "message"),
    [
        (Encoder, "state_dict.pth", "not a zip", CorruptError, r"state_dict\.pth"),
        (Encoder, "state_dict.pth", Words("a pickled object"), CorruptError, "[Ww]eights.only"),
        (Encoder, "state_dict.pth", {"other": torch.ones(1)}, MismatchError, "does not fit"),
        (Encoder, "other.txt", "", CorruptError, "is missing"),
        (RecordableMapping, "a/loose.txt", "", NotFoundError, "not a record"),
        (Recordable, "data", "", RebuildError, "Give the class a `load`"),
        (DictRecordable, "state_dict.json", '{"a": ', CorruptError, r"state_dict\.json"),
        (HoconConfigRecordable, "config.conf", 'include package("json:tool.py")', UntrustedError, "includes"),
    ],
)
def test_an_unusable_older_file_is_named(tmp_path, cls, name, content, error, message):
    folder = full_classname(cls) if cls is Encoder else f"codenets.{full_classname(cls)}"
    put(tmp_path / folder / name, content)
    with pytest.raises(error, match=message):
        recordable.load(tmp_path)


def test_an_older_folder_is_held_to_the_trust_rules(tmp_path):
    put(tmp_path / "subprocess.Popen/args", "")
    with pytest.raises(UntrustedError, match=r"subprocess\.Popen"):
        runtime_load_recordable(tmp_path)


@pytest.mark.parametrize("name", ["v1.0", "data.bak", "plain"])
def test_an_ordinary_folder_is_not_taken_for_an_older_one(tmp_path, name):
    put(tmp_path / name / "file", "")
    with pytest.raises(NotFoundError, match="holds no checkpoint"):
        recordable.load(tmp_path)


@pytest.mark.parametrize("load", [recordable.load, runtime_load_recordable, runtime_load_recordable_mapping])
@pytest.mark.parametrize("root", ["context", "own", "module", "dict", "bare"])
def test_a_copy_without_its_manifest_is_never_an_older_folder(tmp_path, context, root, load):
    if root == "bare":
        recordable.save_recordable_mapping(tmp_path, context)
    else:
        {"context": context, "own": Words(), "module": Encoder(), "dict": context["progress"]}[root].save(
            tmp_path
        )
    next(tmp_path.glob("manifest-*")).unlink()
    with pytest.raises(CorruptError, match="partly copied"):
        load(tmp_path)
    if root in ("context", "module", "dict"):  # The library's other files give it away too.
        for record in tmp_path.rglob("*record.json"):
            record.unlink()
        with pytest.raises(CorruptError, match="partly copied"):
            load(tmp_path)


def test_a_copy_that_lacks_an_entry_does_not_load_without_it(tmp_path, context):
    context.save(tmp_path)
    shutil.rmtree(tmp_path / full_classname(Session) / "trainee" / full_classname(Trainee))
    with pytest.raises(CorruptError, match="is missing"):
        Session.load(tmp_path)
