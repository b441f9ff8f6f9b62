import itertools
from collections import OrderedDict

import numpy as np
import pytest
import torch
from pyhocon import ConfigFactory
from torch import nn

import recordable
from recordable.api.open import find
from recordable.outline.diff import compare
from stores import locate
from tests.cli.commands import SavesItself, cli, experiment, files_in, flip_a_bit, make_run, save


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


def test_no_two_distinct_values_pass_for_equal(tmp_path):
    values, opened = distinct_values(), []
    for index, value in enumerate(values):
        recordable.save({"value": value}, tmp_path / str(index))
        opened.append(find(locate(tmp_path / str(index))).open())
    for first, second in itertools.product(range(len(values)), repeat=2):
        found = compare(opened[first], opened[second])
        assert bool(found) == (first != second), (values[first], values[second])


def test_damage_is_an_error_and_not_a_difference(place, tmp_path):
    save(experiment(), place)
    recordable.save(experiment(), tmp_path / "other")
    flip_a_bit(file := files_in(place.location, ".safetensors")[0])
    result = cli("diff", tmp_path / "other", place, code=1)
    assert str(file) in result.err
    assert not result.out
