"""Keeping the user's code that a save or a load runs from moving the global random generators."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from recordable.engine import device_rng

_LOOKAHEAD = (1 << 12, 1 << 20, 1 << 26)
"""Bytes of a stream to search, in turn, for the place that drawing has brought it to."""


class _Stream(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]
    draw: Callable[[int], bytes]


def _streams() -> Iterator[_Stream]:
    yield _Stream(random.getstate, random.setstate, random.seed, random.randbytes)
    if numpy := sys.modules.get("numpy.random"):
        yield _Stream(lambda: numpy.get_state(legacy=False), numpy.set_state, numpy.seed, numpy.bytes)


def _preserve_torch(stack: ExitStack, torch: Any) -> None:
    stack.callback(torch.set_rng_state, torch.get_rng_state())
    for kind in device_rng.KINDS:
        stack.callback(device_rng.set_states, torch, kind, device_rng.get_states(torch, kind))


@contextmanager
def generators_preserved() -> Iterator[None]:
    """Building a model draws random numbers, which must not change the course of the caller's job."""
    with ExitStack() as stack:
        for stream in _streams():
            stack.callback(stream.set_state, stream.get_state())
        if torch := sys.modules.get("torch"):
            _preserve_torch(stack, torch)
        yield


@contextmanager
def other_draws() -> Iterator[None]:
    """The same, and the block draws other numbers than the next one will."""
    with generators_preserved():
        for stream in _streams():
            stream.draw(4)
        if torch := sys.modules.get("torch"):
            torch.rand(1, device="cpu")
        yield


@contextmanager
def draws_undone() -> Iterator[None]:
    """Preserve the generators, except that one which the block seeds or sets stays as the block leaves it."""
    with ExitStack() as stack:
        for stream in _streams():
            stack.enter_context(_undone_unless_set(stream))
        if torch := sys.modules.get("torch"):
            stack.enter_context(_torch_undone_unless_set(torch))
        yield


@contextmanager
def _undone_unless_set(stream: _Stream) -> Iterator[None]:
    """A stored state is often a later point of the same stream. So the block gets one that nobody has stored."""
    before = stream.get_state()
    stream.seed(seed := int.from_bytes(stream.draw(4)))
    try:
        yield
    finally:
        after, following = stream.get_state(), stream.draw(16)
        has_only_drawn = any(following in _start_of(stream, seed, size) for size in _LOOKAHEAD)
        stream.set_state(before if has_only_drawn else after)


def _start_of(stream: _Stream, seed: int, size: int) -> bytes:
    stream.seed(seed)
    return stream.draw(size)


@contextmanager
def _torch_undone_unless_set(torch: Any) -> Iterator[None]:
    """torch's state begins with its seed, which drawing neither reads nor changes. So a mark can be put there."""
    with ExitStack() as undo:
        _preserve_torch(undo, torch)
        marked = torch.get_rng_state()
        marked[7] ^= 0x40
        torch.set_rng_state(marked)
        mark = torch.initial_seed()
        try:
            yield
        finally:
            if torch.initial_seed() != mark:
                undo.pop_all()
