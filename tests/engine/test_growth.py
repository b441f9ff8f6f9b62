"""Work and size grow no faster than the state. Work is counted in calls, so no test depends on the clock."""

import argparse
import copyreg
import dataclasses
import itertools
import math
import threading
import warnings
from collections import OrderedDict, defaultdict, deque

import numpy as np
import pytest
import torch
from torch import nn

import recordable
from recordable.engine import fill, unpack
from recordable.format import strict_json
from tests.costs import calls, peak
from tests.distributed.launch import on_ranks


@dataclasses.dataclass
class Sample:
    number: int
    shared: object


@dataclasses.dataclass(frozen=True)
class Frozen:
    shared: object


class Reopening:
    def __init__(self, number, shared):
        self.number, self.handle = number, Sample(number, shared)

    def __getstate__(self):
        return {"number": self.number}

    def __setstate__(self, state):
        vars(self).update(state, handle=None)


class Node:
    def __init__(self, value, previous=None):
        self.value, self.previous, self.next, self.data = value, previous, None, [torch.full((2,), value)]
        if previous:
            previous.next = self


def chain(length, shift=0):
    nodes = []
    for value in range(length):
        nodes.append(Node(value + shift, nodes[-1] if nodes else None))
    return nodes


def assert_chained(nodes):
    assert [node.value for node in nodes] == [node.data[0][0] for node in nodes] == list(range(len(nodes)))
    assert [node.next for node in nodes] == [*nodes[1:], None]
    assert [node.previous for node in nodes] == [None, *nodes[:-1]]


def sharing(make, count):
    shared = {f"word{number}": [number] for number in range(count)}
    return [make(number, shared) for number in range(count)]


def linked(count):
    items = [{"previous": None}]
    for _ in range(count):
        items.append({"previous": items[-1]})
    return items


def as_dict(number, shared):
    return {"number": number, "shared": shared}


def beside_a_model(items):
    model = nn.Linear(1, 1)
    return {"items": [[item, model] for item in items], "model": model}


def marked(samples):
    for sample in samples:
        sample.mark = [sample.shared]
    return samples


SAVED_AND_LIVE = {
    "items that share a dict": lambda n: ({"items": sharing(as_dict, n)}, {"items": []}),
    "items that link to each other": lambda n: ({"items": linked(n)}, {"items": []}),
    "a target that has some of them": lambda n: ({"items": linked(n)}, {"items": linked(3)}),
    "a target that has more of them": lambda n: ({"items": []}, {"items": sharing(as_dict, n)}),
    "items that refer to the model": lambda n: (beside_a_model(linked(n)), beside_a_model([])),
    "items of another class": lambda n: ({"items": sharing(as_dict, n)}, {"items": sharing(Sample, n)}),
    "items with a new attribute": lambda n: (sharing(Sample, n), marked(sharing(Sample, n))),
    "frozen items": lambda n: tuple(sharing(lambda _, shared: Frozen(shared), n) for _ in range(2)),
    "items that drop a handle": lambda n: (sharing(Reopening, n), sharing(Reopening, n)),
    "a chain": lambda n: (chain(n), chain(n, shift=5)),
}


@pytest.mark.parametrize("name", SAVED_AND_LIVE)
def test_restoring_twice_the_items_takes_twice_the_work(name, tmp_path):
    def work_for(count):
        saved, live = SAVED_AND_LIVE[name](count)
        recordable.save(saved, tmp_path)
        return calls(lambda: recordable.restore(live, tmp_path, strict=False))

    work_for(1)
    assert work_for(400) < 2.3 * work_for(200)


@pytest.mark.parametrize("kind", [list, deque, set, dict])
def test_plain_items_take_no_call_each_to_restore(kind, tmp_path):
    values = {str(number): number / 7 for number in range(50_000)}
    saved = {"values": values if kind is dict else kind(values.values())}
    recordable.save(saved, tmp_path)
    recordable.restore({"values": kind()}, tmp_path)
    live = {"values": (held := kind({"stale": 1}))}
    assert calls(lambda: recordable.restore(live, tmp_path)) < 10_000
    assert live == saved and live["values"] is held


def test_a_restore_takes_no_more_work_after_many_config_files_were_unpacked(tmp_path):
    (file := tmp_path / "train.conf").write_text("width = 64")
    config = recordable.dumps(recordable.ConfigFileRecordable(file))
    recordable.save({"step": 1}, tmp_path / "checkpoint")

    def work_after(count):
        for _ in range(count):
            recordable.loads(config)
        return calls(lambda: recordable.restore({"step": 0}, tmp_path / "checkpoint"))

    work_after(1)
    at_first = work_after(0)
    assert work_after(200) < at_first + 200


