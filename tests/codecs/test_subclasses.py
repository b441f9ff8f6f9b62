"""Subclasses of `Tensor` and `ndarray` come back with all of their state."""

import functools
import itertools
import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import recordable
from tests.codecs import subclasses
from tests.codecs.likeness import NOTHING_TO_REPORT, copy_of, restored
from tests.codecs.subclasses import KINDS, Flattened, Quantity, Registered, facts, job
from tests.processes import run_code

every_kind = pytest.mark.parametrize("kind", KINDS)


def holding(tensor, loads_itself=False):
    module = nn.Module()
    module.register_buffer("w", tensor)
    if loads_itself:
        module.register_load_state_dict_post_hook(subclasses.do_nothing)
    return module


def test_load_rebuilds_every_kind_in_a_new_process(tmp_path):
    recordable.save({kind: job(kind, 2.0) for kind in KINDS}, tmp_path)
    code = """
        import json, sys, recordable
        from tests.codecs.subclasses import facts
        print(json.dumps({kind: facts(kind, state) for kind, state in recordable.load(sys.argv[1]).items()}))
    """
    assert json.loads(run_code(code, tmp_path)) == {kind: facts(kind, job(kind, 2.0)) for kind in KINDS}


@every_kind
def test_restore_fills_the_very_tensors_that_the_program_holds(kind, tmp_path):
    target = job(kind, 7.0)
    held = subclasses.tensors_of(target)
    assert restored(target, job(kind, 2.0), tmp_path) == NOTHING_TO_REPORT
    assert facts(kind, target) == facts(kind, job(kind, 2.0))
    assert list(map(id, subclasses.tensors_of(target))) == list(map(id, held))


@every_kind
@pytest.mark.filterwarnings("error")
def test_a_fresh_optimizer_resumes_with_state_of_the_subclass(kind, tmp_path):
    with recordable.Run(tmp_path, background=True) as run:
        run.save(1, job(kind, 2.0))
    target = job(kind, 7.0)
    target["optimizer"].state.clear()
    assert recordable.Run(tmp_path).resume(target) == 1
    assert facts(kind, target) == facts(kind, job(kind, 2.0))


@every_kind
def test_a_saved_state_dict_fits_the_module(kind, tmp_path):
    saved, target = job(kind, 2.0)["model"], job(kind, 7.0)["model"]
    restored(target, dict(saved.named_parameters()) | dict(saved.named_buffers()), tmp_path)
    read = KINDS[kind][1]
    assert [read(target.weight), read(target.table)] == [read(saved.weight), read(saved.table)]


@every_kind
def test_another_shape_is_a_mismatch_and_changes_nothing(kind, tmp_path):
    make, read = KINDS[kind]
    target = make(7.0)
    with pytest.raises(recordable.MismatchError, match=r"w: stored with shape \[3\]"):
        restored(holding(target), holding(torch.ones(3)), tmp_path)
    assert read(target) == read(make(7.0))


@pytest.mark.parametrize("kind", ["slots", "getstate"])
def test_plain_values_go_into_a_subclass_and_the_other_way_round_with_a_report(kind, tmp_path):
    make, plain = KINDS[kind][0], torch.zeros(2)
    assert restored({"w": plain}, {"w": make(2.0)}, tmp_path).different[0] == "w"
    assert plain.tolist() == [2, 2]
    target = make(7.0)
    kept = [f"w/{name}" for name in {"slots": ["scale"], "getstate": ["gain", "inverse"]}[kind]]
    assert restored({"w": target}, {"w": plain}, tmp_path).different == kept
    assert target.tolist() == [2, 2]


def test_an_attribute_that_the_protocol_does_not_list_is_kept(tmp_path):
    saved, target = Flattened(torch.ones(2), 2.0), Flattened(torch.zeros(2), 7.0)
    saved.calls = target.calls = 0
    saved.calls += 5
    assert copy_of(saved).calls == 5
    assert (restored({"w": target}, {"w": saved}, tmp_path), target.calls) == (NOTHING_TO_REPORT, 5)


def test_wrappers_nest_and_share_their_inner_tensors(tmp_path):
    def build(value):
        inner = torch.full([2], value)
        return {"inner": inner, "w": TwoTensor(Flattened(inner, value), Flattened(inner + 1, -value))}

    loaded, target = copy_of(build(2.0), trusted=["torch.testing"]), build(7.0)
    assert restored(target, build(2.0), tmp_path) == NOTHING_TO_REPORT
    for state in (loaded, target):
        assert state["w"].a.inner is state["inner"]
        assert [state["inner"].tolist(), state["w"].b.inner.tolist(), state["w"].b.scale] == [
            [2, 2],
            [3, 3],
            -2,
        ]


def test_a_wrapper_of_another_library_needs_trust():
    with pytest.raises(recordable.UntrustedError, match="TwoTensor"):
        copy_of(TwoTensor(torch.ones(1), torch.ones(1)))


def test_a_wrapper_that_tells_nothing_is_refused_and_never_a_gap():
    model = nn.Linear(1, 1)
    model.cache = subclasses.Scaled(torch.ones(2), 1.0)
    with pytest.raises(recordable.UnsupportedError, match=r"cache.*not in its storage.*register"):
        recordable.dumps(model)


