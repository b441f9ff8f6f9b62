"""A plain `DataLoader`, as the arguments that would construct it, and torchdata's, as its position."""

from __future__ import annotations

import functools
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from recordable.checkpoint.records import Node, Tagged, tag_of
from recordable.codecs.python.comparing import is_same
from recordable.codecs.python.own import saves_itself
from recordable.codecs.python.stateful import ShellCodec, StatefulCodec, can_load_state, restore_state_dict
from recordable.engine.codec import Apply, Codec, Folder, Unstorable, add, codec_for
from recordable.engine.decoder import Decoder
from recordable.engine.encoder import Encoder
from recordable.engine.restorer import Restorer, keep
from recordable.paths import TreePath
from recordable.trust.vetted import vet

_SETTINGS = (
    *("dataset", "generator", "collate_fn", "num_workers", "worker_init_fn", "timeout", "prefetch_factor"),
    *("persistent_workers", "pin_memory", "in_order"),
)
_BUILT_IN = frozenset(vars(DataLoader([])))  # type: ignore[arg-type]
_GENERATORS = ("torch.generator", "numpy.generator", "numpy.random_state", "random")


def _arguments(loader: Any) -> dict[str, Any]:
    arguments = {name: getattr(loader, name) for name in _SETTINGS}
    context = loader.multiprocessing_context
    arguments["multiprocessing_context"] = context and context.get_start_method()
    if loader.batch_size is None and loader.batch_sampler is not None:
        return arguments | {"batch_sampler": loader.batch_sampler}
    if not isinstance(loader.dataset, IterableDataset):
        arguments["sampler"] = loader.sampler
    return arguments | {"batch_size": loader.batch_size, "drop_last": loader.drop_last}


def _additions(loader: Any) -> dict[str, Any]:
    """What a subclass, or the user, has put on it."""
    return {name: value for name, value in vars(loader).items() if name not in _BUILT_IN}


class DataLoaderCodec(Codec):
    tag = "torch.loader"

    def folder(self, obj: Any) -> Folder:
        return Folder.AS_ENTRY

    def encode(self, obj: Any, node: Tagged, encoder: Encoder) -> None:
        node["class"] = encoder.name(type(obj))
        with encoder.scope(allows_gaps=False, splits_records=False):
            node["attributes"] = encoder.encode_fields(_arguments(obj))
            if additions := _additions(obj):
                node["extra"] = encoder.encode_fields(additions)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        cls = decoder.importer.resolve_class(node["class"], DataLoader)
        loader = decoder.remember(node, cls.__new__(cls))
        vars(loader).update(decoder.decode_fields(node.get("extra", {})))
        DataLoader.__init__(loader, **decoder.decode_fields(node["attributes"]))
        return loader

    def restore(self, live: Any, node: Node, path: TreePath, restorer: Restorer) -> Apply:
        if tag_of(node) != self.tag:
            return restorer.wrong_kind(live, node, path)
        restorer.pair(live, node)
        parts, saved = _arguments(live) | _additions(live), node["attributes"] | node.get("extra", {})
        _plan_progress(live, parts, saved, path, restorer, set())
        return keep(live)


def _plan_progress(
    owner: object, parts: dict[str, Any], saved: Tagged, path: TreePath, restorer: Restorer, visited: set[int]
) -> None:
    """Restore what changes as a loader is used. Its data and settings stay, like the attributes of a module.

    They describe this process: a folder on this machine, or the rank of a `DistributedSampler`.
    """
    for name in {**saved, **parts}:
        place, live, node = (*path, name), parts.get(name), restorer.records.follow(saved.get(name))
        if isinstance(node, dict | list):
            if id(node) in visited:
                continue
            visited.add(id(node))
        if not restorer.selection.includes(place):
            continue
        if can_load_state(live) or codec_for(type(live)).tag in _GENERATORS or tag_of(node) in _GENERATORS:
            if live is None or node is None:
                (restorer.missing if node is None else restorer.unexpected)(place)
            else:
                restorer.plan(live, node, place)
        elif name == "epoch" and type(live) is type(node) is int:
            restorer.in_place(owner, functools.partial(setattr, owner, name, node))
        elif _is_alike(live, node, restorer):
            attributes = node.get("attributes", {})
            current = {key: value for key, value in vars(live).items() if key in attributes}
            _plan_progress(live, current, attributes, place, restorer, visited)
        elif not is_same(live, node, restorer):
            restorer.different(place)


def _is_alike(live: object, node: Node, restorer: Restorer) -> bool:
    is_object = tag_of(node) == "object" and hasattr(live, "__dict__")
    return is_object and restorer.source.importer.means(node["class"], type(live))


def _is_plain_loader(cls: type) -> bool:
    return issubclass(cls, DataLoader) and not (hasattr(cls, "state_dict") or saves_itself(cls))


class StatefulLoaderCodec(StatefulCodec, ShellCodec):
    tag = shell_tag = "torch.stateful_loader"

    def encode_structure(self, obj: Any, node: Tagged, encoder: Encoder) -> None:
        raise Unstorable("its position is stored, but not its dataset")

    def restore(self, live: Any, node: Node, path: TreePath, restorer: Restorer) -> Apply:
        return restore_state_dict(live, node, path, restorer)


def _is_stateful_loader(cls: type) -> bool:
    is_torchdata = any(base.__module__.startswith("torchdata.") for base in cls.__mro__)
    return issubclass(cls, DataLoader) and is_torchdata and not saves_itself(cls)


add(StatefulLoaderCodec(), when=_is_stateful_loader)
add(DataLoaderCodec(), when=_is_plain_loader)

vet("torch", r"utils\.data\.dataloader\.DataLoader")
