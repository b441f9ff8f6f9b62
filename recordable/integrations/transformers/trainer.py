"""A `Trainer` is refused. Its attributes could be stored, but they would not make it continue."""

from __future__ import annotations

from typing import Any

from recordable.engine.builder import Fields
from recordable.engine.codec import Codec, Encoder, Unstorable
from recordable.engine.registry import add
from recordable.names import full_classname


class TrainerCodec(Codec):
    tag = "transformers.trainer"

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        raise Unstorable(
            "a stored transformers Trainer could not resume; use CheckpointMixin, or save its parts"
        )


# By name, since importing the class is slow and needs accelerate.
add(TrainerCodec(), when=lambda cls: "transformers.trainer.Trainer" in map(full_classname, cls.__mro__))
