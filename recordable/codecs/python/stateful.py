"""Objects that have a `state_dict`, which is what `restore` gives them."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from recordable.codecs.python.beside import match_beside_state_dict
from recordable.codecs.python.identity import spare_identity
from recordable.codecs.python.sharing import keep_containers
from recordable.codecs.python.state import is_attributes
from recordable.engine.builder import Fields, replace_node
from recordable.engine.codec import (
    MISSING,
    UNEXPECTED,
    Codec,
    Decoder,
    Encoder,
    Folder,
    Matcher,
    Unstorable,
    has_state_dict,
    shape_difference,
)
from recordable.engine.live import children_of
from recordable.engine.nested_calls import inherits_recordable
from recordable.engine.plan import AsStored, Build, LoadState, Turn, Value, load_state_dict
from recordable.engine.registry import add, codec, codec_for, route
from recordable.errors import raise_if_out_of_memory
from recordable.format.nodes import children, container_base, has_field, has_kind, has_tag, is_plain
from recordable.format.records import Node, Tagged, follow
from recordable.format.tags import Kind
from recordable.names import full_classname
from recordable.paths import TreePath

T = TypeVar("T", bound=type)


def can_load_state(obj: object) -> bool:
    return has_state_dict(obj) and callable(getattr(obj, "load_state_dict", None))


@codec
class ShellCodec(Codec):
    """An object of which only the `state_dict` could be stored. Its `shell` is a gap or a pickle."""

    tag = "shell"

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        obj = decoder.remember(node, decoder.decode(node["shell"]))
        if can_load_state(obj):
            self.load_state(obj, node, decoder)
        return obj

    def load_state(self, obj: Any, node: Tagged, decoder: Decoder) -> None:
        obj.load_state_dict(decoder.decode(node["state_dict"]))


class StatefulCodec(Codec):
    """Stores an object twice over, sharing the tensors: its structure for `load`, its state for `restore`."""

    shell_tag = ShellCodec.tag

    def folder(self, obj: Any) -> Folder:
        return Folder.AS_ENTRY if has_state_dict(obj) or inherits_recordable(type(obj)) else Folder.NEVER

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        if not has_state_dict(obj):
            self.encode_structure(obj, node, encoder)
            return
        with encoder.scope(allows_gaps=True, splits_records=False):
            try:
                with encoder.undone_on_failure():
                    self.encode_structure(obj, node, encoder)
            except Unstorable as failure:
                shell = {"type": full_classname(type(obj)), "shell": encoder.shell(obj, failure)}
                replace_node(node, encoder.retag({}, self.shell_tag) | shell)
            self.encode_state_dict(obj, node, encoder)

    def encode_structure(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        raise NotImplementedError

    def settings(self, live: Any) -> Mapping[Any, Any]:
        """The attributes that are stored, so that none which `__getstate__` keeps secret is among them."""
        if "attributes" not in self.declared.fields:
            return {}
        try:
            stored = self.live_part(live, "attributes")
        except Exception:  # Saving it will say what is wrong.
            return {}
        attributes = stored if is_attributes(stored) else {}
        return {name: value for name, value in attributes.items() if not self.is_bookkeeping(live, name)}

    def encode_state_dict(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        node["state_dict"] = encoder.encode_here(_snapshot(obj))


def _snapshot(obj: Any) -> Any:
    state = obj.state_dict()
    return dict(state) if state is getattr(obj, "__dict__", ()) else state


def is_bare_state(node: Node) -> bool:
    """Whether it is a plain dict, as when `obj.state_dict()` was saved in the place of `obj`."""
    is_builtin = not has_field(node, "class") or node["class"] == "collections.OrderedDict"
    return container_base(node) == "dict" and is_builtin


def is_of_other_class(live: object, node: Node, matcher: Matcher) -> bool:
    if not has_field(node, "state_dict"):
        return not is_bare_state(node)
    return node.class_name is not None and not matcher.means(node.class_name, type(live))


def match_state_dict(live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
    keep_containers(live, path, matcher)
    if has_field(node, "state_dict"):
        match_beside_state_dict(live, node, path, matcher)
    return hand_over_state_dict(live, node, path, matcher)


def hand_over_state_dict(live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
    """`load_state_dict` is called late, since the state may refer to anything else that is restored."""
    if is_bare_state(node):
        if not isinstance(current := live.state_dict(), Mapping):
            return matcher.wrong_kind(live, node, path)
        state, doubts = node, _compare_bare_state(current, node, path, matcher)
    elif has_field(node, "state_dict"):
        matcher.pair(live, node, path)
        if "class" in node and not matcher.means(node["class"], type(live)):
            matcher.different(path)
        state = node["state_dict"]
        doubts = list(compare_state(live.state_dict(), state, path, matcher))
    else:
        return matcher.wrong_kind(live, node, path)
    if doubts:
        matcher.defer(_rehearse, live, state, doubts, matcher)
    return matcher.add(LoadState(path, live, load_state_dict, (Build(state),), Turn.LOAD))


def _compare_bare_state(
    current: Any, node: Node, path: TreePath, matcher: Matcher
) -> list[tuple[TreePath, str]]:
    """Only its keys show whose `state_dict` it is, so they must agree: a scheduler would accept any dict."""
    doubts = []
    for place, problem in compare_state(current, node, path, matcher):
        if len(place) > len(path) + 1 or problem not in (MISSING, UNEXPECTED):
            doubts.append((place, problem))
        elif not str(place[-1]).startswith("_"):  # Private names come and go with torch's releases.
            (matcher.missing if problem == MISSING else matcher.unexpected)(place)
    return doubts


def compare_state(live: Any, node: Node, path: TreePath, matcher: Matcher) -> Iterator[tuple[TreePath, str]]:
    """Yield the names and shapes that differ. On the way, let what is live stand for gaps and for shards."""
    node = follow(node)
    matcher.supply(live)
    matcher.placement.note_now(live, node, path)
    spare_identity(live, node, matcher)
    if has_kind(node, Kind.GAP):
        matcher.stand_in(live, node)
    elif has_field(node, "shape") and hasattr(live, "shape") and node.tag != "torch.nested":
        if list(live.shape) != node["shape"]:
            yield path, shape_difference(live, node)
        elif codec_for(type(live)).is_sharded and node.array:
            matcher.match(live, node, path, always=True)
            matcher.stand_in(live, node)
    elif not is_plain(node) and len(path) < 16 and not has_state_dict(live):
        saved = {key: child for key, child in children(node) if is_plain(key)}
        current = children_of(live)
        has_names = isinstance(live, Mapping) and bool(live) and codec_for(type(live)).entries(live) is None
        for key, value in current.items():
            if key in saved:
                yield from compare_state(value, saved[key], (*path, key), matcher)
            elif has_names and isinstance(key, str) and key in live:
                yield (*path, key), MISSING
        for key in saved:
            if has_names and isinstance(key, str) and key not in current:
                yield (*path, key), UNEXPECTED
    else:
        matcher.supply(live, deeply=True)


def fill_gaps(live: Any, node: Node, path: TreePath, matcher: Matcher) -> None:
    """Let what is live stand for gaps and for shards, whatever else differs."""
    for _ in compare_state(live, node, path, matcher):
        pass


def _rehearse(live: Any, node: Node, doubts: list[tuple[TreePath, str]], matcher: Matcher) -> None:
    """Only the object knows whether its state may grow or shrink, so let a copy of it try."""
    preview = matcher.preview(node)
    try:
        stand_in, own, state = copy.deepcopy((live, live.state_dict(), preview))
        copy.deepcopy(stand_in).load_state_dict(own)
    except Exception:  # No working copy can be made, so the real call will have to tell.
        return
    try:
        stand_in.load_state_dict(state)
    except Exception as error:
        raise_if_out_of_memory(error)
        for path, problem in doubts:
            matcher.mismatch(live, path, problem)


class StateOnlyCodec(Codec):
    """For the library's own objects that stand for state held elsewhere.

    They offer `_holding(state)` to be loaded, and `_differences(state)` to be checked. One that stands for
    generators is restored by `_follow(state, placement)`, since they go wherever the job's tensors went.
    """

    tag = "state"
    takes_subclasses = True

    def __init__(self, *types: type, is_generator: bool = False) -> None:
        self.types, self.is_generator = types, is_generator

    def folder(self, obj: Any) -> Folder:
        return Folder.AS_ENTRY

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        node["class"] = encoder.name(type(obj))
        if self.is_generator:  # Any other object's `state_dict` may draw from it.
            encoder.at_the_end(self._encode_state, obj, node)
        else:
            self._encode_state(obj, node, encoder)

    def _encode_state(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        with encoder.scope(allows_gaps=False, splits_records=False):
            node["state_dict"] = encoder.encode_here(obj.state_dict())

    def settings(self, live: Any) -> Mapping[Any, Any]:
        return {} if self.is_generator else live.state_dict()

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        return decoder.importer.resolve_class(node["class"])._holding(decoder.decode(node["state_dict"]))

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        if has_tag(node, self.tag):
            matcher.pair(live, node, path)
            node = node["state_dict"]
        elif not is_bare_state(node):
            return matcher.wrong_kind(live, node, path)
        (state,) = matcher.load(node)
        for problem in live._differences(state):
            matcher.mismatch(live, path, problem)
        if not self.is_generator:
            return matcher.add(LoadState(path, live, load_state_dict, (AsStored(node),), Turn.LOAD))
        arguments = AsStored(node), matcher.placement
        return matcher.add(LoadState(path, live, type(live)._follow, arguments, Turn.SEED))


def stored_as_state(cls: T, *, is_generator: bool = False) -> T:
    """Class decorator for `StateOnlyCodec`. The class is stored under its public name."""
    cls.__module__ = "recordable"
    route(StateOnlyCodec(cls, is_generator=is_generator))
    return cls


add(StateOnlyCodec())
