"""A plain `DataLoader`, as the arguments that would construct it, and torchdata's, as its position."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from recordable.codecs.python.custom_save import saves_itself
from recordable.codecs.python.identity import spare_identity
from recordable.codecs.python.stateful import ShellCodec, StatefulCodec, can_load_state, match_state_dict
from recordable.engine.builder import Fields
from recordable.engine.codec import Codec, Decoder, Encoder, Folder, Matcher, Unstorable
from recordable.engine.plan import Keep, Replace, Update, Value
from recordable.engine.registry import add, codec_for
from recordable.format.nodes import has_tag, is_plain
from recordable.format.records import Node, Tagged, follow
from recordable.names import module_name
from recordable.paths import TreePath
from recordable.plugins import is_namesake
from recordable.trust.allowlist import allow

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

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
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

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        if not has_tag(node, self.tag):
            return matcher.wrong_kind(live, node, path)
        matcher.pair(live, node, path)
        parts, saved = _arguments(live) | _additions(live), node["attributes"] | node.get("extra", {})
        _match_progress(live, parts, saved, path, matcher, set())
        return Keep(live)

    def live_part(self, live: Any, name: str) -> Any:
        return _arguments(live) if name == "attributes" else _additions(live)


def _match_progress(
    owner: object,
    parts: dict[str, Any],
    saved: Mapping[str, Node],
    path: TreePath,
    matcher: Matcher,
    visited: set[int],
) -> None:
    """Restore what changes as a loader is used. Its data and settings stay, like the attributes of a module.

    They describe this process: a folder on this machine, or the rank of a `DistributedSampler`.
    """
    for name in {**saved, **parts}:
        place, live, node = (*path, name), parts.get(name), follow(saved.get(name))
        if not is_plain(node):
            if id(node) in visited:
                continue
            visited.add(id(node))
        if not matcher.selects(place):
            continue
        if can_load_state(live) or codec_for(type(live)).is_generator or has_tag(node, *_GENERATORS):
            if live is None or node is None:
                (matcher.missing if node is None else matcher.unexpected)(place)
            else:
                matcher.match(live, node, place)
        elif name == "epoch" and type(live) is type(node) is int:
            matcher.add(Update(place, owner, setattr, (name, Replace(node, place))))
        elif (
            has_tag(node, "object") and hasattr(live, "__dict__") and matcher.means(node["class"], type(live))
        ):
            matcher.pair(live, node, place)
            spare_identity(live, node, matcher)
            attributes = node.get("attributes", {})
            current = {key: value for key, value in vars(live).items() if key in attributes}
            _match_progress(live, current, attributes, place, matcher, visited)


def _is_plain_loader(cls: type) -> bool:
    return issubclass(cls, DataLoader) and not (hasattr(cls, "state_dict") or saves_itself(cls))


class StatefulLoaderCodec(StatefulCodec, ShellCodec):
    tag = shell_tag = "torch.stateful_loader"

    def encode_structure(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        raise Unstorable("its position is stored, but not its dataset")

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        return match_state_dict(live, node, path, matcher)


def _is_stateful_loader(cls: type) -> bool:
    is_torchdata = any(module_name(base).startswith("torchdata.") for base in cls.__mro__)
    is_stateful = issubclass(cls, DataLoader) and is_torchdata and not is_namesake("torchdata")
    return is_stateful and not saves_itself(cls)


add(StatefulLoaderCodec(), when=_is_stateful_loader)
add(DataLoaderCodec(), when=_is_plain_loader)

allow("torch", r"utils\.data\.dataloader\.DataLoader")
