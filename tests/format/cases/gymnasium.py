import gymnasium
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from tests.format.cases.unplugged import Corridor
from tests.format.making import filled, weights


def build(shift):
    envs = VecNormalize(make_vec_env(lambda: gymnasium.make("CartPole-v1"), seed=0))
    envs.returns += 3 + shift
    envs.venv.envs[0].unwrapped.state = np.arange(4.0) + shift
    agent = PPO("MlpPolicy", envs, n_steps=2, batch_size=2, policy_kwargs={"net_arch": []})
    filled(agent.policy, shift)
    corridor = Corridor(7)
    corridor.place = 2 + shift
    return {"agent": agent, "corridor": gymnasium.wrappers.FlattenObservation(corridor)}


def facts(state):
    agent, corridor = state["agent"], state["corridor"]
    (monitor,) = agent.env.envs
    return [
        [type(agent), weights(agent.policy), agent.env.returns],
        [type(monitor), monitor.unwrapped.spec.id, monitor.unwrapped.state],
        corridor.observation(corridor.unwrapped.place),
    ]
