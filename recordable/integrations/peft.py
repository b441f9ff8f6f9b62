"""PEFT models are ordinary modules, base and adapters together. A bare adapter's file restores into them too."""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any

import peft
from peft.tuners.tuners_utils import BaseTunerLayer

from recordable.codecs.python.objects import ObjectCodec
from recordable.codecs.torch.modules import ModuleCodec
from recordable.codecs.torch.translation import TRANSLATORS, Translation
from recordable.engine.codec import Decoder, Matcher
from recordable.engine.registry import route
from recordable.engine.upgrades import Upgrade, add_upgrader, amended
from recordable.errors import RecordableError
from recordable.format.nodes import has_kind, has_tag
from recordable.format.records import Node, Tagged
from recordable.format.tags import Kind
from recordable.names import module_name, package_of
from recordable.trust.allowlist import allow
from recordable.trust.versions import watch_version

__all__: list[str] = []

_CLASS = r"_?[A-Z]\w*"

allow(
    "peft",
    rf"(peft_model|mixed_model|config|utils\.peft_types)\.{_CLASS}",
    r"peft_model\.\w+\.(prepare_inputs_for_generation|_prepare_encoder_decoder_kwargs_for_generation)",
    rf"tuners\.\w+\.(config|layer|model|dora|variants|router)\.{_CLASS}",
    r"tuners\.shira\.mask_functions\.random_mask",
    r"tuners\._buffer_dict\.BufferDict",
    r"utils\.other\.(ModulesToSaveWrapper|TrainableTokensWrapper)",
)
watch_version("peft", 2)


class LayerCodec(ModuleCodec):
    def is_bookkeeping(self, live: Any, name: Hashable) -> bool:
        """peft never reads the spare keywords of a layer's constructor. They vary with its version and device."""
        return name == "kwargs" or super().is_bookkeeping(live, name)


class ConfigCodec(ObjectCodec):
    types = (peft.PeftConfig,)

    def is_bookkeeping(self, live: Any, name: Hashable) -> bool:
        """These say where it came from, like the `_name_or_path` of a model's own config."""
        return name in ("peft_version", "base_model_name_or_path") or super().is_bookkeeping(live, name)


def _is_layer(cls: type) -> bool:
    return issubclass(cls, BaseTunerLayer) and package_of(module_name(cls)) == "peft"


def translate(part: Translation, matcher: Matcher) -> None:
    """An adapter's file leaves the adapter's name out of its keys, and has nothing of the base model."""
    if part.node is not None or not part.stored or part.stored.keys() >= part.live.keys():
        return
    names = _live_names(part)
    if not any(key in part.stored and key not in part.live for key in names):
        return
    part.stored = {names.get(key, key): node for key, node in part.stored.items()}
    for name in part.live.keys() - part.stored.keys() - set(names.values()):
        part.optional.add(name)
        matcher.excuse(part.live[name])


def _live_names(part: Translation) -> dict[str, str]:
    """By the keys that the active adapter's file has. With no embeddings to decide on, peft asks no hub."""
    model, adapter = part.module, part.module.active_adapter
    exported = peft.get_peft_model_state_dict(model, dict(part.live), adapter, save_embedding_layers=False)
    by_identity = {id(each): name for name, each in part.live.items()}
    names = {key: by_identity[id(each)] for key, each in exported.items() if id(each) in by_identity}
    prompt = f"prompt_encoder.{adapter}.embedding.weight"
    if prompt in part.live and sum(name.startswith(f"prompt_encoder.{adapter}.") for name in part.live) == 1:
        names["prompt_embeddings"] = prompt
    return names


def upgrade(nodes: Sequence[Tagged], decoder: Decoder) -> dict[int, Upgrade]:
    """peft's constructors need the layers that they wrap, so none is run. Its layers change little."""
    found = {}
    for node in nodes:
        if has_kind(node, Kind.MODULE) and package_of(node["class"]) == "peft" and "attributes" in node:
            kept = {name: each for name, each in node["attributes"].items() if not _is_lost(each, decoder)}
            found[id(node)] = amended(node, decoder, _complete, attributes=kept)
    return found


def _is_lost(node: Node, decoder: Decoder) -> bool:
    """Whether it is a method of the base model that peft once kept, and that transformers no longer has."""
    if has_tag(node, "method") and has_tag(function := node.get("function"), "global"):
        try:
            decoder.importer.resolve(function["class"])
        except RecordableError:
            return package_of(function["class"]) == "transformers"
    return False


def _complete(module: Any) -> None:
    for cls in type(module).__mro__:
        if package_of(module_name(cls)) == "peft" and "__init__" in vars(cls):
            for name, value in _constants_set_by(vars(cls)["__init__"]).items():
                if not hasattr(module, name):
                    setattr(module, name, ast.literal_eval(value))


@functools.cache
def _constants_set_by(constructor: Any) -> dict[str, ast.expr]:
    """The attributes that it always gives the same value, such as an empty cache."""
    function: Any = ast.parse(textwrap.dedent(inspect.getsource(constructor))).body[0]
    stores = (each for each in ast.walk(function) if isinstance(each, ast.Attribute))
    counts = Counter(each.attr for each in stores if isinstance(each.ctx, ast.Store))
    found = {}
    for statement in function.body:
        match statement:
            case ast.Assign([ast.Attribute(ast.Name("self"), name)], value) | ast.AnnAssign(
                ast.Attribute(ast.Name("self"), name), _, value
            ) if value and counts[name] == 1:
                with suppress(ValueError):
                    ast.literal_eval(value)
                    found[name] = value
    return found


route(LayerCodec(), when=_is_layer)
route(ConfigCodec())
add_upgrader("peft", upgrade)
TRANSLATORS[peft.PeftModel] = translate
