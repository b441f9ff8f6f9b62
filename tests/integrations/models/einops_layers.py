"""einops in a model: as layers, and as functions that it keeps."""

from functools import partial

import einops
import torch
from einops.layers.torch import EinMix, Rearrange, Reduce
from torch import nn

from tests.integrations.models.replay import FORMS, Case

IMAGES = torch.linspace(-1, 1, 96).view(2, 3, 4, 4)


def mixer():
    return nn.Sequential(
        Rearrange("b c (h p) (w q) -> b (h w) (c p q)", p=2, q=2),
        EinMix("b t (c s) -> b t (d s)", weight_shape="c d", bias_shape="d", c=3, d=5, s=4),
        Reduce("b t d -> b d", "max"),
    )


def exercise(model):
    (output := model(IMAGES)).square().sum().backward()
    return output, [each.grad for each in model.parameters()]


def functions():
    return [
        partial(einops.rearrange, pattern="b c h w -> b (h w) c"),
        partial(einops.reduce, pattern="b c h w -> b c", reduction="mean"),
        partial(einops.repeat, pattern="... -> ... n", n=2),
    ]


CASES = {
    "mixer": Case(mixer, exercise, forms=FORMS),
    "layer": Case(lambda: mixer()[0], lambda layer: layer(IMAGES), forms=FORMS),
    "functions": Case(functions, lambda each: [function(IMAGES) for function in each]),
}
