"""Loops that announce their epochs, as trainers do, and need not exhaust the loader."""

from itertools import islice

import pytest
from torch.utils.data import DistributedSampler

from tests.data.loader_parts import indices
from tests.data.loader_setups import each_setup, make, resumed, saved, warning_rules

pytestmark = warning_rules


def epochs(count, **arguments):
    loader = make(**arguments)
    return [list(loader) for _ in range(count)]


def stopped_at(epoch, batches):
    """A loader that was restored after so many batches of that epoch."""
    loader = make(shuffle=True)
    loader.set_epoch(epoch)
    list(islice(loader, batches))
    return resumed(saved(loader), shuffle=True)


EPOCHS = epochs(5, shuffle=True)


@each_setup
def test_a_loop_that_never_exhausts_the_loader_reads_what_a_plain_one_does(setup):
    loader = make(**setup())
    for epoch, expected in enumerate(epochs(3, **setup())):
        loader.set_epoch(epoch)
        assert list(islice(loader, len(expected))) == expected


@pytest.mark.parametrize(
    "listener", [lambda it: it, lambda it: it.sampler, lambda it: it.batch_sampler.sampler], ids=range(3)
)
@pytest.mark.parametrize("batches", [2, None])
def test_the_loader_and_its_samplers_each_start_the_epoch_they_are_told(listener, batches):
    loader = make(shuffle=True)
    for epoch in (0, 1, 3, 3, 2):
        listener(loader).set_epoch(epoch)
        assert (loader.epoch, list(islice(loader, batches))) == (epoch, EPOCHS[epoch][:batches])


def test_an_iterator_made_before_the_announcement_follows_it():
    loader = make(shuffle=True, num_workers=1)
    batches = iter(loader)
    loader.set_epoch(2)
    assert list(batches) == EPOCHS[2]


def test_announcing_the_epoch_at_every_batch_loses_no_ground():
    loader = make(shuffle=True)
    for done, batch in enumerate(loader):
        loader.set_epoch(0)
        assert [batch, *resumed(saved(loader), shuffle=True)] == EPOCHS[0][done:]


def test_a_save_after_an_announcement_holds_the_announced_epoch():
    loader = make(shuffle=True)
    next(iter(loader))
    loader.set_epoch(3)
    assert list(resumed(saved(loader), shuffle=True)) == EPOCHS[3]


@pytest.mark.parametrize("first", [2, 0], ids=["counting on", "counting from 0"])
def test_announcing_an_epoch_keeps_a_restored_position(first):
    loader, seen = stopped_at(epoch=2, batches=1), []
    for epoch in range(first, first + 2):
        loader.set_epoch(epoch)
        seen.append(list(islice(loader, 3)))
    assert seen == [EPOCHS[2][1:], EPOCHS[3][:3]]


def test_announcing_a_later_epoch_leaves_a_restored_position():
    loader = stopped_at(epoch=2, batches=4)
    loader.set_epoch(3)
    assert list(loader) == EPOCHS[3]


def test_several_passes_in_each_announced_epoch_never_repeat_an_order():
    loader, seen = make(shuffle=True), []
    for epoch in range(2):
        loader.set_epoch(epoch)
        seen += [list(loader), list(loader)]
    assert seen == EPOCHS[:4]


def test_an_epoch_that_is_no_integer_is_refused():
    with pytest.raises(TypeError, match="float"):
        make().set_epoch(1.5)


def test_announcing_to_ones_own_sampler_is_harmless_in_a_loop_that_exhausts_the_loader():
    sampler = DistributedSampler(range(11), 1, 0)
    loader = make(sampler=sampler)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        assert indices(loader) == list(sampler)


def test_announcing_to_ones_own_sampler_gives_a_warning_in_a_loop_that_does_not():
    sampler = DistributedSampler(range(11), 1, 0)
    loader = make(sampler=sampler)
    next(iter(loader))
    sampler.set_epoch(1)
    with pytest.warns(UserWarning, match="Call loader.set_epoch"):
        next(iter(loader))


def endless(loader):
    while True:
        yield from loader


def fixed_length_epochs(loader, length, start=0):
    """Each batch of a loop whose epochs have `length` batches, whatever the loader's have."""
    for epoch in range(start // length, 4):
        loader.set_epoch(epoch)
        yield from islice(endless(loader), length - max(start - epoch * length, 0))


@pytest.mark.parametrize("extra", [1, 3, len(EPOCHS[0]) + 2])
def test_epochs_that_run_on_into_a_further_pass_resume_exactly_at_every_batch(extra):
    loader, length = make(shuffle=True), len(EPOCHS[0]) + extra
    unbroken = [(batch, saved(loader)) for batch in fixed_length_epochs(loader, length)]
    for done, (_, state) in enumerate(unbroken, 1):
        again = resumed(state, shuffle=True)
        rest = [(batch, saved(again)) for batch in fixed_length_epochs(again, length, done)]
        assert rest == unbroken[done:]


def test_a_loop_that_announces_only_where_it_starts_keeps_a_restored_position():
    loader = make(shuffle=True)
    loader.set_epoch(0)
    list(loader), list(loader), next(iter(loader))
    loader = resumed(saved(loader), shuffle=True)
    loader.set_epoch(2)
    assert [list(loader), list(loader)] == [EPOCHS[2][1:], EPOCHS[3]]


@pytest.mark.parametrize("batches", [1, None])
def test_a_look_at_the_data_before_the_first_announcement_loses_no_batch(batches):
    loader = stopped_at(epoch=2, batches=1)
    list(islice(loader, batches))
    loader.set_epoch(2)
    assert list(loader) == EPOCHS[2][1:]


@pytest.mark.parametrize("first", [2, 0], ids=["counting on", "counting from 0"])
def test_a_loop_may_announce_after_each_epoch(first):
    loader, seen = stopped_at(epoch=2, batches=1), []
    for epoch in range(first, first + 3):
        seen.append(list(loader))
        loader.set_epoch(epoch + 1)
    assert seen == [EPOCHS[2][1:], EPOCHS[3], EPOCHS[4]]
