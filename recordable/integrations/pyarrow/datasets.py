"""Frames that may be larger than memory: streamed into Parquet parts, and loaded as a dataset over those."""

from __future__ import annotations

import posixpath
import weakref
from pathlib import Path
from typing import Any

import pyarrow.dataset as ds

from recordable.checkpoint import folders
from recordable.engine.builder import Fields
from recordable.engine.codec import Codec, Decoder, Encoder, Folder, Matcher
from recordable.engine.plan import AsStored, Update, Value, discard
from recordable.engine.registry import add
from recordable.errors import RecordableError
from recordable.format.nodes import has_tag
from recordable.format.records import Node, Tagged
from recordable.integrations.pyarrow.equality import are_same_rows
from recordable.integrations.pyarrow.parts import copy_parts, open_parts, read_parts, write_parts
from recordable.integrations.pyarrow.rows import Rows, rows_of
from recordable.names import full_classname
from recordable.paths import TreePath

_FOLDER = "parts"
"""It holds nothing else, so other tools can open it as a dataset."""

_loaded: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
"""The datasets that `load` has made, with their numbers of rows. A dataset never changes."""


class DatasetCodec(Codec):
    """It also takes any other class that is registered with `rows_of`, and routed here."""

    tag = "pyarrow.dataset"
    types = (ds.Dataset,)
    takes_subclasses = True

    def folder(self, obj: Any) -> Folder:
        return Folder.ALWAYS

    def stored_class(self, obj: Any) -> type:
        """Always the base class, so that a loaded dataset can be saved over the checkpoint that it came from."""
        base: type = ds.Dataset
        return base

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        (folder := encoder.context.scratch() / _FOLDER).mkdir()
        schema, count = _write(obj, folder)
        node["type"], node["rows"] = full_classname(ds.Dataset), count
        node["columns"] = [[field.name, str(field.type)] for field in schema]
        node["schema"] = encoder.encode(schema, "schema")
        node["parts"] = sorted(f"{_FOLDER}/{part.name}" for part in folder.iterdir())
        encoder.attach_folder(folder.parent)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        files, stored = decoder.context.checkpoint.files, node.record.resolve(_FOLDER)
        files.find_all(parts := _parts(node))
        if any(posixpath.dirname(part) != stored for part in parts):
            raise node.record.malformed(f"a part lies outside {_FOLDER!r}")
        folder = folders.safe_from_pruning(folders.local_folder(files, stored, _FOLDER))
        paths = [folder / posixpath.basename(part) for part in parts]
        dataset = open_parts(paths, decoder.decode(node["schema"]))
        _loaded[dataset] = node["rows"]
        return dataset

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        """The live one stays, since it stands for data that is kept elsewhere. Other rows in it are reported."""
        if not has_tag(node, self.tag):
            return matcher.replace(live, node, path)
        matcher.pair(live, node, path)
        if not _has_stored_rows(live, node, *matcher.load(node["schema"])):
            matcher.different(path)
        matcher.stand_in(live, node)  # Loading it, just to account for it, could copy all of it to the disk.
        return matcher.add(Update(path, live, discard, (AsStored(node),)))

    def are_equal(self, live: Any, loaded: Any) -> bool:
        return are_same_rows(rows_of(live), rows_of(loaded))


def _write(frame: Any, folder: Path) -> tuple[Any, int]:
    """Return the schema and the number of rows. Loaded parts keep their names, so their dataset goes on working."""
    if isinstance(frame, ds.Dataset) and frame in _loaded:
        copy_parts(list(map(Path, frame.files)), folder)
        return frame.schema, _loaded[frame]
    rows = rows_of(frame)
    return rows.schema, write_parts(rows, folder)


def _parts(node: Tagged) -> list[str]:
    return [node.record.resolve(name) for name in node["parts"]]


def _has_stored_rows(live: Any, node: Tagged, schema: Any) -> bool:
    stored = Rows(schema, read_parts(node.record.records.files, _parts(node), schema))
    try:
        return are_same_rows(rows_of(live), stored)
    except (RecordableError, MemoryError):
        raise
    except Exception:  # Its source cannot be read, which is no reason to withhold the weights.
        return False


add(DATASETS := DatasetCodec())
