"""Objects that have a `state_dict`, which is what `restore` gives them."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from recordable.checkpoint.records import Node, Tagged, tag_of
from recordable.engine.codec import Apply, Codec, Folder, Unstorable, add, codec, codec_for, has_state_dict
from recordable.engine.decoder import Decoder
from recordable.engine.encoder import Encoder, become
from recordable.engine.joining import inherits_recordable
from recordable.engine.live import children_of
from recordable.engine.restorer import Restorer, keep, shape_difference
from recordable.errors import RecordableError
from recordable.names import full_classname
from recordable.paths import TreePath

T = TypeVar("T", bound=type)

_MISSING, _UNEXPECTED = "missing from the checkpoint", "stored, but not in the target"


def can_load_state(obj: object) -> bool:
    return has_state_dict(obj) and callable(getattr(obj, "load_state_dict", None))


@codec
class ShellCodec(Codec):
    """An object of which only the `state_dict` could be stored. Its `shell` is a gap or a pickle."""

    tag = "shell"
    unread_fields = ()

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

    def encode(self, obj: Any, node: Tagged, encoder: Encoder) -> None:
        if not has_state_dict(obj):
            self.encode_structure(obj, node, encoder)
            return
        with encoder.scope(allows_gaps=True, splits_records=False):
            mark = encoder.mark()
            try:
                self.encode_structure(obj, node, encoder)
            except Unstorable as failure:
                mark.roll_back()
                self._encode_shell(obj, node, failure, encoder)
            self.encode_state_dict(obj, node, encoder)

    def _encode_shell(self, obj: Any, node: Tagged, failure: Unstorable, encoder: Encoder) -> None:
        seen = encoder.seen.get(id(obj))
        shell = encoder.replace(obj, {}, failure)
        if seen:  # Pickling it has made the pickle its node.
            encoder.seen[id(obj)] = seen
        become(node, {"$": self.shell_tag, "type": full_classname(type(obj)), "shell": shell})
        encoder.draft.codecs[self.shell_tag] = ShellCodec.version

    def encode_structure(self, obj: Any, node: Tagged, encoder: Encoder) -> None:
        raise NotImplementedError

    def encode_state_dict(self, obj: Any, node: Tagged, encoder: Encoder) -> None:
        node["state_dict"] = encoder.encode_here(_snapshot(obj))


def _snapshot(obj: Any) -> Any:
    state = obj.state_dict()
    return dict(state) if state is getattr(obj, "__dict__", ()) else state


def is_bare_state(node: Node) -> bool:
    """Whether it is a plain dict, as when `obj.state_dict()` was saved in the place of `obj`."""
    return isinstance(node, dict) and (
        tag_of(node) in (None, "dict") or node.get("class") == "collections.OrderedDict"
    )


def restore_state_dict(live: Any, node: Node, path: TreePath, restorer: Restorer) -> Apply:
    if is_bare_state(node):
        return _restore_bare_state(live, node, path, restorer)
    if tag_of(node) is None or "state_dict" not in node:
        return restorer.wrong_kind(live, node, path)
    restorer.pair(live, node)
    if "class" in node and not restorer.source.importer.means(node["class"], type(live)):
        restorer.different(path)
    if doubts := list(compare_state(live.state_dict(), node["state_dict"], path, restorer)):
        restorer.after_pairing(lambda: _rehearse(live, node["state_dict"], doubts, restorer))
    return restorer.hand_over(live, restorer.later(node["state_dict"]))


def _restore_bare_state(live: Any, node: Node, path: TreePath, restorer: Restorer) -> Apply:
    """Only its names say whose state it is, and a scheduler, for one, would take any dict."""
    state, doubts = live.state_dict(), list[tuple[TreePath, str]]()
    if not isinstance(state, Mapping):
        return restorer.wrong_kind(live, node, path)
    for place, problem in compare_state(state, node, path, restorer):
        if len(place) > len(path) + 1 or problem not in (_MISSING, _UNEXPECTED):
            doubts.append((place, problem))
        elif not str(place[-1]).startswith("_"):  # Private names come and go with torch's releases.
            (restorer.missing if problem == _MISSING else restorer.unexpected)(place)
    if doubts:
        restorer.after_pairing(lambda: _rehearse(live, node, doubts, restorer))
    return restorer.hand_over(live, restorer.later(node))


def compare_state(
    live: Any, node: Node, path: TreePath, restorer: Restorer, keeps_gaps_in: Decoder | None = None
) -> Iterator[tuple[TreePath, str]]:
    """Yield the names and shapes that differ. On the way, let what is live stand for gaps and for shards."""
    node = restorer.records.follow(node)
    restorer.supply(live)
    if tag_of(node) == "gap":
        (keeps_gaps_in or restorer.bound).remember(node, live)
    elif tag_of(node) and "shape" in node and hasattr(live, "shape"):
        if list(live.shape) != node["shape"]:
            yield path, shape_difference(live, node)
        elif codec_for(type(live)).is_sharded:
            restorer.plan_whole(live, node, path)
            (keeps_gaps_in or restorer.bound).remember(node, live)
    elif isinstance(node, dict | list) and len(path) < 16 and not has_state_dict(live):
        saved = {key: child for key, child in restorer.records.children(node) if not isinstance(key, dict)}
        current = children_of(live)
        has_names = isinstance(live, Mapping) and bool(live)
        for key, value in current.items():
            if key in saved:
                yield from compare_state(value, saved[key], (*path, key), restorer, keeps_gaps_in)
            elif has_names and isinstance(key, str) and key in live:
                yield (*path, key), _MISSING
        for key in saved:
            if has_names and isinstance(key, str) and key not in current:
                yield (*path, key), _UNEXPECTED
    else:
        restorer.supply_all(live)


def _rehearse(live: Any, node: Node, doubts: list[tuple[TreePath, str]], restorer: Restorer) -> None:
    """Only the object knows whether its state may grow or shrink, so let a copy of it try."""
    try:
        trial = Decoder(restorer.source)
        trial.built.update(restorer.bound.built)
        stand_in, state = copy.deepcopy((live, trial.load([node])[0]))
    except RecordableError:
        raise
    except Exception:  # It cannot be copied, so the real call will have to tell.
        return
    try:
        stand_in.load_state_dict(state)
    except Exception:
        for path, problem in doubts:
            restorer.mismatch(live, path, problem)


class StateOnlyCodec(Codec):
    """For the library's own objects that stand for state held elsewhere.

    They offer `_holding(state)` to be loaded, and `_differences(state)` to be checked.
    """

    tag = "state"
    is_stateful = True
    takes_subclasses = True
    unread_fields = ()

    def __init__(self, *types: type) -> None:
        self.types = types

    def folder(self, obj: Any) -> Folder:
        return Folder.AS_ENTRY

    def encode(self, obj: Any, node: Tagged, encoder: Encoder) -> None:
        node["class"] = encoder.name(type(obj))
        encoder.note_place(obj)
        with encoder.scope(allows_gaps=False, splits_records=False):
            node["state_dict"] = encoder.encode_here(obj.state_dict())

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        return decoder.importer.resolve_class(node["class"])._holding(decoder.decode(node["state_dict"]))

    def restore(self, live: Any, node: Node, path: TreePath, restorer: Restorer) -> Apply:
        if tag_of(node) == self.tag:
            restorer.pair(live, node)
            node = node["state_dict"]
        elif not is_bare_state(node):
            return restorer.wrong_kind(live, node, path)
        (state,) = restorer.stored.load([node])
        for problem in live._differences(state):
            restorer.mismatch(live, path, problem)
        return restorer.hand_over(live, keep(state))


def stored_as_state(cls: T) -> T:
    """Class decorator for `StateOnlyCodec`. The class is stored under its public name."""
    cls.__module__ = "recordable"
    add(StateOnlyCodec(cls))
    return cls


add(StateOnlyCodec())
