"""Configs, tokenizers and processors. Their attributes are stored, so every later edit is kept."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import transformers
from transformers.feature_extraction_utils import FeatureExtractionMixin
from transformers.image_processing_base import ImageProcessingMixin

from recordable.engine.codec import Decoder, Matcher, Unstorable
from recordable.engine.plan import Value
from recordable.engine.registry import add
from recordable.engine.upgrades import earlier_version
from recordable.format.nodes import has_tag
from recordable.format.records import Node, Tagged
from recordable.integrations._contents import Contents
from recordable.integrations._entries import EntryCodec
from recordable.integrations.tokenizers import Backend
from recordable.integrations.transformers import private
from recordable.integrations.transformers.allowlist import REOPEN_THEIR_FILES
from recordable.integrations.transformers.upgrade import tokenizers
from recordable.integrations.transformers.upgrade.classes import spans_release_5
from recordable.integrations.transformers.upgrade.settings import match_upgraded
from recordable.names import package_of
from recordable.paths import TreePath

_UPGRADED = (
    transformers.PretrainedConfig,
    transformers.GenerationConfig,
    transformers.PreTrainedTokenizerBase,
)


class PreprocessorCodec(EntryCodec):
    def stored_state(self, obj: Any, state: Any) -> Any:
        state = super().stored_state(obj, state)
        is_backed = isinstance(obj, transformers.PreTrainedTokenizerFast)
        return private.without_second_vocabulary(type(obj), state) if is_backed else state

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        is_upgraded = isinstance(live, _UPGRADED) and earlier_version("transformers", matcher.context)
        if is_upgraded and has_tag(node, "object", SentencePieceCodec.tag):
            return match_upgraded(live, node, path, matcher)
        return super().match(live, node, path, matcher)

    def live_part(self, live: Any, name: str) -> Any:
        part = super().live_part(live, name)
        if name == "attributes" and isinstance(live, transformers.PreTrainedTokenizerFast):
            return part | {private.BACKEND: Backend(live.backend_tokenizer)}
        return part

    def is_bookkeeping(self, live: Any, name: Hashable) -> bool:
        if isinstance(live, transformers.PreTrainedTokenizerBase):
            return name == "deprecation_warnings"  # The warnings that it has already given.
        is_config = isinstance(live, transformers.PretrainedConfig | transformers.GenerationConfig)
        return is_config and name in (private.HASH_OF_THIS_PROCESS, *private.ORIGIN_OF_A_CONFIG)

    def comes_to(self, live: Any, name: Hashable, stored: Node) -> bool:
        """A classifier's first loss sets `problem_type`, and `Seq2SeqTrainer` fills in generation defaults."""
        if vars(live).get(name) is not None:
            return False
        if isinstance(live, transformers.GenerationConfig):
            return (name, stored) in private.generation_defaults(live).items()
        return (
            isinstance(live, transformers.PretrainedConfig)
            and name == "problem_type"
            and (stored == "regression") == (live.num_labels == 1)
        )


class SentencePieceCodec(Contents):
    """Some tokenizers drop their vocabulary when copied, and read it again from the path that it came from.

    A checkpoint must not depend on that file, so their `__getstate__` and `__setstate__` are passed over.
    """

    tag = "transformers.sentencepiece"

    def to_data(self, obj: Any) -> Any:
        name = type(obj).__name__
        if package_of(type(obj).__module__) != "transformers":
            raise Unstorable(f"{name} inherits a `__getstate__` that leaves out its vocabulary")
        attributes = private.without_normalizer(vars(obj))
        return {"name": name, "attributes": attributes}

    def from_data(self, data: Any, version: int) -> Any:
        if data["name"] not in REOPEN_THEIR_FILES:
            raise ValueError(f"{data['name']!r} is not a SentencePiece tokenizer")
        cls = private.tokenizer_class(data["name"])
        tokenizer = cls.__new__(cls)
        vars(tokenizer).update(data["attributes"])
        private.set_up_normalizer(tokenizer)
        return tokenizer

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        if spans_release_5(decoder.context):
            raise tokenizers.cannot_convert(node, decoder.context)
        tokenizer = super().decode(node, decoder)
        if earlier_version("transformers", decoder.context) and isinstance(tokenizer, _UPGRADED):
            tokenizers.complete(tokenizer)
        return tokenizer

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        if has_tag(node, self.tag) and earlier_version("transformers", matcher.context):
            return match_upgraded(live, node, path, matcher)
        return super().match(live, node, path, matcher)


def _reopens_its_files(cls: type) -> bool:
    return any(
        base.__name__ in REOPEN_THEIR_FILES and package_of(base.__module__) == "transformers"
        for base in cls.__mro__
    )


add(
    PreprocessorCodec(
        "transformers.object",
        transformers.PretrainedConfig,
        transformers.GenerationConfig,
        transformers.PreTrainedTokenizerBase,
        transformers.ProcessorMixin,
        FeatureExtractionMixin,
        ImageProcessingMixin,
    )
)
add(SentencePieceCodec(), when=_reopens_its_files)
