"""What the state of a Hugging Face `datasets` stream leaves out. All use of its private names is here."""

from __future__ import annotations

import sys
from typing import Any

from torch.utils.data import IterableDataset

_MOST_PARTS = 1000  # A longer list in a dataset holds samples or file names, and is slow to search.
_MAPPING = ("MappedExamplesIterable", "FilteredExamplesIterable")


def is_hub_stream(dataset: object) -> bool:
    module = sys.modules.get("datasets.iterable_dataset")
    return module is not None and isinstance(dataset, module.IterableDataset)


def state_loses_samples(dataset: object) -> bool:
    """Whether it is or wraps a stream that `datasets` cannot resume exactly."""
    return any(_holds_samples_back(stream._ex_iterable) for stream in _streams_in(dataset))


def forget_loaded_states(dataset: object) -> None:
    """Left alone, a stream goes back to a loaded state in every pass, until its epoch changes."""
    for stream in _streams_in(dataset):
        stream.load_state_dict({})


def _holds_samples_back(stage: Any) -> bool:
    formatting = getattr(stage, "formatting", None)
    maps_tables = getattr(stage, "batched", False) and formatting is not None and formatting.is_table
    kind = type(stage).__name__
    if (
        maps_tables
        or kind == "BufferShuffledExamplesIterable"
        or (kind in _MAPPING and _mapping_reads_ahead())
    ):
        return True
    inputs = [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", [])
    return any(map(_holds_samples_back, inputs))


def _mapping_reads_ahead() -> bool:
    """Before 5.1, the state after `map` or `filter` can be that of the end of a table that is only partly read."""
    return tuple(map(int, sys.modules["datasets"].__version__.split(".")[:2])) < (5, 1)


def _streams_in(dataset: object) -> list[Any]:
    """A user's dataset that tokenizes or packs a stream usually passes its state on, faults and all."""
    found = {id(dataset): dataset}
    waiting = [dataset]
    while waiting:
        for part in _attributes_of(waiting.pop()):
            if id(part) not in found and (
                isinstance(part, IterableDataset) or hasattr(type(part), "state_dict")
            ):
                found[id(part)] = part
                waiting.append(part)
    return list(filter(is_hub_stream, found.values()))


def _attributes_of(owner: object) -> list[object]:
    parts: list[object] = []
    for value in getattr(owner, "__dict__", {}).values():
        if isinstance(value, list | tuple | dict) and len(value) <= _MOST_PARTS:
            parts += value.values() if isinstance(value, dict) else value
        else:
            parts.append(value)
    return parts
