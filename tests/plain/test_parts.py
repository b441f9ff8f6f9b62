"""`load(plain=True)` with the other keywords."""

import pytest
import torch
from torch import nn

import recordable
from recordable import CorruptError, NotFoundError, UnsupportedError
from recordable.codecs.python.scalars import Scalar
from recordable.engine import registry
from tests.format import parts
from tests.format.making import adam, ramp
from tests.plain.test_forms import plain


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("cache", ramp(2), persistent=False)

    def get_extra_state(self):
        return {"calls": 3}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class HeadOnly(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = nn.Sequential(nn.BatchNorm1d(2)), Counting()

    def state_dict(self, **keywords):
        return {name: each for name, each in super().state_dict(**keywords).items() if "head" in name}


class Sealed(nn.Sequential):
    def __getstate__(self):
        raise TypeError("it is sealed")


@pytest.mark.parametrize("at", ["head", "backbone", "backbone/0", "backbone.0"])
def test_a_submodule_has_its_own_state_dict_whatever_the_outer_one_lists(at):
    model = HeadOnly()
    part = model.get_submodule(at.replace("/", "."))
    torch.testing.assert_close(plain(model, at=at), part.state_dict())
    torch.testing.assert_close(plain([model, parts.Pair(part, 0)], at="1")["state"][0], part.state_dict())


@pytest.mark.filterwarnings("ignore:Saved without")
def test_so_has_one_that_is_known_by_name_alone():
    model = Sealed(nn.Sequential(nn.BatchNorm1d(2)))
    torch.testing.assert_close(loaded := plain(model, at="0/0"), model[0][0].state_dict())
    assert loaded._metadata[""] == {"version": 2}


def test_at_reaches_what_the_form_leaves_out():
    model = HeadOnly()
    assert plain(model, at="head/cache").tolist() == [0, 1]
    assert plain(model, at="head/in_features") == 2
    assert plain(parts.Point(1, 2), at="y") == plain(parts.Point(1, 2), at="1") == 2


@pytest.mark.parametrize(
    "at", ["m/head/bias", "m/head.bias", "m.head.bias", ("m", "head.bias"), "*/head/bias"]
)
def test_at_takes_a_weight_by_any_spelling(at):
    model = parts.Tagger()
    assert torch.equal(plain({"m": model}, at=at), model.head.bias)


def test_at_follows_the_result_where_a_key_has_two_meanings():
    optimizer = adam(nn.Linear(2, 2).parameters(), 0)
    assert list(plain(optimizer, at="state")) == [0, 1]
    assert [key.shape for key in plain(optimizer, at="$state")] == [(2, 2), (2,)]


@pytest.mark.parametrize(
    ("only", "keys"),
    [
        (["m/head"], ["head.weight", "head.bias"]),
        ([("m", "head")], ["head.weight", "head.bias"]),
        (["m/*/bias"], ["norm.bias", "head.bias"]),
        (["m/head.bias", "m.embedding"], ["embedding.weight", "head.bias"]),
    ],
)
def test_only_filters_a_state_dict(only, keys):
    loaded = plain({"m": parts.Tagger(), "step": 1}, only=only)
    assert list(loaded) == ["m"] and list(loaded["m"]) == keys


@pytest.mark.parametrize(
    "keywords",
    [{"at": "hea"}, {"at": "*/weight"}, {"at": "head/bias/x"}, {"only": ["hea"]}, {"only": ["*/x"]}],
)
def test_a_path_that_does_not_pick_one_thing_is_refused(keywords):
    with pytest.raises(NotFoundError):
        plain(parts.Tagger(), **keywords)


def test_device_applies_to_every_tensor():
    assert {each.device.type for each in plain(parts.Tagger(), device="meta").values()} == {"meta"}


def test_only_what_is_returned_is_read_and_that_is_checked(tmp_path):
    model = nn.Linear(2, 2)
    model.register_buffer("cache", torch.zeros(1 << 20), persistent=False)
    recordable.save(model, tmp_path)
    file = max(tmp_path.rglob("*.safetensors"), key=lambda each: each.stat().st_size)
    with file.open("r+b") as opened:
        opened.seek(2 << 20)
        opened.write(b"damage")
    torch.testing.assert_close(recordable.load(tmp_path, plain=True), model.state_dict())
    with pytest.raises(CorruptError):
        recordable.load(tmp_path, plain=True, at="cache")


def test_a_mapped_tensor_is_read_when_it_is_used(tmp_path):
    recordable.save(nn.ParameterList([torch.zeros(4, dtype=torch.float32)]), tmp_path)
    loaded = recordable.load(tmp_path, plain=True, mmap=True)
    (file,) = tmp_path.rglob("*.safetensors")
    with file.open("r+b") as opened:
        opened.seek(-16, 2)
        opened.write(torch.ones(4).numpy().tobytes())
    assert loaded["0"].tolist() == [1, 1, 1, 1]


def test_a_run_gives_any_step_from_any_store(place):
    run = recordable.Run(place.url, keep_last=2, storage_options=place.options)
    for step in (1, 2):
        run.save(step, {"model": nn.ParameterList([ramp(2, start=step)]), "note": parts.Note(str(step))})
    loaded = run.load(1, plain=True, mmap=True)
    assert (loaded["model"]["0"].tolist(), loaded["note"]) == ([1, 2], {"note.txt": b"1"})


def test_a_tag_of_a_later_release_asks_for_an_upgrade_only_if_it_is_needed(monkeypatch):
    later = Scalar("later.kind", (parts.Celsius,), lambda each: each.degrees, parts.Celsius)
    monkeypatch.setitem(registry._registry.chosen, id(parts.Celsius), (later, None))
    state = {"new": parts.Celsius(1), "step": 2}
    assert plain(state, only=["step"]) == {"step": 2}
    with pytest.raises(UnsupportedError, match="Upgrade"):
        plain(state)


def test_keywords_for_building_objects_are_refused_and_those_of_a_block_do_not_apply():
    for keywords in ({"aliases": {"a.B": "c.D"}}, {"provide": {"act": abs}}):
        with pytest.raises(ValueError, match="plain=True"):
            plain(1, **keywords)
    with pytest.raises(TypeError, match="plain"):
        recordable.loads(b"", plain="false")
    with recordable.options(aliases={"collections.OrderedDict": "gone.Class"}, provide={"act": abs}):
        assert list(plain(nn.Linear(1, 1))) == ["weight", "bias"]
