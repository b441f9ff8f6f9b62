"""Every use that an export makes of private interfaces. They are the steps of `save_pretrained`."""

from __future__ import annotations

import importlib
import re
import tempfile
from pathlib import Path
from typing import Any

from transformers import modeling_utils
from transformers.dynamic_module_utils import custom_object_save

from recordable.integrations.transformers.private import IS_RELEASE_4
from recordable.tools.export.hollow import Tensors
from recordable.tools.export.names import GENERATION_CONFIG

UNTIES_WHAT_DIFFERS = not IS_RELEASE_4
"""Whether `from_pretrained` keeps two weights apart that the config ties, if the files have two values."""


def with_hub_names(model: Any, twin: Any, state: Tensors) -> Tensors:
    """Undo the renaming and fusing of `from_pretrained`. `twin` is the model, built anew from its config."""
    if IS_RELEASE_4:  # It has no function for that, but lets one see what it would write.
        written: Tensors = {}
        with tempfile.TemporaryDirectory() as folder:
            twin.save_pretrained(
                folder,
                state_dict=state,
                safe_serialization=False,
                save_function=lambda shard, _: written.update(shard),
            )
        return written
    # Only conversions that `from_pretrained` makes by default may be undone: none of a `key_mapping`.
    known = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(twin)
    made = getattr(model, "_weight_conversions", None)
    if made is not None and {*map(_identity, made)} <= {*map(_identity, known)}:
        twin._weight_conversions = made
    kept = {name: each for name, each in state.items() if name not in (twin._keys_to_ignore_on_save or ())}
    converted: Tensors = vars(modeling_utils)["revert_weight_conversion"](twin, kept)
    return converted


def _identity(conversion: Any) -> str:
    return repr([type(conversion), conversion.source_patterns, conversion.target_patterns])


def tied_patterns(model: Any) -> list[re.Pattern[str]]:
    """They match the names that `from_pretrained` fills from another weight."""
    return list(map(re.compile, modeling_utils._get_tied_weight_keys(model)))


def write_custom_code(model: Any, folder: Path) -> None:
    """For a class that `register_for_auto_class` was called on, or that came from the hub."""
    if model._auto_class is not None:
        custom_object_save(model, folder, config=model.config)
        model.config.save_pretrained(folder)


def write_generation_config(model: Any, folder: Path) -> None:
    """Its `save_pretrained` would refuse settings that merely have no effect, as many on the hub have."""
    if model.can_generate():
        model.generation_config.compile_config = None
        model.generation_config.to_json_file(folder / GENERATION_CONFIG)


def forward_hooks(module: Any) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
