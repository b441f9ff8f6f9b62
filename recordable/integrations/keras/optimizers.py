"""An optimizer as an entry: that of a compiled model, or the one of a custom training loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras

from recordable.engine.builder import Fields, replace_node
from recordable.engine.codec import Codec, Decoder, Encoder, Folder, Matcher, Unstorable
from recordable.engine.plan import AsStored, Keep, LoadState, Value
from recordable.engine.registry import codec
from recordable.format.nodes import has_tag
from recordable.format.records import Node, Tagged
from recordable.integrations.keras import configs, members, private
from recordable.names import full_classname
from recordable.paths import TreePath


def outline(optimizer: Any) -> Fields:
    shapes = members.shapes(optimizer.variables)
    return {"type": full_classname(type(optimizer)), "built": optimizer.built, "shapes": shapes}


def problem_with(live: Any, stored: Fields | Tagged, trained: Sequence[Any], matcher: Matcher) -> str | None:
    """Why an optimizer could not take the state in an `outline`, once it is built for these variables."""
    if not matcher.means(stored["type"], type(live)):
        return f"stored as {stored['type']}, but the target has {type(live).__name__}"
    if stored["built"] and not live.built:
        live = type(live).from_config(live.get_config())  # The target stays as it is until all is checked.
        live.build(list(trained))
    return members.shape_problem(members.shapes(live.variables), stored["shapes"])


@codec
class OptimizerCodec(Codec):
    tag = "keras.optimizer"
    types = (keras.Optimizer,)
    takes_subclasses = True

    def folder(self, obj: Any) -> Folder:
        return Folder.AS_ENTRY

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        if found := members.references([obj], "optimizer", encoder):
            replace_node(node, found[0])
            return
        trained = members.references(private.trained_variables(obj), "variable", encoder)
        if trained is None:
            raise Unstorable("the Keras model that it trains is not stored with it", is_essential=True)
        config, custom = configs.describe(obj)
        values = [keras.ops.convert_to_numpy(each) for each in obj.variables]
        node.update(outline(obj), trains=trained)
        node.update(encoder.encode_fields({"config": config, "custom": custom, "values": values}))

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        config, custom = decoder.decode(node["config"]), decoder.decode(node["custom"])
        configs.check(config, custom, node.record.path)
        optimizer = keras.saving.deserialize_keras_object(config, custom, safe_mode=True)
        if node["built"]:
            optimizer.build(decoder.decode(node["trains"]))
        members.assign(optimizer.variables, decoder.decode(node["values"]))
        return optimizer

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        if has_tag(node, members.MemberCodec.tag):
            return members.match_member(live, node, path, matcher)
        if not has_tag(node, self.tag):
            return matcher.wrong_kind(live, node, path)
        matcher.pair(live, node, path)
        matcher.defer(self._match_values, live, node, path, matcher)
        return Keep(live)

    def _match_values(self, live: Any, node: Tagged, path: TreePath, matcher: Matcher) -> None:
        trained = [members.live_member(each, matcher) for each in node["trains"]]
        if not live.built and any(each is None for each in trained):
            matcher.mismatch(live, path, "it is not built yet; build it, or restore its model with it")
        elif problem := problem_with(live, node, trained, matcher):
            matcher.mismatch(live, path, problem)
        else:
            arguments = trained if node["built"] else None, AsStored(node["values"])
            matcher.add(LoadState(path, live, _load, arguments))

    def are_equal(self, live: Any, loaded: Any) -> bool:
        return members.have_same_values(live.variables, loaded.variables)


def _load(optimizer: Any, trained: list[Any] | None, values: Sequence[Any]) -> None:
    if trained is not None and not optimizer.built:
        optimizer.build(trained)
    members.assign(optimizer.variables, values)
