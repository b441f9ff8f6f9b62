"""Match an optimizer. Each parameter's state is filled in place, or into new tensors on the parameter's device."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from recordable.codecs.python.sharing import inner_optimizers
from recordable.codecs.python.stateful import fill_gaps
from recordable.codecs.torch.adapter import is_wrapper_like
from recordable.codecs.torch.memory import PLAIN_TYPES, is_ordinary
from recordable.codecs.torch.optimizer_load import load_optimizer
from recordable.codecs.torch.optimizer_order import Slot, pair_slots
from recordable.codecs.torch.values import constant, constant_name
from recordable.engine.codec import Matcher, shape_difference
from recordable.engine.plan import Build, LoadState, Stage, Turn, Update
from recordable.engine.registry import codec_for
from recordable.format.nodes import entries, has_field, is_plain, is_tensor, items_of
from recordable.format.records import Node, Tagged, follow
from recordable.format.tags import Kind
from recordable.paths import TreePath


def match_optimizer(
    live: Optimizer, node: Node, saved: dict[str, Node], path: TreePath, matcher: Matcher
) -> None:
    """`saved` is the `state_dict` of the node, in torch's form."""
    groups = _stored_groups(saved, matcher)
    ours, theirs = slots_of(live, node, saved, matcher)
    _refuse_replaced(live, [each.parameter for each in theirs], path, matcher)
    pairs = pair_slots(ours, theirs, matcher)
    if not _report_unpaired(live, groups, ours, theirs, pairs, path, matcher):
        return

    states, recast = matcher.entries(saved["state"]), set()
    for slot, stored in pairs.items():
        parameter, state_path = slot.parameter, (*path, "state", stored.key)
        if not match_parameter(parameter, stored.parameter, node, slot.path(path), matcher):
            problem = f"its parameter was {shape_difference(parameter, stored.parameter)}"
            matcher.mismatch(parameter, state_path, problem)
            continue
        is_known = stored.parameter is not None
        if not (is_known and stored.parameter.get("dtype") == constant_name(parameter.dtype)):
            recast.add(id(parameter))
        arguments = (
            parameter,
            live.state.get(parameter, {}),
            states.get(stored.key),
            state_path,
            matcher,
            is_known,
        )
        # A wrapper's `state_dict` may be that of the optimizer inside it, whose own tensors are to be filled.
        matcher.defer(
            _match_state, *arguments, stage=Stage.TENSOR_KEYS if inner_optimizers(live) else Stage.OPTIMIZERS
        )
    for number, (group, settings) in enumerate(zip(live.param_groups, groups, strict=False)):
        _match_tensor_settings(group, settings, (*path, "param_groups", number), matcher)
    fill_gaps({"param_groups": live.param_groups}, saved, path, matcher)
    loading = Build(saved), {(slot.group, slot.position): stored for slot, stored in pairs.items()}, recast
    matcher.add(LoadState(path, live, load_optimizer, loading))
    if any((slot.group, slot.position) != (stored.group, stored.position) for slot, stored in pairs.items()):
        # Once more, in case a wrapper's `load_state_dict` has handed it the state by position.
        matcher.add(LoadState(path, live, load_optimizer, loading, Turn.CORRECT))


def match_parameter(live: torch.Tensor, node: Any, holder: Any, path: TreePath, matcher: Matcher) -> bool:
    """Fill one that only the optimizer holds, such as a master weight. Return False if its shape does not fit."""
    if node is None:
        return True
    if (
        has_field(node, "shape")
        and not (is_lazy(live) or live.is_nested)
        and list(live.shape) != node["shape"]
    ):
        return False
    if node.kind is not Kind.MEMBER and matcher.is_left_to(holder, live, node):
        matcher.attempt(lambda: matcher.match(live, node, path, in_place=True))
        if matcher.scope.attributes and live.requires_grad != ("requires_grad" in node):
            matcher.add(Update(path, live, torch.Tensor.requires_grad_, ("requires_grad" in node,)))
    else:
        matcher.refer(live, node, path)
    return True


def slots_of(
    live: Optimizer, node: Node, saved: dict[str, Node], matcher: Matcher
) -> tuple[list[Slot], list[Slot]]:
    """Return the live ones and the stored ones."""
    ours = _live_slots(live)
    return ours, _with_named_weights(_stored_slots(node, _stored_groups(saved, matcher)), ours, matcher)


def _stored_groups(saved: dict[str, Node], matcher: Matcher) -> list[dict[str, Node]]:
    return [matcher.entries(group) for _, group in entries(saved["param_groups"])]


def _live_slots(live: Optimizer) -> list[Slot]:
    return [
        Slot(number, position, parameter, name)
        for number, group in enumerate(live.param_groups)
        for position, (parameter, name) in enumerate(
            zip(group["params"], _padded(group.get("param_names", ())), strict=False)
        )
    ]


