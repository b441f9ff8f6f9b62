"""Decide for each stored model whether it loads as it was saved, or is rebuilt."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from transformers import PreTrainedModel

from recordable.engine.codec import Decoder
from recordable.engine.upgrades import Upgrade
from recordable.errors import RebuildError, UntrustedError
from recordable.format.nodes import has_kind, has_tag, walk
from recordable.format.records import Tagged
from recordable.format.tags import Kind
from recordable.integrations.transformers.offline import configs_in
from recordable.integrations.transformers.upgrade import fit
from recordable.integrations.transformers.upgrade.classes import class_of, is_librarys, library_base
from recordable.integrations.transformers.upgrade.layers import Layer, submodules
from recordable.integrations.transformers.upgrade.rebuild import Rebuild, cannot_rebuild
from recordable.integrations.transformers.upgrade.twin import build_twin


def upgrade_models(nodes: Sequence[Tagged], decoder: Decoder) -> dict[int, Upgrade]:
    """The outermost come first. A model inside another is judged with that one, unless the user put it there."""
    found: dict[int, Upgrade] = {}
    wanted, judged = set(map(id, nodes)), set[int]()
    models = [each for each in nodes if _model_class(each, decoder)]
    for node in sorted(models, key=_size, reverse=True):
        if id(node) not in judged:
            found |= _upgrade(Layer("", node), wanted, judged, decoder)
    for node in _models_around(nodes, judged, decoder):
        found |= _upgrade(Layer("", node), wanted, judged, decoder)
    return found


def _model_class(node: Tagged, decoder: Decoder) -> Any:
    is_module = has_kind(node, Kind.MODULE) and "config" in node.get("attributes", {})
    return class_of(node, decoder.importer, PreTrainedModel) if is_module else None


def _size(node: Tagged) -> int:
    return sum(1 for _ in Layer("", node).walk())


def _models_around(nodes: Sequence[Tagged], judged: set[int], decoder: Decoder) -> Iterator[Tagged]:
    """For layers that are loaded without their model, as with `at`, yield the smallest one around each."""
    loose = [each for each in nodes if has_tag(each, "transformers.module") and id(each) not in judged]
    for record in dict.fromkeys(each.record for each in loose):
        for model in sorted((each for each in walk(record.root) if _model_class(each, decoder)), key=_size):
            inside = {id(layer.node) for layer in Layer("", model).walk()} - judged
            if id(model) not in judged and any(id(each) in inside for each in loose):
                yield model


def _upgrade(root: Layer, wanted: set[int], judged: set[int], decoder: Decoder) -> dict[int, Upgrade]:
    cls, importer = _model_class(root.node, decoder), decoder.importer
    judged.add(id(root.node))
    try:
        (config,) = decoder.load([root.attributes["config"]])
    except (RebuildError, UntrustedError):
        return {}  # The check of the whole load raises this again, together with any other such problem.
    settings = [(each, vars(each).copy()) for each in configs_in(config)]
    try:
        twin = build_twin(library_base(cls), config, root)
    except Exception as error:
        _put_back(settings)
        own = root.walk(lambda layer: bool(_model_class(layer.node, decoder)))
        if reason := next(fit.lost([each for each in own if id(each.node) in wanted], importer), None):
            problem = f"The installed constructor refuses its config: {error!r}"
            raise cannot_rebuild(root, reason, [problem], decoder) from error
        return {}
    modules = submodules(twin)

    def is_apart(layer: Layer) -> bool:
        """A model that the user's code has put there."""
        is_expected = is_librarys(cls) and layer.prefix in modules and layer.is_of(modules[layer.prefix])
        return not is_expected and bool(_model_class(layer.node, decoder))

    layers = [each for each in root.walk(is_apart) if id(each.node) in wanted]
    if reason := next(fit.misfits(layers, modules, importer), None):
        rebuild = Rebuild(root, cls, twin, reason, decoder)
        judged.update(id(layer.node) for layer in rebuild.layers)
        return rebuild.upgrades()
    _put_back(settings)
    judged.update(id(layer.node) for layer in layers)
    return fit.completions(layers, modules, decoder)


def _put_back(settings: list[tuple[Any, dict[str, Any]]]) -> None:
    """Undo what a constructor did to its configs."""
    for config, attributes in settings:
        vars(config).clear()
        vars(config).update(attributes)
