"""Whatever holds training state is filled wherever it is reached, and the program's references stay valid."""

import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import recordable
from recordable import MismatchError, RestoreReport, Run
from tests.codecs.likeness import restored

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:The epoch parameter"
)  # Older torch's own.


def train(module, *steppers, steps=3):
    for _ in range(steps):
        module.zero_grad()
        sum(each.float().square().sum() for each in module.parameters()).backward()
        for each in steppers:
            each.step()
    return [each.tolist() for each in module.parameters()]


class MasterWeights:
    """Steps fp32 copies, which only its optimizer holds, and rounds them into the model."""

    def __init__(self):
        self.model = nn.Linear(4, 4).bfloat16()
        copies = [nn.Parameter(each.detach().float()) for each in self.model.parameters()]
        self.optimizer = torch.optim.Adam(copies)

    @torch.no_grad()
    def step(self):
        pairs = list(zip(self.model.parameters(), self.optimizer.param_groups[0]["params"], strict=True))
        for weight, master in pairs:
            master.grad = weight.grad.float()
        self.optimizer.step()
        for weight, master in pairs:
            weight.copy_(master)


def test_master_weights_that_only_the_optimizer_holds_are_filled(tmp_path):
    saved, live = MasterWeights(), MasterWeights()
    train(saved.model, saved)
    assert restored(vars(live), vars(saved), tmp_path) == RestoreReport()
    assert train(live.model, live) == train(saved.model, saved)


def test_an_optimizer_alone_does_not_bring_the_models_weights_with_it(tmp_path):
    def build():
        return {"model": (model := nn.Linear(2, 2)), "optimizer": torch.optim.Adam(model.parameters())}

    saved, live = build(), build()
    train(saved["model"], saved["optimizer"])
    before = live["model"].weight.tolist()
    restored(live, saved, tmp_path, only=["optimizer"])
    assert live["model"].weight.tolist() == before and len(live["optimizer"].state) == 2


@pytest.mark.parametrize("part", [lambda each: each, lambda each: lr_scheduler.StepLR(each, 1)])
def test_an_optimizer_that_was_saved_by_itself_leaves_a_models_weights_alone(tmp_path, part):
    model, latent = nn.Linear(1, 1, bias=False), nn.Parameter(torch.ones(1))
    recordable.save(target := part(torch.optim.Adam([model.weight, latent])), tmp_path)
    model.weight.data.fill_(5), latent.data.fill_(5)
    with pytest.warns(UserWarning, match="param_groups/0/params/0.$"):
        recordable.restore(target, tmp_path)
    assert (model.weight.item(), latent.item()) == (5, 1)


def test_an_excluded_optimizer_keeps_its_rate_beside_a_scheduler(tmp_path):
    def build(lr):
        optimizer = torch.optim.Adam((model := nn.Linear(1, 1)).parameters(), lr)
        return {"model": model, "optimizer": optimizer, "schedule": lr_scheduler.StepLR(optimizer, 100)}

    restored(live := build(0.001), build(0.1), tmp_path, exclude=["optimizer"])
    assert live["optimizer"].param_groups[0]["lr"] == 0.001


