"""Run the library's constructors on stored values, which must not lead them to a hub, a file or other code."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from huggingface_hub import constants
from transformers import PretrainedConfig

from recordable.engine.global_rng import generators_preserved

_lock = threading.RLock()


@contextmanager
def offline() -> Iterator[None]:
    """Some constructors look up a backbone or fetch a kernel, and take no `local_files_only`."""
    with _lock, generators_preserved():
        was_offline, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
        try:
            yield
        finally:
            constants.HF_HUB_OFFLINE = was_offline


def refuse_named_backbone(fields: Mapping[str, Any]) -> None:
    """A constructor would look up the name in a config's `backbone`, which may be the path of a folder."""
    if isinstance(fields.get("backbone"), str) and not fields.get("backbone_config", True):
        raise ValueError("it names a backbone that would have to be looked up")


@contextmanager
def without_code(config: Any) -> Iterator[None]:
    """Around the constructor of a model, which then builds nothing but the library's own layers."""
    configs = list(configs_in(config))
    for each in configs:
        refuse_named_backbone(vars(each))
        if each.model_type.startswith("timm"):
            raise ValueError("timm would build what its config names, which may be a file")
    # With an `auto_map`, an `AutoModel` inside would offer to run the code that it names.
    maps = [(each, vars(each).pop("auto_map")) for each in configs if "auto_map" in vars(each)]
    try:
        yield
    finally:
        for each, auto_map in maps:
            each.auto_map = auto_map


def configs_in(config: Any) -> Iterator[Any]:
    """Yield the config and all the configs inside it."""
    yield config
    for value in vars(config).values():
        if isinstance(value, PretrainedConfig):
            yield from configs_in(value)
