"""Configs. The installed constructor knows the earlier names of their fields, such as `rope_theta`."""

from __future__ import annotations

import copy
import functools
import inspect
from typing import Any

from transformers import GenerationConfig, PretrainedConfig

from recordable.engine.codec import Decoder
from recordable.engine.upgrades import Upgrade, amended
from recordable.format.nodes import has_tag
from recordable.format.records import Tagged
from recordable.integrations.transformers import private
from recordable.integrations.transformers.offline import configs_in, offline, refuse_named_backbone
from recordable.integrations.transformers.upgrade.classes import (
    class_of,
    is_librarys,
    library_base,
    spans_release_5,
)
from recordable.names import full_classname


def upgrade_config(node: Tagged, decoder: Decoder) -> Upgrade | None:
    if not has_tag(node, "object"):
        return None
    if class_of(node, decoder.importer, PretrainedConfig):
        return amended(node, decoder, functools.partial(_renew, decoder=decoder))
    if class_of(node, decoder.importer, GenerationConfig):
        return amended(node, decoder, functools.partial(_renew_generation, decoder=decoder))
    return None


def _renew(config: Any, decoder: Decoder) -> None:
    cls, stored = type(config), dict(vars(config))
    kernels = [(each, vars(each).copy()) for each in configs_in(config)]
    try:
        fresh = vars(_constructed(library_base(cls), stored))
    except Exception as error:
        message = f"The installed transformers refuses the stored {full_classname(cls)} ({error})."
        decoder.context.warn_once(message, f"{message} It is loaded as it was saved.")
        return
    own = {name: value for name, value in stored.items() if name not in fresh and _is_own(cls, name, value)}
    vars(config).clear()
    vars(config).update(fresh | own)
    for each, before in kernels:  # A constructor resets these, in the configs that it is given too.
        vars(each).update({name: before[name] for name in private.IMPLEMENTATIONS if name in before})


def _constructed(cls: type, stored: dict[str, Any]) -> Any:
    refuse_named_backbone(stored)
    keywords = {private.KEYWORDS_OF_A_CONFIG.get(name, name): value for name, value in stored.items()}
    public = {name: value for name, value in keywords.items() if not name.startswith("_")}
    with offline():
        return cls(
            **{
                name: each if isinstance(each, PretrainedConfig) else copy.copy(each)
                for name, each in public.items()
            }
        )


def _is_own(cls: Any, name: str, value: object) -> bool:
    """Whether an attribute that the constructor has dropped stays. Of public ones, only a user's class has any."""
    if name.startswith("_"):
        return True
    if is_librarys(cls) or inspect.isdatadescriptor(inspect.getattr_static(cls, name, None)):
        return False
    is_default = (name, value) in private.generation_defaults(GenerationConfig).items()
    return not is_default or name in inspect.signature(cls.__init__).parameters


def _renew_generation(config: Any, decoder: Decoder) -> None:
    """Release 4 wrote its defaults in, but a `max_length` of 20 that is now set counts the prompt too."""
    if spans_release_5(decoder.context):
        defaults = private.generation_defaults(config).items()
        vars(config).update({name: None for name, value in defaults if vars(config).get(name) == value})
    for name, value in vars(library_base(type(config))()).items():
        vars(config).setdefault(name, value)
