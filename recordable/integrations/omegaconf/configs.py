"""`DictConfig` and `ListConfig`, each stored as its plain values, with its flags and types beside them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, ListConfig

from recordable.codecs.python.entries import check_positions, match_entries
from recordable.engine.builder import Fields
from recordable.engine.codec import Codec, Decoder, Encoder, Folder, Matcher
from recordable.engine.live import are_equal, is_unchanged
from recordable.engine.plan import Build, Entries, Keep, Replace, Turn, Update, Value
from recordable.engine.registry import codec
from recordable.format.nodes import container_base, has_field, has_tag, is_plain
from recordable.format.records import Node, Tagged
from recordable.integrations.omegaconf import legacy, private, schema
from recordable.integrations.omegaconf.parents import attach, parents_of
from recordable.integrations.omegaconf.readable import as_yaml
from recordable.integrations.omegaconf.tree import holders, node_at, plain, raw_entries, walk
from recordable.names import full_classname
from recordable.paths import TreePath

_CLASSES = {full_classname(cls): cls for cls in (DictConfig, ListConfig)}


@codec
class ConfigCodec(Codec):
    tag = "omegaconf.config"
    types = (DictConfig, ListConfig)
    takes_subclasses = is_config = True
    checks_ties = True  # A part that a module holds is also stored inside the whole.

    def folder(self, obj: Any) -> Folder:
        """Each layer that Hydra builds may hold a list, such as the size of its kernel."""
        return Folder.ALWAYS if isinstance(obj, DictConfig) else Folder.AS_ENTRY

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        if type(obj) in self.types:
            node["type"] = full_classname(type(obj))
        else:
            node["class"] = encoder.name(type(obj))
        values, parents = plain(obj), parents_of(obj)
        with encoder.scope(allows_code_gaps=True):
            node["values"] = encoder.encode_here(values)
            if parents:
                node["parents"] = encoder.encode([each.values() for each in parents], "parents")
            if attributes := private.extra_attributes(obj):
                node["attributes"] = encoder.encode_fields(attributes)
        with encoder.scope(allows_gaps=False):
            node["state"] = state = {
                "flags": encoder.encode_items(_flags(obj)),
                "types": schema.encode_types(obj, encoder),
            }
            if parents:
                state["parents"] = [
                    [encoder.encode_items(keys), holds, schema.encode_types(config, encoder, needed)]
                    for config, needed, keys, holds in parents
                ]
        if encoder.is_root(node):
            node["yaml"] = encoder.attach("config.yaml", as_yaml(values))
        encoder.at_the_end(_link_to_whole, obj, node)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        cls = decoder.importer.resolve_class(node["class"]) if "class" in node else _CLASSES[node["type"]]
        state = decoder.decode(node["state"])
        if "whole" in state and type(part := node_at(state["whole"], state["keys"])) is cls:
            return part
        config = decoder.remember(node, private.blank(cls))
        vars(config).update(decoder.decode_fields(node.get("attributes", {})))
        lower = _build(config, decoder.decode(node["values"]), state["types"])
        parents = zip(decoder.decode(node.get("parents", [])), state.get("parents", []), strict=True)
        for values, (keys, holds, types) in parents:
            parent = _build(
                private.blank(DictConfig if isinstance(values, dict) else ListConfig), values, types
            )
            attach(lower, parent, keys, holds)
            lower = parent
        for keys, name, value in state["flags"]:
            private.set_flag(node_at(config, keys), name, value)
        return config

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        """A plain dict or list fits too, which is how the configs inside a config are stored."""
        if not (has_tag(node, self.tag) or (has_tag(node, "object") and legacy.fits(live, node, matcher))):
            return _match_values(live, node, path, matcher)
        if matcher.first_source(id(live), node) is not node:  # One config in the target, but stored as two.
            return matcher.replace(live, node, path)
        if node.tag == self.tag:
            values, types = node["values"], node["state"]["types"]
        else:
            values, types = legacy.translate(live, node, path, matcher)
        if not _fits(live, values):
            return matcher.replace(live, node, path)
        if not matcher.means(str(node.class_name), type(live)):
            matcher.different(path)
        matcher.pair(live, node, path)
        _match_types(live, types, path, matcher)
        return _match_values(live, values, path, matcher)

    def entries(self, live: Any) -> Mapping[Any, Any]:
        return raw_entries(live)

    def live_part(self, live: Any, name: str) -> Any:
        if name == "values":
            return private.raw(live)
        if name == "parents":
            return [each.values() for each in parents_of(live)]
        return live.__getstate__() if name == "attributes" else super().live_part(live, name)

    def is_bookkeeping(self, live: Any, name: object) -> bool:
        return name == "state"

    def settings(self, live: Any) -> Mapping[Any, Any]:
        entries = raw_entries(live).items()
        return {key: plain(each) if isinstance(each, ListConfig) else each for key, each in entries}

    def are_equal(self, live: Any, loaded: Any) -> bool:
        ours, theirs = ([plain(each), self.live_part(each, "parents")] for each in (live, loaded))
        return are_equal(ours, theirs)


def _flags(config: Any) -> list[list[Any]]:
    """A part takes along those that it inherits, such as Hydra's `struct`."""
    return [
        [list(keys), name, value]
        for keys, node in walk(config)
        for name, value in private.flags_of(node, inherited=not keys).items()
    ]


