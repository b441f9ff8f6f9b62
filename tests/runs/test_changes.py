"""What changes around a run: the script between two jobs, and the folder while it is being read."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import recordable
from recordable import MismatchError, Run
from stores.local import LocalStore
from tests.codecs.kinds import Box


def annealed():
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Dropout(0.5))
    return {"model": model}


def test_resuming_warns_of_what_training_changed_outside_the_state_dict(tmp_path):
    saved = annealed()
    saved["model"][0].bias.requires_grad_()
    saved["model"].eval()[1].p = 0.1
    Run(tmp_path).save(1, saved)
    with pytest.warns(UserWarning, match="step 1.*: model/1/p, model/0/bias/requires_grad. A module"):
        Run(tmp_path).resume(annealed())


@pytest.mark.filterwarnings("error")
def test_resuming_says_nothing_of_the_mode_or_of_weights_that_each_call_computes(tmp_path):
    saved, live = (
        prune.random_unstructured(nn.utils.spectral_norm(nn.Linear(4, 4)), "bias", 2) for _ in "ab"
    )
    Run(tmp_path).save(1, saved.eval())
    assert Run(tmp_path).resume(live) == 1


def test_a_trainer_that_holds_its_run_resumes_without_it(tmp_path):
    for expected in (0, 1):
        with Run(tmp_path, keep_last=1, background=True) as run:
            trainer = Box(run=run, step=0)
            assert run.resume(trainer) == trainer.step == expected and trainer.run is run
            trainer.step += 1
            with pytest.warns(UserWarning, match="without run .it is a Run"):
                run.save(trainer.step, trainer)
    assert run.steps() == [2]


def test_saving_the_latest_step_again_keeps_it_the_best(tmp_path):
    run = Run(tmp_path, keep_best=1, metric="loss", mode="min")
    for step, metrics in ((1, {"loss": 0.1}), (1, None), (2, {"loss": 0.2})):
        run.save(step, {"step": step}, metrics=metrics)
    assert run.load("best") == {"step": 1}


def test_a_damaged_step_leaves_nothing_in_the_way_of_the_one_before(tmp_path):
    run, state = Run(tmp_path), {"losses": torch.empty(0), "model": nn.Linear(1, 1).double()}
    for step in (1, 2):
        run.save(step, {"losses": torch.ones(step), "model": nn.Linear(1, 1)})
    (file,) = tmp_path.glob("step-000002/builtins.dict/model/*/*.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert Run(tmp_path).resume(state) == 1
    assert state["losses"].tolist() == [1] and not any("partly" in str(each.message) for each in caught)


@pytest.mark.parametrize("name", ["background", "reuse", "distributed"])
def test_a_string_from_a_config_is_not_taken_for_a_switch(tmp_path, name):
    with pytest.raises(TypeError, match=f"`{name}` is True or False"):
        Run(tmp_path, **{name: "false"})


def test_a_state_that_has_gained_an_entry_is_told_how_to_go_on(tmp_path):
    Run(tmp_path).save(4, {"step": 4})
    state, run = {"step": 0, "average": torch.zeros(1)}, Run(tmp_path)
    with pytest.raises(MismatchError, match="strict=False"):
        run.resume(state)
    assert run.resume(state, strict=False) == 4 and run.report.missing == ["average"]
    run.save(5, state)
    assert run.load()["step"] == 4


def save_just_before(monkeypatch, method, ending, run, step):
    """Let a job save, and prune, at the moment that a reader first gets to a path."""
    original = getattr(LocalStore, method)

    def interrupted(store, path, *arguments, **keywords):
        if path.endswith(ending):
            monkeypatch.undo()
            run.save(step, {"step": torch.tensor(step)}, metrics={"score": step})
        return original(store, path, *arguments, **keywords)

    monkeypatch.setattr(LocalStore, method, interrupted)


@pytest.mark.parametrize("which", ["latest", "best"])
def test_a_step_that_is_pruned_while_it_loads_gives_way_to_its_successor(tmp_path, monkeypatch, which):
    job = Run(tmp_path, keep_best=1, metric="score", mode="max")
    job.save(1, {"step": torch.tensor(1)}, metrics={"score": 1})
    save_just_before(monkeypatch, "stat", ".safetensors", job, 2)
    assert Run(tmp_path).load(which)["step"] == 2


@pytest.mark.parametrize("load", [recordable.load, lambda where: Run(where).load()])
def test_an_old_step_is_not_taken_for_the_latest_while_that_is_replaced(tmp_path, monkeypatch, load):
    job = Run(tmp_path, keep_every=10)
    for step in (10, 11):
        job.save(step, {"step": step})
    save_just_before(monkeypatch, "list", "step-000011", job, 12)
    assert load(tmp_path)["step"] == 12
