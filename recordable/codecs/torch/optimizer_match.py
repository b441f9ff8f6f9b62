"""Match an optimizer. Each parameter's state is filled in place, or into new tensors on the parameter's device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from recordable.codecs.python.stateful import fill_gaps
from recordable.codecs.torch.adapter import is_wrapper_like
from recordable.codecs.torch.memory import PLAIN_TYPES, is_ordinary
from recordable.codecs.torch.values import constant, constant_name
from recordable.engine.codec import Matcher, shape_difference
from recordable.engine.plan import Build, LoadState
from recordable.engine.registry import codec_for
from recordable.format.records import Node, Tagged, entries, follow, has_field, is_plain, is_tensor
from recordable.paths import TreePath


def match_optimizer(
    live: Optimizer,
    parameters: list[list[Node]] | None,
    saved: dict[str, Node],
    path: TreePath,
    matcher: Matcher,
) -> None:
    """`parameters` are the nodes of each group's. A bare `state_dict` says nothing of them but their number."""
    groups = [matcher.entries(group) for _, group in entries(saved["param_groups"])]
    if parameters is None:
        parameters = [[None] * len(entries(group["params"])) for group in groups]
    sizes, stored_sizes = [len(group["params"]) for group in live.param_groups], list(map(len, parameters))
    if sizes != stored_sizes:
        problem = f"stored with groups of {stored_sizes} parameters, but the target has {sizes}"
        matcher.mismatch(live, path, problem)
        return

    states, orders, recast = matcher.entries(saved["state"]), [], set()
    for number, (group, stored, listed) in enumerate(zip(live.param_groups, groups, parameters, strict=True)):
        place, nodes = (*path, "param_groups", number), list(map(follow, listed))
        keys, names = _items(stored.get("params")), _items(stored.get("param_names"))
        _refuse_replaced(live, nodes, path, matcher)
        orders.append(_order(group, nodes, names, place, matcher))
        for position, (parameter, at) in enumerate(zip(group["params"], orders[-1], strict=True)):
            node, state_path = nodes[at], (*path, "state", keys[at])
            has_shape = not (is_lazy(parameter) or parameter.is_nested)
            if has_shape and has_field(node, "shape") and list(parameter.shape) != node["shape"]:
                problem = f"its parameter was {shape_difference(parameter, node)}"
                matcher.mismatch(parameter, state_path, problem)
                continue
            if node is not None:
                matcher.refer(parameter, node, (*place, "params", position))
            if not (isinstance(node, Tagged) and node.get("dtype") == constant_name(parameter.dtype)):
                recast.add(id(parameter))
            current = live.state.get(parameter, {})
            state = states.get(keys[at])
            _match_state(parameter, current, state, state_path, matcher, is_known=node is not None)
        for key, value in group.items():  # Captured graphs rely on the address of a tensor `lr`.
            if not (isinstance(value, torch.Tensor) and is_tensor(setting := follow(stored.get(key)))):
                continue
            # Groups that share one may have diverged.
            if matcher.first_source(("setting", id(value)), setting) is setting:
                matcher.match(value, setting, (*place, key), always=True)
    fill_gaps({"param_groups": live.param_groups}, saved, path, matcher)
    matcher.add(LoadState(path, live, _load, (Build(saved), orders, recast)))


def _items(node: Node) -> list[Any]:
    return [each for _, each in entries(node)]


def _refuse_replaced(live: Optimizer, nodes: list[Node], path: TreePath, matcher: Matcher) -> None:
    unpaired = (node for node in nodes if has_field(node, "tie") and matcher.counterpart(node) is None)
    if matcher.replaces_custom_save and any(unpaired):
        problem = "holds parameters of a record that `restore` would replace; give that a `load_state_dict`"
        matcher.mismatch(live, path, problem)


