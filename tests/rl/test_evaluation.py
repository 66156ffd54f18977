import functools

import gymnasium
import pytest

from tests.support.compiled_envs import CompiledCounter, Probe
from tests.support.envs import Counter, SeededLength
from tests.support.runs import small_ppo
from traxel import UsageError, rl
from traxel.models import Model

both_kinds = pytest.mark.parametrize("counter", [CompiledCounter, Counter])


def scores(trainer, temperature=0.0):
    suffix = f"/temperature_{temperature}"
    return {tag[5 : -len(suffix)]: value for tag, value in trainer.evaluate().items() if tag.endswith(suffix)}


@both_kinds
def test_raw_and_processed_returns_on_a_different_environment(counter):
    eval_env = functools.partial(counter, length=5, reward=7.0)
    with small_ppo(Counter, eval_env=eval_env, n_eval_episodes=3, clip_rewards=True, max_timestep=2) as trainer:
        assert scores(trainer) == {
            "raw_reward_mean": 35,
            "raw_reward_std": 0,
            "processed_reward_mean": 5,
            "processed_reward_std": 0,
            "length_mean": 5,
            "n_cut_episodes": 0,
        }


@both_kinds
def test_the_step_cap_ends_an_endless_episode(counter):
    with small_ppo(functools.partial(counter, length=10**6), n_eval_episodes=3, max_timestep_eval=11) as trainer:
        assert scores(trainer)["raw_reward_mean"] == 11


@pytest.mark.parametrize(
    "eval_env", [None, lambda: gymnasium.vector.VectorWrapper(gymnasium.vector.SyncVectorEnv([SeededLength] * 50))]
)
def test_short_episodes_count_no_more_than_long_ones(eval_env):
    # Taking the first 200 episodes to end, in 200 environments, would give a mean near 1.
    settings = {"n_envs": 200, "n_interactions_per_epoch": 200, "n_eval_episodes": 200}
    with small_ppo(SeededLength, eval_env=eval_env, **settings) as trainer:
        assert scores(trainer)["length_mean"] == pytest.approx(5, abs=0.9)


class PaysForOnes(Counter):
    def step(self, action):
        return self.observation_space.low, float(action), True, False, {}

    def observe(self):
        return self.observation_space.low


@pytest.mark.parametrize("env", [Probe(lambda coin, action, step: 1.0 * action), PaysForOnes])
def test_each_temperature_is_played(env):
    blind = Model(lambda key, x: ({}, {}), lambda weights, state, x, key, train: (0 * x, state))
    with small_ppo(env, n_eval_episodes=200, eval_temperatures=(0, 1), model=blind) as trainer:
        assert (scores(trainer, 0.0)["raw_reward_mean"], scores(trainer, 0.0)["raw_reward_std"]) == (0, 0)
        assert scores(trainer, 1.0)["raw_reward_mean"] == pytest.approx(0.5, abs=0.12)


def test_evaluation_comes_at_its_period_and_at_the_end():
    with small_ppo(Counter, n_eval_episodes=1, eval_every_n=2) as trainer:
        trainer.run(80)
    assert trainer.history.get("eval", "eval/raw_reward_mean/temperature_0.0") == [(32, 3), (64, 3), (80, 3)]


def test_a_ready_made_environment_is_never_shared_with_evaluation(caplog):
    with rl.PPO(Counter()) as trainer, pytest.raises(UsageError, match="eval_env"):
        trainer.evaluate()
    assert "It is off: pass eval_env" in caplog.text
