import multiprocessing
import os
import random
from itertools import count, islice

import numpy as np
import pytest
import torch
from torch.utils.data import (
    DataLoader,
    RandomSampler,
    Subset,
    get_worker_info,
)

from recordable.data.loader import ResumableLoader
from recordable.data.rng import RngState
from recordable.errors import MismatchError, RebuildError
from tests.data.loader_parts import (
    Noisy,
    indices,
    noise,
)
from tests.data.loader_setups import (
    SETUPS,
    assert_resumes_anywhere,
    each_setup,
    epoch_loop,
    make,
    resumed,
    saved,
    unseeded,
    warning_rules,
)

pytestmark = warning_rules


# Resuming


@each_setup
def test_a_run_resumed_at_any_moment_sees_what_an_unbroken_one_does(setup):
    assert_resumes_anywhere(lambda: make(**setup()))


@each_setup
def test_workers_and_their_prefetching_change_neither_batches_nor_states(setup):
    assert epoch_loop(make(**setup(), num_workers=2, persistent_workers=True)) == epoch_loop(make(**setup()))


@pytest.mark.parametrize(
    "workers", [{"num_workers": 3}, {"num_workers": 1, "multiprocessing_context": "spawn"}]
)
def test_a_run_resumes_exactly_on_other_workers(workers):
    unbroken = epoch_loop(make(shuffle=True), epochs=1)
    assert epoch_loop(resumed(unbroken[1][1], shuffle=True, **workers), epochs=1) == unbroken[2:]


@pytest.mark.parametrize("stop", range(1, 10))
def test_a_loop_that_counts_steps_resumes_exactly(stop):
    def train(loader, step, until):
        seen = []
        while step < until:
            for batch in loader:
                seen.append(batch)
                if (step := step + 1) == until:
                    return seen
            seen.append("between epochs")
        return seen

    first = make(shuffle=True)
    before = train(first, 0, stop)
    assert before + train(resumed(saved(first), shuffle=True), stop, 10) == train(make(shuffle=True), 0, 10)


def test_after_an_epoch_has_ended_the_next_is_full():
    loader = make(shuffle=True)
    first = indices(loader)
    again = resumed(saved(loader), shuffle=True)
    assert again.epoch == 1
    second = indices(again)
    assert sorted(second) == sorted(first) == list(range(11))
    assert second != first


def test_a_save_on_the_last_batch_comes_back_to_finish_that_epoch():
    loader = make()
    list(islice(loader, len(loader)))
    again = resumed(saved(loader))
    assert (again.epoch, list(again), again.epoch) == (0, [], 1)


def test_resuming_reads_no_skipped_sample():
    loader = make()
    list(islice(loader, 2))
    again = resumed(saved(loader))
    list(again)
    assert again.dataset.read == [6, 7, 8, 9, 10]


def test_an_endless_sampler_resumes_far_into_its_epoch():
    class Endless:
        def __iter__(self):
            return (random.randrange(11) for _ in count())

    loader = make(sampler=Endless(), batch_size=1500)
    list(islice(loader, 3))
    again = resumed(saved(loader), sampler=Endless(), batch_size=1500)
    assert next(iter(again)) == next(iter(loader))


def test_the_saved_seed_wins():
    loader = make(shuffle=True, seed=1)
    assert list(resumed(saved(loader), shuffle=True, seed=2)) == list(loader)


def test_another_batch_size_continues_with_the_same_samples():
    loader = make(shuffle=True)
    next(iter(loader))
    again = resumed(saved(loader), shuffle=True, batch_size=5)
    assert [s for b in again for s in b["samples"]] == [s for b in loader for s in b["samples"]]


def test_between_epochs_the_dataset_may_have_grown():
    loader = make(shuffle=True)
    list(loader)
    again = resumed(saved(loader), Noisy(14), shuffle=True)
    assert (again.epoch, sorted(indices(again))) == (1, list(range(14)))


@pytest.mark.parametrize("arguments", [{}, {"drop_last": True}, {"split": (1, 2)}], ids=str)
def test_an_epoch_saved_on_its_last_batch_stays_used_up_when_the_dataset_has_grown(arguments):
    loader, fresh = make(shuffle=True, **arguments), make(Noisy(18), shuffle=True, **arguments)
    list(islice(loader, len(loader))), list(fresh)
    again = resumed(saved(loader), Noisy(18), shuffle=True, **arguments)
    again = resumed(saved(again), Noisy(18), shuffle=True, **arguments)
    assert (list(again), list(again)) == ([], list(fresh))


# Iterators


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_every_iterator_yields_the_batch_at_the_loaders_position(workers):
    expected = list(make(shuffle=True))
    loader = make(shuffle=True, **workers)
    start, early = saved(loader), iter(loader)
    assert [next(early), next(iter(loader)), next(early)] == expected[:3]
    loader.load_state_dict(start)
    assert list(early) == expected
    assert (list(early), loader.epoch) == ([], 1)


def test_a_batch_that_raises_is_not_counted_until_a_later_one_is_handed_out():
    loader = ResumableLoader({0: 0, 2: 2, 3: 3}, batch_size=None)
    batches = iter(loader)
    next(batches)
    with pytest.raises(KeyError):
        next(batches)
    assert saved(loader)["offset"] == 1
    assert (next(batches), saved(loader)["offset"]) == (2, 3)


def test_workers_end_with_an_abandoned_iteration():
    before = set(multiprocessing.active_children())
    loader = make(num_workers=2)
    next(iter(loader))
    assert set(multiprocessing.active_children()) <= before


def test_persistent_workers_last_across_epochs():
    loader = ResumableLoader(
        range(2), collate_fn=lambda _: os.getpid(), num_workers=1, persistent_workers=True
    )
    assert len({*loader, *loader}) == 1