def _order(
    group: dict[str, Any], nodes: list[Node], names: list[Any], path: TreePath, matcher: Matcher
) -> list[int]:
    """Return each live parameter's position in the stored group.

    That goes by the names in the model where that is restored too, then by `param_names`, then by position.
    """
    parameters = group["params"]
    paired = {at: each for at, node in enumerate(nodes) if (each := matcher.counterpart(node)) is not None}
    found = {id(parameter): at for at, parameter in paired.items()}
    if len(found) != len(paired) or not found.keys() <= set(map(id, parameters)):
        matcher.mismatch(None, path, "holds other parameters of the model than the stored group did")
        return list(range(len(nodes)))
    free = {name: at for at, name in enumerate(names) if at not in paired}
    for parameter, name in zip(parameters, group.get("param_names", ()), strict=False):
        if id(parameter) not in found and name in free:
            found[id(parameter)] = free.pop(name)
    rest = iter(sorted({*range(len(nodes))} - {*found.values()}))
    return [found[id(each)] if id(each) in found else next(rest) for each in parameters]


def _match_state(
    parameter: torch.Tensor,
    current: Mapping[Any, Any],
    state: Node,
    path: TreePath,
    matcher: Matcher,
    *,
    is_known: bool,
) -> None:
    """What gets no target here is built anew, with the rest of the `state_dict`."""
    for key, child in entries(state):
        if not is_plain(key):
            continue
        node, target = follow(child), current.get(key)
        if is_tensor(node) and "shape" in node and "layout" not in node:
            if not is_known and not _could_belong(node["shape"], parameter):
                matcher.mismatch(parameter, (*path, key), shape_difference(parameter, node))
            target = _target(parameter, target, node, matcher)
        elif not is_wrapper_like(target, node, matcher):
            continue
        if target is not None:
            matcher.match(target, node, (*path, key), always=True)


def _could_belong(shape: list[int], parameter: torch.Tensor) -> bool:
    """State with as many dimensions as the parameter has its sizes, or 1 where it is factored."""
    if is_lazy(parameter) or len(shape) != parameter.ndim:
        return True
    return all(size in (1, own) for size, own in zip(shape, parameter.shape, strict=True))


def _target(parameter: torch.Tensor, current: object, node: Tagged, matcher: Matcher) -> torch.Tensor | None:
    dtype, shape = constant(node["dtype"]), tuple(node["shape"])
    if isinstance(current, torch.Tensor) and current.dtype == dtype and current.shape == shape:
        if matcher.means(node["class"], type(current)) if "class" in node else _is_plain_or_sharded(current):
            return current
        matcher.supply(current)
    if "class" in node or node.tag == "torch.quantized":
        return None
    if shape and _is_plain_or_sharded(parameter) and parameter.shape == shape:
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    return torch.empty(shape, dtype=dtype, device=parameter.device if shape else "cpu")


def _is_plain_or_sharded(tensor: torch.Tensor) -> bool:
    return (type(tensor) in PLAIN_TYPES and is_ordinary(tensor)) or codec_for(type(tensor)).is_sharded


def _load(live: Optimizer, saved: dict[str, Any], orders: list[list[int]], recast: set[int]) -> None:
    """`recast` has the ids of the parameters that have another dtype now, which their state has to follow."""
    before = [dict(group) for group in live.param_groups]
    groups = [
        group | {key: [group[key][at] for at in order] for key in ("params", "param_names") if key in group}
        for group, order in zip(saved["param_groups"], orders, strict=True)
    ]
    live.load_state_dict(saved | {"param_groups": groups})
    for group, old, stored in zip(live.param_groups, before, groups, strict=True):
        group.update({key: value for key, value in old.items() if key not in group})
        group.update({key: value for key, value in stored.items() if isinstance(value, torch.Tensor)})
        for parameter, key in zip(group["params"], stored["params"], strict=True):
            if parameter in live.state and id(parameter) not in recast:
                live.state[parameter] = _uncast(live.state[parameter], saved["state"].get(key))


def _uncast(now: Any, stored: Any) -> Any:
    """`load_state_dict` casts state to the parameter's dtype, and garbles strings."""
    if isinstance(stored, torch.Tensor) and isinstance(now, torch.Tensor):
        return now if now.dtype == stored.dtype else stored.to(now.device)
    if isinstance(stored, dict) and isinstance(now, dict):
        return {key: _uncast(value, stored.get(key)) for key, value in now.items()}
    if type(stored) in (list, tuple) and type(now) is type(stored) and len(now) == len(stored):
        return type(now)(map(_uncast, now, stored))
    return stored if isinstance(stored, str) and isinstance(now, str) else now
