"""Folders of `codenets`-style programs."""

from __future__ import annotations

from contextlib import suppress

from recordable.api.load import load
from recordable.api.open import NoManifestError, find
from recordable.engine.encode import BARE_MAPPING, Content
from recordable.errors import MismatchError
from recordable.format import layout
from recordable.protocol.functions import runtime_load_recordable_mapping
from recordable.tools.convert.source import Source


def read_older(source: Source) -> Content | None:
    """None if the folder is not one of those."""
    folder = source.folder
    with suppress(NoManifestError):
        find(folder)
        raise MismatchError(
            f"{folder} is already a checkpoint or a run, so there is nothing to convert.",
            file=folder,
            remedy="Use `recordable copy` to move it.",
        )
    with suppress(NoManifestError):
        content = Content(load(folder))  # type: ignore[arg-type]
        source.taken.update(
            name for name, is_folder in folder.list() if is_folder and layout.is_class_folder(name)
        )
        return content
    with suppress(NoManifestError):
        if records := runtime_load_recordable_mapping(folder):  # type: ignore[arg-type]
            source.taken.update(records)
            return Content(records, bare_name=BARE_MAPPING)
    return None
