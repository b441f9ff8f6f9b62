"""Environments and agents resume bit for bit, or else say that they don't."""

import contextlib
import json
import multiprocessing
import threading
from contextlib import closing, nullcontext
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import recordable
from recordable import Run
from tests.checkpoint.forging import Forgery
from tests.format import goldens
from tests.processes import run

gym, sb3 = pytest.importorskip("gymnasium"), pytest.importorskip("stable_baselines3")

from stable_baselines3.common import vec_env  # noqa: E402
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback  # noqa: E402

from tests.integrations import rl_jobs  # noqa: E402
from tests.integrations.rl_jobs import AGENTS, JOBS, Drift, digest, outcome, play, short, started  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests", "error::UserWarning:recordable")

HAS_MUJOCO = bool(find_spec("mujoco") and find_spec("imageio"))
needs_mujoco = pytest.mark.skipif(not HAS_MUJOCO, reason="mujoco or imageio is not installed")
NAMES = [pytest.param(name, marks=[needs_mujoco] if "MuJoCo" in name else []) for name in JOBS]
CHILD = "import sys; from tests.integrations.rl_jobs import go_on_with_all; go_on_with_all(sys.argv[1])"
POLE = partial(short, "CartPole-v1")


@pytest.fixture(scope="module")
def endings(tmp_path_factory):
    """For each job, how it goes on unbroken, and in a new process after a resume and after a load."""
    folder, unbroken = tmp_path_factory.mktemp("jobs"), {}
    for name, (build, go_on) in JOBS.items():
        if HAS_MUJOCO or "MuJoCo" not in name:
            (job := Run(folder / name)).resume(state := build(seed=0))
            go_on(state)
            job.save(1, state)
            unbroken[name] = digest(go_on(state))
    broken = json.loads(run("-c", CHILD, folder).stdout.splitlines()[-1])
    return {name: (unbroken[name], *broken[name]) for name in unbroken}


@pytest.mark.parametrize("name", NAMES)
def test_a_resumed_job_equals_an_unbroken_one_without_trust_or_a_warning(endings, name):
    unbroken, resumed, _ = endings[name]
    assert resumed == unbroken


@pytest.mark.parametrize("name", NAMES)
def test_so_does_one_that_goes_on_with_what_load_builds(endings, name):
    unbroken, _, loaded = endings[name]
    assert loaded == unbroken


@pytest.mark.parametrize("name", ["sync", "memories", "PPO normalized", "SAC with HER", "TD3"])
def test_a_job_can_go_back_to_a_step_with_objects_that_have_run_since(tmp_path, name):
    build, go_on = JOBS[name]
    go_on(state := build(seed=0))
    (job := Run(tmp_path)).save(1, state)
    expected = digest(go_on(state))
    job.resume(state)
    assert digest(go_on(state)) == expected


class Checkpoints(BaseCallback):
    def __init__(self, job):
        super().__init__()
        self.job = job

    def _on_rollout_start(self):
        if self.n_calls == 0:
            self.job.resume({"agent": self.model})
        elif self.model.num_timesteps == 16:
            self.job.save(16, {"agent": self.model})

    def _on_step(self):
        return True


@pytest.mark.parametrize("name", ["PPO", "PPO normalized", "SAC", "SAC normalized", "TD3"])
def test_a_callback_saves_and_resumes_exactly_at_the_start_of_a_rollout(tmp_path, name):
    first, second = (JOBS[name][0](seed)["agent"] for seed in (0, 1))
    expected = digest(outcome(first.learn(32, Checkpoints(Run(tmp_path)))))
    assert digest(outcome(second.learn(32, callback := Checkpoints(Run(tmp_path))))) == expected
    assert callback.n_calls * second.n_envs == 16


