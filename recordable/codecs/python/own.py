"""Objects with their own `save` and `load`, which get a real local folder."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any

from recordable.checkpoint import folders, layout
from recordable.checkpoint.files import Files
from recordable.checkpoint.manifest import FileInfo
from recordable.checkpoint.records import Node, Tagged, class_folder, tag_of
from recordable.codecs.python.stateful import can_load_state
from recordable.engine import joining
from recordable.engine.codec import Apply, Codec, Folder, add, codec_by_type, codec_named, has_state_dict
from recordable.engine.decoder import Decoder
from recordable.engine.encoder import Encoder
from recordable.engine.live import children_of, reachable
from recordable.engine.restorer import Restorer
from recordable.errors import RebuildError, StorageError, UnsupportedError
from recordable.names import full_classname
from recordable.paths import TreePath, show
from recordable.trust.importer import Importer, trusting
from stores import locate


def saves_itself(cls: type) -> bool:
    if joining.inherits_recordable(cls):
        methods = (joining.written_method(cls, name) for name in ("save", "load"))
        return not all(method and method.is_builtin for method in methods)
    # Modules, and the models of other libraries, often have unrelated methods of these names.
    return has_save_and_load(cls) and codec_by_type(cls).tag in ("object", "collection")


def has_save_and_load(cls: type) -> bool:
    """Whether a class meets the protocol, by inheritance or by its form."""
    if joining.inherits_recordable(cls):
        return True
    save, load = getattr(cls, "save", None), inspect.getattr_static(cls, "load", None)
    return isinstance(load, classmethod) and can_take(save, 2) and can_take(load.__func__, 2)


def can_take(function: Any, count: int) -> bool:
    """Whether it can be called with just so many positional arguments."""
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # It is written in C, and does not tell.
        return True
    return True


def is_own(node: Node) -> bool:
    codec = codec_named(str(tag)) if (tag := tag_of(node)) else None
    return codec is not None and codec.runs_user_code


class OwnCodec(Codec):
    tag = "own"
    runs_user_code = True

    def folder(self, obj: Any) -> Folder:
        return Folder.ALWAYS

    def encode(self, obj: Any, node: Tagged, encoder: Encoder) -> None:
        name = node["class"] = encoder.name(type(obj))
        given = encoder.job.scratch() / "output"
        given.mkdir()
        with joining.holding(joining.saving, joining.Saving(given, encoder.job, tuple(encoder.path))):
            _save_into(obj, given, f"The `save` of {name}, at {show(encoder.path)},")
        is_conventional = list(given.iterdir()) == [given / name] and (given / name).is_dir()
        node["given"] = "parent" if is_conventional else "folder"
        files, empty = folders.collect(given / name if is_conventional else given, encoder.draft.folder)
        encoder.draft.files += files
        encoder.draft.empty_folders += empty

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        cls = _class_to_call(node["class"], decoder.importer)
        stored = class_folder(node["$in"].path)
        method = joining.written_method(cls, "load")
        appends_name = node.get("given") == "parent" and not (method and method.is_builtin)
        name = full_classname(cls) if appends_name else stored.rpartition("/")[2]
        folder = folders.local_folder(decoder.records.files, stored, name)
        context = joining.Loading(
            folder.parent, name, _as_handed(decoder.records.files, stored, folder), decoder.source
        )
        with trusting(cls), joining.holding(joining.loading, context):
            return joining.call(cls, "load", folder.parent if node.get("given") == "parent" else folder)

    def restore(self, live: Any, node: Node, path: TreePath, restorer: Restorer) -> Apply:
        if not is_own(node):  # It had no `save` of its own when it was stored.
            return codec_by_type(type(live)).restore(live, node, path, restorer)
        if (inner := _saved_by_super(type(live), node, restorer)) is not None:
            restorer.pair(live, node)
            return codec_by_type(type(live)).restore(live, inner, path, restorer)
        supply_parts(live, restorer)
        if not can_load_state(live):
            restorer.replaced_records.append(path)
            return restorer.by_convention(live, node, path)
        restorer.pair(live, node)
        (loaded,) = restorer.stored.load([node])
        if not can_load_state(loaded):
            return restorer.wrong_kind(live, node, path)
        state = loaded.state_dict()

        def apply() -> Any:
            live.load_state_dict(state)
            return live

        return apply


def _save_into(obj: object, given: Path, subject: str) -> None:
    """Call an object's `save`, and check that it kept to the protocol."""
    try:
        if joining.call(obj, "save", given) is False:
            raise StorageError(f"{subject} returned False, so nothing was saved.")
    except IsADirectoryError as error:
        if str(error.filename) != str(given):
            raise
        raise UnsupportedError(
            f"{subject} takes its directory for a file. Write inside it, or store the class through "
            "`recordable.register`, which leaves its `save` alone."
        ) from error
    if beside := [path.name for path in given.parent.iterdir() if path != given]:
        raise UnsupportedError(f"{subject} wrote {beside[0]} beside its directory. Write inside it.")
    if not given.is_dir():
        raise UnsupportedError(f"{subject} removed its directory. Write inside it.")


def _class_to_call(stored: str, importer: Importer) -> Any:
    cls = importer.resolve_class(stored)
    if not has_save_and_load(cls):
        raise RebuildError(
            f"{stored} saved itself, but has no `save` and classmethod `load` now. Bring them back, or pass "
            f"aliases={{{stored!r}: AClassThatReadsItsFiles}}."
        )
    # The vetted lists vouch for rebuilding a class from its state. Its `load` may well unpickle.
    name = importer.renamed(stored)
    if not (joining.inherits_recordable(cls) or importer.is_supplied(stored) or importer.is_trusted(name)):
        raise importer.refusal([name])
    return cls


def _saved_by_super(cls: type, node: Tagged, restorer: Restorer) -> Node:
    """With no `load` of its own, a class is all in the record that `super().save` wrote, if there is one."""
    method = joining.written_method(cls, "load")
    inner = f"{class_folder(node['$in'].path)}/{layout.RECORD}"
    is_there = node.get("given") == "parent" and inner in restorer.records.files.listing
    return restorer.records[inner].root if is_there and method and method.is_builtin else None


def supply_parts(live: object, restorer: Restorer) -> None:
    """The records that its `load` will open have no live counterparts, but their classes are in the target."""
    holders, seen = [live], {id(live)}
    while holders:
        for part in reachable(children_of(holders.pop())):
            restorer.supply(part)
            if id(part) not in seen and (has_state_dict(part) or has_save_and_load(type(part))):
                seen.add(id(part))
                holders.append(part)


def _as_handed(files: Files, stored: str, folder: Path) -> Files:
    def renamed(path: str) -> str:
        return folder.name + path.removeprefix(stored)

    below = {path: info for path, info in files.listing.items() if path.startswith(f"{stored}/")}
    listing = {renamed(path): FileInfo(info.size, None) for path, info in below.items()}
    empty = [renamed(path) for path in files.empty_folders if f"{path}/".startswith(f"{stored}/")]
    base = locate(folder.parent)
    return Files(base.store, [base.path], listing, empty)


add(OwnCodec(), when=saves_itself)
