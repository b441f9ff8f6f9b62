import json
import random
import time
from collections import OrderedDict
from datetime import UTC, date, datetime, timedelta, tzinfo
from decimal import Decimal
from pathlib import Path, PureWindowsPath

import pytest
from pyhocon import ConfigFactory, ConfigList, ConfigTree, ConfigUnquotedString
from pyhocon.config_tree import NoneValue

from recordable.errors import CorruptError, RebuildError, UnsupportedError
from recordable.hocon import dump_tree, fill_tree, load_tree, scalars

TEXTS = [
    "",
    "$",
    "$$",
    "$a",
    "value",
    "a.b",
    '"a.b"',
    '( ) , % "',
    "\t\x1b\0",
    '"""',
    "${x}",
    "é😀",
    "\udc80",
]
SCALARS = [
    *TEXTS,
    *[None, True, 0, -(2**80), 1.0, -0.0, 1e-5, float("nan"), float("inf"), -float("inf"), 1 - 2j, b"\0\xff"],
    *[Decimal("1.10"), Path("a/b"), PureWindowsPath("C:/a"), ConfigUnquotedString("a"), frozenset([1]), ()],
    *[timedelta(0), timedelta(minutes=-90), date(2020, 2, 29), datetime(2020, 1, 2, 3, tzinfo=UTC)],
]


def shape(value):
    """All that can be observed of a value: `==` overlooks types and root flags, and fails on nan."""
    if isinstance(value, dict):
        items = OrderedDict.items(value) if isinstance(value, OrderedDict) else value.items()
        root = value.root if isinstance(value, ConfigTree) else None
        return type(value), root, [(shape(key), shape(item)) for key, item in items]
    if isinstance(value, list | tuple):
        return type(value), [shape(item) for item in value]
    return type(value), None if isinstance(value, NoneValue) else repr(value)


def tree_of(items, root=False):
    tree = ConfigTree(root=root)
    for key, value in items.items():
        tree[key] = value
    return tree


def random_tree(rng, depth=3):
    keys = rng.sample(TEXTS, rng.randrange(6))
    return tree_of({key: random_value(rng, depth) for key in keys}, root=rng.random() < 0.5)


