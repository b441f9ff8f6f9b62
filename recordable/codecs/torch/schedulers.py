"""Learning rate schedulers."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from recordable.codecs.python.objects import ObjectCodec
from recordable.codecs.python.stateful import is_of_other_class, match_state_dict
from recordable.codecs.torch import private
from recordable.engine.codec import Decoder, Matcher
from recordable.engine.plan import AsStored, Entries, Turn, Update, Value
from recordable.engine.registry import codec
from recordable.format.nodes import children, entries, has_field
from recordable.format.records import Node, Tagged, follow
from recordable.paths import TreePath

_RATES = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr", "max_momentum", "base_momentum")
"""What schedulers write into an optimizer's groups."""


@codec
class SchedulerCodec(ObjectCodec):
    tag = "torch.scheduler"
    types = (LRScheduler,)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        scheduler = super().decode(node, decoder)
        if isinstance(optimizer := getattr(scheduler, "optimizer", None), Optimizer):
            private.mark_as_scheduled(optimizer)
        return scheduler

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        if is_of_other_class(live, node, matcher):
            return matcher.wrong_kind(live, node, path)
        _check_phases(live, node, path, matcher)
        matcher.defer(_match_rates, live, node, path, matcher)
        return match_state_dict(live, node, path, matcher)


def _check_phases(live: Any, node: Node, path: TreePath, matcher: Matcher) -> None:
    """A scheduler that is made of others hands them their states by position, without looking."""
    for name, child in children(node):
        phases = vars(live).get(name)
        if not (isinstance(phases, list | tuple) and any(isinstance(each, LRScheduler) for each in phases)):
            continue
        saved = [follow(each) for _, each in children(child)]
        if len(saved) != len(phases):
            problem = f"stored with {len(saved)} schedulers, but the target has {len(phases)}"
            matcher.mismatch(live, path, problem)
            continue
        for index, (phase, each) in enumerate(zip(phases, saved, strict=True)):
            if isinstance(phase, LRScheduler) and is_of_other_class(phase, each, matcher):
                matcher.wrong_kind(phase, each, (*path, name, index))
            elif isinstance(phase, LRScheduler):
                _check_phases(phase, each, (*path, name, index), matcher)


def _match_rates(live: Any, node: Node, path: TreePath, matcher: Matcher) -> None:
    """A new scheduler sets its optimizer's rates back, and its `load_state_dict` does not set them again."""
    optimizer = getattr(live, "optimizer", None)
    stored = follow(node.get("attributes", {}).get("optimizer")) if isinstance(node, Tagged) else None
    if optimizer is None or matcher.counterpart(stored) not in (None, optimizer):
        return
    is_excluded = bool(matcher.scope.selection.exclude) and matcher.is_spoken_for(optimizer)
    if is_excluded or matcher.is_paired(optimizer):
        return
    keys = (*_RATES, "momentum", "betas") if getattr(live, "cycle_momentum", False) else _RATES
    if len(groups := _saved_groups(node, stored)) == len(optimizer.param_groups):
        for index, group in enumerate(groups):
            rates = Entries({key: AsStored(each) for key, each in group.items() if key in keys})
            matcher.add(Update(path, optimizer, _set_rates, (index, rates), Turn.CORRECT))


def _saved_groups(node: Node, optimizer: Node) -> list[dict[str, Node]]:
    """The stored optimizer knows best, since another scheduler may have had the last word."""
    if has_field(optimizer, "state_dict") and (
        groups := dict(entries(optimizer["state_dict"])).get("param_groups")
    ):
        return [dict(entries(group)) for _, group in entries(groups)]
    state = dict(entries(node["state_dict"] if has_field(node, "state_dict") else node))
    return [{"lr": rate} for _, rate in entries(state.get(private.LAST_RATES))]


def _set_rates(optimizer: Optimizer, index: int, rates: dict[str, Any]) -> None:
    group = optimizer.param_groups[index]
    for key, rate in rates.items():
        if isinstance(group.get(key), torch.Tensor):
            group[key].fill_(float(rate))
        else:
            group[key] = rate
