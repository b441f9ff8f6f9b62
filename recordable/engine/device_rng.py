"""The default random generators of torch's accelerators. Each state is a tensor, and there is one a device."""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import Any

KINDS = ("cuda", "xpu", "mps")


def device_count(torch: ModuleType, kind: str) -> int:
    backend = getattr(torch, kind)
    return int(backend.device_count()) if backend.is_available() else 0


def current_index(torch: ModuleType, kind: str) -> int:
    return 0 if kind == "mps" else int(getattr(torch, kind).current_device())


def get_states(torch: ModuleType, kind: str) -> list[Any]:
    """There are none until the backend has started, which this does not make it do. MPS does not tell."""
    backend = getattr(torch, kind)
    if kind == "mps":
        return [backend.get_rng_state()] if backend.is_available() else []
    return list(backend.get_rng_state_all()) if backend.is_initialized() else []


def set_states(torch: ModuleType, kind: str, states: Sequence[Any]) -> None:
    """Set those of the first devices. One whose state is None stays as it is."""
    backend = getattr(torch, kind)
    if states and kind != "mps":
        # Until it starts, torch only queues a new state, and then runs any queued `torch.manual_seed` after it,
        # even one that was called earlier.
        backend.init()
    for index, state in enumerate(states):
        if state is not None:
            backend.set_rng_state(state.cpu(), index)
