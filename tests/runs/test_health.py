"""A run that diverges keeps its last good step."""

import numpy as np
import pytest
import torch
from torch import nn

import recordable
from recordable import MismatchError, Run
from tests.cli.commands import cli
from tests.format.cases import run as released
from tests.runs.parts import NAN, fill, recorded, released_run, state

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:This was saved with")


def diverge(run, steps):
    with recorded() as messages:
        for step in steps:
            run.save(step, state(NAN))
        run.wait()
    return messages


@pytest.mark.parametrize("background", [False, True])
def test_the_last_healthy_step_outlives_any_number_of_nan_steps_and_jobs(place, background):
    keywords = {"keep_last": 2, "background": background, "storage_options": place.options}
    with Run(place.url, **keywords) as run:
        fill(run, [1, 2])
        (message,) = diverge(run, [3, 4, 5])
    assert "Step 3 has a NaN in weight" in message and "step=2" in message
    with Run(place.url, **keywords) as run:
        with pytest.warns(UserWarning, match=r"step 5\. It has a NaN in weight.*step=2"):
            assert run.resume(state()) == 5
        assert (diverge(run, [6]), run.steps()) == ([], [2, 5, 6])
        assert run.resume(state(), step=2) == 2
        fill(run, [3, 4])
        assert run.steps() == [3, 4]


def test_a_real_divergence_is_seen_in_the_weights_and_the_optimizer(tmp_path):
    optimizer = torch.optim.SGD((model := nn.Linear(4, 1)).parameters(), lr=1e6, momentum=0.9)
    with recorded() as messages, Run(tmp_path, keep_last=1) as run:
        for step in range(1, 20):
            optimizer.zero_grad()
            model(torch.ones(4)).square().sum().backward()
            optimizer.step()
            run.save(step, {"model": model, "optimizer": optimizer})
    healthy, _ = run.steps()
    assert len(messages) == 1 and f"Step {healthy + 1} has a NaN in " in messages[0]
    assert not run.load(healthy)["model"].weight.isnan().any()


FLOATS = [each for each in vars(torch).values() if isinstance(each, torch.dtype) and each.is_floating_point]


