"""All that is known here of gymnasium's attributes, most of which are private."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import vector, wrappers
from gymnasium.envs import toy_text

from recordable.integrations.gymnasium.attributes import TRAITS, Traits, none, unset

ARGUMENTS = ("_ezpickle_args", "_ezpickle_kwargs")
"""All that `EzPickle` keeps of an object."""

RENDERER = "mujoco_renderer"
"""It holds the windows of a MuJoCo environment."""

CLOSURES: dict[type, tuple[str, ...]] = {
    wrappers.TimeAwareObservation: ("_time_preprocess_func", "_append_data_func", "_obs_postprocess_func"),
    **dict.fromkeys(
        (
            wrappers.ClipAction,
            wrappers.ClipReward,
            wrappers.DtypeObservation,
            wrappers.FilterObservation,
            wrappers.FlattenObservation,
            wrappers.GrayscaleObservation,
            wrappers.RescaleAction,
            wrappers.RescaleObservation,
            wrappers.ReshapeObservation,
            wrappers.ResizeObservation,
        ),
        ("func",),
    ),
}
"""The functions that a wrapper's constructor makes from its arguments alone. A subclass may have others."""


def closures_of(wrapper: object) -> dict[str, Callable[[Any], object]]:
    return {name: functools.partial(_remade, name) for name in CLOSURES.get(type(wrapper), ())}


def _remade(name: str, wrapper: Any) -> object:
    return getattr(type(wrapper)(wrapper.env, **wrapper._saved_kwargs), name)


def construct(obj: Any, attributes: Mapping[str, Any]) -> None:
    """As `EzPickle` does, but on the object itself, to which the constructor's closures then refer."""
    arguments, keywords = (attributes[name] for name in ARGUMENTS)
    type(obj).__init__(obj, *arguments, **keywords)


TRAITS.update(
    {
        gymnasium.Env: Traits(volatile=("_np_random_seed",)),
        gymnasium.Wrapper: Traits({"_cached_spec": none}),
        toy_text.BlackjackEnv: Traits(
            {"screen": unset, "clock": unset},  # It looks for these with `hasattr`.
            volatile=("dealer", "player", "dealer_top_card_suit", "dealer_top_card_value_str"),
        ),
        toy_text.TaxiEnv: Traits(volatile=("s", "fickle_step")),
        toy_text.FrozenLakeEnv: Traits(volatile=("s",)),
        wrappers.PassiveEnvChecker: Traits(volatile=("_previous_data",)),
        # The clock of `perf_counter` starts anew with each machine.
        wrappers.RecordEpisodeStatistics: Traits({"episode_start_time": lambda _: time.perf_counter()}),
        wrappers.vector.RecordEpisodeStatistics: Traits(
            {"episode_start_times": lambda wrapper: np.full(wrapper.num_envs, time.perf_counter())}
        ),
        vector.VectorEnv: Traits(volatile=("_np_random_seed",)),
        vector.SyncVectorEnv: Traits({"env_fns": lambda _: []}, volatile=("_env_obs",)),
    }
)
