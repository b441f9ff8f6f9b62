"""Metrics are modules. Those that download or run a pretrained network are not allowlisted."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from torchmetrics import Metric, MetricCollection

from recordable.codecs.torch.modules import ModuleCodec
from recordable.engine.registry import add, route
from recordable.integrations._devices import DeviceNoteCodec
from recordable.trust.allowlist import allow

__all__: list[str] = []

_CLASS = r"_?[A-Z]\w*"
_GROUPS = (
    "audio|classification|clustering|detection|image|nominal|regression|retrieval|segmentation|shape|text"
)
_PRETRAINED = "arniqa|bert|dists|dnsmos|fid|inception|infolm|kid|lpip|mifid|nisqa|perceptual_path_length"

_PROGRESS = ("_update_count", "_computed", "_forward_cache", "_num_vals_seen", "min_val", "max_val")


class MetricCodec(DeviceNoteCodec):
    def is_progress(self, live: Metric, name: str) -> bool:
        """What a metric has accumulated is in its `state_dict` only if it was made persistent."""
        return name in _PROGRESS or name in live.metric_state


class CollectionCodec(ModuleCodec):
    types = (MetricCollection,)

    def is_bookkeeping(self, live: Any, name: Hashable) -> bool:
        """A collection works out again at its next update which of its metrics can share their state."""
        return name in ("_groups", "_groups_checked", "_state_is_copy") or super().is_bookkeeping(live, name)


add(MetricCodec("torchmetrics.metric", Metric))
route(CollectionCodec())

allow(
    "torchmetrics",
    rf"(metric|aggregation|collections|wrappers\.\w+|utilities\.enums)\.{_CLASS}",
    rf"({_GROUPS})\.(?!({_PRETRAINED})\.)\w+\.{_CLASS}",
    r"functional\.regression\.kendall\._(MetricVariant|TestAlternative)",
    r"functional\.text\.ter\._TercomTokenizer",
    r"metric\.jit_distributed_available",
    r"utilities\.data\.dim_zero_\w+",
)
