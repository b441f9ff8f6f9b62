"""Give an optimizer its stored state through `load_state_dict`, and undo the harm that this does."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from recordable.codecs.torch.optimizer_counts import place_counts
from recordable.codecs.torch.optimizer_order import Slot


def load_optimizer(
    live: Optimizer, saved: dict[str, Any], sources: dict[tuple[int, int], Slot], recast: set[int]
) -> None:
    """Load a `state_dict` whose parameters may stand in other places than the live ones.

    Args:
        sources: The stored slot of each live parameter that has one, by its group and position.
        recast: The ids of the parameters that have another dtype now, which their state has to follow.
    """
    before = [dict(group) for group in live.param_groups]
    groups = [
        _regrouped(number, group, saved["param_groups"], sources) for number, group in enumerate(before)
    ]
    _unshare_settings(groups, before)
    kept = {key for group in groups for key in group["params"]}
    dropped = {key for group in saved["param_groups"] for key in group["params"]} - kept
    state = {
        key: _castable(each) if key in kept else each
        for key, each in saved["state"].items()
        if key not in dropped
    }
    live.load_state_dict(saved | {"state": state, "param_groups": groups})
    for group, old, stored in zip(live.param_groups, before, groups, strict=True):
        group.update({key: value for key, value in old.items() if key not in group})
        group.update({key: value for key, value in stored.items() if isinstance(value, torch.Tensor)})
        for parameter, key in zip(group["params"], stored["params"], strict=True):
            if parameter in live.state:
                now, keeps_dtype = live.state[parameter], id(parameter) not in recast
                live.state[parameter] = _uncast(now, saved["state"].get(key), keeps_dtype)
    place_counts(live)


def _regrouped(
    number: int, group: dict[str, Any], saved: list[dict[str, Any]], sources: dict[tuple[int, int], Slot]
) -> dict[str, Any]:
    """Return the stored settings of a group, with its live parameters' keys. One that has none gets no state."""
    slots = [sources.get((number, position)) for position in range(len(group["params"]))]
    keys = [slot.key if slot else ("new", number, position) for position, slot in enumerate(slots)]
    stored = (saved[number] if number < len(saved) else group) | {"params": keys}
    names = group.get("param_names") or [slot and slot.name for slot in slots]
    stored.pop("param_names", None)
    return stored | {"param_names": names} if names and all(names) else stored


def _unshare_settings(groups: list[dict[str, Any]], before: list[dict[str, Any]]) -> None:
    """Two live groups may come from one stored group. A count that each has in a tensor must stay its own."""
    first: dict[int, Any] = {}
    for group, old in zip(groups, before, strict=True):
        for key, value in group.items():
            if isinstance(value, torch.Tensor):
                own = old.get(key)
                if id(value) in first and (own is None or own is not first[id(value)]):
                    is_filled = isinstance(own, torch.Tensor) and torch.equal(own, value)
                    group[key] = own if is_filled else value.clone()
                first.setdefault(id(value), own)


def _castable(state: Any) -> Any:
    """torch rebuilds whatever it can iterate from a generator, which fails for a NumPy array."""
    if type(state) is dict:
        return {key: _castable(value) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(map(_castable, state))
    return (
        None
        if isinstance(state, Iterable) and not isinstance(state, torch.Tensor | dict | deque | str)
        else state
    )


def _uncast(now: Any, stored: Any, keeps_dtype: bool) -> Any:
    """`load_state_dict` casts state to the parameter's dtype, garbles strings, and drops a deque's limit."""
    if type(stored) in (int, float) and keeps_dtype:  # `Adam` makes a tensor of a subclass's step count.
        return stored
    if isinstance(stored, torch.Tensor) and isinstance(now, torch.Tensor):
        return stored.to(now.device) if keeps_dtype and now.dtype != stored.dtype else now
    if isinstance(stored, dict) and isinstance(now, dict):
        return {key: _uncast(value, stored.get(key), keeps_dtype) for key, value in now.items()}
    if type(stored) in (list, tuple, deque) and type(now) is type(stored) and len(now) == len(stored):
        items = [_uncast(*pair, keeps_dtype) for pair in zip(now, stored, strict=True)]
        return deque(items, stored.maxlen) if type(stored) is deque else type(now)(items)
    return stored if now is None or (isinstance(stored, str) and isinstance(now, str)) else now
