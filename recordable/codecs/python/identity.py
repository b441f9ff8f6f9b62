"""Objects that say who a process is. They are stored as rank 0 has them, so a restore must not fill those fields.

They are known by their types alone: a field called `rank` may be that of an adapter.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable

from recordable.engine.codec import Decoder, Matcher
from recordable.format.nodes import has_tag
from recordable.format.records import Node, Tagged, gap_in

_WHOLE = {
    ("accelerate", "PartialState"),
    ("accelerate", "AcceleratorState"),
    ("torch", "DeviceMesh"),
    ("multiprocessing", "_ConnectionBase"),  # Release 1.0 stored its file descriptor.
    ("lightning", "ClusterEnvironment"),
    ("lightning_fabric", "ClusterEnvironment"),
}
_FIELDS: dict[tuple[str, str], Collection[str]] = {
    ("torch", "DistributedSampler"): ("rank", "num_replicas", "num_samples", "total_size"),
    ("accelerate", "BatchSamplerShard"): ("process_index", "num_processes"),
    ("accelerate", "IterableDatasetShard"): ("process_index", "num_processes"),
    ("transformers", "TrainingArguments"): ("distributed_state", "local_rank", "_n_gpu", "_setup_devices"),
}
_NAMES = {name for _, name in (*_WHOLE, *_FIELDS)}
_REASON = "it belongs to this process"


def _listed(value: object) -> list[tuple[str, str]]:
    bases = (base for base in type(value).__mro__ if base.__name__ in _NAMES)
    return [(base.__module__.partition(".")[0], base.__name__) for base in bases]


def is_listed(class_name: str) -> bool:
    """Whether the ranks are meant to differ in an object of this stored class."""
    return (class_name.partition(".")[0], class_name.rpartition(".")[2]) in {*_WHOLE, *_FIELDS}


def is_of_the_process(value: object) -> bool:
    """Whether all of it says who this process is."""
    return not _WHOLE.isdisjoint(_listed(value))


def says_who(value: object, attribute: Hashable) -> bool:
    return any(each in _WHOLE or attribute in _FIELDS.get(each, ()) for each in _listed(value))


def spare_identity(live: object, node: Node, matcher: Matcher) -> None:
    """Make gaps of what says who the saving process was, with the live values for them."""
    if not (has_tag(node, "object") and _listed(live)):
        return
    if is_of_the_process(live):
        node.replace_with(gap_in(node.record, _REASON))
        matcher.stand_in(live, node)
        return
    stored = node.get("attributes", {})
    for name in [name for name in stored if says_who(live, name)]:
        if name in vars(live):
            stored[name] = gap_in(node.record, _REASON)
            matcher.stand_in(vars(live)[name], stored[name])
        else:
            del stored[name]


def warn_if_anothers(built: object, node: Tagged, decoder: Decoder) -> None:
    """For a new object, which a restore has made where the target had none to take the fields from."""
    context = decoder.context
    if context.has_other_ranks and decoder.device is None and context.outer is None and _listed(built):
        stored = [each for name, each in node.get("attributes", {}).items() if says_who(built, name)]
        if any(each not in (None, -1) and not has_tag(each, "gap") for each in stored):
            context.warn_once(
                "identity",
                f"A {type(built).__name__} has been made as the first rank saved it, so it has that rank's "
                "number. Create it before you restore, so that it keeps the rank of this process.",
            )
