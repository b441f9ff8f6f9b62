"""The global random generators are read last and set last, and a user's `load` may set them."""

import pathlib
import random

import numpy as np
import pytest
import torch

import recordable
from recordable import RngState, Run


def draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


def seed(value):
    for function in (random.seed, np.random.seed, torch.manual_seed):
        function(value)


class Drawing:
    def state_dict(self):
        return {"sample": draws()}

    def load_state_dict(self, state):
        self.order = draws()


@pytest.mark.parametrize("names", [("rng", "buffer"), ("buffer", "rng")])
def test_the_stream_goes_on_whatever_the_order_of_the_entries(tmp_path, names):
    state = {name: RngState() if name == "rng" else Drawing() for name in names}
    recordable.save(state, tmp_path)
    expected = draws()
    recordable.restore(state, tmp_path)
    assert draws() == expected


@pytest.mark.parametrize("keywords", [{}, {"only": ["step"]}, {"exclude": ["buffer"]}])
def test_a_resume_sets_them_last_and_whatever_it_selects(tmp_path, keywords):
    Run(tmp_path).save(1, state := {"buffer": Drawing(), "step": 1})
    expected = draws()
    Run(tmp_path).resume(state, **keywords)
    assert draws() == expected


class Seeds(recordable.Recordable):
    def save(self, output_dir):
        states = random.getstate(), np.random.get_state(), torch.get_rng_state()
        torch.save(states, pathlib.Path(output_dir, "rng.pt"))
        return True

    @classmethod
    def load(cls, restore_dir):
        states = torch.load(pathlib.Path(restore_dir, "rng.pt"), weights_only=False)
        for setter, state in zip(
            (random.setstate, np.random.set_state, torch.set_rng_state), states, strict=True
        ):
            setter(state)
        return cls()


class Builds(Seeds):
    @classmethod
    def load(cls, restore_dir):
        draws()
        return cls()


READERS = {
    "its own load": lambda cls, where: cls.load(where),
    "load": lambda cls, where: recordable.load(where),
    "restore": lambda cls, where: recordable.restore(cls(), where),
}


@pytest.mark.parametrize("later_seed", [0, 1], ids=["the same seed", "another"])
@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_a_load_that_sets_them_is_obeyed(tmp_path, read, later_seed):
    seed(0)
    draws()
    Seeds().save(tmp_path)
    expected = draws()
    seed(later_seed)
    read(Seeds, tmp_path)
    assert draws() == expected


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_a_load_that_only_draws_from_them_leaves_no_trace(tmp_path, read):
    Builds().save(tmp_path)
    seed(0)
    expected = torch.initial_seed(), draws()
    seed(0)
    read(Builds, tmp_path)
    assert (torch.initial_seed(), draws()) == expected


def test_torchs_state_begins_with_a_seed_that_drawing_neither_reads_nor_changes():
    first, second = torch.Generator().manual_seed(1), torch.Generator()
    marked = first.get_state()
    marked[7] ^= 0x40
    second.set_state(marked)
    assert torch.equal(torch.rand(1000, generator=first), torch.rand(1000, generator=second))
    assert (first.initial_seed(), second.initial_seed()) == (1, 1 + (0x40 << 56))
