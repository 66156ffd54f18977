import functools

import gymnasium
import numpy as np
import optax
import pytest
from gymnasium import spaces

import traxel
from tests.support import events
from tests.support.envs import Counter, Fork
from tests.support.runs import assert_identical, small_awr
from traxel import RunError, UsageError
from traxel.rl.algorithms.awr.learning import advantage_weights

LEARNING = {"n_interactions_per_epoch": 100, "replay_capacity": 500, "batch_size": 64, "gamma": 0.5}
LEARNING |= {"n_actor_updates": 40, "n_critic_updates": 40, "actor_learning_rate": 0.01, "critic_learning_rate": 0.02}


class Aim(gymnasium.Env):
    """Pays most for the action 13, in a range of 10..14."""

    observation_space, action_space = spaces.Discrete(1), spaces.Box(10, 14, (1,))

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, -abs(action[0] - 13), True, False, {}


def test_weights_by_hand():
    weights = advantage_weights(np.float32([1, 5, 1000]), np.array([True, True, False]), beta=0.5, clip=5)
    np.testing.assert_allclose(weights, [np.exp(-2), 5, 5], 1e-4)


def test_it_learns_discrete_actions_and_their_values(tmp_path):
    with small_awr(Fork, tmp_path, **LEARNING) as trainer:
        trainer.run(2000)
    policy = traxel.load_policy(tmp_path)
    assert policy([0, 1]).tolist() == [1, 0]
    assert policy.value([0, 1]) == pytest.approx([2, 4], abs=0.3)
    logged = events.scalars(tmp_path / "opt")
    pre, post, reduction = (np.array(logged[f"critic/loss_{name}"])[:10, 1] for name in ("pre", "post", "reduction"))
    assert reduction == pytest.approx(1 - post / pre, abs=1e-5)
    assert np.median(reduction) > 0  # Each is measured on one batch.
    assert trainer.history.latest("train", "training/n_updates") == (2000, 20 * 80)


@pytest.mark.parametrize("learn_std", [False, True])
def test_it_learns_a_continuous_action(tmp_path, learn_std):
    with small_awr(Aim, tmp_path, learn_std=learn_std, **LEARNING) as trainer:
        trainer.run(1200)
    policy = traxel.load_policy(tmp_path)
    assert policy(0) == pytest.approx([13], abs=0.2)
    assert (np.exp(policy.weights["policy_head/log_std"][0]) < 0.39) == learn_std


def test_a_fixed_std_is_safe_from_weight_decay():
    decaying = functools.partial(optax.adamw, weight_decay=0.1)
    with small_awr(Aim, actor_optimizer=decaying, actor_learning_rate=0.1) as trainer:
        trainer.run(32)
    assert np.exp(trainer.state.weights["policy_head"]["log_std"]) == pytest.approx([0.4])


@pytest.mark.parametrize("name", ["batch_size", "n_interactions_per_epoch", "n_actor_updates"])
def test_a_huge_size_is_refused_by_name(name):
    with pytest.raises(UsageError, match=f"{name}.*1,000,000,000,000"):
        small_awr(**{name: 1e12})


def test_actor_and_critic_have_their_own_optimizers_and_counts():
    with small_awr(actor_learning_rate=0) as trainer:
        before = trainer.state.weights
        trainer.run(32)
    after, slots = trainer.state.weights, trainer.state.learner.slots
    assert_identical(*([weights[name] for name in ("torso", "policy_head")] for weights in (before, after)))
    assert not np.array_equal(before["value_head"]["kernel"], after["value_head"]["kernel"])
    assert (slots["actor"][0].count, slots["critic"][0].count) == (6, 4)


def test_an_epoch_of_whole_trajectories(tmp_path):
    settings = {"n_interactions_per_epoch": None, "n_trajectories_per_epoch": 3}
    with small_awr(lambda: Counter(length=12), tmp_path, **settings) as trainer:
        trainer.run_until(n_epochs=2)
        trainer.reset(tmp_path)
        trainer.run_until(n_epochs=3)
    assert trainer.history.get("rl", "rl/n_trajectories") == [(48, 4), (96, 4), (144, 4)]
    with pytest.raises(UsageError, match="both set"):
        small_awr(n_trajectories_per_epoch=3)
    with small_awr(lambda: Counter(length=999), **settings) as trainer, pytest.raises(RunError, match="max_timestep"):
        trainer.train_epoch()
