"""Running out of memory is torch's own error in every phase, since programs catch that one."""

import pytest
import torch
from torch import nn

import recordable
from recordable.codecs.torch import downloads
from tests.devices.gpu import nearly_full, same, step

LARGE = 8 << 20


def large():
    return torch.ones(LARGE, device="cuda")


def raises_torchs_error():
    return pytest.raises(torch.OutOfMemoryError)


class Hungry:
    """It needs memory in one of its methods."""

    def __init__(self, where=None):
        self.where, self.value = where, torch.ones(2, device="cuda")

    def eat(self, here):
        if here == self.where:
            large()

    def __getstate__(self):
        self.eat("__getstate__")
        return vars(self)

    def __setstate__(self, state):
        vars(self).update(state)
        self.eat("__setstate__")

    def state_dict(self):
        self.eat("state_dict")
        return {"value": self.value}

    def load_state_dict(self, state):
        self.eat("load_state_dict" if state["value"].shape == self.value.shape else "growing")
        self.value = state["value"]


@pytest.mark.parametrize("where", ["__getstate__", "state_dict"])
def test_while_encoding(where, tmp_path):
    recordable.save({"step": 1}, tmp_path)
    state = {"step": 2, "hungry": Hungry(where)}
    with nearly_full(), raises_torchs_error():
        recordable.save(state, tmp_path)
    assert recordable.load(tmp_path) == {"step": 1}


@pytest.mark.parametrize("background", [False, True])
def test_while_copying_to_the_host(background, tmp_path, monkeypatch):
    state = {"long rows": torch.ones(LARGE, 2, device="cuda").T}
    with recordable.Run(tmp_path, background=background) as run:
        with monkeypatch.context() as patch, nearly_full(), raises_torchs_error():
            patch.setattr(downloads, "byte_range", lambda *_: large())  # The real one needs too little.
            run.save(1, state)
        with nearly_full():
            run.save(1, state)
        assert same(run.load()["long rows"], state["long rows"])


def test_a_full_device_can_still_be_saved_and_restored(tmp_path):
    state = {"weight": large()}
    with nearly_full():
        recordable.save(state, tmp_path)
        state["weight"].zero_()
        recordable.restore(state, tmp_path)
    assert state["weight"].cpu().all()


@pytest.mark.parametrize("make", [large, lambda: Hungry("__setstate__")], ids=["reading", "building"])
@pytest.mark.parametrize("plain", [False, True])
def test_while_loading(make, plain, tmp_path):
    recordable.save({"value": make(), "more": large() if plain else None}, tmp_path)
    with nearly_full(), raises_torchs_error():
        recordable.load(tmp_path, plain=plain)


def test_while_making_an_optimizers_state_and_no_earlier_step_is_tried(tmp_path):
    def job():
        weight = nn.Parameter(large())
        return {"weight": weight, "optimizer": torch.optim.SGD([weight], momentum=0.9)}

    saved, live = job(), job()
    with recordable.Run(tmp_path) as run:
        run.save(1, saved)
        step(saved["optimizer"])
        run.save(2, saved)
        with nearly_full(), raises_torchs_error():
            run.resume(live)
        assert run.resume(live) == 2


def test_while_making_new_values(tmp_path):
    recordable.save({"items": [torch.ones(2, device="cuda"), large()]}, tmp_path)
    live = {"items": [torch.zeros(2, device="cuda")]}
    with nearly_full(), raises_torchs_error():
        recordable.restore(live, tmp_path)
    assert not live["items"][0].any()


def test_in_an_objects_own_loading_code(tmp_path):
    recordable.save(Hungry("load_state_dict"), tmp_path)
    with nearly_full(), raises_torchs_error() as caught:
        recordable.restore(Hungry("load_state_dict"), tmp_path)
    assert "partly filled" in caught.value.__notes__[0]


def test_while_asking_a_copy_of_an_object_whether_it_can_grow(tmp_path):
    saved, live = Hungry("growing"), Hungry("growing")
    saved.value = torch.ones(3, device="cuda")
    recordable.save(saved, tmp_path)
    with nearly_full(), raises_torchs_error():
        recordable.restore(live, tmp_path)
    assert len(live.value) == 2


class Renaming(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.register_buffer(name, large())

    def _load_from_state_dict(self, state, *others):
        state["new"] = state.pop("old")
        super()._load_from_state_dict(state, *others)


def test_while_asking_a_copy_of_a_module_whether_it_fits(tmp_path):
    recordable.save(Renaming("old"), tmp_path)
    live = Renaming("new")
    with nearly_full(), raises_torchs_error():
        recordable.restore(live, tmp_path)


class HungryModule(nn.Module):
    def __getstate__(self):
        large()
        return super().__getstate__()


def test_a_module_that_runs_out_is_not_stored_as_a_gap(tmp_path):
    with nearly_full(), raises_torchs_error():
        recordable.save(HungryModule(), tmp_path)


def test_while_materializing(tmp_path):
    recordable.save({"weight": large()}, tmp_path)
    with nearly_full(), raises_torchs_error(), recordable.options(device="cuda"):
        recordable.restore({"weight": torch.empty(LARGE, device="meta")}, tmp_path)
