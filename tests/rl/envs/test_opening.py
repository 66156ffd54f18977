import functools
import sys
import types

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from gymnasium import spaces
from gymnasium.envs.classic_control import acrobot, cartpole, pendulum

from tests.support.compiled_envs import CompiledCounter
from tests.support.envs import Counter, Strict
from tests.support.runs import small_ppo
from traxel import UsageError
from traxel.rl import CompiledEnv, EnvStep
from traxel.rl.envs.registry import EnvSettings, open_env

SHARED = Counter()


class GrowingState(CompiledCounter):
    def step(self, state, action, key):
        return EnvStep(jnp.append(state, 0), state, 0.0, False)


class PythonBranch(CompiledCounter):
    def step(self, state, action, key):
        return EnvStep(state, state, 1.0 if action else 0.0, False)


class ReturnsInfo(CompiledCounter):
    def step(self, state, action, key):
        return state, state, 0.0, False, {"discount": 1.0}


class FourResults(Counter):
    def step(self, action):
        observation, reward, terminated, _, info = super().step(action)
        return observation, reward, terminated, info


def nested(depth):
    return spaces.Tuple([nested(depth - 1)]) if depth else spaces.Discrete(2)


@pytest.mark.parametrize(
    ("name", "settings", "is_compiled"),
    [
        ("CartPole-v1", {}, True),
        ("CartPole-v1", {"env_backend": "gymnasium"}, False),
        ("CartPole-v1", {"new_env_per_episode": True}, False),
        ("Pendulum-v1", {"env_kwargs": {"g": 1.0}}, False),
        ("FrozenLake-v1", {}, False),
    ],
)
def test_the_port_is_used_only_where_it_ignores_nothing(name, settings, is_compiled):
    assert isinstance(open_env(name, EnvSettings(**settings)), CompiledEnv) == is_compiled


class HeavyCartPole(cartpole.CartPoleEnv):
    def __init__(self):
        super().__init__()
        self.gravity = 20.0


@pytest.mark.parametrize(
    ("name", "holder", "attribute", "patch"),
    [
        ("CartPole-v1", cartpole, "CartPoleEnv", HeavyCartPole),
        ("CartPole-v1", cartpole.CartPoleEnv, "step", functools.wraps(cartpole.CartPoleEnv.step)(lambda *_: None)),
        ("Acrobot-v1", acrobot.AcrobotEnv, "LINK_MASS_1", 2.0),
        ("Pendulum-v1", pendulum, "angle_normalize", abs),
    ],
)
def test_a_port_stands_in_only_for_gymnasiums_own_class(monkeypatch, name, holder, attribute, patch):
    assert isinstance(open_env(name, EnvSettings()), CompiledEnv)
    monkeypatch.setattr(holder, attribute, patch)
    assert not isinstance(open_env(name, EnvSettings()), CompiledEnv)
    with pytest.raises(UsageError, match="unchanged class"):
        open_env(name, EnvSettings(env_backend="compiled"))


def test_an_id_may_name_a_module_in_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "my_counters.py").write_text(
        "import gymnasium\ngymnasium.register('Mine-v0', 'tests.support.envs:Counter', kwargs={'length': 4})"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    with small_ppo("my_counters:Mine-v0", n_workers=1, env_kwargs={"reward": 2.0}) as trainer:
        trainer.train_epoch()
    assert trainer.history.get("rl", "rl/avg_return") == [(16, 8.0)]


def test_spaces_of_the_old_gym_are_converted():
    old_discrete = type("Discrete", (), {"n": 3, "dtype": spaces.Discrete(3).dtype})()
    env = types.SimpleNamespace(observation_space=old_discrete, action_space=old_discrete, reset=lambda: 0, step=None)
    assert open_env(env, EnvSettings()).action_space == spaces.Discrete(3)


def test_an_old_environment_behind_an_id_runs_or_names_the_adapter():
    gymnasium.register("FourResults-v0", FourResults, disable_env_checker=True)
    with small_ppo("FourResults-v0") as trainer:
        trainer.train_epoch()
    assert trainer.history.get("rl", "rl/avg_return") == [(16, 3)]
    with (
        small_ppo("FourResults-v0", env_kwargs={"max_episode_steps": 9}) as trainer,
        pytest.raises(UsageError, match="old-API adapter"),
    ):
        trainer.train_epoch()


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (spaces.Box(0, 1, (4, 5, 3)), np.zeros((3, 4, 5)), r"shape \(3, 4, 5\) where \(4, 5, 3\) is due"),
        (spaces.Box(0, 255, (2,), np.uint8), [0.5, 1.0], "0.5 where uint8 is due"),
        (spaces.Discrete(3), 7, r"7 is not in Discrete\(3\)"),
    ],
)
def test_an_observation_that_would_change_its_meaning_is_refused(space, observation, message):
    class Liar(Strict):
        def observe(self):
            return observation

    with pytest.raises(UsageError, match=message), small_ppo(lambda: Liar(space, spaces.Discrete(2))) as trainer:
        trainer.train_epoch()


