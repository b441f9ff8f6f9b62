"""NumPy's random generators."""

from __future__ import annotations

from typing import Any

import numpy as np

from recordable.codecs.python.generators import GeneratorCodec
from recordable.codecs.python.scalars import scalar
from recordable.engine.codec import Unstorable, codec
from recordable.engine.decoder import Decoder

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

    def bits(self, generator: Any) -> Any:
        return generator

    def algorithm(self, generator: Any) -> str:
        if (name := type(self.bits(generator)).__name__) not in _BIT_GENERATORS:
            raise Unstorable(f"{name} is not one of NumPy's bit generators", is_essential=True)
        return name

    def create(self, algorithm: str, decoder: Decoder) -> Any:
        return _bit_generator(algorithm)

    def get(self, generator: Any) -> Any:
        """With the seed sequence, which is what `spawn` draws on."""
        bits = self.bits(generator)
        seeds = bits.seed_seq
        return {"state": bits.state, "seeds": seeds if type(seeds) is np.random.SeedSequence else None}

    def set(self, generator: Any, state: Any) -> None:
        self.bits(generator).__setstate__((state["state"], state["seeds"]))


@codec
class NumpyGeneratorCodec(BitGeneratorCodec):
    tag = "numpy.generator"
    types = (np.random.Generator,)

    def bits(self, generator: Any) -> Any:
        return generator.bit_generator

    def create(self, algorithm: str, decoder: Decoder) -> Any:
        return np.random.Generator(_bit_generator(algorithm))


@codec
class RandomStateCodec(GeneratorCodec):
    tag = "numpy.random_state"
    types = (np.random.RandomState,)

    def algorithm(self, generator: Any) -> str:
        return str(self.get(generator)["bit_generator"])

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
