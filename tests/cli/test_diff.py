import itertools
from collections import OrderedDict, deque

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from pyhocon import ConfigFactory
from torch import nn

import recordable
from recordable.api.open import find
from recordable.outline import unequal
from recordable.outline.diff import compare
from stores import locate
from tests.checkpoint.injection import logged
from tests.cli.commands import SavesItself, cli, experiment, files_in, flip_a_bit, make_run, save
from tests.costs import with_peak


@pytest.fixture
def differences(tmp_path):
    def diff(first, second):
        recordable.save(first, tmp_path / "a", replace=True)
        recordable.save(second, tmp_path / "b", replace=True)
        found = cli("diff", tmp_path / "a", tmp_path / "b", "--largest", "--json", code=1).json["differences"]
        return {"/".join(each.pop("path")): each for each in found}

    return diff


def test_equal_states_have_no_differences(place, tmp_path):
    save(experiment(), place)
    recordable.save(experiment(), tmp_path / "other")
    assert cli("diff", place, tmp_path / "other").out == "No differences\n"


def test_diff_names_config_keys_entries_and_tensors(place, tmp_path):
    save(experiment(), place)
    state = experiment()
    state["config"].put("training.rate", 0.02)
    state["note"] = "new"
    del state["epoch"]
    with torch.no_grad():
        state["model"].body[0].bias[1] += 0.5
    recordable.save(state, tmp_path / "other")
    assert cli("diff", place, tmp_path / "other", "--largest", code=1).out.splitlines() == [
        "* model/body/0/bias  by up to 0.5",
        "~ config/training/rate  0.01 -> 0.02",
        "- epoch  7",
        "+ note  'new'",
        "1 changed tensor, 3 other differences",
    ]


def test_steps_of_a_run_differ_in_step_metrics_and_generators(tmp_path, local_place):
    make_run(local_place, [2.0])
    with recordable.Run(local_place.url) as run:
        torch.rand(1)
        run.save(20, {"weights": torch.full([8], 10.0)}, metrics={"loss": 1.0})
    assert cli("diff", run.path(10), local_place.url, code=1).out.splitlines()[:-1] == [
        "~ (generators)/torch",
        "~ (step)  10 -> 20",
        "~ (metrics)/loss  2.0 -> 1.0",
    ]


def test_the_settings_that_a_run_noted_at_its_start_are_no_difference(tmp_path):
    for name, rate in ("a", 0.1), ("b", 0.2):
        run, state = recordable.Run(tmp_path / name), {"rate": rate}
        run.resume(state)
        run.save(1, state | {"rate": 0.5})
    first, second = (find(locate(tmp_path / name)).open().manifest.run.settings for name in "ab")
    assert first != second
    assert cli("diff", tmp_path / "a", tmp_path / "b").out == "No differences\n"


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float16, torch.bfloat16, torch.int8, torch.uint8, torch.complex64]
)
def test_the_largest_difference_is_exact(differences, dtype):
    first, second = (torch.tensor(values).to(dtype) for values in ([1, 100, 5], [2, 4, 5]))
    assert differences({"x": first}, {"x": second})["x"]["largest"] == 96


def test_a_difference_far_into_a_large_tensor_is_found(differences):
    first = torch.zeros(9_000_000)
    second = first.clone()
    second[5], second[-1] = 1, -3
    assert differences([first], [second])["0"]["largest"] == 3


def test_a_new_nan_is_not_hidden_by_other_differences(differences):
    assert differences([torch.tensor([1.0, 1.0])], [torch.tensor([torch.nan, 9.0])])["0"]["largest"] == "nan"


def test_views_are_compared_by_their_own_elements(differences):
    def views(value):
        base = torch.zeros(3, 4)
        base[0, 1] = value
        return {"base": base, "first": base[:, 0], "second": base[:, 1]}

    assert differences(views(0), views(1)).keys() == {"base", "second"}


def test_the_files_of_a_record_that_saved_itself_are_compared(differences):
    found = differences({"own": SavesItself()}, {"own": SavesItself().eval()})
    assert found["own/weights.pt"]["aspect"] == "content"
    assert (found["own/settings.json/training"]["before"], found["own/settings.json/training"]["after"]) == (
        "True",
        "False",
    )


