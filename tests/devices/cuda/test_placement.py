"""A restore keeps to the devices of its target, whatever the saved ones were."""

import argparse
import contextlib
import dataclasses
import warnings

import pytest
import torch
from torch import nn

import recordable
from tests.devices.gpu import MOVES, allocating_only_on, noise, same, step, two_devices

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
moves = pytest.mark.parametrize(("old", "new"), MOVES)
off_a_gpu = pytest.mark.parametrize(("old", "new"), [move for move in MOVES if move != ("cpu", "cuda:0")])


def resumed(saved, live, folder, *devices):
    with recordable.Run(folder) as run:
        run.save(1, saved)
        with allocating_only_on(*devices):
            run.resume(live)
    return live


def where(*tensors):
    (device,) = {str(each.device) for each in tensors}
    return device


class Average:
    """It keeps what it is given, as many EMA helpers do."""

    def __init__(self, shadow):
        self.shadow = shadow

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = state["shadow"]


@moves
def test_a_state_dict_arrives_on_the_device_of_its_counterpart(old, new, tmp_path):
    saved = {"ema": Average([noise(3, device=old)])}
    live = resumed(saved, {"ema": Average([noise(3, device=new)])}, tmp_path, new)
    assert where(*live["ema"].shadow) == new
    assert same(live["ema"].shadow[0], saved["ema"].shadow[0])


def test_a_counterpart_counts_for_more_than_the_model_or_the_options(tmp_path):
    def job(device):
        return {"model": nn.Linear(2, 2).cuda(), "ema": Average([noise(3, device=device)])}

    with recordable.options(device="cuda:0"):
        live = resumed(job("cuda"), job("cpu"), tmp_path, "cuda:0")
    assert where(*live["ema"].shadow) == "cpu"


@moves
def test_new_items_follow_the_others_of_their_container(old, new, tmp_path):
    saved = {"means": {name: noise(3, device=old) for name in "ab"}}
    live = resumed(saved, {"means": {"a": noise(3, device=new)}}, tmp_path, new)
    assert where(*live["means"].values()) == new
    assert same(live["means"]["b"], saved["means"]["b"])


@off_a_gpu
def test_what_the_target_lacks_follows_the_model(old, new, tmp_path):
    flat = noise(6, device=old)
    saved = {
        "stats": {"flat": flat, "half": flat[3:]},
        "hidden": (noise(2, device=old),),
        "ema": Average([flat + 1]),
    }
    live = {"stats": {}, "hidden": None, "ema": Average([]), "model": nn.Linear(2, 2).to(new)}
    resumed(saved | {"model": nn.Linear(2, 2).to(old)}, live, tmp_path, new)
    assert where(*live["stats"].values(), *live["hidden"], *live["ema"].shadow) == new
    assert live["stats"]["half"].data_ptr() == live["stats"]["flat"][3:].data_ptr()


@moves
def test_data_that_was_saved_on_the_cpu_stays_there(old, new, tmp_path):
    saved = {"model": nn.Linear(2, 2).to(old), "losses": [torch.ones(2)]}
    live = resumed(saved, {"model": nn.Linear(2, 2).to(new), "losses": []}, tmp_path, new)
    assert where(*live["losses"]) == "cpu"


@off_a_gpu
def test_a_model_that_is_left_out_still_says_which_device_is_in_use(old, new, tmp_path):
    recordable.save({"model": nn.Linear(2, 2).to(old), "means": [noise(2, device=old)]}, tmp_path)
    live = {"model": nn.Linear(2, 2).to(new), "means": []}
    with allocating_only_on(new):
        recordable.restore(live, tmp_path, only=["means"])
    assert where(*live["means"]) == new


@pytest.mark.parametrize("chosen", [None, "cuda:0", 0])
def test_a_target_with_no_tensor_uses_the_cpu_unless_a_device_is_named(chosen, tmp_path):
    if chosen == 0 and not torch.accelerator.is_available():
        pytest.skip("a bare index needs an accelerator")
    expected = "cpu" if chosen is None else "cuda:0"
    with recordable.options(device=chosen):
        told = (
            pytest.warns(UserWarning, match="holds no tensor")
            if expected == "cpu"
            else contextlib.nullcontext()
        )
        with told:
            live = resumed({"means": [noise(2)]}, {"means": []}, tmp_path, expected)
    assert where(*live["means"]) == expected


