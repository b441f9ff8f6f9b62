"""The records that hold configs."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from pyhocon import ConfigTree

from recordable import hocon
from recordable.checkpoint import folders
from recordable.codecs.pyhocon import decode_tree, encode_tree, match_tree
from recordable.codecs.python.state import decode_state, encode_state
from recordable.engine.builder import Fields
from recordable.engine.codec import Codec, Decoder, Encoder, Folder, Matcher
from recordable.engine.plan import AsStored, Update, Value
from recordable.engine.registry import codec
from recordable.errors import RebuildError, damaged
from recordable.format import layout
from recordable.format.nodes import has_tag
from recordable.format.records import Node, Tagged
from recordable.paths import TreePath
from recordable.protocol.base import Recordable, public
from recordable.protocol.legacy import read_legacy
from recordable.tracebacks import short_traceback

T = TypeVar("T")


@public
class HoconConfigRecordable(Recordable):
    """A config tree, stored resolved as `config.conf`. That includes any secret that was substituted into it.

    Args:
        config: A pyhocon `ConfigTree`, which is kept as the attribute `config`.

    Raises:
        TypeError: `config` is not a `ConfigTree`.

    Example:
        >>> from pyhocon import ConfigFactory
        >>> recordable.HoconConfigRecordable(ConfigFactory.parse_string("model.width = 64")).save("exp")
        True
        >>> recordable.HoconConfigRecordable.load("exp").config["model.width"]
        64
    """

    def __init__(self, config: ConfigTree) -> None:
        if not isinstance(config, ConfigTree):
            raise TypeError(
                f"Expected a ConfigTree, not a {type(config).__name__}: see pyhocon's ConfigFactory."
            )
        super().__init__()
        self.config = config

    @classmethod
    def _load_legacy(cls, folder: Path) -> Self:
        loaded = cls.__new__(cls)
        with read_legacy(folder / "config.conf") as file:
            loaded.config = hocon.parse_stored(file.read_bytes(), str(file))
        return loaded


@dataclass(frozen=True)
class _Origin:
    """No checkpoint may name this class. So a record cannot make up a config that reads outside it."""

    file: str | os.PathLike[str]
    confined_to: Path | None = None
    includes: Any = None

    def read(self, reader: Callable[..., T]) -> T:
        return reader(Path(self.file).expanduser(), confined_to=self.confined_to, includes=self.includes)


@public
class ConfigFileRecordable(Recordable):
    """A config file as it was written, with the local files that it includes. Nothing is substituted.

    Args:
        conf_file: The path of a config file in any format. It is read at each save.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("train.conf").write_text("rate = 0.001  # from the sweep")
        >>> recordable.ConfigFileRecordable("train.conf").save("exp")
        True
        >>> Path(recordable.ConfigFileRecordable.load("exp").conf_file).read_text()
        'rate = 0.001  # from the sweep'
    """

    def __init__(self, conf_file: str | os.PathLike[str]) -> None:
        super().__init__()
        self.conf_file = conf_file

    @property
    def conf_file(self) -> str | os.PathLike[str]:
        return self._checked_origin().file

    @conf_file.setter
    def conf_file(self, file: str | os.PathLike[str]) -> None:
        self._origin = _Origin(file)

    @short_traceback
    def get_config(self) -> ConfigTree:
        """Parse the file as HOCON, JSON, TOML or flat YAML. Substitutions use this process's environment.

        Returns:
            A pyhocon `ConfigTree`.

        Raises:
            NotFoundError: The file does not exist.
            CorruptError: It does not parse.
            UnsupportedError: It is nested YAML, or uses another feature of YAML such as anchors. Read it with
                `OmegaConf.load(record.conf_file)` instead.

        Example:
            >>> from pathlib import Path
            >>> _ = Path("train.conf").write_text("width = 64, hidden = ${width}")
            >>> recordable.ConfigFileRecordable("train.conf").get_config()["hidden"]
            64
        """
        return self._checked_origin().read(hocon.parse)

    def _checked_origin(self) -> _Origin:
        if not isinstance(origin := vars(self).get("_origin"), _Origin):
            raise RebuildError(
                f"This {type(self).__name__} was built without its file.", remedy="Set `conf_file`."
            )
        return origin

    def _unpack(self, bundle: hocon.Bundle) -> None:
        """Keep a copy: the checkpoint may be replaced or pruned while this object is still in use."""
        folder = folders.lasting_folder()
        if bundle.main not in bundle.files or not all(map(layout.is_safe_path, bundle.files)):
            raise damaged(f"The stored config {bundle.main!r}", "names a file outside its folder")
        for name, data in bundle.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        self._origin = _Origin(folder / bundle.main, folder, bundle.includes)

    @classmethod
    def _load_legacy(cls, folder: Path) -> Self:
        files = sorted(path for path in folder.iterdir() if path.is_file() and path.name[0] != ".")
        if len(files) != 1:
            raise damaged(folder, f"holds {len(files)} files instead of one config file")
        loaded = cls.__new__(cls)
        loaded._unpack(hocon.Bundle(files[0].name, {files[0].name: files[0].read_bytes()}, {}))
        return loaded


class _ConfigCodec(Codec):
    takes_subclasses = True
    own_attributes: tuple[str, ...] = ()

    def folder(self, obj: Any) -> Folder:
        return Folder.ALWAYS

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        node["class"] = encoder.name(type(obj))
        others = {name: value for name, value in vars(obj).items() if name not in self.own_attributes}
        encode_state(others or None, node, encoder)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        cls = decoder.importer.resolve_class(node["class"], self.types[0])
        obj = decoder.remember(node, cls.__new__(cls))
        decode_state(obj, node, decoder)
        return obj


@codec
class TreeRecordCodec(_ConfigCodec):
    tag = "config.tree"
    types = (HoconConfigRecordable,)
    own_attributes = ("config",)

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        super().encode(obj, node, encoder)
        encode_tree(obj.config, node, encoder)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        obj = super().decode(node, decoder)
        obj.config = decode_tree(node)
        return obj

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        if vars(live).keys() != {"config"}:
            return matcher.replace(live, node, path)
        return match_tree(live, live.config, node, path, matcher)

    def settings(self, live: Any) -> Mapping[Any, Any]:
        return dict(dict.items(live.config))


@codec
class FileRecordCodec(_ConfigCodec):
    tag = "config.file"
    types = (ConfigFileRecordable,)
    own_attributes = ("_origin",)

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        super().encode(obj, node, encoder)
        bundle = obj._checked_origin().read(hocon.bundle)
        node["main"], node["includes"] = bundle.main, encoder.encode_here(bundle.includes)
        node["files"] = [[name, encoder.attach(name, data)] for name, data in bundle.files.items()]

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        obj = super().decode(node, decoder)
        files = {name: bytes(node.record.read(stored)) for name, stored in node["files"]}
        obj._unpack(hocon.Bundle(node["main"], files, decoder.decode(node["includes"])))
        return obj

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        """The live object comes to point at the stored copy. The file that it pointed at is left alone."""
        if vars(live).keys() != {"_origin"} or not has_tag(node, self.tag):
            return matcher.replace(live, node, path)
        matcher.pair(live, node, path)
        return matcher.add(Update(path, live, _point_at, (AsStored(node),)))

    def are_equal(self, live: Any, loaded: Any) -> bool:
        ours, theirs = (each._checked_origin().read(hocon.bundle) for each in (live, loaded))
        return bool(ours.files == theirs.files)


def _point_at(live: ConfigFileRecordable, loaded: ConfigFileRecordable) -> None:
    vars(live).update(vars(loaded))
