"""Apart from other tensors, because torch has deprecated these."""

import torch

from tests.format.making import ramp


def build(shift):
    values = ramp(2, 4, start=shift)
    per_tensor = torch.quantize_per_tensor(values, 0.5, 0, torch.qint8)
    scales, zeros = torch.tensor([0.5, 0.25], dtype=torch.float64), torch.tensor([1, 2])
    return {
        "tensors": [per_tensor, torch.quantize_per_channel(values, scales, zeros, 0, torch.quint8)],
        "packed": torch.ops.quantized.linear_prepack(per_tensor, ramp(2, start=shift)),
    }


def facts(state):
    weight, bias = torch.ops.quantized.linear_unpack(state["packed"])
    tensors = [*state["tensors"], weight]
    return [
        bias.tolist(),
        [[each.dtype, each.qscheme(), each.int_repr(), each.dequantize()] for each in tensors],
    ]