@every_kind
def test_a_module_with_its_own_loading_code_is_filled(kind, tmp_path):
    target = job(kind, 7.0)
    target["model"].register_load_state_dict_post_hook(subclasses.do_nothing)
    assert restored(target, job(kind, 2.0), tmp_path) == NOTHING_TO_REPORT
    assert facts(kind, target) == facts(kind, job(kind, 2.0))


def test_an_array_subclass_keeps_its_class_attributes_and_views(tmp_path):
    def build(value):
        lengths = Quantity(np.full(4, value), f"{value} m")
        return {"lengths": lengths, "tail": np.asarray(lengths)[2:]}

    loaded, target = copy_of(build(2.0)), build(7.0)
    held = target["lengths"]
    assert restored(target, build(2.0), tmp_path) == NOTHING_TO_REPORT
    for lengths in (loaded["lengths"], held):
        assert (type(lengths), lengths.unit, lengths.tolist()) == (Quantity, "2.0 m", [2] * 4)
    assert np.shares_memory(loaded["lengths"], loaded["tail"])


def test_an_array_subclass_of_numpy_itself_loads():
    loaded = copy_of(np.char.array(["ab", "c"]), trusted=[recordable.full_classname(np.char.chararray)])
    assert (type(loaded), loaded.upper().tolist()) == (np.char.chararray, ["AB", "C"])


def test_a_plain_array_cannot_stand_for_a_subclass(tmp_path):
    with pytest.raises(recordable.MismatchError, match=r"lengths: stored as .*Quantity"):
        restored({"lengths": np.zeros(2)}, {"lengths": Quantity([1.0, 2.0], "m")}, tmp_path)


def with_cache(tensor):
    tensor.cache = tensor.inner * tensor.scale
    return tensor


AWKWARD = {
    "shared": lambda: [Registered(inner := torch.zeros(2), 0.0), Registered(inner, 0.0)],
    "tied": lambda: [Registered(torch.zeros(2), 0.0)] * 2,
    "expanded": lambda: [Registered(torch.zeros(1).expand(2), 0.0) for _ in range(2)],
    "empty": lambda: [Registered(torch.zeros(0), 0.0) for _ in range(2)],
    "half": lambda: [Registered(torch.zeros(2).half(), 0.0) for _ in range(2)],
    "cached": lambda: [with_cache(Registered(torch.zeros(2), 0.0)) for _ in range(2)],
}


@pytest.mark.parametrize("name", AWKWARD)
def test_a_registered_entry_ends_up_as_saved_whatever_was_there(name, tmp_path):
    saved, target = (
        [Registered(torch.tensor([1.0, 2.0]) * scale, scale) for scale in (1.0, 3.0)],
        AWKWARD[name](),
    )
    before, report = list(target), restored(target, saved, tmp_path)
    replaced = [str(index) for index, each in enumerate(before) if target[index] is not each]
    assert report == recordable.RestoreReport(replaced=replaced)
    for ours, theirs in zip(target, saved, strict=True):
        torch.testing.assert_close(vars(ours), vars(theirs), rtol=0, atol=0)


def test_a_registered_tensor_goes_on_referring_to_the_live_weight(tmp_path):
    def build(value):
        weight = torch.full([2], value)
        return {"w": Registered(weight, value), "weight": weight}

    assert restored(target := build(7.0), build(2.0), tmp_path) == NOTHING_TO_REPORT
    assert target["w"].inner is target["weight"] and target["weight"].tolist() == [2, 2]


@pytest.mark.parametrize("loads_itself", [False, True])
@pytest.mark.parametrize(("stored", "live"), itertools.permutations([*KINDS, "plain"], 2))
def test_another_kind_of_tensor_is_reported_or_refused_before_any_change(
    stored, live, loads_itself, tmp_path
):
    def build(kind, value):
        return holding(KINDS[kind][0](value) if kind in KINDS else torch.full([2], value), loads_itself)

    try:
        assert restored(build(live, 7.0), build(stored, 2.0), tmp_path).different
    except recordable.MismatchError as error:
        assert "is unchanged" in str(error)


class SummedTensor(torch.Tensor):
    total = functools.cached_property(lambda self: sum(self.tolist()))


class SummedArray(np.ndarray):
    total = functools.cached_property(lambda self: sum(self.tolist()))


@pytest.mark.parametrize(
    "make", [lambda x: x.as_subclass(SummedTensor), lambda x: x.numpy().view(SummedArray)]
)
def test_a_cached_property_is_worked_out_again(make, tmp_path):
    target = make(torch.zeros(2))
    assert target.total == 0
    assert restored([target], [make(torch.ones(2))], tmp_path) == NOTHING_TO_REPORT
    assert target.total == 2


class Masked(np.ma.MaskedArray):
    pass


def test_a_subclass_of_the_masked_array_needs_no_trust():
    loaded = copy_of(Masked([1, 2], mask=[True, False]))
    assert (type(loaded), loaded.tolist()) == (Masked, [None, 2])
