"""Every use of the private interface of transformers, and of `kernels`, which it decorates its layers with."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Iterator
from typing import Any

import transformers
from transformers import modeling_utils

CAPTURING_HOOK = "output_capturing_hook"
"""Collects hidden states. A model installs these when it is first asked for some."""

HASH_OF_THIS_PROCESS = "_original_object_hash"
"""By which a generation config knows that it was edited. Python hashes its text anew in each process."""

ORIGIN_OF_A_CONFIG = (
    "_name_or_path",
    "_commit_hash",
    "_from_model_config",
    "transformers_version",
    "architectures",
    "dtype",
    "sentence_transformers",
)
"""What `from_pretrained` and `save_pretrained` note in it, also those of sentence-transformers."""

_MODEL = "transformers.modeling_utils.PreTrainedModel"
REQUIRE_GRADS_HOOK = f"{_MODEL}.enable_input_require_grads.<locals>.make_inputs_require_grads"
OFFLOADING_CHECKPOINT = f"{_MODEL}._activation_checkpointing_enable.<locals>.checkpoint_func"

_OF_THIS_PROCESS = {
    "_output_capturing_hooks_installed",
    "_compiled_call",
    "_last_compile_config",
    "_kernel_funcs",
    "_kernel_repo",
    "_kernels_device",
    "_kernels_mode",
    "_use_kernels",  # With this set, `train()` and `eval()` download code.
}

BACKEND = "_tokenizer"
"""The attribute in which a fast tokenizer has its `tokenizers.Tokenizer`."""

SECOND_VOCABULARY = {"_vocab", "_merges", "_vocab_scores"}
"""What a tokenizer's constructor was given. Its `tokenizer.json` has the same, and is far quicker to read."""
READ_THE_SECOND_VOCABULARY = {"LayoutXLMTokenizer", "WhisperTokenizer"}


def without_second_vocabulary(cls: type, state: dict[str, Any]) -> dict[str, Any]:
    if not cls.__module__.startswith("transformers.") or cls.__name__ in READ_THE_SECOND_VOCABULARY:
        return state
    return {name: value for name, value in state.items() if name not in SECOND_VOCABULARY}


def without_normalizer(state: dict[str, Any]) -> dict[str, Any]:
    """Marian's tokenizer makes itself a function that normalizes punctuation."""
    return {name: value for name, value in state.items() if name != "punc_normalizer"}


def tokenizer_class(name: str) -> Any:
    if name == "SPMTokenizer":  # The part of a `DebertaV2Tokenizer` that has the vocabulary, in release 4.
        return importlib.import_module("transformers.models.deberta_v2.tokenization_deberta_v2").SPMTokenizer
    return getattr(transformers, name)


def set_up_normalizer(tokenizer: Any) -> None:
    if hasattr(type(tokenizer), "_setup_normalizer"):
        tokenizer._setup_normalizer()


def without_transients(state: dict[str, Any]) -> dict[str, Any]:
    """A module's state, less what it builds on demand and the kernels that were downloaded for it."""
    dropped = _OF_THIS_PROCESS | ({"forward"} if "_kernel_repo" in state else set())
    kept = {name: value for name, value in state.items() if name not in dropped}
    return kept | ({"kernel_config": None} if "kernel_config" in state else {})


def do_what_init_does(module: Any) -> None:
    """Constructors also do things that are not state, and that depend on what is installed."""
    attributes = vars(module)
    for name in _OF_THIS_PROCESS:
        attributes.pop(name, None)
    cls: type = type(module)
    if functions := _kernel_functions(*_forwards(cls)):
        attributes["_kernel_funcs"] = {name: type(function)() for name, function in functions.items()}
    if isinstance(module, modeling_utils.PreTrainedModel):
        # Without this, `output_hidden_states=True` silently returns nothing.
        registry: Any = vars(modeling_utils)["_CAN_RECORD_REGISTRY"]  # A plain dict in earlier releases.
        registry[str(cls) if type(registry) is dict else module] = module._can_record_outputs


def _kernel_functions(*forwards: Any) -> dict[str, Any]:
    """The functions that `use_kernelized_func` expects each instance to hold a copy of."""
    return {
        getattr(function, "__name__", None) or function.kernel_layer_name: function
        for forward in forwards
        for name, cell in zip(forward.__code__.co_freevars, forward.__closure__ or (), strict=True)
        if name == "decorator_args"
        for function in cell.cell_contents
    }


def _forwards(cls: type) -> Iterator[Any]:
    for base in cls.__mro__:
        forward = vars(base).get("forward")
        while inspect.isfunction(forward):
            yield forward
            forward = getattr(forward, "__wrapped__", None)


def generation_defaults(config: Any) -> dict[str, Any]:
    """What None stands for in a `GenerationConfig`. In transformers 4, the attributes start with these values."""
    return dict(getattr(config, "_get_default_generation_params", dict)())
