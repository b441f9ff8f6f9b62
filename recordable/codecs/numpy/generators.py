"""NumPy's random generators."""

from __future__ import annotations

from typing import Any

import numpy as np

from recordable.codecs.python.generators import GeneratorCodec
from recordable.codecs.python.scalars import scalar
from recordable.engine.builder import Fields
from recordable.engine.codec import ABSENT, Codec, Decoder, Encoder, Matcher, Unstorable
from recordable.engine.plan import Keep, Value
from recordable.engine.registry import codec
from recordable.format.nodes import has_tag
from recordable.format.records import Node, Tagged
from recordable.paths import TreePath

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def _bit_generator(name: str) -> np.random.BitGenerator:
    if name not in _BIT_GENERATORS:
        raise ValueError(f"{name} is not one of NumPy's bit generators")
    bits: np.random.BitGenerator = getattr(np.random, name)(0)
    return bits


@codec
class BitGeneratorCodec(GeneratorCodec):
    tag = "numpy.bit_generator"
    types: tuple[type, ...] = tuple(getattr(np.random, name) for name in _BIT_GENERATORS)

    def algorithm(self, generator: Any) -> str:
        return type(generator).__name__

    def create(self, algorithm: str, decoder: Decoder) -> Any:
        return _bit_generator(algorithm)

    def get(self, generator: Any) -> Any:
        """With the seed sequence, which is what `spawn` draws on."""
        seeds = generator.seed_seq
        return {"state": generator.state, "seeds": seeds if type(seeds) is np.random.SeedSequence else None}

    def set(self, generator: Any, state: Any) -> None:
        if np.lib.NumpyVersion(np.__version__) >= "2.0.0":
            generator.__setstate__((state["state"], state["seeds"]))
        else:  # Only the constructor takes a seed sequence.
            generator.__init__(state["seeds"])
            generator.state = state["state"]


@codec
class NumpyGeneratorCodec(Codec):
    """All its state is in its bit generator, which others may share."""

    tag = "numpy.generator"
    is_generator = True
    types = (np.random.Generator,)

    def encode(self, obj: np.random.Generator, node: Fields, encoder: Encoder) -> None:
        if (name := type(obj.bit_generator).__name__) not in _BIT_GENERATORS:
            raise Unstorable(f"{name} is not one of NumPy's bit generators", is_essential=True)
        node["bits"] = encoder.encode_here(obj.bit_generator)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        return np.random.Generator(decoder.decode(node["bits"]))

    def match(self, live: np.random.Generator, node: Node, path: TreePath, matcher: Matcher) -> Value:
        if not has_tag(node, self.tag):
            return matcher.wrong_kind(live, node, path)
        matcher.pair(live, node, path)
        matcher.match(live.bit_generator, node["bits"], path, in_place=True, always=True)
        return Keep(live)

    def live_part(self, live: Any, name: str) -> Any:
        return live.bit_generator if name == "bits" else ABSENT


@codec
class RandomStateCodec(GeneratorCodec):
    tag = "numpy.random_state"
    types = (np.random.RandomState,)

    def algorithm(self, generator: Any) -> str:
        if (name := str(self.get(generator)["bit_generator"])) not in _BIT_GENERATORS:
            raise Unstorable(f"{name} is not one of NumPy's bit generators", is_essential=True)
        return name

    def create(self, algorithm: str, decoder: Decoder) -> Any:
        return np.random.RandomState(_bit_generator(algorithm))

    def get(self, generator: Any) -> Any:
        return generator.get_state(legacy=False)

    def set(self, generator: Any, state: Any) -> None:
        generator.set_state(state)


def _seed_sequence(state: dict[str, Any]) -> np.random.SeedSequence:
    if state["pool_size"] > 1024:
        raise ValueError("the pool of a seed sequence is too large")
    return np.random.SeedSequence(**state)


scalar("numpy.seed_sequence", np.random.SeedSequence, lambda seeds: seeds.state, _seed_sequence)
