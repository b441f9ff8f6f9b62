"""A whole model: its configs, and its weights under the names that they have on the hub."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from recordable.codecs.torch.wrappers import Weights, longest_prefix
from recordable.errors import MismatchError
from recordable.integrations.transformers.export import private
from recordable.integrations.transformers.export.likeness import as_reopened, differences, dropped_code
from recordable.logs import listed, warn
from recordable.tools.export.folder import Contents
from recordable.tools.export.hollow import Hollow, Tensors
from recordable.tools.export.names import MODEL


def describe_model(hollow: Hollow, folder: Path) -> Contents:
    model = hollow.model
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"a {type(model).__name__} is not a PreTrainedModel")
    twin = as_reopened(model, folder)
    stored, built = Weights(model), Weights(twin)
    if found := differences(stored, built, hollow) or _broken_ties(stored, built):
        raise MismatchError(
            f"`from_pretrained` would not give this {type(model).__name__} back, since its config builds "
            f"another model:\n{listed(found, chr(10))}\n",
            remedy=f"Make the config agree and save again, or export the weights to a file, such as {MODEL}.",
        )
    if dropped := dropped_code(stored, built):
        warn(f"`from_pretrained` will not bring back {listed(dropped)}.")
    private.write_generation_config(model, folder)
    state = _without_repeats(stored.values, built, private.tied_patterns(twin))
    return {MODEL: hollow.converted(state, functools.partial(private.with_hub_names, model, twin))}


def _ties(weights: Weights) -> list[list[str]]:
    names: dict[torch.Tensor, list[str]] = defaultdict(list)
    for name, tensor in sorted(weights.values.items()):
        names[tensor].append(name)
    return [each for each in names.values() if len(each) > 1]


def _broken_ties(stored: Weights, built: Weights) -> list[str]:
    """Where `from_pretrained` would make one weight of two."""

    def holder(name: str) -> object:
        return built.modules[longest_prefix(name, built.modules)] if private.UNTIES_WHAT_DIFFERS else None

    return [
        f"{name} is a weight of its own, but the config ties it to {other}"
        for names in _ties(built)
        for index, name in enumerate(names)
        for other in names[index + 1 :]
        if stored.values[name] is not stored.values[other] and holder(name) is holder(other)
    ]


def _without_repeats(state: dict[str, Any], built: Weights, patterns: Sequence[re.Pattern[str]]) -> Tensors:
    """Leave out each name that `from_pretrained` fills from another with the same weight."""
    repeats = set()
    for names in _ties(built):
        filled = [name for name in names if any(pattern.search(name) for pattern in patterns)]
        origin = next((name for name in names if name not in filled), names[-1])
        repeats |= {name for name in filled if name != origin and state[name] is state[origin]}
    return {name: each for name, each in state.items() if name not in repeats}
