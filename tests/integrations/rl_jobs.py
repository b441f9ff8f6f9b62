"""Small jobs of reinforcement learning. Each has a function to build its state, and one to go on with it."""

import hashlib
import json
import sys
import warnings
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import gymnasium as gym
import numpy as np
import stable_baselines3 as sb3
from gymnasium import wrappers
from stable_baselines3.common import vec_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv, FakeImageEnv
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import LinearSchedule, set_random_seed

import recordable


def short(name, **keywords):
    return gym.make(name, max_episode_steps=7, **keywords)


def wrapped(name, *layers):
    env = short(name)
    for layer in layers:
        env = layer(env)
    return env


def vectorized(mode, **keywords):
    env = gym.make_vec("CartPole-v1", 3, mode, max_episode_steps=7, **keywords)
    if keywords:  # These wrappers need the default way of resetting.
        return env
    for layer in ("RecordEpisodeStatistics", "NormalizeObservation", "NormalizeReward", "FlattenObservation"):
        env = getattr(wrappers.vector, layer)(env)
    return wrappers.vector.ClipReward(env, -1, 1)


class Drift(gym.Env, gym.utils.EzPickle):
    """Its constructor makes a closure over the object."""

    def __init__(self, scale):
        gym.utils.EzPickle.__init__(self, scale)
        self.action_space, self.place = gym.spaces.Discrete(2), np.zeros(2)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self.observe = lambda: self.place * scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        self.place = self.place + self.np_random.normal(action, size=2)
        return self.observe(), 0.0, False, False, {}


class Randomized(gym.Wrapper):
    def reset(self, **keywords):
        result, model = super().reset(**keywords), self.unwrapped.model
        model.body_mass[1:] *= self.np_random.uniform(0.9, 1.1)
        model.opt.gravity[2] *= self.np_random.uniform(0.9, 1.1)
        model.opt.viscosity = self.np_random.uniform(0, 0.1)
        return result


CLASSIC = ["Acrobot-v1", "CartPole-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Pendulum-v1"]
TOY_TEXT = [
    "Blackjack-v1",
    "CliffWalking-v1",
    "FrozenLake-v1",
    max(filter(lambda id: "Taxi" in id, gym.registry)),
]

ENVIRONMENTS = {
    **{name: partial(short, name) for name in CLASSIC + TOY_TEXT},
    "normalizers": lambda: wrapped(
        "Pendulum-v1",
        partial(wrappers.DtypeObservation, dtype=np.float64),
        wrappers.RecordEpisodeStatistics,
        wrappers.NormalizeObservation,
        wrappers.NormalizeReward,
    ),
    "closures": lambda: wrapped(
        "Pendulum-v1",
        partial(wrappers.RescaleAction, min_action=np.float32(-1), max_action=np.float32(1)),
        wrappers.ClipAction,
        partial(wrappers.RescaleObservation, min_obs=np.float32(0), max_obs=np.float32(1)),
        partial(wrappers.ReshapeObservation, shape=(3, 1)),
        partial(wrappers.TimeAwareObservation, flatten=False),
        partial(wrappers.FilterObservation, filter_keys=["obs", "time"]),
        wrappers.FlattenObservation,
        partial(wrappers.ClipReward, min_reward=-5),
    ),
    "memories": lambda: wrapped(
        "CartPole-v1",
        partial(wrappers.StickyAction, repeat_action_probability=0.5),
        partial(wrappers.DelayObservation, delay=2),
        partial(wrappers.FrameStackObservation, stack_size=3, padding_type="zero"),
        wrappers.Autoreset,
    ),
    "sync": partial(vectorized, "sync"),
    "same step": partial(vectorized, "sync", vector_kwargs={"autoreset_mode": "SameStep"}),
    "native": partial(vectorized, "vector_entry_point"),
    "EzPickle": partial(Drift, 2),
    "MuJoCo Ant": lambda: wrappers.NormalizeObservation(gym.make("Ant-v5")),
    "MuJoCo Hopper": lambda: Randomized(short("Hopper-v5")),
}


def started(make, seed):
    (env := make()).reset(seed=seed)
    env.action_space.seed(seed)
    return {"env": env}


def built(make, seed):
    """The seed is none of the agent's settings, so the two jobs differ as those of a script without one do."""
    set_random_seed(seed)
    (agent := make()).env.seed(seed)
    agent.action_space.seed(seed)
    return {"agent": agent}


