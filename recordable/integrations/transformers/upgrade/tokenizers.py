"""Tokenizers. One that has a `tokenizer.json` keeps it, so it splits text exactly as it did."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import tokenizers
import transformers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from recordable.codecs.python.state import blank
from recordable.engine.codec import Decoder
from recordable.engine.context import LoadContext
from recordable.engine.upgrades import Upgrade
from recordable.errors import RebuildError
from recordable.format.nodes import has_tag
from recordable.format.records import Node, Tagged
from recordable.integrations.transformers import private
from recordable.integrations.transformers.offline import offline
from recordable.integrations.transformers.upgrade.classes import (
    class_of,
    is_librarys,
    library_base,
    lost_names,
    spans_release_5,
)
from recordable.names import full_classname

_SETTINGS = (
    "model_max_length",
    "padding_side",
    "truncation_side",
    "model_input_names",
    "clean_up_tokenization_spaces",
    "split_special_tokens",
    "chat_template",
    "name_or_path",
)


def upgrade_tokenizer(node: Tagged, decoder: Decoder) -> Upgrade | None:
    attributes = node.get("attributes", {}) if has_tag(node, "object") else {}
    if private.SPECIAL_TOKENS not in attributes or not (cls := _class_now(node, decoder)):
        return None
    kept = {name: each for name, each in attributes.items() if not any(lost_names(each, decoder.importer))}
    return Upgrade(list(kept.values()), functools.partial(_build, cls, kept, node, decoder))


def complete(tokenizer: Any) -> None:
    """Give a loaded tokenizer the attributes that it lacks, taken from a new one with no vocabulary."""
    state = vars(tokenizer)
    for name, value in vars(_example(library_base(type(tokenizer)), state)).items():
        if name not in private.SECOND_VOCABULARY:
            state.setdefault(name, value)


def _class_now(node: Tagged, decoder: Decoder) -> Any:
    """In release 5, `BertTokenizer` is what `BertTokenizerFast` was. The generic class stands in for the rest."""
    if cls := class_of(node, decoder.importer, PreTrainedTokenizerBase):
        return cls
    if not (is_librarys(node["class"]) and private.BACKEND in node["attributes"]):
        return None
    heir: Any = getattr(transformers, node["class"].rpartition(".")[2].removesuffix("Fast"), None)
    is_backed = isinstance(heir, type) and issubclass(heir, PreTrainedTokenizerFast)
    return decoder.importer.resolve_class(full_classname(heir if is_backed else PreTrainedTokenizerFast))


def _build(cls: Any, attributes: dict[str, Node], node: Tagged, decoder: Decoder) -> Any:
    state = decoder.decode_fields(attributes)
    if spans_release_5(decoder.context):
        state = private.with_special_tokens_of_release_5(state)
        if private.BACKEND not in state:
            return _constructed(cls, state, node, decoder)
    tokenizer = blank(cls)
    vars(tokenizer).update(state)
    if set_state := getattr(cls, "__setstate__", None):
        set_state(tokenizer, state)
    complete(tokenizer)
    return tokenizer


def _keywords(cls: Any, state: dict[str, Any]) -> dict[str, Any]:
    """The constructor's switches and special tokens. Any other text could be the path of a file."""
    parameters = inspect.signature(cls.__init__).parameters
    switches = {
        name: value
        for name, value in state["init_kwargs"].items()
        if name in parameters and isinstance(value, int | float | None)
    }
    return switches | {name: each for name, each in state[private.SPECIAL_TOKENS].items() if each is not None}


def _example(cls: Any, state: dict[str, Any]) -> Any:
    with offline():
        try:
            return cls(**_keywords(cls, state))
        except Exception:  # It needs its files. What all of its kind have is still known.
            if not issubclass(cls, PreTrainedTokenizerFast):
                return transformers.ByT5Tokenizer(extra_ids=0)
            generic: Any = PreTrainedTokenizerFast
            return generic(tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()))


def _constructed(cls: Any, state: dict[str, Any], node: Tagged, decoder: Decoder) -> Any:
    """Release 5 has rewritten the slow tokenizers, so one is made anew from its vocabulary."""
    vocabulary = _vocabulary(cls, state)
    if vocabulary is None or not is_librarys(cls):
        raise cannot_convert(node, decoder.context)
    added = private.added_tokens(state)
    keywords = _keywords(cls, state) | {name: state[name] for name in _SETTINGS if name in state}
    with offline():
        tokenizer = cls(
            **vocabulary,
            **keywords,
            added_tokens_decoder=added,
            extra_special_tokens=state[private.UNNAMED_TOKENS],
        )
    if any(tokenizer.convert_tokens_to_ids(str(token)) != number for number, token in added.items()):
        raise cannot_convert(node, decoder.context)
    return tokenizer


def _vocabulary(cls: Any, state: dict[str, Any]) -> dict[str, Any] | None:
    """The constructor's arguments for WordPiece, and for a tokenizer of bytes, which has no files."""
    if not issubclass(cls, PreTrainedTokenizerFast):
        return None if cls.vocab_files_names else {}
    is_usual = state.get("do_basic_tokenize") and not state["init_kwargs"].get("never_split")
    return {"vocab": dict(state["vocab"])} if is_usual else None


def cannot_convert(node: Tagged, context: LoadContext) -> RebuildError:
    saved = context.packages["transformers"].version
    return RebuildError(
        f"The {node.class_name} in {node.record} is a slow tokenizer of transformers {saved}, which the "
        "installed version can build only from its original files.",
        file=node.record,
        remedy="Load the other entries with `only`, and get the tokenizer with `from_pretrained`.",
    )
