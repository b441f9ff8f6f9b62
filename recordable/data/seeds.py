"""Giving user code reproducible global generators, without disturbing the training loop's."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import xxhash
from numpy.random.mtrand import get_bit_generator, set_bit_generator

# Stands in for NumPy's global bit generator, which may be of another kind here than in a spawned worker.
_BORROWED_BITS = np.random.MT19937(0)


def derive_seed(*parts: int | str) -> int:
    """64 bits that depend on `parts` alone. Changing how would change every resumed run's data."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode())


@contextmanager
def borrowed_generators() -> Iterator[None]:
    """Put the global Python, NumPy and torch CPU generators back afterwards."""
    python_state = random.getstate()
    numpy_bits, numpy_state = get_bit_generator(), np.random.get_state(legacy=False)
    torch_state = torch.default_generator.get_state()
    try:
        set_bit_generator(_BORROWED_BITS)
        yield
    finally:
        random.setstate(python_state)
        set_bit_generator(numpy_bits)
        np.random.set_state(numpy_state)  # The swap dropped the spare normal deviate.
        torch.default_generator.set_state(torch_state)


def seed_generators(*parts: int | str) -> None:
    """Seed the borrowed generators. This runs once a sample, so each call is the cheapest of its kind."""
    seed = derive_seed(*parts)
    random.seed(seed)
    # NumPy and torch run the same algorithm on 32 bits of seed: the same bits would give them one stream.
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed & 0xFFFFFFFF)
