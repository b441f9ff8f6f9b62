"""The `checkpoint-N` folders of transformers' `Trainer`. The entries are named like those of `CheckpointMixin`."""

from __future__ import annotations

from typing import Any

from recordable.tools.convert import training
from recordable.tools.convert.files import read_file
from recordable.tools.convert.hugging_face import WEIGHTS_ALONE
from recordable.tools.convert.source import Source

_STATE = "trainer_state.json"
_PROGRESS = r"optimizer\.pt|scheduler\.pt|rng_state(_\d+)?\.pth"
"""What `save_only_model` leaves out."""

_RNG = training.RngKeys("python", "numpy", "cpu", "cuda")


def is_trainers(source: Source) -> bool:
    return _STATE in source.names or bool(source.matching(_PROGRESS))


def read_trainer(source: Source) -> dict[str, Any]:
    has_progress = bool(source.matching(_PROGRESS))
    # DeepSpeed keeps these two in a folder of its own, which the file `latest` names.
    has_optimizer = has_progress and "latest" not in source.names
    ranks = range(source.count(r"rng_state_(\d+)\.pth"))
    generators = {f"rng_{rank}": f"rng_state_{rank}.pth" for rank in ranks} or {"rng": "rng_state.pth"}
    needed = [_STATE, *["scheduler.pt"] * has_optimizer, *[*generators.values()] * has_progress]
    source.require(needed, remedy=WEIGHTS_ALONE)

    state = {"model": training.read_model(source)}
    if has_optimizer:
        state["optimizer"] = training.read_optimizer(source, "optimizer.pt")
    for entry in ("scheduler", "scaler"):
        if f"{entry}.pt" in source.names:
            state[entry] = read_file(source, f"{entry}.pt").value
    if has_progress:
        state |= {entry: training.read_generators(source, name, _RNG) for entry, name in generators.items()}
    return state | {"trainer_state": source.json(_STATE)}
