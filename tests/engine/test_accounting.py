"""Each stored value is consumed, equal to its live value, or in the report. No codec can opt out."""

import collections
import pathlib

import numpy as np
import pytest
import torch
from torch import nn

import recordable
from recordable.codecs.python.objects import ObjectCodec
from recordable.codecs.torch.optimizers import OptimizerCodec
from recordable.codecs.torch.tensors import TensorCodec
from recordable.engine.plan import Keep, Replace
from recordable.engine.registry import codec_for
from tests.codecs.likeness import NOTHING_TO_REPORT, restored


class Holder:
    def __init__(self, value):
        self.value = value


class Forgetful:
    """Its `state_dict` leaves out half of what it has learned."""

    def __init__(self, value):
        self.steps, self.average = int(value), torch.full([2], value)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class Tolerant(Forgetful):
    def load_state_dict(self, state):
        pass


def linear(value):
    layer = nn.Linear(2, 2)
    for parameter in layer.parameters():
        nn.init.constant_(parameter, value)
    return layer


def stepped(optimizer):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    return optimizer


VALUES = {
    "tensor": lambda value: torch.full([2], value),
    "sparse": lambda value: torch.full([2], value).to_sparse(),
    "array": lambda value: np.full(2, value),
    "number": complex,
    "list": lambda value: [1, torch.full([2], value)],
    "tuple": lambda value: (1, value),
    "set": lambda value: {value},
    "deque": lambda value: collections.deque([value]),
    "object": Holder,
    "module": linear,
    "generator": lambda value: torch.Generator().manual_seed(int(value)),
    "state_dict": Forgetful,
}


def does_nothing(self, live, node, path, matcher):
    return Keep(live)


def only_pairs(self, live, node, path, matcher):
    matcher.pair(live, node, path)
    return Keep(live)


@pytest.mark.parametrize("match", [does_nothing, only_pairs])
@pytest.mark.parametrize("name", VALUES)
def test_what_a_codec_passes_over_is_reported_unless_it_is_equal(name, match, monkeypatch, tmp_path):
    make = VALUES[name]
    monkeypatch.setattr(type(codec_for(type(make(1.0)))), "match", match)
    assert restored({"x": make(1.0)}, {"x": make(1.0)}, tmp_path) == NOTHING_TO_REPORT
    different = restored({"x": make(2.0)}, {"x": make(1.0)}, tmp_path).different
    assert different and all(path.split("/")[0] == "x" for path in different)


@pytest.mark.parametrize("match", [does_nothing, only_pairs])
def test_so_is_an_optimizer_that_its_codec_passes_over(match, monkeypatch, tmp_path):
    def job(value, rate):
        model = linear(value)
        return [model, stepped(torch.optim.SGD(model.parameters(), lr=rate, momentum=0.5))]

    monkeypatch.setattr(OptimizerCodec, "match", match)
    assert restored(job(1.0, 0.5), job(1.0, 0.5), tmp_path) == NOTHING_TO_REPORT
    assert restored(job(1.0, 0.25), job(1.0, 0.5), tmp_path).different == ["1/param_groups"]
    assert "1/state/0/momentum_buffer" in restored(job(2.0, 0.5), job(1.0, 0.5), tmp_path).different


def test_a_value_that_a_caller_drops_is_reported(monkeypatch, tmp_path):
    """A module fills its weights in place, so it has no use for a replacement."""
    monkeypatch.setattr(TensorCodec, "match", lambda self, live, node, path, _: Replace(node, path))
    assert restored(linear(2.0), linear(1.0), tmp_path).different == ["weight", "bias"]


def test_a_live_tensor_that_a_codec_overlooks_is_reported(monkeypatch, tmp_path):
    monkeypatch.setattr(ObjectCodec, "match", only_pairs)
    target = Holder(1)
    target.extra = torch.ones(2)
    assert restored({"x": target}, {"x": Holder(1)}, tmp_path).different == ["x/extra"]


def test_state_outside_a_state_dict_is_reported(tmp_path):
    target = {"meter": Forgetful(2.0)}
    assert restored(target, {"meter": Forgetful(1.0)}, tmp_path).different == ["meter/average"]
    assert target["meter"].steps == 1


def test_what_a_load_state_dict_ignores_is_reported(tmp_path):
    report = restored({"meter": Tolerant(2.0)}, {"meter": Tolerant(1.0)}, tmp_path)
    assert report.different == ["meter/steps", "meter/average"]


def test_an_optimizer_inside_a_module_is_reported(tmp_path):
    def agent(value):
        model = linear(1.0)
        model.optimizer = torch.optim.SGD(model.parameters(), lr=value)
        return model

    assert restored(agent(0.5), agent(0.5), tmp_path) == NOTHING_TO_REPORT
    assert restored(agent(0.25), agent(0.5), tmp_path).different == ["optimizer"]


def test_what_the_selectors_leave_out_is_not_reported(tmp_path):
    saved, target = ({"meter": Forgetful(value), "w": torch.full([2], value)} for value in (1.0, 2.0))
    assert restored(target, saved, tmp_path, exclude=["meter"]) == NOTHING_TO_REPORT
    assert restored(target, saved, tmp_path, only=["w"]) == NOTHING_TO_REPORT