def test_where_a_class_comes_from_is_asked_once_in_a_save(tmp_path):
    recordable.save([Sample(0, None)], tmp_path)
    assert calls(lambda: recordable.save([Sample(n, None) for n in range(2000)], tmp_path)) < 2000 * 100


@pytest.mark.parametrize(
    "saved",
    [
        deque(range(500), maxlen=500),
        OrderedDict((str(number), [number]) for number in range(500, 0, -1)),
        defaultdict(list, {str(number): number for number in range(500)}),
        [(number, [math.inf]) for number in range(500)],
    ],
    ids=type,
)
def test_a_long_container_is_refilled_in_place_and_in_order(saved, tmp_path):
    recordable.save({"long": saved}, tmp_path)
    live = {"long": (held := deque(maxlen=3) if type(saved) is deque else type(saved)())}
    if isinstance(held, defaultdict):
        held.default_factory = list
    assert recordable.restore(live, tmp_path) == recordable.RestoreReport()
    assert live["long"] is held and repr(held) == repr(saved)


def test_selectors_reach_into_a_long_list(tmp_path):
    recordable.save({"losses": list(range(2000)), "step": 1}, tmp_path)
    live = {"losses": [-1] * 2000, "step": 0}
    recordable.restore(live, tmp_path, only=["losses/5", "step"])
    assert live == {"losses": [5 if index == 5 else -1 for index in range(2000)], "step": 1}
    recordable.restore(live, tmp_path, exclude=["*/7"])
    assert live["losses"] == [-1 if index == 7 else index for index in range(2000)]


def test_a_long_dict_at_the_root_is_matched_by_name(tmp_path):
    recordable.save({str(number): number for number in range(200)}, tmp_path)
    with pytest.raises(recordable.MismatchError, match="other: missing"):
        recordable.restore({"other": 1}, tmp_path)


@pytest.mark.parametrize("count", [200, 2000])
def test_a_module_in_a_long_list_is_not_made_up(count, tmp_path):
    recordable.save({"items": [*range(count), {"model": nn.Linear(1, 1)}]}, tmp_path)
    with pytest.raises(recordable.MismatchError, match=f"items/{count}: stored, but not in the target"):
        recordable.restore({"items": []}, tmp_path)


def test_new_items_refer_to_the_live_objects(tmp_path):
    recordable.save(beside_a_model(range(200)) | {"note": (note := {})} | {"notes": [[note]] * 200}, tmp_path)
    live = {"notes": [], **beside_a_model([]), "note": {}}
    recordable.restore(live, tmp_path)
    assert [model for _, model in live["items"]] == [live["model"]] * 200
    assert live["notes"][199][0] is live["note"]


@pytest.mark.parametrize("hold", [list, deque, set, lambda nodes: dict(enumerate(nodes))])
@pytest.mark.parametrize("length", [300, 1200])
def test_a_chain_that_one_container_holds_is_not_too_deep(hold, length, tmp_path):
    def ordered(state):
        held = state["all"].values() if isinstance(state["all"], dict) else state["all"]
        return sorted(held, key=lambda node: node.value)

    nodes = chain(length)
    recordable.save({"head": nodes[0], "all": hold(nodes)}, tmp_path)
    assert_chained(ordered(loaded := recordable.load(tmp_path)))
    assert loaded["head"] is ordered(loaded)[0]
    recordable.restore(fresh := {"head": (head := Node(7)), "all": hold([])}, tmp_path)
    assert_chained(ordered(fresh))
    assert ordered(fresh)[0] is head


@pytest.mark.parametrize("at", [None, "tip"])
def test_a_live_chain_is_filled_in_place(at, tmp_path):
    def state(nodes):
        return {"all": nodes, "tip": nodes[-1]}

    recordable.save(state(chain(1200)), tmp_path)
    live = state(list(nodes := chain(1200, shift=5)))
    assert recordable.restore(live[at] if at else live, tmp_path, at=at) == recordable.RestoreReport()
    assert_chained(nodes)
    assert live["all"] == nodes


def test_a_chain_that_nothing_else_holds_is_too_deep(tmp_path):
    with pytest.raises(recordable.UnsupportedError, match="nests over 100 levels"):
        recordable.save({"head": chain(300)[0]}, tmp_path)


class Caching(Node):
    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "cache"}


class Reducing(Node):
    def __reduce_ex__(self, protocol):
        return copyreg.__newobj__, (Reducing,), Caching.__getstate__(self)


@pytest.mark.parametrize("cls", [Caching, Reducing])
def test_a_chain_within_the_limit_needs_no_container_that_is_left_out_or_lies_further_down(cls, tmp_path):
    nodes = chain(70)
    nodes[0].__class__, nodes[0].cache, nodes[-1].recent = cls, list(nodes), nodes[40:]
    recordable.save({"head": nodes[0]}, tmp_path)
    loaded = [recordable.load(tmp_path)["head"]]
    while loaded[-1].next:
        loaded.append(loaded[-1].next)
    assert_chained(loaded)
    assert loaded[-1].recent == loaded[40:]