def play(state, steps=17):
    env, results = state["env"], []
    for _ in range(steps):
        observation, reward, is_terminal, is_cut, _ = env.step(env.action_space.sample())
        results.append([observation, reward, is_terminal, is_cut])
        if not isinstance(env, gym.vector.VectorEnv) and (is_terminal or is_cut):
            results.append(env.reset()[0])
    return results


def normalized(name, **keywords):
    envs = make_vec_env(partial(short, name), 2, **keywords)
    return vec_env.VecNormalize(vec_env.VecFrameStack(envs, 2))


def agent(algorithm, env, policy="MlpPolicy", **settings):
    is_on_policy = algorithm in (sb3.PPO, sb3.A2C)
    sizes = {"n_steps": 8} if is_on_policy else {"buffer_size": 20, "learning_starts": 10, "train_freq": 2}
    batch = {} if algorithm is sb3.A2C else {"batch_size": 4}
    return algorithm(policy, env, policy_kwargs={"net_arch": [8]}, device="cpu", **sizes | batch | settings)


def noise():
    return OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))


AGENTS = {
    "PPO": lambda: agent(sb3.PPO, "CartPole-v1", n_epochs=1, learning_rate=LinearSchedule(0.01, 0.001, 1)),
    "PPO normalized": lambda: agent(sb3.PPO, normalized("Pendulum-v1"), n_epochs=1, use_sde=True),
    "PPO on gray images": lambda: agent(sb3.PPO, FakeImageEnv(4, 36, 36), "CnnPolicy", n_epochs=1),
    "SAC": lambda: agent(sb3.SAC, short("Pendulum-v1")),
    "SAC normalized": lambda: agent(sb3.SAC, normalized("Pendulum-v1"), use_sde=True),
    "SAC with HER": lambda: agent(
        sb3.SAC,
        BitFlippingEnv(3, continuous=True),
        "MultiInputPolicy",
        replay_buffer_class=sb3.HerReplayBuffer,
    ),
    "A2C": lambda: agent(
        sb3.A2C, vec_env.VecMonitor(vec_env.DummyVecEnv([partial(short, "FrozenLake-v1")] * 2))
    ),
    "DQN": lambda: agent(sb3.DQN, short("MountainCar-v0"), target_update_interval=5),
    "TD3": lambda: agent(sb3.TD3, normalized("MountainCarContinuous-v0"), action_noise=noise()),
    "MuJoCo PPO": lambda: agent(sb3.PPO, normalized("Walker2d-v5"), n_epochs=1),
}


def learn(state):
    return outcome(state["agent"].learn(16, reset_num_timesteps=False))


def outcome(agent):
    returns = [(each["r"], each["l"]) for each in agent.ep_info_buffer]
    return [agent.num_timesteps, [each.numpy() for each in agent.policy.state_dict().values()], returns]


JOBS = {name: (partial(started, make), play) for name, make in ENVIRONMENTS.items()} | {
    name: (partial(built, make), learn) for name, make in AGENTS.items()
}


def digest(results):
    with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
        return hashlib.sha256(repr(results).encode()).hexdigest()


def resumed(name, folder):
    build, go_on = JOBS[name]
    before = dict(state := build(seed=1))
    recordable.Run(folder).resume(state)
    assert all(state[key] is each for key, each in before.items())
    return digest(go_on(state))


def loaded(name, folder):
    state = recordable.load(folder, trusted=["gymnasium.envs.mujoco"] if "MuJoCo" in name else [])
    recordable.Run(folder).resume(state, exclude=list(state))  # Just the global generators.
    return digest(JOBS[name][1](state))


def _tried(function, folder):
    try:
        return function(folder.name, folder)
    except Exception as error:
        return repr(error)


def go_on_with_all(folder):
    """Resume and load each job that is saved there, and print digests of what follows."""
    warnings.filterwarnings("error", category=UserWarning, module="tests|recordable")
    if find_spec("mujoco") and not hasattr(import_module("mujoco"), "mj_copyData"):
        warnings.filterwarnings("ignore", r"Resumed .* saved: (\S+/data(, |\.$))+$")
    folders = Path(folder).iterdir()
    print(json.dumps({each.name: [_tried(resumed, each), _tried(loaded, each)] for each in folders}))
