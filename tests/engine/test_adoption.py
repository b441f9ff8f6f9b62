"""An object with its own `save` and `load` stays where it is, or else is replaced aloud."""

import pathlib

import pytest
import torch
from torch import nn

import recordable
from recordable import RestoreReport, Run
from tests.codecs.likeness import copy_of, restored

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Agent:
    def __init__(self, width=1):
        self.net, self.steps, self.rewards = nn.Linear(width, 1, bias=False), 0, []
        self.optimizer = torch.optim.SGD(self.net.parameters(), 1.0, momentum=0.5)
        nn.init.zeros_(self.net.weight)

    def update(self):
        self.optimizer.zero_grad()
        (-self.net.weight.sum()).backward()
        self.optimizer.step()
        self.steps += 1
        self.rewards.append(self.net.weight.sum().item())

    def save(self, folder):
        parts = self.net.state_dict(), self.optimizer.state_dict(), self.steps, self.rewards
        torch.save(parts, pathlib.Path(folder, "agent.pt"))

    @classmethod
    def load(cls, folder):
        weights, moments, steps, rewards = torch.load(pathlib.Path(folder, "agent.pt"))
        agent = cls(weights["weight"].shape[1])
        agent.net.load_state_dict(weights)
        agent.optimizer.load_state_dict(moments)
        agent.steps, agent.rewards = steps, rewards
        return agent


def job(where, until):
    agent = Agent()
    net, optimizer, state = agent.net, agent.optimizer, {"agent": agent}
    with Run(where) as run:
        for step in range(run.resume(state), until):
            agent.update()
            run.save(step + 1, state)
    assert run.report == RestoreReport() and (agent.net, agent.optimizer) == (net, optimizer)
    return run.load()["agent"].rewards


def test_the_callers_variable_goes_on_training_and_later_steps_store_it(tmp_path):
    job(tmp_path / "broken", 2)
    assert job(tmp_path / "broken", 4) == job(tmp_path / "unbroken", 4) == [1, 2.5, 4.25, 6.125]


def test_it_can_be_the_target_itself(tmp_path):
    (saved := Agent()).update()
    live = Agent()
    assert restored(live, saved, tmp_path) == RestoreReport()
    assert (live.steps, live.net.weight.item()) == (1, 1)


class Hooked(Agent):
    @classmethod
    def load(cls, folder):
        agent = super().load(folder)
        agent.act = lambda value: agent.net(value)
        return agent


@pytest.mark.parametrize(
    ("cls", "width"), [(Agent, 2), (Hooked, 1)], ids=["other shapes", "a closure over it"]
)
def test_one_that_cannot_take_on_the_state_is_replaced_and_reported(tmp_path, cls, width):
    (saved := cls(width)).update()
    state = {"agent": (old := cls())}
    with pytest.warns(UserWarning, match="replaced by new objects: agent"):
        assert restored(state, {"agent": saved}, tmp_path) == RestoreReport(replaced=["agent"])
    assert (state["agent"].steps, old.steps, old.net.weight.item()) == (1, 0, 0)


def test_a_part_that_is_also_an_entry_is_restored_as_that(tmp_path):
    (saved := Agent()).update()
    live = Agent()
    restored({"agent": live, "net": live.net}, {"agent": saved, "net": saved.net}, tmp_path)
    assert live.net.weight.item() == 1 and live.optimizer.param_groups[0]["params"][0] is live.net.weight


class AddsASuffix(Agent):
    def save(self, path):
        pathlib.Path(f"{path}.zip").touch()


class OpensAFile(Agent):
    def save(self, path):
        torch.save(self.steps, path)


class WantsAString(Agent):
    def save(self, path):
        torch.save(self.steps, path + ".pt")


@pytest.mark.parametrize("cls", [AddsASuffix, OpensAFile, WantsAString])
def test_a_class_whose_save_takes_a_file_name_is_stored_by_its_attributes(tmp_path, cls):
    (saved := cls()).update()
    for _ in range(2):  # Its `save` is tried only once.
        live = cls()
        assert restored({"agent": live}, {"agent": saved}, tmp_path / "exp") == RestoreReport()
        for each in (live, recordable.load(tmp_path / "exp")["agent"]):
            each.update()
            assert each.rewards == [1, 2.5]
    assert copy_of(saved).steps == 1 and [each.name for each in tmp_path.iterdir()] == ["exp"]


class Sized:
    def __new__(cls, size):
        return super().__new__(cls)

    def __init__(self, size):
        self.size = size


def test_a_class_whose_new_takes_arguments_loads():
    assert copy_of(Sized(3)).size == 3


class Environment:
    def __init__(self, steps):
        self.factories, self.steps = [lambda: steps], steps


def test_a_lambda_in_a_plain_object_is_a_gap_and_the_live_one_is_kept(tmp_path):
    with pytest.warns(UserWarning, match="without env/factories/0.*Restoring needs a live counterpart"):
        recordable.save({"env": Environment(5)}, tmp_path)
    assert recordable.restore({"env": (live := Environment(0))}, tmp_path) == RestoreReport()
    assert (live.steps, live.factories[0]()) == (5, 0)
