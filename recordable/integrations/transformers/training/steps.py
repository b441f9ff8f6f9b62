"""The `Run` that a trainer's arguments describe."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from recordable.api.restore import restore
from recordable.api.run import Run
from recordable.checkpoint.where import locate
from recordable.runs.retention import Retention
from recordable.runs.timeline import Timeline
from stores import Location


class TotalLimit(Retention):
    """As `save_total_limit` counts: the best step takes one of the places, but never that of the latest."""

    def recent_count(self, timeline: Timeline) -> int:
        limit = super().recent_count(timeline)
        older = timeline.distinct()[:-limit]
        older_keys = {step.key for step in older}
        return max(limit - sum(step.key in older_keys for step in self.best(timeline)), 1)


class TrainerRun(Run):
    def __init__(self, args: Any, keywords: Mapping[str, Any]) -> None:
        decided: dict[str, Any] = {"distributed": args.world_size > 1}
        if name := args.metric_for_best_model:
            decided["metric"] = f"eval_{name.removeprefix('eval_')}"
            decided["mode"] = "max" if args.greater_is_better else "min"
        if clashing := [key for key in decided if keywords.get(key, decided[key]) != decided[key]]:
            raise ValueError(
                f"The training arguments decide `{clashing[0]}`, so leave it out of `checkpoint`."
            )
        limit = max(args.save_total_limit or 0, 0) or None
        given = {"where": args.output_dir, "keep_last": limit, **keywords, **decided}
        if name and (given["keep_last"] or given.get("keep_every")):
            given.setdefault("keep_best", 1)
        if "keep_last" not in keywords:
            self._rules_class = TotalLimit
        super().__init__(**given)
        self.metric, self.mode = decided.get("metric"), decided.get("mode")
        self.storage_options = given.get("storage_options")
        self.has_interval = given.get("interval") is not None
        self.where, self.collective = given["where"], self._collective()
        self._places = {str(self.locate(each)) for each in (given["where"], given.get("mirror")) if each}

    def locate(self, where: Any) -> Location:
        return locate(where, self.storage_options)

    def is_in(self, location: Location) -> bool:
        """Whether that is its folder or its mirror."""
        return str(location) in self._places

    def best_copies(self) -> list[dict[str, Any]]:
        """The metric's value and the path of each copy of its best step, the nearest first."""
        if not (self.metric and self.mode):
            return []
        self.wait()
        timeline = self._catalog_to_read().timeline(self._known_mirror())
        return [
            {"value": copy.metrics[self.metric], "path": str(copy.folder)}
            for best in timeline.ranked(self.metric, self.mode)[:1]
            for copy in timeline.copies(best)
        ]

    def restore_from(self, where: str, target: object, **selectors: Any) -> None:
        """Restore from any checkpoint, with this run's ranks and credentials."""
        is_distributed = self.collective.size > 1
        restore(target, where, distributed=is_distributed, storage_options=self.storage_options, **selectors)
