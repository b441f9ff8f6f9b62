"""Objects that store where their contents are, rather than the contents, as a Hugging Face dataset on disk does."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from recordable.engine.builder import Fields
from recordable.engine.codec import Encoder
from recordable.paths import show
from recordable.trust.origins import is_installed

_URL = re.compile(r"(s3a?|gs|gcs|az|abfss?|hdfs|hf)://")
_NAMES_A_FOLDER = re.compile(r"(root|dir|directory|folder|path)s?$", re.IGNORECASE)
_LISTS_OF_FIELDS = ("__dataclass_fields__", "__attrs_attrs__", "__pydantic_fields__")
_FIRST_ITEMS = 3
_MOST_IN_A_DATASET, _MOST_ELSEWHERE = 500, 20
_LONGEST = 1024


def note_external_files(obj: object, node: Fields, encoder: Encoder, *, is_dataset: bool) -> None:
    """Note a dataset that holds the path of a file or folder, or another object that stores a file's to reopen it.

    Most other objects that hold a path, such as a config, are whole without what it leads to.
    """
    if not is_dataset and _is_just_fields(obj):
        return
    texts = _texts(node, _MOST_IN_A_DATASET if is_dataset else _MOST_ELSEWHERE)
    if any(_is_file(text) or (is_dataset and _is_folder_or_url(key, text)) for key, text in texts):
        # Users know `data`, not `data/_data/blocks/0`.
        place = itertools.takewhile(lambda key: not str(key).startswith("_"), encoder.path)
        encoder.context.external[show(tuple(place))] = None


def _is_just_fields(obj: object) -> bool:
    """The usual kinds of config. Their libraries give them a `__getstate__` or `__reduce__` that keeps it all."""
    return isinstance(obj, SimpleNamespace) or any(hasattr(type(obj), name) for name in _LISTS_OF_FIELDS)


def _texts(node: Fields, most: int) -> Iterator[tuple[str, str]]:
    """The strings nearest to the top of a node, each with the name that it is under, less other objects'."""
    waiting: list[tuple[str, Any]] = [
        ("", node.get("attributes")),
        ("", node.get("state")),
        ("", node.get("call")),
    ]
    for key, value in itertools.islice(waiting, most):
        if isinstance(value, str) and len(value) < _LONGEST:
            yield key, value
        elif isinstance(value, list):
            waiting += [(key, each) for each in value[:_FIRST_ITEMS]]
        elif isinstance(value, dict) and "$" in value:
            waiting += [
                ("path" if value["$"] == "path" else key, value.get(name)) for name in ("value", "items")
            ]
        elif isinstance(value, dict):
            waiting += itertools.islice(value.items(), most)


def _is_file(text: str) -> bool:
    return ("." in text or os.sep in text) and os.path.isfile(text) and _is_users(text)


def _is_folder_or_url(key: str, text: str) -> bool:
    return bool(_URL.match(text) or (_NAMES_A_FOLDER.search(key) and os.path.isdir(text) and _is_users(text)))


def _is_users(path: str) -> bool:
    """What comes with a library, such as the XML of gymnasium's robots, is installed again with it."""
    return not is_installed(Path(path).resolve())
