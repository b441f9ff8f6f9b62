"""The parts of a stored model come back with it, so other entries refer to them by their position in it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import keras

from recordable.checkpoint.records import Tagged
from recordable.engine.codec import Apply, Codec, codec
from recordable.engine.decoder import Decoder
from recordable.engine.encoder import Encoder, Seen, become
from recordable.engine.restorer import Restorer, keep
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
    return (seen.obj for seen in list(encoder.seen.values()) if isinstance(seen.obj, keras.Layer))


def references(wanted: Sequence[object], kind: str, encoder: Encoder) -> list[Tagged] | None:
    """A node for each, if they all belong to models that are stored."""
    places = {
        id(part): (owner, position)
        for owner in stored_layers(encoder)
        for position, part in enumerate(parts(owner, kind))
    }
    if not all(id(each) in places for each in wanted):
        return None
    encoder.draft.codecs[MemberCodec.tag] = MemberCodec.version
    return [
        {"$": MemberCodec.tag, "of": encoder.encode_here(owner), "kind": kind, "position": position}
        for owner, position in (places[id(each)] for each in wanted)
    ]


def lend_tensors(layer: Any, node: Tagged, encoder: Encoder) -> None:
    """On the torch back end, make every mention of its tensors, earlier or later, a reference into it."""
    node["members"] = []
    for position, tensor in enumerate(parts(layer, "tensor")):
        if (seen := encoder.seen.get(id(tensor))) is None:
            seen = encoder.seen[id(tensor)] = Seen(tensor, encoder.draft, {})
            node["members"].append(seen.node)
        elif seen.node["$"] == MemberCodec.tag:
            continue
        encoder.arrays.pop(id(seen.node), None)
        place = {"of": seen.draft.reference(encoder.draft, node), "kind": "tensor", "position": position}
        facts = {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}
        become(seen.node, {"$": MemberCodec.tag} | place | facts)


def live_part(node: Tagged, restorer: Restorer) -> Any:
    """The counterpart of a member in the target, if its model is being restored too. For after pairing."""
    owner = restorer.records.follow(node["of"])
    live = (
        live_part(owner, restorer) if owner["$"] == MemberCodec.tag else restorer.bound.built.get(id(owner))
    )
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


def restore_member(live: Any, node: Tagged, path: TreePath, restorer: Restorer) -> Apply:
    """A layer or optimizer is restored with its model. Without that, it gets the values of a loaded one."""

    def plan() -> None:
        if live_part(node, restorer) is live:
            return
        (loaded,) = restorer.stored.load([node])
        if type(loaded) is not type(live):
            restorer.mismatch(live, path, f"stored as {type(loaded).__name__}, but the target is not one")
        elif problem := shape_problem(shapes(live.variables), shapes(loaded.variables)):
            restorer.mismatch(live, path, problem)
        else:
            restorer.in_place(live, lambda: assign(live.variables, loaded.variables))

    restorer.after_pairing(plan)
    return keep(live)
