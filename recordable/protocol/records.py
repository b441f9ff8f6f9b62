"""The records that need neither torch nor pyhocon."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from recordable.codecs.python.containers import CollectionCodec
from recordable.codecs.python.custom_save import can_take
from recordable.engine.builder import Fields
from recordable.engine.codec import Decoder, Encoder, Folder, Matcher, has_state_dict
from recordable.engine.global_rng import generators_preserved
from recordable.engine.plan import LoadState, Turn, Value
from recordable.engine.registry import add, codec_for
from recordable.errors import RebuildError
from recordable.format.records import Node, Tagged
from recordable.names import instance_full_classname
from recordable.paths import TreePath
from recordable.protocol.base import Recordable, public
from recordable.protocol.functions import runtime_load_recordable_mapping
from recordable.protocol.legacy import read_legacy


@public
class NoneRecordable(Recordable):
    """An entry with no state, for a place in a mapping that has to hold a Recordable.

    Example:
        >>> recordable.NoneRecordable().save("exp")
        True
        >>> recordable.load("exp")
        NoneRecordable()
    """

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    @classmethod
    def _load_legacy(cls, folder: Path) -> Self:
        return cls()


@public
class DictRecordable(Recordable, dict[Any, Any]):
    """A `dict` with `save` and `load`, stored as `state_dict.json`.

    Args:
        state: The entries to start with.

    Example:
        >>> recordable.DictRecordable({"epoch": 3}).save("exp")
        True
        >>> recordable.DictRecordable.load("exp")
        {'epoch': 3}
    """

    def __init__(self, state: Mapping[Any, Any] | None = None) -> None:
        super().__init__({} if state is None else state)

    @classmethod
    def _load_legacy(cls, folder: Path) -> Self:
        loaded = cls.__new__(cls)  # A subclass's constructor may take anything.
        with read_legacy(folder / "state_dict.json") as file:
            dict.update(loaded, json.loads(file.read_bytes()))
        return loaded


@public
class RecordableMapping(Recordable, dict[Any, Any]):
    """A `dict` of records, each in a subfolder.

    A subclass is rebuilt as `cls(records)`, and its other attributes are not stored.

    Args:
        records: The entries to start with.

    Example:
        >>> recordable.RecordableMapping({"model": torch.nn.Linear(4, 2)}).save("exp")
        True
        >>> recordable.RecordableMapping.load("exp")
        {'model': Linear(in_features=4, out_features=2, bias=True)}
    """

    def __init__(self, records: Mapping[Any, Any] | None = None) -> None:
        super().__init__({} if records is None else records)

    @classmethod
    def _load_legacy(cls, folder: Path) -> Self:
        return cls(runtime_load_recordable_mapping(folder))


class DictRecordableCodec(CollectionCodec):
    tag = "protocol.dict"
    types = (DictRecordable,)

    def folder(self, obj: Any) -> Folder:
        return Folder.ALWAYS

    def encode_structure(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        encoder.store_apart("items", "state_dict.json")
        super().encode_structure(obj, node, encoder)


class MappingCodec(CollectionCodec):
    tag = "protocol.mapping"
    types = (RecordableMapping,)

    def encode_structure(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        node["base"], node["class"] = "dict", encoder.name(type(obj))
        node["items"] = encoder.encode_dict(dict(dict.items(obj)))

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        cls = decoder.importer.resolve_class(node["class"], RecordableMapping)
        if not can_take(cls.__init__, 2):
            raise RebuildError(
                f"{node['class']} is rebuilt as cls(records), and its constructor takes other arguments.",
                file=node.record,
                remedy="Give them defaults, or `restore` into a live one.",
            )
        mapping = decoder.remember(node, cls.__new__(cls))
        _construct(mapping, dict(decoder.decode_pairs(node["items"])))
        return mapping

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        """What a constructor took from the records would go stale, so it runs again once they are restored."""
        value = super().match(live, node, path, matcher)
        constructor = type(live).__init__
        if vars(live) and constructor is not RecordableMapping.__init__ and can_take(constructor, 2):
            matcher.defer(matcher.add, LoadState(path, live, _construct, (live,), Turn.LOAD))
        return value


def _construct(mapping: Any, given: Mapping[Any, Any]) -> None:
    records = dict(given)
    with generators_preserved():
        mapping.__init__(dict(records))
    # A constructor whose one argument is a config, say, would leave new weights in place of the stored.
    stateful = [key for key, record in records.items() if has_state_dict(record) and key in mapping]
    if stateful and not any(_unwrapped(mapping[key]) is _unwrapped(records[key]) for key in stateful):
        dict.update(mapping, records)
        raise RebuildError(
            f"{instance_full_classname(mapping)} is rebuilt as cls(records), but its constructor put new objects "
            f"in place of {stateful}.",
            remedy="Let it keep its argument, and build them in a class method.",
        )


def _unwrapped(record: object) -> object:
    return codec_for(type(record)).unwrap(record)


add(DictRecordableCodec())
add(MappingCodec())