def test_worker_init_fn_gets_the_users_dataset():
    def grow(worker_id):
        get_worker_info().dataset.append(7)

    assert list(ResumableLoader([0], sampler=[1], num_workers=1, worker_init_fn=grow)) == [torch.tensor([7])]


@pytest.mark.parametrize(
    "arguments", [{}, {"batch_size": 4}, {"batch_size": 4, "drop_last": True}, {"batch_size": None}]
)
def test_batches_and_length_are_those_of_a_dataloader(arguments):
    data = [{"x": np.full(2, index), "y": index} for index in range(10)]
    ours, plain = ResumableLoader(data, **arguments), DataLoader(data, **arguments)
    assert len(ours) == len(plain)
    torch.testing.assert_close(list(ours), list(plain))


# Randomness


@pytest.mark.parametrize("setup", [*SETUPS.values(), lambda: {"num_workers": 1}], ids=[*SETUPS, "workers"])
def test_the_global_generators_are_left_as_found(setup):
    noise()  # Leaves spare normal deviates behind.
    state, expected = RngState().state_dict(), [noise() for _ in range(2)]
    RngState().load_state_dict(state)
    batches = iter(make(**setup()))
    next(batches)
    first = noise()
    list(batches)
    assert [first, noise()] == expected


def test_a_generator_shared_with_the_sampler_is_left_as_found():
    shared = unseeded()
    before = shared.get_state()
    list(make(sampler=RandomSampler(range(11), generator=shared)))
    assert torch.equal(shared.get_state(), before)


def test_the_kind_of_numpys_global_generator_neither_matters_nor_changes():
    expected, original, other = list(make()), np.random.get_bit_generator(), np.random.PCG64(0)
    np.random.set_bit_generator(other)
    try:
        assert list(make()) == expected
        assert np.random.get_bit_generator() is other
    finally:
        np.random.set_bit_generator(original)


@pytest.mark.parametrize("dataset", [Noisy(), Subset(Noisy(), range(8))], ids=["plain", "subset"])
def test_a_samples_randomness_depends_on_seed_epoch_and_index_alone(dataset):
    def samples(loader):
        return {sample for batch in loader for sample in batch["samples"]}

    loader = make(dataset)
    first = samples(loader)
    assert samples(make(dataset, shuffle=True, batch_size=2)) == first
    assert not samples(loader) & first
    assert not samples(make(dataset, seed=1)) & first


@pytest.mark.parametrize("arguments", [{"sampler": [5] * 4}, {"batch_sampler": [[5, 5], [5, 5]]}])
def test_a_repeated_index_gets_new_randomness(arguments):
    assert len({sample for batch in make(**arguments) for sample in batch["samples"]}) == 4


def test_numpy_and_torch_do_not_share_a_stream():
    def low_bytes(_):
        return np.random.randint(256, size=8).tolist(), torch.randint(256, (8,)).tolist()

    [(from_numpy, from_torch)] = ResumableLoader([0], collate_fn=low_bytes)
    assert from_numpy != from_torch


def test_a_dataloaders_generator_argument_sets_the_seed():
    assert list(make(shuffle=True, generator=torch.Generator().manual_seed(4))) == list(
        make(shuffle=True, seed=4)
    )


def test_the_global_seed_has_no_say_in_the_order():
    orders = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        orders.append(indices(make(shuffle=True)))
    assert orders[0] == orders[1] != indices(make(shuffle=True, seed=1))


def test_a_seed_gives_the_same_data_in_every_release():
    [batch] = make(shuffle=True, batch_size=11)
    assert indices([batch]) == [10, 7, 2, 6, 4, 9, 8, 0, 5, 1, 3]
    assert batch["samples"][0] == pytest.approx((10, 0.231503, 0.808001, 0.837947), abs=1e-6)


# Refusals


@pytest.mark.parametrize(("length", "batches"), [(10, 0), (10, 1), (12, 1), (12, 3)])
def test_a_dataset_that_shrank_or_grew_within_an_epoch_is_refused_and_nothing_changes(length, batches):
    first, loader = make(seed=1), make(Noisy(length))
    list(islice(first, batches))
    before = saved(loader)
    with pytest.raises(MismatchError, match=f"length was 11 and is {length}"):
        loader.load_state_dict(saved(first))
    assert saved(loader) == before


def test_another_kind_of_order_is_refused_only_within_an_epoch():
    loader = make(shuffle=True)
    next(iter(loader))
    with pytest.raises(MismatchError, match="'shuffled' and is 'sequential'"):
        resumed(saved(loader))
    list(loader)
    assert resumed(saved(loader)).epoch == 1


def test_a_foreign_state_is_refused():
    with pytest.raises(MismatchError, match="not a ResumableLoader's"):
        make().load_state_dict({"epoch": 1})


def test_a_sampler_that_cannot_repeat_its_order_gives_a_warning():
    class ShufflesInPlace(list):
        def __iter__(self):
            random.shuffle(self)
            return super().__iter__()

    loader = make(sampler=ShufflesInPlace(range(11)))
    list(loader), next(iter(loader))
    with pytest.warns(UserWarning, match="orders epoch 1 differently"):
        list(resumed(saved(loader), sampler=ShufflesInPlace(range(11))))


@pytest.mark.parametrize(
    "arguments", [{"in_order": False}, {"split": (2, 2)}, {"shuffle": True, "sampler": [0]}]
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        make(**arguments)


def test_a_holder_has_the_position_but_cannot_be_iterated():
    state = epoch_loop(make(shuffle=True))[6][1]
    holder = ResumableLoader._holding(state)
    assert (holder.epoch, holder.state_dict()) == (1, state)
    with pytest.raises(RebuildError, match=r"recordable\.restore"):
        iter(holder)
