"""Folders of torch.distributed.checkpoint. Each tensor is put together from the boxes that the ranks wrote.

`.metadata` is a pickle of torch's `Metadata`. Only this file knows the fields of its private `storage_data`.
"""

from __future__ import annotations

import math
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

from recordable.errors import UnsupportedError, damaged, needs_pickle
from recordable.format.arrays import Box
from recordable.settings import resolve
from recordable.tools.convert.file_tensor import FileTensor, SourceFile
from recordable.tools.convert.source import Source
from recordable.tools.convert.state_dicts import mend_flattened
from recordable.tools.convert.torch_file import read_embedded, unpickling

_METADATA = ".metadata"
_RESAVE = "Load it with torch.distributed.checkpoint, and save that state with `recordable.save`."


def is_dcp(source: Source) -> bool:
    return bool(source.matching(r"\.metadata|.*\.distcp"))


def read_dcp(source: Source) -> dict[str, Any]:
    """Return the state that was saved, nested as it was."""
    metadata = _read_metadata(source)
    names = sorted({place.relative_path for place in metadata.storage_data.values()})
    source.require(names, listed_in=_METADATA)
    files = {name: SourceFile.of(source.take(name)) for name in names}
    items = {
        (index.fqn, index.offset): _read_item(source, files[place.relative_path], place)
        for index, place in metadata.storage_data.items()
    }
    paths, state = metadata.planner_data or {}, dict[str, Any]()
    for key, described in metadata.state_dict_metadata.items():
        value = _join(source, key, described, items) if hasattr(described, "chunks") else items[key, None]
        _put(state, paths.get(key, (key,)), value)
    mend_flattened(state, source)
    return state


def _read_metadata(source: Source) -> Any:
    name = source.folder / _METADATA
    if _METADATA not in source.names and source.matching(r"__\d+\.metadata"):
        problem = (
            f"{source.folder} was saved with use_collectives=False, so nothing says what its ranks add up to."
        )
        raise UnsupportedError(problem, file=source.folder, remedy=_RESAVE)
    file = source.take(_METADATA)
    if not resolve().allow_pickle:
        raise needs_pickle(f"{name} is a pickle, and unpickling it can run any code.", file=name)
    with unpickling(name):
        metadata = pickle.loads(file.read_bytes())
    if not isinstance(getattr(metadata, "storage_data", None), dict):
        raise damaged(name, "is not the metadata of torch.distributed.checkpoint")
    return metadata


def _read_item(source: Source, file: SourceFile, place: Any) -> Any:
    """Each box and each other value was written with `torch.save`."""
    name = source.folder / place.relative_path
    if place.offset + place.length > file.size:
        raise damaged(name, "is cut short")
    if transforms := getattr(place, "transform_descriptors", None):
        problem = f"{name} was written with the extension {', '.join(transforms)}."
        raise UnsupportedError(problem, file=name, remedy=_RESAVE)
    return read_embedded(file, name, place.offset, place.length)


def _join(source: Source, key: str, described: Any, items: Mapping[Any, Any]) -> Any:
    dtype, shape = str(described.properties.dtype).removeprefix("torch."), tuple(described.size)
    boxes = [
        Box(tuple(each.offsets), tuple(each.sizes)) for each in described.chunks if math.prod(each.sizes)
    ]
    if not _cover(boxes, shape) or any((key, box.starts) not in items for box in boxes):
        raise damaged(source.folder / _METADATA, f"lists shards of {key} that do not add up to it")
    pieces = []
    for box in boxes:
        if not isinstance(shard := items[key, box.starts], FileTensor):
            if len(boxes) == 1:
                return shard
            problem = f"The shards of {key} in {source.folder} are not ordinary tensors."
            raise UnsupportedError(problem, path=key, file=source.folder, remedy=_RESAVE)
        if (shard.dtype, shard.shape) != (dtype, box.sizes):
            raise damaged(source.folder / _METADATA, f"does not agree with the files about {key}")
        pieces.append(shard.pieces[0]._replace(box=box))
    return FileTensor(dtype, shape, pieces)


def _cover(boxes: Sequence[Box], shape: Sequence[int]) -> bool:
    """Whether the boxes hold each element once: they lie inside, add up, and each overlaps only itself."""
    import numpy as np

    starts, sizes = np.array(boxes, np.int64).reshape(len(boxes), 2, len(shape)).swapaxes(0, 1)
    ends = starts + sizes
    overlaps = sum(
        ((starts < end) & (start < ends)).all(1).sum() for start, end in zip(starts, ends, strict=True)
    )
    is_inside = (starts >= 0).all() and (ends <= shape).all()
    return bool(is_inside and sizes.prod(1).sum() == math.prod(shape) and overlaps == len(boxes))


def _put(container: Any, path: Sequence[str | int], value: Any) -> None:
    """A number is a place in a list. Only an empty dict leaves no trace, so that is what fills a hole in one."""
    key, *rest = path
    if isinstance(key, int):
        container += [{} for _ in range(key + 1 - len(container))]
    if not rest:
        container[key] = value
        return
    if not (container[key] if isinstance(key, int) else container.get(key)):
        container[key] = [] if isinstance(rest[0], int) else {}
    _put(container[key], rest, value)
