"""Objects that have a `state_dict`, which is what `restore` gives them."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from recordable.checkpoint.records import Node, Tagged, tag_of
from recordable.engine.codec import Apply, Codec, Folder, add, has_state_dict
from recordable.engine.decoder import Decoder
from recordable.engine.encoder import Encoder, become
from recordable.engine.joining import inherits_recordable
from recordable.engine.restorer import Restorer, shape_difference
from recordable.errors import RecordableError
from recordable.paths import TreePath

T = TypeVar("T", bound=type)


def can_load_state(obj: object) -> bool:
    return has_state_dict(obj) and callable(getattr(obj, "load_state_dict", None))


class StatefulCodec(Codec):
    """Stores an object twice over, sharing the tensors: its structure for `load`, its state for `restore`."""

    def folder(self, obj: Any) -> Folder:
        return Folder.AS_ENTRY if has_state_dict(obj) or inherits_recordable(type(obj)) else Folder.NEVER

    def encode(self, obj: Any, node: Tagged, encoder: Encoder) -> None:
        if not has_state_dict(obj):
            self.encode_structure(obj, node, encoder)
            return
        with encoder.scope(allows_gaps=True, splits_records=False):
            failure = encoder.attempt(lambda: self.encode_structure(obj, node, encoder))
            if failure:
                if failure.is_essential or encoder.pickles:
                    raise failure
                become(node, encoder.gap(str(failure)) | {"type": type(obj).__name__})
            self.encode_state_dict(obj, node, encoder)

    def encode_structure(self, obj: Any, node: Tagged, encoder: Encoder) -> None:
        raise NotImplementedError

    def encode_state_dict(self, obj: Any, node: Tagged, encoder: Encoder) -> None:
        node["state_dict"] = encoder.encode_here(_snapshot(obj))


def _snapshot(obj: Any) -> Any:
    state = obj.state_dict()
    return dict(state) if state is getattr(obj, "__dict__", ()) else state


def restore_state_dict(live: Any, node: Node, path: TreePath, restorer: Restorer) -> Apply:
    if tag_of(node) is None or "state_dict" not in node:
        return restorer.wrong_kind(live, node, path)
    restorer.pair(live, node)
    state = restorer.later(node["state_dict"])
    if "class" in node and not restorer.source.importer.means(node["class"], type(live)):
        restorer.different(path)
    if doubts := list(compare_state(live.state_dict(), node["state_dict"], path, restorer)):
        restorer.after_pairing(lambda: _rehearse(live, node["state_dict"], doubts, restorer))

    def apply() -> Any:
        live.load_state_dict(state())
        return live

    return apply


def compare_state(
    live: Any, node: Node, path: TreePath, restorer: Restorer, keeps_gaps_in: Decoder | None = None
) -> Iterator[tuple[TreePath, str]]:
    """Yield the names and shapes that differ. On the way, fill gaps with what is live in their place."""
    node = restorer.records.follow(node)
    restorer.supply(live)
    if tag_of(node) == "gap":
        (keeps_gaps_in or restorer.bound).remember(node, live)
    elif tag_of(node) and "shape" in node and hasattr(live, "shape"):
        if list(live.shape) != node["shape"]:
            yield path, shape_difference(live, node)
    elif isinstance(node, dict | list) and len(path) < 16 and not has_state_dict(live):
        saved = {key: child for key, child in restorer.records.children(node) if not isinstance(key, dict)}
        is_sequence = isinstance(live, list | tuple)
        items = live if isinstance(live, Mapping) else dict(enumerate(live)) if is_sequence else None
        for key, value in (items if items is not None else getattr(live, "__dict__", {})).items():
            if key in saved:
                yield from compare_state(value, saved[key], (*path, key), restorer, keeps_gaps_in)
            elif isinstance(live, Mapping) and isinstance(key, str):
                yield (*path, key), "missing from the checkpoint"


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
        with encoder.scope(allows_gaps=False, splits_records=False):
            node["state_dict"] = encoder.encode_here(obj.state_dict())

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        return decoder.importer.resolve_class(node["class"])._holding(decoder.decode(node["state_dict"]))

    def restore(self, live: Any, node: Node, path: TreePath, restorer: Restorer) -> Apply:
        if tag_of(node) != self.tag:
            return restorer.wrong_kind(live, node, path)
        restorer.pair(live, node)
        (state,) = restorer.stored.load([node["state_dict"]])
        for problem in live._differences(state):
            restorer.mismatch(live, path, problem)

        def apply() -> Any:
            live.load_state_dict(state)
            return live

        return apply


def stored_as_state(cls: T) -> T:
    """Class decorator for `StateOnlyCodec`. The class is stored under its public name."""
    cls.__module__ = "recordable"
    add(StateOnlyCodec(cls))
    return cls


add(StateOnlyCodec())