@two_devices
def test_new_tensors_follow_their_own_part_of_a_job_that_is_spread_out(tmp_path):
    def job(first, second, count):
        return {
            name: {"layer": nn.Linear(2, 2).to(device), "seen": [noise(2, device=device)] * count}
            for name, device in (("first", first), ("second", second))
        }

    live = resumed(job("cuda:0", "cuda:0", 1), job("cuda:1", "cuda:0", 0), tmp_path, "cuda:0", "cuda:1")
    assert [where(*each["seen"]) for each in live.values()] == ["cuda:1", "cuda:0"]


@dataclasses.dataclass
class Config:
    device: torch.device


@moves
def test_a_value_that_names_a_device_keeps_naming_the_live_one(old, new, tmp_path):
    def job(name):
        model, device = nn.Linear(2, 2).to(name), torch.device(name)
        model.device = device
        holders = {
            "config": Config(device),
            "args": argparse.Namespace(device=device),
            "ema": Average(device),
        }
        return {"model": model, "device": device, "pair": (device, 1), **holders}

    live = resumed(job(old), job(new), tmp_path, new)
    named = [live["device"], live["pair"][0], live["ema"].shadow]
    assert {*named, *(live[name].device for name in ("model", "config", "args"))} == {torch.device(new)}


@off_a_gpu
def test_a_new_value_that_names_a_device_goes_with_the_tensors(old, new, tmp_path):
    saved = {"weight": noise(2, device=old), "device": torch.device(old)}
    live = resumed(saved, {"weight": noise(2, device=new), "device": None}, tmp_path, new)
    assert live["device"] == torch.device(new)


@two_devices
@pytest.mark.parametrize("is_empty", [False, True])
def test_a_dict_that_is_keyed_by_devices_loses_no_entry(is_empty, tmp_path):
    counts = {torch.device("cuda", index): index + 5 for index in range(2)}
    saved = {"weight": noise(2), "counts": counts}
    live = {"weight": noise(2, device="cuda:1"), "counts": None if is_empty else dict.fromkeys(counts, 0)}
    assert list(resumed(saved, live, tmp_path, "cuda:1")["counts"].values()) == [5, 6]


@moves
def test_a_schedulers_tensor_rates_are_where_the_optimizers_are(old, new, tmp_path):
    def job(device):
        model = nn.Linear(2, 2).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=torch.tensor(0.1).to(device), foreach=False)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    saved, live = job(old), job(new)
    step(saved["optimizer"])
    saved["scheduler"].step()
    rate = live["optimizer"].param_groups[0]["lr"]
    with warnings.catch_warnings(action="ignore"):
        resumed(saved, live, tmp_path, new)
    assert live["optimizer"].param_groups[0]["lr"] is rate
    assert same(rate, saved["optimizer"].param_groups[0]["lr"])
    assert where(*live["scheduler"].base_lrs, *live["scheduler"].get_last_lr()) == new


@moves
def test_a_metrics_sums_and_lists_are_on_its_device(old, new, tmp_path):
    torchmetrics = pytest.importorskip("torchmetrics")

    def job(device):
        return {"mean": torchmetrics.MeanMetric().to(device), "all": torchmetrics.CatMetric().to(device)}

    saved, values = job(old), torch.tensor([1.0, 3.0])
    for metric in saved.values():
        metric.update(values.to(old))
    live = resumed(saved, job(new), tmp_path, new)
    assert where(live["mean"].mean_value, *live["all"].value) == new == str(live["all"].device)
    assert live["mean"].compute().item() == 2 and same(live["all"].compute(), values)


