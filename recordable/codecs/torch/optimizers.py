"""Optimizers and schedulers."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from recordable.checkpoint.records import Node, Tagged, tag_of
from recordable.codecs.python.objects import ObjectCodec
from recordable.codecs.python.state import decode_state, encode_state, get_state
from recordable.codecs.python.stateful import StatefulCodec, compare_state, is_bare_state, restore_state_dict
from recordable.codecs.torch import private
from recordable.codecs.torch.tensors import is_tensor_node
from recordable.codecs.torch.values import constant, constant_name
from recordable.engine.codec import Apply, codec
from recordable.engine.decoder import Decoder
from recordable.engine.encoder import Encoder
from recordable.engine.restorer import Restorer, keep, shape_difference
from recordable.paths import TreePath


def _wrong_class(live: object, node: Node, restorer: Restorer) -> bool:
    if tag_of(node) is None or "state_dict" not in node:
        return not is_bare_state(node)
    name = node.get("class", node.get("type"))
    return name is not None and not restorer.source.importer.means(name, type(live))


@codec
class SchedulerCodec(ObjectCodec):
    tag = "torch.scheduler"
    types = (LRScheduler,)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        scheduler = super().decode(node, decoder)
        if isinstance(optimizer := getattr(scheduler, "optimizer", None), Optimizer):
            private.mark_as_scheduled(optimizer)
        return scheduler

    def restore(self, live: Any, node: Node, path: TreePath, restorer: Restorer) -> Apply:
        if _wrong_class(live, node, restorer):
            return restorer.wrong_kind(live, node, path)
        _check_phases(live, node, path, restorer)
        return restore_state_dict(live, node, path, restorer)


def _check_phases(live: Any, node: Tagged, path: TreePath, restorer: Restorer) -> None:
    """A scheduler that is made of others hands them their states by position, without looking."""
    for name, child in restorer.records.children(node):
        phases = vars(live).get(name)
        if not (isinstance(phases, list | tuple) and any(isinstance(each, LRScheduler) for each in phases)):
            continue
        saved = [restorer.records.follow(each) for _, each in restorer.records.children(child)]
        if len(saved) != len(phases):
            restorer.mismatch(
                live, path, f"stored with {len(saved)} schedulers, but the target has {len(phases)}"
            )
            continue
        for index, (phase, each) in enumerate(zip(phases, saved, strict=True)):
            if isinstance(phase, LRScheduler) and _wrong_class(phase, each, restorer):
                restorer.wrong_kind(phase, each, (*path, name, index))
            elif isinstance(phase, LRScheduler):
                _check_phases(phase, each, (*path, name, index), restorer)


@codec
class OptimizerCodec(StatefulCodec):
    tag = "torch.optimizer"
    types = (Optimizer,)
    takes_subclasses = True
    is_stateful = True
    unread_fields = ("state_dict", "params")

    def encode_structure(self, obj: Any, node: Tagged, encoder: Encoder) -> None:
        node["class"] = encoder.name(type(obj))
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
        encode_state(state, node, encoder)
        encoder.tie(node, obj, lambda: None)

    def encode_state_dict(self, obj: Any, node: Tagged, encoder: Encoder) -> None:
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

    def restore(self, live: Any, node: Node, path: TreePath, restorer: Restorer) -> Apply:
        if _wrong_class(live, node, restorer):
            return restorer.wrong_kind(live, node, path)
        records, is_bare = restorer.records, is_bare_state(node)
        saved = node if is_bare else records.follow(node["state_dict"])
        if tag_of(saved) is not None or not {"state", "param_groups"} <= saved.keys():
            return restore_state_dict(live, node, path, restorer)
        if is_bare:  # It says nothing of the parameters but their number.
            groups = [dict(records.children(group)) for _, group in records.children(saved["param_groups"])]
            parameters: Node = [[{} for _ in records.children(group["params"])] for group in groups]
        else:
            restorer.pair(live, node)
            parameters = node["params"]
        plan = _OptimizerPlan(live, parameters, saved, path, restorer)
        restorer.after_pairing(plan.check)  # The model may come later.
        return keep(live)


class _OptimizerPlan:
    """Each parameter's state is filled in place, or into new tensors on the parameter's device."""

    def __init__(
        self, live: Optimizer, parameters: Node, saved: Tagged, path: TreePath, restorer: Restorer
    ) -> None:
        self._live, self._saved, self._path, self._restorer = live, saved, path, restorer
        self._parameters = parameters
        self._orders: list[list[int]] = []
        """For each live parameter of each group, its position in the stored group."""
        self._recast: set[int] = set()
        """Ids of the parameters that have another dtype now, which their state has to follow."""

    def check(self) -> None:
        restorer, records = self._restorer, self._restorer.records
        stored = [[records.follow(each) for each in group] for group in self._parameters]
        sizes = [len(group["params"]) for group in self._live.param_groups]
        if sizes != list(map(len, stored)):
            problem = f"stored with groups of {list(map(len, stored))} parameters, but the target has {sizes}"
            restorer.mismatch(self._live, self._path, problem)
            return
        states = dict(records.children(self._saved["state"]))
        for number, node in records.children(self._saved["param_groups"]):
            group, saved = self._live.param_groups[number], dict(records.children(node))
            path = (*self._path, "param_groups", number)
            keys = [key for _, key in records.children(saved["params"])]
            names = [name for _, name in records.children(saved.get("param_names"))]
            self._orders.append(self._order(group, stored[number], names, path))
            for parameter, at in zip(group["params"], self._orders[-1], strict=True):
                place = (*self._path, "state", keys[at])
                self._plan_parameter(parameter, stored[number][at], states.get(keys[at], {}), place)
            for key, value in group.items():  # Captured graphs rely on the address of a tensor `lr`.
                if isinstance(value, torch.Tensor) and is_tensor_node(records.follow(saved.get(key))):
                    self._plan_setting(value, records.follow(saved[key]), (*path, key))
        for _ in compare_state({"param_groups": self._live.param_groups}, self._saved, self._path, restorer):
            pass  # Only its filling of gaps is wanted: groups may differ in their keys.
        state = restorer.later(self._saved)
        restorer.in_place(self._live, lambda: self._load(dict(state())))

    def _plan_setting(self, live: torch.Tensor, node: Tagged, path: TreePath) -> None:
        if self._restorer.fills.source_of(live, node) is node:  # Groups that share one may have diverged.
            self._restorer.plan_whole(live, node, path)

    def _order(
        self, group: dict[str, Any], nodes: list[Tagged], names: list[str], path: TreePath
    ) -> list[int]:
        """By the names in the model where that is restored too, then by `param_names`, then by position."""
        parameters = group["params"]
        paired = {at: each for at, node in enumerate(nodes) if (each := self._counterpart(node)) is not None}
        found = {id(parameter): at for at, parameter in paired.items()}
        if len(found) != len(paired) or not found.keys() <= set(map(id, parameters)):
            self._restorer.mismatch(
                self._live, path, "holds other parameters of the model than the stored group did"
            )
            return list(range(len(nodes)))
        free = {name: at for at, name in enumerate(names) if at not in paired}
        for parameter, name in zip(parameters, group.get("param_names", ()), strict=False):
            if id(parameter) not in found and name in free:
                found[id(parameter)] = free.pop(name)
        rest = iter(sorted({*range(len(nodes))} - {*found.values()}))
        return [found[id(each)] if id(each) in found else next(rest) for each in parameters]

    def _counterpart(self, node: Tagged) -> Any:
        bound = self._restorer.bound
        if "tie" in node and id(node) not in bound.built and self._restorer.replaced_records:
            problem = (
                "holds parameters of a record that `restore` would replace; give that a `load_state_dict`"
            )
            self._restorer.mismatch(self._live, self._path, problem)
        if (
            "of" in node
            and id(node) not in bound.built
            and id(bound.records.follow(node["of"])) in bound.built
        ):
            return bound.decode(node)
        return bound.built.get(id(node))

    def _plan_parameter(self, parameter: torch.Tensor, node: Tagged, state: Node, path: TreePath) -> None:
        restorer = self._restorer
        if (
            "shape" in node
            and not torch.nn.parameter.is_lazy(parameter)
            and list(parameter.shape) != node["shape"]
        ):
            restorer.mismatch(parameter, path, f"its parameter was {shape_difference(parameter, node)}")
            return
        restorer.pair(parameter, node)
        if node.get("dtype") != constant_name(parameter.dtype):
            self._recast.add(id(parameter))
        for key, child in restorer.records.children(state):
            child = restorer.records.follow(child)
            if is_tensor_node(child) and child.get("layout") is None and "shape" in child:
                if not node and not _could_belong(child["shape"], parameter):
                    restorer.wrong_shape(parameter, child, (*path, key))
                target = _target(parameter, self._live.state.get(parameter, {}).get(key), child)
                restorer.plan_whole(target, child, (*path, key))

    def _load(self, state: dict[str, Any]) -> None:
        live = self._live
        before = [dict(group) for group in live.param_groups]
        state["param_groups"] = [
            group
            | {key: [group[key][at] for at in order] for key in ("params", "param_names") if key in group}
            for group, order in zip(state["param_groups"], self._orders, strict=True)
        ]
        live.load_state_dict(state)
        for group, old, stored in zip(live.param_groups, before, state["param_groups"], strict=True):
            group.update({key: value for key, value in old.items() if key not in group})
            group.update({key: value for key, value in stored.items() if isinstance(value, torch.Tensor)})
            for parameter, key in zip(group["params"], stored["params"], strict=True):
                if parameter in live.state and id(parameter) not in self._recast:
                    live.state[parameter] = _uncast(live.state[parameter], state["state"].get(key))


def _could_belong(shape: list[int], parameter: torch.Tensor) -> bool:
    """State of the parameter's rank has its sizes, or 1 where it is factored. Of other state nothing is known."""
    if torch.nn.parameter.is_lazy(parameter) or len(shape) != parameter.ndim:
        return True
    return all(size in (1, own) for size, own in zip(shape, parameter.shape, strict=True))