@pytest.mark.parametrize(
    "dtype", sorted({each for each in FLOATS if "float4" not in str(each)}, key=str), ids=str
)
def test_a_value_counts_exactly_if_torch_calls_it_nan(tmp_path, dtype):
    if dtype.itemsize > 2:
        values = torch.tensor([0, 1, -1, NAN, -NAN, torch.inf, -torch.inf], dtype=dtype)
    else:
        bits = torch.arange(1 << 8 * dtype.itemsize).to({1: torch.uint8, 2: torch.int16}[dtype.itemsize])
        values = bits.view(dtype)
    is_nan = values.float().isnan()
    # Not every torch can index 8-bit floats.
    raw = values.view(torch.uint8) if dtype.itemsize == 1 else values
    numbers, nans = raw[~is_nan].view(dtype), raw[is_nan].view(dtype)
    run = Run(tmp_path)
    run.save(1, [torch.ones(1)])
    run.save(2, [numbers])
    for index in {0, len(nans) // 2 - 1, len(nans) // 2, len(nans) - 1}:
        with pytest.warns(UserWarning, match="has a NaN"):
            run.save(run.steps()[-1] + 1, [torch.cat([numbers, nans[index][None]])])
        run.save(run.steps()[-1] + 1, [numbers])


def carved(flat):
    return {"a": flat[:5], "b": flat[3:].view(-1, 1)}


KINDS = {
    "complex": lambda x: torch.complex(torch.zeros_like(x), x),
    "double complex": lambda x: torch.complex(x.double(), x.double()),
    "strided": lambda x: x.view(2, -1).T,
    "views of one buffer": carved,
    "sparse": lambda x: x.to_sparse(),
    "numpy": lambda x: x.numpy().astype(np.float16),
    "beside integers": lambda x: [torch.full((3,), -1, dtype=torch.int32), x, torch.full((3,), -1)],
}


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_nan_is_found_in_any_kind_of_tensor(tmp_path, kind):
    run, values = Run(tmp_path), torch.ones(8)
    run.save(1, {"x": kind(values)})
    values[-1] = NAN
    with pytest.warns(UserWarning, match="NaN in x"):
        run.save(2, {"x": kind(values)})


def test_a_nan_is_found_at_either_side_of_a_blocks_edge(tmp_path):
    run, step, large = Run(tmp_path), 0, torch.zeros(300_000)
    tensors = {"odd": torch.zeros(1), "large": large}
    run.save(step, tensors)
    file = max((tmp_path / "step-000000").rglob("*.safetensors"), key=lambda file: file.stat().st_size)
    edge = ((1 << 20) - (file.stat().st_size - large.nbytes)) // 4
    for index in (0, edge - 1, edge, -1):
        large[index] = NAN
        with pytest.warns(UserWarning, match="NaN in large,"):
            run.save(step + 1, tensors)
        large[index] = 0
        run.save(step := step + 2, tensors)


def test_infinities_and_nans_that_were_always_there_are_legitimate(tmp_path):
    run = Run(tmp_path, keep_last=1)
    tensors = {"mask": torch.full((9000,), NAN), "best": torch.tensor(1.0), "weight": torch.ones(2)}
    run.save(1, tensors)
    tensors |= {"best": torch.tensor(-torch.inf), "padded": torch.tensor([1, NAN])}
    run.save(2, tensors)
    run.save(3, tensors)
    assert (run.steps(), Run(tmp_path).resume(tensors)) == ([3], 3)
    tensors["weight"][0] = NAN
    with pytest.warns(UserWarning, match="NaN in weight,"):
        run.save(4, tensors)


def test_a_nan_in_a_reused_file_still_counts(tmp_path):
    run = Run(tmp_path, keep_last=1)
    run.save(1, [torch.ones(9000)])
    with recorded():
        for step in (2, 3, 4):
            run.save(step, [torch.full((9000,), NAN)])
    assert run.steps() == [1, 4]


def test_a_released_step_is_healthy_and_its_own_nans_stay_legitimate(tmp_path):
    run, live = Run(released_run(tmp_path / "old"), keep_last=1), released.build(0)
    assert run.resume(live) == 4
    live["weight"][0] = NAN
    with pytest.warns(UserWarning, match="Step 4 is the last healthy"):
        run.save(5, live)
    assert run.steps() == [4, 5]

    run = Run(tmp_path / "plain", keep_last=1)
    recordable.save(live, run.path(1))  # Like a released step, it has no list of its NaNs.
    run.save(2, live)
    assert run.steps() == [2]


def test_the_newest_step_whose_metric_is_a_number_is_kept(tmp_path):
    run = Run(tmp_path, keep_last=1, metric="loss", mode="min")
    fill(run, range(1, 6), {1: 1, 2: 5, 3: NAN, 5: NAN})
    assert run.steps() == [2, 5]


def test_saving_the_same_step_again_never_replaces_the_only_healthy_one(tmp_path):
    run = Run(tmp_path / "one", keep_last=1)
    fill(run, [1, 2])
    with pytest.raises(MismatchError, match="only healthy step"):
        run.save(2, state(NAN))
    assert run.load()["n"] == 2
    run = Run(tmp_path / "two", keep_last=2)
    fill(run, [1, 2])
    assert "step=1" in diverge(run, [2, 3, 4])[0]
    assert run.steps() == [1, 3, 4]


def test_ls_marks_diverged_steps_and_prune_keeps_the_good_ones(tmp_path):
    run = Run(tmp_path, metric="loss", mode="min")
    fill(run, [1, 2, 3], {1: 1, 2: 2})
    diverge(run, [4, 5])
    assert [step["healthy"] for step in cli("ls", tmp_path, "--json").json["steps"]] == [True] * 3 + [
        False
    ] * 2
    assert cli("ls", tmp_path).line("latest").endswith("has NaN, latest")
    assert cli("prune", tmp_path, "--keep-last", 1, "--json").json["kept"] == [2, 3, 5]


class Renamed(nn.Sequential):
    pass


def test_a_nan_is_seen_in_the_save_that_renames_or_ties_things(tmp_path):
    def spoiled(module):
        next(module.parameters()).data[0] = NAN
        return module

    changes = [
        ({"m": nn.Sequential(nn.Linear(1, 1))}, {"m": spoiled(Renamed(nn.Linear(1, 1)))}),
        ({"m": nn.Linear(1, 1)}, {"model": spoiled(nn.Linear(1, 1))}),
        ({"a": torch.ones(5), "b": torch.ones(5, 1)}, carved(torch.full((8,), NAN))),
    ]
    for index, (before, after) in enumerate(changes):
        (run := Run(tmp_path / str(index), keep_last=1)).save(1, before)
        with pytest.warns(UserWarning, match="has a NaN"):
            run.save(2, after)
        assert run.steps() == [1, 2]


@pytest.mark.parametrize(("change", "kept"), [({"padded": torch.tensor(NAN)}, [3]), (state(NAN), [1, 3])])
def test_health_goes_on_from_a_step_that_only_the_mirror_has(tmp_path, change, kept):
    with Run(tmp_path / "first", mirror=tmp_path / "far") as run:
        fill(run, [1])
    with recorded(), Run(tmp_path / "second", mirror=tmp_path / "far", keep_last=1) as run:
        run.resume(state())
        for step in (2, 3):
            run.save(step, state() | change)
    assert Run(tmp_path / "far").steps() == kept
