"""Live views that overlap get their stored values, or are reported."""

import pathlib
import random
import warnings

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided, sliding_window_view

import recordable
from recordable import RestoreReport
from tests.codecs.likeness import restored
from tests.costs import with_peak

VIEWS = {
    "transposed": lambda base: [base.view(4, 4), base.view(4, 4).T],
    "a row": lambda base: [base, base.view(4, 4)[1]],
    "slices": lambda base: [base[:9], base[7:]],
    "unfold": lambda base: [base.unfold(0, 4, 1)],
    "dilated windows": lambda base: [base.unfold(0, 5, 2)[:, ::2]],
    "sliding windows": lambda base: [sliding_window_view(base.numpy(), 4, writeable=True)],
    "broadcast": lambda base: [as_strided(base.numpy(), (3, 16), (0, 4))],
    "reversed": lambda base: [base.numpy()[:9], base.numpy()[:6:-1]],
    "an array over a tensor": lambda base: [base[:9], base.numpy()[7:]],
}


class Saving:
    def __init__(self, views):
        self.views = views

    def save(self, folder):
        torch.save(self.views, pathlib.Path(folder, "views.pt"))

    @classmethod
    def load(cls, folder):
        return cls(torch.load(pathlib.Path(folder, "views.pt"), weights_only=False))


def apart(view):
    return view.clone(memory_format=torch.contiguous_format) if torch.is_tensor(view) else view.copy()


def unrelated(view):
    return torch.rand(view.shape) if torch.is_tensor(view) else np.random.rand(*view.shape).astype("f")


def wrong(live, saved):
    return [str(at) for at, view in enumerate(live) if view.tolist() != saved[at].tolist()]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("store", [lambda view: view, apart], ids=["as views", "apart"])
@pytest.mark.parametrize("name", VIEWS)
def test_values_that_agree_are_restored_without_a_word(name, store, tmp_path):
    saved, live = [*map(store, VIEWS[name](torch.rand(16)))], VIEWS[name](torch.zeros(16))
    assert restored(live, saved, tmp_path) == RestoreReport()
    assert not wrong(live, saved)


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_that_loses_its_values_is_reported(name, tmp_path):
    saved = [*map(unrelated, live := VIEWS[name](torch.zeros(16)))]
    with pytest.warns(UserWarning):
        assert restored(live, saved, tmp_path).different == wrong(live, saved) != []


@pytest.mark.parametrize("name", VIEWS)
def test_so_it_is_in_an_object_that_saves_itself_unless_it_is_replaced(name, tmp_path):
    saved = [*map(unrelated, VIEWS[name](torch.zeros(16)))]
    state = {"own": Saving(VIEWS[name](torch.zeros(16)))}
    with warnings.catch_warnings(action="ignore"):
        report = restored(state, {"own": Saving(saved)}, tmp_path)
    assert report.different == [f"own/views/{at}" for at in wrong(state["own"].views, saved)]
    assert report.different or report.replaced == ["own/views/0"]


def complex_views(base):
    return torch.view_as_complex(base.view(8, 2))


def masked(data, mask=False):
    return np.ma.MaskedArray(data, mask)


class Derived(np.ndarray):
    pass


def square(base):
    return base.numpy().reshape(4, 4)


def objects(base):
    return square(base).astype(object)


