import random
import sys
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data.datapipes.iter import IterableWrapper

from recordable.data.rng import RngState
from recordable.errors import MismatchError, UnsupportedError
from tests.data.loader_parts import (
    OnePassIterator,
    ResumesOnce,
    RewindingGenerator,
    RewindingIterator,
    StatefulStream,
    Stream,
    StreamWithStatefulIterator,
    indices,
    noise,
)
from tests.data.loader_setups import assert_resumes_anywhere, make, resumed, saved, warning_rules

pytestmark = warning_rules


@pytest.fixture
def torchdata():
    pytest.importorskip("torchdata")


each_stream = pytest.mark.parametrize(
    "stream",
    [Stream, StatefulStream, StreamWithStatefulIterator, RewindingGenerator, RewindingIterator, ResumesOnce],
)


@each_stream
@pytest.mark.parametrize(
    "arguments",
    [{"batch_size": 2}, {"batch_size": 3}, {"batch_size": 2, "drop_last": True}, {"batch_size": None}],
)
def test_a_stream_resumes_exactly_at_any_moment(torchdata, stream, arguments):
    assert_resumes_anywhere(lambda: make(stream(), **arguments))


@each_stream
def test_a_stream_resumes_exactly_on_the_same_number_of_workers(torchdata, stream):
    assert_resumes_anywhere(
        lambda: make(stream(), batch_size=2, num_workers=2, persistent_workers=True), every=2
    )


@each_stream
def test_a_stream_is_read_whole_each_epoch_and_is_told_which(torchdata, stream):
    loader = make(stream())
    for epoch in range(2):
        batches = [next(iter(loader)), *loader]
        assert [s[:2] for batch in batches for s in batch["samples"]] == [
            (index, epoch) for index in range(9)
        ]


@pytest.mark.parametrize(
    "stream", [StatefulStream, StreamWithStatefulIterator, RewindingIterator, ResumesOnce]
)
def test_a_stream_with_state_reads_no_skipped_sample(torchdata, stream):
    loader = make(stream())
    next(iter(loader))
    again = resumed(saved(loader), stream())
    list(again)
    assert again.dataset.read == list(range(3, 9))


@each_stream
@pytest.mark.parametrize("batches", [1, 3])
def test_set_epoch_starts_a_stream_again_however_far_it_was_read(torchdata, stream, batches):
    loader, unbroken = make(stream()), make(stream())
    for epoch in range(3):
        loader.set_epoch(epoch)
        assert list(islice(loader, batches)) == list(unbroken)[:batches]


def wander(stream, seed):
    """What a program sees that reads, saves, restores, restarts and announces epochs at random."""
    chance, loader = random.Random(seed), make(stream(), batch_size=2)
    iterators, states, seen = [iter(loader)], [saved(loader)], []
    for move in chance.choices(
        ["next"] * 5 + ["iter", "exhaust", "save", "load", "restart", "announce"], k=30
    ):
        match move:
            case "next":
                seen.append(next(chance.choice(iterators), None))
            case "iter":
                iterators.append(iter(loader))
            case "exhaust":
                seen += loader
            case "save":
                states.append(saved(loader))
            case "load":
                loader.load_state_dict(chance.choice(states))
            case "restart":
                loader = resumed(chance.choice(states), stream(), batch_size=2)
                iterators = [iter(loader)]
            case "announce":
                loader.set_epoch(loader.epoch + chance.randrange(2))
    return seen


@each_stream
def test_how_a_stream_keeps_its_state_never_changes_what_a_program_sees(torchdata, stream):
    for seed in range(int(__import__("os").environ.get("N", 20))):
        assert wander(stream, seed) == wander(Stream, seed), seed


def test_a_state_from_before_the_first_batch_rewinds_a_stream_that_never_does_so_itself(torchdata):
    loader = make(OnePassIterator())
    start, everything = saved(loader), list(loader)
    loader.load_state_dict(start)
    assert list(loader) == everything
    assert indices(everything) == list(range(9))


def test_what_a_stream_carries_between_epochs_is_restored(torchdata):
    class CountsPasses(StatefulStream):
        passes = 0

        def __iter__(self):
            for index in super().__iter__():
                yield (*index, self.passes)
            self.passes += 1

        def state_dict(self):
            return {"done": self.done, "passes": self.passes}

        def load_state_dict(self, state):
            vars(self).update(state)

    assert_resumes_anywhere(lambda: make(CountsPasses(), batch_size=2))


@pytest.mark.parametrize("kind", [int, str, np.int64, np.array, torch.tensor, lambda index: {"x": [index]}])
def test_a_stream_that_gives_other_samples_when_read_again_gives_a_warning(torchdata, kind):
    class Shuffled(Stream):
        def __init__(self, seed):
            self.order = random.Random(seed).sample(range(9), 9)

        def __iter__(self):
            return map(kind, self.order)

    loader = make(Shuffled(1))
    next(iter(loader))
    list(resumed(saved(loader), Shuffled(1)))
    with pytest.warns(UserWarning, match="Shuffled was read again"):
        list(resumed(saved(loader), Shuffled(2)))


def test_samples_that_cannot_be_compared_give_no_warning(torchdata):
    class Opaque(Stream):
        def sample(self, index):
            return index, object(), torch.eye(2).to_sparse(), float("nan")

    loader = make(Opaque())
    next(iter(loader))
    assert indices(resumed(saved(loader), Opaque())) == list(range(3, 9))


def test_a_stream_that_ends_before_the_saved_position_gives_a_warning(torchdata):
    loader = make(Stream())
    list(islice(loader, 2))
    with pytest.warns(UserWarning, match="may repeat or miss"):
        list(resumed(saved(loader), Stream(3)))


def test_given_the_state_of_rank_0_another_rank_goes_on_with_its_own_share(torchdata):
    class Share(StreamWithStatefulIterator):
        def __init__(self, rank):
            super().__init__()
            self.share = lambda: range(rank, 18, 2)

    first, second = (make(Share(rank), split=(rank, 2)) for rank in range(2))
    next(iter(first)), next(iter(second))
    again = resumed(saved(first), Share(1), split=(1, 2))
    assert (list(again), list(again)) == (list(second), list(second))


def test_a_stream_leaves_the_global_generators_as_found(torchdata):
    loader = make(Stream())
    state, expected = RngState().state_dict(), noise()
    RngState().load_state_dict(state)
    next(iter(loader)), list(loader)
    assert noise() == expected


def test_a_stream_refuses_another_worker_count_within_an_epoch(torchdata):
    loader = make(Stream())
    next(iter(loader))
    with pytest.raises(MismatchError, match="num_workers=0"):
        resumed(saved(loader), Stream(), num_workers=2)


def test_a_stream_without_torchdata_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchdata.stateful_dataloader", None)
    with pytest.raises(UnsupportedError, match="pip install torchdata"):
        make(Stream())


def test_a_data_pipe_is_refused_rather_than_left_unsharded():
    with pytest.raises(UnsupportedError, match="IterDataPipe"):
        make(IterableWrapper(range(4)).sharding_filter())