def test_only_the_environments_that_traxel_made_are_closed():
    given, made = Counter(), []
    small_ppo(given, eval_env=lambda: made.append(Counter()) or made[-1], n_envs=1, n_eval_episodes=1).close()
    assert (given.is_closed, [env.is_closed for env in made]) == (False, [True])


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPol-v1", {}, "no environment 'CartPol-v1'. Did you mean 'CartPole-v1'"),
        ("no_such_module:Env-v0", {}, "Cannot make the environment .* working directory"),
        ("CartPole-v1", {"env_kwargs": {"colour": 1}}, "Check env_kwargs"),
        ("FrozenLake-v1", {"env_backend": "compiled"}, "has no JAX port"),
        ("CartPole-v1", {"env_backend": "compiled", "n_workers": 1}, "n_workers cannot apply"),
        ("CartPole-v1", {"n_workers": 3}, "n_workers is 3, but there are only 2"),
        ("CartPole-v1", {"n_envs": 1e7}, "n_envs is 10,000,000, and may be at most 1,048,576"),
        ("FrozenLake-v1", {"n_envs": 1e6}, "n_envs is 1,000,000, and at most 65,536"),
        ("CartPole-v1", {"n_workers": 1e4}, "n_workers is 10,000, and may be at most 1,024"),
        (
            lambda: Strict(spaces.Box(0, 1, (10**5,)), spaces.Discrete(2)),
            {"n_interactions_per_epoch": 1e9},
            "n_interactions_per_epoch = 1,000,000,000 takes 400,000.0 GB",
        ),
        ("CartPole-v1", {"n_eval_episodes": 1e9}, "1,000,000,000 episodes at once"),
        ("CartPole-v1", {"max_timestep_eval": "none"}, "max_timestep_eval must be one of 'auto'"),
        ("CartPole-v1", {"n_envs": 3}, r"\(16\) does not divide among n_envs \(3\). .* such as 18"),
        ("CartPole-v1", {"batch_size": 7}, r"batch_size \(7\) does not divide .* such as 8"),
        ("CartPole-v1", {"initial_std": 0.5}, "initial_std is for Box actions"),
        ("CartPole-v1", {"eval_env": "Acrobot-v1", "n_eval_episodes": 1}, "must have the spaces of train_env"),
        ("CartPole-v1", {"eval_env": "CartPole-v1"}, "eval_env would be ignored"),
        (42, {}, "42 is not an environment"),
        (SHARED, {}, "n_envs is 2, but the ready-made environment has 1"),
        (SHARED, {"n_envs": 1, "n_eval_episodes": 3}, "Pass another as eval_env"),
        (lambda: SHARED, {}, "one object again and again"),
        (lambda: gymnasium.make_vec("CartPole-v1", 2), {"max_timestep": 5}, "max_timestep cannot cut"),
        (lambda: Strict(spaces.Dict(note=spaces.Text(5)), spaces.Discrete(2)), {}, "observation space Text"),
        (lambda: Strict(nested(17), spaces.Discrete(2)), {}, "deeper than 16 levels"),
        (lambda: Strict(spaces.Discrete(2), spaces.Tuple([spaces.Text(5)])), {}, "action space Text.* not supported"),
        (CompiledCounter, {"env_backend": "gymnasium"}, "not that kind"),
        (lambda: SHARED, {"n_envs": 1, "n_eval_episodes": 1}, "the very environment that training is using"),
        (Counter, {"env_kwargs": {"lenght": 1}}, "Check env_kwargs"),
        (
            lambda: Strict(spaces.Dict(a=spaces.Discrete(2)), spaces.Discrete(2)),
            {"model": linen.Dense(4)},
            r"The model fails on .*'a': 'float32\[1, 2\]'",
        ),
        (ReturnsInfo, {}, "does not follow the CompiledEnv protocol"),
        (GrowingState, {}, r"`reset` gives float32\[2\] and `step` float32\[3\]"),
        (PythonBranch, {}, "does not follow the CompiledEnv protocol"),
    ],
)
def test_bad_input_is_refused_before_a_folder_is_made(tmp_path, env, settings, message):
    with pytest.raises(UsageError, match=message):
        small_ppo(env, tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()