def distinct_values():
    def linear(change=lambda layer: None):
        torch.manual_seed(0)
        change(layer := nn.Linear(2, 2))
        return layer

    zeros, shared = torch.zeros(2), [1]
    scalars = [None, 0, 0.0, -0.0, False, "0", b"0", float("nan"), 2**70, np.float32(0), np.int32(0)]
    containers = [
        [],
        (),
        {},
        set(),
        frozenset(),
        [0],
        (0,),
        {0},
        {0: 0},
        {"0": 0},
        [shared, shared],
        [[1], [1]],
    ]
    ordered = [OrderedDict(), OrderedDict(a=1, b=2), OrderedDict(b=2, a=1), {"a": 1, "b": 2}]
    long = [b"x" * 999, b"y" * 999, "x" * 999, list(range(20)), [*range(19), 0]]
    tensors = [
        zeros,
        -zeros,
        zeros.int(),
        zeros.view(1, 2),
        zeros.numpy(),
        nn.Parameter(zeros),
        torch.float16,
    ]
    tensors += [zeros.to_sparse(), torch.ones(2).to_sparse(), torch.empty(2, device="meta"), torch.float32]
    tensors += [[zeros, zeros], [zeros, zeros.clone()]]
    configs = [ConfigFactory.parse_string(text) for text in ("", "a = 1", "a = 1.0", "a = [1]", "a.b = 1")]
    records = [recordable.DictRecordable({"a": value}) for value in (1, 2)] + [recordable.NoneRecordable()]
    modules = [nn.ReLU(), nn.ReLU(inplace=True), nn.GELU(), linear(), linear(nn.Module.eval)]
    modules += [linear(nn.Module.double), linear(lambda layer: layer.bias.requires_grad_(False))]
    modules += [linear(lambda layer: layer.register_buffer("count", zeros, persistent=False))]
    modules += [linear(lambda layer: layer.register_buffer("count", zeros))]
    return scalars + containers + ordered + long + tensors + configs + records + modules


def values_that_differ_only_at_the_end():
    start, ends = ["x" * 100] * 200, (0, 0.0, -0.0, False, None, float("nan"), [0], (0,), [0.0])
    texts = ["x" * 20_000, "x" * 20_001]
    lists = [start, tuple(start), [start], [[*start, 0]], *([*start, end] for end in ends)]
    return texts + lists + [{"a": end} for end in ends]


@pytest.mark.parametrize("make", [distinct_values, values_that_differ_only_at_the_end])
def test_no_two_distinct_values_pass_for_equal(tmp_path, make):
    values, opened = make(), []
    for index, value in enumerate(values):
        recordable.save({"value": value}, tmp_path / str(index))
        opened.append(find(locate(tmp_path / str(index))).open())
    for first, second in itertools.product(range(len(values)), repeat=2):
        found = compare(opened[first], opened[second])
        assert bool(found) == (first != second), (values[first], values[second])


def test_the_order_in_which_an_optimizer_got_its_state_is_no_difference(tmp_path):
    """Ranks that hold other parameters give it another order."""
    state = experiment()
    recordable.save(state, tmp_path / "a")
    moments = state["optimizer"].state
    moments[first] = moments.pop(first := next(iter(moments)))
    recordable.save(state, tmp_path / "b")
    assert cli("diff", tmp_path / "a", tmp_path / "b").out == "No differences\n"


def test_damage_is_an_error_and_not_a_difference(place, tmp_path):
    save(experiment(), place)
    recordable.save(experiment(), tmp_path / "other")
    flip_a_bit(file := files_in(place.location, ".safetensors")[0])
    result = cli("diff", tmp_path / "other", place, code=1)
    assert str(file) in result.err
    assert not result.out


# Large states.


@pytest.fixture
def saved(tmp_path):
    def save_both(first, second):
        recordable.save(first, tmp_path / "a", replace=True)
        recordable.save(second, tmp_path / "b", replace=True)
        return tmp_path / "a", tmp_path / "b"

    return save_both


def largest_differences(*locations):
    found = compare(*(find(each).open() for each in locations), measure=True)
    return {each.path: each.largest for each in found if each.change == "tensor"}


@pytest.mark.parametrize("shift", [0, 1])
def test_a_vocabulary_takes_little_memory_and_hides_nothing_else(saved, shift):
    paths = saved(*({"words": {f"word{at}": at + k for at in range(30_000)}, "k": k} for k in (0, shift)))
    cli("diff", *paths, code=shift)
    result, peak = with_peak(lambda: cli("diff", *paths, code=shift))
    assert peak < 30_000 * 400
    if shift:
        assert result.out.splitlines()[999:] == [
            "~ words/word999  999 -> 1000",
            "~ words  and 29,000 more differences",
            "~ k  0 -> 1",
            "0 changed tensors, 30,001 other differences",
        ]


