"""An object with its own `save` and `load` stays where it is, or else is replaced aloud."""

import functools
import pathlib
from collections import OrderedDict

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


class KeepsItsBest(Agent):
    def __init__(self, width=1):
        super().__init__(width)
        self.best, self.means = self.net.state_dict(), torch.zeros(1).expand(2)

    def save(self, folder):
        super().save(folder)
        torch.save((self.best, self.means), pathlib.Path(folder, "best.pt"))

    @classmethod
    def load(cls, folder):
        agent = super().load(folder)
        agent.best, agent.means = torch.load(pathlib.Path(folder, "best.pt"))
        return agent


@pytest.mark.parametrize("best", [1.0, 7.0], ids=["equal for now", "other"])
def test_a_tensor_with_no_memory_of_its_own_is_replaced(tmp_path, best):
    (saved := KeepsItsBest()).update()
    saved.best, saved.means = OrderedDict(weight=torch.tensor([[best]])), torch.tensor([1.0, 2.0])
    report = restored({"agent": (live := KeepsItsBest())}, {"agent": saved}, tmp_path)
    assert sorted(report.replaced) == ["agent/best/weight", "agent/means"]
    live.update()
    assert (live.rewards, live.best["weight"].item(), live.means.tolist()) == ([1, 2.5], best, [1, 2])


class Vocabulary(recordable.Recordable):
    def __init__(self, words):
        self.words = words

    @functools.cached_property
    def index(self):
        return {word: at for at, word in enumerate(self.words)}

    def save(self, folder):
        pathlib.Path(folder, "words").write_text(" ".join(self.words))

    @classmethod
    def load(cls, folder):
        return cls(pathlib.Path(folder, "words").read_text().split())


@pytest.mark.parametrize(("second", "replaced"), [("cat", []), ("chat", ["1/words"])])
def test_a_part_that_two_share_stays_shared_only_if_both_load_the_same(tmp_path, second, replaced):
    live = [Vocabulary(shared := []), Vocabulary(shared)]
    assert restored(live, [Vocabulary(["cat"]), Vocabulary([second])], tmp_path).replaced == replaced
    assert [each.words for each in live] == [["cat"], [second]]
    assert (live[0].words is live[1].words) == (not replaced)


def test_a_cached_property_is_worked_out_again_and_another_live_attribute_is_reported(tmp_path):
    live = Vocabulary(["b", "a"])
    live.first = min(live.index, key=live.index.get)
    with pytest.warns(UserWarning, match="not as they were saved: first"):
        assert restored(live, Vocabulary(["a", "b"]), tmp_path) == RestoreReport(different=["first"])
    assert live.index == {"a": 0, "b": 1}


class Student(Agent):
    def __init__(self, width=1, teacher=None):
        super().__init__(width)
        self.teacher = teacher or nn.Linear(1, 1)


def test_a_module_that_load_leaves_random_never_overwrites_the_callers(tmp_path):
    weight = (teacher := nn.Linear(1, 1)).weight.item()
    (saved := Student(teacher=teacher)).update()
    with pytest.warns(UserWarning, match="replaced by new objects: agent"):
        restored(state := {"agent": Student(teacher=teacher)}, {"agent": saved}, tmp_path)
    assert (teacher.weight.item(), state["agent"].steps) == (weight, 1)


class Synced(Student):
    @classmethod
    def load(cls, folder):
        agent = super().load(folder)
        agent.teacher.weight.data, agent.teacher.bias.data = torch.ones(1, 1), torch.ones(1)
        return agent


def test_several_modules_that_load_fills_are_filled_in_place(tmp_path):
    (saved := Synced()).update()
    assert restored({"agent": (live := Synced())}, {"agent": saved}, tmp_path) == RestoreReport()
    assert (live.teacher.weight.item(), live.net.weight.item()) == (1, 1)


class SavesItsWeights(recordable.RecordableTorchModule):
    def __init__(self, lr=0.001, teachers=()):
        super().__init__()
        self.net, self.teachers = nn.Linear(1, 1), [each or nn.Linear(1, 1) for each in teachers]
        self.optimizer = torch.optim.SGD(self.parameters(), lr)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, round(1 / lr))

    def save(self, folder):
        torch.save((self.state_dict(), len(self.teachers)), pathlib.Path(folder, "weights.pt"))

    @classmethod
    def load(cls, folder):
        weights, count = torch.load(pathlib.Path(folder, "weights.pt"))
        (module := cls(teachers=[None] * count)).load_state_dict(weights)
        return module


@pytest.mark.parametrize("count", [0, 1])
def test_a_module_keeps_what_its_load_leaves_at_the_defaults(tmp_path, count):
    teachers = [nn.Linear(1, 1) for _ in range(count)]
    weights = [each.weight.item() for each in teachers]
    Run(tmp_path).save(1, saved := SavesItsWeights(0.1, teachers))
    with pytest.warns(UserWarning, match="not as they were saved: .*optimizer"):
        Run(tmp_path).resume(live := SavesItsWeights(0.1, teachers))
    assert (live.optimizer.param_groups[0]["lr"], live.schedule.step_size) == (0.1, 10)
    assert [each.weight.item() for each in (live.net, *teachers)] == [saved.net.weight.item(), *weights]


class Configured(Agent):
    def __init__(self, width=1, **config):
        super().__init__(width)
        self.config = {"gamma": 0.99} | config


def test_a_config_that_load_sets_back_is_reported_and_stays_out_of_the_note(tmp_path):
    with Run(tmp_path) as run:
        run.resume(state := {"agent": Configured(gamma=0.5)})
        run.save(1, state)
    assert all('"settings"' not in each.read_text() for each in tmp_path.glob("step-*/manifest-*.json"))
    with pytest.warns(UserWarning, match="saved values were restored: agent/config/gamma"):
        Run(tmp_path).resume({"agent": Configured(gamma=0.5)})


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
