"""Random generators: whatever has a state that can be read and set."""

from __future__ import annotations

import random
from typing import Any

from recordable.engine.builder import Fields
from recordable.engine.codec import ABSENT, Codec, Decoder, Encoder, Matcher
from recordable.engine.plan import AsStored, LoadState, Value
from recordable.engine.registry import codec
from recordable.format.nodes import has_tag
from recordable.format.records import Node, Tagged
from recordable.paths import TreePath


class GeneratorCodec(Codec):
    is_generator = True

    def algorithm(self, generator: Any) -> str:
        """States fit only generators of the same algorithm."""
        raise NotImplementedError

    def create(self, algorithm: str, decoder: Decoder) -> Any:
        raise NotImplementedError

    def get(self, generator: Any) -> Any:
        raise NotImplementedError

    def set(self, generator: Any, state: Any) -> None:
        raise NotImplementedError

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        node["algorithm"] = self.algorithm(obj)
        with encoder.scope(allows_gaps=False):
            node["state"] = encoder.encode_here(self.get(obj))

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        generator = self.create(node["algorithm"], decoder)
        self.set(generator, decoder.decode(node["state"]))
        return generator

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        if not has_tag(node, self.tag):
            return matcher.wrong_kind(live, node, path)
        if node["algorithm"] != self.algorithm(live):
            problem = f"stored as a {node['algorithm']} generator, but the target has {self.algorithm(live)}"
            return matcher.mismatch(live, path, problem)
        matcher.pair(live, node, path)
        return matcher.add(LoadState(path, live, self.set, (AsStored(node["state"]),)))

    def live_part(self, live: Any, name: str) -> Any:
        return self.get(live) if name == "state" else ABSENT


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
