"""Checkpoints of `state_dict`s, as `torch.save` is usually given, restored into the objects themselves."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import recordable
from tests.codecs import kinds
from tests.codecs.likeness import NOTHING_TO_REPORT, assert_same, restored


def job(steps):
    model = kinds.Net()
    optimizer = torch.optim.Adam(model.parameters())
    phases = [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.5)]
    state = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": lr_scheduler.SequentialLR(optimizer, phases, [3]),
        "scaler": torch.amp.GradScaler("cpu", init_scale=2.0**steps),
        "loader": recordable.ResumableLoader(range(4), seed=steps),
    }
    return trained(state, steps)


def trained(state, steps):
    for _ in range(steps):
        kinds.take_step(state["optimizer"])
        state["scheduler"].step()
    return state


def state_dicts(state):
    return {name: each.state_dict() for name, each in state.items()}


def test_saved_state_dicts_restore_into_their_objects_which_continue_exactly(tmp_path):
    saved, live = job(2), job(0)
    assert restored(live, state_dicts(saved), tmp_path) == NOTHING_TO_REPORT
    assert_same(state_dicts(trained(saved, 3)), state_dicts(trained(live, 3)))


def test_the_state_dict_of_something_else_is_a_mismatch_and_changes_nothing(tmp_path):
    def others(inputs, make_scheduler):
        optimizer = kinds.stepped(nn.Linear(inputs, 2))
        return {"optimizer": optimizer, "scheduler": make_scheduler(optimizer, 2)}

    live = others(3, lr_scheduler.StepLR)
    with pytest.raises(
        recordable.MismatchError, match=r"(?s)unchanged.*state/0/exp_avg.*scheduler/step_size"
    ):
        restored(live, state_dicts(others(4, lr_scheduler.ExponentialLR)), tmp_path)
    with pytest.raises(recordable.MismatchError, match="param_groups: missing"):
        restored(live["optimizer"], {"rate": 0.1}, tmp_path)
