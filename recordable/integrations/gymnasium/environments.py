"""Which codec takes which environment or wrapper."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.utils import EzPickle
from gymnasium.vector import AsyncVectorEnv, VectorEnv
from gymnasium.wrappers.utils import RunningMeanStd

from recordable.codecs.python.stateful import can_load_state
from recordable.engine.builder import Fields, replace_node
from recordable.engine.codec import Encoder, Unstorable
from recordable.engine.registry import route
from recordable.integrations.gymnasium import private
from recordable.integrations.gymnasium.attributes import AttributesCodec, has_own_state_methods
from recordable.integrations.gymnasium.ezpickle import EzPickleCodec


class WrapperCodec(EzPickleCodec):
    def local(self, obj: object) -> dict[str, Callable[[Any], object]]:
        return super().local(obj) | private.closures_of(obj)


class WorkersCodec(AttributesCodec):
    """A vector environment whose state is in other processes, which could only hand it over as a pickle."""

    def encode_structure(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        reason = "its environments run in other processes, so their state is lost"
        if can_load_state(obj):
            raise Unstorable(reason)
        if has_own_state_methods(obj):
            super().encode_structure(obj, node, encoder)
        else:
            replace_node(node, encoder.gap(reason))


route(EzPickleCodec(gymnasium.Env, VectorEnv, EzPickle))
route(WrapperCodec(gymnasium.Wrapper))
route(AttributesCodec(RunningMeanStd))
route(WorkersCodec(AsyncVectorEnv))
