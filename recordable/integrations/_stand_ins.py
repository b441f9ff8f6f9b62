"""Local functions that a library leaves in its models. They come back as named ones that do the same."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from recordable.codecs.python.callables import add_for_names
from recordable.engine.builder import Fields
from recordable.engine.codec import Codec, Decoder, Encoder
from recordable.format.records import Tagged


class StandInCodec(Codec):
    has_identity = False

    def __init__(self, tag: str, function: Callable[..., Any]) -> None:
        self.tag, self._function = tag, function

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        """The tag says it all."""

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        return self._function


def stand_in(tag: str, function: Callable[..., Any], original: str) -> None:
    """Store the local function whose full name is `original` as a tag, which loads as `function`."""
    add_for_names(StandInCodec(tag, function), original, f"{function.__module__}.{function.__name__}")