class Session:
    def __init__(self, **parts):
        vars(self).update(parts)

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Draining:
    calls = 0

    def save(self, folder):
        self.calls += 1

    @classmethod
    def load(cls, folder):
        return cls()


def with_gaps(lost, shift=0):
    """A chain of 70, beside a container of its links or their parts that turns out to be, or to hold, a gap."""
    nodes, locks = chain(70, shift), [threading.Lock() for _ in range(70)]
    for node, lock in zip(nodes, locks, strict=True):
        node.lock = argparse.Namespace(lock=lock) if lost == "locks in a library's objects" else lock
    listed = {"the links": nodes, "their lists": [node.data for node in nodes]}.get(lost)
    beside = argparse.Namespace(listed=listed, lock=threading.Lock()) if listed else locks
    nodes[-1].again = nodes[-2].data
    return {"queue": Draining(), "session": Session(head=nodes[0], beside=beside)}, nodes


LOST = ["locks", "locks in a library's objects", "the links", "their lists"]


@pytest.mark.filterwarnings("ignore:Saved without")
@pytest.mark.parametrize("lost", LOST)
def test_nor_does_it_need_what_turns_out_to_be_a_gap(lost, tmp_path):
    saved, _ = with_gaps(lost)
    recordable.save(saved | {"long": chain(300)}, tmp_path)
    assert saved["queue"].calls == 1
    assert recordable.load(tmp_path, at="session/head" + "/next" * 69 + "/value") == 69
    live, nodes = with_gaps(lost, shift=5)
    assert recordable.restore(live, tmp_path, exclude=["long"], attributes=True) == recordable.RestoreReport()
    assert_chained(nodes)
    assert nodes[-1].again is nodes[-2].data


def save_and_restore_with_gaps(folder):
    for lost in LOST:
        with warnings.catch_warnings(action="ignore"):
            recordable.save(with_gaps(lost)[0], folder, distributed=True)
        live, nodes = with_gaps(lost, shift=5)
        recordable.restore(live, folder, attributes=True, distributed=True)
        assert_chained(nodes)


@pytest.mark.slow
def test_nor_with_several_ranks(tmp_path):
    on_ranks(2, save_and_restore_with_gaps, tmp_path)


def test_a_link_that_cannot_be_stored_is_named(tmp_path):
    nodes = chain(70)
    nodes[60].lock = threading.Lock()
    index = Session(index=argparse.Namespace(nodes=nodes, lock=threading.Lock()))
    with pytest.raises(recordable.UnsupportedError, match=r"Cannot store head/next.*/lock"):
        recordable.save({"head": nodes[0], "session": index}, tmp_path)


def test_a_chain_whose_container_is_a_gap_keeps_to_the_limit(tmp_path):
    nodes = chain(130)
    session = Session(head=nodes[0], index=argparse.Namespace(nodes=nodes, lock=threading.Lock()))
    with pytest.raises(recordable.UnsupportedError, match="nests over 100 levels"):
        recordable.save(session, tmp_path)


class Summary:
    def __init__(self, items):
        self.items, self.size = items, len(items)

    def __reduce__(self):
        return Summary, (self.items,)


def test_a_chain_does_not_hide_that_an_object_is_built_out_of_itself(tmp_path):
    nodes = chain(70)
    nodes[-1].summary = summary = Summary([nodes[0]])
    with pytest.raises(recordable.UnsupportedError, match="built out of itself"):
        recordable.save(Sample(summary, nodes), tmp_path)


def test_what_nests_within_the_limit_is_matched_on_the_callers_thread(tmp_path, monkeypatch):
    recordable.save(chain(90), tmp_path)
    threads = set()
    monkeypatch.setattr(Node, "__getstate__", lambda self: threads.add(threading.get_ident()) or vars(self))
    recordable.restore(nodes := chain(90, shift=5), tmp_path)
    assert_chained(nodes)
    assert threads == {threading.get_ident()}


def test_a_dropped_collaborator_is_judged_by_what_it_holds_after_it_is_filled(tmp_path):
    def state(observation):
        wrapper = Reopening(0, None)
        wrapper.handle = Sample(0, observation)
        return [wrapper.handle, wrapper]

    recordable.save(state(np.ones(2)), tmp_path)
    with pytest.warns(UserWarning, match="1/handle"):
        recordable.restore(live := state(None), tmp_path)
    assert live[1].handle is live[0]


class Step:
    def __init__(self, reward, following):
        self.__setstate__({"reward": reward, "following": following})

    def __getstate__(self):
        return {"reward": self.reward, "following": self.following}

    def __setstate__(self, state):
        vars(self).update(state)
        self.total = self.reward + (self.following.total if self.following else 0)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("only", [None, ["first"]])
