"""What code that was written for a `DataLoader` finds on a `ResumableLoader`."""

import copy
import pickle

import pytest
from torch.utils.data import DataLoader, DistributedSampler

import recordable
from recordable import ResumableLoader
from tests.data.loader_parts import Stream, indices
from tests.data.loader_setups import each_setup, make, warning_rules

pytestmark = warning_rules

SETTINGS = [
    *("dataset", "batch_size", "collate_fn", "drop_last", "multiprocessing_context", "num_workers"),
    *("persistent_workers", "pin_memory", "prefetch_factor", "timeout", "worker_init_fn"),
]


@pytest.mark.parametrize(
    "positional",
    [
        (),
        (4, True),
        (None,),
        (1, False, None, [[0, 1]]),
        (2, False, [3, 1], None, 1, list, False, True, 9, id),
    ],
    ids=range(5),
)
def test_positional_arguments_give_the_settings_of_a_dataloader(positional):
    ours, plain = ResumableLoader(range(10), *positional), DataLoader(range(10), *positional)
    assert [getattr(ours, name) for name in SETTINGS] == [getattr(plain, name) for name in SETTINGS]
    assert (len(ours), len(ours.sampler)) == (len(plain), len(plain.sampler))
    assert (ours.batch_sampler is None) == (plain.batch_sampler is None)


def test_a_positional_shuffle_shuffles():
    assert list(ResumableLoader(range(11), 11, True, collate_fn=list)) == [indices(make(shuffle=True))]


@pytest.mark.parametrize("keywords", [{"batch_size": 2}, {"batchsize": 2}], ids=["twice", "unknown"])
def test_a_bad_keyword_is_named(keywords):
    with pytest.raises(TypeError, match=next(iter(keywords))):
        ResumableLoader(range(4), 2, **keywords)


@each_setup
def test_the_batch_sampler_yields_the_loaders_order_and_moves_nothing(setup):
    loader = make(**setup())
    if loader.batch_sampler is not None:
        loader.set_epoch(1)
        assert list(loader.batch_sampler) == [indices([batch]) for batch in loader]


@pytest.mark.parametrize(
    "arguments", [{}, {"split": (1, 2)}, {"sampler": [4, 4, 9], "shuffle": False}], ids=str
)
def test_the_sampler_yields_this_ranks_indices(arguments):
    loader = make(**{"shuffle": True} | arguments)
    assert list(loader.sampler) == indices(loader)


def test_the_sampler_passes_for_the_one_that_was_given():
    loader = make(sampler=DistributedSampler(range(11), 2, 1))
    assert isinstance(loader.sampler, DistributedSampler)
    assert loader.sampler.num_replicas == 2


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))], ids=range(2))
def test_a_copy_has_the_position_and_a_sampler_of_its_own(clone):
    loader = make(shuffle=True)
    loader.sampler.set_epoch(1)
    next(iter(loader))
    other = clone(loader)
    assert list(other) == list(loader)
    other.sampler.set_epoch(7)
    assert (other.epoch, loader.epoch) == (7, 2)


def test_the_sampler_is_not_stored_apart_from_its_loader(tmp_path):
    with pytest.raises(recordable.UnsupportedError, match=r"Cannot store sampler.*Leave it out"):
        recordable.save({"sampler": make().sampler}, tmp_path)


@pytest.mark.parametrize("name", ["collate_fn", "batch_size", "dataset", "sampler"])
def test_changing_a_setting_afterwards_gives_a_warning(name):
    with pytest.warns(UserWarning, match=f"Setting {name} has no effect"):
        setattr(make(), name, None)


def test_a_subclass_may_have_attributes_of_its_own_under_those_names():
    class Accumulating(ResumableLoader):
        def __init__(self, dataset):
            self.dataset, self.batch_size = dataset, 4
            super().__init__(self.dataset, batch_size=self.batch_size // 2, collate_fn=list)
            self.timeout = "none"

        @property
        def sampler(self):
            return "mine"

    loader = Accumulating(range(4))
    assert (loader.batch_size, loader.timeout, loader.sampler) == (4, "none", "mine")
    assert list(loader) == [[0, 1], [2, 3]]


def test_a_subclass_may_keep_an_iterator_of_its_own():
    class Stepping(ResumableLoader):
        def __init__(self, dataset):
            self._iterator = None
            super().__init__(dataset, 2, collate_fn=list)

        def take(self):
            self._iterator = self._iterator or iter(self)
            return next(self._iterator)

    for dataset in (range(4), Stream(4)):
        loader = Stepping(dataset)
        assert [loader.take(), loader.take()] == list(ResumableLoader(dataset, 2, collate_fn=list))
