"""Agents and their parts, stored by their attributes, since their own `save` pickles and leaves out state."""

from __future__ import annotations

from typing import Any

import gymnasium
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from recordable.codecs.torch.devices import device_for
from recordable.engine.builder import Fields
from recordable.engine.codec import Decoder, Encoder, Folder, Matcher
from recordable.engine.live import reachable
from recordable.engine.plan import Replace, Update
from recordable.engine.registry import Priority, route
from recordable.format.nodes import has_field
from recordable.format.records import Node, Tagged
from recordable.integrations.gymnasium.attributes import AttributesCodec
from recordable.integrations.gymnasium.environments import WorkersCodec
from recordable.integrations.stable_baselines3 import private
from recordable.names import full_classname
from recordable.paths import TreePath, show


class DeviceCodec(AttributesCodec):
    """An agent or a buffer notes the device for its tensors, which has to be wherever the policy is."""

    def fill(self, obj: Any, node: Tagged, decoder: Decoder) -> None:
        super().fill(obj, node, decoder)
        if "device" in vars(obj):
            obj.device = torch.device(device_for(str(obj.device), decoder))

    def kept(self, live: Any) -> set[str]:
        return super().kept(live) | {"device"}


class AgentCodec(DeviceCodec):
    def folder(self, obj: Any) -> Folder:
        return Folder.AS_ENTRY

    def encode_structure(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        super().encode_structure(obj, node, encoder)
        if private.is_within_rollout(obj):
            encoder.context.cautions.append(
                f"{show(encoder.path)} has not learnt from its last steps yet, so save it in `_on_rollout_start`"
            )

    def kept(self, live: Any) -> set[str]:
        return super().kept(live) | {*private.LAST_SEEN}

    def is_rebound(self, live: object, node: Node) -> bool:
        """With several environments, `learn` first puts the action noise in a wrapper."""
        is_wrapped = has_field(node, "class") and node["class"] == full_classname(VectorizedActionNoise)
        return (is_wrapped and type(live) is not VectorizedActionNoise) or super().is_rebound(live, node)

    def match_state(self, live: Any, node: Tagged, path: TreePath, matcher: Matcher) -> None:
        super().match_state(live, node, path, matcher)
        matcher.defer(_match_last_seen, live, node, path, matcher)


def _match_last_seen(agent: BaseAlgorithm, node: Tagged, path: TreePath, matcher: Matcher) -> None:
    """Restore the last observations only with the environments. Otherwise they would describe other episodes."""
    environments = (each for each in reachable(agent.env) if isinstance(each, gymnasium.Env | VecEnv))
    if all(map(matcher.is_paired, environments)):
        for name in private.LAST_SEEN:
            if name in node.get("attributes", {}) and matcher.selects(place := (*path, name)):
                matcher.add(Update(path, agent, setattr, (name, Replace(node["attributes"][name], place))))


_AGENTS = AgentCodec(BaseAlgorithm)

route(_AGENTS)
# Otherwise the library's `save`, which pickles, would be tried first. A subclass's own `save` still is.
route(_AGENTS, when=lambda cls: getattr(cls, "save", None) is BaseAlgorithm.save, priority=Priority.RULE)
route(DeviceCodec(BaseBuffer))
route(AttributesCodec(ActionNoise, BaseCallback, Distribution, RunningMeanStd, VecEnv))
route(WorkersCodec(SubprocVecEnv))
