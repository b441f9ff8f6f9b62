"""Configs as dicts, without the library whose classes they had."""

from __future__ import annotations

import functools
import re
from typing import Any

from recordable import hocon
from recordable.errors import damaged
from recordable.format import strict_json
from recordable.format.records import Node, Record, Tagged, follow
from recordable.hocon.scalars import SCALARS

_TREES = ("pyhocon.tree", "config.tree")
_OMEGACONF_OBJECT = re.compile(r"omegaconf\.(\w+config\.\w+Config|(nodes|base)\.\w+Node)")
"""Release 1.0 stored a config, and each value in it, by its attributes."""

_AS_WRITTEN = ("relativedelta", "unquoted", "none_value", "config_list")
"""The tags of a `config.conf` for types of pyhocon and dateutil."""


def is_config(node: Tagged) -> bool:
    if node.tag == "object":
        return bool(_OMEGACONF_OBJECT.fullmatch(node["class"])) and "attributes" in node
    return node.tag in (*_TREES, "omegaconf.config")


def values_of(config: Tagged) -> Node:
    if config.tag in _TREES:
        return _tree(config.record, config["config"], config.record.read(config["config"]))
    if config.tag == "object":
        return follow(config["attributes"].get("_val", config["attributes"].get("_content")))
    return follow(config["values"])


def older_tree(record: Record, path: str) -> Node:
    """An older program wrote HOCON proper, where we write JSON."""
    return _tree(
        record, path, hocon.dump_tree(hocon.parse_stored(bytes(record.read(path)), _file(record, path)))
    )


def _tree(record: Record, path: str, data: bytes | bytearray) -> Node:
    try:
        tree: Node = strict_json.loads(data, functools.partial(_value, record))
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise damaged(_file(record, path), f"is malformed ({error!r})") from error
    return tree


def _value(record: Record, fields: dict[str, Any]) -> Any:
    """Return the node for one JSON object of a `config.conf`. A value that holds no other is its own node."""
    tag = fields.pop("$", "tree")
    if tag in ("tree", "root"):
        return {key[1:] if set(key) == {"$"} else key: each for key, each in fields.items()}
    value = fields["value"]
    if tag in _AS_WRITTEN:
        return value
    if tag == "tuple":
        return Tagged("tuple", {"items": value}, record)
    if tag in ("set", "frozenset"):
        return Tagged("collection", {"class": f"builtins.{tag}", "base": tag, "items": value}, record)
    if tag in ("dict", "ordered_dict"):
        return Tagged("dict", {"pairs": value}, record)
    return SCALARS[tag].decode(value)


def _file(record: Record, path: str) -> str:
    return record.records.files.describe(record.resolve(path))
