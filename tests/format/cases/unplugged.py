"""Environments and an agent as they were stored before their libraries had plugins: by what `__getstate__` gave."""

import gymnasium
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from tests.format.making import filled, weights


class Corridor(gymnasium.Env, gymnasium.utils.EzPickle):
    def __init__(self, length):
        gymnasium.utils.EzPickle.__init__(self, length)
        self.length, self.observation_space = length, gymnasium.spaces.Discrete(length)


def build(shift):
    agent = PPO("MlpPolicy", "CartPole-v1", n_steps=2, batch_size=2, policy_kwargs={"net_arch": []})
    filled(agent.policy, shift)
    agent.set_logger(Logger(None, []))
    agent.num_timesteps = 10 + shift
    agent.env.envs[0].unwrapped.state = np.arange(4.0) + shift
    normalizer = VecNormalize(DummyVecEnv([lambda: gymnasium.make("Pendulum-v1")]))
    normalizer.obs_rms.mean += 2 + shift
    return {"agent": agent, "normalizer": normalizer, "corridor": Corridor(7)}


def facts(state):
    agent = state["agent"]
    return [
        [type(agent), agent.num_timesteps, weights(agent.policy), agent.env.envs[0].unwrapped.state],
        state["normalizer"].normalize_obs(np.zeros(3)),
        state["corridor"].length,
    ]


def load_options():
    return {"trusted": ["gymnasium", "stable_baselines3"]}