@pytest.mark.parametrize("algorithm", [sb3.PPO, sb3.DQN])
def test_the_schedules_of_an_extended_job_run_to_its_new_total(tmp_path, algorithm):
    for total in (24, 40):
        agent = rl_jobs.agent(algorithm, POLE(), learning_rate=lambda progress: 0.01 + progress / 10)
        with pytest.warns(UserWarning, match="Saved without") if total == 24 else nullcontext():
            agent.learn(total, Checkpoints(Run(tmp_path)))
    assert (agent.num_timesteps, agent.policy.optimizer.param_groups[0]["lr"]) == (40, 0.01)


@pytest.mark.parametrize("name", ["PPO", "SAC"])
@pytest.mark.parametrize("event", ["_on_step", "_on_rollout_end"])
def test_a_save_later_in_a_rollout_warns(name, event):
    callback = Checkpoints(None)
    callback._on_rollout_start = lambda: None
    setattr(callback, event, lambda: recordable.dumps({"agent": callback.model}))
    with pytest.warns(UserWarning, match="not be exact: agent has not learnt .* `_on_rollout_start`"):
        AGENTS[name]().learn(1, callback)


def test_a_callback_in_the_state_keeps_its_best_score(tmp_path):
    def build():
        return {
            "agent": AGENTS["PPO"](),
            "eval": EvalCallback(rl_jobs.make_vec_env(POLE), eval_freq=4, verbose=0),
        }

    saved, state = build(), build()
    saved["agent"].learn(8, saved["eval"])
    Run(tmp_path).save(1, saved)
    Run(tmp_path).resume(state)
    assert state["eval"].best_mean_reward == saved["eval"].best_mean_reward > 0
    assert state["eval"].model is state["agent"]


def test_logs_go_where_the_new_job_says_and_a_loaded_agent_writes_none(tmp_path):
    def build(job):
        envs = rl_jobs.make_vec_env(POLE, monitor_dir=str(tmp_path / job))
        return rl_jobs.agent(sb3.PPO, envs, tensorboard_log=str(tmp_path / job))

    Run(tmp_path / "run").save(1, {"agent": build("first").learn(8)})
    before = {file: file.read_bytes() for file in (tmp_path / "first").rglob("*.csv")}
    Run(tmp_path / "run").resume(state := {"agent": build("second")})
    loaded = recordable.load(tmp_path / "run")["agent"]
    for each in (state["agent"], loaded):
        each.learn(8, reset_num_timesteps=False)
    assert loaded.tensorboard_log is None and state["agent"].tensorboard_log == str(tmp_path / "second")
    assert before and before == {file: file.read_bytes() for file in before}
    assert len((tmp_path / "second" / "0.monitor.csv").read_text().splitlines()) == 3


def test_saving_an_agent_pickles_nothing(monkeypatch):
    monkeypatch.delattr("cloudpickle.dumps")
    assert recordable.loads(recordable.dumps(AGENTS["PPO normalized"]())).n_steps == 8


def test_a_batch_of_gray_images_stays_channels_last():
    images = np.arange(24.0).reshape(2, 3, 4, 1).transpose(0, 3, 1, 2)
    loaded = recordable.loads(recordable.dumps(images))
    assert loaded.strides == images.strides and (loaded == images).all()


def test_another_number_of_environments_is_a_mismatch(tmp_path):
    recordable.save(gym.make_vec("CartPole-v1", 2, "sync"), tmp_path)
    with pytest.raises(recordable.MismatchError, match=r"_rewards: stored with shape \[2\]"):
        recordable.restore(gym.make_vec("CartPole-v1", 3, "sync"), tmp_path)


class Snake(gym.Env):
    def __init__(self, size=1):
        self.observation_space = gym.spaces.Box(0, 1, (size,))
        self.body, self.head = np.zeros((1, 2)), np.zeros(2)
        self.world = SimpleNamespace(food=[np.arange(9)], scores=torch.zeros(1))

    def step(self, action):
        self.head += action
        self.body = np.vstack([self.body, self.head])
        self.world.food[0], self.world.scores = self.world.food[0][1:], torch.ones(len(self.body))
        return self.body.tolist(), self.world.food[0].tolist(), self.world.scores.tolist()


