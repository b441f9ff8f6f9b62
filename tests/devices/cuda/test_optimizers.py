"""Step counts end up where a new optimizer on that device would have them."""

import pytest
import torch
from torch import nn, optim

import recordable
from tests.devices.gpu import MOVES, allocating_only_on, only_on_hardware, same, step

SETUPS = {
    "adam": (optim.AdamW, {"foreach": False}),
    "foreach": (optim.AdamW, {"foreach": True}),
    "fused": (optim.AdamW, {"fused": True}),
    "capturable": (optim.AdamW, {"capturable": True, "foreach": False}),
    "nadam": (optim.NAdam, {"foreach": False}),
    "adagrad": (optim.Adagrad, {"foreach": False}),
    "asgd": (optim.ASGD, {"foreach": False}),
}


def job(setup, device, steps):
    torch.manual_seed(0)
    model, (kind, keywords) = nn.Linear(3, 2).to(device), SETUPS[setup]
    optimizer = kind(model.parameters(), **keywords)
    for _ in range(steps):
        step(optimizer)
    return {"model": model, "optimizer": optimizer}


def devices(state):
    return [{key: each.device for key, each in own.items()} for own in state["optimizer"].state.values()]


def come_back(call, setup, device, folder):
    with allocating_only_on(device):
        if call == "load":
            return recordable.load(folder, device=device)
        recordable.restore(live := job(setup, device, steps=call == "restore again"), folder)
        return live


@pytest.mark.parametrize(("old", "new"), MOVES)
@pytest.mark.parametrize("call", ["load", "restore", "restore again"])
@pytest.mark.parametrize("setup", SETUPS)
def test_state_is_where_the_optimizer_itself_would_put_it(setup, call, old, new, tmp_path):
    if setup == "capturable" and "cpu" in (old, new):
        pytest.skip("torch captures nothing on the CPU")
    recordable.save(saved := job(setup, old, steps=2), tmp_path)
    state = come_back(call, setup, new, tmp_path)
    assert devices(state) == devices(job(setup, new, steps=1))
    for each in (saved, state):
        step(each["optimizer"])
    torch.testing.assert_close(state["model"].weight.cpu(), saved["model"].weight.cpu())


@pytest.mark.parametrize(("was", "now"), [("adam", "fused"), ("fused", "adam")])
def test_counts_go_by_the_settings_that_come_back_with_them(was, now, tmp_path):
    recordable.save(saved := job(was, "cuda", steps=2), tmp_path)
    recordable.restore(live := job(now, "cuda", steps=1), tmp_path)
    assert devices(live) == devices(saved)


@only_on_hardware
def test_a_captured_step_goes_on_from_the_restored_state(tmp_path):
    state = job("capturable", "cuda", steps=1)
    for parameter in state["model"].parameters():
        parameter.grad = torch.ones_like(parameter)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        state["optimizer"].step()
    recordable.save(state, tmp_path)
    graph.replay()
    expected = state["model"].weight.clone()
    graph.replay()
    recordable.restore(state, tmp_path)
    graph.replay()
    assert same(state["model"].weight, expected)