def _stored_slots(node: Node, groups: list[dict[str, Node]]) -> list[Slot]:
    slots = []
    for number, group in enumerate(groups):
        nodes = map(follow, node["params"][number]) if has_field(node, "params") else ()
        listed = zip(
            items_of(group["params"]),
            _padded(nodes),
            _padded(items_of(group.get("param_names"))),
            strict=False,
        )
        slots += [
            Slot(number, position, each, name, key) for position, (key, each, name) in enumerate(listed)
        ]
    return slots


def _with_named_weights(stored: list[Slot], live: list[Slot], matcher: Matcher) -> list[Slot]:
    """A bare `state_dict` that is keyed by the model's names, as FSDP's is, says which weights it means."""
    if not any(isinstance(each.key, str) for each in stored):
        return stored
    held = {id(each.parameter) for each in live}

    def is_held(weight: Node) -> bool:
        return id(matcher.counterpart(weight)) in held

    # Another model, such as an average of this one, may have the same names.
    trained = [each for each in matcher.weights_by_name.values() if any(map(is_held, each.values()))]

    def weight_of(slot: Slot) -> Any:
        if slot.parameter is not None:
            return slot.parameter
        named = [each[slot.key] for each in trained if slot.key in each]
        meant = list(filter(is_held, named)) or named[:1]
        return meant[0] if len(meant) == 1 else None

    return [dataclasses.replace(slot, parameter=weight_of(slot)) for slot in stored]


def _padded(items: Iterable[Any]) -> Iterator[Any]:
    return itertools.chain(items, itertools.repeat(None))


def _refuse_replaced(live: Optimizer, nodes: list[Node], path: TreePath, matcher: Matcher) -> None:
    unpaired = (node for node in nodes if has_field(node, "tie") and matcher.counterpart(node) is None)
    if matcher.replaces_custom_save and any(unpaired):
        problem = "holds parameters of a record that `restore` would replace; give that a `load_state_dict`"
        matcher.mismatch(live, path, problem)


def _report_unpaired(
    live: Optimizer,
    groups: list[dict[str, Node]],
    ours: list[Slot],
    theirs: list[Slot],
    pairs: dict[Slot, Slot],
    path: TreePath,
    matcher: Matcher,
) -> bool:
    """A parameter with no counterpart starts afresh. Return False if nothing tells which one that is."""
    sizes, stored_sizes = (
        [len(each["params"]) for each in live.param_groups],
        [len(items_of(each["params"])) for each in groups],
    )
    if sizes != stored_sizes and not pairs:
        matcher.mismatch(
            live, path, f"stored with groups of {stored_sizes} parameters, but the target has {sizes}"
        )
        return False
    taken = set(pairs.values())
    dropped = [each for each in theirs if each not in taken]
    # Names that merely changed, as under a module's own migration, are no reason to refuse the checkpoint.
    is_renamed = sizes == stored_sizes and all(
        matcher.counterpart(each.parameter) is None for each in dropped
    )
    is_renamed &= matcher.scope.is_strict
    for slot in ours:
        if slot not in pairs:
            (matcher.different if is_renamed else matcher.missing)(slot.path(path))
        elif slot.group != pairs[slot].group and matcher.scope.is_strict:
            matcher.mismatch(live, slot.path(path)[:-2], "holds other parameters than the stored group did")
        elif slot.group != pairs[slot].group:  # It keeps its state, but has the settings of another group.
            matcher.different(slot.path(path))
    for slot in dropped:
        (matcher.different if is_renamed else matcher.unexpected)((*path, "state", slot.key))
    for number in range(len(sizes), len(stored_sizes)):
        matcher.unexpected((*path, "param_groups", number))
    for number in range(len(stored_sizes), len(sizes)):
        matcher.missing((*path, "param_groups", number))
    return True


def _match_tensor_settings(
    group: dict[str, Any], saved: dict[str, Node], path: TreePath, matcher: Matcher
) -> None:
    """Captured graphs rely on the address of a tensor `lr`."""
    for key, value in group.items():
        if not (isinstance(value, torch.Tensor) and is_tensor(setting := follow(saved.get(key)))):
            continue
        # Live groups may share one tensor where the stored groups had several.
        if matcher.first_source(("setting", id(value)), setting) is setting:
            matcher.match(value, setting, (*path, key), always=True)


def _match_state(
    parameter: torch.Tensor,
    current: Mapping[Any, Any],
    state: Node,
    path: TreePath,
    matcher: Matcher,
    is_known: bool,
) -> None:
    """What gets no target here is built anew, with the rest of the `state_dict`."""
    for key, child in entries(state):
        if not is_plain(key):
            continue
        node, target = follow(child), current.get(key)
        if is_tensor(node) and matcher.is_paired(node):
            continue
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
    return torch.empty(shape, dtype=dtype, device=parameter.device if shape or "device" in node else "cpu")


def _is_plain_or_sharded(tensor: torch.Tensor) -> bool:
    return (type(tensor) in PLAIN_TYPES and is_ordinary(tensor)) or codec_for(type(tensor)).is_sharded
