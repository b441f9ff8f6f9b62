"""The parts of a stored model come back with it, so other entries refer to them by their position in it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import keras

from recordable.engine.builder import Fields
from recordable.engine.codec import Codec, Decoder, Encoder, Matcher
from recordable.engine.live import are_equal
from recordable.engine.plan import AsStored, Keep, Update, Value
from recordable.engine.registry import codec
from recordable.format.nodes import has_tag
from recordable.format.records import Tagged, follow
from recordable.integrations.keras import private
from recordable.paths import TreePath


def parts(layer: Any, kind: str) -> list[Any]:
    if kind == "optimizer":
        return [optimizer] if (optimizer := getattr(layer, "optimizer", None)) else []
    if kind == "layer":
        return private.all_layers(layer)[1:]
    return [each.value if kind == "tensor" else each for each in layer.variables]


@codec
class MemberCodec(Codec):
    tag = "keras.member"

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        owner = decoder.decode(node["of"])
        found = parts(owner, node["kind"])[node["position"]]
        if "shape" in node and list(found.shape) != node["shape"]:
            raise ValueError(f"its variables have changed, and one of shape {node['shape']} is gone")
        return found


def stored_layers(encoder: Encoder) -> Iterator[Any]:
    return (each for each in encoder.stored_objects() if isinstance(each, keras.Layer))


def references(wanted: Sequence[object], kind: str, encoder: Encoder) -> list[Fields] | None:
    """Return a `keras.member` node for each, or None unless they all belong to models that are stored."""
    places = {
        id(part): (owner, position)
        for owner in stored_layers(encoder)
        for position, part in enumerate(parts(owner, kind))
    }
    if not all(id(each) in places for each in wanted):
        return None
    return [
        encoder.retag({}, MemberCodec.tag)
        | {"of": encoder.encode_here(owner), "kind": kind, "position": position}
        for owner, position in (places[id(each)] for each in wanted)
    ]


def lend_tensors(layer: Any, node: Fields, encoder: Encoder) -> None:
    """On the torch back end, make every mention of its tensors, earlier or later, a reference into it."""
    node["members"] = []
    for position, tensor in enumerate(parts(layer, "tensor")):
        if (earlier := encoder.node_of(tensor)) and earlier["$"] == MemberCodec.tag:
            continue
        dtype = str(tensor.dtype).removeprefix("torch.")
        facts = {"kind": "tensor", "position": position, "dtype": dtype, "shape": list(tensor.shape)}
        if member := encoder.lend(tensor, node, {"$": MemberCodec.tag} | facts):
            node["members"].append(member)


def live_member(node: Tagged, matcher: Matcher) -> Any:
    """The counterpart of a member in the target, if its model is being restored too. Call it after pairing."""
    owner = follow(node["of"])
    live = live_member(owner, matcher) if has_tag(owner, MemberCodec.tag) else matcher.counterpart(owner)
    found = [] if live is None else parts(live, node["kind"])
    return found[node["position"]] if node["position"] < len(found) else None


def shapes(variables: Sequence[Any]) -> list[list[int]]:
    return [list(each.shape) for each in variables]


def shape_problem(live: list[list[int]], stored: list[list[int]]) -> str | None:
    if len(live) != len(stored):
        return f"stored with {len(stored)} variables, but the target has {len(live)}"
    differences = (
        f"variable {at} is stored with shape {theirs}, but the target has {ours}"
        for at, (ours, theirs) in enumerate(zip(live, stored, strict=True))
        if ours != theirs
    )
    return "; ".join(differences) or None


def assign(variables: Sequence[Any], values: Sequence[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def match_member(live: Any, node: Tagged, path: TreePath, matcher: Matcher) -> Value:
    """A layer or optimizer is restored with its model. Without that, it gets the values of a loaded one."""
    matcher.defer(_match_alone, live, node, path, matcher)
    return Keep(live)


def _match_alone(live: Any, node: Tagged, path: TreePath, matcher: Matcher) -> None:
    if live_member(node, matcher) is live:
        return
    (loaded,) = matcher.load(node)
    if type(loaded) is not type(live):
        matcher.mismatch(live, path, f"stored as {type(loaded).__name__}, but the target is not one")
    elif problem := shape_problem(shapes(live.variables), shapes(loaded.variables)):
        matcher.mismatch(live, path, problem)
    else:
        matcher.add(Update(path, live, _take_variables, (AsStored(node),)))


def _take_variables(live: Any, loaded: Any) -> None:
    assign(live.variables, loaded.variables)


def have_same_values(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return are_equal(*(list(map(keras.ops.convert_to_numpy, variables)) for variables in (first, second)))