def test_the_arrays_of_a_users_environment_may_grow_and_shrink(tmp_path):
    (saved := gym.Wrapper(Snake())).step(1)
    Run(tmp_path).save(1, {"env": saved})
    env = gym.Wrapper(Snake())
    head, world = env.env.head, env.env.world
    Run(tmp_path).resume({"env": env})
    assert env.env.head is head and env.env.world is world
    assert env.env.world.scores.tolist() == [1, 1] and env.step(2) == saved.step(2)


def test_but_its_spaces_must_fit(tmp_path):
    recordable.save(Snake(2), tmp_path)
    with pytest.raises(recordable.MismatchError, match=r"observation_space/low: stored with shape \[2\]"):
        recordable.restore(Snake(3), tmp_path)


def test_a_changed_setting_of_an_agent_is_reported(tmp_path):
    def job(gamma):
        (run := Run(tmp_path)).resume(state := {"agent": rl_jobs.agent(sb3.PPO, POLE(), gamma=gamma)})
        run.save(1, state)

    job(0.9)
    with pytest.warns(UserWarning, match="saved values were restored: agent/gamma"):
        job(0.5)


def test_a_resume_fills_an_environment_that_a_module_holds(tmp_path):
    def build(seed):
        (module := nn.Linear(1, 1)).env = started(POLE, seed)["env"]
        return {"module": module}

    play(vars((saved := build(0))["module"]))
    Run(tmp_path).save(1, saved)
    Run(tmp_path).resume(state := build(1))
    assert digest(play(vars(state["module"]))) == digest(play(vars(saved["module"])))


class Learned(gym.Env, nn.Module):
    def __init__(self):
        nn.Module.__init__(self)
        self.dynamics = nn.Linear(2, 2)


class Secretive(gym.Env):
    def __getstate__(self):
        return {"steps": self.steps}


class SavesItself(gym.Env):
    def save(self, folder):
        (folder / "note").write_text("mine")

    @classmethod
    def load(cls, folder):
        return (folder / "note").read_text()


def test_an_environments_other_bases_and_own_methods_still_decide_how_it_is_stored(tmp_path):
    secretive, learned = Secretive(), Learned()
    secretive.steps, secretive.token = 3, "secret"
    recordable.save({"learned": learned, "secretive": secretive, "own": SavesItself()}, tmp_path)
    loaded = recordable.load(tmp_path)
    assert vars(loaded["secretive"]) == {"steps": 3} and loaded["own"] == "mine"
    assert torch.equal(recordable.load(tmp_path, at="learned/dynamics/weight"), learned.dynamics.weight)


# State that cannot be stored.


WORLDS = {
    "lock": threading.Lock,
    "pipe": lambda: multiprocessing.Pipe()[0],
    # Like those of Box2D, this class has no `__module__`.
    "swig": eval("type('SwigPyObject', (), {'__reduce_ex__': None})", {}),
}


class Opaque(Drift):
    def __init__(self, make):
        super().__init__(1)
        gym.utils.EzPickle.__init__(self, make)
        self.world = WORLDS[make]()


@pytest.mark.parametrize("make", WORLDS)
def test_a_simulator_that_cannot_be_stored_is_warned_of_by_save_resume_and_load(tmp_path, make):
    play(saved := started(partial(Opaque, make), 0))
    with pytest.warns(UserWarning, match="only the constructor's arguments of env are stored.*world"):
        Run(tmp_path).save(1, saved)
    state = started(partial(Opaque, make), 1)
    before = dict(vars(state["env"]))
    with pytest.warns(UserWarning, match="not as they were saved: env"):
        Run(tmp_path).resume(state)
    assert all(vars(state["env"])[name] is each for name, each in before.items())
    with pytest.warns(UserWarning, match="The state of .*Opaque was not stored"):
        assert recordable.load(tmp_path)["env"].place.tolist() == [0, 0]


