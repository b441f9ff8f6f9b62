"""sentence-transformers: encoders, their modules and their losses, all rebuilt from their attributes.

Release 5.4 moved nearly every class, so the names here cover both layouts.
"""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Hashable
from pathlib import PurePath
from typing import Any

from sentence_transformers import SentenceTransformer, SentenceTransformerModelCardData
from torch import nn

from recordable.codecs.python.callables import GlobalCodec
from recordable.codecs.python.custom_save import saves_itself
from recordable.codecs.python.objects import ObjectCodec
from recordable.codecs.torch.modules import ModuleCodec
from recordable.engine.builder import Fields
from recordable.engine.codec import Codec, Decoder, Encoder, Matcher
from recordable.engine.registry import Priority, add_variant, route
from recordable.errors import UntrustedError
from recordable.format.records import Tagged
from recordable.names import package_of
from recordable.paths import TreePath
from recordable.trust.allowlist import allow, allow_instances
from recordable.trust.versions import watch_version

__all__: list[str] = []

_CACHES = (
    "_prompt_length_mapping",
    "_method_signature_cache",
    "_chat_template_suffix_cache",
    "_accelerate_placement_hook",
    "_checked_labels",
    "_checked_teacher_scale",
)
_ORIGIN = ("_model_config", "_model_card_text", "_model_card_vars", "trust_remote_code")
"""Attributes that loading and exporting set."""
_OF_THE_LAST_BATCH = ("cache", "random_states")
"""What a loss with gradient caching keeps from its forward pass for the backward pass."""
_LOCAL_PATHS = ("template_path", "save_dir")
"""An export renders the first as a Jinja template and writes to the second, so no checkpoint may set them."""
_UNSTORED = ("eval_results_dict", "code_carbon_callback")
"""Evaluators with all their data, and a live meter."""

*_, _CARD = (
    cls for cls in SentenceTransformerModelCardData.__mro__ if cls.__name__.endswith("ModelCardData")
)
"""The base of all kinds of model card."""

_losses = importlib.import_module("..losses", SentenceTransformer.__module__)
_DISTANCES = {
    f"{metric.__name__}.{name}": function
    for metric in (_losses.TripletDistanceMetric, _losses.SiameseDistanceMetric)
    for name, function in vars(metric).items()
    if inspect.isfunction(function) and name.isupper()
}


class LayerCodec(ModuleCodec):
    def module_state(self, obj: Any) -> Any:
        getattr(obj, "similarity_fn_name", None)  # An encoder settles on its default when it is first asked.
        state = super().module_state(obj)
        if not isinstance(state, dict):
            return state
        if all(name in state for name in _OF_THE_LAST_BATCH):
            state = state | dict.fromkeys(_OF_THE_LAST_BATCH)
        return state

    def finish_loading(self, module: Any, node: Tagged) -> None:
        if hazard := _hazard_to_an_export(module):
            raise UntrustedError(
                f"{node.record} could lead an export out of its folder: {hazard}.",
                file=node.record,
                remedy="Build the model, and `restore` into it.",
            )

    def live_part(self, live: Any, name: str) -> Any:
        """`restore` never sets an attribute that is shown here but that the module lacks. It only compares it."""
        part = super().live_part(live, name)
        if name == "attributes" and hasattr(live, "config_file_name"):
            return part | {"config_file_name": live.config_file_name}
        return part

    def is_bookkeeping(self, live: Any, name: Hashable) -> bool:
        if type(live).__name__ == "SpladePooling" and str(name).endswith("embedding_dimension"):
            return True  # It notes the width of its first input.
        return name in _CACHES or name in _ORIGIN or super().is_bookkeeping(live, name)


class ModelCardCodec(ObjectCodec):
    """What a model collects for its README. The fields that are left out get their defaults when it is loaded."""

    types = (_CARD,)

    def stored_state(self, obj: Any, state: Any) -> Any:
        return {name: value for name, value in state.items() if name not in _LOCAL_PATHS + _UNSTORED}

    def fill(self, obj: Any, node: Tagged, decoder: Decoder) -> None:
        super().fill(obj, _without_paths(node), decoder)

    def match_state(self, live: Any, node: Tagged, path: TreePath, matcher: Matcher) -> None:
        super().match_state(live, _without_paths(node), path, matcher)

    def is_bookkeeping(self, live: Any, name: Hashable) -> bool:
        return True


class DistanceCodec(Codec):
    """The distances of the triplet and contrastive losses are lambdas, but each has a name in its class."""

    tag = "sentence_transformers.distance"
    has_identity = False

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        node["data"] = next(name for name, function in _DISTANCES.items() if function is obj)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        return _DISTANCES[node["data"]]


def _hazard_to_an_export(module: nn.Module) -> str | None:
    """An export takes its template from whatever is in the card's place, and builds paths from these names."""
    if not isinstance(card := getattr(module, "model_card_data", None), _CARD | None):
        return f"model_card_data is a {type(card).__name__}, not a model card"
    for name in (getattr(module, "config_file_name", ""), *getattr(module, "sub_modules", ())):
        if (path := PurePath(str(name))).anchor or ".." in path.parts:
            return f"a file or a route is named {name!r}"
    return None


def _without_paths(card: Tagged) -> Tagged:
    attributes = {name: each for name, each in card.get("attributes", {}).items() if name not in _LOCAL_PATHS}
    return Tagged(card.tag, {"class": card.class_name, "attributes": attributes}, card.record)


def _is_layer(cls: type) -> bool:
    packages = {package_of(base.__module__) for base in cls.__mro__}
    is_ours = "sentence_transformers" in packages and "transformers" not in packages
    return is_ours and issubclass(cls, nn.Module) and not saves_itself(cls)


route(LayerCodec(), when=_is_layer, priority=Priority.RULE)
route(ModelCardCodec())
add_variant(GlobalCodec.tag, DistanceCodec(), lambda obj: obj in _DISTANCES.values())

_CLASS = r"[A-Z]\w*"
_KIND = r"((base|sentence_transformer|cross_encoder|sparse_encoder)\.)?"

# The constructors of encoders, and of some modules and losses, load a model by its name and may run its code.
allow_instances(
    "sentence_transformers",
    rf"{_KIND}(model|SentenceTransformer|CrossEncoder|SparseEncoder)\.(SentenceTransformer|(Cross|Sparse)Encoder)",
    rf"{_KIND}(modules|models|losses)\.\w+\.(?!Cached){_CLASS}",
    rf"{_KIND}model_card\.\w+ModelCardData",
    rf"{_KIND}(modules|models)\.tokenizer\.\w+\.(WhitespaceTokenizer|PhraseTokenizer|TransformersTokenizerWrapper)",
    r"base\.modality\.InputFormatter",
)
allow(
    "sentence_transformers",
    r"util\.similarity\.(\w+_sim|(pairwise_)?dot_score|SimilarityFunction)",
    r"similarity_functions\.SimilarityFunction",
    rf"{_KIND}losses\.\w+\.BatchHardTripletLossDistanceFunction\.\w+_distance",
    rf"{_KIND}losses\.\w+\.Cached\w+(\.calculate_loss)?",  # A Matryoshka loss holds these as values.
)
watch_version("sentence_transformers", 2)