def test_an_ordinary_resume_has_nothing_to_report(tmp_path):
    def job(steps):
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        optimizer = torch.optim.AdamW(model.parameters())
        schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, 1) for _ in range(2)]
        scheduler = torch.optim.lr_scheduler.SequentialLR(optimizer, schedulers, [2])
        average = torch.optim.swa_utils.AveragedModel(model)
        for _ in range(steps):
            model(torch.randn(3, 2)).sum().backward()
            optimizer.step()
            scheduler.step()
            average.update_parameters(model)
        return [model, optimizer, scheduler, average, torch.amp.GradScaler("cpu"), {"losses": [0.5] * steps}]

    assert restored(job(0), job(3), tmp_path) == NOTHING_TO_REPORT


class Noise:
    def __init__(self):
        self.level = torch.rand(1).item() * 0


def test_comparing_draws_nothing_from_the_resumed_generators(tmp_path):
    recordable.register(Noise, lambda noise: None, lambda data, version: Noise())
    model = linear(1.0)
    model.noise = Noise()
    recordable.Run(tmp_path).save(1, {"model": model})
    expected = torch.rand(3)
    recordable.Run(tmp_path).resume({"model": model})
    assert torch.equal(torch.rand(3), expected)


class SavesItself(Forgetful):
    def save(self, folder):
        recordable.save(vars(self), pathlib.Path(folder) / "all")

    @classmethod
    def load(cls, folder):
        loaded = cls(0.0)
        vars(loaded).update(recordable.load(pathlib.Path(folder) / "all"))
        return loaded


def test_what_an_own_load_gives_and_the_state_dict_leaves_out_is_reported(tmp_path):
    assert restored({"x": SavesItself(1.0)}, {"x": SavesItself(1.0)}, tmp_path) == NOTHING_TO_REPORT
    assert restored({"x": SavesItself(2.0)}, {"x": SavesItself(1.0)}, tmp_path).different == ["x/average"]


def test_a_parameter_that_a_list_loses_is_reported_and_data_is_not(tmp_path):
    def state(count):
        return {
            "weights": [nn.Parameter(torch.ones(1)) for _ in range(count)],
            "data": [*torch.ones(count, 2)],
        }

    assert restored(state(2), state(1), tmp_path).different == ["weights/1"]


def test_damage_in_what_is_only_compared_does_not_stop_a_partial_restore(tmp_path):
    def state(value):
        model = linear(value)
        model.register_buffer("table", torch.full([1 << 21], 7.0), persistent=False)
        return {"model": model, "other": 1}

    recordable.save(state(1.0), tmp_path)
    file = max(tmp_path.rglob("*.safetensors"), key=lambda each: each.stat().st_size)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    with pytest.warns(UserWarning, match="model/table could not be compared"):
        report = recordable.restore(target := state(2.0), tmp_path, exclude=["other"])
    assert report.different == ["model/table"] and target["model"].bias.tolist() == [1, 1]


def test_a_fault_in_the_accounting_is_not_blamed_on_a_live_object(monkeypatch, tmp_path):
    monkeypatch.setattr("recordable.engine.execute.unaccounted", lambda *arguments: {}["bug"])
    with pytest.raises(recordable.RebuildError, match="bug"):
        restored(linear(2.0), linear(1.0), tmp_path)


class LoadsOnlyItsBias(nn.Linear):
    def load_state_dict(self, state):
        return super().load_state_dict({"bias": state["bias"]}, strict=False)


def test_weights_that_a_load_state_dict_was_given_and_ignored_are_reported(tmp_path):
    assert restored(LoadsOnlyItsBias(2, 2), LoadsOnlyItsBias(2, 2), tmp_path).different == ["weight"]


def test_a_scheduler_that_drives_another_optimizer_than_the_restored_one_is_reported(tmp_path):
    def job(rate):
        optimizer = torch.optim.SGD([torch.ones(1)], lr=rate)
        return {"optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1)}

    target = job(0.5) | {"optimizer": job(0.5)["optimizer"]}
    assert restored(target, job(0.25), tmp_path).different == ["scheduler/optimizer"]


@pytest.mark.parametrize("make", [lambda: Forgetful(1.0), lambda: nn.utils.spectral_norm(linear(1.0))])
def test_a_live_tensor_of_an_object_that_loads_its_own_state_is_reported(make, tmp_path):
    target = make()
    target.extra = torch.ones(2)
    assert restored([target], [make()], tmp_path).different == ["0/extra"]


@pytest.mark.parametrize(
    ("saved", "live"), [([1], {0: 1}), ([1], {1}), (collections.deque([1], 3), collections.deque([1], 5))]
)
def test_a_kept_container_of_another_kind_is_reported(saved, live, tmp_path):
    models = nn.Module(), nn.Module()
    models[0].recent, models[1].recent = live, saved
    assert restored(*models, tmp_path).different == ["recent"]


def test_the_marks_that_compiling_leaves_on_tensors_are_not_reported(tmp_path):
    saved = torch.compile(linear(1.0), backend="eager")
    saved(torch.ones(2))
    assert any(vars(each) for each in saved.parameters())
    assert restored(linear(2.0), saved, tmp_path) == NOTHING_TO_REPORT
