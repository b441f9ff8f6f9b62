"""The state that an iterable dataset gives of itself, and taking the dataset back to the start of a pass."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import xxhash

from recordable.data.hugging_face import is_hub_stream

_MOST_ITEMS = 64  # of one tensor or list in a fingerprint


def state_of(part: Any) -> Any:
    if hasattr(part, "state_dict") and hasattr(part, "load_state_dict"):
        return copy.deepcopy(part.state_dict())  # It may hold a live buffer, which the next batch changes.
    return None


def load_state(part: Any, state: Any) -> None:
    part.load_state_dict(copy.deepcopy(state))  # It may go on to change what it is given.


def same_state(one: Any, other: Any) -> bool:
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(same_state(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(same_state, one, other))
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return torch.equal(one.cpu(), other.cpu())
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return np.array_equal(one, other)
    if type(one) is type(other) and hasattr(one, "__dict__") and not callable(one):
        return same_state(vars(one), vars(other))
    return (one == other) is True or (isinstance(one, np.generic) and bool(one == other))


def fingerprint(samples: Any) -> int:
    """A hash of the numbers and text in `samples`. Other objects may differ between processes, so don't count."""
    if isinstance(samples, int | float | str | bytes):
        return xxhash.xxh32_intdigest(ascii(samples).encode())
    if isinstance(samples, Mapping):
        return fingerprint(list(samples.values()))
    if isinstance(samples, list | tuple):
        return fingerprint(str([fingerprint(part) for part in samples[:_MOST_ITEMS]]))
    if isinstance(samples, torch.Tensor | np.ndarray | np.generic):
        with suppress(Exception):  # Sparse, nested and quantized tensors give no list.
            return fingerprint(samples.flatten()[:_MOST_ITEMS].tolist())
    return 0


def state_between_passes(dataset: Any) -> Any:
    """What `rewind` needs, or `None` for a dataset that starts every pass afresh."""
    if is_hub_stream(dataset):
        return None
    try:
        return state_of(dataset)
    except Exception:  # Its `__iter__` has yet to set up what `state_dict` reads.
        return None


def rewind(dataset: Any, state: Any) -> None:
    """Make the next pass start as it would have when `state_between_passes` gave `state`.

    Loading is not always enough. Some datasets start afresh unless a state was just loaded, so for them
    `state` tells only where an earlier pass stopped. Starting a few passes shows which kind this one is.
    """
    if is_hub_stream(dataset):
        return
    load_state(dataset, state)
    if not _start_a_pass(dataset):
        return  # The state was the end of a pass, and that pass is over now.
    states = []
    for _ in range(2):
        _start_a_pass(dataset)
        states.append(state_of(dataset))
    if not same_state(*states):
        load_state(dataset, state)


def _start_a_pass(dataset: Any) -> bool:
    """Read one sample, and tell whether there was one."""
    return any(True for _ in dataset)
