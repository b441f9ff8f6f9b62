"""cuDNN gets an RNN's weights in one buffer."""

import pytest
import torch
from torch import nn

import recordable
from tests.devices.gpu import noise, only_on_hardware, same

WAYS = ["load", "load from the cpu", "restore", "restore on meta"]


def network():
    return nn.ModuleDict({"lstm": nn.LSTM(4, 4, 2, bidirectional=True), "gru": nn.GRU(4, 4)})


def come_back(way, saved, folder):
    recordable.save(saved.cpu() if way == "load from the cpu" else saved, folder)
    with recordable.options(device="cuda"):
        if way.startswith("load"):
            return recordable.load(folder)
        recordable.restore(live := network().to("meta" if way == "restore on meta" else "cuda"), folder)
        return live


@only_on_hardware
@pytest.mark.filterwarnings("error:RNN module weights are not part of single contiguous")
@pytest.mark.parametrize("way", WAYS)
def test_the_weights_are_one_buffer_and_cudnn_does_not_complain(way, tmp_path):
    saved, inputs = network().cuda(), noise(3, 2, 4)
    expected = {name: each(inputs)[0] for name, each in saved.items()}
    for name, each in come_back(way, saved, tmp_path).items():
        assert same(each(inputs)[0], expected[name])
        assert len({weight.untyped_storage().data_ptr() for weight in each.parameters()}) == 1


@pytest.mark.parametrize("way", [each for each in WAYS if each != "restore"])
def test_new_weights_are_flattened_once_they_have_their_values(way, tmp_path, monkeypatch):
    saved, flattened = network().cuda(), {}

    def note(module):
        weights = [each.detach().cpu() for each in module.parameters() if each.is_cuda]
        flattened[module] = weights and torch.cat([each.flatten() for each in weights])

    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", note)
    for name, each in come_back(way, saved, tmp_path).items():
        assert same(
            flattened[each], torch.cat([weight.cpu().flatten() for weight in saved[name].parameters()])
        )
