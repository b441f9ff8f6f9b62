"""Provenance, the digests of classes, their stored source, and a dataset whose files lie elsewhere."""

import torch

SAVE_OPTIONS = {"code": True}


class Scaled(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.register_buffer("scale", torch.tensor(scale))

    def forward(self, x):
        return x * self.scale


class Shards(torch.utils.data.Dataset):
    def __init__(self):
        self.urls = ["s3://bucket/train-000.tar"]


def build(shift):
    return {"model": Scaled(2 + shift), "data": Shards()}


def facts(state):
    return [state["model"](21).item(), state["data"].urls]
