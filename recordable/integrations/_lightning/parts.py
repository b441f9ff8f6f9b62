"""Modules, callbacks, loggers and data modules, less what ties them to the running job."""

from __future__ import annotations

from typing import Any

import fsspec

from recordable.codecs.python.state import decode_state, encode_state, get_state
from recordable.codecs.python.stateful import StatefulCodec
from recordable.engine.builder import Fields
from recordable.engine.codec import Decoder, Encoder, Folder, Matcher
from recordable.engine.plan import Value
from recordable.engine.registry import codec_for
from recordable.format.records import Node, Tagged
from recordable.integrations._devices import DeviceNoteCodec
from recordable.integrations._lightning import private
from recordable.names import package_of
from recordable.paths import TreePath


class LightningModuleCodec(DeviceNoteCodec):
    def module_state(self, obj: Any) -> Any:
        state = super().module_state(obj)
        return private.detached_module(state) if isinstance(state, dict) else state


class PartCodec(StatefulCodec):
    """A callback, a logger or a data module."""

    takes_subclasses = True

    def __init__(self, pl: Any) -> None:
        self.tag = f"{package_of(pl.__name__)}.part"
        self.types = (pl.Callback, pl.loggers.Logger, pl.LightningDataModule)
        self._pl = pl

    def folder(self, obj: Any) -> Folder:
        return Folder.AS_ENTRY

    def encode_structure(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        node["class"] = encoder.name(type(obj))
        encode_state(self.live_part(obj, "state"), node, encoder)

    def live_part(self, live: Any, name: str) -> Any:
        if name not in ("attributes", "state"):
            return super().live_part(live, name)
        state = get_state(live)
        return private.detached_part(live, state, self._pl) if type(state) is dict else state

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        cls = decoder.importer.resolve_class(node["class"])
        part = decoder.remember(node, cls.__new__(cls))
        decode_state(part, node, decoder)
        private.set_file_system(part, FileSystemOnDemand(part))
        return part

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        return codec_for(object).match(live, node, path, matcher)


class FileSystemOnDemand:
    """Opening a remote file system reaches the network, which loading must not."""

    def __init__(self, part: object) -> None:
        self._part = part

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        folder = getattr(self._part, "dirpath", None) or getattr(self._part, "save_dir", "")
        return getattr(fsspec.url_to_fs(str(folder))[0], name)