def test_an_agent_resets_such_a_simulator_before_it_goes_on(tmp_path):
    saved, agent = (rl_jobs.agent(sb3.PPO, Opaque("lock")) for _ in range(2))
    with pytest.warns(UserWarning, match="only the constructor's arguments"):
        Run(tmp_path).save(1, {"agent": saved.learn(8)})
    with pytest.warns(UserWarning, match="not as they were saved: .*agent/env/envs/0/env"):
        Run(tmp_path).resume({"agent": agent})
    agent.learn(8, reset_num_timesteps=False)
    assert agent.num_timesteps == 16 and agent.rollout_buffer.observations[0].tolist() == [0, 0]


def test_environments_in_other_processes_are_warned_of_by_save_and_resume(tmp_path):
    with closing(gym.vector.AsyncVectorEnv([POLE], context="fork")) as envs:
        state = {"env": gym.wrappers.vector.NormalizeObservation(envs)}
        state["env"].reset(seed=0)
        with pytest.warns(UserWarning, match=r"Saved without env/env \(its environments run in other"):
            Run(tmp_path).save(1, state)
        mean = state["env"].obs_rms.mean.copy()
        play(state)
        with pytest.warns(UserWarning, match=r"not as they were saved: env/env\.$"):
            Run(tmp_path).resume(state)
        assert state["env"].env is envs and (state["env"].obs_rms.mean == mean).all()


def test_an_agent_whose_environments_are_lost_goes_on_with_new_episodes(tmp_path):
    def workers():
        return closing(vec_env.VecNormalize(vec_env.SubprocVecEnv([POLE], "fork")))

    with workers() as envs, pytest.warns(UserWarning, match="Saved without agent/env/venv"):
        Run(tmp_path).save(1, {"agent": (saved := rl_jobs.agent(sb3.PPO, envs).learn(8))})
    with workers() as envs:
        with pytest.warns(UserWarning, match="not as they were saved: .*agent/env/venv"):
            Run(tmp_path).resume({"agent": (agent := rl_jobs.agent(sb3.PPO, envs))})
        assert digest(outcome(agent)) == digest(outcome(saved))
        assert agent.learn(8, reset_num_timesteps=False).num_timesteps == 16
        assert recordable.load(tmp_path, provide={"agent/env/venv": envs.venv})["agent"].env.venv is envs.venv


@pytest.mark.filterwarnings("ignore:This was saved with")
def test_what_an_earlier_release_left_out_is_reported(tmp_path):
    with pytest.warns(UserWarning, match="not as they were saved"):
        report = recordable.restore(
            goldens.case("unplugged").build(1), goldens.folder_of("unplugged", tmp_path)
        )
    assert {"corridor", "normalizer/venv", "normalizer/returns"} <= {*report.different}


# MuJoCo.


@needs_mujoco
def test_a_loaded_environment_renders_and_views_its_own_simulation():
    play(state := started(partial(short, "Hopper-v5"), 0))
    with recordable.options(trusted=["gymnasium.envs.mujoco"]):
        env, data = recordable.loads(recordable.dumps([env := state["env"].unwrapped, env.data]))
    assert env.mujoco_renderer.data is env.data is data and env.mujoco_renderer.model is env.model
    assert data.time == state["env"].unwrapped.data.time > 0


@needs_mujoco
def test_a_simulation_is_filled_in_place_and_only_for_the_same_model(tmp_path):
    import mujoco

    def build(joint):
        body = f"<body><joint type='{joint}'/><geom size='1'/></body>"
        return mujoco.MjData(
            mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{body}</worldbody></mujoco>")
        )

    saved, data = build("free"), build("free")
    mujoco.mj_step(saved.model, saved, 5)
    recordable.save(saved, tmp_path)
    view = data.qpos
    with nullcontext() if hasattr(mujoco, "mj_copyData") else pytest.warns(UserWarning, match="not as they"):
        recordable.restore(data, tmp_path)
    assert view.tolist() == saved.qpos.tolist() and view[2] < 0
    with pytest.raises(recordable.MismatchError, match="a model of other sizes"):
        recordable.restore(build("hinge"), tmp_path)


