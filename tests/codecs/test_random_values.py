"""Random nested values, with sharing and cycles. RECORDABLE_RANDOM_VALUES sets how many."""

import collections
import datetime
import decimal
import os
import pathlib
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

import recordable
from tests.codecs import kinds
from tests.codecs.likeness import assert_same, copy_of

COUNT = int(os.environ.get("RECORDABLE_RANDOM_VALUES", "300"))

# Among the keys are the words of the format itself.
KEYS = [
    *("", "a", "A", "0", "$", "$id", "$in", "a/b", "..", "é", "\ud800", "items", "pairs", "class", "at"),
    *("shape", "state_dict", "record", "id", "tie", "attributes", "fields", "base", "modules", "value"),
    *(0, -1, 2**70, 1.5, None, b"k", (1, "a"), frozenset({1}), kinds.Colour.RED, kinds.Frozen(1)),
]
LEAVES = [
    *KEYS,
    *(True, False, -0.0, 1e308, 5e-324, float("inf"), float("nan"), 1 - 2j, 2**63, -(2**63), b"\0" * 300),
    *(pathlib.Path("a/b"), datetime.date(2020, 2, 29), decimal.Decimal("1.10"), range(1, 9, 2), ..., ()),
    *(kinds.Access(3), kinds.double, kinds.Box, np.float32(0.1), np.dtype(">i2"), torch.bfloat16),
]


class Maker:
    """The same `seed` gives the same structure; `content` sets the numbers in its arrays."""

    def __init__(self, seed, content=0):
        self.random, self.numbers = random.Random(seed), np.random.default_rng([seed, content])
        self.made = []

    def value(self, depth):
        roll = self.random.random()
        if roll < 0.2 and self.made:
            return self.random.choice(self.made)
        if roll < 0.4 or not depth:
            return self.random.choice(LEAVES)
        makers = [self.array, self.sequence, self.immutable, self.mapping, self.mapping, self.instance]
        return self.random.choice(makers)(depth - 1)

    def keep(self, value):
        self.made.append(value)
        return value

    def values(self, depth):
        return [self.value(depth) for _ in range(self.random.randrange(5))]

    def array(self, depth):
        shape = [self.random.randrange(1, 4) for _ in range(self.random.randrange(3))]
        array = np.asarray(self.numbers.random(shape) * 99).astype(self.random.choice(["f4", "f8", "i2"]))
        roll = self.random.randrange(5)
        if roll == 4:
            module = nn.Linear(2, 2)
            module.weight.data = torch.from_numpy(self.numbers.random((2, 2)))
            module.bias = None
            self.keep(module.weight)
            return self.keep(module)
        return self.keep([array, array.T, torch.from_numpy(array), torch.from_numpy(array.T)][roll])

    def sequence(self, depth):
        sequence = self.keep(self.random.choice([list, list, collections.deque, kinds.History])())
        sequence.extend(self.values(depth))
        return sequence

    def immutable(self, depth):
        roll = self.random.randrange(4)
        if roll == 0:
            return self.keep(kinds.Point(self.value(depth), self.value(depth)))
        if roll == 1:
            return self.keep(self.random.choice([set, frozenset])(self.random.sample(KEYS, 3)))
        return self.keep(tuple(self.values(depth)))

    def mapping(self, depth):
        blanks = [{}, {}, {}, collections.OrderedDict(), collections.defaultdict(list), kinds.Table("t")]
        mapping = self.keep(self.random.choice(blanks))
        mapping.update((self.random.choice(KEYS), value) for value in self.values(depth))
        return mapping

    def instance(self, depth):
        cls = self.random.choice([kinds.Box, kinds.Slotted, kinds.Settings, types.SimpleNamespace])
        instance = self.keep(cls())
        for name in {kinds.Slotted: ("first", "second"), kinds.Settings: ("rate", "tags")}.get(cls, "ab"):
            setattr(instance, name, self.value(depth))
        return instance


def batches(size=50):
    return [pytest.param(range(start, start + size), id=str(start)) for start in range(0, COUNT, size)]


def check_each(seeds, check):
    for seed in seeds:
        try:
            check(seed)
        except Exception as error:
            error.add_note(f"The seed was {seed}.")
            raise


@pytest.mark.parametrize("seeds", batches())
def test_types_order_and_identity_survive_dumps_and_loads(seeds):
    def check(seed):
        value = Maker(seed).value(5)
        assert_same(value, copy_of(value))

    check_each(seeds, check)


@pytest.mark.parametrize("seeds", batches())
def test_types_order_and_identity_survive_save_and_load(seeds, tmp_path):
    def check(seed):
        value = Maker(seed).mapping(5)
        recordable.save(value, tmp_path / str(seed))
        assert_same(value, recordable.load(tmp_path / str(seed), mmap=seed % 4 == 0))

    check_each(seeds[::2], check)


@pytest.mark.parametrize("seeds", batches())
def test_restoring_makes_a_twin_equal_and_keeps_its_objects(seeds, memory_place):
    def check(seed):
        saved, twin = Maker(seed), Maker(seed, content=1)
        value, target = {"root": saved.mapping(5)}, {"root": twin.mapping(5)}
        before = list(twin.made)
        recordable.save(value, memory_place.url)
        recordable.restore(target, memory_place.url)
        assert_same(value, target)
        for expected, held in zip(saved.made, before, strict=True):
            if isinstance(held, torch.Tensor | np.ndarray) and id(expected) in _ids_in(value):
                assert_same(expected, held)

    check_each(seeds, check)


@pytest.mark.parametrize("seeds", batches())
def test_restoring_over_unrelated_data_gives_the_saved_value_or_a_mismatch_that_changes_nothing(
    seeds, memory_place
):
    def check(seed):
        value, target = {"root": Maker(seed).mapping(4)}, {"root": Maker(seed + 1).mapping(4)}
        recordable.save(value, memory_place.url)
        try:
            recordable.restore(target, memory_place.url)
        except recordable.MismatchError:
            assert_same({"root": Maker(seed + 1).mapping(4)}, target)
        else:  # Live containers keep their class, and arrays their dtype.
            assert _outline(target["root"], 4) == _outline(value["root"], 4)

    check_each(seeds, check)


def _outline(value, depth):
    """The keys and the leaves, down to a depth."""
    if isinstance(value, dict):
        return depth and [(key, _outline(item, depth - 1)) for key, item in value.items()]
    if isinstance(value, list | tuple | collections.deque):
        return depth and [_outline(item, depth - 1) for item in value]
    if isinstance(value, torch.Tensor | np.ndarray):
        return np.asarray(value.tolist(), "f4").tolist()
    return repr(value) if isinstance(value, str | int | float | bytes | None) else "another object"


def _ids_in(value):
    """What a later item with the same key displaced is not part of the value."""
    found, stack = set(), [value]
    while stack:
        if id(value := stack.pop()) not in found:
            found.add(id(value))
            if isinstance(value, dict | list | tuple | collections.deque):
                stack += value.values() if isinstance(value, dict) else value
    return found
