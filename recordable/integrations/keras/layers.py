"""Models and other layers. One that safe mode could not rebuild is a gap, and just its state is stored."""

from __future__ import annotations

import random
from contextlib import ExitStack
from typing import Any

import keras

from recordable.engine.builder import Fields, replace_node
from recordable.engine.codec import Codec, Decoder, Encoder, Folder, Matcher, Unstorable
from recordable.engine.plan import AsStored, LoadState, Value
from recordable.engine.registry import codec
from recordable.errors import RebuildError
from recordable.format.nodes import has_tag
from recordable.format.records import Node, Tagged
from recordable.integrations.keras import configs, files, members, optimizers
from recordable.names import full_classname
from recordable.paths import TreePath, show


def _seeds(layer: Any) -> list[Any]:
    """The state of dropout and the like, which a `.keras` file leaves out."""
    weights = set(map(id, layer.weights))
    return [each for each in layer.variables if id(each) not in weights]


def _shares_weights(layer: Any, encoder: Encoder) -> bool:
    """Whether it shares weights with a layer that has already been written to a file."""
    own = set(map(id, layer.weights))
    written = (each for each in members.stored_layers(encoder) if "state" in encoder.node_of(each))
    return any(id(weight) in own for other in written for weight in other.weights)


def _fill(layer: Any, node: Tagged, state: dict[str, Any]) -> None:
    for optimizer in members.parts(layer, "optimizer"):
        if node.get("optimizer", {}).get("built") and not optimizer.built:
            optimizer.build(layer.trainable_variables)
    if node["built"]:
        files.read_into(layer, state["file"])
    files.load_assets(layer, state["assets"])
    members.assign(_seeds(layer), state["seeds"])


@codec
class LayerCodec(Codec):
    tag = "keras.layer"
    types = (keras.Layer,)
    takes_subclasses = True
    goes_first = True

    def folder(self, obj: Any) -> Folder:
        return Folder.AS_ENTRY

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        if found := members.references([obj], "layer", encoder):
            replace_node(node, found[0])
            return
        node.update(type=full_classname(type(obj)), built=obj.built, shapes=members.shapes(obj.variables))
        for optimizer in members.parts(obj, "optimizer"):
            node["optimizer"] = optimizers.outline(optimizer)
        if _shares_weights(obj, encoder):
            node["shares_weights"] = show(encoder.path)
        try:
            node["custom"] = encoder.encode_here(configs.describe(obj)[1])
        except Unstorable as failure:
            node["shell"] = encoder.shell(obj, failure)
        folder = encoder.context.scratch()
        file = files.write(obj, folder, with_config="custom" in node)
        assets, seeds = files.assets_of(obj, folder), [*map(keras.ops.convert_to_numpy, _seeds(obj))]
        node["state"] = encoder.encode_fields({"file": file, "assets": assets, "seeds": seeds})
        if keras.config.backend() == "torch":
            members.lend_tensors(obj, node, encoder)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        with ExitStack() as stack:
            stack.callback(random.setstate, random.getstate())  # New layers draw their seeds from it.
            if decoder.device is not None:
                stack.enter_context(keras.device(str(decoder.device).replace("cuda", "gpu")))
            return self._rebuild(node, decoder)

    def _rebuild(self, node: Tagged, decoder: Decoder) -> Any:
        state, record = decoder.decode(node["state"]), node.record.path
        if place := node.get("shares_weights"):
            message = f"{place} shared weights with another Keras model, and is loaded with its own copy."
            decoder.context.warn_once("keras sharing", f"{message} `restore` keeps them shared.")
        if "shell" in node:
            layer = decoder.decode(node["shell"])
        else:
            has_stepped = node.get("optimizer", {}).get("built", True)
            layer = files.read(state["file"], decoder.decode(node["custom"]), record, has_stepped=has_stepped)
        if problem := members.shape_problem(members.shapes(layer.variables), node["shapes"]):
            raise RebuildError(
                f"The {node['type']} for {record} is not built as it was: {problem}.",
                file=record,
                remedy="Give its class a `build` method, or `restore` into a built model.",
            )
        if has_tag(node.get("shell"), "gap"):
            _fill(layer, node, state)
        else:
            members.assign(_seeds(layer), state["seeds"])
        return layer

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        if has_tag(node, members.MemberCodec.tag):
            return members.match_member(live, node, path, matcher)
        if not has_tag(node, self.tag):
            return matcher.wrong_kind(live, node, path)
        matcher.pair(live, node, path)
        if problem := members.shape_problem(members.shapes(live.variables), node["shapes"]):
            return matcher.mismatch(live, path, problem + ("" if live.built else "; build it first"))
        self._check_optimizer(live, node, (*path, "optimizer"), matcher)
        return matcher.add(LoadState(path, live, _fill, (node, AsStored(node["state"]))))

    def _check_optimizer(self, live: Any, node: Tagged, path: TreePath, matcher: Matcher) -> None:
        optimizer = getattr(live, "optimizer", None)
        if optimizer is None:
            if "optimizer" in node:
                matcher.different(path)
        elif "optimizer" not in node:
            matcher.mismatch(live, path, "stored without one; restore the model before compiling it")
        elif problem := optimizers.problem_with(
            optimizer, node["optimizer"], live.trainable_variables, matcher
        ):
            matcher.mismatch(live, path, problem)

    def are_equal(self, live: Any, loaded: Any) -> bool:
        return members.have_same_values(live.weights, loaded.weights)
