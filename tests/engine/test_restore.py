import collections
import copy
import functools

import numpy as np
import pytest
import torch
from pyhocon import ConfigFactory
from torch import nn

import recordable
from tests.codecs import kinds
from tests.codecs.likeness import NOTHING_TO_REPORT, assert_same, restored


def entries(n):
    return {
        "parameter": nn.Parameter(torch.full((2,), float(n))),
        "array": np.full(2, n),
        "list": [n] * n,
        "dict": {f"key {n}": n},
        "set": {n},
        "deque": collections.deque([n], maxlen=n),
        "bytes": bytearray(n),
        "dataclass": kinds.Settings(n, [n]),
        "frozen": kinds.Frozen(torch.full((2,), n)),
        "object": kinds.Box(value=n),
        "slots": kinds.Slotted(n, n),
        "tuple": (torch.full((2,), n), [n]),
    }


def test_the_callers_own_objects_hold_the_saved_values(tmp_path):
    live = entries(1)
    held = dict(live)
    assert restored(live, entries(2), tmp_path) == NOTHING_TO_REPORT
    assert all(live[key] is held[key] for key in held)
    assert_same(entries(2), held)


def test_a_generator_and_a_config_are_filled_in_place(tmp_path):
    generator, config = np.random.default_rng(1), ConfigFactory.parse_string("a { b = 1 }, old = 1")
    inner = config["a"]
    saved = {"generator": np.random.default_rng(2), "config": ConfigFactory.parse_string("a { b = 2 }")}
    restored({"generator": generator, "config": config}, saved, tmp_path)
    assert generator.random() == saved["generator"].random()
    assert config == saved["config"] and inner["b"] == 2


def test_immutable_values_are_replaced_in_their_container(tmp_path):
    live = {"step": 0, "best": float("inf"), "point": kinds.Point(0, 0), "name": None}
    saved = {"step": 5, "best": torch.tensor(0.5), "point": kinds.Point(1, 2), "name": "a"}
    restored(live, saved, tmp_path)
    assert_same(saved, live)


@pytest.mark.parametrize(("live", "saved"), [(1, 2), ((1,), (2,)), (None, [1])])
def test_an_immutable_target_is_refused_rather_than_left_as_it_was(live, saved, tmp_path):
    with pytest.raises(recordable.MismatchError, match="in place"):
        restored(live, saved, tmp_path)


def test_one_error_lists_every_difference_and_nothing_has_changed(tmp_path):
    def target():
        torch.manual_seed(0)
        model = kinds.Net(classes=5)
        model.extra = nn.Linear(1, 1, bias=False)
        return {"step": 0, "log": [0], "model": model, "array": np.zeros(2), "kind": torch.ones(1), "ours": 1}

    saved = {"step": 9, "log": [1], "model": kinds.Net(), "array": np.ones(3), "kind": "text", "theirs": 1}
    live = target()
    with pytest.raises(recordable.MismatchError, match="unchanged") as caught:
        restored(live, saved, tmp_path)
    listed = {line.strip().partition(":")[0] for line in str(caught.value).splitlines()[1:-1]}
    assert listed == {
        *("model/head/weight", "model/head/bias", "model/extra/weight", "array", "kind", "ours", "theirs")
    }
    assert_same(target(), live)


def test_without_strict_missing_and_extra_names_are_reported_and_the_rest_is_filled(tmp_path):
    saved, live = kinds.Net(), kinds.Net()
    saved.old, live.new = nn.PReLU(), nn.PReLU()
    report = restored({"model": live, "ours": 1}, {"model": saved, "theirs": 2}, tmp_path, strict=False)
    assert report.missing == ["model/new/weight", "ours"]
    assert report.unexpected == ["model/old/weight", "theirs"]
    assert torch.equal(live.head.weight, saved.head.weight)


def test_a_wrong_shape_raises_even_without_strict(tmp_path):
    with pytest.raises(recordable.MismatchError, match=r"head/weight: stored with shape \[3, 4\].*\[5, 4\]"):
        restored(kinds.Net(classes=5), kinds.Net(), tmp_path, strict=False)