def test_many_changed_arrays_are_counted_and_json_lists_them_all(saved):
    paths = saved(
        *({"memory": deque((np.full(4, k), at + k * (at == 1199)) for at in range(1200))} for k in (0, 1))
    )
    assert cli("diff", *paths, code=1).out.splitlines()[999:] == [
        "* memory/999/0",
        "* memory  and 200 more changed tensors",
        "~ memory/1199/1  1199 -> 1200",
        "1,200 changed tensors, 1 other difference",
    ]
    assert len(cli("diff", *paths, "--json", code=1).json["differences"]) == 1201


@pytest.mark.parametrize("kind", [list, tuple])
def test_long_lists_differ_in_their_length_and_their_first_changed_item(saved, kind):
    first, second = [at / 4 for at in range(9000)], [at / 4 for at in range(9002)]
    second[8000] = second[8500] = -1.0
    assert cli("diff", *saved({"losses": kind(first)}, {"losses": kind(second)}), code=1).out.splitlines()[
        :-1
    ] == [
        "~ losses (length)  9000 -> 9002",
        "~ losses (item 8000 (and 1 more))  2000.0 -> -1.0",
    ]


VIEWS = {
    "unfold": lambda base: [base.unfold(0, 500_000, 1)],
    "dilated": lambda base: [base.unfold(0, 500_000, 3)[:, ::2]],
    "expand": lambda base: [base.expand(1_000_000, -1), base[:, None].expand(-1, 1_000_000)],
    "sliding": lambda base: [sliding_window_view(base.numpy().reshape(1000, -1), (500, 500))[::-1]],
    "transposed": lambda base: [base.view(1000, -1).T],
    "columns": lambda base: list(base.view(-1, 100).T),
    "slices": lambda base: [base[at : at + 900_000] for at in range(100)],
}


@pytest.mark.parametrize("change", [0, 2])
@pytest.mark.parametrize("name", VIEWS)
def test_views_cost_what_their_storage_does(saved, monkeypatch, name, change):
    monkeypatch.setattr(unequal, "_BATCH", 2 << 20)
    monkeypatch.setattr(unequal, "_PIECE", 512 << 10)
    monkeypatch.setattr(unequal, "_GATHERED", 32 << 10)
    first, second = torch.zeros(1_000_000), torch.zeros(1_000_000)
    second[500_000] = change
    paths = saved(*([base, *VIEWS[name](base)] for base in (first, second)))
    location, log = logged(locate(paths[0]))
    found, peak = with_peak(lambda: largest_differences(location, locate(paths[1])))
    changed = {"columns": 2, "slices": 101, "expand": 3}.get(name, 2)
    assert found == {(at,): change for at in range(changed if change else 0)}
    assert sum(sum(map(len, each[3])) for each in log if each[0] == "read") < 3 * first.nbytes
    assert peak < 2 * first.nbytes


@pytest.mark.parametrize("piece", [4, 64, 1 << 20])
@pytest.mark.parametrize("other", ["alike", "shifted", "restrided", "copied"])
def test_any_views_differ_exactly_where_their_elements_do(saved, monkeypatch, piece, other):
    monkeypatch.setattr(unequal, "_BATCH", 16 * piece)
    monkeypatch.setattr(unequal, "_PIECE", piece)
    random = np.random.default_rng(piece)
    first, second = np.zeros((2, 600), "i4")
    second[random.integers(250, 350, 4)] = [1, 2, 3, 4]
    ours, theirs = [first], [second]
    for _ in range(150):
        shape = random.integers(1, 8, random.integers(1, 4))
        strides, other_strides = 4 * random.integers(-9, 10, (2, len(shape)))
        start = random.integers(200, 400)
        ours.append(as_strided(first[start:], shape, strides))
        start += 3 * (other == "shifted")
        view = as_strided(second[start:], shape, other_strides if other == "restrided" else strides)
        theirs.append(view.copy() if other == "copied" else view)
    expected = {
        (at,): np.abs(a - b).max()
        for at, (a, b) in enumerate(zip(ours, theirs, strict=True))
        if (a != b).any()
    }
    locations = list(map(locate, saved(ours, theirs)))
    assert largest_differences(*locations) == largest_differences(*reversed(locations)) == expected


def test_equal_storages_do_not_make_other_views_of_them_equal(saved):
    base = torch.arange(16.0).view(4, 4)
    paths = saved([base, base, base[0], base[:, 1]], [base, base, base[1], base[:, 1]])
    assert largest_differences(*map(locate, paths)) == {(2,): 4}
    paths = saved([base, base.view(4, 4)], [base, base.T])
    assert largest_differences(*map(locate, paths)) == {(1,): 9}