class Lookahead(torch.optim.Optimizer):
    """As most are written: it shares the inner groups, and its `state_dict` is that of the inner optimizer."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults, self.state = (
            inner,
            inner.param_groups,
            inner.defaults,
            {},
        )
        self.count, self.slow = 0, [each.detach().clone() for each in inner.param_groups[0]["params"]]

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.count += 1
        for slow, fast in zip(self.slow, self.param_groups[0]["params"], strict=True):
            if self.count % 2 == 0:
                fast.copy_(slow.lerp_(fast, 0.5))


def test_a_wrapper_gets_its_own_state_and_still_shares_the_groups(tmp_path):
    def build():
        optimizer = Lookahead(torch.optim.Adam((model := nn.Linear(2, 2)).parameters(), lr=0.1))
        return {
            "model": model,
            "optimizer": optimizer,
            "schedule": lr_scheduler.ExponentialLR(optimizer, 0.5),
        }

    saved, live = build(), build()
    train(*saved.values())
    (group,) = live["optimizer"].param_groups
    assert restored(live, saved, tmp_path) == RestoreReport()
    assert live["optimizer"].param_groups[0] is live["optimizer"].inner.param_groups[0] is group
    assert train(*live.values()) == train(*saved.values())


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.noise, self.temperature = nn.Linear(2, 1), np.random.default_rng(), 1.0
        self.optimizers = [torch.optim.Adam(self.parameters(), lr=0.1)]
        self.schedule = lr_scheduler.ExponentialLR(self.optimizers[0], 0.5)

    def learn(self):
        return train(self, *self.optimizers, self.schedule), self.noise.random()


@pytest.mark.parametrize(
    "fill",
    [lambda live, where: Run(where).resume(live), lambda *both: recordable.restore(*both, attributes=True)],
)
def test_resume_and_attributes_fill_the_optimizer_and_the_generator_inside_a_module(tmp_path, fill):
    saved, live = Policy(), Policy()
    saved.learn()
    Run(tmp_path).save(1, {"policy": saved})
    (optimizer,) = live.optimizers
    fill({"policy": live}, tmp_path)
    assert live.optimizers == [optimizer] and live.learn() == saved.learn()


def test_fine_tuning_does_not_inherit_a_finished_schedule_and_is_told(tmp_path):
    saved, live = Policy(), Policy()
    saved.learn()
    with pytest.warns(UserWarning, match="saved: optimizers, schedule, noise. .*attributes=True") as caught:
        report = restored(live, saved, tmp_path)
    assert len(caught) == 1 and sorted(report.different) == ["noise", "optimizers", "schedule"]
    assert torch.equal(live.net.weight, saved.net.weight) and live.optimizers[0].param_groups[0]["lr"] == 0.1


def test_attributes_brings_back_settings_buffers_flags_and_the_mode(tmp_path):
    def build(value):
        model = nn.Sequential(nn.Linear(1, 1), nn.Dropout(value))
        model.register_buffer("table", torch.full([2], value), persistent=False)
        return model

    saved, live = build(0.25).eval().requires_grad_(False), build(0.5)
    saved.history, table = [1, 2], live.table
    assert restored(live, saved, tmp_path, attributes=True) == RestoreReport()
    assert (live[1].p, live.history, table.tolist()) == (0.25, [1, 2], [0.25, 0.25])
    assert not (live[1].training or live[0].weight.requires_grad)


def test_an_inner_optimizer_that_does_not_fit_is_reported_and_never_a_reason_to_refuse(tmp_path):
    saved, live = Policy(), Policy()
    saved.learn()
    Run(tmp_path).save(1, saved)
    live.optimizers = [torch.optim.SGD(live.parameters(), lr=0.1)]
    with pytest.warns(UserWarning, match="saved: optimizers"):
        Run(tmp_path).resume(live)
    assert torch.equal(live.net.weight, saved.net.weight) and not live.optimizers[0].state


SCHEDULES = {
    "exponential": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.5),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 10),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10),
    "warm-up": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.5)], [2]
    ),
}


@pytest.mark.parametrize("stored_as", [lambda each: each, lambda each: each.state_dict()])
@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
@pytest.mark.parametrize("order", ["optimizer first", "scheduler first", "scheduler built late"])
def test_restoring_a_scheduler_leaves_its_optimizer_at_the_saved_rate(tmp_path, order, schedule, stored_as):
    saved = torch.optim.Adam((model := nn.Linear(1, 1)).parameters(), lr=0.1)
    train(model, saved, scheduler := schedule(saved), steps=4)
    recordable.save({"optimizer": stored_as(saved), "scheduler": stored_as(scheduler)}, tmp_path)
    state = {"optimizer": (live := torch.optim.Adam(nn.Linear(1, 1).parameters(), lr=0.1))}
    if order == "scheduler built late":
        recordable.restore(live, tmp_path, at="optimizer")
    state["scheduler"] = schedule(live)
    names = {"optimizer first": list(state), "scheduler first": list(state)[::-1]}.get(order, ["scheduler"])
    for name in names:
        recordable.restore(state[name], tmp_path, at=name)
    assert live.param_groups[0]["lr"] == saved.param_groups[0]["lr"] != 0.1


def test_weights_that_are_no_longer_tied_are_filled_and_reported(tmp_path):
    saved, live = (nn.Sequential(nn.Embedding(2, 2), nn.Linear(2, 2, bias=False)) for _ in "ab")
    saved[1].weight = saved[0].weight
    with pytest.warns(UserWarning, match="saved: 1/weight.$"):
        assert restored(live, saved, tmp_path) == RestoreReport(different=["1/weight"])
    assert torch.equal(live[1].weight, saved[0].weight)


def test_a_model_on_the_meta_device_is_materialized_whole(tmp_path):
    def build():
        model = nn.Sequential(nn.Embedding(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2, bias=False))
        model.register_buffer("table", torch.rand(2), persistent=False)
        model.mask = torch.rand(2)
        return {"model": model, "optimizer": torch.optim.Adam(model[:2].parameters())}

    saved = build()
    saved["model"][2].weight = saved["model"][0].weight
    train(*saved.values())
    with torch.device("meta"):
        live = build()
    assert restored(live, saved, tmp_path) == RestoreReport(replaced=["model/2/weight"])
    model = live["model"]
    assert model[2].weight is model[0].weight and model.table.tolist() == saved["model"].table.tolist()
    assert model.mask.tolist() == saved["model"].mask.tolist()
    assert train(*live.values()) == train(*saved.values())


def test_a_buffer_that_a_bare_state_dict_leaves_on_the_meta_device_is_reported(tmp_path):
    with torch.device("meta"):
        live = nn.Linear(1, 1)
        live.register_buffer("table", torch.ones(1), persistent=False)
    with pytest.warns(UserWarning, match="table"):
        assert restored(live, (saved := nn.Linear(1, 1)).state_dict(), tmp_path).different == ["table"]
    assert torch.equal(live.weight, saved.weight)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_old_weight_norm_goes_into_the_new_with_its_moments(tmp_path):
    def build(weight_norm):
        return {
            "model": (model := weight_norm(nn.Linear(2, 2))),
            "optimizer": torch.optim.Adam(model.parameters()),
        }

    saved, live = build(nn.utils.weight_norm), build(nn.utils.parametrizations.weight_norm)
    train(*saved.values())
    assert restored(live, saved, tmp_path) == RestoreReport()
    assert train(*live.values()) == train(*saved.values())


class Migrated(nn.ModuleDict):
    def _load_from_state_dict(self, state, prefix, *rest):
        for old, new in (("q", "query"), ("k", "key")):
            if new in self:
                state[f"{prefix}{new}.weight"] = state.pop(f"{prefix}{old}.weight")
        super()._load_from_state_dict(state, prefix, *rest)


def layers(cls, *names):
    model = cls({name: nn.Linear(2, 2, bias=False) for name in names})
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def moments(state):
    found = {name: state["optimizer"].state.get(each.weight) for name, each in state["model"].items()}
    return {name: each and each["exp_avg"].tolist() for name, each in found.items()}


def test_optimizer_state_follows_a_modules_own_migration(tmp_path):
    train(*(saved := layers(Migrated, "q", "k", "v")).values())
    restored(live := layers(Migrated, "key", "v", "query"), saved, tmp_path)
    assert [moments(live)[name] for name in ("query", "key", "v")] == list(moments(saved).values())


def test_a_new_parameter_never_takes_the_state_of_a_dropped_one(tmp_path):
    train(*(saved := layers(nn.ModuleDict, "q", "k", "v")).values())
    report = restored(live := layers(nn.ModuleDict, "q", "k", "gate"), saved, tmp_path, strict=False)
    assert moments(live) == {"q": moments(saved)["q"], "k": moments(saved)["k"], "gate": None}
    assert "optimizer/param_groups/0/params/2" in report.missing


@pytest.mark.parametrize(
    ("fresh", "saved"),
    [
        (None, (1, 2)),
        ((1, 2), None),
        ((torch.ones(2), torch.ones(2)), None),
        (np.zeros(()), np.float64(1)),
        (np.float64(0), np.ones(())),
        (torch.zeros(()), 1.5),
    ],
)
def test_an_ordinary_change_of_kind_is_no_mismatch(tmp_path, fresh, saved):
    live = types.SimpleNamespace(value=fresh)
    restored({"agent": live}, {"agent": types.SimpleNamespace(value=saved)}, tmp_path)
    assert np.array_equal(live.value, saved)


def test_a_weight_never_gives_way_to_none(tmp_path):
    with pytest.raises(MismatchError):
        restored({"scale": nn.Parameter(torch.ones(()))}, {"scale": None}, tmp_path)
