"""`ZeroRedundancyOptimizer`. It is stored as the optimizer inside it would be, had that all the parameters.

Each rank has the state of some, and a distributed save unites them. So the result restores into any number of
ranks, and into a plain optimizer.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from torch.optim import Optimizer

from recordable.codecs.python.state import blank
from recordable.codecs.torch.optimizers import OptimizerCodec
from recordable.engine.builder import Fields
from recordable.engine.codec import Encoder, Matcher
from recordable.engine.plan import Keep, Stage, Turn, Update, Value
from recordable.engine.registry import route
from recordable.format.optimizers import StoredOptimizer
from recordable.format.records import Node, has_field
from recordable.paths import TreePath, show


def _is_zero(cls: type) -> bool:
    """Told by name, since importing it is slow."""
    names = ((base.__module__.partition(".")[0], base.__name__) for base in cls.__mro__)
    return ("torch", "ZeroRedundancyOptimizer") in names


def _inner(zero: Any) -> Optimizer | None:
    """With `overlap_with_ddp` it has none, or a functional one, which keeps its state in a form of its own."""
    inner = getattr(zero, "optim", None)
    return inner if isinstance(inner, Optimizer) else None


def _whole(zero: Any) -> Any:
    """Return an optimizer of the inner class over all the parameters. It shares the groups and the state."""
    whole = blank(type(zero.optim))
    vars(whole).update(vars(zero.optim), param_groups=zero.param_groups)
    return whole


class ZeroCodec(OptimizerCodec):
    types = ()
    is_shared_out = True

    def stored_class(self, obj: Any) -> type:
        return type(_inner(obj) or obj)

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        if _inner(obj) and (encoder.takes_shards or obj.world_size == 1):
            super().encode(_whole(obj), node, encoder)
        elif _inner(obj) and not obj._all_state_dicts:
            encoder.context.cautions.append(
                f"{show(encoder.path)} has only the state of rank {obj.global_rank}'s parameters, so each rank "
                "needs a folder of its own, unless all save together with distributed=True"
            )
            super().encode(obj.optim, node, encoder)
        else:
            super().encode(obj, node, encoder)

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        stored = StoredOptimizer.of(node)
        is_consolidated = has_field(node, "state_dict") and matcher.means(node.class_name or "", type(live))
        if is_consolidated or not (stored and _inner(live)):
            return super().match(live, node, path, matcher)
        matcher.pair(live, node, path)
        if stored.sizes == _sizes(live.optim) != _sizes(live):  # A rank saved its share alone.
            return self._match_share(live, node, path, matcher)
        whole = _whole(live)
        matcher.defer(_drop_state_of_others, live, whole, stored, matcher, stage=Stage.OPTIMIZERS)
        super().match(whole, node, path, matcher)
        matcher.add(Update(path, live, _take_over, (whole,), Turn.MEND))
        return Keep(live)

    def _match_share(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        super().match(live.optim, node, path, matcher)
        matcher.add(Update(path, live, _copy_settings, (live.optim,), Turn.MEND))
        return Keep(live)

    def live_part(self, live: Any, name: str) -> Any:
        return super().live_part(_whole(live) if _is_zero(type(live)) and _inner(live) else live, name)

    def is_bookkeeping(self, live: Any, name: Hashable) -> bool:
        return super().is_bookkeeping(_inner(live) or live, name)


def stored_slots_of(live: Any, node: Any, matcher: Any) -> Any:  # TEMP
    from recordable.codecs.torch import optimizer_match as m

    saved = m.follow(node["state_dict"]) if has_field(node, "state_dict") else node
    groups = [matcher.entries(group) for _, group in m.entries(saved["param_groups"])]
    ours, theirs = m._live_slots(live), m._stored_slots(node, groups)
    theirs = m._with_named_weights(theirs, ours, matcher)
    return [(a.parameter, b) for a, b in m.pair_slots(ours, theirs, matcher).items()]


def _sizes(optimizer: Optimizer) -> list[int]:
    return [len(group["params"]) for group in optimizer.param_groups]


def _drop_state_of_others(zero: Any, whole: Optimizer, stored: StoredOptimizer, matcher: Matcher) -> None:
    """No rank reads, or makes room for, more than its share."""
    own = {id(parameter) for group in zero.optim.param_groups for parameter in group["params"]}
    sources = stored_slots_of(whole, stored.node, matcher)
    others = {(slot.group, slot.position) for parameter, slot in sources if id(parameter) not in own}
    stored.drop_state([slot for slot in stored.slots if (slot.group, slot.position) in others])


def _take_over(zero: Any, whole: Optimizer) -> None:
    vars(zero.optim).update(vars(whole), param_groups=zero.optim.param_groups)
    _copy_settings(zero.optim, zero)


def _copy_settings(optimizer: Optimizer, source: Optimizer) -> None:
    for group, settings in zip(optimizer.param_groups, source.param_groups, strict=True):
        group.update({key: value for key, value in settings.items() if key not in ("params", "param_names")})


route(ZeroCodec(), when=_is_zero)
