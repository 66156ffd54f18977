"""SAC's maths, and a probe environment whose soft values are known."""

import math

import numpy as np
import pytest
from gymnasium import spaces

from tests.support import glossary
from tests.support.envs import TwoSteps
from tests.support.runs import small_sac
from traxel import UsageError, load_policy
from traxel.models import MLP, NatureCNN
from traxel.rl.algorithms.sac.learning import soft_value, temperature_loss
from traxel.trainer import linear_decay


def test_the_soft_value_and_the_temperatures_loss():
    log_prob = np.float32([2, -1])
    assert soft_value(np.float32([[1, 5], [3, 4]]), log_prob, 0.5).tolist() == [0, 4.5]
    assert temperature_loss(np.float32(3), log_prob, -1.0).tolist() == [-3, 6]


@pytest.mark.slow
def test_it_finds_the_known_policy_temperature_and_values(tmp_path):
    sizes = {"n_interactions_per_round": 50, "n_interactions_per_epoch": 100, "replay_capacity": 2000, "batch_size": 32}
    learning = {"learning_rate": linear_decay(0.02, 1300), "target_tau": 0.1, "gamma": 0.9, "target_entropy": 0.1}
    model = MLP((16,), "tanh", out_activation=True)
    with small_sac(TwoSteps, tmp_path, model=model, min_replay_size=300, **sizes, **learning) as trainer:
        trainer.run(300)
        warm_up = trainer.replay.transitions()["actions"]
        trainer.run(1000)
    glossary.assert_all_declared(trainer)
    np.testing.assert_allclose(np.quantile(warm_up, [0, 0.25, 0.5, 0.75, 1]), [0, 2.5, 5, 7.5, 10], atol=0.9)
    # The first step's policy is all but uniform, and the mean entropy of the two steps is the target.
    # The second's is exp(reward / alpha): a Gaussian whose variance is alpha / 20.
    entropy = 2 * 0.1 - math.log(2)
    variance = math.exp(2 * entropy) / (2 * math.pi * math.e)
    alpha, policy = 20 * variance, load_policy(tmp_path)
    logged = [trainer.history.get("train", tag)[-1][1] for tag in ("train/entropy", "train/entropy_weight")]
    assert logged == pytest.approx([0.1, alpha], abs=0.05)
    assert policy(1) == pytest.approx([6.5], abs=0.4)
    # The first is 0.51, and without the entropy it would be 0.7.
    assert policy.value(np.arange(2)) == pytest.approx([0.9 * (1 - 10 * variance + alpha * entropy), 1], abs=0.13)


@pytest.mark.slow
def test_critics_of_images_share_a_body_and_learn_from_a_dataset(tmp_path):
    class Pictures(TwoSteps):
        observation_space = spaces.Box(0, 255, (4, 4, 1), np.uint8)

        def reset(self, *, seed=None, options=None):
            return np.full((4, 4, 1), super().reset()[0], np.uint8), {}

        def step(self, action):
            return np.full((4, 4, 1), 255, np.uint8), *super().step(action)[1:]

    settings = {"model": NatureCNN((2,), (2,), (2,), 4), "critic_widths": 3, "n_critics": 1, "entropy_weight": 0.1}
    with small_sac(Pictures, **settings) as teacher:
        teacher.policy.record(tmp_path, Pictures, n_episodes=4, temperature=1.0, overwrite=True)
    with small_sac(Pictures, dataset=tmp_path, **settings) as trainer:
        trainer.run(16)
        assert trainer.learner.extras["n_updates"] == 16
        assert trainer.learner.extras["temperature"]["log_alpha"] == 0
        before, after = teacher.policy.weights, trainer.policy.weights
    moved = {name.partition("/")[0] for name in before if (before[name] != after[name]).any()}
    assert moved == {"torso", "policy_head", "critic_torso", "critic_0"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "CartPole-v1"}, "needs Box actions, and these are Discrete"),
        ({"entropy_weight": 0.1, "target_entropy": -1}, "target_entropy would be ignored"),
        ({"target_entropy": 0.7}, "even uniform actions have only 0.693"),
        ({"importance_exponent": 1}, "importance_exponent would be ignored"),
        ({"n_step_return": 101}, "n_step_return must be at most 100"),
        ({"min_replay_size": 101}, "learning would never start"),
        ({"memory": "gru"}, "memory"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        small_sac(**settings)