def random_value(rng, depth):
    kind = rng.choice([None, None, ConfigTree, ConfigTree, list, ConfigList, tuple, set, dict, OrderedDict])
    if kind is None or not depth:
        return rng.choice([*SCALARS, NoneValue()])
    if kind is ConfigTree:
        return random_tree(rng, depth - 1)
    if kind is set:
        return {rng.choice(TEXTS)}
    items = [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return kind((rng.choice(SCALARS), item) for item in items) if issubclass(kind, dict) else kind(items)


def nested(depth, wrap):
    value = 1
    for _ in range(depth - 1):
        value = wrap(value)
    return tree_of({"a": value})


def test_random_trees_come_back_exactly():
    rng = random.Random(0)
    for _ in range(500):
        tree = random_tree(rng)
        assert shape(load_tree(dump_tree(tree))) == shape(tree)


def test_values_that_pyhocon_would_change_come_back_exactly():
    tree = ConfigFactory.parse_string("a = 36 hours, b = 1500ms, c = 3 months, d = [[null]], e = 1e999")
    tree.put("f", ["", "x"])
    assert shape(load_tree(dump_tree(tree))) == shape(tree)


def test_every_field_of_a_relativedelta_comes_back():
    module = pytest.importorskip("dateutil.relativedelta")
    value = module.relativedelta(years=1, days=-1.5, leapdays=1, hour=0, month=2, weekday=module.FR(-1))
    assert load_tree(dump_tree(tree_of({"a": value})))["a"] == value


def test_a_relativedelta_without_dateutil_says_what_to_install(monkeypatch):
    monkeypatch.setattr(scalars, "_RELATIVEDELTA", None)
    with pytest.raises(RebuildError, match="python-dateutil"):
        load_tree(b'{"a": {"$": "relativedelta", "value": {"months": 3}}}')


def test_an_ordinary_config_is_plain_json_and_valid_hocon():
    tree = ConfigFactory.parse_string("model { name = é, sizes = [1, 2] }, lr = 1e-3, seed = null")
    text = dump_tree(tree).decode()
    assert json.loads(text) == {"model": {"name": "é", "sizes": [1, 2]}, "lr": 0.001, "seed": None}
    assert '\n    "name": "é"' in text
    assert ConfigFactory.parse_string(text) == tree


def test_the_stored_form_is_stable():
    tree = tree_of({"$": float("inf"), "wait": timedelta(hours=36), "ids": {1: (2,)}})
    assert json.loads(dump_tree(tree)) == {
        "$": "tree",
        "$$": {"$": "float", "value": "inf"},
        "wait": {"$": "timedelta", "value": {"days": 1, "seconds": 43200}},
        "ids": {"$": "dict", "value": [[1, {"$": "tuple", "value": [2]}]]},
    }


def test_a_loaded_tree_can_be_edited_and_used_as_a_fallback():
    tree = load_tree(dump_tree(ConfigFactory.parse_string("a { b = 1 }, sizes = [1]")))
    tree.put("a.c", 2)
    override = ConfigFactory.parse_string("sizes = ${sizes} [2], d = ${a.c}", resolve=False)
    assert override.with_fallback(tree) == {"a": {"b": 1, "c": 2}, "sizes": [1, 2], "d": 2}
    assert ConfigFactory.parse_string("x = ${a.b}", resolve=False).resolve(tree) == {"x": 1}


def test_a_thousand_keys_load_in_milliseconds():
    data = dump_tree(tree_of({f"key{i}": tree_of({"value": i}) for i in range(1000)}))
    start = time.process_time()
    load_tree(data)
    assert time.process_time() - start < 0.5  # About 5 ms, with room for a garbage collection.


@pytest.mark.parametrize(
    "value",
    [object(), 10**5000, chr(0xD83D) + chr(0xDE00), datetime(2020, 1, 1, tzinfo=tzinfo()), tree_of({1: 2})],
    ids=["object", "huge int", "surrogate pair", "time zone", "int key"],
)
def test_a_value_that_would_not_come_back_is_refused_by_its_key(value):
    with pytest.raises(UnsupportedError, match="a/b/0"):
        dump_tree(tree_of({"a": tree_of({"b": [value]})}))


def test_an_unresolved_substitution_is_refused_by_its_key():
    with pytest.raises(UnsupportedError, match=r"a/b.*unresolved"):
        dump_tree(ConfigFactory.parse_string("a { b = ${c} }", resolve=False))


@pytest.mark.parametrize(
    "wrap", [lambda v: [v], lambda v: (v,), lambda v: {1: v}, lambda v: tree_of({"a": v})]
)
def test_dump_and_load_have_the_same_nesting_limit(wrap):
    data = dump_tree(nested(100, wrap))
    assert dump_tree(load_tree(data)) == data
    with pytest.raises(UnsupportedError, match="100 levels"):
        dump_tree(nested(101, wrap))
    with pytest.raises(CorruptError, match="100 levels"):
        load_tree(b'{"a": %s}' % data)


@pytest.mark.parametrize(
    "data",
    [b"", b"\xff", b"[]", b"a = 1", b'{"a": NaN}', b'{"$": []}', b'{"a": {"$": "new", "value": 1}}'],
)
def test_malformed_data_is_corrupt(data):
    with pytest.raises(CorruptError):
        load_tree(data)


def test_bottomless_nesting_is_corrupt():
    with pytest.raises(CorruptError):
        load_tree(b"[" * 1_000_000)


def test_a_tag_with_the_wrong_contents_raises_nothing_but_corrupt_error():
    fields = [{name: n} for name in ("days", "weekday", "dt1", "x") for n in ("x", 1e300, [], [9], None)]
    for tag in [*scalars.SCALARS, "tuple", "set", "dict", "config_list"]:
        for value in [None, 1, "x", [[]], [[[], 1]], ["ab"], *fields]:
            try:
                tree = load_tree(json.dumps({"a": {"$": tag, "value": value}}).encode())
            except CorruptError:
                continue
            dump_tree(tree)


def test_fill_keeps_the_containers_that_callers_hold():
    live = ConfigFactory.parse_string("old = 1, model { width = 1, old = 2 }, layers = [{ n = 1 }]")
    live.put("sizes", sizes := [1, 2, 3])
    model, layer = live["model"], live["layers"][0]
    saved = ConfigFactory.parse_string("sizes = [4], layers = [{ n = 2 }, { n = 3 }], model { width = 2 }")
    fill_tree(live, saved)
    assert shape(live) == shape(saved)
    assert (model, layer, sizes) == ({"width": 2}, {"n": 2}, [4])
    assert live["model"] is model
    assert live.with_fallback(ConfigFactory.parse_string("new = 1"))["new"] == 1


def test_fill_separates_a_container_that_was_held_under_two_keys():
    shared = [0]
    live = tree_of({"a": shared, "b": shared})
    fill_tree(live, tree_of({"a": [1], "b": [2]}))
    assert live == {"a": [1], "b": [2]}


def test_fill_makes_any_tree_equal_to_any_other():
    rng = random.Random(0)
    for _ in range(300):
        live, saved = random_tree(rng), random_tree(rng)
        expected = repr(shape(saved))
        fill_tree(live, saved)
        # A live list is kept whether or not it is a ConfigList.
        as_list = (repr(ConfigList), repr(list))
        assert repr(shape(live)).replace(*as_list) == expected.replace(*as_list)