def test_plain_attributes_of_modules_keep_their_live_values_and_are_reported(tmp_path):
    saved, live = kinds.Net(), kinds.Net(act=torch.relu)
    saved.encoder[2].p = 0.5
    saved.head.eval()
    for module, value in ((saved, 1), (live, 2)):
        module.register_buffer("table", torch.tensor([value]), persistent=False)
        module.settings, module.same = kinds.Settings(value), {"a": [torch.ones(1), float("nan")]}
    report = restored(live, saved, tmp_path)
    assert sorted(report.different) == ["act", "encoder/2/p", "head/training", "settings", "table"]
    assert (live.act, live.encoder[2].p, live.head.training, live.table.item()) == (torch.relu, 0.1, True, 2)


def test_a_tensor_keeps_its_live_dtype_strides_and_requires_grad(tmp_path):
    saved, live = torch.rand(2, 3), torch.zeros(3, 2, dtype=torch.float64).t().requires_grad_()
    assert restored({"t": live}, {"t": saved}, tmp_path).different == ["t"]
    assert torch.equal(live, saved.double()) and live.requires_grad and live.stride() == (1, 2)


@pytest.mark.parametrize(
    ("live", "message"),
    [
        (torch.zeros(2, dtype=torch.int64), "stored as torch.float32"),
        (torch.zeros(1).expand(2), "expanded"),
        (torch.zeros(2).to_sparse(), "sparse"),
        (np.zeros(2), "ndarray"),
    ],
)
def test_a_target_that_cannot_hold_the_values_is_a_mismatch(live, message, tmp_path):
    with pytest.raises(recordable.MismatchError, match=message):
        restored({"t": live}, {"t": torch.tensor([0.5, 1.5])}, tmp_path)


def test_live_views_of_one_tensor_are_filled_together(tmp_path):
    saved, live = torch.rand(8), torch.zeros(8)
    restored([live[:6], live[2:]], [saved[:6], saved[2:]], tmp_path)
    assert torch.equal(live, saved)


def test_state_that_grows_during_a_job_comes_back(tmp_path):
    saved = {"best": None, "history": [torch.rand(2), {"loss": 1.0}], "averages": {"w": torch.rand(2).half()}}
    live = {"best": None, "history": [], "averages": {}}
    saved["best"] = kinds.Net()
    restored(live, saved, tmp_path)
    assert_same(saved, live)


def test_going_back_drops_what_was_appended_since(tmp_path):
    live = {"history": [torch.zeros(1), torch.zeros(1)]}
    restored(live, {"history": [torch.ones(1)]}, tmp_path)
    assert_same({"history": [torch.ones(1)]}, live)


def test_a_module_is_never_dropped_from_or_added_to_a_list_in_silence(tmp_path):
    one, two = ({"nets": [nn.Linear(1, 1) for _ in range(count)]} for count in (1, 2))
    for live, saved in ((one, two), (two, one)):
        with pytest.raises(recordable.MismatchError, match="nets/1"):
            restored(live, saved, tmp_path)


def test_new_values_refer_to_the_live_objects(tmp_path):
    saved, live = kinds.Net(), kinds.Net()
    target = {"watched": [], "steps": {}, "model": live}
    restored(target, {"watched": [saved.head], "steps": {saved.head.bias: 3}, "model": saved}, tmp_path)
    assert target["watched"][0] is live.head and target["steps"][live.head.bias] == 3


def test_classes_that_the_target_supplies_need_no_import(tmp_path):
    class Local(nn.Linear):
        pass

    class Options:
        size = 0

    saved, live = ({"model": Local(2, 2), "options": Options()} for _ in range(2))
    saved["options"].size = 4
    restored(live, saved, tmp_path)
    assert torch.equal(live["model"].weight, saved["model"].weight) and live["options"].size == 4


class Shadow:
    """Keeps its tensors in a `state_dict` of its own making, as helpers for averaging do."""

    def __init__(self, size):
        self.values = torch.rand(size)

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values.copy_(state["values"])


def test_any_object_with_load_state_dict_is_given_its_state_and_checked_first(tmp_path):
    saved, live, wrong = Shadow(2), Shadow(2), {"step": 0, "shadow": Shadow(3)}
    restored(live, saved, tmp_path)
    assert torch.equal(live.values, saved.values)
    with pytest.raises(recordable.MismatchError, match=r"(?s)unchanged.*shadow/values"):
        restored(wrong, {"step": 1, "shadow": saved}, tmp_path)
    assert wrong["step"] == 0


