"""Make a checkpoint of what another tool, or an older program, wrote. The source is only read."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path, PurePosixPath

from recordable.api.save import save_content
from recordable.check import hooks
from recordable.engine.encode import Content
from recordable.errors import MismatchError, NotFoundError, storage_errors
from recordable.format import layout
from recordable.logs import warn
from recordable.settings import resolve
from recordable.tools.convert import accelerate, dcp, hugging_face, older, trainer
from recordable.tools.convert.files import read_file
from recordable.tools.convert.source import Source
from recordable.tools.copy import check_is_free
from stores import Location

_FOLDERS = {
    "dcp": (dcp.is_dcp, dcp.read_dcp),
    "trainer": (trainer.is_trainers, trainer.read_trainer),
    "accelerate": (accelerate.is_accelerates, accelerate.read_accelerate),
    "huggingface": (hugging_face.is_model, hugging_face.read_model),
}
"""How to tell each kind, and how to read it. A training folder holds a model too, so it comes before that."""


def convert_location(origin: Location, target: Location, *, replace: bool) -> str:
    """Convert under the enclosing `options`. Return the kind of source, as `--json` calls it."""
    origin, target, chosen = hooks.source(origin), hooks.destination(target), resolve()
    with ExitStack() as downloads:
        with storage_errors(f"convert {origin}"):
            _check_apart([origin], target)
            if not replace:
                check_is_free(target)
            source = Source.at(origin, downloads)
            kind, content = _read(source, origin)
            _check_apart([source.folder / name for name in source.taken], target)  # They may be links.
        if notes := source.remarks():
            warn(" ".join(notes))
        metadata = {**source.metadata, **(chosen.metadata or {})}
        save_content(content, target, replace=True, metadata=metadata)  # type: ignore[arg-type]
    return kind


def _read(source: Source, origin: Location) -> tuple[str, Content]:
    if origin == source.folder:
        return _read_folder(source)
    if origin.name.endswith(hugging_face.INDEX):
        return "huggingface", Content(hugging_face.read_weights(source, origin.name))
    file = read_file(source, origin.name)
    source.metadata.update(file.metadata)
    return file.kind, Content(file.value)


def _read_folder(source: Source) -> tuple[str, Content]:
    if content := older.read_older(source):
        return "older", content
    for kind, (is_of_kind, read) in _FOLDERS.items():
        if is_of_kind(source):
            return kind, Content(read(source))
    raise NotFoundError(
        f"{source.folder} was not written by save_pretrained, torch.distributed.checkpoint, Trainer, "
        "accelerate or a codenets-style program.",
        file=source.folder,
        remedy="To convert a file or a folder in it, name that.",
    )


def _check_apart(sources: Iterable[Location], target: Location) -> None:
    theirs = _real(target)
    for source in sources:
        ours = _real(source)
        if theirs.is_relative_to(ours) or (ours.is_relative_to(theirs) and layout.all_saves(target.list())):
            raise MismatchError(
                f"Saving to {target} could change {source}.", file=target, remedy="Use a folder elsewhere."
            )


def _real(location: Location) -> PurePosixPath:
    is_local = location.local_path is not None
    return PurePosixPath(Path(os.path.realpath(location.path)).as_posix() if is_local else str(location))
