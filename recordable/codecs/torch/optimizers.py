"""Optimizers."""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Mapping
from typing import Any

from torch.optim import Optimizer

from recordable.codecs.python.beside import match_beside_state_dict
from recordable.codecs.python.sharing import inner_optimizers, keep_containers
from recordable.codecs.python.state import blank, decode_state, encode_state, get_state
from recordable.codecs.python.stateful import StatefulCodec, hand_over_state_dict, is_of_other_class
from recordable.codecs.torch import private
from recordable.codecs.torch.optimizer_counts import place_counts
from recordable.codecs.torch.optimizer_match import match_optimizer, match_parameter
from recordable.engine.builder import Fields
from recordable.engine.codec import Decoder, Encoder, Matcher
from recordable.engine.plan import Keep, Stage, Value
from recordable.engine.registry import codec
from recordable.format.nodes import PLAIN, entries, has_field, has_tag
from recordable.format.records import Node, Tagged, follow
from recordable.paths import TreePath


@codec
class OptimizerCodec(StatefulCodec):
    tag = "torch.optimizer"
    types: tuple[type, ...] = (Optimizer,)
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
        node["params"] = [encoder.encode_items(group["params"]) for group in _groups(obj)]

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        cls = decoder.importer.resolve_class(node["class"], Optimizer)
        optimizer = decoder.remember(node, blank(cls))
        decode_state(optimizer, node, decoder)
        private.reserve_hook_ids(vars(optimizer))
        _fill_defaults(optimizer)
        if decoder.device is not None:
            place_counts(optimizer)
        return optimizer

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        if is_of_other_class(live, node, matcher):
            return matcher.wrong_kind(live, node, path)
        saved = follow(node["state_dict"]) if has_field(node, "state_dict") else node
        is_torchs_form = (
            hasattr(live, "param_groups")
            and isinstance(saved, dict)
            and {"state", "param_groups"} <= saved.keys()
        )
        keep_containers(live, path, matcher)
        if has_field(node, "state_dict"):
            matcher.pair(live, node, path)
            _compare_defaults(live, node, path, matcher)
            # The attributes of torch's distributed optimizers describe this rank, so they stay.
            if not type(live).__module__.startswith("torch.distributed."):
                skipped = _left_to_load(live, is_torchs_form)
                match_beside_state_dict(live, node, path, matcher, skipped=skipped)
        # Later, since the model may come after it.
        if is_torchs_form:
            matcher.defer(match_optimizer, live, node, saved, path, matcher, stage=Stage.OPTIMIZERS)
        else:
            matcher.defer(_match_parameters, live, node, path, matcher, stage=Stage.OPTIMIZERS)
            hand_over_state_dict(live, node, path, matcher)
        return Keep(live)

    def live_part(self, live: Any, name: str) -> Any:
        if name == "params":
            return [group["params"] for group in _groups(live)]
        return self._stored_state(live) if name in ("attributes", "state") else super().live_part(live, name)

    def is_bookkeeping(self, live: Any, name: Hashable) -> bool:
        """Its `state_dict` says the same as its state and groups, and each group has its own of the defaults."""
        if name == "param_groups":
            return type(live).state_dict is Optimizer.state_dict
        is_torchs_own = str(name).startswith("_") and type(live).__module__.startswith("torch.optim.")
        is_restated = name in ("state", "defaults", *private.OPTIMIZER_CACHES)
        return is_restated or is_torchs_own or self.is_hook(str(name))

    def settings(self, live: Any) -> Mapping[Any, Any]:
        groups = [
            {key: each for key, each in group.items() if key not in ("params", "param_names")}
            for group in _groups(live)
        ]
        return {**super().settings(live), "param_groups": groups}

    def is_hook(self, name: str) -> bool:
        return private.is_hook_table(name) or name in private.OPTIMIZER_TRANSIENTS


def _groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    """A wrapper that never called `Optimizer.__init__` may have none."""
    return getattr(optimizer, "param_groups", [])


def _left_to_load(live: Optimizer, is_torchs_form: bool) -> set[str]:
    """The attributes that need no restoring beside `load_state_dict`. A wrapper may give its inner one's state."""
    names = {name for name in vars(live) if OptimizerCodec().is_bookkeeping(live, name)} | {"param_groups"}
    if not is_torchs_form:
        return names - {"state", "param_groups"}
    return names - {"state"} if inner_optimizers(live) else names


def _match_parameters(live: Optimizer, node: Node, path: TreePath, matcher: Matcher) -> None:
    """For an optimizer whose `state_dict` has a form of its own. That goes by position, and so must these."""
    stored = node["params"] if has_field(node, "params") else []
    for number, (group, nodes) in enumerate(zip(_groups(live), stored, strict=False)):
        for position, (parameter, each) in enumerate(zip(group["params"], nodes, strict=False)):
            if matcher.counterpart(each) is None:
                match_parameter(
                    parameter,
                    follow(each),
                    node,
                    (*path, "param_groups", number, "params", position),
                    matcher,
                )


def _compare_defaults(live: Optimizer, node: Tagged, path: TreePath, matcher: Matcher) -> None:
    saved = dict(entries(node.get("attributes", {}).get("defaults")))
    for key, value in getattr(live, "defaults", {}).items():
        stored = saved.get(key, value)
        if has_tag(stored, "tuple"):
            stored = tuple(stored["items"])
        if type(value) in (*PLAIN, tuple) and stored != value and not has_tag(stored, "gap"):
            for number in range(len(_groups(live))):
                matcher.changed_default((*path, "param_groups", number, key))


def _fill_defaults(optimizer: Optimizer) -> None:
    """A newer torch may read keys that the saving one did not have."""
    parameters = inspect.signature(type(optimizer).__init__).parameters
    defaults = getattr(optimizer, "defaults", {})
    if type(optimizer).__module__.startswith("torch."):  # There, each keyword is a key of the groups.
        keywords = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
        defaults = keywords | defaults
    for group in _groups(optimizer):
        # `__setstate__` adds "differentiable" to the defaults of optimizers that have no such setting.
        group.update(
            {key: value for key, value in defaults.items() if key not in group and key in parameters}
        )
