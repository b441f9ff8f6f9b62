"""The attributes that an object's `state_dict` leaves out.

Modules, optimizers and generators among them are filled. Its data and settings stay, since its author has
left them out. An optimizer or a wrapper around one is different: torch's `state_dict` has no room for its
counters and slow weights.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from recordable.codecs.python.held import Held, settable
from recordable.codecs.python.sharing import is_optimizer_like, shared_names
from recordable.engine.codec import Matcher
from recordable.engine.registry import codec_for
from recordable.format.nodes import has_kind
from recordable.format.records import Node, Tagged, follow
from recordable.format.scan import scan
from recordable.format.tags import Kind
from recordable.paths import TreePath


def match_beside_state_dict(
    live: Any, node: Tagged, path: TreePath, matcher: Matcher, *, skipped: Container[str] = ()
) -> None:
    saved, codec, shared = node.get("attributes", {}), codec_for(type(live)), shared_names(live)
    if not (
        names := [name for name in saved if not (name in skipped or name in shared or codec.is_hook(name))]
    ):
        return
    held, is_optimizer = Held(node, matcher, spared=scan([node["state_dict"]]).nodes), is_optimizer_like(live)
    for name, value in settable(live, names).items():
        if matcher.scope.attributes or (is_optimizer and _is_progress(follow(saved[name]), matcher)):
            held.restore(live, value, saved[name], (*path, name))
        else:
            held.search(value, saved[name], (*path, name))


def _is_progress(node: Node, matcher: Matcher) -> bool:
    """Helpers with no tensors stay, and so do the numbers of one rank of several, which may say who it is."""
    is_own_data = not (has_kind(node, Kind.OBJECT, Kind.OPAQUE) or matcher.scope.has_other_ranks)
    return is_own_data or bool(matcher.needs(node).arrays)
