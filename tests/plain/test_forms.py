"""What `load(plain=True)` gives for each kind of value."""

import collections
import datetime as dt
import enum
import io

import pytest
import torch
from pyhocon import ConfigFactory
from torch import nn
from torch.optim import lr_scheduler

import recordable
from tests.codecs import subclasses
from tests.codecs.likeness import assert_same
from tests.format import goldens, parts
from tests.format.making import filled, ramp


def plain(value, **keywords):
    return recordable.loads(recordable.dumps(value), plain=True, **keywords)


def golden(name, tmp_path, **keywords):
    return recordable.load(goldens.folder_of(name, tmp_path), plain=True, **keywords)


class Mode(enum.Enum):
    RED = 1


class Zone(dt.tzinfo):
    def utcoffset(self, when):
        return dt.timedelta(hours=1)


def job(seed):
    torch.manual_seed(seed)
    model = parts.Tagger()
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    phases = [lr_scheduler.LinearLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [2, 2, 3])]
    scheduler = lr_scheduler.SequentialLR(optimizer, phases, [2])
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(state, count):
    for _ in range(count):
        state["optimizer"].zero_grad()
        state["model"](torch.arange(4)).square().sum().backward()
        state["optimizer"].step()
        state["scheduler"].step()


def test_training_goes_on_exactly_after_load_state_dict():
    saved, other = job(0), job(1)
    train(saved, 3)
    for name, state in plain(saved).items():
        other[name].load_state_dict(state)
    for each in (saved, other):
        train(each, 4)
    torch.testing.assert_close(other["model"].state_dict(), saved["model"].state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("at", [None, "0"])
def test_layers_that_go_by_their_version_take_their_state_dict(at):
    def build(seed):
        torch.manual_seed(seed)
        inner = nn.ModuleList([nn.Linear(2, 2), nn.utils.spectral_norm(nn.Conv1d(2, 2, 1))])
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(inner)).eval()

    saved, other = build(0), build(1)
    other.get_submodule(at or "").load_state_dict(plain(saved, at=at))
    for ours, theirs in zip(saved[0], other[0], strict=True):
        torch.testing.assert_close(ours(ramp(2, 2, 2)), theirs(ramp(2, 2, 2)), rtol=0, atol=0)


def test_a_saved_state_dict_keeps_its_versions():
    state = nn.BatchNorm1d(2).state_dict()
    assert plain(state)._metadata == state._metadata


def test_wrappers_leave_no_prefix():
    model = nn.DataParallel(nn.Sequential(nn.DataParallel(nn.Linear(2, 2))))
    assert list(plain(model)) == ["0.weight", "0.bias"]
    assert list(plain(model, at="0")) == ["weight", "bias"]


def test_ties_views_and_cycles_stay():
    model, base, settings = parts.Tagger(), ramp(4), parts.Settings("a", 1)
    settings.name = (settings,)
    loaded = plain({"model": model, "bias": model.head.bias, "views": [base, base[2:]], "settings": settings})
    assert loaded["model"]["head.weight"] is loaded["model"]["embedding.weight"]
    assert loaded["bias"] is loaded["model"]["head.bias"] and type(loaded["bias"]) is torch.Tensor
    assert loaded["views"][1].data_ptr() == loaded["views"][0][2:].data_ptr()
    assert loaded["settings"]["name"][0] is loaded["settings"]


def test_a_long_chain_of_references_loads():
    chain = [parts.Settings(None, 0)]
    for index in range(1, 1500):
        chain.append(parts.Settings(chain[-1], index))
    link = plain(chain, at="1499")
    while link["name"]:
        link = link["name"]
    assert link["rate"] == 0


def test_objects_code_and_gaps():
    model = nn.Identity()
    model.act = lambda value: value
    with pytest.warns(UserWarning, match="act"):
        assert plain(model, at="act") is None
    refusal = parts.Refusal("bad")
    refusal.call = "mine"
    values = [parts.Settings("a", 0.5), parts.Pair(1, 2), parts.double, Mode.RED, parts.Point(1, 2), refusal]
    assert plain(values) == [
        {"name": "a", "rate": 0.5},
        {"state": [1, 2]},
        "tests.format.parts.double",
        "RED",
        (1, 2),
        {"call": "mine", "$call": ["bad"]},
    ]


def test_a_time_in_a_foreign_zone_gives_its_parts():
    assert plain(dt.datetime(2024, 1, 2, tzinfo=Zone()))[0] == "2024-01-02T00:00:00"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({Mode.RED: 1, (Mode.RED, int): 2}, {"RED": 1, ("RED", "builtins.int"): 2}),
        ({Mode.RED: 1, parts.Colour.RED: 2, "RED": 3}, [("RED", 1), ("RED", 2), ("RED", 3)]),
        (collections.OrderedDict({(parts.Pair(1, 2),): 3}), [(({"state": [1, 2]},), 3)]),
        ({frozenset([parts.Pair(1, 2)]): 3}, [([{"state": [1, 2]}], 3)]),
        ({Mode.RED, "RED"}, ["RED", "RED"]),
    ],
)
def test_no_entry_is_lost_when_keys_become_equal_or_unhashable(value, expected):
    assert plain(value) == expected


