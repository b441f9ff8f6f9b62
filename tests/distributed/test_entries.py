"""Entries other than a plain model and its optimizer."""

import random
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor

import recordable
from tests.distributed import job
from tests.distributed.launch import on_ranks


class Cursor:
    def __init__(self, position):
        self.position = position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Stream(Cursor, torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(self.position, 10))


def per_rank(seed):
    entries = {"a": random.Random(seed), "b": random.Random(seed + 10), "stream": Stream(seed)}
    entries |= {"cursor": Cursor(seed), "alike": Cursor(0)}
    return dict(reversed(entries.items())) if dist.get_rank() else entries


def save_and_restore_own(where):
    saved, live = per_rank(dist.get_rank()), per_rank(99)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        recordable.save(saved, where, distributed=True)
    recordable.restore(live, where, distributed=True)
    is_same = [saved[name].random() == live[name].random() for name in "ab"]
    return is_same, live["stream"].position, [str(each.message) for each in caught]


def test_each_rank_gets_its_own_generators_and_stream_and_other_differing_state_is_warned_of(tmp_path):
    warning = (
        "Only rank 0's cursor is stored, although other ranks have other values. "
        "To store each rank's own, wrap it in `recordable.PerRank`."
    )
    expected = [([True, True], 0, [warning]), ([True, True], 1, [])]
    assert on_ranks(2, save_and_restore_own, tmp_path) == expected


class Application:
    """The wrapper that torch.distributed.checkpoint's users write."""

    def __init__(self, state):
        self.parts = state["model"], state["optimizer"]

    def state_dict(self):
        return dict(zip(("model", "optimizer"), get_state_dict(*self.parts), strict=True))

    def load_state_dict(self, state):
        set_state_dict(*self.parts, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


class Migrating(nn.Linear):
    def _load_from_state_dict(self, *arguments):
        super()._load_from_state_dict(*arguments)


def restore_through_load_state_dict(where):
    def build(seed):
        state = job.build("fsdp", seed)
        return state, {
            "app": Application(state),
            "layer": torch.distributed.fsdp.fully_shard(Migrating(3, 3)),
        }

    (saved, saved_entries), (live, live_entries) = build(0), build(1)
    job.train(saved)
    recordable.save(saved_entries, where, distributed=True)
    recordable.restore(live_entries, where, distributed=True)
    before, after = (job.contents(each) for each in (saved, live))
    assert (before["weights"], before["moments"]) == (after["weights"], after["moments"])
    assert all(isinstance(each["exp_avg"], DTensor) for each in live["optimizer"].state.values())
    return torch.equal(*(each["layer"].weight.full_tensor() for each in (saved_entries, live_entries)))


def test_load_state_dict_is_handed_shards_where_the_live_state_has_them(tmp_path):
    assert on_ranks(2, restore_through_load_state_dict, tmp_path) == [True, True]


def restore_a_large_constant_of_its_own(where):
    def state(start):
        ids = tuple(range(start + 1000 * dist.get_rank(), start + 1000 * dist.get_rank() + 200))
        return {"ids": ids, f"worker{dist.get_rank()}": {"ids": ids}}

    recordable.save(state(0), where, distributed=True)
    recordable.restore(live := state(1), where, distributed=True)
    return live[f"worker{dist.get_rank()}"]["ids"][0]


def test_a_large_constant_in_one_ranks_entry_does_not_become_rank_0s(tmp_path):
    assert on_ranks(2, restore_a_large_constant_of_its_own, tmp_path) == [0, 1000]
