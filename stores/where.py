"""From what a user calls a place to a `Location`."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from stores.local import LocalStore
from stores.location import Location

# A scheme has two letters or more, which tells it from a Windows drive.
_URL = re.compile(r"([a-z][\w+.-]+::)*[a-z][\w+.-]+://", re.IGNORECASE)
_FILE_URL = re.compile(r"(?:file|local):(?://(?:localhost(?=/))?|(?=/))(?:/(?=[a-z]:/))?(.*)", re.I | re.S)
_MANGLED_URL = re.compile(r"^([a-z][a-z0-9+]+):[/\\]|[/\\](gs|gcs|s3a?|az|abfss?|memory):[/\\]", re.I)

_LOCAL = LocalStore()


def locate(
    where: str | os.PathLike[str] | Location, storage_options: Mapping[str, Any] | None = None
) -> Location:
    """The store and the path that `where` names. Only a chain of URLs, such as an archive's, is opened for that."""
    if isinstance(where, Location):
        return where
    if not isinstance(storage_options, Mapping | None):
        raise TypeError(f"storage_options must be a mapping, not {type(storage_options).__name__}")
    text = _text_of(where)
    if file_url := _FILE_URL.match(text):
        text = unquote(file_url[1])
    elif _URL.match(text):
        from stores.remote import locate_url  # fsspec is slow to import

        return locate_url(text, {**getattr(where, "storage_options", {}), **(storage_options or {})})
    return Location(_LOCAL, _absolute(text))


def _text_of(where: object) -> str:
    if isinstance(where, str):
        return where
    # The cloud paths of universal_pathlib and cloudpathlib print as their URL, while os.fspath
    # refuses them or downloads a copy.
    if (isinstance(where, os.PathLike) or hasattr(where, "storage_options")) and _URL.match(str(where)):
        return str(where)
    if isinstance(where, os.PathLike):
        return os.fsdecode(where)
    raise TypeError(f"expected a path or a URL (a str or an os.PathLike), not {type(where).__name__}")


def _absolute(text: str) -> str:
    if not text:
        raise ValueError('the path is empty; the current folder is "."')
    if "\0" in text:
        raise ValueError("the path holds a null character")
    if mangled := _MANGLED_URL.search(text):
        scheme = mangled[1] or mangled[2]
        raise ValueError(
            f'the path holds "{scheme}:/", so it looks like a URL that lost a slash, as URLs do in '
            f'pathlib.Path. Pass the URL as a string: "{scheme}://..."'
        )
    path = Path(os.path.expanduser(text)).absolute()
    # Dropping "link/.." as text would name another place than the operating system does.
    return (Path(os.path.realpath(path)) if ".." in path.parts else path).as_posix()
