"""All that is known here of stable-baselines3's attributes and of its training loop, much of which is private."""

from __future__ import annotations

import inspect
import time
import traceback

from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common import distributions, vec_env
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.monitor import Monitor

from recordable.integrations.gymnasium.attributes import TRAITS, Traits, none

LAST_SEEN = ("_last_obs", "_last_original_obs", "_last_episode_starts")
"""What an agent has from its environments. `learn` resets them if the first is `None`."""


def is_within_rollout(agent: BaseAlgorithm) -> bool:
    """Whether this is a callback after a step of the environments, of which only the loop's variables know yet."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "collect_rollouts")
    return any(frame.f_locals.get("self") is agent and "new_obs" in frame.f_locals for frame in frames)


_MONITOR = Traits({"results_writer": none, "t_start": lambda _: time.time()})

TRAITS.update(
    {
        BaseAlgorithm: Traits(
            {
                "_logger": lambda _: Logger(None, []),
                "_custom_logger": lambda _: False,
                "tensorboard_log": none,
                "start_time": lambda _: time.time_ns(),
                "_num_timesteps_at_start": lambda agent: agent.num_timesteps,
                # The goal of the running `learn`, by which an off-policy agent's schedules measure its progress.
                "_total_timesteps": lambda agent: agent.num_timesteps,
            }
        ),
        BaseCallback: Traits({"locals": lambda _: {}, "globals": lambda _: {}}),
        distributions.Distribution: Traits(dict.fromkeys(("distribution", "gaussian_actions"), none)),
        distributions.StateDependentNoiseDistribution: Traits(
            {"_latent_sde": none}, volatile=("weights_dist", "exploration_mat", "exploration_matrices")
        ),
        HerReplayBuffer: Traits(hidden=("env",)),
        Monitor: _MONITOR,
        vec_env.VecMonitor: _MONITOR,
        vec_env.VecNormalize: Traits(hidden=("venv", "returns")),
        vec_env.VecEnv: Traits(volatile=("_seeds", "reset_infos", "buf_infos", "actions")),
        vec_env.VecEnvWrapper: Traits(
            {"class_attributes": lambda wrapper: dict(inspect.getmembers(type(wrapper)))}
        ),
    }
)
