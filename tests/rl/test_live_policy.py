"""A trainer's `policy` acts as `load_policy` would on a checkpoint of this moment."""

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.wrappers import NormalizeObservation

import traxel
from tests.rl.networks.test_exported import Idle, Quiet
from tests.support.envs import Counter
from tests.support.networks import OwnBody
from tests.support.runs import assert_identical, small_dqn, small_ppo
from tests.support.scripted_envs import normalized_counter
from tests.support.worlds import Corridor, tiny_serialized_policy
from traxel import UsageError, extend, rl
from traxel.trainer import TrainingStepCallback

OBSERVATIONS = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)


def behaviour(policy):
    return (
        *(policy.training_step, policy.weights, policy.model_state),
        *([policy(each) for each in OBSERVATIONS], policy(OBSERVATIONS), policy.value(OBSERVATIONS)),
        *(policy.step(None, OBSERVATIONS)[1], policy.apply({}, OBSERVATIONS)),
    )


def test_it_follows_training_a_reset_and_the_close_and_compiles_once(tmp_path, compilations):
    with small_ppo("CartPole-v1", tmp_path, normalize_observations=True, learning_rate=0.1) as ppo:
        policy = ppo.policy
        assert isinstance(policy, rl.Policy)
        first, fixed = behaviour(policy), policy.with_weights({})
        ppo.run(32)
        compilations.clear()
        trained = behaviour(policy)
        assert compilations == []
        assert not np.array_equal(first[5], trained[5])
        assert_identical(trained, behaviour(traxel.load_policy(tmp_path)))
        assert_identical(first, behaviour(fixed))
        ppo.reset(None)
        assert_identical(first, behaviour(policy))
        ppo.run(32)
    assert_identical(trained, behaviour(policy))


def test_a_subclass_may_have_a_policy_of_its_own():
    with Idle(extend.PolicyAndValue, None, n_eval_episodes=0) as trainer:
        trainer.policy = "its own"
        assert trainer.policy == "its own"


def test_its_first_use_after_an_update_may_be_inside_jit():
    with small_ppo(normalize_observations=True, learning_rate=0.1) as ppo:
        for _ in range(2):
            ppo.run(16)
            inside = jax.jit(lambda x: ppo.policy.apply({}, x)["value"])(OBSERVATIONS)
            np.testing.assert_allclose(ppo.policy.value(OBSERVATIONS), inside, atol=1e-5)


class Playing(TrainingStepCallback):
    def __init__(self):
        super().__init__()
        self.steps = []

    def on_step_end(self, step):
        policy = self.loop.policy
        policy(np.zeros(2), temperature=1.0)
        self.steps.append((step, policy.training_step, policy.evaluate(n_episodes=1).mean))


def test_a_callback_uses_it_without_changing_training():
    playing = Playing()
    with small_dqn(normalized_counter, callbacks=[playing]) as used, small_dqn(normalized_counter) as alone:
        used.run(48)
        alone.run(48)
        assert_identical(used.state, alone.state)
    assert [each[:2] for each in playing.steps] == [(16, 16), (32, 32), (48, 48)]


@pytest.mark.parametrize("n_workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_it_has_the_wrappers_statistics_even_if_first_used_after_the_close(tmp_path, n_workers):
    with small_ppo(normalized_counter, tmp_path, n_workers=n_workers) as ppo:
        ppo.run(32)
    envs = [NormalizeObservation(Counter()) for _ in range(2)]
    ppo.policy.sync_normalization(envs[0])
    traxel.load_policy(tmp_path).sync_normalization(envs[1])
    assert envs[0].obs_rms.mean[0] > 1
    assert_identical(*[(env.obs_rms.mean, env.obs_rms.var) for env in envs])


@pytest.mark.parametrize(
    "body", [{"len_history_for_policy": 3}, pytest.param({"model": tiny_serialized_policy()}, marks=pytest.mark.slow)]
)
def test_its_memory_outlasts_an_update(body):
    """The second body caches what its weights made of the episode, which `apply` works out anew."""
    with small_ppo(Corridor(), learning_rate=0.1, **body) as ppo:
        policy, carry = ppo.policy, None
        for place in 1, 3:
            carry, action = policy.step(carry, place)
            assert policy(place) == action
        ppo.run(16)
        fixed = policy.with_weights({})
        expected = fixed.apply({}, 2, carry)
        assert policy.value(2) == pytest.approx(float(expected["value"]), rel=1e-4)
        assert policy.value(2) != pytest.approx(fixed.value(2), rel=1e-4)
        policy(2)
        for found in policy._carry, policy.step(carry, 2)[0]:
            for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected["next_carry"]), strict=True):
                used = np.s_[..., :2, :] if ours.ndim == 5 else ...  # The end of a cache holds no tokens yet.
                np.testing.assert_allclose(ours[used], theirs[used], atol=1e-4)


def test_it_plays_and_records_the_trainers_own_environment(tmp_path):
    with small_ppo(Counter, env_kwargs={"length": 4, "reward": 2.0}) as ppo:
        assert ppo.policy.evaluate(n_episodes=2).returns == [8, 8]
        assert ppo.policy.evaluate(n_episodes=1, env_kwargs={"length": 5}).returns == [10]
        assert ppo.policy.record(tmp_path / "played", n_episodes=2).lengths == [4, 4]
    with small_ppo(Counter, eval_env=Counter(length=7), n_eval_episodes=1) as ppo:
        assert ppo.policy.with_weights({}).evaluate(n_episodes=1).returns == [7]


@pytest.mark.parametrize("as_given", [lambda env: env, lambda env: lambda: env], ids=["ready-made", "factory"])
def test_it_plays_trainings_environment_only_once_the_trainer_is_closed(as_given):
    env = Counter(length=4)
    with small_ppo(as_given(env), n_envs=1) as ppo:
        for given in None, gymnasium.Wrapper(env):
            with pytest.raises(UsageError, match="very environment that the trainer is using"):
                ppo.policy.evaluate(given)
        assert (len(env.seeds), env.is_closed) == (1, False)
    assert ppo.policy.evaluate(n_episodes=1).returns == [4]


class Failing(Counter):
    def step(self, action):
        if len(self.seeds) > 3:
            raise KeyError("broken")
        return super().step(action)


def test_weights_that_a_failed_epoch_has_reused_are_refused():
    with pytest.raises(Exception, match="broken"), small_dqn(Failing, n_interactions_per_epoch=64) as dqn:
        dqn.train_epoch()
    with pytest.raises(UsageError, match="use load_policy"):
        dqn.policy(np.zeros(2))


@pytest.mark.slow
def test_a_network_of_the_users_own_runs_from_its_source(tmp_path):
    """No export can hold this one's noise, and ONNX takes none."""
    runtime = pytest.importorskip("onnxruntime")
    with Idle(Quiet, None, model=OwnBody(), random_seed=0, n_eval_episodes=0) as trainer:
        trainer.policy.export(tmp_path / "policy.onnx")
        (values,) = runtime.InferenceSession(tmp_path / "policy.onnx").run(["value"], {"observation": OBSERVATIONS})
        np.testing.assert_allclose(values, trainer.policy.value(OBSERVATIONS), atol=1e-5)
        assert_identical(trainer.policy(OBSERVATIONS, temperature=100.0), trainer.policy(OBSERVATIONS))
