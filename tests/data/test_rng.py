import random
import warnings

import numpy as np
import pytest
import torch

from recordable.data.rng import RngState
from recordable.errors import MismatchError


@pytest.fixture(autouse=True)
def numpy_keeps_its_bit_generator():
    bits = np.random.get_bit_generator()
    yield
    np.random.set_bit_generator(bits)


def draws():
    """An odd number of normal deviates, so that each library is left holding a spare one."""
    return [random.gauss(0, 1), random.random(), np.random.randn(), np.random.rand(), torch.randn(1).item()]


@pytest.mark.parametrize("bits", ["MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"])
def test_the_generators_repeat_after_loading_whichever_kind_numpy_had(bits):
    np.random.set_bit_generator(getattr(np.random, bits)(1))
    draws()
    state = RngState().state_dict()
    expected = draws(), draws()
    np.random.set_bit_generator(np.random.MT19937(2))
    RngState().load_state_dict(state)
    assert (draws(), draws()) == expected


def test_taking_the_state_does_not_disturb_the_generators():
    def run(between):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        return draws(), between() and None, draws()

    assert run(RngState().state_dict) == run(lambda: None)


def test_the_state_is_the_current_one_not_the_one_at_construction():
    rng = RngState()
    draws()
    state, expected = rng.state_dict(), draws()
    rng.load_state_dict(state)
    assert draws() == expected


def test_pythons_words_are_one_array():
    words = RngState().state_dict()["python"]["words"]
    assert (words.dtype, words.shape) == (np.uint32, (625,))


def test_a_holder_keeps_its_state_and_leaves_the_generators_alone():
    old, old_draws = RngState().state_dict(), draws()
    now, next_draws = RngState().state_dict(), draws()
    RngState().load_state_dict(now)
    holder = RngState._holding(old)
    assert draws() == next_draws
    RngState().load_state_dict(holder.state_dict())
    assert draws() == old_draws


def test_a_holder_follows_the_generators_once_it_has_been_restored_into():
    holder = RngState._holding(RngState().state_dict())
    holder.load_state_dict(holder.state_dict())
    draws()
    assert torch.equal(holder.state_dict()["torch"], torch.get_rng_state())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state.pop("torch"), "lacks torch"),
        (lambda s: s["numpy"].update(bit_generator="X"), "a X"),
    ],
)
def test_an_unusable_state_is_refused_before_anything_changes(spoil, message):
    state = RngState().state_dict()
    spoil(state)
    draws()
    before = random.getstate()
    with pytest.raises(MismatchError, match=message):
        RngState().load_state_dict(state)
    assert random.getstate() == before


def test_states_of_missing_gpus_give_one_warning_and_the_rest_is_set():
    present = torch.cuda.get_rng_state_all()
    state = RngState().state_dict() | {"cuda": [*present, *[torch.zeros(16, dtype=torch.uint8)] * 2]}
    expected = draws()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        RngState().load_state_dict(state)
    assert ["CUDA device" in str(warning.message) for warning in caught] == [True]
    assert draws() == expected
