"""diffusers: models, noise schedulers, their configs and `EMAModel`, all rebuilt from their attributes."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

from diffusers.configuration_utils import FrozenDict
from diffusers.models.modeling_utils import ModelMixin
from diffusers.schedulers.scheduling_utils import SchedulerMixin
from torch import nn
from torch.utils.checkpoint import checkpoint

from recordable.codecs.python.containers import CollectionCodec
from recordable.codecs.python.custom_save import saves_itself
from recordable.codecs.python.entries import match_entries, match_unsaved
from recordable.codecs.python.held import Held, settable
from recordable.codecs.python.objects import ObjectCodec
from recordable.codecs.python.state import set_attributes
from recordable.codecs.python.stateful import can_load_state
from recordable.codecs.torch.modules import ModuleCodec
from recordable.engine.builder import Fields
from recordable.engine.codec import Encoder, Matcher, Unstorable
from recordable.engine.live import is_array
from recordable.engine.plan import Update, Value
from recordable.engine.registry import Priority, route
from recordable.format.nodes import has_field, has_tag
from recordable.format.records import Node, Tagged, follow
from recordable.integrations._offload import refuse_offloaded
from recordable.integrations._stand_ins import stand_in
from recordable.names import full_classname
from recordable.paths import TreePath
from recordable.trust.allowlist import allow, allow_instances
from recordable.trust.versions import watch_version

__all__: list[str] = []

_ORIGIN_OF_A_CONFIG = (
    "_class_name",
    "_diffusers_version",
    "_name_or_path",
    "_commit_hash",
    "_use_default_values",
)
"""Fields that constructing, loading and exporting set. The last is a list whose order differs in each process."""

_BESIDE_AN_EMA = {"cur_decay_value", "temp_stored_params"}

_MODEL = "diffusers.models.modeling_utils.ModelMixin"
_CHECKPOINTING = f"{_MODEL}.enable_gradient_checkpointing.<locals>._gradient_checkpointing_func"


class ModelCodec(ModuleCodec):
    types = (ModelMixin,)

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        refuse_offloaded(obj)
        super().encode(obj, node, encoder)


class OffloadedGroupCodec(ObjectCodec):
    """Group offloading, which can be applied to any library's model."""

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        if obj.offload_to_disk_path:  # The model has uninitialized tensors in their place.
            raise Unstorable(
                "diffusers has offloaded weights to disk, so they would be lost", is_essential=True
            )
        super().encode(obj, node, encoder)


class ConfigCodec(CollectionCodec):
    types = (FrozenDict,)

    def is_bookkeeping(self, live: Any, name: Hashable) -> bool:
        return name in _ORIGIN_OF_A_CONFIG

    def settings(self, live: Any) -> Mapping[Any, Any]:
        return {name: value for name, value in live.items() if name not in _ORIGIN_OF_A_CONFIG}


class SchedulerCodec(ObjectCodec):
    """Sampling gives a scheduler new attributes and tensors of other lengths, so those are no mismatch."""

    types = (SchedulerMixin,)

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        is_alike = has_tag(node, self.tag) and matcher.means(node["class"], type(live))
        has_own_loading = can_load_state(live) or hasattr(type(live), "__setstate__")
        if has_own_loading or not (is_alike and has_field(node, "attributes")):
            return super().match(live, node, path, matcher)
        matcher.pair(live, node, path)
        saved, current = node["attributes"], vars(live)
        fitting = {
            name: current[name] for name in saved if name in current and _fits(current[name], saved[name])
        }
        attributes = match_entries(fitting, saved, path, matcher, by_name=False)
        match_unsaved(live, [name for name in current if name not in saved], path, matcher)
        return matcher.add(Update(path, live, set_attributes, (attributes,)))


def _fits(live: Any, node: Node) -> bool:
    """Whether an attribute can be filled in place. Its lists hold the model's last outputs."""
    if not is_array(live):
        return not isinstance(live, list)
    node = follow(node)
    dtype = str(live.dtype).removeprefix("torch.")
    return has_field(node, "shape") and (node["shape"], node.get("dtype")) == (list(live.shape), dtype)


class EmaCodec(ObjectCodec):
    """Its `state_dict` leaves out the last decay, and the trained weights that `store` has put aside."""

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        value = super().match(live, node, path, matcher)
        if isinstance(node, Tagged) and matcher.counterpart(node) is live:
            saved, held = node.get("attributes", {}), Held(node, matcher)
            for name, each in settable(live, saved.keys() & _BESIDE_AN_EMA).items():
                held.restore(live, each, saved[name], (*path, name))
        return value


def checkpoint_layer(module: nn.Module, *args: Any) -> Any:
    return checkpoint(module.__call__, *args, use_reentrant=False)


def _route_by_name(codec: ObjectCodec, name: str) -> None:
    """For a class whose module is slow to import."""
    route(
        codec,
        when=lambda cls: name in map(full_classname, cls.__mro__) and not saves_itself(cls),
        priority=Priority.RULE,
    )


route(ModelCodec())
route(ConfigCodec())
route(SchedulerCodec())
_route_by_name(EmaCodec(), "diffusers.training_utils.EMAModel")
_route_by_name(OffloadedGroupCodec(), "diffusers.hooks.group_offloading.ModuleGroup")
stand_in("diffusers.checkpoint", checkpoint_layer, _CHECKPOINTING)

_CLASS = r"_?[A-Z]\w*"
_FAMILIES = "autoencoders|condition_embedders|controlnets|latent_upscaler|transformers|unets"
_LAYERS = "activations|adapter|attention(_processor)?|(down|up)sampling|embeddings|lora|normalization|resnet"

allow(
    "diffusers",
    # A NATTEN processor downloads its kernel.
    rf"models\.(({_FAMILIES})\.\w+|{_LAYERS}|modeling_outputs)\.(?!\w*Natten){_CLASS}",
    r"models\.attention_dispatch\.AttentionBackendName",
    rf"schedulers\.(deprecated\.)?scheduling_(?!utils)\w+\.{_CLASS}",
    r"schedulers\.scheduling_utils\.SchedulerOutput",
    r"configuration_utils\.FrozenDict",
    r"training_utils\.EMAModel",
    r"(image|video)_processor\.\w+Processor\w*",
)
allow_instances("diffusers", r"models\.autoencoders\.vae\.VectorQuantizer")  # Its `remap` is a file to read.
watch_version("diffusers", 2)