class Growing(nn.Module):
    """Its own loading code keeps the tensors that it is given."""

    def __init__(self, size, device):
        super().__init__()
        self.register_buffer("table", noise(size, device=device))
        self.extra = {"scale": noise(2, device=device)}

    def _load_from_state_dict(self, state, prefix, *others):
        self.table = state[prefix + "table"].clone()
        super()._load_from_state_dict(state, prefix, *others)

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@moves
def test_a_module_that_loads_in_its_own_way_stays_on_its_device(old, new, tmp_path):
    saved = {"model": Growing(5, old)}
    model = resumed(saved, {"model": Growing(2, new)}, tmp_path, new)["model"]
    assert where(model.table, model.extra["scale"]) == new
    assert same(model.table, saved["model"].table) and same(
        model.extra["scale"], saved["model"].extra["scale"]
    )


class Agent:
    def __init__(self, device):
        self.net, self.device = nn.Linear(2, 2).to(device), torch.device(device)
        self.optimizer = torch.optim.Adam(self.net.parameters(), foreach=False)

    def save(self, folder):
        recordable.save(vars(self), folder)

    @classmethod
    def load(cls, folder):
        agent = cls("cpu")
        vars(agent).update(cls.read(folder))
        return agent

    @staticmethod
    def read(folder):
        return recordable.load(folder)


class PicklingAgent(Agent):
    location = None

    def save(self, folder):
        torch.save(vars(self), folder / "agent.pt")

    @classmethod
    def read(cls, folder):
        return torch.load(folder / "agent.pt", cls.location, weights_only=False)


class CpuAgent(PicklingAgent):
    location = "cpu"


@moves
@pytest.mark.parametrize("kind", [Agent, PicklingAgent, CpuAgent])
def test_an_object_that_saves_itself_is_filled_where_it_is(kind, old, new, tmp_path):
    saved, agent = kind(old), kind(new)
    step(saved.optimizer)
    weight = agent.net.weight
    assert resumed({"agent": saved}, {"agent": agent}, tmp_path, new)["agent"] is agent
    assert agent.net.weight is weight and same(weight, saved.net.weight)
    state = agent.optimizer.state[weight]
    assert (where(weight, state["exp_avg"]), where(state["step"])) == (new, "cpu")
    assert agent.device == torch.device(new)
    assert same(state["exp_avg"], saved.optimizer.state[saved.net.weight]["exp_avg"])


@moves
def test_a_part_of_an_object_that_saves_itself_is_restored_where_it_is(old, new, tmp_path):
    recordable.save({"agent": (saved := PicklingAgent(old))}, tmp_path)
    with allocating_only_on(new):
        recordable.restore(net := nn.Linear(2, 2).to(new), tmp_path, at="agent/net")
    assert same(net.weight, saved.net.weight)


def test_torch_load_is_as_ever_outside_a_restore(tmp_path):
    resumed({"agent": PicklingAgent("cuda")}, {"agent": PicklingAgent("cpu")}, tmp_path)
    assert recordable.load(tmp_path)["agent"].net.weight.is_cuda


@pytest.mark.parametrize("chosen", [None, "cuda:0", pytest.param("cuda:1", marks=two_devices)])
def test_a_target_on_the_meta_device_comes_to_life_on_the_cpu_or_the_named_device(chosen, tmp_path):
    def job(device):
        model = nn.Sequential(nn.Linear(2, 2, device="cpu"), nn.BatchNorm1d(2, device="cpu")).to(device)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), foreach=False)}

    saved, expected = job("cuda"), chosen or "cpu"
    step(saved["optimizer"])
    with recordable.options(device=chosen):
        live = resumed(saved, job("meta"), tmp_path, expected)
    moments = [each["exp_avg"] for each in live["optimizer"].state.values()]
    assert where(*live["model"].state_dict().values(), *moments) == expected
    assert same(live["model"][0].weight, saved["model"][0].weight)


def test_a_placeholder_on_the_cpu_draws_no_other_tensor_there(tmp_path):
    saved = {"meter": Average(noise()), "model": nn.Linear(2, 2).cuda(), "hidden": noise(2)}
    live = {"meter": Average(torch.tensor(0.0)), "model": nn.Linear(2, 2).cuda(), "hidden": None}
    assert where(resumed(saved, live, tmp_path, "cuda:0")["hidden"]) == "cuda:0"
