"""The classes on the default allowlist: those that neither run other code nor reach files or the network.

Left out are loggers, callbacks, the video recorder and the vector environment that starts processes. Agents and
monitors go through `gymnasium/sealed.py`, since their state says where logs go.
"""

from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecMonitor

from recordable.integrations.gymnasium.sealed import seal
from recordable.trust.allowlist import allow

_CLASS = r"[A-Z]\w*"
_VECTOR = (
    "dummy_vec_env|stacked_observations|vec_(check_nan|extract_dict_obs|frame_stack|normalize|transpose)"
)

allow(
    "stable_baselines3",
    rf"(common|dqn|sac|td3)\.policies\.{_CLASS}",
    rf"common\.(buffers|distributions|envs\.\w+|noise|running_mean_std|torch_layers)\.{_CLASS}",
    rf"common\.vec_env\.({_VECTOR})\.{_CLASS}",
    r"common\.sb2_compat\.rmsprop_tf_like\.RMSpropTFLike",
    r"common\.type_aliases\.TrainFreq(uencyUnit)?",
    r"common\.utils\.(Constant|Float|Linear)Schedule",
    r"her\.(goal_selection_strategy\.GoalSelectionStrategy|her_replay_buffer\.HerReplayBuffer)",
)
seal(A2C, DDPG, DQN, PPO, SAC, TD3, Monitor, VecMonitor)