@needs_mujoco
def test_a_release_that_cannot_set_contacts_warns_but_its_steps_are_exact(tmp_path, monkeypatch):
    monkeypatch.delattr("mujoco.mj_copyData", raising=False)
    build, go_on = JOBS["MuJoCo Ant"]
    go_on(saved := build(0))
    Run(tmp_path).save(1, saved)
    with pytest.warns(UserWarning, match=r"not as they were saved: [env/]+data\.$"):
        Run(tmp_path).resume(state := build(1))
    assert digest(go_on(state)) == digest(go_on(saved))


@needs_mujoco
def test_a_model_that_this_release_cannot_read_names_the_one_that_saved_it(monkeypatch):
    import mujoco

    monkeypatch.setattr(mujoco.MjModel, "__getstate__", lambda model: b"another release's form")
    data = recordable.dumps(mujoco.MjModel.from_xml_string("<mujoco/>"))
    with pytest.raises(recordable.RebuildError, match=f"Install mujoco {mujoco.__version__}, which saved it"):
        recordable.loads(data)


# Trust.


@pytest.mark.parametrize(
    "name",
    [
        "gymnasium.envs.registration.make",
        "gymnasium.envs.registration.EnvSpec",
        "gymnasium.envs.mujoco.ant_v5.AntEnv",
        "gymnasium.utils.ezpickle.EzPickle",
        "gymnasium.vector.async_vector_env.AsyncVectorEnv",
        "gymnasium.vector.utils.misc.CloudpickleWrapper",
        "gymnasium.wrappers.array_conversion.ArrayConversion",
        "gymnasium.wrappers.rendering.RecordVideo",
        "stable_baselines3.ppo.ppo.PPO",
        "stable_baselines3.common.callbacks.CheckpointCallback",
        "stable_baselines3.common.logger.CSVOutputFormat",
        "stable_baselines3.common.monitor.Monitor",
        "stable_baselines3.common.monitor.ResultsWriter",
        "stable_baselines3.common.policies.BaseModel.save",
        "stable_baselines3.common.vec_env.base_vec_env.CloudpickleWrapper",
        "stable_baselines3.common.vec_env.subproc_vec_env.SubprocVecEnv",
        "stable_baselines3.common.vec_env.vec_normalize.VecNormalize.load",
        "stable_baselines3.common.vec_env.vec_video_recorder.VecVideoRecorder",
    ],
)
def test_what_can_run_code_or_reach_files_needs_trust(name):
    with pytest.raises(recordable.UntrustedError, match=name):
        recordable.loads(recordable.dumps(len), aliases={"builtins.len": name})


@pytest.mark.parametrize("field", ["entry_point", "vector_entry_point"])
def test_an_entry_point_of_a_spec_needs_trust_like_any_name(field):
    data = recordable.dumps(gym.envs.registration.EnvSpec("Text-v0", **{field: "textwrap:dedent"}))
    with pytest.raises(recordable.UntrustedError, match=r"textwrap\.dedent"):
        recordable.loads(data)
    for trusted in ("textwrap.dedent", "gymnasium"):
        assert getattr(recordable.loads(data, trusted=[trusted]), field) == "textwrap:dedent"


@pytest.mark.parametrize("field", ["attributes", "state"])
def test_a_forged_record_cannot_say_where_an_agent_logs(field, tmp_path):
    forgery = Forgery.of(rl_jobs.agent(sb3.PPO, POLE()))
    record = json.loads(forgery.files[root := forgery.manifest["root"]])
    node, logs = record["value"], {"tensorboard_log": str(tmp_path / "logs")}
    node[field] = node[field] | logs if field == "attributes" else {"$": "dict", "pairs": [*logs.items()]}
    folder = forgery.with_file(root, record).write(tmp_path / "forged")
    with pytest.warns(UserWarning, match="No parameter") if field == "state" else contextlib.nullcontext():
        recordable.restore(live := rl_jobs.agent(sb3.PPO, POLE()), folder, strict=False)
    assert live.tensorboard_log is None and recordable.load(folder).tensorboard_log is None
