"""Bring the weights that are stored for a live model under its names, and into its layout."""

from __future__ import annotations

from recordable.codecs.torch.translation import Translation
from recordable.codecs.torch.values import constant_name
from recordable.engine.codec import Matcher
from recordable.engine.upgrades import earlier_version
from recordable.format.nodes import has_field
from recordable.format.records import Node, Tagged, follow
from recordable.integrations.transformers import private
from recordable.integrations.transformers.upgrade.keys import Fusion, Keys
from recordable.integrations.transformers.upgrade.layers import Layer
from recordable.integrations.transformers.upgrade.settings import show_as_now


def translate(part: Translation, matcher: Matcher) -> None:
    """A model that this version saved has the live names. A bare `state_dict` may have any version's."""
    is_earlier = earlier_version("transformers", matcher.context) is not None
    if part.node is not None and not is_earlier:
        return
    if part.node is None and _fits(part):
        return
    keys = Keys(part.module, part.live)
    _convert_weights(part, keys, matcher)
    if part.node is not None:
        show_as_now(Layer("", part.node), part, keys, matcher)


def _fits(part: Translation) -> bool:
    nodes = {name: follow(each) for name, each in part.stored.items()}
    return nodes.keys() == part.live.keys() and all(
        each["shape"] == list(getattr(part.live[name], "shape", ()))
        for name, each in nodes.items()
        if has_field(each, "shape")
    )


def _convert_weights(part: Translation, keys: Keys, matcher: Matcher) -> None:
    model, stored, conversion = part.module, part.stored, keys.convert(part.stored)
    computed = {name for name, _ in model.named_buffers(remove_duplicate=False)} - part.live.keys()

    def is_obsolete(name: str) -> bool:
        is_known = private.may_be_left_over(model, name) or keys.name_among(name, computed) is not None
        return is_known and not has_field(follow(stored[name]), "parameter")

    part.stored = {name: stored[name] for name in conversion.left_over if not is_obsolete(name)}
    part.stored |= {new: stored[old] for old, new in conversion.renamed.items()}
    moved = (new for old, new in conversion.renamed.items() if not (new.endswith(old) or old.endswith(new)))
    matcher.moved.update(id(part.live[name]) for name in moved if name in part.live)
    for fusion in conversion.fusions:
        part.stored |= _fused(fusion, part, matcher)
    part.optional |= {name for name in part.live if private.may_be_absent(model, name)}


def _fused(fusion: Fusion, part: Translation, matcher: Matcher) -> dict[str, Node]:
    """No optimizer's state carries over from its sources, not even by position."""
    matcher.orphans.update(map(id, fusion.nodes))
    nodes: dict[str, Node] = {}
    for name, tensor in fusion.load(matcher.context, "cpu").items():
        fields = {"of": None, "dtype": constant_name(tensor.dtype), "shape": list(tensor.shape)}
        nodes[name] = node = Tagged("torch.member", fields, fusion.nodes[0].record, is_checked=True)
        matcher.stand_in(tensor, node, is_live=False)
        if part.node is not None:  # Beside a bare `state_dict`, an optimizer may have had them fused already.
            matcher.orphans.add(id(part.live.get(name)))
    return nodes
