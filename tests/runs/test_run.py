import json
import math
import os
import random
import shutil
import signal
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from pyhocon import ConfigFactory
from torch import nn

import recordable
from recordable import CorruptError, MismatchError, NotFoundError, Run
from recordable.format.manifest import Manifest
from tests.processes import run_code
from tests.runs import job
from tests.runs.parts import flip_a_bit


def fill(run, steps, losses=None):
    for step in steps:
        run.save(step, {"step": step}, metrics={"loss": losses[step]} if losses and step in losses else None)


def draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


def test_a_run_saves_lists_loads_and_resumes_on_every_store(place):
    with Run(place.url, keep_last=2, storage_options=place.options) as run:
        assert (run.resume({"step": 0}), run.steps()) == (0, [])
        fill(run, [1, 2, 3])
    again, state = Run(place.url, storage_options=place.options), {"step": 0}
    assert (again.steps(), again.resume(state), state) == ([2, 3], 3, {"step": 3})
    assert (again.load(), again.load(2)) == ({"step": 3}, {"step": 2})
    with recordable.options(storage_options=place.options):
        assert recordable.load(again.path(2)) == {"step": 2}
        assert recordable.load(place.url) == {"step": 3}
        assert recordable.inspect(place.url).step == 3


def test_a_step_that_another_client_saved_is_seen(place):
    first, second = (Run(place.url, storage_options=place.options) for _ in range(2))
    fill(first, [1])
    assert second.steps() == [1]
    fill(first, [2])
    assert (second.steps(), second.load()) == ([1, 2], {"step": 2})


def test_five_steps_a_new_process_and_five_more_equal_ten_bit_for_bit(tmp_path):
    job.train(tmp_path / "whole", 10)
    job.train(tmp_path / "halves", 5)
    run_code("import sys; from tests.runs import job; job.train(sys.argv[1], 10)", tmp_path / "halves")
    assert job.weights(tmp_path / "halves") == job.weights(tmp_path / "whole")


def test_resume_sets_the_generators_and_saving_and_loading_leave_them(tmp_path):
    run = Run(tmp_path)
    fill(run, [1])
    expected = [draws(), draws()]
    run.resume({"step": 0})
    first = draws()
    fill(run, [2])
    run.load(1)
    assert [first, draws()] == expected


def test_missing_generators_are_an_error_rather_than_a_new_seed(tmp_path):
    run = Run(tmp_path / "run")
    fill(run, [1])
    next(Path(run.path(1)).glob("generators/*/*.safetensors")).unlink()
    with pytest.raises(CorruptError, match=r"generators.*is missing"):
        run.resume({"step": 0})
    recordable.save({"step": 1}, Run(tmp_path / "plain").path(1))
    with pytest.raises(MismatchError, match="no random generators"):
        Run(tmp_path / "plain").resume({"step": 0})


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ({}, [1, 2, 3, 4, 5, 6, 7]),
        ({"keep_last": 2}, [6, 7]),
        ({"keep_every": 3}, [3, 6, 7]),
        ({"keep_best": 2, "metric": "loss", "mode": "min"}, [2, 5, 7]),
        ({"keep_best": 1, "metric": "loss", "mode": "max"}, [1, 7]),
        ({"keep_last": 2, "keep_every": 4, "keep_best": 1, "metric": "loss", "mode": "min"}, [2, 4, 6, 7]),
    ],
)
def test_the_union_of_the_rules_is_kept_and_always_the_latest(tmp_path, rules, kept):
    run = Run(tmp_path, **rules)
    fill(run, range(1, 8), {1: 9, 2: 1, 3: math.nan, 5: 1, 6: 4, 7: 5})
    assert run.steps() == kept
    assert sorted(os.listdir(tmp_path)) == [f"step-{step:06d}" for step in kept]


def test_metrics_may_be_python_numpy_or_torch_scalars_and_nan_is_never_best(tmp_path):
    losses = {1: np.float32(3), 2: torch.tensor(2.0, requires_grad=True), 3: math.nan, 4: 5, 5: None}
    fill(Run(tmp_path, metric="loss", mode="min"), [1, 2, 3, 4, 5, 6], losses)
    assert Run(tmp_path).load("best") == {"step": 2}
    assert Run(tmp_path, metric="loss", mode="max").load("best") == {"step": 4}
    with pytest.raises(NotFoundError, match="accuracy"):
        Run(tmp_path, metric="accuracy", mode="max").load("best")


