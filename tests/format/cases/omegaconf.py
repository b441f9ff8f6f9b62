import dataclasses
import enum
import math
from pathlib import Path

from omegaconf import DictConfig, OmegaConf
from torch import nn


class Mode(enum.Enum):
    FAST = 1
    EXACT = 2


@dataclasses.dataclass
class Data:
    folder: Path = Path("data")
    mode: Mode = Mode.FAST
    shards: int | str = "auto"
    weights: dict[Mode, list[float]] = dataclasses.field(default_factory=lambda: {Mode.EXACT: [math.inf]})
    limit: int | None = "${width}"


class Named(DictConfig):
    pass


def build(shift):
    cfg = OmegaConf.create(
        {
            "width": 8 + shift,
            "model": {"width": "${width}", "sizes": [1, 2 + shift], 0: b"\xff"},
            "output": "???",
            "token": "${oc.env:RECORDABLE_NOT_SET}",
            "data": Data(shards=2) if shift else Data(),
        }
    )
    OmegaConf.set_struct(cfg, True)
    model = nn.Identity()
    model.cfg = cfg.model
    named = Named({"rate": 0.5 + shift})
    vars(named)["name"] = "small"
    other = OmegaConf.create({"seed": 3, "unused": 4, "loaders": [{"size": 4 + shift, "seed": "${seed}"}]})
    return {"model": model, "cfg": cfg, "loaders": other.loaders, "named": named}


def facts(state):
    cfg, part, named = state["cfg"], state["model"].cfg, state["named"]
    return [
        [OmegaConf.to_container(cfg), OmegaConf.is_struct(cfg), OmegaConf.to_object(cfg.data)],
        [part.width, part is cfg.model],
        OmegaConf.to_container(state["loaders"], resolve=True),
        [type(named), vars(named)["name"], named.rate],
    ]
