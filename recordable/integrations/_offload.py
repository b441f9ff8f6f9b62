"""Models that do not hold their weights, since accelerate keeps those elsewhere and lends them for each call."""

from __future__ import annotations

from torch import nn

from recordable.engine.codec import Unstorable


def refuse_offloaded(model: nn.Module) -> None:
    if any(getattr(vars(each).get("_hf_hook"), "offload", False) for each in model.modules()):
        raise Unstorable(
            "accelerate has offloaded its weights, so they would be lost; load the model without offloading",
            is_essential=True,
        )
