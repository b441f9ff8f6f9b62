"""The attributes that an object's `state_dict` leaves out.

Modules, optimizers and generators among them are filled. Its data and settings stay, since its author has
left them out. An optimizer or a wrapper around one is different: torch's `state_dict` has no room for its
counters and slow weights.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from recordable.codecs.python.held import Held, set_attribute, settable
from recordable.codecs.python.state import attributes_of
from recordable.engine.codec import Matcher, has_state_dict
from recordable.engine.plan import Turn, Update
from recordable.engine.registry import codec_for
from recordable.format.records import Node, Tagged, follow, has_kind
from recordable.format.scan import scan
from recordable.format.tags import Kind
from recordable.paths import TreePath


def match_beside_state_dict(
    live: Any, node: Tagged, path: TreePath, matcher: Matcher, *, skipped: Container[str] = ()
) -> None:
    saved, codec = node.get("attributes", {}), codec_for(type(live))
    if not (names := [name for name in saved if name not in skipped and not codec.is_hook(name)]):
        return
    held, shared = Held(node, matcher, spared=scan([node["state_dict"]]).nodes), _shared_containers(live)
    is_optimizer = isinstance(getattr(live, "param_groups", None), list)
    for name, value in settable(live, names).items():
        if name in shared:
            matcher.defer(matcher.add, Update(path, live, _share, (name, *shared[name]), Turn.MEND))
        elif matcher.scope.attributes or (is_optimizer and _is_progress(follow(saved[name]), matcher)):
            held.restore(live, value, saved[name], (*path, name))
        else:
            held.search(value, saved[name], (*path, name))


def _is_progress(node: Node, matcher: Matcher) -> bool:
    """Helpers with no tensors stay, and so do the numbers of one rank of several, which may say who it is."""
    is_own_data = not (has_kind(node, Kind.OBJECT, Kind.OPAQUE) or matcher.scope.has_other_ranks)
    return is_own_data or bool(matcher.needs(node).arrays)


def _shared_containers(owner: object) -> dict[str, tuple[object, str]]:
    """A wrapper often has the very `param_groups` of the optimizer inside it. Return whose each such one is."""
    own = attributes_of(owner)
    of_inner = {
        id(value): (inner, name)
        for inner in own.values()
        if inner is not owner and has_state_dict(inner)
        for name, value in attributes_of(inner).items()
        if isinstance(value, list | dict) and name in ("param_groups", "state", "defaults")
    }
    return {name: of_inner[id(value)] for name, value in own.items() if id(value) in of_inner}


def _share(owner: object, name: str, inner: object, inner_name: str) -> None:
    set_attribute(owner, name, getattr(inner, inner_name))
