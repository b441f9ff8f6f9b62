"""Random generators: whatever has a state that can be read and set."""

from __future__ import annotations

import random
from typing import Any

from recordable.checkpoint.records import Node, Tagged, tag_of
from recordable.codecs.python.comparing import is_same
from recordable.engine.codec import Apply, Codec, codec
from recordable.engine.decoder import Decoder
from recordable.engine.encoder import Encoder
from recordable.engine.restorer import Restorer
from recordable.paths import TreePath


class GeneratorCodec(Codec):
    def algorithm(self, generator: Any) -> str:
        """States fit only generators of the same algorithm."""
        raise NotImplementedError

    def create(self, algorithm: str, decoder: Decoder) -> Any:
        raise NotImplementedError

    def get(self, generator: Any) -> Any:
        raise NotImplementedError

    def set(self, generator: Any, state: Any) -> None:
        raise NotImplementedError

    def encode(self, obj: Any, node: Tagged, encoder: Encoder) -> None:
        node["algorithm"] = self.algorithm(obj)
        encoder.note_place(obj)
        with encoder.scope(allows_gaps=False):
            node["state"] = encoder.encode_here(self.get(obj))

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        generator = self.create(node["algorithm"], decoder)
        self.set(generator, decoder.decode(node["state"]))
        return generator

    def restore(self, live: Any, node: Node, path: TreePath, restorer: Restorer) -> Apply:
        if tag_of(node) != self.tag:
            return restorer.wrong_kind(live, node, path)
        if node["algorithm"] != self.algorithm(live):
            problem = f"stored as a {node['algorithm']} generator, but the target has {self.algorithm(live)}"
            return restorer.mismatch(live, path, problem)
        restorer.pair(live, node)
        (state,) = restorer.stored.load([node["state"]])
        return restorer.in_place(live, lambda: self.set(live, state))

    def is_same(self, live: Any, node: Tagged, restorer: Restorer) -> bool:
        return is_same(self.get(live), node["state"], restorer)


@codec
class RandomCodec(GeneratorCodec):
    tag = "random"
    types = (random.Random,)

    def algorithm(self, generator: Any) -> str:
        return "MT19937"

    def create(self, algorithm: str, decoder: Decoder) -> Any:
        return random.Random(0)

    def get(self, generator: Any) -> Any:
        return generator.getstate()

    def set(self, generator: Any, state: Any) -> None:
        generator.setstate(state)
