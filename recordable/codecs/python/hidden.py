"""State that a class's `__getstate__` or `__reduce__` leaves out.

Most of what those drop is a cache or a handle, which nothing tells from state. A random generator is neither.
"""

from __future__ import annotations

from typing import Any

from recordable.codecs.python.state import attributes_of, is_attributes
from recordable.engine.builder import Fields
from recordable.engine.codec import Encoder
from recordable.engine.registry import codec_for
from recordable.paths import show


def look_for_hidden_generators(obj: object, state: Any, node: Fields, encoder: Encoder) -> None:
    """Only where the state is a choice of the attributes. Anything else may hold a generator in another form."""
    own = attributes_of(obj)
    if state is None or (is_attributes(state) and state.keys() <= own.keys()):
        hidden = {name: value for name, value in own.items() if name not in (state or ())}
        if generators := {name: each for name, each in hidden.items() if codec_for(type(each)).is_generator}:
            encoder.at_the_end(_caution_unless_stored, generators, node)


def _caution_unless_stored(generators: dict[str, object], node: Fields, encoder: Encoder) -> None:
    encoder.context.cautions += [
        f"the random generator {show((*encoder.path, name))} is left out by its owner's `__getstate__` or "
        "`__reduce__`, so add it to the state"
        for name, generator in generators.items()
        if encoder.node_of(generator) is None
    ]