def test_each_link_of_a_chain_is_filled_before_the_one_that_holds_it(order, only, tmp_path):
    def episode(reward):
        steps = list(itertools.accumulate([None] * 401, lambda last, _: Step(reward, last)))[1:]
        return {"steps": steps[::order], "first": steps[-1]}

    recordable.save(episode(1), tmp_path)
    recordable.restore(live := episode(0), tmp_path, only=only)
    assert live["first"].total == 400


def test_the_paths_of_a_chain_take_linear_room(tmp_path):
    def room_for(length):
        recordable.save(nodes := chain(length), tmp_path)
        return peak(lambda: recordable.restore(nodes, tmp_path))

    room_for(1)
    assert room_for(2000) < 2.3 * room_for(1000)


TEXT = "système prompt " * 1000
MENTIONS = {
    "a string": lambda: [{"prompt": TEXT} for _ in range(2000)],
    "equal strings": lambda: [TEXT[:-1] + " " for _ in range(2000)],
    "a key": lambda: [{TEXT: number, "other": TEXT} for number in range(2000)],
    "a key beside a number": lambda: [{TEXT: number, 1: 2} for number in range(2000)],
    "a string in a tuple": lambda: [(TEXT, 1)] * 2000,
    "bytes": lambda: [TEXT.encode()] * 2000,
    "a tuple": lambda: [tuple(range(3000))] * 2000,
    "a huge number": lambda: [7**4000] * 2000,
    "a string that is no text": lambda: [TEXT + "\udc80"] * 2000,
}


@pytest.mark.parametrize("name", MENTIONS)
def test_what_is_mentioned_many_times_is_stored_once(name):
    data = recordable.dumps({"value": (value := MENTIONS[name]())})
    assert len(data) < 1_000_000
    assert recordable.loads(data)["value"] == value
    assert peak(lambda: recordable.loads(data)) < 10_000_000


@pytest.mark.parametrize(
    "make",
    [
        lambda values: torch.from_numpy(values).unfold(0, 512, 1),
        lambda values: torch.from_numpy(values)[100:].unfold(0, 512, 3).T,
        lambda values: np.lib.stride_tricks.sliding_window_view(values, 512),
        lambda values: np.lib.stride_tricks.sliding_window_view(values[::-1], 512),
    ],
)
def test_windows_that_overlap_take_the_room_of_their_storage(make, tmp_path):
    values = np.arange(5000, dtype="f")
    recordable.save({"windows": (windows := make(values))}, tmp_path)
    assert recordable.inspect(tmp_path).size < 2 * values.nbytes
    assert np.array_equal(recordable.load(tmp_path)["windows"], windows)
    dense = torch.zeros(windows.shape) if torch.is_tensor(windows) else np.zeros(windows.shape, "f")
    for live in (make(np.zeros_like(values)), dense):
        recordable.restore(state := {"windows": live}, tmp_path)
        assert np.array_equal(state["windows"], windows)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ["x" * 99] * 200_000,
        lambda: ["é" * 99] * 60_000,
        lambda: [["x" * 99] * 500 for _ in range(300)],
        lambda: {str(n): str(n) * 100_000 for n in range(100, 170)},
        lambda: recordable.DictRecordable({"prompts": [TEXT] * 2000}),
    ],
    ids=["short strings", "no ASCII", "short lists", "long strings", "a file that stays plain"],
)
def test_too_much_text_is_refused_before_it_is_copied(make, monkeypatch, tmp_path):
    monkeypatch.setattr(strict_json, "MAX_BYTES", 10_000_000)
    state = {"text": make()}
    recordable.save({}, tmp_path)

    def save():
        with pytest.raises(recordable.UnsupportedError, match="would pass 1 GiB of JSON"):
            recordable.save(state, tmp_path)

    assert peak(save) < 5_000_000


def test_arrays_are_read_in_batches_of_any_size(monkeypatch, tmp_path):
    for module in (fill, unpack):
        monkeypatch.setattr(module, "MOST_REQUESTS", 3)

    def state(shift):
        base = torch.arange(6.0) + shift
        return [base, *(torch.full((2,), n + shift) for n in range(10)), base[2:], base.view(2, 3).T]

    recordable.save(state(0), tmp_path)
    recordable.restore(live := state(5), tmp_path)
    assert repr(live) == repr(recordable.load(tmp_path)) == repr(state(0))


def test_a_module_that_is_renamed_into_a_long_dict_is_not_made_up(tmp_path):
    recordable.save({"model": nn.Linear(1, 1), "table": {str(n): (n,) for n in range(1200)}}, tmp_path)
    report = recordable.restore({"table": {}}, tmp_path, rename={"model": "table/model"}, strict=False)
    assert report.unexpected == ["table/model"]
