"""IQL's maths, and a log whose expectiles are known."""

import math

import numpy as np
import pytest

from tests.support import glossary
from tests.support.envs import TwoSteps, two_steps_log
from tests.support.runs import small_iql
from traxel import UsageError, load_policy
from traxel.models import MLP
from traxel.rl.algorithms.iql.learning import action_weights, expectile_loss
from traxel.trainer import linear_decay

# Half of the log earns 1, and half -1.5.
LOG = two_steps_log([0.3, -0.2] * 50)
LEARNING = {
    "model": MLP((16,), "tanh", out_activation=True),
    "n_interactions_per_round": 50,
    "n_interactions_per_epoch": 100,
    "replay_capacity": 1000,
    "batch_size": 64,
    "learning_rate": linear_decay(0.02, 1200, 1e-4),
    "target_tau": 0.1,
    "gamma": 0.9,
}


def test_formulas_by_hand():
    np.testing.assert_allclose(expectile_loss(np.float32([2, -2]), 0.7), [2.8, 1.2], 1e-6)
    np.testing.assert_allclose(action_weights(np.float32([-1, 1, 1e9]), 0.5, 100), [math.e**-2, math.e**2, 100], 1e-6)


@pytest.mark.slow
def test_it_finds_the_known_expectile_and_weighted_mean_and_goes_on_online(tmp_path):
    with small_iql(TwoSteps, tmp_path / "a", dataset=LOG, beta=2.0, **LEARNING) as trainer:
        trainer.run(1200)
    glossary.assert_all_declared(trainer)
    scale, policy = 2 / 2.5, load_policy(tmp_path / "a")
    assert trainer.settings["reward_scale"] == pytest.approx(scale)
    # The two actions' weights are as exp(scale x 2.5 / beta) to 1.
    best_share = math.e / (math.e + 1)
    assert policy(1) == pytest.approx([5 + 5 * (0.3 * best_share - 0.2 * (1 - best_share))], abs=0.1)
    assert policy.value(0) == pytest.approx(0.9 * (0.7 * 1 + 0.3 * -1.5), abs=0.06)
    with small_iql(TwoSteps, tmp_path / "a", **LEARNING | {"learning_rate": 0.003}) as online:
        online.run(600)
        assert online.settings["reward_scale"] == pytest.approx(scale)
        assert online.policy(1) == pytest.approx([6.5], abs=0.3)
        assert abs(online.policy(1) - 6.5) < abs(policy(1) - 6.5)
    with small_iql(TwoSteps, init_checkpoint=tmp_path / "a", **LEARNING) as other:
        assert other.settings["reward_scale"] == pytest.approx(scale)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 1),
        ({"prefill_dataset": LOG, "replay_capacity": None}, 2 / 2.5),
        ({"dataset": LOG, "clip_rewards": True}, 2 / 2),
        ({"dataset": two_steps_log([0.3, 0.301])}, 2 / 0.1),
        ({"dataset": LOG | {"rewards": np.zeros(200)}}, 1),
        ({"dataset": LOG, "reward_scale": 3}, 3),
    ],
)
def test_the_scale_of_rewards_follows_the_log(settings, expected):
    with small_iql(TwoSteps, **{"replay_capacity": 1000} | settings) as trainer:
        assert trainer.settings["reward_scale"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"env": "CartPole-v1"}, "needs Box actions"), ({"expectile": 1}, "Use less"), ({"memory": "gru"}, "memory")],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        small_iql(**settings)
