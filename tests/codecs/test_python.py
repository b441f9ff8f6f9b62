import argparse
import array
import collections
import dataclasses
import datetime as dt
import decimal
import fractions
import functools
import io
import math
import operator
import pathlib
import random
import re
import threading
import types
import typing
import uuid
import weakref

import pytest
import torch

import recordable
from tests.codecs import kinds
from tests.codecs.likeness import assert_same, copy_of, restored

EAST = dt.timezone(dt.timedelta(hours=5, minutes=30), "east")
VALUES = [
    *(
        None,
        True,
        0,
        -0.0,
        1.0,
        math.inf,
        -math.inf,
        math.nan,
        10**400,
        -(2**63) - 1,
        complex(math.inf, -0.0),
    ),
    *("", "\0\n\u2028😀", "\udc80", b"", b"\xff" * 1000, bytearray(b"ab"), array.array("d", range(99))),
    *((), (1, (2,)), [], {}, set(), {1, "1"}, frozenset({(1, 2)}), {0: "a", "0": "b"}, {"$": "ref", "id": 0}),
    *(collections.OrderedDict(b=1, a=2), collections.defaultdict(int, a=1), collections.Counter("aab")),
    *(collections.deque([1], maxlen=3), collections.ChainMap({"a": 1}, {}), collections.UserDict(a=1)),
    *(kinds.Point(1, 2), kinds.Batch([1]), kinds.Table("t"), kinds.History([1]), kinds.Name("n")),
    *(kinds.Colour.BLUE, kinds.Access(0), kinds.Access(3), kinds.Settings(), kinds.Frozen((1,))),
    *(kinds.Box(a=1), kinds.Box(), kinds.Box.Inner(), kinds.Slotted(1, 2), object(), uuid.UUID(int=7)),
    *(types.SimpleNamespace(a=1), argparse.Namespace(a=1)),
    *(pathlib.Path("/a/b"), pathlib.PurePosixPath("a"), pathlib.PureWindowsPath("C:/a")),
    *(dt.date.min, dt.time(1, 2, 3, 4, EAST), dt.datetime(2020, 1, 2, fold=1), dt.timedelta(-1, 2, 3)),
    *(dt.datetime(2020, 1, 2, tzinfo=dt.UTC), decimal.Decimal("-0.10"), fractions.Fraction(1, 3)),
    *(range(3), slice(1, None), ..., re.compile(b"a+", re.I), int, len, math.sqrt, operator.add),
    *(kinds.Box, kinds.Box.Inner, kinds.double, kinds.Box.empty, kinds.Box(a=1).describe, str.lower),
    *(functools.partial(kinds.double, 2), functools.partial(torch.nn.LayerNorm, eps=1e-6)),
    *(operator.itemgetter(1), operator.itemgetter("a", 2)),
    *(torch.Size([1, 2]), torch.device("cuda:1"), torch.channels_last, torch.sparse_csr, torch.relu),
    *(torch.nn.functional.gelu, torch.nn.functional.relu, torch.Tensor.add, torch.ones(2, 2).max(0)),
]


@pytest.mark.parametrize("value", VALUES, ids=[f"{n}-{type(each).__name__}" for n, each in enumerate(VALUES)])
def test_a_value_comes_back_exactly_alone_and_as_an_entry(value):
    assert_same(value, copy_of(value))
    assert_same({"entry": value, "again": value}, copy_of({"entry": value, "again": value}))


def test_each_value_is_restored_in_place_of_none(tmp_path):
    target = dict.fromkeys(range(len(VALUES)))
    restored(target, dict(enumerate(VALUES)), tmp_path)
    assert_same(dict(enumerate(VALUES)), target)


def test_each_value_is_restored_over_a_copy_of_itself(tmp_path):
    target = copy_of(VALUES)
    restored(target, VALUES, tmp_path)
    assert_same(VALUES, target)


