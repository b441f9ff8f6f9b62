"""The types of a structured config, as a list of `[keys, name, hint]`.

Hints have a form of their own here, in which `Path` needs no trust, and a class needs no name that can be imported.
"""

from __future__ import annotations

import types
import typing
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from recordable.engine.codec import Encoder, Matcher
from recordable.format import nodes, records
from recordable.integrations.omegaconf import private
from recordable.integrations.omegaconf.tree import node_at, walk
from recordable.paths import TreePath

_NAMED: dict[str, Any] = {
    **{each.__name__: each for each in (bool, int, float, str, bytes, Path, dict, list, tuple)},
    **{name: getattr(typing, name) for name in ("Any", "Union", "Dict", "List", "Tuple")},
    "None": types.NoneType,
    "...": ...,
}
_GENERICS = {dict: "Dict", list: "List", tuple: "Tuple", typing.Union: "Union", types.UnionType: "Union"}


def encode_types(config: Any, encoder: Encoder, among: Container[int] | None = None) -> list[Any]:
    return [
        [encoder.encode_items(keys), name, _encode_hint(hint, encoder)]
        for keys, node in walk(config)
        if among is None or id(node) in among
        for name, hint in private.types_of(node).items()
    ]


def _encode_hint(hint: Any, encoder: Encoder) -> Any:
    if name := next((name for name, each in _NAMED.items() if each is hint), None):
        return name
    if generic := _GENERICS.get(typing.get_origin(hint)):
        return [generic, *(_encode_hint(each, encoder) for each in typing.get_args(hint))]
    if isinstance(hint, type):
        return {"$": "global", "class": encoder.name(hint)}
    return encoder.encode_here(hint)


def _decode_hint(stored: Any) -> Any:
    if isinstance(stored, list):
        return _NAMED[stored[0]][tuple(map(_decode_hint, stored[1:]))]
    return _NAMED[stored] if isinstance(stored, str) else stored


def decode_types(stored: list[Any]) -> list[tuple[TreePath, str, Any]]:
    """The inverse of `encode_types`, once the decoder has built the classes in its result."""
    return [(tuple(keys), name, _decode_hint(hint)) for keys, name, hint in stored]


def set_types(config: Any, hints: list[tuple[TreePath, str, Any]]) -> None:
    for keys, name, hint in hints:
        if (node := node_at(config, keys)) is not None:
            private.set_type(node, name, hint)


def lend_classes(live: Any, stored: records.Node, matcher: Matcher) -> None:
    """Let the classes in a live config's types stand for the stored names, so that those are not imported."""
    hints = (hint for _, node in walk(live) for hint in private.types_of(node).values())
    classes = {cls for hint in hints for cls in _classes_in(hint)}
    for node in nodes.walk(stored):
        if (
            node.tag == "global"
            and len(meant := [c for c in classes if matcher.means(node["class"], c)]) == 1
        ):
            matcher.stand_in(meant[0], node)


def _classes_in(hint: Any) -> Iterator[type]:
    if isinstance(hint, type):
        yield hint
    for argument in typing.get_args(hint):
        yield from _classes_in(argument)
