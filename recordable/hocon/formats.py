"""Config files that are not HOCON. pyhocon parses many of them without complaint, but gives wrong values."""

from __future__ import annotations

import json
import re
import tomllib
from collections.abc import Callable, Iterable
from typing import Any

from pyhocon import ConfigList, ConfigParser, ConfigTree

from recordable.errors import UnsupportedError
from recordable.hocon import flat_yaml
from recordable.hocon.parser import parse_errors
from recordable.hocon.tree import set_root

_STRING = r'("(?:[^"\\\n]|\\.)*")'
_COMMENT = re.compile(rf"{_STRING}|(?://|#).*|/\*(?s:.*?)\*/")
_TRAILING_COMMA = re.compile(rf"{_STRING}|,(?=\s*[\]}}])")

Reader = Callable[[str, str], Any]
"""Takes a file's text and its name for messages, and returns dicts and lists of values."""


def reader_for(text: str, suffix: str) -> Reader | None:
    """Return the reader for a file's format, or None for HOCON."""
    suffix = suffix.lower()
    if _is_json(text):
        return lambda text, _: json.loads(text)
    if _is_json(_without_comments(text)):
        return _read_commented_json
    if suffix == ".toml":
        return lambda text, _: tomllib.loads(text)
    return flat_yaml.read if flat_yaml.is_yaml(text, suffix) else None


def parse_with(reader: Reader, text: str, name: str, *, resolve: bool) -> Any:
    """Parse one file into a tree or a list, as pyhocon's parser would return it."""
    with parse_errors(name):
        parsed = _converted(reader(text, name), name)
        if isinstance(parsed, ConfigTree):
            set_root(parsed, True)
        if resolve:
            ConfigParser.resolve_substitutions(parsed)
        return parsed


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict | list)
    except (ValueError, RecursionError):
        return False


def _without_comments(text: str) -> str:
    return _TRAILING_COMMA.sub(r"\1", _COMMENT.sub(r"\1 ", text))


def _read_commented_json(text: str, name: str) -> Any:
    """This is valid HOCON and not valid JSON, so two objects under one key are merged, as HOCON asks."""
    return json.loads(_without_comments(text), object_pairs_hook=lambda pairs: _tree(pairs, name))


def _converted(value: Any, name: str) -> Any:
    if type(value) is dict:
        return _tree(value.items(), name)
    return ConfigList(_converted(item, name) for item in value) if isinstance(value, list) else value


def _tree(pairs: Iterable[tuple[str, Any]], name: str) -> ConfigTree:
    """pyhocon reads each key as a path, so one with a dot or another special character is kept in quotes."""
    tree = ConfigTree()
    for key, value in pairs:
        spelled = key if ConfigTree.parse_key(key) == [key] else f'"{key}"'
        if ConfigTree.parse_key(spelled) != [spelled] or spelled.strip('"') != key:
            raise UnsupportedError(
                f"Cannot read {name}: a pyhocon ConfigTree cannot hold its key {key!r}.",
                file=name,
                remedy="Rename the key, or open `record.conf_file` with a parser for its format.",
            )
        tree.put(spelled, _converted(value, name))
    return tree
