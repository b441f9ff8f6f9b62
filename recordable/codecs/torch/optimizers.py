"""Optimizers and schedulers."""

from __future__ import annotations

import inspect
from collections.abc import Hashable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from recordable.codecs.python.objects import ObjectCodec
from recordable.codecs.python.state import decode_state, encode_state, get_state
from recordable.codecs.python.stateful import StatefulCodec, is_bare_state, match_state_dict
from recordable.codecs.torch import private
from recordable.codecs.torch.optimizer_match import match_optimizer
from recordable.engine.builder import Fields
from recordable.engine.codec import Decoder, Encoder, Matcher
from recordable.engine.plan import Keep, Value
from recordable.engine.registry import codec
from recordable.format.records import Node, Tagged, children, follow, has_field
from recordable.paths import TreePath


def _wrong_class(live: object, node: Node, matcher: Matcher) -> bool:
    if not has_field(node, "state_dict"):
        return not is_bare_state(node)
    return node.class_name is not None and not matcher.means(node.class_name, type(live))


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
        if _wrong_class(live, node, matcher):
            return matcher.wrong_kind(live, node, path)
        _check_phases(live, node, path, matcher)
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
            if isinstance(phase, LRScheduler) and _wrong_class(phase, each, matcher):
                matcher.wrong_kind(phase, each, (*path, name, index))
            elif isinstance(phase, LRScheduler):
                _check_phases(phase, each, (*path, name, index), matcher)


@codec
class OptimizerCodec(StatefulCodec):
    tag = "torch.optimizer"
    types = (Optimizer,)
    takes_subclasses = True

    def encode_structure(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        node["class"] = encoder.name(type(obj))
        encode_state(self._stored_state(obj), node, encoder)
        encoder.tie(node, obj, lambda: None)

    def _stored_state(self, obj: Any) -> Any:
        if obj.__getstate__.__func__ is not Optimizer.__getstate__:
            state = get_state(obj)
            if type(state) is dict and private.is_patched_step(state.get("step")):
                state = {name: value for name, value in state.items() if name != "step"}
        else:  # The stock one drops the attributes of subclasses, without which LBFGS cannot step.
            state = {
                name: value
                for name, value in vars(obj).items()
                if name not in private.OPTIMIZER_TRANSIENTS and (not private.is_hook_table(name) or value)
            }
        return state

    def encode_state_dict(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        super().encode_state_dict(obj, node, encoder)
        node["params"] = [encoder.encode_items(group["params"]) for group in obj.param_groups]

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        cls = decoder.importer.resolve_class(node["class"], Optimizer)
        optimizer = decoder.remember(node, cls.__new__(cls))
        decode_state(optimizer, node, decoder)
        private.reserve_hook_ids(vars(optimizer))
        _fill_defaults(optimizer)
        if decoder.device is not None:
            _return_counts_to_cpu(optimizer)
        return optimizer

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        if _wrong_class(live, node, matcher):
            return matcher.wrong_kind(live, node, path)
        saved = follow(node["state_dict"]) if has_field(node, "state_dict") else node
        if not (isinstance(saved, dict) and {"state", "param_groups"} <= saved.keys()):
            return match_state_dict(live, node, path, matcher)
        if isinstance(node, Tagged):
            matcher.pair(live, node, path)
        # Later, since the model may come after it.
        parameters = node["params"] if isinstance(node, Tagged) else None
        matcher.defer(match_optimizer, live, parameters, saved, path, matcher)
        return Keep(live)

    def live_part(self, live: Any, name: str) -> Any:
        if name == "params":
            return [group["params"] for group in live.param_groups]
        return self._stored_state(live) if name in ("attributes", "state") else super().live_part(live, name)

    def is_bookkeeping(self, live: Any, name: Hashable) -> bool:
        """Its `state_dict` says the same as the first two, and each group has its own of the defaults."""
        is_torchs_own = str(name).startswith("_") and type(live).__module__.startswith("torch.optim.")
        is_restated = name in ("state", "param_groups", "defaults", *private.OPTIMIZER_CACHES)
        return is_restated or is_torchs_own or private.is_hook_table(str(name))


def _return_counts_to_cpu(optimizer: Optimizer) -> None:
    """torch keeps them there unless a kernel reads them, since each step would have to wait for the device."""
    for group in getattr(optimizer, "param_groups", ()):
        if group.get("capturable") is False and not group.get("fused"):
            for state in (optimizer.state.get(parameter, {}) for parameter in group["params"]):
                if isinstance(count := state.get("step"), torch.Tensor) and not count.is_meta:
                    state["step"] = count.cpu()


def _fill_defaults(optimizer: Optimizer) -> None:
    """A newer torch may read keys that the saving one did not have."""
    parameters = inspect.signature(type(optimizer).__init__).parameters
    defaults = getattr(optimizer, "defaults", {})
    if type(optimizer).__module__.startswith("torch."):  # There, each keyword is a key of the groups.
        keywords = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
        defaults = keywords | defaults
    for group in getattr(optimizer, "param_groups", ()):
        # `__setstate__` adds "differentiable" to the defaults of optimizers that have no such setting.
        group.update(
            {key: value for key, value in defaults.items() if key not in group and key in parameters}
        )
