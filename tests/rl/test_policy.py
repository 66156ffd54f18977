"""Every supported space trains, resumes and loads."""

import copy
import json
import logging

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces

import traxel
from tests.support.envs import Counter, Strict
from tests.support.runs import assert_identical, files_of, record_of, run_python, small_ppo
from traxel import UsageError
from traxel.rl.batches import stack_observations
from traxel.rl.networks.features import encode_observations

NESTED = spaces.Dict(
    {
        "image": spaces.Box(0, 255, (4, 4, 3), np.uint8),
        "inner": spaces.Dict({"speed": spaces.Box(-1, 1, (2,)), "gear": spaces.Discrete(3, start=-1)}),
        "pair": spaces.Tuple([spaces.MultiBinary(2), spaces.Box(-5, 5, (), np.float64)]),
    }
)
SPACES = {
    "nested": (NESTED, spaces.Discrete(3, start=-4)),
    "float64": (spaces.Discrete(5, start=7), spaces.Box(-0.1, 0.1, (2, 2), np.float64)),
    "choices": (
        spaces.MultiDiscrete([[2, 3], [4, 2]]),
        spaces.MultiDiscrete([[2, 5], [3, 1]], start=[[1, -2], [0, 9]]),
    ),
    "switches": (spaces.MultiBinary([2, 2]), spaces.MultiBinary([1, 3])),
    "integers": (spaces.Box(-9, 9, (3,), np.int64), spaces.Box(-2, 3, (2,), np.int16)),
    "scalars": (spaces.Tuple([spaces.Box(0, 1, ()), spaces.Dict(a=spaces.Discrete(2))]), spaces.Box(0, np.inf, ())),
}


@pytest.mark.parametrize(("observation_space", "action_space"), SPACES.values(), ids=SPACES)
def test_each_space(tmp_path, caplog, observation_space, action_space):
    with small_ppo(
        lambda: Strict(copy.deepcopy(observation_space), action_space), tmp_path, learning_rate=0.1
    ) as trainer:
        trainer.run(32)
        episodes = trainer.state.source
        trainer.reset(tmp_path)
        assert_identical(trainer.state.source, episodes)
        trainer.run(32)
    assert [record.message for record in caplog.records if record.levelno >= logging.WARNING] == []
    policy = traxel.load_policy(tmp_path)
    assert (policy.observation_space, policy.action_space) == (observation_space, action_space)
    observation_space.seed(0)
    observations = [observation_space.sample() for _ in range(7)]
    actions = [policy(observation) for observation in observations]
    assert all(action in action_space for action in actions)
    np.testing.assert_allclose(policy(stack_observations(observation_space, observations)), actions, atol=1e-5)
    np.testing.assert_allclose(policy(observations), actions, atol=1e-5)


def test_observations_are_encoded_by_their_space_whatever_the_key_order():
    observation = {"pair": ([1, 0], 2.5), "inner": {"speed": [0.5, -1], "gear": -1}, "image": np.full((4, 4, 3), 51)}
    encoded = encode_observations(NESTED, stack_observations(NESTED, [observation]))
    np.testing.assert_allclose(encoded["image"], np.full((1, 4, 4, 3), 0.2))
    assert [part.tolist() for part in (*encoded["pair"], encoded["inner"]["gear"])] == [[[1, 0]], [[2.5]], [[1, 0, 0]]]
    choices = spaces.MultiDiscrete([2, 3], start=[5, 0])
    assert encode_observations(choices, np.array([[6, 0]])).tolist() == [[0, 1, 1, 0, 0]]


@pytest.mark.smoke
def test_a_new_process_acts_on_raw_observations_with_the_saved_statistics(tmp_path):
    def far_from_zero():
        return gymnasium.wrappers.TransformObservation(gymnasium.make("Pendulum-v1"), lambda x: x + 1000, None)

    settings = {"normalize_observations": True, "n_eval_episodes": 1, "eval_every_n": 1, "learning_rate": 0.03}
    with small_ppo(far_from_zero, tmp_path, **settings) as trainer:
        trainer.run(64)
    before, record = files_of(tmp_path), record_of(tmp_path)
    weights, state = record["weights"], record["model_state"]
    assert state["normalizer/n_seen"] == 64
    observations = np.float32(1000 + np.random.default_rng(0).normal(size=(100, 3)))
    inputs = np.clip((observations - state["normalizer/mean"]) / np.sqrt(state["normalizer/variance"]), -10, 10)
    hidden = np.tanh(inputs @ weights["torso/dense_0/kernel"] + weights["torso/dense_0/bias"])
    expected = 2 * np.clip(hidden @ weights["policy_head/kernel"] + weights["policy_head/bias"], -1, 1)

    code = "import json, sys, traxel; print(traxel.load_policy(sys.argv[1])(json.loads(sys.argv[2])).tolist())"
    np.testing.assert_allclose(json.loads(run_python(code, tmp_path, observations.tolist())), expected, atol=1e-4)
    assert np.ptp(expected) > 0.1
    assert files_of(tmp_path) == before


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ((20, 3, 0, 5), "a tuple of 3 is due"),
        ((99, 3, 0), r"99 is not in Discrete\(32\)"),
        (np.ones((3, 3)), "list of tuples"),
    ],
)
def test_a_tuple_is_never_misread(tmp_path, observation, message):
    with small_ppo("Blackjack-v1", tmp_path) as trainer:
        trainer.save()
    with pytest.raises(UsageError, match=message):
        traxel.load_policy(tmp_path)(observation)


