"""TD3's maths, and a probe environment whose values are known."""

import jax
import numpy as np
import pytest

from tests.support import glossary
from tests.support.envs import TwoSteps, two_steps_log
from tests.support.runs import small_td3
from traxel import UsageError, load_policy
from traxel.extend import Batch
from traxel.models import MLP
from traxel.rl.algorithms.td3.learning import actor_losses, smoothed
from traxel.trainer import linear_decay

LEARNING = {
    "model": MLP((16,), "tanh", out_activation=True),
    "n_interactions_per_round": 50,
    "n_interactions_per_epoch": 100,
    "replay_capacity": 3000,
    "batch_size": 64,
    "learning_rate": linear_decay(0.02, 2000),
    "target_tau": 0.1,
    "gamma": 0.9,
}


def test_formulas_by_hand():
    actions, normal = np.float32([[0, 0, 0.9]]), np.float32([[1, -9, 1]])
    np.testing.assert_allclose(smoothed(actions, normal, 0.2, 0.5), [[0.2, -0.5, 1]])
    batch = Batch(*[None] * 8)._replace(action=np.float32([[1, 0], [0, 0], [0, 0]]), is_whole=np.bool([1, 1, 0]))
    q, actions = np.float32([-2, 6, 100]), np.zeros((3, 2), np.float32)
    assert actor_losses(q, actions, batch, 0).tolist() == [2, -6, -100]
    np.testing.assert_allclose(actor_losses(q, actions, batch, 0.4)[:2], [2 / 4 + 0.4 / 2, -6 / 4])
    np.testing.assert_allclose(jax.grad(lambda q: actor_losses(q, actions, batch, 0.4)[0])(q), [-1 / 4, 0, 0])


@pytest.mark.slow
def test_it_finds_the_known_policy_and_values(tmp_path):
    with small_td3(TwoSteps, tmp_path, min_replay_size=500, exploration_noise=0.25, **LEARNING) as trainer:
        trainer.run(2000)
        played = trainer.replay.transitions(600)
    glossary.assert_all_declared(trainer)
    policy = load_policy(tmp_path)
    assert policy(1) == pytest.approx([6.5], abs=0.3)
    assert played["actions"][played["observations"] == 1].std() == pytest.approx(0.25 * 5, rel=0.15)
    # The target's noise, clipped at 2.5 deviations, has a variance of 0.039. Without it the first value would be 0.9.
    assert policy.value(np.arange(2)) == pytest.approx([0.9 * (1 - 10 * 0.039), 1], abs=0.12)


@pytest.mark.slow
def test_the_actor_and_the_targets_wait_for_policy_delay():
    sizes = {"n_interactions_per_round": 16, "n_updates_per_round": 1, "min_replay_size": 0}
    with small_td3(policy_delay=3, **sizes) as trainer:

        def parts():
            weights, target = trainer.state.weights, trainer.state.learner.extras["target"]
            return [
                np.array(each["bias"])
                for each in (weights["critic_0"]["output"], weights["policy_head"], target["policy_head"])
            ]

        moves = []
        for _ in range(5):
            before = parts()
            trainer.train_epoch()
            moves.append([(old != new).any() for old, new in zip(before, parts(), strict=True)])
    assert np.transpose(moves).tolist() == [[1, 1, 1, 1, 1], [1, 0, 0, 1, 0], [0, 0, 0, 1, 0]]


@pytest.mark.slow
def test_on_a_dataset_cloning_holds_the_actor_near_the_log_until_it_goes_online(tmp_path):
    log = two_steps_log(np.linspace(-0.9, 0.5, 300))
    with small_td3(TwoSteps, tmp_path, dataset=log, cloning_weight=1000, **LEARNING) as trainer:
        trainer.run(600)
        assert trainer.policy(1) == pytest.approx([5 - 5 * 0.2], abs=0.3)
    for settings, weight in [({"dataset": log}, 0.4), ({"prefill_dataset": log}, 0)]:
        with small_td3(TwoSteps, tmp_path, **settings, **LEARNING) as trainer:
            assert trainer.settings["cloning_weight"] == weight
            trainer.run(600)
    assert load_policy(tmp_path)(1) == pytest.approx([6.5], abs=1)  # The best action, where the log's mean is 4.


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "CartPole-v1"}, "needs Box actions, and these are Discrete"),
        ({"env": TwoSteps, "dataset": two_steps_log([0]), "exploration_noise": 0.3}, "collects nothing"),
        ({"target_noise": 0, "target_noise_clip": 0.1}, "target_noise_clip would be ignored"),
        ({"policy_delay": 2**31}, "policy_delay must be at most"),
        ({"memory": "gru"}, "memory"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        small_td3(**settings)
