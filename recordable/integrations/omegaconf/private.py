"""All that is used of OmegaConf's private API. The public one resolves what it reads, and guards what it writes.

A config is a tree of *nodes*. The *raw* value of one is the node itself if it has entries, and otherwise what it
holds: a number, say, or the text of an interpolation.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from omegaconf import AnyNode, DictConfig, ListConfig, Node, OmegaConf
from omegaconf._utils import _resolve_optional
from omegaconf.errors import OmegaConfBaseException
from omegaconf.omegaconf import _node_wrap

_ATTRIBUTES = ("_metadata", "_parent", "_flags_cache", "_content")
_NO_TYPE = (Any, None, dict, list)

# Reading.


def is_config(value: object) -> bool:
    return isinstance(value, DictConfig | ListConfig)


def raw(node: Any) -> Any:
    value = node._value()
    if is_config(node):
        return node if isinstance(value, dict | list) else value
    return raw(value) if isinstance(value, Node) else value  # A union has a node inside.


def children(node: Any) -> dict[Any, Any]:
    """The nodes in a config, by their keys or positions."""
    content = node._value() if is_config(node) else None
    if isinstance(content, list):
        return dict(enumerate(content))
    return dict(content) if isinstance(content, dict) else {}


def child(node: Any, key: Any) -> Any:
    """Return the node at a key or position, or None."""
    content = node._value() if is_config(node) else None
    if isinstance(content, list):
        return content[key] if key in range(len(content)) else None
    return content.get(key) if isinstance(content, dict) else None


def parent_of(node: Any) -> Any:
    """A copy of a part of a config keeps its parent, although that does not hold it."""
    return node._get_parent_container()


def key_of(node: Any) -> Any:
    return node._key()


def flags_of(node: Any, *, inherited: bool = False) -> dict[str, bool]:
    inherits = inherited and parent_of(node) is not None and not node._is_flags_root()
    own = {name: value for name, value in node._metadata.flags.items() if value is not None}
    return (flags_of(parent_of(node), inherited=True) if inherits else {}) | own


def types_of(node: Any) -> dict[str, Any]:
    """The annotations that a structured config has given it."""
    metadata = node._metadata
    types = {} if metadata.ref_type is Any else {"type": metadata.type_hint}
    if raw(node) is node:
        names = ["object_type", "element_type"] + ["key_type"] * isinstance(node, DictConfig)
        types |= {name: hint for name in names if (hint := getattr(metadata, name)) not in _NO_TYPE}
    return types


def has_fixed_keys(config: Any) -> bool:
    """Whether OmegaConf itself would refuse to delete one."""
    if not isinstance(config, DictConfig):
        return False
    return bool(
        OmegaConf.is_struct(config) or (config._is_typed() and config._get_node_flag("struct") is not False)
    )


def extra_attributes(config: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(config).items() if name not in _ATTRIBUTES}


def is_given_the_config(resolver: str) -> bool:
    """Whether a registered resolver asks for `_root_`, `_parent_` or `_node_`, and so can read any key."""
    wrapper = OmegaConf._get_resolver(resolver)
    wishes = inspect.getclosurevars(wrapper).nonlocals if wrapper else {}
    return any(wishes.get(name) for name in ("pass_root", "pass_parent", "pass_node"))


# Writing, whatever the flags say.


def blank(cls: Any) -> Any:
    config = cls.__new__(cls)
    if issubclass(cls, DictConfig):
        DictConfig.__init__(config, {})
    else:
        ListConfig.__init__(config, [])
    return config


def fill(config: Any, value: Any) -> Any:
    """Give an empty config a plain dict or list, or what stands in for one: None, "???" or an interpolation."""
    if value is None or isinstance(value, str):
        config._set_value(value)
    else:
        set_entries(config, value if isinstance(value, dict) else dict(enumerate(value)))
    return config


def set_entries(config: Any, entries: Mapping[Any, Any]) -> None:
    """Make these its raw values. Each keeps the type of the value before it, if that fits."""
    old = children(config)
    nodes = {key: _node_for(value, old.get(key)) for key, value in entries.items()}
    vars(config)["_content"] = nodes if isinstance(config, DictConfig) else list(nodes.values())
    for key, node in nodes.items():
        set_parent(node, config, key)


def _node_for(value: Any, old: Any) -> Any:
    if old is not None and raw(old) is value:
        return old
    if is_config(value):
        return copy.deepcopy(value)
    if type(value) in (dict, list, tuple):
        return fill(blank(DictConfig if type(value) is dict else ListConfig), value)
    return _leaf(value, Any if old is None else old._metadata.type_hint)


def _leaf(value: Any, hint: Any) -> Any:
    """No value is converted: if the type would not take it as it is, it goes without one."""
    is_optional, kind = _resolve_optional(hint)
    if kind is not Any:
        with suppress(OmegaConfBaseException):
            typed = _node_wrap(parent=None, is_optional=is_optional, value=value, key=None, ref_type=kind)
            if type(raw(typed)) is type(value):
                return typed
    node = AnyNode()
    node._val = value
    return node


def set_parent(node: Any, parent: Any, key: Any) -> None:
    node._set_parent(parent)
    node._set_key(key)


def put(parent: Any, key: Any, node: Any) -> None:
    if isinstance(content := parent._value(), list):
        content += [AnyNode("???", index, parent) for index in range(len(content), key + 1)]
    content[key] = node
    set_parent(node, parent, key)


def set_flag(node: Any, name: str, value: bool) -> None:
    node._set_flag(name, value)


def set_type(node: Any, name: str, hint: Any) -> None:
    """The inverse of `types_of`. A value's type is the class of its node, so that one is replaced."""
    if name != "type":
        if is_config(node):
            setattr(node._metadata, name, hint)
    elif is_config(node):
        node._metadata.optional, node._metadata.ref_type = _resolve_optional(hint)
    elif node._metadata.type_hint != hint:
        put(parent_of(node), key_of(node), _leaf(raw(node), hint))


def forget_dependent_results(config: Any) -> None:
    """A cached resolver knows its arguments only by their text, so it cannot tell when `${rate}` has changed."""
    for results in OmegaConf.get_cache(config._get_root()).values():
        for arguments in [each for each in results if "${" in str(each)]:
            del results[arguments]