def test_bad_input(tmp_path):
    with pytest.raises(UsageError, match=r"holds no model\.pkl"):
        traxel.load_policy(tmp_path)
    with small_ppo(output_dir=tmp_path) as trainer:
        trainer.save()
    with pytest.raises(UsageError, match=r"shape \(3,\) where \(4,\) is due"):
        traxel.load_policy(tmp_path)([1, 2, 3])
    with pytest.raises(UsageError, match="pass only the first"):
        traxel.load_policy(tmp_path)(gymnasium.make("CartPole-v1").reset(seed=0))
    with pytest.raises(UsageError, match="load_policy"):
        traxel.load_model(tmp_path)


@pytest.fixture(scope="module")
def pendulum(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pendulum")
    with small_ppo("Pendulum-v1", folder, initial_std=0.1) as trainer:
        trainer.save()
    return folder


def test_temperature_scales_the_spread_and_a_seed_repeats_it(pendulum):
    policy, batch = traxel.load_policy(pendulum, temperature=1, seed=3), np.zeros((4000, 3))
    first = policy(batch)
    # The standard deviation is a tenth of half the range, -2..2.
    assert [first.std(), policy(batch, 0.5).std(), policy(batch, 0).std()] == pytest.approx([0.2, 0.1, 0], abs=0.01)
    assert policy(batch[0]) != policy(batch[0])
    assert np.abs(policy(batch, 100)).max() == 2
    np.testing.assert_array_equal(traxel.load_policy(pendulum, temperature=1, seed=3)(batch), first)
    assert policy.step(None, batch, jax.random.key(0))[1].std() == pytest.approx(0.2, abs=0.01)
    with pytest.raises(UsageError, match="needs both a key and a temperature"):
        policy.step(None, batch)
    with pytest.raises(UsageError, match="temperature must be a number, 0 or more"):
        policy(batch, -1)


def test_choices_are_sampled_by_the_softmax_of_logits_over_temperature(tmp_path):
    with small_ppo(output_dir=tmp_path) as trainer:
        trainer.save()
    policy = traxel.load_policy(tmp_path, seed=0).with_weights({"policy_head/bias": [0, np.log(3)]})
    shares = [policy(np.zeros((4000, 4)), temperature).mean() for temperature in (1, 0.5, 0)]
    assert shares == pytest.approx([3 / 4, 9 / 10, 1], abs=0.02)


def test_values_are_in_units_of_raw_reward_though_training_normalized_it(tmp_path):
    settings = {"normalize_rewards": True, "gamma": 0.5, "learning_rate": 0.02, "normalize_observations": True}
    with small_ppo(lambda: Counter(length=2, reward=100.0), tmp_path, **settings) as trainer:
        trainer.run(1600)
    policy = traxel.load_policy(tmp_path)
    assert policy.value([[0, 500], [1, 500]]) == pytest.approx([150, 100], rel=0.1)
    assert np.shape(policy.value([0, 500])) == ()


def test_fine_tuning_by_named_weights(pendulum):
    policy, observations = traxel.load_policy(pendulum), np.float32([[1, 0, 0], [0, 1, 2]])
    before = policy(observations)

    @jax.jit
    def descend(weights):
        gradients = jax.grad(lambda w: ((policy.apply(w, observations)["action"] - 1) ** 2).mean())(weights)
        return jax.tree.map(lambda weight, gradient: weight - 0.03 * gradient, weights, gradients)

    weights = {name: array for name, array in policy.weights.items() if name.startswith("policy_head/")}
    for _ in range(200):
        weights = descend(weights)
    tuned = policy.with_weights(weights)
    np.testing.assert_allclose([*tuned(observations), tuned(observations[0])], 1, atol=0.01)
    np.testing.assert_array_equal(policy(observations), before)
    with pytest.raises(ValueError, match="read-only"):
        policy.weights["policy_head/bias"][0] = 1
    with pytest.raises(UsageError, match="Did you mean 'policy_head/bias'"):
        policy.with_weights({"policy/bias": [0.0]})
    with pytest.raises(UsageError, match=r"must have shape \(1,\)"):
        policy.with_weights({"policy_head/bias": [0.0, 1.0]})


@pytest.mark.parametrize(
    ("observation", "message"),
    [([[0, 0, 0], [0, np.nan, 0]], "Observation 1 holds a value that is not finite"), (np.zeros((0, 3)), "empty")],
)
def test_an_observation_with_no_meaning_is_refused(pendulum, observation, message):
    with pytest.raises(UsageError, match=message):
        traxel.load_policy(pendulum)(observation)
