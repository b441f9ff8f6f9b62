"""`ZeroRedundancyOptimizer`. It is stored as the optimizer inside it would be, had that all the parameters.

Each rank has the state of some, and a distributed save unites them. So the result restores into any number of
ranks, and into a plain optimizer.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from recordable.codecs.python.state import blank
from recordable.codecs.torch import private
from recordable.codecs.torch.optimizer_match import slots_of
from recordable.codecs.torch.optimizer_order import pair_slots
from recordable.codecs.torch.optimizers import OptimizerCodec
from recordable.engine.builder import Fields
from recordable.engine.codec import Encoder, Matcher
from recordable.engine.plan import Stage, Turn, Update, Value
from recordable.engine.registry import route
from recordable.format.nodes import has_field
from recordable.format.optimizers import PER_PARAMETER, StoredOptimizer
from recordable.format.records import Node
from recordable.names import inherits
from recordable.paths import TreePath, show


def _is_zero(cls: type) -> bool:
    return inherits(cls, "torch", "ZeroRedundancyOptimizer")


def _inner(zero: Any) -> Optimizer | None:
    """With `overlap_with_ddp` it has none, or a functional one, which keeps its state in a form of its own."""
    inner = getattr(zero, "optim", None)
    return inner if isinstance(inner, Optimizer) else None


def _stand_in(zero: Any, *, is_whole: bool = True) -> Any:
    """Return an optimizer of the inner class with the same state, over all the parameters or just this rank's.

    Its settings are the outer groups', since the inner ones hear of a scheduler's change only at the next step.
    """
    own = [outer | {"params": inner["params"]} for outer, inner in _paired_groups(zero, zero.optim)]
    for group in own:
        group.pop("param_names", None)
    stand_in = blank(type(zero.optim))
    vars(stand_in).update(vars(zero.optim), param_groups=zero.param_groups if is_whole else own)
    return stand_in


def _staleness(zero: Any) -> str | None:
    """Return a clause for a warning if it has stepped, or was restored, since it gathered the other ranks' state.

    torch does not record that, but this rank's own share then differs from its gathered copy. On the CPU that
    copy is the live tensor itself, so the only sign there is a step count that is ahead of the other ranks'.
    """
    gathered = zero.state_dict()["state"]
    parameters = (parameter for group in zero.param_groups for parameter in group["params"])
    own = {index: state for index, each in enumerate(parameters) if (state := zero.optim.state.get(each))}
    for index, state in own.items():
        if any(_differs(value, gathered.get(index, {}).get(name)) for name, value in state.items()):
            return "has changed since its `consolidate_state_dict`, so the other ranks' state is out of date"
    others = [state for index, state in gathered.items() if index not in own]
    if max(_steps(own.values()), default=0) > max(_steps(others), default=math.inf):
        return (
            "may have changed since its `consolidate_state_dict`, as the other ranks' step counts are lower "
            "(which is harmless if their parameters have skipped steps)"
        )
    return None


def _differs(live: Any, copy: Any) -> bool:
    """Tensors are compared by their bytes, so that a NaN equals itself."""
    if live is not copy and all(type(each) is torch.Tensor and not each.is_sparse for each in (live, copy)):
        return not torch.equal(*(each.cpu().contiguous().view(-1).view(torch.uint8) for each in (live, copy)))
    return copy is None and live is not None


def _steps(states: Iterable[Any]) -> Iterator[float]:
    return (float(state["step"]) for state in states if state and "step" in state)


def _paired_groups(first: Optimizer, second: Optimizer) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    return zip(first.param_groups, second.param_groups, strict=True)


class ZeroCodec(OptimizerCodec):
    types = ()
    is_shared_out = True

    def stored_class(self, obj: Any) -> type:
        return type(_inner(obj) or obj)

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        if _inner(obj) and (encoder.takes_shards or obj.world_size == 1):
            super().encode(_stand_in(obj), node, encoder)
        elif _inner(obj) and not private.is_consolidated(obj):
            encoder.context.cautions.append(
                f"{show(encoder.path)} has only the state of rank {obj.global_rank}'s parameters, so each rank "
                "needs a folder of its own, unless all save together with distributed=True"
            )
            super().encode(_stand_in(obj, is_whole=False), node, encoder)
        else:
            if _inner(obj) and (staleness := _staleness(obj)):
                encoder.context.cautions.append(
                    f"{show(encoder.path)} {staleness}. Consolidate just before each save, or save on all "
                    "ranks with distributed=True"
                )
            super().encode(obj, node, encoder)

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        stored = StoredOptimizer.of(node)
        is_consolidated = not has_field(node, "class") or matcher.means(node["class"], type(live))
        if is_consolidated or not (stored and stored.is_in_torchs_form and _inner(live)):
            return super().match(live, node, path, matcher)
        matcher.pair(live, node, path)
        is_share = stored.sizes == _sizes(live.optim) != _sizes(live)  # As a rank saves it alone.
        stand_in = _stand_in(live, is_whole=not is_share)
        matcher.defer(_drop_state_of_others, live, stand_in, stored, matcher, stage=Stage.OPTIMIZERS)
        super().match(stand_in, node, path, matcher)
        return matcher.add(Update(path, live, _take_over, (stand_in,), Turn.MEND))

    def live_part(self, live: Any, name: str) -> Any:
        return super().live_part(_stand_in(live) if _is_zero(type(live)) and _inner(live) else live, name)

    def is_bookkeeping(self, live: Any, name: Hashable) -> bool:
        return super().is_bookkeeping(_inner(live) or live, name)


def _sizes(optimizer: Optimizer) -> list[int]:
    return [len(group["params"]) for group in optimizer.param_groups]


def _drop_state_of_others(zero: Any, stand_in: Optimizer, stored: StoredOptimizer, matcher: Matcher) -> None:
    """No rank reads, or makes room for, more than its share."""
    own = {id(parameter) for group in zero.optim.param_groups for parameter in group["params"]}
    pairs = pair_slots(*slots_of(stand_in, stored.node, stored.tables[-1], matcher), matcher)
    others = {(slot.group, slot.position) for live, slot in pairs.items() if id(live.parameter) not in own}
    stored.drop_state([slot for slot in stored.slots if (slot.group, slot.position) in others])


def _take_over(zero: Any, stand_in: Optimizer) -> None:
    vars(zero.optim).update(vars(stand_in), param_groups=zero.optim.param_groups)
    for group, loaded in (*_paired_groups(zero, stand_in), *_paired_groups(zero.optim, stand_in)):
        group.update({key: value for key, value in loaded.items() if key not in PER_PARAMETER})


route(ZeroCodec(), when=_is_zero)
