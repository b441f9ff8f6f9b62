"""An object takes its state only once all that it may look at is restored."""

import dataclasses

import pytest
import torch
from torch import nn

from tests.codecs.likeness import NOTHING_TO_REPORT, restored


class Table:
    def __init__(self, value):
        self.cells = {(0, 1): [value]}

    def __getstate__(self):
        return {"cells": {key: list(row) for key, row in self.cells.items()}}

    def __setstate__(self, state):
        self.cells = {key: list(row) for key, row in state["cells"].items()}


def test_setstate_gets_a_dict_with_tuples_for_keys_filled(tmp_path):
    target = {"table": Table(2)}
    assert restored(target, {"table": Table(1)}, tmp_path) == NOTHING_TO_REPORT
    assert target["table"].cells == {(0, 1): [1]}


class Centered(nn.Module):
    def __init__(self, center):
        super().__init__()
        self.register_buffer("center", center)


class Watcher:
    def __init__(self, model):
        self.model, self.saw = model, model.center

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        self.saw = self.model.center


def test_a_buffer_that_was_none_is_there_when_another_object_loads(tmp_path):
    saved, live = Centered(torch.ones(2)), Centered(None)
    target = {"watcher": Watcher(live), "model": live}
    restored(target, {"watcher": Watcher(saved), "model": saved}, tmp_path)
    assert target["watcher"].saw.tolist() == [1, 1]


@dataclasses.dataclass(frozen=True)
class Task:
    level: int


@pytest.mark.parametrize("hold", [lambda task: {task}, lambda task: {task: 1}, lambda task: {(task, 0): 1}])
def test_a_key_that_is_itself_filled_can_be_looked_up(hold, tmp_path):
    saved, target = ({"seen": hold(task), "task": task} for task in (Task(1), Task(2)))
    restored(target, saved, tmp_path)
    assert all(key in target["seen"] for key in saved["seen"]) and len(target["seen"]) == 1
