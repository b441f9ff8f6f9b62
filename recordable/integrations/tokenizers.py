"""Hugging Face tokenizers, each as the `tokenizer.json` that the library itself reads."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer
from tokenizers.implementations.base_tokenizer import BaseTokenizer

from recordable.codecs.python.registered import Attachment, Converter
from recordable.engine.codec import Unstorable
from recordable.engine.registry import add, codec
from recordable.format.records import Tagged
from recordable.integrations._entries import EntryCodec
from recordable.trust.allowlist import allow

__all__: list[str] = []


@dataclass(frozen=True, eq=False)
class Backend:
    """Stands for a live tokenizer whose owner sets its padding and truncation anew for each call.

    A restore compares it with the stored one regardless of those two.
    """

    tokenizer: Tokenizer


@codec
class TokenizerCodec(Converter):
    tag = "tokenizers.tokenizer"
    types = (Tokenizer, Backend)

    def stored_class(self, obj: Any) -> Any:
        return Tokenizer

    def to_data(self, obj: Any) -> Any:
        if isinstance(obj, Backend):
            obj = obj.tokenizer
        try:
            text = obj.to_str()
        except Exception as error:  # The library raises nothing more specific.
            raise Unstorable(f"tokenizers cannot write it ({error})") from error
        return {
            "file": Attachment("tokenizer.json", text.encode()),
            "encode_special_tokens": obj.encode_special_tokens,  # The file has no place for this.
        }

    def from_data(self, data: Any, version: int) -> Any:
        tokenizer = Tokenizer.from_buffer(bytes(data["file"].data))
        tokenizer.encode_special_tokens = data["encode_special_tokens"]
        return tokenizer

    def are_equal(self, live: Any, loaded: Any) -> bool:
        if isinstance(live, Backend):
            return _apart_from_calls(live.tokenizer) == _apart_from_calls(loaded)
        return super().are_equal(live, loaded)

    def can_refill(self, live: Any, node: Tagged) -> bool:
        return True

    def refill(self, live: Any, loaded: Any) -> None:
        live.__setstate__(loaded.__getstate__())
        live.encode_special_tokens = loaded.encode_special_tokens


def _apart_from_calls(tokenizer: Tokenizer) -> object:
    return json.loads(tokenizer.to_str()) | {"padding": None, "truncation": None}


add(EntryCodec("tokenizers.object", BaseTokenizer))

allow(
    "tokenizers",
    "AddedToken|Encoding",
    r"(normalizers|pre_tokenizers|processors|decoders)\.[A-Z]\w*",
    r"implementations\.\w+\.\w+Tokenizer",
)