def _link_to_whole(part: Any, node: Fields, encoder: Encoder) -> None:
    """If a config around it is stored too, they load as one tree. That is known only when all else is encoded."""
    for whole, keys in reversed(list(holders(part))):
        if keys and (encoder.node_of(whole) or {}).get("$") == ConfigCodec.tag:
            node["state"] |= {"whole": encoder.encode_here(whole), "keys": encoder.encode_items(keys)}
            return


def _build(config: Any, values: Any, types: list[Any]) -> Any:
    schema.set_types(private.fill(config, values), schema.decode_types(types))
    return config


def _fits(live: Any, values: Node) -> bool:
    base = "dict" if isinstance(live, DictConfig) else "list"
    return container_base(values) == base and not has_field(values, "class") and private.raw(live) is live


def _match_values(live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
    if not _fits(live, node):
        return matcher.replace(live, node, path)
    matcher.pair(live, node, path)
    current = raw_entries(live)
    matcher.supply(list(current), deeply=True)
    matched = match_entries(current, matcher.entries(node), path, matcher, by_name=False).values
    # As a `Replace`, a number would count as restored even if another mention of this config then set another.
    values = {
        key: Keep(each.node) if isinstance(each, Replace) and is_plain(each.node) else each
        for key, each in matched.items()
    }
    if isinstance(live, ListConfig):
        matcher.defer(check_positions, Entries(values), path, matcher)
    for key in current if private.has_fixed_keys(live) else ():
        if key not in values:  # The script has gained it since, and would fail without it.
            values[key] = Keep(current[key])
            matcher.different((*path, key))
    return matcher.add(Update(path, live, _refill, (Entries(values),)))


def _refill(live: Any, values: dict[Any, Any]) -> None:
    if not is_unchanged(raw_entries(live), values):
        private.forget_dependent_results(live)
    private.set_entries(live, values)


def _match_types(live: Any, types: list[Any], path: TreePath, matcher: Matcher) -> None:
    """They decide what an interpolation is converted to, and which class `to_object` builds."""
    schema.lend_classes(live, types, matcher)
    matcher.supply(live, deeply=True)
    selected = [each for each in types if matcher.selects((*path, *matcher.load(*each[0])))]
    if selected:
        matcher.add(Update(path, live, _retype, (Build(selected),), Turn.COMPLETE))


def _retype(live: Any, types: list[Any]) -> None:
    schema.set_types(live, schema.decode_types(types))