def test_subclasses_keep_their_elements_and_their_state(tmp_path):
    jobs = golden("subclasses", tmp_path, only=["jobs/slots", "jobs/getstate"])["jobs"]
    slotted, versioned = jobs["slots"]["model"]["weight"], jobs["getstate"]["entry"]
    assert (type(slotted), slotted.tolist(), slotted.scale.item()) == (torch.Tensor, [2, 2], 2)
    assert not isinstance(slotted, nn.Parameter) and versioned.gain == 5


def test_a_tensor_that_needs_its_class_gives_its_parts_and_warns():
    with pytest.warns(UserWarning, match="Flattened, .*Registered cannot be built"):
        wrapper, data = plain([subclasses.Flattened(ramp(2), 3), subclasses.Registered(ramp(2), 4)])
    assert_same([ramp(2), 3, [ramp(2), 4]], [wrapper["parts"]["inner"], wrapper["context"], data])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["tensors", "quantized", "sharded"])
def test_every_kind_of_tensor_has_its_values(name, tmp_path):
    case, loaded = goldens.case(name), golden(name, tmp_path)
    built = case.build(0)
    changed = {key: built[key] for key in ("subclass", "parameter", "generator") if key in built}
    assert_same(case.facts(case.build(0)), case.facts(loaded | changed))


def test_configs_are_dicts(tmp_path):
    text = 'a { b = [1, {c = null}], "$" = word }'
    config = ConfigFactory.parse_string(text)
    loaded = plain({"tree": config, "record": recordable.HoconConfigRecordable(config)})
    assert loaded["tree"] == loaded["record"] and type(loaded["tree"]["a"]) is dict
    assert plain(config, at="a.b") == [1, {"c": None}]
    assert golden("omegaconf", tmp_path, at="cfg/model/sizes") == [1, 2]
    older = golden("omegaconf_objects", tmp_path, at="cfg/model")
    assert older == {"width": "${width}", "sizes": [1, 2], "names": {1: "one"}}


def test_a_pickle_gives_its_bytes_and_its_tensors(tmp_path):
    loaded = golden("pickled", tmp_path, allow_pickle=True)
    assert type(loaded["opaque"]["data"]) is bytes and loaded["opaque"]["outside"][0] is loaded["tensor"]


def test_an_object_that_saved_itself_gives_its_files_and_at_opens_its_records(tmp_path):
    assert golden("protocol", tmp_path, at="note") == {"note.txt": b"note 0"}
    assert golden("protocol", tmp_path, at="note/note.txt") == b"note 0"
    assert golden("protocol", tmp_path, at="bundle/optimizer")["param_groups"][0]["lr"] == 0.5
    assert_same(
        filled(parts.Gate(), 0).weight.data, golden("protocol", tmp_path, at="bundle/model")["weight"]
    )
    assert plain(parts.Vocabulary(["a"], {"a": 2}), at="counts") == {"a": 2}


class Annotated(parts.Gate):
    subfolder = ""

    def save(self, output_dir):
        super().save(output_dir)
        (output_dir / self.subfolder / "note.txt").write_text("note")
        return True


@pytest.mark.parametrize("subfolder", ["", recordable.full_classname(Annotated)])
def test_a_module_that_saved_itself_through_super_has_a_state_dict(subfolder):
    model = nn.Sequential(filled(Annotated(), 0))
    model[0].subfolder = subfolder
    torch.testing.assert_close(plain(model), model.state_dict())
    torch.testing.assert_close(plain(model, at="0"), model[0].state_dict())
    assert plain(model, at="0/note.txt") == b"note"


def test_weights_that_only_their_module_can_read_are_named_in_a_warning():
    with pytest.warns(UserWarning, match="SelfSavingGate cannot be built"):
        member = plain(nn.Sequential(parts.SelfSavingGate()))["0.weight"]
    assert (member["name"], member["of"]) == ("weight", {"weight.json": b"[0.0, 0.0]"})


def test_an_older_folder_gives_dicts_and_files(tmp_path):
    weights = io.BytesIO()
    torch.save({"weight": ramp(2)}, weights)
    files = {
        "progress/codenets.recordable.DictRecordable/state_dict.json": b'{"best": Infinity}',
        "config/codenets.recordable.HoconConfigRecordable/config.conf": b"a { b = 1 }",
        "model/gone.Encoder/state_dict.pth": weights.getvalue(),
    }
    for path, data in files.items():
        (file := tmp_path / "gone.Session" / path).parent.mkdir(parents=True)
        file.write_bytes(data)
    with pytest.warns(UserWarning, match="older program"):
        assert recordable.load(tmp_path, plain=True) == {
            "config": {"a": {"b": 1}},
            "model": {"state_dict.pth": weights.getvalue()},
            "progress": {"best": float("inf")},
        }
        assert recordable.load(tmp_path, plain=True, at="config/a/b") == 1