def test_pruning_by_a_metric_that_no_step_has_warns_once(tmp_path):
    with pytest.warns(UserWarning, match="'los'") as caught:
        fill(Run(tmp_path, keep_best=1, metric="los", mode="min"), [1, 2, 3], {1: 1, 2: 2, 3: 3})
    assert len(caught) == 1


@pytest.mark.parametrize(
    "rules",
    [
        {"keep_last": 0},
        {"keep_every": 1.5},
        {"keep_best": 1},
        {"metric": "loss"},
        {"metric": "a", "mode": "low"},
    ],
)
def test_senseless_rules_are_refused(tmp_path, rules):
    with pytest.raises(ValueError, match="`"):
        Run(tmp_path, **rules)


@pytest.mark.parametrize(
    ("step", "metrics"),
    [(-1, {}), (1.0, {}), ("1", {}), (True, {}), (1, {"a": "b"}), (1, {"a": [1]}), (1, [1])],
)
def test_a_bad_step_or_metric_saves_nothing(tmp_path, step, metrics):
    with pytest.raises((TypeError, ValueError)):
        Run(tmp_path).save(step, {}, metrics=metrics)
    assert not os.listdir(tmp_path)


def test_a_config_section_can_be_the_keywords(tmp_path):
    text = f"checkpoint {{ where = {json.dumps(str(tmp_path))}, keep_last = 1, storage_options {{}} }}"
    run = Run(**ConfigFactory.parse_string(text)["checkpoint"])
    fill(run, [1, 2])
    assert run.steps() == [2]


def test_a_script_that_forgot_to_resume_cannot_spoil_a_run(tmp_path):
    fill(Run(tmp_path), [10, 20])
    forgetful = Run(tmp_path, keep_last=1)
    for step in (5, 20):
        with pytest.raises(MismatchError, match="resume"):
            fill(forgetful, [step])
    forgetful.resume({"step": 0})
    with pytest.raises(MismatchError, match="resumed at step 20"):
        fill(forgetful, [10])
    assert forgetful.steps() == [10, 20]


def test_a_run_may_save_its_own_step_again(tmp_path):
    run = Run(tmp_path)
    run.save(1, {"a": 1})
    run.save(1, {"a": 2})
    assert (run.steps(), run.load()) == ([1], {"a": 2})


def test_a_run_and_a_single_checkpoint_never_share_a_folder(tmp_path):
    recordable.save({"step": 1}, tmp_path / "single")
    with pytest.raises(MismatchError, match="single checkpoint"):
        Run(tmp_path / "single").resume({"step": 0})
    fill(Run(tmp_path / "run"), [1])
    with pytest.raises(MismatchError, match="steps of a Run"):
        recordable.save({"step": 1}, tmp_path / "run")


def test_steps_abandoned_by_going_back_are_neither_latest_nor_best_even_after_pruning(tmp_path):
    rules = {"metric": "loss", "mode": "min"}
    fill(Run(tmp_path, **rules), [10, 20, 30], {10: 5, 20: 1, 30: 2})
    run = Run(tmp_path, keep_last=1, keep_every=10, **rules)
    assert run.resume({"step": 0}, step=10) == 10
    assert (run.steps(), run.load(), run.load("best")) == ([10], {"step": 10}, {"step": 10})
    fill(run, [15], {15: 6})
    assert recordable.load(tmp_path) == {"step": 15}
    fill(run, [25, 35], {25: 4, 35: 3})
    fresh = Run(tmp_path)
    assert (fresh.steps(), fresh.load("best"), fresh.load(20)) == ([10, 35], {"step": 35}, {"step": 20})

    assert fresh.resume({"step": 0}, step=30) == 30
    fill(fresh, [31])
    assert Run(tmp_path).steps() == [10, 20, 30, 31]


def test_abandoned_steps_go_only_as_new_ones_take_their_place(tmp_path):
    run = Run(tmp_path, keep_last=3)
    fill(run, [10, 20, 30])
    run.resume({"step": 0}, step=10)
    fill(run, [11])
    assert len(os.listdir(tmp_path)) == 4
    fill(run, [12, 13])
    assert sorted(os.listdir(tmp_path)) == ["step-000011", "step-000012", "step-000013"]


