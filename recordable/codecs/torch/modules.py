"""Modules, rebuilt structurally: the class, `__new__`, then the state. No constructor runs."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from recordable.codecs.python.objects import ObjectCodec
from recordable.codecs.python.state import blank, encode_state, is_attributes, merged_slots, set_state
from recordable.codecs.python.stateful import ShellCodec, StatefulCodec
from recordable.codecs.torch import private
from recordable.codecs.torch.module_match import match_module
from recordable.codecs.torch.wrappers import PLAIN_VERSION, Weights, refuse_older_fsdp, unwrap
from recordable.engine.builder import Fields
from recordable.engine.codec import ABSENT, Decoder, Encoder, Matcher, Unstorable
from recordable.engine.plan import Value
from recordable.engine.registry import codec, codec_for
from recordable.errors import raise_if_out_of_memory
from recordable.format.nodes import has_tag
from recordable.format.records import Node, Tagged, follow
from recordable.format.strict_json import is_plain_key
from recordable.paths import TreePath

_BLANK = {name: value for name, value in vars(nn.Module()).items() if name.startswith("_")}
"""What every module starts with. Only what differs from it is stored."""


@codec
class ModuleShellCodec(ShellCodec):
    """The provided module takes the stored tensors themselves, which an optimizer may refer to."""

    tag = "torch.shell"

    def load_state(self, obj: Any, node: Tagged, decoder: Decoder) -> None:
        values = decoder.decode(node["state_dict"])
        state = Weights(obj).as_state_dict(values, decoder.decode(node.get("versions", {})))
        obj.load_state_dict(state, assign=True)


@codec
class ModuleCodec(StatefulCodec):
    tag = "torch.module"
    types: tuple[type, ...] = (nn.Module,)
    takes_subclasses = True
    checks_ties = True
    goes_first = True
    shell_tag = ModuleShellCodec.tag

    claims_weights = True
    """Whether the weights of its submodules go in its own files, under their `state_dict` names."""

    def unwrap(self, obj: Any) -> Any:
        return unwrap(obj)

    def stored_class(self, obj: Any) -> Any:
        return private.stored_class(obj)

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        # Only the outermost module of a record needs a `state_dict`: it names all the weights.
        if id(obj) in encoder.submodules and not encoder.is_root(node):
            try:
                with encoder.undone_on_failure(), encoder.scope(allows_gaps=True, splits_records=False):
                    return self.encode_structure(obj, node, encoder)
            except Unstorable as failure:  # As a shell it needs a `state_dict` after all.
                if failure.is_essential:
                    raise
        refuse_older_fsdp(obj)
        outer, encoder.submodules = encoder.submodules, set()
        for each in obj.modules():
            encoder.submodules.add(id(each))
            if private.class_before_sharding(type(each)) is not type(each):
                each.reshard()  # After a forward pass it may hold gathered copies of its parameters.
        try:
            super().encode(obj, node, encoder)
        finally:
            encoder.submodules = outer

    def module_state(self, obj: Any) -> Any:
        try:
            return merged_slots(obj, self.stored_class(obj).__getstate__(obj))
        except Exception as error:
            raise_if_out_of_memory(error)
            raise Unstorable(f"{type(obj).__name__} refuses to give its state ({error})") from error

    def encode_structure(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        state = self.module_state(obj)
        if type(obj).__module__.startswith(("torch.jit.", "torch.fx.")):
            raise Unstorable("it is made of generated code")
        node["class"] = encoder.name(self.stored_class(obj))
        if private.is_parametrized(obj):
            node["parametrized"] = list(obj.parametrizations)
        if not _has_usual_form(state):
            node["state"] = encoder.encode_here(state)
            return
        if isinstance(obj, nn.ModuleDict):
            node["is_mapping"] = True
        for name, field in private.MODULE_CHILDREN.items():
            if state[name]:
                with encoder.scope(splits_records=not self.claims_weights):
                    node[field] = encoder.encode_fields(state[name])
        attributes = {
            name: value
            for name, value in private.without_disposables(state).items()
            if name not in private.MODULE_CHILDREN and not (name in _BLANK and _BLANK[name] == value)
        }
        encode_state(attributes, node, encoder)

    def encode_state_dict(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        weights = Weights(obj)
        node["state_dict"] = encoder.encode_dict(weights.values)
        if versions := {prefix: each for prefix, each in weights.versions.items() if each != PLAIN_VERSION}:
            node["versions"] = encoder.encode_dict(versions)
        if self.claims_weights:
            for name, value in weights.values.items():
                encoder.claim(value, name)

    def new(self, node: Tagged, decoder: Decoder) -> Any:
        cls = decoder.importer.resolve_class(node["class"], nn.Module)
        return blank(cls)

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
        for child in node.get("parameters", {}).values():
            if has_tag(follow(child), "registered"):  # Release 1.0 did not note that one is a parameter.
                private.mark_as_parameter(decoder.decode(child))
        private.reserve_hook_ids(vars(module))
        if "parametrized" in node:
            private.parametrize_again(module, node["parametrized"])
        if isinstance(writer := codec_for(type(module)), ModuleCodec):
            writer.finish_loading(module, node)
        return module

    def finish_loading(self, module: Any, node: Tagged) -> None:
        """A subclass completes a module here, or raises for a state that its classes must not be given."""

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        return match_module(live, node, path, matcher)

    def live_part(self, live: Any, name: str) -> Any:
        if name in ("state_dict", "items"):
            return Weights(live).values
        if name == "state":
            return self.module_state(live)
        if name in private.MODULE_CHILDREN.values():
            members = {
                "parameters": private.parameters,
                "buffers": private.buffers,
                "modules": private.children,
            }
            return members[name](live)
        if name != "attributes":
            return ABSENT
        try:
            state = self.module_state(live)
        except Unstorable:
            state = None
        state = private.without_disposables(state if _has_usual_form(state) else vars(live))
        return {key: value for key, value in state.items() if key not in private.MODULE_CHILDREN}

    def is_bookkeeping(self, live: Any, name: Hashable) -> bool:
        is_of_bare_state = name == private.STATE_DICT_VERSIONS
        return is_of_bare_state or private.is_hook_table(str(name)) or private.is_mark(str(name))

    def settings(self, live: Any) -> Mapping[Any, Any]:
        own = {name: value for name, value in super().settings(live).items() if name not in _BLANK}
        return own | private.children(live)

    def is_hook(self, name: str) -> bool:
        return private.is_hook_table(name)

    def steps(self, key: Hashable) -> TreePath:
        return tuple(key.split(".")) if isinstance(key, str) else (key,)


@codec
class HandleCodec(ObjectCodec):
    """A handle's empty tables are not stored with its module, so those of a loaded one are gone."""

    tag = "torch.handle"
    types = (RemovableHandle,)

    def stored_state(self, obj: Any, state: Any) -> Any:
        return private.without_dead_tables(state)

    def is_bookkeeping(self, live: Any, name: Hashable) -> bool:
        return True

    def is_hook(self, name: str) -> bool:
        return True


def _has_usual_form(state: Any) -> bool:
    return is_attributes(state) and all(
        name in state and all(map(is_plain_key, state[name])) for name in private.MODULE_CHILDREN
    )
