"""`register`, `options` and the pickle fallback."""

import threading

import pytest
import torch
from torch import nn

import recordable
from recordable import RebuildError, UnsupportedError, UntrustedError, dumps, full_classname, loads, register
from tests.processes import run
from tests.protocol.parts import Branches, Encoder, Note


@pytest.fixture
def cls(request):
    """A class of this test's own, since a registration lasts. It cannot be stored by its attributes."""

    def __init__(self, value):
        self.value, self.lock = value, threading.Lock()

    return type(f"Gauge_{request.node.name}", (), {"__init__": __init__})


def register_plainly(cls, **keywords):
    register(cls, lambda obj: obj.value, lambda data, version: cls(data), **keywords)


def test_a_registered_type_is_stored_as_its_data_and_keeps_its_identity(cls):
    with pytest.raises(UnsupportedError, match=r"recordable\.register"):
        dumps(cls(1))
    register_plainly(cls)
    tensor = torch.ones(2)
    one, same, shared = loads(dumps([gauge := cls({"t": tensor}), gauge, tensor]))
    assert (type(one), one) == (cls, same)
    assert one.value["t"] is shared


def test_decode_gets_the_saved_version_and_a_newer_one_is_refused(cls):
    register_plainly(cls)
    first = dumps(cls(5))
    register(cls, lambda obj: obj.value, lambda data, version: (data, version), version=2)
    second = dumps(cls(6))
    assert (loads(first), loads(second)) == ((5, 1), (6, 2))
    register_plainly(cls)
    with pytest.raises(UnsupportedError, match="saved in version 2"):
        loads(second)


def test_a_registered_entry_is_replaced_by_restore(cls, tmp_path):
    register_plainly(cls)
    recordable.save({"gauge": cls(5)}, tmp_path)
    recordable.restore(state := {"gauge": cls(0)}, tmp_path)
    assert state["gauge"].value == 5


def test_a_registration_follows_aliases(cls):
    register_plainly(cls)
    register_plainly(renamed := type(f"{cls.__name__}_renamed", (cls,), {}))
    assert type(loads(dumps(cls(1)), aliases={full_classname(cls): renamed})) is renamed


def test_a_registration_overrides_methods_called_save_and_load():
    class Noisy(Note):
        def save(self, output_dir):
            raise NotImplementedError

    register(Noisy, lambda note: note.text, lambda text, version: Noisy(text))
    assert loads(dumps(Noisy("a"))).text == "a"


def test_data_that_holds_its_own_object_is_refused_when_saving(cls):
    register_plainly(cls)
    (gauge := cls([])).value.append(gauge)
    with pytest.raises(UnsupportedError, match="built out of itself"):
        dumps(gauge)


def test_a_program_that_did_not_register_the_type_is_told_to(cls, tmp_path):
    register_plainly(cls)
    recordable.save(cls(1), tmp_path)
    result = run("-c", "import sys, recordable; recordable.load(sys.argv[1])", tmp_path, check=False)
    assert f"{full_classname(cls)} was saved through `recordable.register`" in result.stderr


def test_register_and_options_refuse_what_cannot_be_meant(cls):
    with pytest.raises(TypeError):
        register(cls(1), vars, vars)
    with pytest.raises(ValueError, match="whole number"):
        register_plainly(cls, version=0)
    with pytest.raises(ValueError, match="built of dict"):
        register_plainly(dict)
    for keywords in ({"trusted": [nn]}, {"aliases": {"a": 1}}, {"allow_pickle": "false"}, {"trust": "x"}):
        with pytest.raises(TypeError), recordable.options(**keywords):
            pass


@pytest.fixture
def with_a_lambda():
    pytest.importorskip("cloudpickle")
    model = Branches(left := Encoder(), Encoder())
    left.scaled = lambda: left.layer.weight * 2
    return model


def test_options_reach_methods_and_joined_calls_and_end_with_the_block(tmp_path, with_a_lambda):
    with recordable.options(pickle_fallback=True, metadata={"note": "x"}):
        with_a_lambda.save(tmp_path)
    assert (recordable.inspect(tmp_path).pickled, recordable.inspect(tmp_path).metadata) == (
        ["left/scaled"],
        {"note": "x"},
    )
    with recordable.options(allow_pickle=True), recordable.options(device="meta"):
        assert Branches.load(tmp_path).left.layer.weight.is_meta
        with pytest.raises(UntrustedError, match="allow_pickle=True"):
            recordable.load(tmp_path, allow_pickle=False)
    with pytest.raises(UntrustedError, match=r"left/scaled.*allow_pickle=True"):
        Branches.load(tmp_path)


def test_a_pickled_closure_refers_to_the_loaded_module(with_a_lambda):
    loaded = loads(dumps(with_a_lambda.left, pickle_fallback=True), allow_pickle=True)
    nn.init.ones_(loaded.layer.weight)
    assert loaded.scaled().eq(2).all()


def test_trust_does_not_allow_a_pickle_and_restore_needs_none(tmp_path, with_a_lambda):
    recordable.save({"model": with_a_lambda.left, "step": 3}, tmp_path, pickle_fallback=True)
    with pytest.raises(UntrustedError, match="pickle"):
        recordable.load(tmp_path, trusted=["cloudpickle", "builtins"])
    assert recordable.load(tmp_path, at="step") == 3
    recordable.restore({"model": (live := Encoder()), "step": 0}, tmp_path)
    assert torch.equal(live.layer.weight, with_a_lambda.left.layer.weight)


def test_what_not_even_pickle_can_store_is_still_a_gap_or_an_error(with_a_lambda):
    with pytest.raises(UnsupportedError, match="lock"):
        dumps({"lock": threading.Lock()}, pickle_fallback=True)
    with_a_lambda.left.lock = threading.Lock()
    with pytest.warns(UserWarning, match="lock"):
        data = dumps(with_a_lambda.left, pickle_fallback=True)
    with pytest.raises(RebuildError, match="lock"):
        loads(data, allow_pickle=True)
