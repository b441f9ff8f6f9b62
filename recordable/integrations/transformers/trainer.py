"""A `Trainer` is refused. Its attributes could be stored, but they would not make it continue."""

from __future__ import annotations

from typing import Any

from recordable.checkpoint.records import Tagged
from recordable.engine.codec import Codec, Unstorable, add
from recordable.engine.encoder import Encoder
from recordable.names import full_classname


class TrainerCodec(Codec):
    tag = "transformers.trainer"

    def encode(self, obj: Any, node: Tagged, encoder: Encoder) -> None:
        raise Unstorable("a transformers Trainer belongs to its job; save its model, optimizer and scheduler")


# By name, since importing the class is slow and needs accelerate.
add(TrainerCodec(), when=lambda cls: "transformers.trainer.Trainer" in map(full_classname, cls.__mro__))