def test_damage_found_while_filling_says_that_the_target_is_partly_filled(tmp_path):
    recordable.save(kinds.Net(), tmp_path)
    (file,) = tmp_path.rglob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    with pytest.raises(recordable.CorruptError, match="partly filled"):
        recordable.restore(kinds.Net(), tmp_path)


def test_a_missing_tensor_file_is_found_before_anything_changes(tmp_path):
    recordable.save({"a": kinds.Net(), "b": kinds.Net()}, tmp_path)
    next(tmp_path.glob("*/b/*/*.safetensors")).unlink()
    live = {"a": kinds.Net(), "b": kinds.Net()}
    before = copy.deepcopy(live)
    with pytest.raises(recordable.CorruptError, match="missing"):
        recordable.restore(live, tmp_path)
    assert_same(before, live)


def test_an_attribute_that_the_target_has_no_slot_for_is_found_before_anything_changes(tmp_path):
    live = kinds.Slotted(0, 0)
    with pytest.raises(recordable.MismatchError, match=r"(?s)unchanged.*third"):
        restored(live, kinds.Box(first=1, second=2, third=3), tmp_path)
    assert live.first == 0


def test_a_list_of_parameters_of_another_length_is_a_mismatch(tmp_path):
    with pytest.raises(recordable.MismatchError, match="1: missing"):
        restored(list(nn.Linear(1, 1).parameters()), list(nn.Linear(1, 1, bias=False).parameters()), tmp_path)


def test_an_entry_over_the_models_own_memory_cannot_overwrite_it_with_other_values(tmp_path):
    saved, live, array = kinds.Net(), kinds.Net(), np.zeros(2)
    target = {"model": live, "best": live.state_dict(), "arrays": [array, array[:]]}
    state = {"model": saved, "best": kinds.Net().state_dict(), "arrays": [np.ones(2), np.zeros(2)]}
    with pytest.raises(recordable.MismatchError, match=r"(?s)best/head.bias: tied.*arrays/1: tied"):
        restored(target, state, tmp_path)
    restored(
        target, state | {"best": copy.deepcopy(saved.state_dict()), "arrays": [np.ones(2)] * 2}, tmp_path
    )
    assert torch.equal(live.head.bias, saved.head.bias) and array.tolist() == [1, 1]


def holder(n):
    torch.manual_seed(n)
    module = nn.PReLU()
    module.optimizer, module.unregistered = kinds.stepped(module, steps=n), [nn.Linear(1, 1)]
    module.torch, module.numpy = torch.Generator().manual_seed(n), np.random.default_rng(n)
    module.data = bytes(n)
    return module


def test_state_that_a_module_keeps_outside_its_state_dict_is_reported_unless_it_is_restored_too(tmp_path):
    saved, live = holder(1), holder(2)
    assert restored(holder(1), saved, tmp_path) == NOTHING_TO_REPORT
    assert restored(live, saved, tmp_path).different == [
        "optimizer",
        "unregistered",
        "torch",
        "numpy",
        "data",
    ]
    target, state = ({"m": each, "o": each.optimizer, "g": each.numpy} for each in (live, saved))
    assert restored(target, state, tmp_path).different == ["m/unregistered", "m/torch", "m/data"]


def test_rows_come_back_into_an_array_that_has_none_yet(tmp_path):
    saved = {"tensor": torch.rand(2, 3), "array": np.ones((2, 3))}
    live = {"tensor": torch.empty(0, 3), "array": np.empty((0, 3))}
    restored(live, saved, tmp_path)
    assert_same(saved, live)
    with pytest.raises(recordable.MismatchError, match=r"(?s)tensor: .*array: "):
        restored({"tensor": torch.empty(0, 4), "array": np.empty((0, 4))}, saved, tmp_path)


class Options(kinds.Box):
    @functools.cached_property
    def doubled(self):
        return 2 * self.size


def test_an_attribute_that_was_added_since_is_kept_and_reported_but_a_stale_cache_is_not(tmp_path):
    live = Options(size=1, new_flag=True)
    assert live.doubled == 2
    assert restored(live, Options(size=5), tmp_path).different == ["new_flag"]
    assert (live.size, live.new_flag, live.doubled) == (5, True, 10)
