"""What `convert` made of a Hugging Face folder: weights under their hub names, and configs in the metadata."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from recordable.checkpoint.handle import Checkpoint
from recordable.outline.items import Item, Sort
from recordable.paths import Selector
from recordable.tools.export.names import (
    ADAPTER,
    ADAPTER_CONFIG,
    CONFIG,
    DIFFUSION_MODEL,
    GENERATION_CONFIG,
    MODEL,
)


class Converted(NamedTuple):
    configs: Mapping[str, Any]
    """By the names of their files."""
    weights: Mapping[str, Item]

    @property
    def weights_file(self) -> str:
        if ADAPTER_CONFIG in self.configs:
            return ADAPTER
        return DIFFUSION_MODEL if "_diffusers_version" in self.configs[CONFIG] else MODEL


def converted_at(checkpoint: Checkpoint, root: Item, at: Selector) -> Converted | None:
    """The weights are the root, or its "model" if the folder was a trainer's."""
    metadata = checkpoint.manifest.metadata if checkpoint.is_top else {}
    # `transformers_weights` names the source's file, which the export does not have.
    configs = {
        name: {key: value for key, value in config.items() if key != "transformers_weights"}
        for name in (CONFIG, ADAPTER_CONFIG, GENERATION_CONFIG)
        if isinstance(config := metadata.get(name), dict)
    }
    item = root.children.get("model", root).resolved
    # The `state_dict` of a `.bin` file has the attribute `_metadata`, which is no entry.
    weights = {str(name): each.resolved for name, each in item.children.items() if not each.slot}
    is_flat = weights and not item.is_module and all(each.sort is Sort.TENSOR for each in weights.values())
    if is_flat and at.parts in ((), item.path) and configs.keys() & {CONFIG, ADAPTER_CONFIG}:
        return Converted(configs, weights)
    return None
