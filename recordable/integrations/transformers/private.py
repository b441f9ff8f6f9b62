"""Every use of the private interface of transformers, and of `kernels`, which it decorates its layers with."""

from __future__ import annotations

import copy
import importlib
import inspect
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import transformers
from transformers import modeling_utils

CAPTURING_HOOK = "output_capturing_hook"
"""Collects hidden states. A model installs these when it is first asked for some."""

HASH_OF_THIS_PROCESS = "_original_object_hash"
"""A generation config uses this to tell whether it was edited. Python's `hash` differs in each process."""

ORIGIN_OF_A_CONFIG = (
    "_name_or_path",
    "_commit_hash",
    "_from_model_config",
    "transformers_version",
    "architectures",
    "dtype",
    "sentence_transformers",
)
"""The fields that `from_pretrained` and `save_pretrained` set, in transformers and sentence-transformers."""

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


# What it takes to read the configs, weights and tokenizers of earlier versions.

IS_RELEASE_4 = transformers.__version__.startswith("4.")

ATTENTION = "_attn_implementation_internal"
IMPLEMENTATIONS = (ATTENTION, "_experts_implementation_internal")
"""Where a config names the kernels that its model runs. Some names mean code on the hub."""

KEYWORDS_OF_A_CONFIG = {"_name_or_path": "name_or_path", "_output_attentions": "output_attentions"}
"""The private attributes of a config that its constructor takes, with their keywords."""

FORMER_FIELDS = (
    "tie_word_embeddings",
    "position_embedding_type",
    "use_cache",
    "rope_theta",
    "partial_rotary_factor",
    "global_attn_every_n_layers",
)
"""What configs once had, although their models had no use for it, or now find it in another field."""

FORMER_BUFFERS = ("bias", "masked_bias", "inv_freq", "embed_positions")
"""Non-persistent buffers that layers no longer have, or have elsewhere."""

POSITIONS = "position_embedding_type"
"""BERT and its kin now always add absolute positions."""

STALE = ("vocab_size", "warnings_issued")
"""Attributes that a layer computes nothing with. Resizing the embeddings does not update `vocab_size`."""

CONVERSIONS = "_weight_conversions"
"""How `from_pretrained` converted the weights, in objects that change with each version."""

CHECKPOINTING = "_gradient_checkpointing_func"


def is_transient(name: str) -> bool:
    return name in _OF_THIS_PROCESS


def enable_checkpointing(model: Any, function: Any) -> None:
    model._set_gradient_checkpointing(enable=True, gradient_checkpointing_func=function)


def may_be_absent(model: Any, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_missing or ())


def may_be_left_over(model: Any, name: str) -> bool:
    """`from_pretrained` also passes over two buffers that were once stored."""
    patterns = (
        *(model._keys_to_ignore_on_load_unexpected or ()),
        r"rotary_emb\.inv_freq$",
        r"\bposition_ids$",
    )
    return any(re.search(pattern, name) for pattern in patterns)


class KeyRules:
    """The rules by which `from_pretrained` converts the names of a model's weights. They remember earlier names."""

    def __init__(self, model: Any) -> None:
        self._model = model
        if not IS_RELEASE_4:
            self._loading = importlib.import_module("transformers.core_model_loading")
            rules = vars(modeling_utils)["get_model_conversion_mapping"](model)
            self._renamings = [each for each in rules if isinstance(each, self._loading.WeightRenaming)]
            self._converters = [each for each in rules if isinstance(each, self._loading.WeightConverter)]

    def in_order(self, names: Iterable[str]) -> list[str]:
        """Sort them so that expert 10 comes after expert 9."""
        return list(names) if IS_RELEASE_4 else sorted(names, key=self._loading.dot_natural_key)

    def rename(self, name: str) -> tuple[str, str | None]:
        """Return the new name and, if the weight has to be converted too, the pattern that says how."""
        if IS_RELEASE_4:
            model = self._model
            return model._get_key_renaming_mapping([name], model._checkpoint_conversion_mapping)[name], None
        renamed, pattern = self._loading.rename_source_key(name, self._renamings, self._converters)
        return renamed, pattern

    def convert(self, target: str, sources: Sequence[tuple[str, str, Any]]) -> dict[str, Any]:
        """Return the weights that are made of these sources, each a name, its pattern and a tensor."""
        by_pattern = {pattern: each for each in self._converters for pattern in each.source_patterns}
        converter = copy.deepcopy(by_pattern[sources[0][1]])
        for name, pattern, tensor in sources:
            converter.add_tensor(target, name, pattern, tensor)
        made = converter.convert(target, model=self._model, config=self._model.config)
        made = made[0] if isinstance(made, tuple) else made  # Release 5.0 also returns its errors.
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


SPECIAL_TOKENS, UNNAMED_TOKENS = "_special_tokens_map", "_extra_special_tokens"


def with_special_tokens_of_release_5(state: dict[str, Any]) -> dict[str, Any]:
    """Release 4 has the unnamed ones among the named, and uses `extra_special_tokens` for a model's own."""
    named = dict(state[SPECIAL_TOKENS])
    unnamed = list(named.pop("additional_special_tokens", None) or ())
    keywords = dict(state["init_kwargs"])
    keywords.pop("additional_special_tokens", None)
    keywords |= keywords.pop("extra_special_tokens", None) or {}
    kept = {name: value for name, value in state.items() if name != "extra_special_tokens"}
    return kept | {
        SPECIAL_TOKENS: named,
        UNNAMED_TOKENS: unnamed,
        "SPECIAL_TOKENS_ATTRIBUTES": list(named),
        "init_kwargs": keywords,
    }


def added_tokens(state: dict[str, Any]) -> dict[int, Any]:
    """The added tokens of a slow tokenizer, by their ids."""
    return dict(state["_added_tokens_decoder"])
