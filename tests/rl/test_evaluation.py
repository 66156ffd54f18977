import fractions
import functools

import gymnasium
import pytest
from gymnasium.vector import SyncVectorEnv

import traxel
from tests.support.compiled_envs import CompiledCounter, Probe
from tests.support.envs import Counter, SeededLength
from tests.support.runs import small_ppo
from traxel import UsageError, rl
from traxel.models import Model
from traxel.rl.evaluation import periodic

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


@pytest.mark.parametrize("eval_env", [None, lambda: gymnasium.vector.VectorWrapper(SyncVectorEnv([SeededLength] * 50))])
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


def registered(monkeypatch, name, make, **spec):
    monkeypatch.setitem(gymnasium.registry, name, gymnasium.envs.registration.EnvSpec(name, make, **spec))
    return name


@pytest.mark.parametrize(
    ("env", "settings", "expected"),
    [
        (CompiledCounter(25_000, truncates=True), {}, (25_000, 0)),
        (CompiledCounter(25_000), {}, (20_000, 1)),
        (CompiledCounter(25_000), {"max_timestep_eval": None}, (25_000, 0)),
        (CompiledCounter(9, truncates=True), {"max_timestep_eval": 9}, (9, 0)),
        (gymnasium.wrappers.TimeLimit(Counter(10**6), 20_010), {}, (20_010, 0)),
        (Counter(9), {"max_timestep_eval": 8}, (8, 1)),
        (Counter(9), {"max_timestep_eval": None}, (9, 0)),
    ],
)
def test_the_environments_own_limit_holds_and_cut_episodes_are_counted(env, settings, expected):
    with small_ppo(Counter, eval_env=env, n_eval_episodes=1, **settings) as trainer:
        result = scores(trainer)
    assert (result["raw_reward_mean"], result["n_cut_episodes"]) == expected


def test_a_loaded_policy_keeps_to_the_environments_own_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(periodic, "USUAL_STEP_CAP", 5)
    with small_ppo(Counter, tmp_path / "run") as trainer:
        trainer.save()
    policy = traxel.load_policy(tmp_path / "run")

    def limited():
        return gymnasium.wrappers.TimeLimit(Counter(99), 7)

    for play in policy.evaluate, functools.partial(policy.record, tmp_path / "played", overwrite=True):
        played = [play(env, n_episodes=2) for env in (limited, SyncVectorEnv([limited]), Counter(99))]
        assert [(score.lengths, score.n_cut) for score in played] == [([7, 7], 0), ([7, 7], 0), ([5, 5], 2)]


def test_the_same_id_inherits_the_arguments_and_another_does_not(tmp_path, monkeypatch):
    same, other = (registered(monkeypatch, name, Counter) for name in ("Same-v0", "Other-v0"))
    for env, eval_env, length in (same, same, 6), (Counter, Counter, 6), (same, other, 3):
        folder = tmp_path if eval_env == other else None
        with small_ppo(env, folder, eval_env=eval_env, env_kwargs={"length": 6}, n_eval_episodes=1) as trainer:
            assert scores(trainer)["length_mean"] == length
            trainer.save()
    policy = traxel.load_policy(tmp_path)
    assert [policy.evaluate(env, n_episodes=1).lengths for env in (None, same)] == [[3], [6]]


def test_arguments_that_a_checkpoint_cannot_hold_are_asked_for(tmp_path, monkeypatch):
    name, kwargs = registered(monkeypatch, "Same-v0", Counter), {"length": fractions.Fraction(6)}
    with small_ppo(name, tmp_path, env_kwargs=kwargs) as trainer:
        trainer.save()
    policy = traxel.load_policy(tmp_path)
    with pytest.raises(UsageError, match="does not hold: length"):
        policy.evaluate(name)
    assert policy.evaluate(name, n_episodes=1, env_kwargs=kwargs).lengths == [6]