def _target(parameter: torch.Tensor, current: object, node: Tagged) -> torch.Tensor:
    dtype, shape = constant(node["dtype"]), tuple(node["shape"])
    if isinstance(current, torch.Tensor) and current.dtype == dtype and current.shape == shape:
        return current
    if shape and not torch.nn.parameter.is_lazy(parameter) and parameter.shape == shape:
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    return torch.empty(shape, dtype=dtype, device=parameter.device if shape else "cpu")


def _uncast(now: Any, stored: Any) -> Any:
    """`load_state_dict` casts state to the parameter's dtype, and garbles strings."""
    if isinstance(stored, torch.Tensor) and isinstance(now, torch.Tensor):
        return now if now.dtype == stored.dtype else stored.to(now.device)
    if isinstance(stored, dict) and isinstance(now, dict):
        return {key: _uncast(value, stored.get(key)) for key, value in now.items()}
    if type(stored) in (list, tuple) and type(now) is type(stored) and len(now) == len(stored):
        return type(now)(map(_uncast, now, stored))
    return stored if isinstance(stored, str) and isinstance(now, str) else now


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
        defaults = {
            name: each.default for name, each in parameters.items() if each.default is not each.empty
        } | defaults
    for group in getattr(optimizer, "param_groups", ()):
        # `__setstate__` adds "differentiable" to the defaults of optimizers that have no such setting.
        group.update(
            {key: value for key, value in defaults.items() if key not in group and key in parameters}
        )