def test_a_cycle_through_a_tuple_closes_on_the_same_tuple():
    pair = ([], 1)
    pair[0].append(pair)
    loaded = copy_of(pair)
    assert loaded[0][0] is loaded


def test_a_weak_reference_to_a_parent_points_to_the_loaded_parent():
    parent = kinds.Box()
    parent.child = kinds.Box(parent=weakref.ref(parent))
    loaded = copy_of(parent)
    assert loaded.child.parent() is loaded


def test_a_long_chain_of_references_loads():
    links = [kinds.Box(previous=None)]
    for _ in range(3000):
        links.append(kinds.Box(previous=links[-1]))
    link, count = copy_of({"links": links, "last": links[-1]}, at="last"), 0
    while link := link.previous:
        count += 1
    assert count == 3000


def test_nesting_works_up_to_the_limit_and_is_refused_beyond_it(tmp_path):
    def nested(depth):
        return functools.reduce(lambda inner, _: kinds.Box(inner=inner), range(depth), None)

    target = nested(99)
    restored(target, nested(99), tmp_path)
    assert_same(target, recordable.load(tmp_path))
    with pytest.raises(recordable.UnsupportedError, match="100 levels"):
        recordable.dumps(nested(102))


def test_a_python_generator_continues_after_load_and_after_restore(tmp_path):
    saved, live = random.Random(1), random.Random(2)
    saved.gauss()
    restored({"random": live}, {"random": saved}, tmp_path)
    assert saved.gauss() == live.gauss() == recordable.load(tmp_path)["random"].gauss()


class Holder(typing.Generic[typing.AnyStr], torch.nn.Identity):
    pass


def test_an_instance_of_a_subscripted_generic_class_has_no_gap():
    assert type(copy_of(Holder[str]())) is Holder


class Migrating:
    def __init__(self):
        self.size, self.lock = 1, threading.Lock()

    def __getstate__(self):
        return {"old_size": self.size}

    def __setstate__(self, state):
        self.size, self.lock = state["old_size"], threading.Lock()


def test_getstate_and_setstate_decide_what_is_stored(tmp_path):
    saved, live = Migrating(), Migrating()
    saved.size = 5
    restored(live, saved, tmp_path)
    assert live.size == recordable.load(tmp_path).size == 5


@dataclasses.dataclass
class NewSettings:
    rate: float
    tags: list
    notes: list = dataclasses.field(default_factory=list)


def test_a_renamed_dataclass_with_a_new_field_gets_its_default():
    loaded = copy_of(kinds.Settings(0.5), aliases={"tests.codecs.kinds.Settings": NewSettings})
    assert loaded == NewSettings(0.5, [], [])


def test_a_class_defined_in_a_function_is_named_by_an_alias():
    class Local:
        pass

    with pytest.raises(recordable.RebuildError, match=r"inside a function.*aliases"):
        copy_of(Local())
    assert type(copy_of(Local(), aliases={recordable.full_classname(Local): Local})) is Local


@pytest.mark.parametrize("value", [threading.Lock(), iter([1]), (n for n in ()), math, memoryview(b"")])
def test_an_unstorable_value_fails_the_save_by_its_path_and_keeps_the_old_checkpoint(value, tmp_path):
    recordable.save({"old": 1}, tmp_path)
    with pytest.raises(recordable.UnsupportedError, match=r"config/0/bad.*register"):
        recordable.save({"config": [kinds.Box(bad=value)]}, tmp_path)
    assert recordable.load(tmp_path) == {"old": 1}


@pytest.mark.parametrize(("kind", "content"), [(io.BytesIO, b"abc"), (io.StringIO, "abc")])
def test_a_file_in_memory_keeps_its_content_and_position_with_default_trust(kind, content, tmp_path):
    (saved := kind(content)).seek(1)
    restored(live := {"file": kind(content * 2)}, {"file": saved}, tmp_path)
    for file in (live["file"], recordable.load(tmp_path)["file"]):
        assert (file.getvalue(), file.read()) == (content, content[1:])
