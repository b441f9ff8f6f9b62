"""The generators that a data loader has of its own."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch


def samplers_of(loader: Any) -> Iterator[Any]:
    """Its samplers, and those inside them. accelerate wraps a batch sampler once or twice."""
    for name in ("batch_sampler", "sampler"):
        if (sampler := getattr(loader, name, None)) is not None:
            yield sampler
            yield from samplers_of(sampler)


def generators_of(loader: Any) -> dict[str, torch.Generator]:
    """The "loader" seeds the workers, and the "sampler" shuffles. Without them, the global generator does."""
    found = [("loader", loader), *(("sampler", each) for each in samplers_of(loader))]
    generators = ((role, getattr(holder, "generator", None)) for role, holder in found)
    return {role: each for role, each in generators if isinstance(each, torch.Generator)}
