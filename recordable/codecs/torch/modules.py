"""Modules, rebuilt structurally: the class, `__new__`, then the state. No constructor runs."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from recordable.checkpoint.records import Node, Tagged
from recordable.codecs.python.state import encode_state, is_attributes, merged_slots, set_state
from recordable.codecs.python.stateful import StatefulCodec
from recordable.codecs.torch import private
from recordable.codecs.torch.restoring import restore_module
from recordable.codecs.torch.wrappers import Weights, unwrap
from recordable.engine.codec import Apply, Unstorable, codec
from recordable.engine.decoder import Decoder
from recordable.engine.encoder import Encoder
from recordable.engine.restorer import Restorer
from recordable.paths import TreePath

_BLANK = {name: value for name, value in vars(nn.Module()).items() if name.startswith("_")}
"""What every module starts with. Only what differs from it is stored."""


@codec
class ModuleCodec(StatefulCodec):
    tag = "torch.module"
    types: tuple[type, ...] = (nn.Module,)
    takes_subclasses = True
    is_stateful = True
    goes_first = True

    claims_weights = True
    """Whether the weights of its submodules go in its own files, under their `state_dict` names."""

    def unwrap(self, obj: Any) -> Any:
        return unwrap(obj)

    def stored_class(self, obj: Any) -> Any:
        return parametrize.type_before_parametrizations(obj) if _is_parametrized(obj) else type(obj)

    def encode(self, obj: Any, node: Tagged, encoder: Encoder) -> None:
        # Only the outermost module of a record needs a `state_dict`: it names all the weights.
        if id(obj) in encoder.submodules and node is not encoder.draft.root:
            with encoder.scope(allows_gaps=True, splits_records=False):
                self.encode_structure(obj, node, encoder)
            return
        outer, encoder.submodules = encoder.submodules, {id(each) for each in obj.modules()}
        try:
            super().encode(obj, node, encoder)
        finally:
            encoder.submodules = outer

    def module_state(self, obj: Any) -> Any:
        try:
            return merged_slots(obj, self.stored_class(obj).__getstate__(obj))
        except Exception as error:
            raise Unstorable(f"{type(obj).__name__} refuses to give its state ({error})") from error

    def encode_structure(self, obj: Any, node: Tagged, encoder: Encoder) -> None:
        state = self.module_state(obj)
        if type(obj).__module__.startswith(("torch.jit.", "torch.fx.")):
            raise Unstorable("it is made of generated code")
        node["class"] = encoder.name(self.stored_class(obj))
        if _is_parametrized(obj):
            node["parametrized"] = list(obj.parametrizations)
        if not (is_attributes(state) and private.MODULE_CHILDREN.keys() <= state.keys()):
            node["state"] = encoder.encode_here(state)
            return
        for name, field in private.MODULE_CHILDREN.items():
            if state[name]:
                with encoder.scope(splits_records=not self.claims_weights):
                    node[field] = encoder.encode_fields(state[name])
        attributes = {
            name: value
            for name, value in _without_disposable_hooks(state).items()
            if name not in private.MODULE_CHILDREN and not (name in _BLANK and _BLANK[name] == value)
        }
        encode_state(attributes, node, encoder)

    def encode_state_dict(self, obj: Any, node: Tagged, encoder: Encoder) -> None:
        weights = Weights(obj)
        node["state_dict"] = encoder.encode_dict(weights.values)
        if versions := {prefix: each for prefix, each in weights.versions.items() if each != {"version": 1}}:
            node["versions"] = encoder.encode_dict(versions)
        if self.claims_weights:
            for name, value in weights.values.items():
                encoder.claim(value, name)

    def new(self, node: Tagged, decoder: Decoder) -> Any:
        cls = decoder.importer.resolve_class(node["class"], nn.Module)
        return cls.__new__(cls)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        module = decoder.remember(node, self.new(node, decoder))
        # Its children may refer back to it, so it has to work as a module before it is complete.
        vars(module).update(state := vars(nn.Module()))
        if "state" in node:
            state = decoder.decode(node["state"])
        else:
            for name, field in private.MODULE_CHILDREN.items():
                state[name].update(decoder.decode_fields(node.get(field, {})))
            state.update(decoder.decode_fields(node.get("attributes", {})))
        set_state(module, state)
        private.reserve_hook_ids(vars(module))
        if "parametrized" in node:
            private.parametrize_again(module, node["parametrized"])
        return module

    def restore(self, live: Any, node: Node, path: TreePath, restorer: Restorer) -> Apply:
        return restore_module(live, node, path, restorer)


def _is_parametrized(module: Any) -> bool:
    return type(module).__module__ == parametrize.__name__ and "parametrizations" in private.children(module)


def _without_disposable_hooks(state: dict[str, Any]) -> dict[str, Any]:
    return state | {
        name: OrderedDict((key, hook) for key, hook in hooks.items() if not private.is_disposable_hook(hook))
        for name, hooks in state.items()
        if name in _BLANK and isinstance(hooks, dict) and any(map(private.is_disposable_hook, hooks.values()))
    }
