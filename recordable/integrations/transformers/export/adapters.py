"""The adapters of a PEFT model, without their base."""

from __future__ import annotations

import copy
import functools
import math
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import peft
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import PreTrainedModel

from recordable.codecs.torch.wrappers import Weights
from recordable.errors import MismatchError, UnsupportedError
from recordable.integrations.transformers.export.likeness import as_reopened, differences
from recordable.integrations.transformers.export.preprocessors import check_is_a_name
from recordable.integrations.transformers.export.private import write_generation_config
from recordable.logs import listed, warn
from recordable.tools.export.folder import Contents
from recordable.tools.export.hollow import Hollow, Tensors
from recordable.tools.export.names import ADAPTER, MODEL


def describe_adapters(hollow: Hollow, folder: Path) -> Contents:
    """As with `save_pretrained`, one adapter lies in the folder itself, and each other one in a subfolder."""
    model, state = hollow.model, Weights(hollow.model).values
    is_wrapped = isinstance(model, peft.PeftModel)  # The others got their adapters from `add_adapter`.
    base = model.get_base_model() if is_wrapped else model
    first = "default" if is_wrapped or "default" in model.peft_config else next(iter(model.peft_config))
    if is_wrapped:
        _warn_of_an_edited_base(hollow)
    else:
        write_generation_config(model, folder)
    layers = (each for each in model.modules() if isinstance(each, BaseTunerLayer))
    if lost := sorted({each for layer in layers for each in _switches(layer, first)}):
        warn(f"An adapter's files do not say {listed(lost, ', or ')}. Set that again after loading it.")
    own = {name: each for name, each in state.items() if _is_of_an_adapter(name, model)}
    # Some methods compute what they save. The copies of whole layers are only renamed, and may be large.
    hollow.fill(each for name, each in own.items() if ".modules_to_save." not in name)
    contents, written = {}, {*own.values()}
    for name, config in model.peft_config.items():
        check_is_a_name(name, "adapter")
        subfolder = "" if name == first else f"{name}/"
        origin = config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
        _write_config(config, origin, base, folder / subfolder)
        config.base_model_name_or_path = None  # PEFT would ask the hub about it.
        select = functools.partial(_selected, model, name, _is_resized(base, origin) or "auto")
        written.update(select(state).values())
        contents[subfolder + ADAPTER] = hollow.converted(state, select)
    if lost := [name for name, each in state.items() if each.requires_grad and each not in written]:
        raise MismatchError(
            f"An adapter would lack these weights of the base model, which are trainable too: {listed(lost)}.",
            remedy=f"Save and export the result of `merge_and_unload()`, or name a file, such as {MODEL}.",
        )
    return contents


def _warn_of_an_edited_base(hollow: Hollow) -> None:
    """It is no error, since whoever loads an adapter brings the base, and may edit it in the same way."""
    model = hollow.model
    base = model.get_base_model()
    is_plain = isinstance(base, PreTrainedModel) and not getattr(base.config, "quantization_config", None)
    if not is_plain or model.active_peft_config.is_prompt_learning:
        return
    base = copy.deepcopy(model, {id(each): each for each in (*model.parameters(), *model.buffers())}).unload()
    # A class of the user's may need more than its config to be built, and a backbone of timm is never built.
    with tempfile.TemporaryDirectory() as folder, suppress(TypeError, UnsupportedError):
        if found := differences(Weights(base), Weights(as_reopened(base, Path(folder))), hollow):
            warn(f"The adapter needs a base model that is edited like the stored one: {listed(found, '; ')}.")


def _switches(layer: Any, usual: str) -> Iterator[str]:
    """What was set on a layer after it was made."""
    if layer.disable_adapters:
        yield "that the adapters are disabled"
    elif layer.active_adapters != [usual]:
        yield "which adapters are active"
    if isinstance(layer, peft.tuners.lora.LoraLayer):
        for name, scale in layer.scaling.items():
            alpha, rank = layer.lora_alpha[name], layer.r[name]
            if not any(math.isclose(scale, alpha / each) for each in (rank, math.sqrt(rank))):
                yield f"that {name} has another scale"


def _is_of_an_adapter(name: str, model: Any) -> bool:
    return any(part in model.peft_config or part.startswith("adaption_") for part in name.split("."))


def _selected(model: Any, adapter: str, embeddings: Any, state: Tensors) -> Tensors:
    selected = peft.get_peft_model_state_dict(model, state, adapter, save_embedding_layers=embeddings)
    prefix = "" if isinstance(model, peft.PeftModel) else "base_model.model."
    return {prefix + name: each for name, each in selected.items()}


def _write_config(config: Any, origin: str | None, base: Any, folder: Path) -> None:
    config = copy.copy(config)
    config.base_model_name_or_path, config.inference_mode = origin, True
    mapping = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    config.save_pretrained(str(folder), auto_mapping_dict=None if config.task_type else mapping)


def _is_resized(base: Any, origin: str | None) -> bool:
    """If so, the adapter needs the embeddings too. The base's config is looked for on this machine alone."""
    if not (origin and (size := getattr(getattr(base, "config", None), "vocab_size", None))):
        return False
    try:
        return bool(size != type(base.config).from_pretrained(origin, local_files_only=True).vocab_size)
    except OSError:
        warn(
            f"The config of {origin} is not on this machine, so its vocabulary is taken to be the model's. If the "
            "embeddings were resized, download it and export again."
        )
        return False
