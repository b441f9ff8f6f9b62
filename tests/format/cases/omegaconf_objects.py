"""Configs as release 1.0 stored them: by their attributes, like any other object."""

import dataclasses
import enum

from omegaconf import OmegaConf
from torch import nn


class Mode(enum.Enum):
    FAST = 1
    EXACT = 2


@dataclasses.dataclass
class Sgd:
    rate: float = 0.1
    mode: Mode = Mode.FAST
    warmup: int | str = 5


@dataclasses.dataclass
class Lion(Sgd):
    pass


def build(shift):
    cfg = OmegaConf.create(
        {
            "width": 8 + shift,
            "model": {"width": "${width}", "sizes": [1, 2 + shift], "names": {1: "one"}},
            "data": "???",
            "token": "${oc.env:RECORDABLE_NOT_SET}",
            "optimizer": Sgd() if shift else Lion(0.5, Mode.EXACT, "auto"),
        }
    )
    OmegaConf.set_struct(cfg, True)
    model = nn.Identity()
    model.cfg = cfg.model
    return {"model": model, "cfg": cfg}


def facts(state):
    cfg, part = state["cfg"], state["model"].cfg
    kind = OmegaConf.get_type(cfg.optimizer)
    return [OmegaConf.to_container(cfg), OmegaConf.is_struct(cfg), kind, part.width, part is cfg.model]