DAMAGE = {
    "record": lambda step: flip_a_bit(step / "builtins.dict" / "record.json"),
    "manifest": lambda step: flip_a_bit(next(step.glob("manifest-*"))),
    "no manifest": lambda step: next(step.glob("manifest-*")).unlink(),
}


@pytest.mark.filterwarnings("ignore:.*is no part of a checkpoint")
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_resume_passes_over_a_damaged_newest_step_but_load_does_not(tmp_path, damage):
    fill(Run(tmp_path), [1, 2])
    damage(tmp_path / "step-000002")
    with pytest.raises(CorruptError):
        recordable.load(tmp_path)
    run, state = Run(tmp_path), {"step": 0}
    with pytest.warns(UserWarning, match="damage in step 2"):
        assert (run.resume(state), state) == (1, {"step": 1})
    with pytest.raises(CorruptError):
        run.resume(state, step=2)
    fill(run, [2])
    assert recordable.load(tmp_path) == {"step": 2}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_resume_raises_when_steps_exist_and_none_is_sound(tmp_path, damage):
    fill(Run(tmp_path), [1])
    damage(tmp_path / "step-000001")
    with pytest.raises(CorruptError, match=r"Every step .* is damaged"):
        Run(tmp_path).resume({"step": 0})


@pytest.mark.parametrize("error", [PermissionError(13, "Permission denied"), ConnectionResetError("reset")])
def test_resume_does_not_pass_over_a_storage_error(tmp_path, monkeypatch, error):
    fill(Run(tmp_path), [1, 2])
    real = os.open

    def refuse_step_two(path, *arguments):
        if "step-000002" in str(path):
            raise error
        return real(path, *arguments)

    monkeypatch.setattr(os, "open", refuse_step_two)
    with pytest.raises(recordable.StorageError):
        Run(tmp_path).resume({"step": 0})


def test_an_unknown_step_names_the_nearest(tmp_path):
    fill(Run(tmp_path), [10, 20])
    with pytest.raises(NotFoundError, match=r"\[10, 20\]"):
        Run(tmp_path).load(15)
    with pytest.raises(NotFoundError, match="no finished step"):
        Run(tmp_path / "new").load()


def test_a_moved_run_keeps_working(tmp_path):
    fill(Run(tmp_path / "here"), [1, 2])
    shutil.move(tmp_path / "here", tmp_path / "there")
    run = Run(tmp_path / "there", keep_last=2)
    fill(run, [run.resume({"step": 0}) + 1])
    assert run.steps() == [2, 3]


def test_saving_into_a_long_run_does_not_reread_its_manifests(tmp_path, monkeypatch):
    rules = {"keep_every": 1, "keep_best": 1, "metric": "loss", "mode": "min"}
    fill(Run(tmp_path, **rules), range(30), dict.fromkeys(range(30), 1))
    reads, real = [], Manifest.read
    monkeypatch.setattr(Manifest, "read", lambda file: reads.append(file) or real(file))
    fill(Run(tmp_path, keep_every=1), [30])
    assert len(reads) <= 2
    run = Run(tmp_path, **rules)
    fill(run, [31])
    reads.clear()
    fill(run, [32])
    assert len(reads) == 1


def test_a_gap_is_warned_of_once_in_a_run(tmp_path):
    model = nn.Linear(1, 1)
    model.activation = lambda x: x
    with warnings.catch_warnings(record=True) as caught, Run(tmp_path) as run:
        warnings.simplefilter("always")
        run.save(1, model)
        run.save(2, model)
    assert [(each.filename, "activation" in str(each.message)) for each in caught] == [(__file__, True)]


def test_a_watched_signal_sets_the_flag_and_the_old_handler_comes_back(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    with Run(tmp_path) as run:
        run.watch_signals()
        assert not run.preempted
        signal.raise_signal(signal.SIGTERM)
        assert run.preempted
    assert signal.getsignal(signal.SIGTERM) is before


def test_asking_an_empty_run_for_a_step_says_that_it_has_none(tmp_path):
    with pytest.raises(recordable.NotFoundError, match=r"has no step 5\. It has no steps at all"):
        recordable.Run(tmp_path / "mistyped").load(5)
