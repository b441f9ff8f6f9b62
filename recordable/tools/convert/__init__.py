"""Make a checkpoint of what another tool, or an older program, wrote. The source is only read."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import Any

from recordable.api.save import save_content
from recordable.check import hooks
from recordable.engine.encoder import Content
from recordable.errors import MismatchError, NotFoundError, storage_errors
from recordable.format import layout
from recordable.logs import warn
from recordable.settings import Where, passed_on, resolve
from recordable.tools.convert import accelerate, dcp, hugging_face, older, trainer
from recordable.tools.convert.files import read_file
from recordable.tools.convert.source import Source
from recordable.tools.copy import check_is_free
from stores import Location, locate

_FOLDERS = {
    "dcp": (dcp.is_dcp, dcp.read_dcp),
    "trainer": (trainer.is_trainers, trainer.read_trainer),
    "accelerate": (accelerate.is_accelerates, accelerate.read_accelerate),
    "huggingface": (hugging_face.is_model, hugging_face.read_model),
}
"""How to tell each kind, and how to read it. A training folder holds a model too, so it comes before that."""


def convert(
    src: Where,
    dst: Where,
    *,
    allow_pickle: bool | None = None,
    trusted: Iterable[str] = (),
    replace: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Make a checkpoint of what another tool wrote, without holding its tensors in memory.

    The source is never changed, and nothing is written unless it is complete. One warning names whatever in it
    is not converted, such as a tokenizer.

    Args:
        src: The path or URL of a `torch.save` or safetensors file, a Hugging Face model or adapter folder, a
            folder of torch.distributed.checkpoint, `Trainer` or accelerate, or that of an older program.
        dst: The path or URL of the new checkpoint's folder.
        allow_pickle: Unpickle more than weights, which can run any code. torch.distributed.checkpoint needs it.
        trusted: Packages or full names that an older program's folder may import.
        replace: Overwrite the checkpoint in `dst`.
        storage_options: Passed to the fsspec file system of each URL.

    Returns:
        None. `restore` puts the new checkpoint into the live objects.

    Raises:
        NotFoundError: There is nothing to convert, or the folder lacks a file. `file` is the missing one.
        CorruptError: A file of the source is damaged.
        UntrustedError: The source needs `allow_pickle` or `trusted`.
        UnsupportedError: The source, or a value in it, is of a kind that cannot be converted.
        MismatchError: `dst` holds a checkpoint and `replace` is not set, or writing it could change `src`.
        StorageError: The disk or the service failed, or the source changed meanwhile.

    Example:
        >>> torch.save(torch.nn.Linear(4, 2).state_dict(), "weights.pt")
        >>> recordable.convert("weights.pt", "converted")
        >>> report = recordable.restore(torch.nn.Linear(4, 2), "converted")
    """
    chosen = resolve(
        allow_pickle=allow_pickle, trusted=trusted, replace=replace, storage_options=storage_options
    )
    with passed_on(chosen):
        convert_location(locate(src, chosen.storage_options), locate(dst, chosen.storage_options))


def convert_location(origin: Location, target: Location) -> str:
    """Convert under the enclosing `options`. Return the kind of source, as `--json` calls it."""
    origin, target, chosen = hooks.source(origin), hooks.destination(target), resolve()
    with ExitStack() as downloads:
        with storage_errors(f"convert {origin}"):
            _check_apart([origin], target)
            if not chosen.replace:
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
        f"{source.folder} is no folder of Hugging Face, torch.distributed.checkpoint, Trainer or accelerate, "
        "and holds no records of an older program.",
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
