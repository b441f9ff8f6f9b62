"""One rank's generators: the global ones, and those that its training loaders were given.

The state holds only tensors and plain values. Some strategies write Lightning's dict with `torch.save`, and an
array would keep `weights_only` from reading it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from recordable.data.rng import RngState

_WITH_ARRAYS = ("python", "numpy")


def read_generators(loaders: list[Any]) -> dict[str, Any]:
    state: dict[str, Any] = _converted(RngState().state_dict(), np.ndarray, _as_tensor)
    return state | {"loaders": [each.get_state() for each in _generators_of(loaders)]}


def set_generators(state: dict[str, Any], loaders: list[Any]) -> None:
    arrays = {name: _converted(state[name], torch.Tensor, _as_words) for name in _WITH_ARRAYS}
    RngState().load_state_dict(state | arrays)
    for generator, saved in zip(_generators_of(loaders), state["loaders"], strict=False):
        generator.set_state(saved.cpu())


def _generators_of(loaders: list[Any]) -> list[torch.Generator]:
    """A loader with a `state_dict` saves its generators itself."""
    plain = [each for each in loaders if not hasattr(each, "state_dict")]
    batchers = [getattr(each, "batch_sampler", None) for each in plain]
    samplers = [getattr(each, "sampler", None) for each in (*plain, *batchers)]
    found = (getattr(each, "generator", None) for each in (*plain, *samplers))
    return [each for each in found if isinstance(each, torch.Generator)]


def _converted(value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {name: _converted(each, kind, convert) for name, each in value.items()}
    return convert(value) if isinstance(value, kind) else value


def _as_tensor(words: np.ndarray) -> torch.Tensor:
    """Signed, because torch cannot send its wide unsigned types from one rank to another."""
    return torch.from_numpy(words.view(f"i{words.itemsize}"))


def _as_words(tensor: torch.Tensor) -> np.ndarray:
    return tensor.cpu().numpy().view(f"u{tensor.itemsize}")
