import jax
import numpy as np
import pytest

from tests.support.runs import assert_same_run, small_ppo
from traxel import UsageError, load_policy
from traxel.rl.envs.registry import EnvSettings, open_env

pytestmark = pytest.mark.slow

PENDULUM = "mujoco_playground:PendulumSwingup"


@pytest.fixture
def playground():
    return pytest.importorskip("mujoco_playground")


def test_a_repeated_action_gives_what_playgrounds_own_steps_do(playground):
    env = open_env(PENDULUM, EnvSettings(env_kwargs={"action_repeat": 3, "episode_length": 10}))
    raw, action = playground.registry.load("PendulumSwingup", config_overrides={"impl": "jax"}), np.float32([0.7])
    with jax.numpy_rank_promotion("allow"):
        state, rewards = jax.jit(raw.reset)(jax.random.key(0)), []
        state = state.replace(data=state.data.replace(qpos=0 * state.data.qpos))  # Upright, for a reward.
        result, step = jax.jit(env.step)(state, action, jax.random.key(1)), jax.jit(raw.step)
        for _ in range(3):
            rewards.append((state := step(state, action)).reward)
    np.testing.assert_allclose(result.observation, state.obs, atol=1e-6)
    assert (result.reward, sum(rewards) > 1, env.max_episode_steps) == (pytest.approx(sum(rewards)), True, 4)


def test_a_policy_trains_fused_resumes_loads_and_sees_no_privileged_state(playground, tmp_path):
    suite = playground.dm_control_suite

    class Robot(suite.pendulum.SwingUp):
        def _get_obs(self, data, info):
            return {"state": data.qpos, "privileged_state": data.qvel}

    suite.register_environment("Robot", Robot, suite.pendulum.default_config)
    with small_ppo("mujoco_playground:Robot", tmp_path / "a", env_kwargs={"episode_length": 5}) as trainer:
        trainer.run(32)
        for _ in range(2):
            trainer.reset(tmp_path / "b")
            trainer.run(16)
        assert (trainer.settings["env_backend"], trainer.observation_space.shape) == ("compiled", (1,))
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert list(load_policy(tmp_path / "a").evaluate(n_episodes=2).lengths) == [5, 5]


@pytest.mark.parametrize(
    ("env", "kwargs", "message"),
    [
        (PENDULUM + "p", {}, "Did you mean 'PendulumSwingup'"),
        (PENDULUM, {"episode_lenght": 5}, "episode_lenght"),
        (PENDULUM, {"impl": "warp"}, "Leave impl out"),
        (PENDULUM, {"action_repeat": 0}, "action_repeat"),
    ],
)
def test_bad_arguments(playground, env, kwargs, message):
    with pytest.raises(UsageError, match=message):
        open_env(env, EnvSettings(env_kwargs=kwargs))