OTHER_KINDS = {
    "conjugated": lambda base: [both := complex_views(base), both.conj()],
    "partly conjugated": lambda base: [both := complex_views(base), both.conj()[1:]],
    "negated": lambda base: [(both := complex_views(base)).imag, both.conj().imag],
    "masked": lambda base: [masked(square(base)), masked(square(base).T)],
    "a shared mask": lambda base: [
        masked(np.ones(16), mask := base.numpy() > 0.5),
        masked(np.ones(16), mask),
    ],
    "a matrix": lambda base: [square(base), square(base).T.view(np.matrix)],
    "records": lambda base: [base.numpy().view("f,f").view(np.recarray), base.numpy()[1:]],
    "derived": lambda base: [square(base), square(base).T.view(Derived)],
    "objects": lambda base: [both := objects(base), both.T],
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", OTHER_KINDS)
def test_other_kinds_of_view_take_values_that_agree(name, tmp_path):
    saved, live = OTHER_KINDS[name](torch.linspace(0, 1, 16)), OTHER_KINDS[name](torch.zeros(16))
    assert restored(list(live), saved, tmp_path) == RestoreReport()
    assert not wrong(live, saved)


@pytest.mark.parametrize("name", OTHER_KINDS)
def test_and_are_reported_if_they_lose_theirs(name, tmp_path):
    saved = [OTHER_KINDS[name](torch.linspace(at, 1 - at, 16))[at] for at in (0, 1)]
    live = OTHER_KINDS[name](torch.zeros(16))
    with pytest.warns(UserWarning):
        assert restored(list(live), saved, tmp_path).different == wrong(live, saved) != []


@pytest.mark.parametrize("start", [0, 1])
def test_a_conjugate_cannot_hold_what_was_stored_as_a_plain_view(start, tmp_path):
    saved, live = complex_views(torch.rand(16)), complex_views(torch.zeros(16))
    saved, live = [saved, saved[start:]], [live, live.conj()[start:]]
    with pytest.warns(UserWarning):
        assert restored(live, saved, tmp_path).different == wrong(live, saved) != []


@pytest.mark.parametrize("agrees", [True, False])
@pytest.mark.parametrize("first", ["an entry", "another such object"])
def test_an_object_that_saves_itself_may_share_memory_with_others(first, agrees, tmp_path):
    def state(views):
        return {"a": views[:1] if first == "an entry" else Saving(views[:1]), "b": Saving(views[1:])}

    saved, live = VIEWS["transposed"](torch.rand(16)), VIEWS["transposed"](torch.zeros(16))
    saved = [*map(apart if agrees else unrelated, saved)]
    with warnings.catch_warnings(action="ignore"):
        report = restored(state(live), state(saved), tmp_path)
    assert ["ab".index(path[0]) for path in report.different] == [*map(int, wrong(live, saved))]
    assert bool(report.different) != agrees


def test_columns_that_merely_interleave_take_any_values(tmp_path):
    saved, live = [torch.rand(4), torch.rand(4)], list(torch.zeros(4, 2).unbind(1))
    assert restored(live, saved, tmp_path) == RestoreReport() and not wrong(live, saved)


def test_random_views_are_reported_exactly_when_they_are_wrong(tmp_path):
    def views(base, seed):
        choose = random.Random(seed)
        return [
            base.as_strided((2, 3), choose.sample(range(1, 7), 2), at + choose.randrange(2)) for at in (0, 9)
        ]

    for seed in range(60):
        saved, live = views(torch.rand(40), seed), views(torch.zeros(40), seed - seed % 2)
        with warnings.catch_warnings(action="ignore"):
            assert sorted(restored(live, saved, tmp_path).different) == wrong(live, saved)


def test_views_that_overlap_as_they_were_saved_are_not_read_again(tmp_path, monkeypatch):
    saved, live = (VIEWS["transposed"](base) + VIEWS["unfold"](base) for base in torch.rand(2, 16))
    monkeypatch.setattr(
        "recordable.engine.overlaps.are_equal_arrays", lambda *_: pytest.fail("they were compared")
    )
    restored(live, saved, tmp_path)
    assert not wrong(live, saved)


def test_views_that_are_cast_are_reported_for_that(tmp_path):
    saved, live = [torch.ones(2, 2).to(torch.float8_e4m3fn) for _ in range(2)], torch.zeros(2, 4)
    with pytest.warns(UserWarning):
        assert restored(list(live.chunk(2, 1)), saved, tmp_path).different == ["0", "1"]
    assert torch.equal(live, torch.ones(2, 4))


def test_many_windows_are_compared_in_little_room(tmp_path):
    saved, live = np.random.rand(40_000), np.zeros(40_000)
    recordable.save([sliding_window_view(saved, 1000), saved[-1:] + 1], tmp_path)
    with pytest.warns(UserWarning):
        report, peak = with_peak(
            lambda: recordable.restore([sliding_window_view(live, 1000, writeable=True), live[-1:]], tmp_path)
        )
    assert report.different == ["0" if live[-1] != saved[-1] else "1"] and peak < 10_000_000
