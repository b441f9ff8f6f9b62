"""The part of a restore that leaves the target as it is: find this rank's view of the tree, match it, check it."""

from __future__ import annotations

import dataclasses
import io
from dataclasses import dataclass

from recordable.api.load import rebuild
from recordable.api.misfit import check_fit
from recordable.api.open import context_for, sole_root
from recordable.api.save import dumps
from recordable.api.select import sole_meaning
from recordable.checkpoint.handle import Checkpoint
from recordable.checkpoint.stream import open_stream
from recordable.distributed import per_rank
from recordable.distributed.collective import Collective, world_size
from recordable.distributed.own_part.claims import Standing
from recordable.distributed.own_part.saved import SavedParts
from recordable.distributed.own_part.walk import OwnPart
from recordable.engine.codec import Scope
from recordable.engine.context import LoadContext
from recordable.engine.decoder import TreeDecoder
from recordable.engine.execute import CheckedPlan, check
from recordable.engine.match import TreeMatcher
from recordable.engine.placement import Placement
from recordable.errors import MismatchError
from recordable.format.holders import Holders
from recordable.format.records import Node, Record, Tagged
from recordable.logs import warn
from recordable.paths import Rule, Selector
from recordable.selection import Selection, Survey
from recordable.settings import Options


@dataclass(frozen=True)
class RestoreRequest:
    target: object
    options: Options
    selection: Selection
    rules: list[Rule]
    strict: bool
    attributes: bool
    at: Selector | None = None
    generators: object = None
    """What stands for the global random generators, if a `Run` is resuming."""


class Preparation:
    """In two halves, between which the ranks of a job tell each other what they have."""

    @classmethod
    def of(cls, checkpoint: Checkpoint, request: RestoreRequest, collective: Collective) -> Preparation:
        context = sole_root(context_for(checkpoint, request.options))
        context.has_other_ranks = world_size() > 1
        checkpoint, at = context.checkpoint, request.at and sole_meaning(request.at, context)
        node, depth = checkpoint.find(at, TreeDecoder(context).load) if at else (checkpoint.root, 0)
        if checkpoint.is_legacy or (at and depth < len(at.parts)):
            # Only loading can open this, so load it, and restore from a checkpoint of the result.
            context.placement = Placement(request.target, context)
            with open_stream(io.BytesIO(dumps(rebuild(context, at)))) as copy:
                return cls.of(copy, dataclasses.replace(request, at=None), collective)
        return cls(context, node, dataclasses.replace(request, at=at), collective)

    def __init__(
        self, context: LoadContext, node: Node, request: RestoreRequest, collective: Collective
    ) -> None:
        checkpoint, self._collective, self._request = context.checkpoint, collective, request
        self._targets = [(request.target, node), *_generators(checkpoint, request)]
        holders = Holders.of(checkpoint.records)
        self._saved_ranks = holders.size
        self._per_rank = self._select_rank(checkpoint) if max(holders.size, collective.size) > 1 else []
        scope = Scope(
            request.selection,
            is_whole=request.at is None and request.selection.is_everything,
            is_strict=request.strict,
            is_collective=collective.is_collective,
            has_other_ranks=context.has_other_ranks,
            is_resume=request.generators is not None,
            attributes=request.attributes,
        )
        self._matcher = matcher = TreeMatcher(context, scope, TreeDecoder(context, device="cpu"))
        self._own_part = OwnPart(SavedParts(holders), matcher, collective.rank, collective.size)
        if request.rules:
            from recordable.api.rename import renamed  # It needs torch, which plain data is restored without.

            record = Record(checkpoint.records, checkpoint.root_path)
            self._targets[0] = request.target, renamed(node, record, request.target, request.rules, matcher)
        if request.rules or self._per_rank:
            checkpoint.records.note_moves()
        if collective.size > 1 or not holders.were_alike:
            self._own_part.walk(*self._targets[0], str(request.at))

    def settle(self) -> Standing:
        """All ranks call this together."""
        return self._own_part.claims.settle(self._collective)

    def _select_rank(self, checkpoint: Checkpoint) -> list[Tagged]:
        (_, root), *generators = self._targets
        is_marked = self._saved_ranks == 1 and per_rank.PER_RANK in checkpoint.manifest.classes
        known = [*(node for _, node in generators), *(per_rank.marked_in(root) if is_marked else ())]
        return per_rank.select_rank(checkpoint.records, self._collective.rank, known)

    def check(self, standing: Standing) -> CheckedPlan:
        matcher, scope = self._matcher, self._matcher.scope
        self._own_part.cut(standing)
        if any(selector.pattern for selector in scope.selection.selectors):
            survey = Survey(scope.selection)
            trial = TreeMatcher(matcher.context, dataclasses.replace(scope, selection=survey), matcher.stored)
            trial.match_all(self._targets[:1])
            matcher.scope = dataclasses.replace(scope, selection=survey.result())
        matcher.match_all(self._targets)
        check_fit(matcher, self._request.at, is_renamed=bool(self._request.rules))
        is_everything = scope.is_whole and not matcher.plan.unexpected
        # A rank reads only its share.
        checked = check(matcher, checks_the_rest=is_everything and not scope.is_collective)
        if self._saved_ranks != self._collective.size:
            self._warn_of_another_size()
        return checked

    def _warn_of_another_size(self) -> None:
        restored = [node for node in self._per_rank if self._matcher.counterpart(node) is not None]
        consequences = {
            "each `PerRank` has the value of the rank of this number, if there was one, and the others' are unused"
            if per_rank.is_marked(node)
            else "the random streams will differ from those of an unbroken run"
            for node in restored
        }
        if consequences:
            sizes = f"saved by {self._saved_ranks} processes and is restored by {self._collective.size}"
            warn(f"This was {sizes}, so {', and '.join(sorted(consequences, reverse=True))}.")


def _generators(checkpoint: Checkpoint, request: RestoreRequest) -> list[tuple[object, Node]]:
    if request.generators is None:
        return []
    if not checkpoint.manifest.generators:
        problem = f"{checkpoint} holds no random generators, as no Run saved it."
        remedy = "To continue from it, `restore` it, and save the state with `Run.save`."
        raise MismatchError(problem, file=checkpoint, remedy=remedy)
    return [(request.generators, checkpoint.records[checkpoint.manifest.generators].root)]
