"""Objects that say who a process is. They are stored as rank 0 has them, so a restore must not fill those fields.

They are known by their types alone: a field called `rank` may be that of an adapter.
"""

from __future__ import annotations

from collections.abc import Container

from recordable.format.records import Node, gap_in, has_tag

_WHOLE = {
    ("accelerate", "PartialState"),
    ("accelerate", "AcceleratorState"),
    ("torch", "DeviceMesh"),
    ("lightning", "ClusterEnvironment"),
    ("lightning_fabric", "ClusterEnvironment"),
}
_FIELDS: dict[tuple[str, str], Container[str]] = {
    ("torch", "DistributedSampler"): ("rank", "num_replicas", "num_samples", "total_size"),
    ("accelerate", "BatchSamplerShard"): ("process_index", "num_processes"),
    ("accelerate", "IterableDatasetShard"): ("process_index", "num_processes"),
    ("transformers", "TrainingArguments"): ("distributed_state", "local_rank", "_n_gpu", "_setup_devices"),
}
_NAMES = {name for _, name in (*_WHOLE, *_FIELDS)}


def _listed(cls: type) -> list[tuple[str, str]]:
    return [
        (base.__module__.partition(".")[0], base.__name__) for base in cls.__mro__ if base.__name__ in _NAMES
    ]


def is_of_the_process(live: object) -> bool:
    """Whether all of it says who this process is."""
    return not _WHOLE.isdisjoint(_listed(type(live)))


def spare_identity(live: object, node: Node) -> None:
    """Take out of the node the fields that say who this process is."""
    for fields in filter(None, map(_FIELDS.get, _listed(type(live)))):
        if has_tag(node, "object") and (stored := node.get("attributes")):
            for name in [name for name in stored if name in fields]:
                if name in vars(live):
                    stored[name] = gap_in(node.record, "it is this process's own")
                else:
                    del stored[name]
