"""The process's global random generators, as an entry of a checkpoint."""

from __future__ import annotations

import copy
import random
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from recordable.codecs.python.stateful import stored_as_state
from recordable.engine import device_rng
from recordable.engine.context import Placer
from recordable.errors import MismatchError
from recordable.logs import warn

_GENERATORS = ("python", "numpy", "torch", "cuda")


class RngState:
    """Stands for the global RNG state of Python, NumPy and torch (CPU, CUDA, XPU and MPS).

    Saving it stores the generators' current state, and restoring it sets them. A `Run` does both by itself.
    `recordable.load` changes no generator: it returns an instance that holds the stored state. Apply that with
    `RngState().load_state_dict(loaded.state_dict())`.

    Example:
        >>> recordable.save({"rng": recordable.RngState()}, "exp")
        >>> first = torch.rand(1)
        >>> report = recordable.restore({"rng": recordable.RngState()}, "exp")
        >>> torch.equal(torch.rand(1), first)
        True
    """

    _held: dict[str, Any] | None = None

    @classmethod
    def _holding(cls, state: Mapping[str, Any]) -> Self:
        """An instance whose `state_dict` is `state`, made without touching the generators."""
        holder = cls()
        holder._held = dict(state)
        return holder

    def state_dict(self) -> dict[str, Any]:
        """Read the generators. This draws nothing from them, and doesn't start CUDA.

        Returns:
            Their current state, or the stored one if this instance came from `recordable.load`.

        Example:
            >>> list(recordable.RngState().state_dict())[:4]
            ['python', 'numpy', 'torch', 'cuda']
        """
        if self._held is not None:
            return copy.deepcopy(self._held)
        version, words, gauss = random.getstate()
        return {
            "python": {"version": version, "words": np.array(words, dtype=np.uint32), "gauss": gauss},
            "numpy": np.random.get_state(legacy=False),
            "torch": torch.get_rng_state(),
            **_device_states(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Set the generators. From here on, an instance that came from `recordable.load` follows them too.

        Args:
            state: What `state_dict` returned.

        Raises:
            MismatchError: It is not such a state, or its NumPy bit generator is not installed.

        Example:
            >>> state, first = recordable.RngState().state_dict(), torch.rand(1)
            >>> recordable.RngState().load_state_dict(state)
            >>> torch.equal(torch.rand(1), first)
            True
        """
        self._follow(state, None)

    def _follow(self, state: Mapping[str, Any], placement: Placer | None) -> None:
        """`placement` knows which device the job's tensors have moved to."""
        if differences := self._differences(state):
            raise MismatchError(f"Cannot set the random generators: {'; '.join(differences)}.")
        python = state["python"]
        random.setstate((python["version"], tuple(python["words"].tolist()), python["gauss"]))
        _set_numpy(state["numpy"])
        torch.set_rng_state(state["torch"].cpu())
        for kind in device_rng.KINDS:
            _set_devices(kind, state, placement)
        self._held = None

    def _differences(self, state: Mapping[str, Any]) -> list[str]:
        """Why `load_state_dict` would refuse `state`; empty if it wouldn't."""
        if missing := [name for name in _GENERATORS if name not in state]:
            return [f"the state lacks {', '.join(missing)}, so it is not from RngState.state_dict()"]
        name = state["numpy"]["bit_generator"]
        if _bit_generator_class(name) is None:
            return [
                f"NumPy's global generator was a {name}, which NumPy doesn't ship, "
                "so install one with numpy.random.set_bit_generator first"
            ]
        return []


stored_as_state(RngState, is_generator=True)


def _bit_generator_class(name: str) -> type[np.random.BitGenerator] | None:
    live = type(get_bit_generator())
    known = (np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64, live)
    return {cls.__name__: cls for cls in known}.get(name)


def _set_numpy(state: dict[str, Any]) -> None:
    cls = _bit_generator_class(state["bit_generator"])
    if cls is not None and cls is not type(get_bit_generator()):
        set_bit_generator(cls())
    np.random.set_state(state)


def _device_states() -> dict[str, Any]:
    """Of each kind that is in use. `cuda` is there in any case, since release 1.0 asks for it."""
    found: dict[str, Any] = {"cuda": []}
    for kind in device_rng.KINDS:
        if states := device_rng.get_states(torch, kind):
            found |= {kind: states, f"{kind}_device": device_rng.current_index(torch, kind)}
    return found


def _set_devices(kind: str, state: Mapping[str, Any], placement: Placer | None) -> None:
    if not (states := list(state.get(kind, ()))):
        return
    present = device_rng.device_count(torch, kind)
    if present < len(states) and kind != "mps":  # Every Mac saves that one, whether or not it was used.
        warn(
            f"The generators of {len(states)} {kind.upper()} device(s) were saved, but this process has "
            f"{present}. Random numbers that came from the missing devices will differ from the saved run's."
        )
    if not present:
        return
    states += [None] * (present - len(states))
    if indices := _job_indices(kind, state.get(f"{kind}_device"), placement):
        old, new = indices
        states[old], states[new] = states[new], states[old]
    device_rng.set_states(torch, kind, states[:present])


def _job_indices(kind: str, was_current: int | None, placement: Placer | None) -> tuple[int, int] | None:
    """Return the device that the job drew on, and the one that it draws on now.

    Its tensors tell best, since a script need not make their device the current one.
    """
    if was_current is None:  # Such a state may be one device's alone, as in a converted checkpoint.
        return None
    moves = placement.tensor_moves() if placement else set()
    if moves and all(old == new for old, new in moves):
        return None
    if len(moves) == 1:
        old, new = map(torch.device, *moves)
        if old.type == new.type == kind and old.index is not None and new.index is not None:
            return old.index, new.index
    current = device_rng.current_index(torch, kind)
    is_chosen_later = placement is not None and placement.uses_only_others(f"{kind}:{current}")
    return None if is_chosen_later else (was_current, current)
