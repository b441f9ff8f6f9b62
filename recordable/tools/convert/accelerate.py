"""What `Accelerator.save_state` writes. Each entry is named after its file."""

from __future__ import annotations

from typing import Any

from recordable.tools.convert import training
from recordable.tools.convert.files import read_file
from recordable.tools.convert.hugging_face import WEIGHTS_ALONE
from recordable.tools.convert.source import Source
from recordable.tools.convert.training import numbered

_MODELS = r"(?:model|pytorch_model|pytorch_model_fsdp)_(\d+)(?:\.safetensors|\.bin)?"
_OPTIMIZERS = r"optimizer(?=.)(?:_(\d+))?(?:\.bin)?"
_SCHEDULERS = r"scheduler(?:_(\d+))?\.bin"
_GENERATORS = r"random_states_(\d+)\.pkl"
_CUSTOM = r"custom_checkpoint_(\d+)\.pkl"

_RNG = training.RngKeys("random_state", "numpy_random_seed", "torch_manual_seed", "torch_cuda_manual_seed")


def is_accelerates(source: Source) -> bool:
    return any(map(source.count, (_OPTIMIZERS, _SCHEDULERS, _GENERATORS)))


def read_accelerate(source: Source) -> dict[str, Any]:
    """Nothing says how many there were of each kind, so only a hole in the numbers shows that one is missing."""
    generators = [f"random_states_{rank}.pkl" for rank in range(source.count(_GENERATORS) or 1)]
    source.require(generators, remedy=WEIGHTS_ALONE)
    schedulers = source.count(_SCHEDULERS)

    state = {}
    for number in range(source.count(_MODELS) or 1):
        state[numbered("model", number)] = training.read_model(source, number)
    for number in range(source.count(_OPTIMIZERS) or min(schedulers, 1)):
        entry = numbered("optimizer", number)
        state[entry] = training.read_optimizer(source, f"{entry}.bin", number)
    files = [f"{numbered('scheduler', number)}.bin" for number in range(schedulers)]
    files += [f"custom_checkpoint_{number}.pkl" for number in range(source.count(_CUSTOM))]
    for name in files + ["scaler.pt"] * ("scaler.pt" in source.names):
        state[name.partition(".")[0]] = read_file(source, name).value
    for rank, name in enumerate(generators):
        entry = "rng" if len(generators) == 1 else f"rng_{rank}"
        state[entry] = training.read_generators(source, name, _RNG)
    return state
